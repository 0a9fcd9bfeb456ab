"""Times exact kNN against FAISS `IndexFlatL2`, in turns, in one run, with index building included.

    pip install ".[benchmark]" && python scripts/benchmark_knn.py [--workdir=runs/mstar]

With a workdir, the points are its first seed's latents of the two noisy sets; otherwise they are synthetic.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import threadpoolctl
from workloads import clustered_latents, float64_distances

from latent_ood.kernels.knn import kth_neighbor_distance
from latent_ood.kernels.rows import unit_rows
from latent_ood.workdir import Workdir


def faiss_distance(queries: np.ndarray, reference: np.ndarray, k: int) -> np.ndarray:
    if "faiss" not in sys.modules:
        # FAISS' old OpenBLAS takes a newer CPU for a Pentium 4, and runs four times slower. NumPy's knows better.
        for library in threadpoolctl.threadpool_info():
            if library["internal_api"] == "openblas":
                os.environ.setdefault("OPENBLAS_CORETYPE", library["architecture"])
    import faiss

    index = faiss.IndexFlatL2(reference.shape[1])
    index.add(reference)
    return np.sqrt(np.maximum(index.search(queries, k)[0][:, -1], 0))


def cached_latents(workdir: Path, name: str) -> np.ndarray:
    with np.load(Workdir(workdir).cache(0) / f"{name}.npz") as stored:
        return unit_rows(stored["features"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workdir", type=Path)
    parser.add_argument("--rows", type=int, default=10_000, help="synthetic queries, and as many references")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.workdir:
        queries, reference = (cached_latents(args.workdir, name) for name in ("test_noisy", "reference"))
    else:
        queries, reference = np.split(clustered_latents(2 * args.rows, 256, spread=0.3), 2)
    print(f"{len(queries)} x {len(reference)} x {reference.shape[1]}, {'real' if args.workdir else 'synthetic'}")

    for k in (1, 10, 100):
        truth = float64_distances(queries[:200], reference, k)
        seconds: dict[str, list[float]] = {"ours": [], "FAISS": []}
        errors = {}
        for _ in range(1 + args.rounds):
            for name, search in (("ours", kth_neighbor_distance), ("FAISS", faiss_distance)):
                time.sleep(0.3)  # lets the other side's threads stop spinning
                start = time.perf_counter()
                distances = search(queries, reference, k)
                seconds[name].append(time.perf_counter() - start)
                errors[name] = np.abs(distances[:200] / truth - 1).max()
        ours, theirs = (statistics.median(times[1:]) for times in seconds.values())
        print(
            f"k={k:<4} ours {ours:.3f} s (first call {seconds['ours'][0]:.2f})  FAISS {theirs:.3f} s  "
            f"{theirs / ours:.2f}x  relative error: ours {errors['ours']:.0e}, FAISS {errors['FAISS']:.0e}"
        )
        if errors["ours"] > 1e-4:
            sys.exit("our distances are not exact")


if __name__ == "__main__":
    main()
