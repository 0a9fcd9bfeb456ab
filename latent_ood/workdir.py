"""A run's folder: its layout, its format version, and its binding to one set of training settings."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from latent_ood.errors import InputError
from latent_ood.files import write_json
from latent_ood.settings import flatten, with_values

FORMAT_VERSION = 1

# Keys that may differ between commands on one workdir. All others shape training.
_FREE_KEYS = ("num_seeds", "methods", "data.root", "data.unknown", "run.", "optional.", "analysis.")


def training_keys(config: ConfigDict) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if not key.startswith(_FREE_KEYS)}


def require_ours(folder: Path, marker: str) -> None:
    """Refuses a folder that holds anything, unless a `marker` file shows that an earlier command made it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if folder.is_dir() and not (folder / marker).exists():
        # Hidden files and the log of a shell redirection are not worth refusing.
        for path in folder.iterdir():
            if not path.name.startswith(".") and path.suffix not in (".log", ".out"):
                raise InputError(f"{folder} holds other files ({path.name}); choose a new or empty folder")


@dataclass(frozen=True)
class Workdir:
    path: Path

    def checkpoints(self, seed: int, network: str = "") -> Path:
        """`network` names one of several that a study trains for each seed."""
        return self.path / "checkpoints" / network / f"seed_{seed}"

    def logs(self, seed: int, network: str = "") -> Path:
        return self.path / "tensorboard" / network / f"seed_{seed}"

    @property
    def pretrained(self) -> Path:
        return self.path / "pretrained.safetensors"

    def cache(self, seed: int) -> Path:
        return self.path / "cache" / f"seed_{seed}"

    def read(self) -> tuple[ConfigDict, dict[str, Any]]:
        """The stored config, and the record of the training data: classes, preprocessing, fingerprint."""
        file = self.path / "config.json"
        if not file.is_file():
            raise InputError(f"{self.path} is not a workdir: it has no config.json")
        try:
            stored = json.loads(file.read_bytes())
            version = stored.pop("format_version")
            if version == FORMAT_VERSION:
                record = stored.pop("training_data")
                return with_values(ConfigDict(stored), {}), record
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged, or not this program's: {error!r}") from error
        raise InputError(
            f"{self.path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade latent_ood"
        )

    def check(self, config: ConfigDict, record: dict[str, Any] | None = None) -> None:
        """Refuses a folder that belongs to another run, or to something else altogether."""
        require_ours(self.path, "config.json")
        if not (self.path / "config.json").exists():
            return
        stored_config, stored_record = self.read()
        stored, wanted = training_keys(stored_config), training_keys(config)
        changes = [
            f"{key}={stored.get(key)!r}, not {wanted.get(key)!r}"
            for key in stored | wanted
            if stored.get(key) != wanted.get(key)
        ]
        if changes:
            raise InputError(f"{self.path} was trained with {'; '.join(changes)}: use another workdir")
        if record is not None and record != stored_record:
            raise InputError(
                f"the data or pretrained network differs from what {self.path} was trained on: use another workdir"
            )

    def write(self, config: ConfigDict, record: dict[str, Any]) -> None:
        self.check(config, record)
        stored = {"format_version": FORMAT_VERSION, **config.to_dict(), "training_data": record}
        write_json(self.path / "config.json", stored)

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"{self.path} is in use by another process") from None
        with held:
            yield
