"""Exact kNN against FAISS `IndexFlatL2`, with index building included, and under `jit` against plain JAX."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import threadpoolctl
from scipy.spatial.distance import cdist
from support.harness import PEERS, Case, Work
from support.inputs import Inputs

import latent_ood as lo
from benchmarks import latents
from latent_ood.kernels.rows import blocks, unit_rows
from latent_ood.parallel import in_parallel

Points = Callable[[], tuple[np.ndarray, np.ndarray]]  # queries and reference
_SINGLES = 200
_JAX_BLOCKS = (250, 1000)  # queries in a product: the quickest for narrow rows, and for wide ones


def _latents(inputs: Inputs, width: int, references: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    arrays = latents.load(width, inputs, latents.synthetic)
    rows = np.random.default_rng(0).permutation(len(arrays["reference"]))[:references]
    return unit_rows(arrays["queries"]), unit_rows(arrays["reference"][rows])


def _isotropic(count: int) -> tuple[np.ndarray, np.ndarray]:
    queries, reference = map(unit_rows, np.random.default_rng(0).standard_normal((2, count, 256), np.float32))
    return queries, reference


def _ours(points: Points, k: int) -> Work:
    return partial(lo.kth_neighbor_distance, *points(), k)


def _faiss_index(reference: np.ndarray) -> Any:
    # FAISS' old OpenBLAS takes a newer CPU for a Pentium 4, and runs four times slower. NumPy's knows better.
    if "OPENBLAS_CORETYPE" not in os.environ:
        kernels = [x["architecture"] for x in threadpoolctl.threadpool_info() if x["internal_api"] == "openblas"]
        os.environ["OPENBLAS_CORETYPE"] = kernels[0] if kernels else ""
    import faiss

    index = faiss.IndexFlatL2(reference.shape[1])
    index.add(reference)
    return index


def _faiss(points: Points, k: int) -> Work:
    queries, reference = points()
    _faiss_index(reference[:1])
    return lambda: np.sqrt(np.maximum(_faiss_index(reference).search(queries, k)[0][:, -1], 0))


def _ours_singly(points: Points, k: int) -> Work:
    queries, reference = points()
    detector = lo.fit_detector("knn", reference, calibration=queries[-1000:], k=k)
    return lambda: np.concatenate([detector.score(row[None]) for row in queries[:_SINGLES]])


def _faiss_singly(points: Points, k: int) -> Work:
    queries, reference = points()
    index = _faiss_index(reference)
    return lambda: np.sqrt([index.search(unit_rows(row[None]), k)[0][0, -1] for row in queries[:_SINGLES]])


def _under_jit(search: Callable[..., Any], points: Points, k: int) -> Work:
    import jax

    program, arrays = jax.jit(partial(search, k=k)), jax.block_until_ready(jax.device_put(points()))
    return lambda: np.asarray(program(*arrays))


def _product_and_top_k(block: int, queries: Any, reference: Any, k: int) -> Any:
    """The plain way in JAX, which is not exact."""
    import jax
    import jax.numpy as jnp

    half_norms = jnp.square(reference).sum(1) / 2

    def of_query(query: Any) -> Any:
        # Without the barrier, XLA would sort each whole row to take one column.
        largest = jax.lax.optimization_barrier(jax.lax.top_k(query @ reference.T - half_norms, k)[0])
        return jnp.sqrt(jnp.maximum(query @ query - 2 * largest[-1], 0))

    return jax.lax.map(of_query, queries, batch_size=block)


def float64_distances(queries: np.ndarray, reference: np.ndarray, k: int) -> np.ndarray:
    """To the k-th neighbour, by differences, for a few queries."""
    parts = in_parallel(lambda part: cdist(queries, reference[part]), blocks(len(reference), 2**14))
    return np.partition(np.hstack(parts), k - 1)[:, k - 1]


def _exact(points: Points, k: int, answers: dict[str, np.ndarray]) -> tuple[bool, str]:
    """Our sides are held to float64 on a few queries. A peer's product rounds more, so only its squares must agree."""
    queries, reference = points()
    truth = float64_distances(queries[:32], reference, k)
    errors = {
        name: np.abs(x[:32] / truth - 1).max() for name, x in answers.items() if name.partition(",")[0] not in PEERS
    }
    gap = np.ptp(np.square(list(answers.values())), axis=0).max()
    listed = ", ".join(f"{error:.0e} ({name})" for name, error in errors.items())
    good = np.max([gap, *errors.values()]) <= 1e-4
    return good, f"error against float64 {listed}; all sides' squares within {gap:.0e}"


def case(name: str, sides: dict[str, Callable[[], Work]], points: Points, k: int, flops: float = 0) -> Case:
    return Case(f"kNN, {name}, k={k}", sides, partial(_exact, points, k), flops)


def cases(inputs: Inputs) -> Iterator[Case]:
    narrow, wide = partial(_latents, inputs, 256), partial(_latents, inputs, 2048)
    for kind, points, ks in (
        ("latents", narrow, (1, 10, 100)),
        ("latents", partial(_latents, inputs, 512), (10,)),
        ("latents", wide, (50, 1000)),
        ("isotropic", partial(_isotropic, 200 if inputs.small else 10_000), (1, 100)),
        ("latents", partial(narrow, 100), (1, 10)),
    ):
        (m, width), (n, _) = map(np.shape, points())
        for k in ks:
            sides = {"ours": partial(_ours, points, k), "FAISS": partial(_faiss, points, k)}
            yield case(f"{kind}, {m} x {n} x {width}", sides, points, k, 2 * m * n * width)
    for k in (1, 50):
        sides = {"ours": partial(_ours_singly, narrow, k), "FAISS": partial(_faiss_singly, narrow, k)}
        yield case(f"{_SINGLES} single queries on a fitted detector", sides, narrow, k)
    for points, ks in ((narrow, (1, 10, 100, 1000)), (wide, (50,))):
        (m, width), (n, _) = map(np.shape, points())
        searches = {"ours": lo.kth_neighbor_distance}
        searches |= {f"JAX, blocks of {block}": partial(_product_and_top_k, block) for block in _JAX_BLOCKS}
        for k in ks[:1] if inputs.small else ks:
            sides = {name: partial(_under_jit, search, points, k) for name, search in searches.items()}
            yield case(f"under jit, {m} x {n} x {width}", sides, points, k, 2 * m * n * width)
