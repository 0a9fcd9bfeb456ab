"""Functions of arrays that a device runs as one program. Step by step, it would compile and start each operation."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce, wraps
from operator import and_
from typing import Any, Generic, TypeVar

from latent_ood.devices import is_jax, is_traced, jax_arrays, use_jax
from latent_ood.kernels.arrays import Array, full_precision, namespace

Result = TypeVar("Result")

# By default, a GPU's compiler builds and times dozens of Triton kernels for each product, which takes up to a minute.
WITH_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


class Program(Generic[Result]):
    """`jax.jit`, with our compiler options. JAX allows none inside another program, so traced values get none."""

    def __init__(self, function: Callable[..., Result], static: Sequence[str] = ()) -> None:
        self._nested = use_jax().jit(function, static_argnames=static)
        self.alone = use_jax().jit(function, static_argnames=static, compiler_options=WITH_CUBLAS)

    def __call__(self, *arguments: Any, **named: Any) -> Result:
        if any(map(is_traced, jax_arrays((arguments, named)))):
            return self._nested(*arguments, **named)
        with use_jax().core.eval_context():  # or an outer `jit` would trace it
            return self.alone(*arguments, **named)


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Under `jit` if a positional argument is JAX's, and as it is for NumPy's. Arguments by keyword are static."""

    program = cache(partial(Program, function))

    @wraps(function)
    def call(*arrays: Any, **static: Any) -> Result:
        if not any(map(is_jax, arrays)):
            return function(*arrays, **static)
        with full_precision(*arrays):
            return program(tuple(static))(*arrays, **static)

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
