"""What the commands share: flags, config overrides, and errors in one line."""

import argparse
import logging
import sys
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from latent_ood.errors import InputError, as_typed
from latent_ood.files import as_path


class Subcommand(argparse.ArgumentParser):
    def __init__(self, examples: str, **options: Any) -> None:
        """In `examples`, `%(prog)s` stands for the command as it was typed."""
        epilog = "examples:\n" + textwrap.indent(examples.strip(), "  ")
        super().__init__(
            **options, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


class Parser(Subcommand):
    def __init__(self, command: str, description: str | None, examples: str) -> None:
        super().__init__(examples, prog=as_typed(command), description=description)

    def add_config(self, required: bool = True) -> None:
        from latent_ood.settings import config_names  # `detect` has no config, and does not wait for its library

        names = ", ".join(config_names())
        self.add_argument("--config", required=required, metavar="NAME_OR_FILE[:ARG]", help=f"{names}, or a .py file")

    def parse_with_overrides(self) -> tuple[argparse.Namespace, dict[str, str]]:
        """Also returns each `--config.KEY=VALUE` or `--config.KEY VALUE`."""
        keys = {word.partition("=")[0].removeprefix("--config.") for word in sys.argv if word.startswith("--config.")}
        for key in keys:
            self.add_argument(f"--config.{key}", dest=f"config.{key}", help=argparse.SUPPRESS)
        args = self.parse_args()
        return args, {key: getattr(args, f"config.{key}") for key in keys}


def folder(text: str) -> Path:
    if not text:  # as from an unset shell variable; Path("") would be the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    try:
        return as_path(text)
    except InputError as error:  # argparse would hide a ValueError's message
        raise argparse.ArgumentTypeError(str(error)) from error


def source(text: str) -> str:
    """A path, or a name that is none, such as a hub's."""
    path = folder(text)
    return str(path) if text.startswith("~") else text


def numbers(text: str) -> list[float]:
    return [float(item) for item in text.split(",")]


def _mute_abandoned_tasks() -> None:
    """When one array of a checkpoint fails, Orbax abandons the others' tasks, and each prints a traceback later."""
    logging.getLogger("asyncio").disabled = True
    report = sys.unraisablehook
    sys.unraisablehook = lambda late: None if str(late.exc_value) == "Event loop is closed" else report(late)


def run(main: Callable[[], None]) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    _mute_abandoned_tasks()
    try:
        main()
    except (InputError, OSError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        print("interrupted; run the same command to go on", file=sys.stderr)
        sys.exit(128 + getattr(stop, "signal_number", 2))
