"""Functions of arrays that a device runs as one program. Step by step, it would compile and start each operation."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce, wraps
from operator import and_
from typing import Any, Generic, TypeVar

from latent_ood.devices import is_jax, use_jax
from latent_ood.kernels.arrays import Array, full_precision, namespace

Result = TypeVar("Result")

# By default, a GPU's compiler builds and times dozens of Triton kernels for each product, which takes up to a minute.
WITH_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


class Program(Generic[Result]):
    """`jax.jit`, with our compiler options wherever JAX allows them: outside the caller's own transformations."""

    def __init__(self, function: Callable[..., Result], static: Sequence[str] = ()) -> None:
        jax = use_jax()
        from jax.extend.core import get_opaque_trace_state

        self._nested = jax.jit(function, static_argnames=static)
        self.alone = jax.jit(function, static_argnames=static, compiler_options=WITH_CUBLAS)
        with jax.core.eval_context():
            self._state, self._outermost = get_opaque_trace_state, get_opaque_trace_state()

    def __call__(self, *arguments: Any, **named: Any) -> Result:
        return (self.alone if self._state() == self._outermost else self._nested)(*arguments, **named)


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
