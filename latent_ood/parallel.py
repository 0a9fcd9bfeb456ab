"""Sharing work on the host among its cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy  # noqa: F401 - loads the BLAS that the controller must find
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# Both are process-wide, so one caller at a time may claim each.
_blas_is_ours, _cores_are_ours = threading.Lock(), threading.Lock()
_controller = functools.cache(ThreadpoolController)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def plain_blas() -> Iterator[None]:
    """Keeps BLAS to one thread. Its own threads spin long after a product, on the cores that `in_parallel` needs."""
    if not _blas_is_ours.acquire(blocking=False):
        yield
        return
    try:
        with _controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _blas_is_ours.release()


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on a thread a core. Inside another such call it is a plain loop."""
    workers = min(usable_cores(), len(items))
    if workers < 2 or not _cores_are_ours.acquire(blocking=False):
        return list(map(function, items))
    try:
        with plain_blas(), ThreadPoolExecutor(workers) as pool:
            return list(pool.map(function, items))
    finally:
        _cores_are_ours.release()
