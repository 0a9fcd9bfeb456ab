"""Checks exactness and times training and kNN on a GPU, from a bare checkout with no data.

    python scripts/check_gpu.py [--json=gpu.json]

It needs only JAX, Flax, Optax, jaxtyping and SciPy. Work is ordered by importance, and none starts after `--budget`
seconds, so that it ends within 8 minutes. `--small` rehearses it on a CPU. All inputs are synthetic.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np
from flax import linen as nn
from workloads import clustered_latents, float64_distances, paper_recipe, random_examples

from latent_ood.kernels.knn import kth_neighbor_distance
from latent_ood.kernels.subspace import class_directions, spectral_discrepancy
from latent_ood.models.inference import run_batches
from latent_ood.models.resnet20 import ResNet20
from latent_ood.models.resnet50 import ResNet50
from latent_ood.training.seeds import SeedTrainer
from latent_ood.training.step import initial_state

Result = dict[str, Any]


def timed(work: Callable[[], Any], repeats: int) -> Result:
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return {"cold_s": round(seconds[0], 3), "warm_s": round(statistics.median(seconds[1:]), 5)}


def knn_exactness(count: int, spread: float) -> Result:
    points = clustered_latents(count + 200, 256, spread)
    points[:20] = points[-20:]  # duplicates
    found = kth_neighbor_distance(points[:200], points[200:], (1, 10, 100))
    truth = np.stack([float64_distances(points[:200], points[200:], k) for k in (1, 10, 100)], 1)
    worst = (np.abs(found - truth) / np.maximum(1e-4 * truth, 1e-6)).max()
    return {"error_over_tolerance": float(worst), "passed": bool(worst <= 1)}


def features_match_the_cpu(network: nn.Module, channels: int) -> Result:
    images = np.repeat(random_examples(8).inputs, channels, -1)
    variables = jax.device_get(network.lazy_init(jax.random.key(0), images))
    found = run_batches(network, variables, images).features
    truth = jax.jit(network.apply)(*jax.device_put((variables, images), jax.devices("cpu")[0])).features
    error = float(np.abs(found - np.asarray(truth)).max() / np.abs(truth).max())
    return {"relative_error": error, "passed": error <= 1e-4}


def subspace_exactness() -> Result:
    points = clustered_latents(200, 256, 0.3)
    direction = np.linalg.svd(points.astype(float))[2][0]
    found = spectral_discrepancy(points, class_directions(points, np.zeros(200)))
    error = float(np.abs(found - np.arccos(np.abs(points @ direction))).max())
    return {"error_in_radians": error, "passed": error <= 1e-4}


def training(count: int, dtype: str, seeds_per_device: int, repeats: int) -> Result:
    recipe, examples, seeds = paper_recipe(dtype), random_examples(count), seeds_per_device * jax.local_device_count()
    trainer = SeedTrainer(recipe, examples, seeds)
    state, losses = trainer.stack([initial_state(recipe, seed, examples) for seed in range(seeds)]), []

    def epoch() -> None:
        nonlocal state
        state, metrics = trainer.train_epoch(state, len(losses))
        losses.append(metrics[0]["loss"])

    times = timed(epoch, repeats)
    rate = seeds * count / times["warm_s"]
    study = {"images_per_s": round(rate), "minutes_for_the_study": round(50 * 500 * 806 / rate / 60, 1)}
    return times | study | {"passed": bool(np.isfinite(losses).all())}


def knn_time(queries: int, references: int, width: int, k: int) -> Result:
    points = clustered_latents(queries + references, width, 0.3)
    return timed(lambda: kth_neighbor_distance(points[:queries], points[queries:], k), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the results here, after each step")
    parser.add_argument("--budget", type=float, default=330)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if jax.default_backend() == "cpu" and not args.small:
        sys.exit("JAX finds no GPU; --small rehearses the script on the CPU")
    rows, images, epochs = (500, 4, 1) if args.small else (10_000, 806, 10)
    steps = {
        **{f"kNN exact, spread {s}": partial(knn_exactness, rows, s) for s in (0.3, 4e-3, 1e-5)},
        "subspace angles exact": subspace_exactness,
        "ResNet-20 matches the CPU": partial(features_match_the_cpu, ResNet20(10), 1),
        **{f"kNN {rows} x {rows} x 256, k={k}": partial(knn_time, rows, rows, 256, k) for k in (1, 10, 100)},
        **{
            f"training, {dtype}, {seeds} seeds a device": partial(training, images, dtype, seeds, epochs)
            for dtype, seeds in (("float32", 1), ("bfloat16", 1), ("bfloat16", 2 if args.small else 10))
        },
        "ResNet-50 matches the CPU": partial(features_match_the_cpu, ResNet50(7, width=4 if args.small else 64), 3),
        f"kNN {rows} x {20 * rows} x 512, k=50": partial(knn_time, rows, 20 * rows, 512, 50),
    }
    results: dict[str, Result] = {"machine": {"device": jax.devices()[0].device_kind, "jax": jax.__version__}}
    deadline = time.monotonic() + args.budget
    print(results["machine"])
    for name, step in steps.items():
        try:
            results[name] = step() if time.monotonic() < deadline else {"skipped": "out of time"}
        except jax.errors.JaxRuntimeError as error:  # such as running out of memory: the other steps still count
            results[name] = {"passed": False, "error": str(error)[:300]}
        print(f"{name:44} {results[name]}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))
    if failed := [name for name, result in results.items() if result.get("passed") is False]:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
