"""Outlier scores and thresholds over feature arrays.

A method is a module with `fit(reference, **options)`, which returns a dict of arrays, and `score(state, inputs)`.
A larger score always means more outlying.
"""

from types import ModuleType

from latent_ood.detectors import knn, layered_knn, msp, subspace

METHODS: dict[str, ModuleType] = {"knn": knn, "layered_knn": layered_knn, "msp": msp, "subspace": subspace}
