"""A process that runs jobs, so that one which hangs or crashes takes nothing else with it."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import time
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from typing import Any

PASSED, FAILED, OUT_OF_TIME = "passed", "failed", "out of time"


class JobError(Exception):
    def __init__(self, status: str, reason: str) -> None:
        self.record = {"status": status, "detail": reason}


def _lead_a_group() -> None:
    """Whatever the jobs start can then be ended with this process, which does not outlive its parent.

    A shell waits for the parent's end. A thread would get a heap of its own from glibc, which later threads would
    share, and in which `runtime.reuse_freed_memory` has no effect.
    """
    os.setsid()
    subprocess.Popen(["sh", "-c", "read _; kill -s KILL 0"], stdin=multiprocessing.parent_process().sentinel)


class Worker:
    """Its process starts with the first job, and again after one that failed."""

    _pool: ProcessPoolExecutor | None = None

    async def call(self, job: Callable[[], Any], deadline: float) -> Any:
        """The job's answer, by a deadline in `time.monotonic`'s seconds."""
        if deadline <= time.monotonic():
            raise JobError(OUT_OF_TIME, "not started")
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _lead_a_group)
            self._pid = self._pool.submit(os.getpid)
        try:
            async with asyncio.timeout_at(deadline) as limit:
                return await asyncio.wrap_future(self._pool.submit(job))
        except (Exception, SystemExit) as error:
            self.close()  # after an error on the card, every later call in that process may fail
            if limit.expired():
                raise JobError(OUT_OF_TIME, "its process was ended") from None
            traceback.print_exception(error.__cause__ or error)  # the cause is the traceback in the worker
            raise JobError(FAILED, f"{type(error).__name__}: {error}"[:500]) from None

    def close(self) -> None:
        if self._pool is not None:
            with suppress(ProcessLookupError, BrokenExecutor):  # it has died by itself
                os.killpg(self._pid.result(), signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None
