"""Configs: finding them, overriding their keys, and refusing impossible values."""

import difflib
import math
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from latent_ood.errors import InputError

Rule = tuple[Callable[[Any], bool], str]  # a test, and what it asks for in words


def at_least(low: float) -> Rule:
    return (lambda value: value >= low), f"at least {low}"


def one_of(*choices: str) -> Rule:
    return (lambda value: value in choices), f"one of {', '.join(choices)}"


POSITIVE: Rule = (lambda value: value > 0), "above 0"
FRACTION: Rule = (lambda value: 0 < value < 1), "between 0 and 1"
FRACTION_OR_ZERO: Rule = (lambda value: 0 <= value < 1), "at least 0 and below 1"
ANYTHING: Rule = (lambda value: True), "anything"


# Keys that a config file or a stored workdir may lack, with the values that leave its results as they were.
_FOR_BOTH = {"analysis.shifts": (), "analysis.shift_size": 1000, "run.stream": "auto"}
_OPTIONAL_KEYS: dict[str, dict[str, Any]] = {
    "shift": {"data.tests": (), "data.test_share": 0.3, "train.symmetries": 1, "analysis.detectors": (), **_FOR_BOTH},
    "open_set": _FOR_BOTH,
}


def config_folder() -> Path:
    """`configs/` lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def config_names() -> list[str]:
    return sorted(path.stem for path in config_folder().glob("*.py"))


def load_config(name: str) -> ConfigDict:
    """Loads `NAME[:ARG]` from the shipped configs, or `FILE.py[:ARG]`, by calling its `get_config`."""
    if ".py" in name:
        stem, _, argument = name.rpartition(".py")
        path = Path(stem + ".py")
    else:
        stem, _, argument = name.partition(":")
        path = config_folder() / f"{stem}.py"
    if not path.is_file():
        raise InputError(f"no config {name!r}: give one of {', '.join(config_names())}, or a .py file")
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        config = get_config(argument.removeprefix(":")) if argument else get_config()
        return with_values(ConfigDict(config), {})
    except InputError:
        raise
    except Exception as error:  # a config is the user's code, and can raise anything
        raise InputError(f"config {name!r} does not load: {error!r}") from error


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Dotted keys to values. JSON's lists become the tuples that they were."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def with_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with dotted keys set. Text is read as the type of the value that it replaces."""
    flat = flatten(config)
    flat |= {key: value for key, value in _OPTIONAL_KEYS.get(str(flat.get("study")), {}).items() if key not in flat}
    for key, value in values.items():
        if key not in flat:
            raise InputError(f"unknown config key {key!r}{_suggestion(key, list(flat))}")
        flat[key] = _parse(key, value, flat[key]) if isinstance(value, str) else value
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, leaf = key.split(".")
        section = nested
        for name in sections:
            section = section.setdefault(name, {})
        section[leaf] = value
    return ConfigDict(nested).lock()


def check(config: ConfigDict, schema: Mapping[str, tuple[type, Rule]]) -> None:
    """`config` must have exactly the keys of `schema`. In a tuple, every element meets the type and rule."""
    flat = flatten(config)
    for key in sorted(flat.keys() - schema.keys()):
        raise InputError(f"unknown config key {key!r}{_suggestion(key, list(schema))}")
    for key, (kind, (test, wanted)) in schema.items():
        if key not in flat:
            raise InputError(f"the config lacks the key {key!r}")
        many = getattr(kind, "__origin__", None) is tuple
        element = kind.__args__[0] if many else kind  # type: ignore[attr-defined]
        items = flat[key] if isinstance(flat[key], tuple) else (flat[key],)
        allowed = (int, float) if element is float else (element,)
        if many != isinstance(flat[key], tuple) or any(type(i) not in allowed for i in items):
            shape = f"a tuple of {element.__name__}" if many else f"of type {element.__name__}"
            raise InputError(f"{key} must be {shape}, not {flat[key]!r}")
        if element is not float and len(set(items)) < len(items):
            raise InputError(f"{key} repeats a value: {items}")
        if not items and test is not ANYTHING[0]:
            raise InputError(f"{key} must not be empty")
        if not all((element is not float or math.isfinite(item)) and test(item) for item in items):
            raise InputError(f"{key} must be {wanted}, not {flat[key]!r}")


def _suggestion(key: str, known: list[str]) -> str:
    same_leaf = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
    close = same_leaf or difflib.get_close_matches(key, known, 1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _parse(key: str, text: str, current: Any) -> Any:
    if isinstance(current, tuple):
        inner = text.strip()[1:-1] if text.strip()[:1] + text.strip()[-1:] in ("()", "[]") else text
        items = [item.strip().strip("'\"") for item in inner.split(",")]
        return tuple(_parse(key, item, current[0] if current else "") for item in items if item)
    if isinstance(current, bool):
        if text.lower() not in ("true", "false"):
            raise InputError(f"{key} takes true or false, not {text!r}")
        return text.lower() == "true"
    try:
        return type(current)(text)
    except (TypeError, ValueError):
        wanted = "a whole number" if isinstance(current, int) else "a number"
        raise InputError(f"{key} takes {wanted}, not {text!r}") from None
