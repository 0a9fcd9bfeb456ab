"""The candidates for a GPU, against PyTorch. It needs no data, and no other peer."""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np
from benchmarks import latents, training
from benchmarks.harness import Case, Inputs, Work, product_gflops
from benchmarks.knn import Points, exact

import latent_ood as lo

_STUDY_IMAGES = 50 * 500 * 806


def _points(references: int, queries: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    arrays = latents.synthetic(references, queries, width)
    return arrays["queries"], arrays["reference"]


def _ours(points: Points, k: int, algorithm: str) -> Work:
    import jax

    from latent_ood.kernels.knn.device import DeviceReference

    DeviceReference.precision = jax.lax.DotAlgorithmPreset[algorithm] if algorithm else jax.lax.Precision.HIGHEST
    return partial(lo.kth_neighbor_distance, *points(), k, devices=jax.local_devices())


def _pytorch(points: Points, k: int, device: str) -> Work:
    import torch

    def work(*arrays: np.ndarray) -> np.ndarray:
        queries, reference = (torch.from_numpy(array).to(device) for array in arrays)
        norms, found = reference.square().sum(1), []
        for block in queries.split(max(1, 2**30 // len(reference))):
            nearest = torch.addmm(norms, block, reference.T, alpha=-2).topk(k, largest=False, sorted=False).values
            found.append((nearest.amax(1) + block.square().sum(1)).clamp(min=0).sqrt())
        return torch.cat(found).cpu().numpy()

    return partial(work, *points())


def cases(inputs: Inputs) -> Iterator[Case]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card
    import jax

    if jax.default_backend() == "cpu" and not inputs.small:
        raise SystemExit("JAX finds no GPU; --small rehearses this group on the CPU")
    device, shrink = ("cpu", 100) if inputs.small else ("cuda", 1)
    size = 512 if inputs.small else 16_384
    exact_limit = product_gflops(jax.numpy, size, "float32", precision="highest")
    bf16_limit = product_gflops(jax.numpy, size, "bfloat16")
    # Three TF32 products are nearly as exact as one in float32, on tensor cores. The proof does not cover them yet.
    products = {"ours, float32": ""} | ({} if inputs.small else {"candidate, 3 x TF32": "TF32_TF32_F32_X3"})
    for references, width, ks in ((10_000, 256, (1, 100)), (1_000_000, 512, (50, 1000))):
        m, n = 10_000 // shrink, references // shrink
        points = partial(_points, n, m, width)
        for k in ks:
            sides = {name: partial(_ours, points, k, algorithm) for name, algorithm in products.items()}
            sides["PyTorch"] = partial(_pytorch, points, k, device)
            name = f"kNN, {m} x {n} x {width}, k={k}"
            yield Case(name, sides, partial(exact, points, k), 2 * m * n * width, fresh=True, gflops=exact_limit)

    count, epochs, groups = (16, 4, (1, 2)) if inputs.small else (806, 50, (1, 10, 50))
    sides = {
        f"ours, bf16, {n} seeds at once": partial(training.ours, count, n, epochs // n, "bfloat16") for n in groups
    }
    sides["ours, float32"] = partial(training.ours, count, 1, epochs)
    compile_mode = None if inputs.small else "reduce-overhead"
    sides["PyTorch"] = partial(training.pytorch, training.initial_variables(), count, epochs, device, compile_mode)
    name = f"ResNet-20 training; the study is {_STUDY_IMAGES / count / epochs:.0f} times this"
    images = count * epochs
    yield Case(name, sides, training.all_learn, training.FLOPS * images, images, fresh=True, gflops=bf16_limit)
