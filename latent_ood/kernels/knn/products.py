"""How a device takes the products that rank the reference: how large each is, and in which arithmetic."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from latent_ood.devices import accelerators, has_bfloat16_cores
from latent_ood.kernels.knn.scan import BLOCK_SIZE

_LEAST_QUERIES = 1024  # with fewer, reading the reference takes longer than multiplying by it
_MEMORY_SHARE = 1 / 16  # of a device that states its limit, for one product


class Plan(NamedTuple):
    rows: int  # of the reference, in one product
    queries: int = _LEAST_QUERIES
    in_bfloat16: bool = False
    on_cpu: bool = False


def plan_for(device: Any, shape: tuple[int, ...], block_size: int | None) -> Plan:
    """For a reference of that shape. A GPU gets products as large as its memory allows: each ends in a slow sort."""
    (count, width), in_bfloat16 = shape, has_bfloat16_cores(device)
    if device.platform == "cpu" and device not in accelerators():
        # Small products stay in the cache. But a reference of several blocks is centred again for each.
        rows = block_size or BLOCK_SIZE
        return Plan(rows, min(max(width, 256), _LEAST_QUERIES) if count <= rows else _LEAST_QUERIES, on_cpu=True)
    room = int(_MEMORY_SHARE * (device.memory_stats() or {}).get("bytes_limit", 0))
    if block_size or not room:
        return Plan(block_size or BLOCK_SIZE, in_bfloat16=in_bfloat16)
    rows = max(1, room // (4 * _LEAST_QUERIES + 6 * width))  # a row's scores, and its three bfloat16 parts
    return Plan(rows, max(_LEAST_QUERIES, _LEAST_QUERIES * rows // count), in_bfloat16)


def products(points: Float[Array, "m d"], rows: Float[Array, "n d"], in_bfloat16: bool) -> Float[Array, "m n"]:
    """In float32, or four times as fast on tensor cores, where each value is the sum of two bfloat16 numbers."""
    if not in_bfloat16:
        return jnp.matmul(points, rows.T, precision=lax.Precision.HIGHEST)  # a GPU's default is TF32
    (a, a_rest), (b, b_rest) = _in_two(points), _in_two(rows)
    left, right = jnp.concat([a_rest, a, a], axis=1), jnp.concat([b, b_rest, b], axis=1)
    return jnp.matmul(left, right.T, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def rounded_terms(width: int, in_bfloat16: bool) -> float:
    """The length of a float32 product that rounds as much as `products` may, for `proof.rounding`.

    In bfloat16, tensor cores add 3 * width terms, and may truncate: that errs by 12 width u |q| |r| in a squared
    distance, and the norms by width u (|q|² + |r|²). The terms that are left out come to 6 * 2^-16 |q| |r|.
    """
    return 3.6 * width + 400 if in_bfloat16 else width


def _in_two(values: Array) -> tuple[Array, Array]:
    leading = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)  # XLA would drop a cast there and back
    return leading.astype(jnp.bfloat16), (values - leading).astype(jnp.bfloat16)
