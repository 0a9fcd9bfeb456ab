"""Exact kNN against FAISS `IndexFlatL2`, with index building included."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import threadpoolctl
from benchmarks import latents
from benchmarks.harness import Case, Inputs, Work
from scipy.spatial.distance import cdist

import latent_ood as lo
from latent_ood.kernels.rows import blocks, unit_rows

Points = Callable[[], tuple[np.ndarray, np.ndarray]]  # queries and reference
_SINGLES = 200


def _latents(inputs: Inputs, width: int, references: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    arrays = latents.load(width, inputs.data, inputs.cache)
    rows = np.random.default_rng(0).permutation(len(arrays["reference"]))[:references]
    return unit_rows(arrays["queries"]), unit_rows(arrays["reference"][rows])


def _isotropic() -> tuple[np.ndarray, np.ndarray]:
    queries, reference = map(unit_rows, np.random.default_rng(0).standard_normal((2, 10_000, 256), np.float32))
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


def exact(points: Points, k: int, answers: dict[str, np.ndarray]) -> tuple[bool, str]:
    """Ours against float64 differences on a few queries, and against each peer on all."""
    queries, reference = points()
    few = np.hstack([cdist(queries[:32], reference[part]) for part in blocks(len(reference), 2**14)])
    truth, ours = np.partition(few, k - 1)[:, k - 1], [x for name, x in answers.items() if name.startswith("ours")]
    error = max(np.abs(x[:32] / truth - 1).max() for x in ours)
    gap = max(np.abs(np.square(x) - np.square(ours[0])).max() for x in answers.values())
    return error <= 1e-4 and gap <= 1e-4, f"error {error:.0e} against float64, squares within {gap:.0e} of the peer's"


def cases(inputs: Inputs) -> Iterator[Case]:
    jobs = [
        ("latents", partial(_latents, inputs, 256), (1, 10, 100)),
        ("latents", partial(_latents, inputs, 512), (1, 10, 100)),
        ("latents", partial(_latents, inputs, 2048), (50, 1000)),
        ("isotropic", _isotropic, (1, 100)),
        ("latents", partial(_latents, inputs, 256, 100), (1, 10)),
    ]
    for kind, points, ks in jobs:
        (m, width), n = (x := points())[0].shape, len(x[1])
        for k in ks:
            sides = {"ours": partial(_ours, points, k), "FAISS": partial(_faiss, points, k)}
            yield Case(f"kNN, {kind}, {m} x {n} x {width}, k={k}", sides, partial(exact, points, k), 2 * m * n * width)
    for k in (1, 50):
        sides = {"ours": partial(_ours_singly, jobs[0][1], k), "FAISS": partial(_faiss_singly, jobs[0][1], k)}
        yield Case(f"kNN, {_SINGLES} single queries on a fitted detector, k={k}", sides, partial(exact, jobs[0][1], k))
