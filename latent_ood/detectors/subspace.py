"""The spectral discrepancy of Saha et al.: the angle to the nearest class's first singular vector."""

from latent_ood.detectors.common import State
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.subspace import class_directions, spectral_discrepancy

REMEMBERS = "directions"


def fit(reference: Embedding) -> State:
    labelled = reference.labelled()
    return State(directions=class_directions(labelled.need("features"), labelled.need("labels")))


def score(state: State, inputs: Embedding) -> Array:
    return spectral_discrepancy(inputs.need("features"), state["directions"])
