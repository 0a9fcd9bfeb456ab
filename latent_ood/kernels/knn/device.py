"""The whole search as one JAX program: a shortlist, its measurement, the proof, and what follows where that fails.

Shapes are fixed, so it measures a fixed window of the shortlist around each rank. An unproven query is searched again
with a wider window and around a nearer origin, where the product rounds less. Where that does not help, as among many
ties, it is measured against every row by differences.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Float, Int

from latent_ood.kernels.arrays import full_precision
from latent_ood.kernels.compiling import Program
from latent_ood.kernels.knn.products import Plan, products, rounded_terms
from latent_ood.kernels.knn.proof import TOLERANCE, Shortlist, rounding
from latent_ood.kernels.knn.select import largest, merged
from latent_ood.kernels.rows import lengths, squared_norms
from latent_ood.kernels.sharding import over_devices

_RETRIED = 64  # queries around one new origin
_WIDER = 128  # places, by which their windows grow
_POOLED = 16_384  # queries among which those are chosen
_CACHED_VALUES = 2**19  # of differences, on a CPU
_UNDERFLOW = 1e-30  # more than a sum of squares can lose to it
_NO_ROW = -1  # in place of a neighbour that is infinitely far

Ranks = tuple[int, ...]


@partial(Program, static=("ranks", "plan"))
def search(
    queries: Float[Array, "m d"], reference: Float[Array, "n d"], ranks: Ranks, plan: Plan
) -> tuple[Float[Array, "m k"], Int[Array, "m k"]]:
    """Each query's neighbour of each rank. Only the distance to it, measured last, is differentiated."""
    dtype = jnp.result_type(queries, reference)
    if not len(queries):
        return jnp.zeros((0, len(ranks)), dtype), jnp.zeros((0, len(ranks)), jnp.int32)

    def on_one_device(queries: Array, reference: Array) -> tuple[Array, Array]:
        is_finite = jnp.isfinite(queries).all(1, keepdims=True)
        queries = jnp.where(is_finite, queries, 0).astype(dtype)
        # The barrier keeps XLA from working through a constant reference while it compiles.
        fixed = lax.optimization_barrier(lax.stop_gradient((queries, reference)))
        rows = jnp.where(is_finite, _bounded_under_vmap(partial(_neighbors, ranks, plan))(*fixed), _NO_ROW)
        return _distances(queries, reference, rows, plan), rows

    with full_precision(queries):
        return over_devices(on_one_device, queries, reference)


@partial(Program, static=("ranks", "plan"))
def checked_distances(
    queries: Float[Array, "m d"], reference: Float[Array, "n d"], ranks: int | Ranks, plan: Plan
) -> tuple[Float[Array, "m *k"], Bool[Array, ""]]:
    """The distances alone, in the shape of `ranks`, and whether every value of the arguments was finite."""
    distances, _ = search(queries, reference, (ranks,) if isinstance(ranks, int) else ranks, plan)
    return distances.reshape(len(queries), *np.shape(ranks)), jnp.isfinite(queries).all() & jnp.isfinite(
        reference
    ).all()


