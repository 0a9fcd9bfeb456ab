"""The rows for a GPU, with our candidates, against PyTorch and pytorch-ood, on synthetic inputs on the card."""

import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks import detectors, knn, latents, training
from benchmarks.harness import Case, Inputs, Work, product_gflops

import latent_ood as lo
from latent_ood import runtime
from latent_ood.files import replacing

_STUDY_IMAGES = 50 * 500 * 806
Scored = dict[str, tuple[np.ndarray, float]]  # each detector's scores and seconds

_case = partial(Case, fresh=True, hurried=True)


def set_environment(small: bool) -> None:
    """Call before JAX is imported."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card
    if small:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1", LATENT_OOD_SCORING="device")
    runtime.configure()


def card(small: bool) -> str:
    import jax

    if jax.default_backend() == "cpu" and not small:
        raise SystemExit("JAX finds no GPU; --small rehearses on the CPU")
    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"


@cache
def _limit(dtype: str, small: bool) -> int:
    import jax.numpy as jnp

    return product_gflops(jnp, 256 if small else 16_384, dtype, precision="highest" if dtype == "float32" else None)


def _torch_device(inputs: Inputs) -> str:
    return "cpu" if inputs.small else "cuda"


def _drawn(
    draw: Callable[..., latents.Arrays], cache: Path, references: int, queries: int, width: int
) -> latents.Arrays:
    """Drawn once, and then mapped by every side."""
    folder = cache / f"{draw.__name__}_{references}_{queries}_{width}"
    if not (folder / "bias.npy").exists():  # the last that is written
        for name, array in draw(references, queries, width).items():
            with replacing(folder / f"{name}.npy") as file:
                np.save(file, array)
    return {file.stem: np.asarray(np.load(file, mmap_mode="c")) for file in folder.glob("[!.]*.npy")}


def _points(*place: Any) -> tuple[np.ndarray, np.ndarray]:
    return (arrays := _drawn(latents.synthetic, *place))["queries"], arrays["reference"]


def _our_search(points: knn.Points, k: int, algorithm: str = "", queries_factor: float = 1, **options: int) -> Work:
    import jax

    from latent_ood.kernels.knn import device

    device.PRECISION = jax.lax.DotAlgorithmPreset[algorithm] if algorithm else device.PRECISION
    device.QUERIES = int(device.QUERIES * queries_factor)
    queries, reference = jax.block_until_ready(jax.device_put(points()))
    return lambda: np.asarray(lo.kth_neighbor_distance(queries, reference, k, **options))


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


def _knn_case(references: int, queries: int, width: int, k: int, name: str, inputs: Inputs) -> Case:
    (points := partial(_points, inputs.cache, references, queries, width))()
    ours = partial(_our_search, points, k)
    sides = {
        "ours, float32": ours,
        # Nearly as exact as float32, on tensor cores. The proof does not cover it yet, and a CPU lacks it.
        "candidate, 3 x TF32": partial(ours, algorithm="F32_F32_F32" if inputs.small else "TF32_TF32_F32_X3"),
        "candidate, 4 x the queries": partial(ours, queries_factor=4),
        "candidate, blocks of 65,536": partial(ours, block_size=65_536),
        "PyTorch": partial(_pytorch_search, points, k, _torch_device(inputs)),
    }
    flops, limit = 2 * queries * references * width, _limit("float32", inputs.small)
    return _case(name, sides, partial(knn.exact, points, k), knn.squares_agree, flops, gflops=limit)


def _every_twin(side: Callable[..., Work], arrays: latents.Arrays) -> Work:
    works = {text: side(text, *detectors.arguments(arrays, text)) for text in detectors.TWINS}

    def timed(work: Work) -> tuple[np.ndarray, float]:
        start = time.perf_counter()
        return work()[0], time.perf_counter() - start

    return lambda: {text: timed(work) for text, work in works.items()}


def _our_detectors(arrays: Callable[[], latents.Arrays]) -> Work:
    import jax

    def on_the_card(text: str, sets: list[np.ndarray], labels: np.ndarray, head: tuple[np.ndarray, ...]) -> Work:
        sets, head = jax.block_until_ready(jax.device_put((sets, head)))
        return detectors.ours(text, sets, labels, head)

    return _every_twin(on_the_card, arrays())


def _their_detectors(arrays: Callable[[], latents.Arrays], device: str) -> Work:
    return _every_twin(partial(detectors.theirs, device=device), arrays())


def _scores_vary(answers: dict[str, Scored]) -> tuple[bool, str]:
    good = all(0 < np.ptp(scores) < np.inf for scores, _ in answers["ours"].values())
    return good, "our ms: " + ", ".join(f"{text} {1e3 * seconds:.1f}" for text, (_, seconds) in answers["ours"].items())


def _twins_agree(answers: dict[str, Scored]) -> tuple[bool, str]:
    ours, theirs = answers["ours"], answers["pytorch-ood"]
    ranked = {text: detectors.rank_correlation(text, ours[text][0], theirs[text][0]) for text in ours}
    listed = ", ".join(f"{text} {1e3 * theirs[text][1]:.1f} ({value:.4f})" for text, (_, value) in ranked.items())
    return all(agree for agree, _ in ranked.values()), f"its ms, with rank correlations: {listed}"


def _detectors_case(references: int, queries: int, width: int, name: str, inputs: Inputs) -> Case:
    (arrays := partial(_drawn, latents.rectified, inputs.cache, references, queries, width))()
    theirs = partial(_their_detectors, arrays, _torch_device(inputs))
    return _case(name, {"ours": partial(_our_detectors, arrays), "pytorch-ood": theirs}, _scores_vary, _twins_agree)


def _training_case(count: int, epochs: int, groups: tuple[int, ...], name: str, inputs: Inputs) -> Case:
    """Every side trains for `epochs`, summed over its seeds."""
    blocks, images = training.blocks(inputs.small), count * epochs
    ours = partial(training.ours, blocks, count, whole_epochs=True)
    sides = {f"ours, bf16, {n} at once": partial(ours, n, epochs // n, "bfloat16") for n in groups}
    if not inputs.small:  # the training group rehearses this one
        sides["ours, float32"] = partial(ours, 1, epochs)
    sides["candidate, a call a step"] = partial(ours, 1, epochs, "bfloat16", whole_epochs=False)
    variables, compile_mode = training.initial_variables(blocks), None if inputs.small else "reduce-overhead"
    sides["PyTorch"] = partial(training.pytorch, variables, count, epochs, _torch_device(inputs), compile_mode)
    judges, limit = (training.all_learn, training.peers_learn), _limit("bfloat16", inputs.small)
    return _case(name, sides, *judges, training.FLOPS * images, images, gflops=limit)


def rows(small: bool) -> dict[str, Callable[[Inputs], Case]]:
    """What builds each case, by name, with the most wanted first. Listing them leaves the GPU alone."""
    count, epochs, groups = (8, 8, (2,)) if small else (806, 50, (1, 10, 50))
    references, queries, width = (1200, 400, 32) if small else (50_000, 10_000, 2048)
    searches = [(1_000_000, 10_000, 512, 50), (1_000_000, 10_000, 512, 1000)]
    searches += [(10_000, 10_000, 256, 1), (10_000, 10_000, 256, 100)]
    study = _STUDY_IMAGES / count / epochs
    builders = {
        f"ResNet-20 training; the study is {study:.0f} times this": partial(_training_case, count, epochs, groups),
        f"All detectors, {references} x {width}": partial(_detectors_case, references, queries, width),
    }
    for n, m, width, k in [(1200, 100, 32, 50)] if small else searches:
        builders[f"kNN, {m} x {n} x {width}, k={k}"] = partial(_knn_case, n, m, width, k)
    return {name: partial(build, name) for name, build in builders.items()}


def cases(inputs: Inputs) -> Iterator[Case]:
    set_environment(inputs.small)
    print(card(inputs.small), flush=True)
    return (build(inputs) for build in rows(inputs.small).values())
