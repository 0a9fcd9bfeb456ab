"""A process that runs jobs, so that one which hangs or crashes takes nothing else with it."""

import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

FAILED, OUT_OF_TIME = "failed", "out of time"


class JobError(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.record = {"status": status, "detail": reason}


def _end_group_with_parent() -> None:
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _serve(pipe: Connection, own_group: bool) -> None:
    if own_group:
        os.setsid()
        threading.Thread(target=_end_group_with_parent, daemon=True).start()
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            pipe.send((pickle.loads(message)(), None))
        except (Exception, SystemExit) as error:
            traceback.print_exc(limit=-3)
            pipe.send((None, f"{type(error).__name__}: {error}"[:500]))


class Worker:
    """Its process starts with the first job, and again after one that ended it.

    With `own_group`, whatever the jobs start is ended with it. Deadlines are in `time.monotonic`'s seconds.
    """

    def __init__(self, own_group: bool = False) -> None:
        self._own_group, self._process = own_group, None

    def send(self, job: Callable[[], Any]) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            # As a daemon it could start no process, and scikit-learn would use one core.
            self._process = context.Process(target=_serve, args=(theirs, self._own_group))
            self._process.start()
            theirs.close()
        with suppress(ConnectionError):  # `receive` reports its death
            self._pipe.send(job)

    def answers_by(self, deadline: float) -> bool:
        return self._pipe.poll(None if deadline == math.inf else max(0, deadline - time.monotonic()))

    def receive(self, deadline: float) -> Any:
        if not self.answers_by(deadline):
            self.close(patience=0)
            raise JobError(OUT_OF_TIME, "its process was ended")
        try:
            answer, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise JobError(FAILED, "its process died") from None
        if error:
            raise JobError(FAILED, error)
        return answer

    def close(self, patience: float = 2) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        if self._own_group:
            with suppress(ProcessLookupError):  # it has not made its group yet
                os.killpg(process.pid, signal.SIGKILL)
        self._pipe.close()  # at which an idle process leaves
        process.join(patience)
        process.kill()
        process.join(1)