def _bounded_under_vmap(find: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Sets of queries become one set, and references take turns. A plain `vmap` would multiply every block."""
    mappable = custom_vmap(find)

    @mappable.def_vmap
    def rule(count: int, is_mapped: list[bool], queries: Array, reference: Array) -> tuple[Array, bool]:
        queries = queries if is_mapped[0] else jnp.broadcast_to(queries, (count, *queries.shape))
        if is_mapped[1]:
            return lax.map(lambda pair: mappable(*pair), (queries, reference)), True
        if not count:
            return lax.map(lambda own: mappable(own, reference), queries), True
        return mappable(queries.reshape(-1, queries.shape[2]), reference).reshape(*queries.shape[:2], -1), True

    return mappable


def _neighbors(ranks: Ranks, plan: Plan, queries: Array, reference: Array) -> Int[Array, "m k"]:
    sample = reference[:: max(1, len(reference) // 256)]
    center = jnp.where(jnp.isfinite(sample), sample, 0).mean(0)  # any central point will do
    attempt = partial(_attempt, ranks, plan, reference)

    def of_pool(pool: Array) -> Array:
        return _retried(attempt, pool, *_in_chunks(partial(attempt, center, None), plan.queries, pool))

    return _in_chunks(of_pool, _POOLED, queries)


def _retried(attempt: Callable[..., tuple[Array, Array]], queries: Array, rows: Array, proven: Array) -> Array:
    """Each round takes an unproven query as the origin, with the unproven ones nearest to it.

    After a round that proves under an eighth of them, the next is by differences, and proves all. So no input costs
    more than eight products and one pass of differences.
    """

    def one_round(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, pending, by_differences = state
        origin = queries[pending.argmax()]
        nearness = -jnp.minimum(squared_norms(queries - origin), 1e38).astype(jnp.float32)
        chosen = largest(jnp.where(pending, nearness, -jnp.inf)[None], min(_RETRIED, len(queries)))[1][0]
        was_pending = pending[chosen]  # those come first
        found, proven = attempt(origin, jnp.where(by_differences, was_pending.sum(), 0), queries[chosen])
        newly_proven = was_pending & proven
        rows = rows.at[chosen].set(jnp.where(newly_proven[:, None], found, rows[chosen]))
        return rows, pending.at[chosen].set(was_pending & ~proven), 8 * newly_proven.sum() < was_pending.sum()

    return lax.while_loop(lambda state: state[1].any(), one_round, (rows, ~proven, jnp.zeros_like(proven[0])))[0]


def _attempt(
    ranks: Ranks, plan: Plan, reference: Array, origin: Array, measured: Array | None, queries: Array
) -> tuple[Int[Array, "m k"], Bool[Array, " m"]]:
    """Neighbours, and whether they are proven.

    `measured` is None in a first attempt. In a retry it is how many leading queries go by differences, or 0.
    """
    points = (queries - origin).astype(jnp.float32)
    plan = plan if measured is None else plan._replace(in_bfloat16=False)  # a retry needs the least rounding

    def by_product(block: Array) -> Array:
        rows = (block - origin).astype(jnp.float32)
        rows = lax.optimization_barrier(rows) if plan.on_cpu else rows  # fused, the product is a third slower
        return products(points, rows, plan.in_bfloat16) - squared_norms(rows) / 2

    def by_differences(block: Array) -> Array:
        def add_query(place: Array, scores: Array) -> Array:
            return scores.at[place].set(-jnp.log(lengths(block - queries[place])).astype(jnp.float32))  # at any scale

        return lax.fori_loop(0, measured, add_query, jnp.zeros_like(points, shape=(len(points), len(block))))

    def scores(block: Array) -> Array:
        return by_product(block) if measured is None else lax.cond(measured > 0, by_differences, by_product, block)

    windows = [_window(rank, reference.shape, plan, 0 if measured is None else _WIDER) for rank in ranks]
    count = max(window.stop for window in windows)
    shortlist = Shortlist(*_best_rows(scores, reference, count, plan), squared_norms(points))
    rows, proven = _measure(queries, reference, shortlist, ranks, windows, plan)
    return rows, proven if measured is None else proven | (measured > 0)


def _best_rows(scores: Callable[[Array], Array], reference: Array, count: int, plan: Plan) -> tuple[Array, Array]:
    """The `count` largest scores and their rows, a block of the reference at a time."""
    turns = -(-len(reference) // plan.rows)
    size = -(-len(reference) // turns)

    def of_block(turn: Any) -> tuple[Array, Array]:
        # The last block overlaps the one before it, since padding would copy the reference.
        start = jnp.minimum(turn * size, len(reference) - size).astype(jnp.int32)
        own = scores(lax.dynamic_slice_in_dim(reference, start, size))
        counts = (start + jnp.arange(size) >= turn * size) & ~jnp.isnan(own)
        values, columns = largest(jnp.where(counts, own, -jnp.inf), count, plan.on_cpu)
        return values, jnp.where(values > -jnp.inf, start + columns, _NO_ROW)

    if turns == 1:
        return of_block(0)
    like = jax.eval_shape(of_block, 0)[0]
    lowest = jnp.full_like(like, -np.inf, "float32", (len(like), count))
    nothing = lowest, jnp.full_like(lowest, _NO_ROW, "int32")
    return lax.fori_loop(0, turns, lambda turn, best: merged([best, of_block(turn)], count, plan.on_cpu), nothing)


def _window(rank: int, shape: tuple[int, ...], plan: Plan, more: int) -> range:
    """The places in a shortlist that are measured for a rank.

    Neighbours lie closer together at larger ranks, and a wider product rounds more. A retry costs a CPU less than
    a GPU, and each place more.
    """
    count, width = shape
    margin = more + (5 + rank // 16 + width // 256 if plan.on_cpu else 7 + rank // 8 + width // 32)
    return range(max(0, rank - 1 - margin), min(count, rank + margin))


def _measure(
    queries: Array, reference: Array, shortlist: Shortlist, ranks: Ranks, windows: list[range], plan: Plan
) -> tuple[Int[Array, "m k"], Bool[Array, " m"]]:
    """Orders the windows by differences. That is proof if no row before a window is farther, and none after nearer."""
    places = np.unique(np.concatenate(windows))
    rows, own_places = shortlist.rows[:, places], np.searchsorted(places, np.array(ranks) - 1)
    nearness, order = lax.top_k(-_distances(queries, reference, rows, plan), int(own_places.max()) + 1)
    squares, estimates = jnp.square(nearness[:, own_places]), shortlist.estimates()

    first, last = np.array([(window[0], window[-1]) for window in windows]).T
    error = rounding(shortlist, np.array(ranks), rounded_terms(queries.shape[1], plan.in_bfloat16)) + _UNDERFLOW
    none_farther = (first == 0) | (estimates[:, first] + error <= squares * (1 + 2 * TOLERANCE))
    none_nearer = (last == len(reference) - 1) | (estimates[:, last] - error >= squares * (1 - 2 * TOLERANCE))
    is_zero = nearness[:, own_places] == 0
    proven = none_farther & (none_nearer | is_zero) & jnp.isfinite(error + squares)
    return jnp.take_along_axis(rows, order[:, own_places], 1), proven.all(1)


def _distances(queries: Array, reference: Array, rows: Int[Array, "m k"], plan: Plan) -> Float[Array, "m k"]:
    @jax.checkpoint  # or `grad` would keep every chunk's differences
    def of_chunk(queries: Array, rows: Array) -> Array:
        differences = jnp.where(rows[..., None] == _NO_ROW, 0, reference[rows] - queries[:, None])
        return jnp.where(rows == _NO_ROW, jnp.inf, lengths(differences))

    most = min(plan.rows, _CACHED_VALUES // queries.shape[1]) if plan.on_cpu else plan.rows
    return _in_chunks(of_chunk, max(1, most // rows.shape[1]), queries, rows)


def _in_chunks(function: Callable[..., Any], most: int, *matrices: Array) -> Any:
    """Applies a function of rows to at most `most` at a time. The last chunk is filled up, so it compiles once."""
    count = len(matrices[0])
    if (chunks := -(-count // most)) == 1:
        return function(*matrices)
    padded = [jnp.pad(x, ((0, -count % chunks), (0, 0)), "edge").reshape(chunks, -1, x.shape[1]) for x in matrices]
    found = lax.map(lambda chunk: function(*chunk), padded)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], found)
