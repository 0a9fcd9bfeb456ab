"""What every network is held to: `network(images, train)` returns `Outputs`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.errors import LazyInitError
from flax.traverse_util import flatten_dict
from jax import Array

Variables = dict[str, Any]  # by collection, as Flax has them


class Outputs(NamedTuple):
    """What a network computes for a batch, in float32."""

    features: Array  # the latent: the last layer's input
    logits: Array
    layers: dict[str, Array]  # each stage's output, averaged over space


def initial_variables(network: nn.Module, key: Array, batch: jax.ShapeDtypeStruct) -> Variables:
    """Plain arrays, without the collections that the network only sows, which Flax keeps in tuples."""
    variables: Any
    # Not jitted: one program with every layer's random draw takes many seconds to compile.
    try:
        variables = network.lazy_init(key, batch)
    except LazyInitError:  # some variable depends on the input
        variables = network.init(key, jnp.zeros_like(batch))
    sown = {path[0] for path, value in flatten_dict(variables).items() if isinstance(value, tuple)}
    return {name: collection for name, collection in nn.unbox(variables).items() if name not in sown}


def infer(network: nn.Module, variables: Variables, inputs: Array) -> Any:
    # A GPU's default TF32 would blur the distances between close neighbours.
    with jax.default_matmul_precision("highest"):
        return network.apply(variables, inputs)
