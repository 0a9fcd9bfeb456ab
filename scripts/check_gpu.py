"""Checks that a GPU's answers are exact, from a bare checkout with no data. All inputs are synthetic.

    python scripts/check_gpu.py [--json=gpu.json]

`--small` rehearses it on a CPU. For timings, run `python scripts/benchmark.py gpu`.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np
from benchmarks import latents, training
from flax import linen as nn
from scipy.spatial.distance import cdist

from latent_ood.api.distances import kth_neighbor_distance
from latent_ood.kernels.subspace import class_directions, spectral_discrepancy
from latent_ood.models.inference import run_batches
from latent_ood.models.resnet20 import ResNet20
from latent_ood.models.resnet50 import ResNet50

Result = dict[str, Any]


def knn_exactness(count: int, spread: float) -> Result:
    points = latents.synthetic(count + 200, 0, 256, spread)["reference"]
    points[:20] = points[-20:]  # duplicates
    found = kth_neighbor_distance(points[:200], points[200:], (1, 10, 100), devices=jax.local_devices())
    truth = np.sort(cdist(points[:200], points[200:]))[:, [0, 9, 99]]
    worst = (np.abs(found - truth) / np.maximum(1e-4 * truth, 1e-6)).max()
    return {"error_over_tolerance": float(worst), "passed": bool(worst <= 1)}


def features_match_the_cpu(network: nn.Module, channels: int) -> Result:
    images = np.repeat(training.examples(8)[0], channels, -1)
    variables = jax.device_get(network.lazy_init(jax.random.key(0), images))
    found = run_batches(network, variables, images).features
    truth = jax.jit(network.apply)(*jax.device_put((variables, images), jax.devices("cpu")[0])).features
    error = float(np.abs(found - np.asarray(truth)).max() / np.abs(truth).max())
    return {"relative_error": error, "passed": error <= 1e-4}


def subspace_exactness() -> Result:
    points = latents.synthetic(200, 0, 256)["reference"]
    direction = np.linalg.svd(points.astype(float))[2][0]
    found = spectral_discrepancy(points, class_directions(points, np.zeros(200)))
    error = float(np.abs(found - np.arccos(np.abs(points @ direction))).max())
    return {"error_in_radians": error, "passed": error <= 1e-4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the results here, after each step")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if jax.default_backend() == "cpu" and not args.small:
        sys.exit("JAX finds no GPU; --small rehearses the script on the CPU")
    rows = 500 if args.small else 40_000
    steps = {
        **{f"kNN exact, spread {s}": partial(knn_exactness, rows, s) for s in (0.3, 4e-3, 1e-5)},
        "subspace angles exact": subspace_exactness,
        "ResNet-20 matches the CPU": partial(features_match_the_cpu, ResNet20(10), 1),
        "ResNet-50 matches the CPU": partial(features_match_the_cpu, ResNet50(7, width=4 if args.small else 64), 3),
    }
    results: dict[str, Result] = {"machine": {"device": jax.devices()[0].device_kind, "jax": jax.__version__}}
    print(results["machine"])
    for name, step in steps.items():
        try:
            results[name] = step()
        except jax.errors.JaxRuntimeError as error:  # such as running out of memory: the other steps still count
            results[name] = {"passed": False, "error": str(error)[:300]}
        print(f"{name:44} {results[name]}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))
    if failed := [name for name, result in results.items() if result.get("passed") is False]:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
