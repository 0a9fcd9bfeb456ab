"""Stopping between two calls to the devices, with time to save, on Ctrl-C, SIGTERM or another process's failure."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from latent_ood.errors import InputError, Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 1.0  # asking after the others is a round trip to the coordinator, which can outlast a step
_others_failed: ContextVar[Callable[[], bool]] = ContextVar("others_failed", default=bool)


@contextmanager
def also_when(others_failed: Callable[[], bool]) -> Iterator[None]:
    token = _others_failed.set(others_failed)
    try:
        yield
    finally:
        _others_failed.reset(token)


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Yields a check that raises once a stop is asked for. A second Ctrl-C acts at once."""
    received: list[int] = []
    next_poll = time.monotonic()

    def note(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def check() -> None:
        nonlocal next_poll
        if received:
            raise Stopped(received[0])
        if time.monotonic() >= next_poll:
            if _others_failed.get()():
                raise InputError("another process stopped; run the same command to go on")
            next_poll = time.monotonic() + _POLL_SECONDS

    in_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, note) for number in _SIGNALS if in_main}
    try:
        yield check
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        raise Stopped(received[0])
