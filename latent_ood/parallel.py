"""Sharing work on the host among its cores."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy  # noqa: F401 - loads the BLAS that the controller must find
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# Both are process-wide, so one caller at a time may claim each.
_blas_is_ours, _cores_are_ours = threading.Lock(), threading.Lock()
_controller = functools.cache(ThreadpoolController)
_pool = functools.cache(ThreadPoolExecutor)  # starting threads takes longer than a small job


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
    """`map` on a thread a core, which raises the earliest item's error. Inside another such call it is a plain loop."""
    workers = min(usable_cores(), len(items))
    if workers < 2 or not _cores_are_ours.acquire(blocking=False):
        return list(map(function, items))
    try:
        with plain_blas():
            return _shared_out(function, items, workers)
    finally:
        _cores_are_ours.release()


def _shared_out(function: Callable[[Item], Result], items: Sequence[Item], workers: int) -> list[Result]:
    """The caller is one of the workers, and each takes the next item when it is free."""
    results: list[Any] = [None] * len(items)
    waiting, errors = iter(range(len(items))), dict[int, Exception]()

    def work() -> None:
        try:
            for place in waiting:
                results[place] = function(items[place])
        except Exception as error:
            errors[place] = error
        finally:
            deque(waiting, maxlen=0)  # after an error or Ctrl-C, the others find nothing left

    others = [_pool(usable_cores()).submit(work) for _ in range(workers - 1)]
    try:
        work()
    finally:
        wait(begun := [other for other in others if not other.cancel()])
    for other in begun:
        other.result()
    if errors:
        raise errors[min(errors)]
    return results


def _end_idle_threads() -> None:
    """Python warns of a fork beside any thread."""
    if _cores_are_ours.acquire(blocking=False):
        _pool(usable_cores()).shutdown()
        _pool.cache_clear()
        _cores_are_ours.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads, after_in_child=_pool.cache_clear)
