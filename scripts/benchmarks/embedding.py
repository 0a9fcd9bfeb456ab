"""From image files to logits, against PyTorch in channels-last layout with the same weights and preprocessing."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from support.harness import Case, Work
from support.inputs import Inputs

import latent_ood as lo
from benchmarks import peers, training
from latent_ood import runtime
from latent_ood.data.mstar import preprocessing
from latent_ood.io.listing import image_files
from latent_ood.parallel import usable_cores

Weights = dict[str, Any] | str  # ResNet-20's variables, or the source of ResNet-50's


def _files(inputs: Inputs, folder: str, shape: tuple[int, ...], count: int) -> list[Path]:
    if inputs.data:
        return (found := image_files(inputs.data / folder))[:: max(1, len(found) // count)][:count]
    files = [inputs.cache / "synthetic" / folder / f"{index}.jpg" for index in range(count)]
    files[0].parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for file in files:
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(file)
    return files


def _ours(files: list[Path], weights: Weights, blocks: int) -> Work:
    runtime.configure()
    from latent_ood.models.resnet20 import ResNet20
    from latent_ood.trained.model import TrainedModel

    if isinstance(weights, str):
        model = lo.load_model(weights)
    else:
        model = TrainedModel(ResNet20(10, blocks=blocks), weights, tuple("0123456789"), preprocessing(64))
    return lambda: model.embed(files).logits


def _pytorch(files: list[Path], weights: Weights, batch: int) -> Work:
    runtime.reuse_freed_memory()
    import torch

    model = peers.timm_resnet50(weights) if isinstance(weights, str) else peers.torch_resnet20(weights)
    model, chip = model.eval().to(memory_format=torch.channels_last), preprocessing(64)
    mean, deviation = 255 * np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    def read(file: Path) -> np.ndarray:
        if not isinstance(weights, str):
            return chip(np.asarray(Image.open(file)), file).astype(np.float32)[..., None]
        return (np.asarray(Image.open(file).resize((224, 224), Image.Resampling.BILINEAR)) - mean) / deviation

    def work() -> np.ndarray:
        with ThreadPoolExecutor(usable_cores()) as pool, torch.inference_mode():
            images = torch.from_numpy(np.stack(list(pool.map(read, files)))).permute(0, 3, 1, 2)
            return torch.cat([model(part) for part in images.split(batch)]).numpy()

    return work


def _logits_agree(count: int, answers: dict[str, np.ndarray]) -> tuple[bool, str]:
    """Ours tell the files apart, and each peer's are near them. PyTorch's users resize in 8 bits, and we in floats."""
    logits = answers["ours"]
    distinct = len(np.unique(logits[np.isfinite(logits).all(1)], axis=0))
    gap = np.max([np.linalg.norm(x - logits) / np.linalg.norm(x) for x in answers.values()])
    good = len(logits) == count and distinct > 0.9 * count and gap < 0.02
    return good, f"{distinct} distinct finite rows from {count} files; all sides' logits within {gap:.0e}"


def cases(inputs: Inputs) -> Iterator[Case]:
    chips, scenes = (8, 4) if inputs.small else (1536, 64)
    blocks = training.blocks(inputs.small)
    resnet20 = training.initial_variables(blocks)
    resnet50 = inputs.resnet50("timm/resnet50.a1_in1k")
    jobs = (
        ("ResNet-20", _files(inputs, "mstar10/test", (128, 128), chips), resnet20, "PyTorch", training.FLOPS / 3),
        ("ResNet-50", _files(inputs, "ucmerced", (256, 256, 3), scenes), resnet50, "PyTorch with timm", 8.2e9),
    )
    for name, files, weights, peer, flops in jobs:
        sides = {"ours": partial(_ours, files, weights, blocks)}
        sides |= {f"{peer}, batch {batch}": partial(_pytorch, files, weights, batch) for batch in (8, 64)}
        count = len(files)
        yield Case(f"{name} from files", sides, partial(_logits_agree, count), flops * count, count, fresh=True)
