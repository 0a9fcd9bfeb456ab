"""placeholder"""

import numpy as np

from latent_ood.detectors import knn
from latent_ood.embedding import Embedding


def fit(reference, *, layers=("features", "frozen_stage3"), k=1):
    return {f"{n}/{a}": v for n in layers for a, v in knn.fit(Embedding(reference.need(n)), k=k).items()}


def score(state, inputs):
    names = {key.partition("/")[0] for key in state}
    return np.prod(
        [knn.score({a: state[f"{n}/{a}"] for a in ("reference", "k")}, Embedding(inputs.need(n))) for n in names], 0
    )
