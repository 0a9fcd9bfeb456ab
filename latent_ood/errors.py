"""The exceptions that end a command with one line."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A bad argument, setting or file. The message is one line and names the cause."""


@contextmanager
def named_as(name: object) -> Iterator[None]:
    """Puts a name before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


class Stopped(KeyboardInterrupt):
    """A signal asked for a stop, and the work so far is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number
