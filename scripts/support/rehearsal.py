"""What `--small` puts in place of the slow and the downloaded. It borrows from `tests/`."""

import subprocess
import sys
from pathlib import Path

import trees
import weights
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]

# Just enough to learn the demo's chips, in batches that divide them, so that one shape compiles.
_TRAINING = {"num_seeds": 1, "train.epochs": 12, "train.batch_size": 18}
_SMALL_STUDY = trees.TINY | _TRAINING | {"analysis.k": 1, "analysis.alpha": 0.1}


def train_arguments(config: str, workdir: Path, small: bool, overrides: dict[str, object] | None = None) -> list[str]:
    """Python's arguments for a shift study."""
    flags = trees.flags((overrides or {}) | (_SMALL_STUDY if small else {}))
    return ["-m", "latent_ood.train", f"--config={config}", f"--workdir={workdir.resolve()}", *flags]


def train(config: str, workdir: Path, small: bool, overrides: dict[str, object] | None = None) -> None:
    subprocess.run([sys.executable, *train_arguments(config, workdir, small, overrides)], check=True, cwd=ROOT)


def resnet50(hub_name: str, cache: Path, small: bool) -> str:
    """The source for `load_model`: that one, or a folder of tiny random weights."""
    if not small:
        return hub_name
    (folder := cache / "tiny_resnet50").mkdir(parents=True, exist_ok=True)
    tensors = weights.random_tensors("timm")
    tensors["fc.weight"] /= 10  # or the probabilities would fall below pytorch-ood's clamp
    save_file(tensors, folder / "model.safetensors")
    return str(folder)
