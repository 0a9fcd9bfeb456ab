"""What every network is held to: `network(images, train)` returns `Outputs`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.errors import LazyInitError
from jax import Array

Variables = dict[str, Any]  # by collection, as Flax has them


class Outputs(NamedTuple):
    """What a network computes for a batch, in float32."""

    features: Array  # the latent: the last layer's input
    logits: Array
    layers: dict[str, Array]  # each stage's output, averaged over space


def initial_variables(network: nn.Module, key: Array, batch: jax.ShapeDtypeStruct) -> Variables:
    # Not jitted: one program with every layer's random draw takes many seconds to compile.
    try:
        return dict(network.lazy_init(key, batch))
    except LazyInitError:  # some variable depends on the input
        return dict(network.init(key, jnp.zeros_like(batch)))


def infer(network: nn.Module, variables: Variables, inputs: Array) -> Any:
    """A network that draws random numbers even here gets a fixed key, and what it writes to a collection is dropped."""
    # A GPU's default TF32 would blur the distances between close neighbours.
    with jax.default_matmul_precision("highest"):
        return network.apply(variables, inputs, rngs=jax.random.key(0), mutable=nn.DenyList("params"))[0]
