"""The one exception for mistakes that a user can correct."""


class InputError(ValueError):
    """A bad argument, setting or file. The message is one line and names the cause."""
