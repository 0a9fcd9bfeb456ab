"""What every network is held to, ours or a user's: images in, and features, logits and named layers out."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.errors import LazyInitError
from jax import Array

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError


class Outputs(NamedTuple):
    """What a network computes for a batch, in float32."""

    features: Array  # the latent: the last layer's input
    logits: Array
    layers: dict[str, Array]  # each stage's output, averaged over space


def initial_variables(network: nn.Module, key: Array, batch: jax.ShapeDtypeStruct) -> dict[str, Any]:
    # Not jitted: one program with every layer's random draw takes many seconds to compile.
    try:
        return dict(network.lazy_init(key, batch, **_mode(network, False)))
    except LazyInitError:  # some variable depends on the input
        return dict(network.init(key, jnp.zeros_like(batch), **_mode(network, False)))


def forward(
    network: nn.Module, variables: dict[str, Any], inputs: Array, key: Array | None = None, train: bool = False
) -> tuple[Outputs, dict[str, Any]]:
    """The outputs, and every collection but `params` as the call left it. `key` serves any stream, such as dropout."""
    key = jax.random.key(0) if key is None else key
    found, collections = network.apply(
        variables, inputs, **_mode(network, train), rngs=key, mutable=nn.DenyList("params")
    )
    return _as_outputs(found, len(inputs), type(network).__name__), dict(collections)


def _mode(network: nn.Module, train: bool) -> dict[str, bool]:
    return {"train": train} if "train" in inspect.signature(network.__call__).parameters else {}


def _as_outputs(found: Any, count: int, name: str) -> Outputs:
    parts = (found.features, found.logits, found.layers) if isinstance(found, Embedding) else found
    features, logits, layers = (*parts, {})[:3] if isinstance(parts, tuple) and len(parts) in (2, 3) else [None] * 3
    matrices = [features, logits, *layers.values()] if isinstance(layers, dict) else [None]
    if not all(getattr(x, "ndim", 0) == 2 and len(x) == count for x in matrices) or {"features", "logits"} & {*layers}:
        raise InputError(
            f"{name} must return (features, logits) or (features, logits, {{name: layer}}), each with a row an image "
            f"and a name of its own, not {jax.tree.map(jnp.shape, parts)} for {count} images"
        )
    return jax.tree.map(lambda x: x.astype(jnp.float32), Outputs(features, logits, layers))
