"""The shift study of Rainey et al.: deep kNN outliers against accuracy, over many seeds."""
