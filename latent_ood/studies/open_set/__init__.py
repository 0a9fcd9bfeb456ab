"""The open-set study of Saha et al.: telling unseen classes from known ones."""
