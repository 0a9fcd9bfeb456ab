"""A network's first variables."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree import leaves

from latent_ood.models.contract import Variables
from latent_ood.models.layers import BATCH_MOMENTS
from latent_ood.models.own import OwnNetwork


def initial_variables(network: nn.Module, key: Array, batch: jax.ShapeDtypeStruct) -> Variables:
    """Plain arrays, of the collections that last from one step to the next."""
    if not isinstance(network, OwnNetwork):
        draw, structure = _drawing(network, jax.typeof(key), batch)
        return dict(jax.tree.unflatten(structure, draw(key)))
    init: Any = partial(network.init, key, jnp.zeros_like(batch), mutable=nn.DenyList(BATCH_MOMENTS))
    # Training may have layers of its own, but would already move the state that both modes share.
    variables = nn.unbox(unflatten_dict(flatten_dict(init(train=True)) | flatten_dict(init(train=False))))
    step = partial(network.apply, train=True, rngs=key, mutable=nn.DenyList("params"))
    _, after = jax.eval_shape(step, variables, batch)
    # What a network sows grows at every call.
    return {name: x for name, x in variables.items() if len(leaves(after.get(name, x))) == len(leaves(x))}


@lru_cache(8)
def _drawing(network: nn.Module, key: Any, batch: jax.ShapeDtypeStruct) -> tuple[Callable[[Array], list[Array]], Any]:
    """The steps of `init` that lead to the variables, and their tree. Flax's `lazy_init` would run the network too.

    They are not jitted: one program with every layer's random draw takes many seconds to compile.
    """
    traced, shapes = jax.make_jaxpr(lambda key: network.init(key, jnp.zeros_like(batch)), return_shape=True)(key)
    needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(leaves(shapes)), instantiate=True)
    return partial(jax.core.eval_jaxpr, needed, traced.consts), jax.tree.structure(shapes)
