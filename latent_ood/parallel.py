"""Sharing work on the host among its cores."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy  # noqa: F401 - loads the BLAS that the controller must find
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# BLAS' thread count is process-wide, so one section at a time may change it.
_section = threading.Lock()
_controller = functools.cache(ThreadpoolController)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on a thread a core, each with a BLAS of one thread. Inside another such call it is a plain loop."""
    workers = min(usable_cores(), len(items))
    if workers < 2 or not _section.acquire(blocking=False):
        return list(map(function, items))
    try:
        with _controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(workers) as pool:
            return list(pool.map(function, items))
    finally:
        _section.release()
