"""Where a script's inputs come from, and what `--small` puts in place of the slow and the downloaded."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import trees
import weights
from filelock import FileLock
from safetensors.numpy import save_file

from latent_ood.files import write_arrays
from support import ROOT

Arrays = dict[str, np.ndarray]

CACHE = platformdirs.user_cache_path("latent_ood")

# Just enough to learn the demo's chips, in batches that divide them, so that one shape compiles.
_TRAINING = {"num_seeds": 1, "train.epochs": 12, "train.batch_size": 18}
_SMALL_STUDY = trees.TINY | _TRAINING | {"analysis.k": 1, "analysis.alpha": 0.1}


class Inputs(NamedTuple):
    data: Path | None
    cache: Path
    small: bool
    alibi: Path | None = None  # the Python of an environment with alibi-detect
    release: Path | None = None  # a checkout of an earlier release

    @classmethod
    def of(cls, data: Path | None, cache: Path, small: bool) -> "Inputs":
        """What a rehearsal makes is kept apart, so that no full run takes it for its own."""
        return cls(data and data.resolve(), cache.resolve() / ("small" if small else ""), small)

    def once(self, name: str, make: Callable[..., Arrays], *arguments: object) -> Arrays:
        """From the cache. Of several processes that ask at the same time, one makes them."""
        file = self.cache / f"{name}.npz"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                print(f"making {file}, once", file=sys.stderr)
                write_arrays(file, make(*arguments))
        with np.load(file) as stored:
            return dict(stored)

    def train_arguments(self, config: str, name: str, overrides: dict[str, object]) -> list[str]:
        """Python's arguments for a shift study, whose workdir has that name in the cache."""
        flags = trees.flags(overrides | (_SMALL_STUDY if self.small else {}))
        return ["-m", "latent_ood.train", f"--config={config}", f"--workdir={self.cache / name}", *flags]

    def trained(self, config: str, name: str, overrides: dict[str, object]) -> Path:
        """The workdir of that study, which is run unless it has its report."""
        if not (self.cache / name / "report.html").exists():
            subprocess.run([sys.executable, *self.train_arguments(config, name, overrides)], check=True, cwd=ROOT)
        return self.cache / name

    def resnet50(self, hub_name: str = "microsoft/resnet-50") -> str:
        """The source for `load_model`: that one, or a folder of tiny random weights."""
        if not self.small:
            return hub_name
        (folder := self.cache / "tiny_resnet50").mkdir(parents=True, exist_ok=True)
        tensors = weights.random_tensors("timm")
        tensors["fc.weight"] /= 10  # or the probabilities would fall below pytorch-ood's clamp
        save_file(tensors, folder / "model.safetensors")
        return str(folder)
