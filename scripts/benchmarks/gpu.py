"""The rows for a GPU, against PyTorch and pytorch-ood, on synthetic inputs on the card."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import trees
from support import ROOT
from support.harness import FAILED, PASSED, Case, Check, Result, Work
from support.inputs import Arrays, Inputs
from support.machine import product_gflops

import latent_ood as lo
from benchmarks import detectors, knn, latents, training
from latent_ood import runtime


def set_environment(small: bool) -> None:
    """Call before JAX is imported."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card
    if small:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1", LATENT_OOD_SCORING="device")
    runtime.configure()


def card(small: bool) -> dict[str, str | int]:
    """Its name and its limits."""
    import jax

    if jax.default_backend() == "cpu" and not small:
        raise SystemExit("JAX finds no GPU; --small rehearses on the CPU")
    limit = partial(product_gflops, jax.numpy, 256 if small else 16_384)
    return {
        "device": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}",
        "float32_gflops": limit("float32", precision="highest"),
        "bfloat16_gflops": limit("bfloat16"),
    }


@lru_cache(1)  # a side's process serves every detector
def _drawn(inputs: Inputs, draw: Callable[[int, int, int], Arrays], *shape: int) -> Arrays:
    return inputs.once("_".join(map(str, (draw.__name__, *shape))), draw, *shape)


def _points(inputs: Inputs, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    arrays = _drawn(inputs, latents.synthetic, *shape)
    return arrays["queries"], arrays["reference"]


def _our_search(points: knn.Points, k: int, under_jit: bool = False) -> Work:
    """Under `jit` it cannot check its inputs, which the peer never does."""
    import jax

    queries, reference = jax.block_until_ready(jax.device_put(points()))
    search = partial(lo.kth_neighbor_distance, k=k)
    search = jax.jit(search) if under_jit else search
    return lambda: np.asarray(search(queries, reference))


def _pytorch_search(points: knn.Points, k: int, device: str) -> Work:
    import torch

    queries, reference = (torch.from_numpy(array).to(device) for array in points())

    def work() -> np.ndarray:
        norms, found = reference.square().sum(1), []
        for block in queries.split(max(1, 2**30 // len(reference))):
            nearest = torch.addmm(norms, block, reference.T, alpha=-2).topk(k, largest=False, sorted=False).values
            found.append((nearest.amax(1) + block.square().sum(1)).clamp(min=0).sqrt())
        return torch.cat(found).cpu().numpy()

    return work


def _search_case(inputs: Inputs, device: str, n: int, m: int, width: int, k: int) -> Case:
    points = partial(_points, inputs, n, m, width)
    sides = {
        "ours": partial(_our_search, points, k),
        "ours, under jit": partial(_our_search, points, k, under_jit=True),
        "PyTorch": partial(_pytorch_search, points, k, device),
    }
    case = knn.case(f"{m} x {n} x {width}", sides, points, k, 2 * m * n * width)
    return case._replace(hurried=True, limit="float32_gflops")


def _training_case(small: bool, device: str) -> Case:
    """Every side trains one seed at a time: under `vmap`, a GPU's convolutions are several times slower."""
    count, epochs = (8, 8) if small else (806, 50)
    ours = partial(training.ours, training.blocks(small), count, 1, epochs, whole_epochs=True)
    sides = {"ours, bfloat16": partial(ours, "bfloat16")}
    if not small:  # the training group rehearses this one
        sides["ours, float32"] = ours
    variables, compile_mode = training.initial_variables(training.blocks(small)), None if small else "reduce-overhead"
    sides["PyTorch"] = partial(training.pytorch, variables, count, epochs, device, compile_mode)
    return training.case("ResNet-20 training", sides, count * epochs)._replace(hurried=True, limit="bfloat16_gflops")


def _study(inputs: Inputs) -> Result:
    """The shift study's one command, from nothing compiled to its report, on synthetic chips in SAMPLE's numbers."""
    inputs.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=inputs.cache) as name:
        folder = Path(name)
        chips = trees.write_sample(folder / "sample", size=16 if inputs.small else 128)
        # As much noise again stands in for COIL-100.
        keys = {"data.root": chips, "train.dtype": "bfloat16", "analysis.rayleigh_count": 2 * 7200}
        command = [sys.executable, *inputs._replace(cache=folder).train_arguments("sample", "study", keys)]
        began = time.perf_counter()
        subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/xla"})
        seconds, table = (
            time.perf_counter() - began,
            pd.read_csv(folder / "study" / "results.csv").dropna(subset="seed"),
        )
    accuracies = table.query("dataset == 'test_noisy' and metric == 'mean_class_accuracy'").value
    detail = f"{seconds:.0f} s for {len(accuracies)} seeds; the worst has an accuracy of {accuracies.min():.2f}"
    return {"status": PASSED if accuracies.min() > 0.1 else FAILED, "detail": detail}  # which is chance


def cases(inputs: Inputs) -> Iterator[Case | Check]:
    """The most wanted first."""
    device, (n, m, width) = ("cpu", (1200, 400, 32)) if inputs.small else ("cuda", (50_000, 10_000, 2048))
    searches = [(1_000_000, 10_000, 512, k) for k in (50, 1000)] + [(10_000, 10_000, 256, k) for k in (1, 100)]
    yield _training_case(inputs.small, device)
    for search in [(1200, 100, 32, 50)] if inputs.small else searches:
        yield _search_case(inputs, device, *search)
    yield from detectors.twins(f"{n} x {width}", partial(_drawn, inputs, latents.rectified, n, m, width), device)
    yield Check("the whole shift study", partial(_study, inputs))
