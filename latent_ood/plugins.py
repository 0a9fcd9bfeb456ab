"""A user's own code in a config or on the command line: finding it, naming it, and setting its arguments.

What is stored of it is a name and plain arguments, which are never resolved: only the user says which code runs.
"""

import dataclasses
import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from latent_ood.errors import InputError
from latent_ood.runtime import collect_at_exit

_MARK = "$own"


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands in a stored config where the user's code or arrays were."""

    name: str
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError(f"this run uses your own {self.name}, which is not stored with it: give its --config")


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if type(value) in (tuple, list) else isinstance(value, bool | int | float | str)


def run_file(path: Path) -> dict[str, Any]:
    """The names that a Python file defines now. As in a script, it can import the files beside it."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    collect_at_exit()
    module = ModuleType(f"_latent_ood_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module  # where dataclasses and pickle look for it
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return vars(module)


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Makes one line of an error in the user's code, with the last place that is neither ours nor a library's."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            x for x in frames if not x.filename.startswith((str(Path(__file__).parent), sys.prefix, sys.base_prefix))
        ]
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        raise InputError(f"{what} fails{place}: {type(error).__name__}: {error}") from error


def names_code(text: Any) -> bool:
    return isinstance(text, str) and re.fullmatch(r".+\.py:\w+", text) is not None


def named_code(text: str) -> Any:
    """What `FILE.py:NAME` stands for."""
    file, _, name = text.rpartition(":")
    with blamed(text):
        names = run_file(Path(file).expanduser().resolve())
    if name not in names:
        raise InputError(f"{file} does not define {name}")
    return names[name]


def name_of(code: Any) -> str:
    """Its `name` if that is text, or else that of the function, module or class."""
    code = code.func if isinstance(code, partial) else code
    names = getattr(code, "name", None), getattr(code, "__name__", None), type(code).__name__
    return next(name for name in names if isinstance(name, str))


def label_of(code: Any) -> str:
    """Its name and arguments, as the options of our own detectors are written."""
    return ":".join([name_of(code), *(f"{key}={x}" for key, x in arguments_of(code).items())])


def described(value: Any) -> Any:
    """A plain value as it is, and anything else as it is stored."""
    if is_plain(value):
        return value
    holds_arrays = type(value) in (tuple, list) or hasattr(value, "shape")
    return {_MARK: "arrays"} if holds_arrays else {_MARK: name_of(value), **arguments_of(value)}


def absent(stored: dict[str, Any]) -> Any:
    """JSON's `object_hook`, for what `described` wrote."""
    return Absent(stored.pop(_MARK), stored) if _MARK in stored else stored


def restored(stored: Absent, given: Any) -> Any:
    """The module that the user has named again, with the arguments that it had."""
    if given is None:
        raise InputError(f"this model is your own {stored.name}: name it with module=, or --module=FILE.py:NAME")
    code = named_code(given) if isinstance(given, str) else given
    if name_of(code) != stored.name:
        raise InputError(f"this model is your own {stored.name}, not {name_of(code)}")
    return with_arguments(code, arguments_of(stored))


def arguments_of(code: Any, defaults: bool = False) -> dict[str, Any]:
    """A `partial`'s keywords or a dataclass's fields that are plain or None; with `defaults`, any callable's."""
    if isinstance(code, Absent):
        found = code.arguments
    elif _is_record(code):
        found = {each.name: getattr(code, each.name) for each in dataclasses.fields(code) if each.init}
    elif defaults and callable(code):
        found = {name: each.default for name, each in inspect.signature(code).parameters.items()}
    else:
        found = code.keywords if isinstance(code, partial) else {}
    kept = {name: x for name, x in found.items() if name not in ("name", "parent") and (x is None or is_plain(x))}
    return {name: _with_tuples(x) for name, x in kept.items()}


def with_arguments(code: Any, arguments: Mapping[str, Any]) -> Any:
    if not arguments:
        return code
    return dataclasses.replace(code, **arguments) if _is_record(code) else partial(code, **arguments)


def _with_tuples(value: Any) -> Any:
    """JSON makes lists of tuples."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def _is_record(code: Any) -> bool:
    return dataclasses.is_dataclass(code) and not isinstance(code, type)
