"""What every network is held to: `network(images, train)` returns `Outputs`."""

from typing import Any, NamedTuple

import jax
from flax import linen as nn
from jax import Array

Variables = dict[str, Any]  # by collection, as Flax has them


class Outputs(NamedTuple):
    """What a network computes for a batch of n images, in float32. Your own loss gets one.

    Attributes:
        features: [n, width], the latent: the last layer's input.
        logits: [n, classes], or None from a published network that has no head.
        layers: a dict of [n, width] arrays by name. In our networks, each is a stage's output, averaged over space.

    Example:
        >>> from latent_ood.models.contract import Outputs
        >>> def loss(outputs, labels, progress):
        ...     return ((outputs.logits - np.eye(3)[labels]) ** 2).sum(1)
        >>> loss(Outputs(np.ones((2, 8)), np.zeros((2, 3)), {}), np.array([0, 2]), 0.0).tolist()
        [1.0, 1.0]
    """

    features: Array
    logits: Any
    layers: dict[str, Array]


def infer(network: nn.Module, variables: Variables, inputs: Array) -> Any:
    # A GPU's default TF32 would blur the distances between close neighbours.
    with jax.default_matmul_precision("highest"):
        return network.apply(variables, inputs)
