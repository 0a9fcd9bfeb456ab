"""A batch in two halves, on one device or on a pair.

Both devices of a pair run the whole training step, and hold the same values, except that between `deal` and `collect`
each has only its own half. One device takes every sum by halves too, so its result is mostly the pair's to the last
bit. At some shapes XLA still rounds the two differently.
"""

import jax
from jax import Array, lax

from latent_ood.kernels.fusion import stored

PAIRS = "pairs"  # a mapped axis of this name says that devices 0 and 1 are a pair, 2 and 3 another, and so on


def deal(x: Array) -> Array:
    """This device's halves, out of the two along the first axis."""
    return _deal(x) if _paired_devices() else stored(x)


def collect(x: Array) -> Array:
    """Both halves, from this device's along the first axis."""
    # Without the barriers XLA would fuse other operations on one device than on a pair, and so round differently.
    return _collect(x) if _paired_devices() else stored(x)


def _paired_devices() -> int:
    try:
        return lax.axis_size(PAIRS)
    except NameError:
        return 0


@jax.custom_vjp
def _deal(x: Array) -> Array:
    return stored(lax.dynamic_slice_in_dim(x, lax.axis_index(PAIRS) % 2, 1))


@jax.custom_vjp
def _collect(x: Array) -> Array:
    pairs = [[first, first + 1] for first in range(0, _paired_devices(), 2)]
    return lax.all_gather(x, PAIRS, axis_index_groups=pairs, tiled=True)


# Autodiff would add up the two devices' copies of one gradient.
_deal.defvjp(lambda x: (_deal(x), None), lambda _, grad: (_collect(grad),))
_collect.defvjp(lambda x: (_collect(x), None), lambda _, grad: (_deal(grad),))
