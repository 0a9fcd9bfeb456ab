"""A trained network with its preprocessing: a seed of a workdir, published weights, or a saved detector's."""
