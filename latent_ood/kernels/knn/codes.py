"""Lower bounds on distances, from rows rounded to 8 bits. They serve where the spectrum is too flat for sketches.

Two points are no nearer than their codes, less what rounding moved each by. Some CPUs multiply such codes four times
as fast as floats, and exactly. NumPy cannot, so that one product is XLA's.
"""

from contextlib import suppress
from functools import cache, reduce
from typing import Any

import numpy as np

from latent_ood.devices import use_jax
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, full_precision
from latent_ood.kernels.rows import blocks, squared_norms, zero_padded
from latent_ood.parallel import in_parallel, usable_cores

TILE = 256  # queries in a product, so that one shape compiles
_ROWS = 2**14  # in a product
_MIXED = 64  # columns
_LEAST_WORK = 2**36  # multiplications a core, on which codes save about as long as JAX takes to start
_MOST_BYTES = 2**29


def may_pay(queries: np.ndarray, reference: np.ndarray) -> bool:
    is_large = len(queries) * reference.size >= _LEAST_WORK * usable_cores() and reference.shape[1] >= 512
    return is_large and reference.size <= _MOST_BYTES and _multiplies_bytes()


def _multiplies_bytes() -> bool:
    """This level of AVX-512 includes the instruction. Earlier releases of JAX gain nothing from it."""
    from importlib.metadata import version

    has_instruction = "AVX512_ICL" in np.show_config("dicts")["SIMD Extensions"].get("found", ())
    return has_instruction and tuple(map(int, version("jaxlib").split(".")[:2])) >= (0, 12)


def can_start() -> bool:
    with suppress(InputError):  # as in a forked process
        return bool(use_jax())
    return False


def encoded(rows: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes, and [3, n]: each one's step, how far at most rounding moved it, and at most half its squared length."""
    width = rows.shape[1] + -rows.shape[1] % _MIXED
    codes, terms = np.empty((len(rows), width), np.int8), np.empty((3, len(rows)), np.float32)

    def of_block(part: slice) -> None:
        centered = np.zeros(codes[part].shape, np.float32)
        np.subtract(rows[part], mean, out=centered[:, : rows.shape[1]])
        mixed = (centered.reshape(-1, _MIXED) @ _rotation()).reshape(centered.shape)
        steps = np.maximum(np.maximum(mixed.max(1), -mixed.min(1)), 1e-30) / 127
        mixed *= 1 / steps[:, None]
        codes[part] = whole = np.rint(mixed, out=centered)
        mixed -= whole
        moved, lengths = (steps * np.sqrt(squared_norms(x)) for x in (mixed, whole))
        terms[:, part] = steps, 1.01 * moved + 1e-4 * lengths, (0.5 - (width + 16) * 2.0**-23) * np.square(lengths)

    in_parallel(of_block, blocks(len(rows), max(1, 2**18 // width)))
    return codes, terms


@cache
def _rotation() -> np.ndarray:
    """Hadamard's, with irregular signs. It spreads a large value over many columns, which makes the steps finer."""
    signs = np.where(np.arange(_MIXED) ** 2 % 67 < 34, 1, -1)
    return (signs[:, None] * reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8).astype(np.float32)


class Codes:
    """Those of a reference, in blocks of one size."""

    def __init__(self, rows: np.ndarray, mean: np.ndarray) -> None:
        (codes, terms), jax, self._mean, self._count = encoded(rows, mean), use_jax(), mean, len(rows)
        size = -(-len(rows) // len(blocks(len(rows), _ROWS)))
        self._starts = [min(start, len(rows) - size) for start in range(0, len(rows), size)]  # the last overlaps
        parts, self._cpu = [slice(start, start + size) for start in self._starts], jax.local_devices(backend="cpu")[0]
        with jax.core.eval_context():
            self._blocks = jax.device_put([(codes[part], terms[:, part]) for part in parts], self._cpu)

    def reached(self, queries: np.ndarray, reach: np.ndarray, parts: list[slice]) -> np.ndarray:
        """[parts, n]: whether a row may be within its squared distance `reach` of any query of that part."""
        codes, (steps, moved, halves) = encoded(queries, self._mean)
        radii = 1.001 * (np.sqrt(np.maximum(reach, 0)) + moved)
        terms, jax = np.column_stack([steps, radii, np.square(radii) / 2 - halves + 1e-30]), use_jax()
        marks = np.zeros((len(parts), self._count), bool)
        for first in range(0, len(queries), TILE):
            tile = [zero_padded(x[first : first + TILE], TILE, dtype) for x, dtype in ((codes, "i1"), (terms, "f4"))]
            for start, block in zip(self._starts, self._blocks, strict=True):
                with jax.core.eval_context(), full_precision(*block):
                    pairs = np.asarray(_program()(*jax.device_put(tile, self._cpu), *block))
                for own, part in zip(marks[:, start : start + pairs.shape[1]], parts, strict=True):
                    own |= pairs[max(0, part.start - first) : max(0, part.stop - first)].any(0)
        return marks


@cache
def _program() -> Any:
    def may_be_near(queries: Array, own: Array, rows: Array, terms: Array) -> Array:
        """Whether the codes' squared distance is at most that of a query's radius plus what moved the row."""
        (own_steps, radii, room), (steps, moved, halves) = own.T[:, :, None], terms
        # After a transpose, XLA would widen the codes, and take fourteen times as long.
        products = use_jax().lax.dot_general(queries, rows, (((1,), (1,)), ((), ())), preferred_element_type=np.int32)
        return products.astype(np.float32) * own_steps * steps + room + moved * (radii + moved / 2) >= halves

    return use_jax().jit(may_be_near)
