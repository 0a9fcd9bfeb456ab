"""What the processes of a job tell each other. Each keeps a small, hidden JSON file in a folder that they share."""

import json
import math
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from latent_ood.errors import InputError

Note = dict[str, Any]

_PREFIX = ".process-"
_BYTES = 4096


class Notes:
    """This process's note, to add to, and every process's, to read. `job` tells apart jobs that share the folder."""

    def __init__(self, folder: Path, job: str, rank: int, size: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.own: Note = {"author": secrets.token_hex(8)}
        self._authors: set[str] = set()
        self._paths = [folder / f"{_PREFIX}{zlib.crc32(os.fsencode(job)):08x}-{each}" for each in range(size)]
        self._folder, self._path, self._lock = folder, self._paths[rank], threading.Lock()

    def post(self, **fields: Any) -> None:
        """Adds to this process's note, and gives it a new `beat`, which shows the others that it lives."""
        with self._lock:
            self.own |= fields | {"beat": time.monotonic()}
            self._path.touch()
            # Padded and overwritten in place, so that a full disk still has room for the news of it.
            with self._path.open("r+") as file:
                file.write(json.dumps(self.own).ljust(_BYTES))
                file.truncate()

    def read(self, by_anyone: bool = False) -> list[Note]:
        """By rank. One that is missing or half written is empty, and so is a stranger's unless `by_anyone`."""
        notes, by_anyone = map(_read, self._paths), by_anyone or not self._authors
        return [note if by_anyone or note.get("author") in self._authors else {} for note in notes]

    def roll_call(self, patience: float) -> list[Note]:
        """Waits for every note. From then on only their authors are heard, even if another job takes the same name."""
        notes = self.wait_for(all, patience)
        self._authors = {note["author"] for note in notes}
        return notes

    def wait_for(self, is_ready: Callable[[list[Note]], bool], patience: float = math.inf) -> list[Note]:
        """Reads the notes until they are ready."""
        deadline = time.monotonic() + patience
        while not is_ready(notes := self.read()):
            if time.monotonic() > deadline:
                advice = "all processes need one workdir, on a shared disk"
                raise InputError(f"a process did not answer in {self._folder} within {patience:g} s: {advice}")
            time.sleep(0.2)
        return notes

    def close(self) -> None:
        """Removes those of killed jobs too. A process that lives writes its own again at its next beat."""
        for path in self._folder.glob(f"{_PREFIX}*"):
            path.unlink(missing_ok=True)


def _read(path: Path) -> Note:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
