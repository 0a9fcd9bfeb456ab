"""The exceptions that end a command with one line, and how that line names a command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A bad argument, setting or file. It is a `ValueError`, and its message is one line that names the cause.

    Example:
        >>> try:
        ...     lo.kth_neighbor_distance([[0.0, 0.0]], [[1.0, 2.0, 3.0]], k=1)
        ... except lo.InputError as error:
        ...     print(error)
        queries are 2 wide, but the reference is 3 wide
    """


@contextmanager
def named_as(name: object) -> Iterator[None]:
    """Puts a name before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def as_typed(command: str) -> str:
    """A command in the form by which this process was started, which is the one that is sure to work for its user."""
    started = Path(sys.argv[0])
    if started.stem == "latent-ood":
        return f"latent-ood {command}".rstrip()
    return f"python -m latent_ood{' ' if started.name == '__main__.py' else '.'}{command}".rstrip(". ")


class Stopped(KeyboardInterrupt):
    """A signal asked for a stop, and the work so far is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number
