"""How process 0 tells the others its address, through a folder that they share.

Each of the others leaves an empty, hidden file with a random name, and process 0 adds its address to that name.
A process believes only the answer to the name that it has just made up, so no earlier run's file can mislead it.
"""

import os
import secrets
import socket
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from latent_ood.cluster.launchers import Launch
from latent_ood.errors import InputError

_PREFIX = ".joining-"
_POLL_SECONDS = 0.05


@contextmanager
def coordinator_address(launch: Launch, folder: Path, patience: float) -> Iterator[str]:
    """Yields HOST:PORT. Process 0 answers the others until it leaves the block, so it must join them inside."""
    folder.mkdir(parents=True, exist_ok=True)
    prefix = f"{_PREFIX}{zlib.crc32(os.fsencode(launch.job)):08x}-"
    if launch.rank > 0:
        yield _ask(folder, prefix + secrets.token_hex(16), patience)
        return
    host = "127.0.0.1" if launch.on_one_machine else socket.gethostname()
    port = os.environ.get("JAX_COORDINATOR_PORT") or _free_port()
    all_joined = threading.Event()
    answering = threading.Thread(target=_answer, args=(folder, prefix, f"@{host}@{port}", all_joined), daemon=True)
    answering.start()
    try:
        yield f"{host}:{port}"
    finally:
        all_joined.set()
        answering.join()
        _remove(folder, _PREFIX)  # those of killed runs too


def _ask(folder: Path, question: str, patience: float) -> str:
    deadline = time.monotonic() + patience
    try:
        while time.monotonic() < deadline:
            files = list(folder.glob(f"{question}*"))
            if answers := [file.name for file in files if file.name != question]:
                return ":".join(answers[0].split("@")[1:])
            if not files:  # at first, and if another job has cleared the folder
                (folder / question).touch()
            time.sleep(_POLL_SECONDS)
    finally:
        _remove(folder, question)
    raise InputError(
        f"process 0 did not answer in {folder} within {patience:g} s: all processes need one workdir, on a shared disk"
    )


def _answer(folder: Path, prefix: str, suffix: str, all_joined: threading.Event) -> None:
    while not all_joined.wait(_POLL_SECONDS):
        for file in folder.glob(f"{prefix}*"):
            if "@" not in file.name:
                with suppress(FileNotFoundError):  # its process has given up
                    file.rename(file.with_name(file.name + suffix))


def _remove(folder: Path, prefix: str) -> None:
    for file in folder.glob(f"{prefix}*"):
        file.unlink(missing_ok=True)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # free on every interface; nothing listens
        return probe.getsockname()[1]
