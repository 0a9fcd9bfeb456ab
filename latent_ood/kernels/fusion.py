"""Keeping XLA's CPU back end from merging two loops, where the second would repeat the work of the first."""

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

_barrier = jax.jit(jax.lax.optimization_barrier)


def stored(x: Array) -> Array:
    """`x`, computed once and written to memory."""
    with set_xla_metadata(inlineable="false"):  # JAX 0.10 drops a bare barrier before it merges loops, but not a call
        return _barrier(x)
