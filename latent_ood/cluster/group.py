"""What joined processes tell each other, through the coordinator's store of keys."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from latent_ood.errors import InputError

_SUCCESS = "."


class Cluster(NamedTuple):
    rank: int = 0
    size: int = 1
    client: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        return range(self.rank, count, self.size)

    @contextmanager
    def together(self, stage: str) -> Iterator[None]:
        """No process goes past the end until all have reached it. An error in one is then raised in all."""
        if self.client is None:
            yield
            return
        try:
            yield
            self._tell(stage, _SUCCESS)
            outcomes = self._outcomes(stage)
        except BaseException as error:
            reason = (str(error) or type(error).__name__).encode(errors="replace").decode()
            self._tell("failed", reason)
            self._outcomes(stage)  # the others may still be saving
            raise
        if failures := [(rank, text) for rank, text in sorted(outcomes.items()) if text != _SUCCESS]:
            raise InputError("process {} stopped: {}".format(*failures[0]))

    def gather(self, topic: str, text: str) -> list[str]:
        """Every process's `text`, by rank."""
        self._tell(topic, text)
        while len(texts := self._values(topic)) < self.size:
            time.sleep(0.05)
        return [texts[rank] for rank in range(self.size)]

    def others_failed(self) -> bool:
        return self.client is not None and bool(self._values("failed"))

    def _tell(self, folder: str, text: str) -> None:
        with _through_coordinator():
            self.client.key_value_set(f"latent_ood/{folder}/{self.rank}", text, allow_overwrite=True)

    def _values(self, folder: str) -> dict[int, str]:
        with _through_coordinator():
            pairs = self.client.key_value_dir_get(f"latent_ood/{folder}")
        return {int(key.rpartition("/")[2]): text for key, text in pairs}

    def _outcomes(self, stage: str) -> dict[int, str]:
        # A failure counts only for a process that did not pass this stage: it may be in the next one already.
        while len(outcomes := self._values("failed") | self._values(stage)) < self.size:
            time.sleep(0.2)  # a blocking call would not hear a signal
        return outcomes

    def watch(self, patience: float, leaving: threading.Event) -> None:
        """Ends this process when another falls silent."""
        heard = dict.fromkeys(range(self.size), ("", time.monotonic()))
        for beat in itertools.count():
            self._tell("beat", str(beat))
            heard |= {rank: (x, time.monotonic()) for rank, x in self._values("beat").items() if x != heard[rank][0]}
            if lost := [rank for rank, (_, when) in heard.items() if heard[self.rank][1] - when > patience]:
                _leave_without(lost[0])
            if leaving.wait(patience / 10):
                return


def _leave_without(rank: int) -> NoReturn:
    """At once, before JAX ends this process with a stack dump."""
    print(f"\nerror: process {rank} was lost; run the same command to go on", file=sys.stderr, flush=True)
    os._exit(2)


@contextmanager
def _through_coordinator() -> Iterator[None]:
    try:
        yield
    except RuntimeError:  # the coordinator lives in process 0
        _leave_without(0)
