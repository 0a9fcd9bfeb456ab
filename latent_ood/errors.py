"""The exceptions that end a command with one line."""


class InputError(ValueError):
    """A bad argument, setting or file. The message is one line and names the cause."""


class Stopped(KeyboardInterrupt):
    """A signal asked for a stop, and the work so far is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number
