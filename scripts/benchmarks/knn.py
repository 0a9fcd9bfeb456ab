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
from latent_ood.parallel import in_parallel

Points = Callable[[], tuple[np.ndarray, np.ndarray]]  # queries and reference
_SINGLES = 200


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


def exact(points: Points, k: int, answers: dict[str, np.ndarray]) -> tuple[bool, str]:
    """Against float64 differences, on a few queries."""
    queries, reference = points()
    few = np.hstack(in_parallel(lambda part: cdist(queries[:32], reference[part]), blocks(len(reference), 2**14)))
    truth = np.partition(few, k - 1)[:, k - 1]
    errors = {name: np.abs(x[:32] / truth - 1).max() for name, x in answers.items()}
    listed = ", ".join(f"{error:.0e} ({name})" for name, error in errors.items())
    return all(error <= 1e-4 for error in errors.values()), f"error against float64 {listed}"


def squares_agree(answers: dict[str, np.ndarray]) -> tuple[bool, str]:
    gap = np.ptp(np.square(list(answers.values())), axis=0).max()
    return gap <= 1e-4, f"squares within {gap:.0e} of the peer's"


def cases(inputs: Inputs) -> Iterator[Case]:
    jobs = [
        ("latents", partial(_latents, inputs, 256), (1, 10, 100)),
        ("latents", partial(_latents, inputs, 512), (1, 10, 100)),
        ("latents", partial(_latents, inputs, 2048), (50, 1000)),
        ("isotropic", partial(_isotropic, 200 if inputs.small else 10_000), (1, 100)),
        ("latents", partial(_latents, inputs, 256, 100), (1, 10)),
    ]
    for kind, points, ks in jobs:
        (m, width), n = (x := points())[0].shape, len(x[1])
        for k in ks:
            sides = {"ours": partial(_ours, points, k), "FAISS": partial(_faiss, points, k)}
            name = f"kNN, {kind}, {m} x {n} x {width}, k={k}"
            yield Case(name, sides, partial(exact, points, k), squares_agree, 2 * m * n * width)
    for k in (1, 50):
        sides = {"ours": partial(_ours_singly, jobs[0][1], k), "FAISS": partial(_faiss_singly, jobs[0][1], k)}
        name = f"kNN, {_SINGLES} single queries on a fitted detector, k={k}"
        yield Case(name, sides, partial(exact, jobs[0][1], k), squares_agree)
