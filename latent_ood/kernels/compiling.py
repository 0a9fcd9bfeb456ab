"""Functions of arrays that a device runs as one program. Step by step, it would compile and start each operation."""

from collections.abc import Callable
from functools import cache, reduce, wraps
from operator import and_
from typing import Any, TypeVar

from latent_ood.devices import is_jax, use_jax
from latent_ood.kernels.arrays import Array, full_precision, namespace

Result = TypeVar("Result")


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Under `jit` if a positional argument is JAX's, and as it is for NumPy's. Arguments by keyword are static."""

    @cache
    def program(*static: str) -> Callable[..., Result]:
        return use_jax().jit(function, static_argnames=static)

    @wraps(function)
    def call(*arrays: Any, **static: Any) -> Result:
        if not any(map(is_jax, arrays)):
            return function(*arrays, **static)
        with full_precision(*arrays):
            return program(*static)(*arrays, **static)

    return call


@compiled
def taken(rows: Array, chosen: Array) -> Array:
    return rows[chosen]


@compiled
def spaced(rows: Array, *, step: int) -> Array:
    return rows[::step]


@compiled
def are_finite(*arrays: Array) -> Array:
    return reduce(and_, (namespace(x).isfinite(x).all() for x in arrays), True)
