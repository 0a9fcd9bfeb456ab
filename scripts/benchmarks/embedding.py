"""From image files to outputs, against PyTorch with the same weights and preprocessing, in float32."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import weights
from PIL import Image
from support.harness import Case, Work
from support.inputs import Inputs

import latent_ood as lo
from benchmarks import peers, training
from latent_ood import runtime
from latent_ood.data.mstar import preprocessing
from latent_ood.files import write_json
from latent_ood.io.listing import image_files
from latent_ood.parallel import usable_cores

Weights = dict[str, Any] | str  # ResNet-20's variables, or the source of a published model
_PEER_BATCHES = (8, 32)  # the best of 4 to 64 is among these, for each network


def _files(inputs: Inputs, folder: str, shape: tuple[int, ...], count: int) -> list[Path]:
    if inputs.data:
        return (found := image_files(inputs.data / folder))[:: max(1, len(found) // count)][:count]
    files = [inputs.cache / "synthetic" / folder / f"{index}.jpg" for index in range(count)]
    files[0].parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for file in files:
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(file)
    return files


def _ours(files: list[Path], source: Weights, blocks: int) -> Work:
    runtime.configure()
    from latent_ood.models.resnet20 import ResNet20
    from latent_ood.trained.model import TrainedModel

    if isinstance(source, str):
        model = lo.load_model(source)
    else:
        model = TrainedModel(ResNet20(10, blocks=blocks), source, tuple("0123456789"), preprocessing(64))
    return lambda: model.embed(files).need("logits" if model.classes else "features")


def _photo_reader(source: str) -> Callable[[Path], np.ndarray]:
    """The steps that the model's files state, in Pillow and NumPy, which is quicker than torchvision's transforms."""
    from latent_ood.io.weights import load_published

    pretrained, _, stated = load_published(source)
    mean, deviation = 255 * np.float32([pretrained.whole.mean, pretrained.whole.std])
    size, short, resample = stated.size, stated.resized or stated.size, Image.Resampling[stated.interpolation.upper()]

    def read(file: Path) -> np.ndarray:
        image = Image.open(file)
        sides = [short * side // min(image.size) if stated.center_crop else short for side in image.size]
        left, top = (
            (side - size) // 2 if stated.library == "transformers" else round((side - size) / 2) for side in sides
        )
        return (np.asarray(image.resize(sides, resample))[top : top + size, left : left + size] - mean) / deviation

    return read


def _pytorch(files: list[Path], source: Weights, build: Callable[[Any], Any], batch: int) -> Work:
    runtime.reuse_freed_memory()
    import torch

    model, chip = build(source).eval().to(memory_format=torch.channels_last), preprocessing(64)

    def read_chip(file: Path) -> np.ndarray:
        return chip(np.asarray(Image.open(file)), file).astype(np.float32)[..., None]

    read = _photo_reader(source) if isinstance(source, str) else read_chip

    def work() -> np.ndarray:
        with ThreadPoolExecutor(usable_cores()) as pool, torch.inference_mode():
            images = torch.from_numpy(np.stack(list(pool.map(read, files)))).permute(0, 3, 1, 2)
            return torch.cat([model(part) for part in images.split(batch)]).numpy()

    return work


def _logits_agree(count: int, answers: dict[str, np.ndarray]) -> tuple[bool, str]:
    """Ours tell the files apart, and each peer's are near them."""
    ours = answers["ours"]
    distinct = len(np.unique(ours[np.isfinite(ours).all(1)], axis=0))
    gap = np.max([np.linalg.norm(x - ours) / np.linalg.norm(x) for x in answers.values()])
    good = len(ours) == count and distinct > 0.9 * count and gap < 1e-4
    return good, f"{distinct} distinct finite rows from {count} files; all sides' outputs within {gap:.0e}"


def _resnet50(inputs: Inputs) -> str:
    if not inputs.small:
        return "timm/resnet50.a1_in1k"
    (folder := inputs.cache / "tiny_timm_resnet").mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", {"pretrained_cfg": {"input_size": [3, 64, 64]}})
    return str(weights.write_weights(folder))


def _dinov2(inputs: Inputs) -> str:
    if not inputs.small:
        return "facebook/dinov2-small"
    (folder := inputs.cache / "tiny_dinov2").mkdir(parents=True, exist_ok=True)
    return str(weights.write_transformer(folder, "timm_dinov2"))


def cases(inputs: Inputs) -> Iterator[Case]:
    blocks = training.blocks(inputs.small)
    chips = _files(inputs, "mstar10/test", (128, 128), 8 if inputs.small else 1536)
    scenes = _files(inputs, "ucmerced", (256, 256, 3), 4 if inputs.small else 128)
    jobs = [
        ("ResNet-20", chips, training.initial_variables(blocks), peers.torch_resnet20, training.FLOPS / 3),
        ("ResNet-50", scenes[::2], _resnet50(inputs), peers.timm_resnet, 8.2e9),
        ("DINOv2-small", scenes[::2], _dinov2(inputs), peers.timm_dinov2, 12.2e9),
    ]
    if not inputs.small:  # it would rehearse nothing more
        jobs.insert(1, ("ResNet-18", scenes, "timm/resnet18.a1_in1k", peers.timm_resnet, 3.6e9))
    for name, files, source, build, flops in jobs:
        peer, count = "PyTorch with timm" if isinstance(source, str) else "PyTorch", len(files)
        sides = {"ours": partial(_ours, files, source, blocks)}
        sides |= {f"{peer}, batch {batch}": partial(_pytorch, files, source, build, batch) for batch in _PEER_BATCHES}
        case = Case(f"{name} from files", sides, partial(_logits_agree, count), flops * count, count, fresh=True)
        yield case._replace(rounds=training.rounds(inputs.small))
