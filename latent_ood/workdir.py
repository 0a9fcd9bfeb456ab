"""A run's folder: its layout, its format version, and its binding to one set of training settings."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from latent_ood import plugins
from latent_ood.errors import InputError
from latent_ood.files import replacing, require_ours, write_json
from latent_ood.settings import as_stored, training_keys, with_values

FORMAT_VERSION = 3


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

    def cache(self, seed: int, network: str = "") -> Path:
        return self.path / "cache" / network / f"seed_{seed}"

    def read(self) -> tuple[ConfigDict, dict[str, Any]]:
        """The stored config, and the record of the training data: classes, preprocessing, fingerprint."""
        file = self.path / "config.json"
        if not file.is_file():
            raise InputError(f"{self.path} is not a workdir: it has no config.json")
        try:
            stored = json.loads(file.read_bytes(), object_hook=plugins.absent)
            version = stored.pop("format_version")
            if version in range(1, FORMAT_VERSION + 1):
                record = stored.pop("training_data")
                if version == 1 and "rendering" not in record["preprocessing"]:
                    record["preprocessing"]["levels"] = None
                return with_values(stored, {}), record
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged, or not this program's: {error!r}") from error
        raise InputError(
            f"{self.path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade latent_ood"
        )

    def check(
        self, config: ConfigDict, record: dict[str, Any] | None = None, code: dict[str, str] | None = None
    ) -> None:
        """Refuses a folder that belongs to another run, or to something else altogether.

        `code` has digests of what the user's own code computes, each under the versions that it holds for.
        """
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
        if code and any(self._code().get(versions, found) != found for versions, found in code.items()):
            raise InputError(
                f"your code computes something else than when {self.path} was trained: use another workdir, "
                "or delete its code.json if the change is harmless"
            )

    def write(
        self, config: ConfigDict, record: dict[str, Any], training_digests: np.ndarray, code: dict[str, str]
    ) -> None:
        self.check(config, record, code)
        stored = {"format_version": FORMAT_VERSION, **as_stored(config), "training_data": record}
        write_json(self.path / "config.json", stored)
        with replacing(self.path / "trained_on.npy") as partial:
            np.save(partial, training_digests)
        if code:
            write_json(self.path / "code.json", self._code() | code)

    def _code(self) -> dict[str, str]:
        try:
            return json.loads((self.path / "code.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def training_digests(self) -> np.ndarray | None:
        """By which the training images are known again. Format 1 has none until `train` or `evaluate` runs."""
        try:
            return np.load(self.path / "trained_on.npy")
        except (FileNotFoundError, ValueError, EOFError):
            return None

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"{self.path} is in use by another process") from None
        with held:
            for leftover in self.path.glob(".partial-*"):  # of a killed run
                leftover.unlink(missing_ok=True)
            yield
