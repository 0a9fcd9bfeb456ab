"""Configs: finding them, overriding their keys, and refusing impossible values. It imports nothing slow."""

import ast
import difflib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from latent_ood import plugins
from latent_ood.errors import InputError
from latent_ood.schema import ANYTHING, JITTER, SCHEMAS, Key

Flat = dict[str, Any]  # values by dotted key


def config_folder() -> Path:
    """`configs/` lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def config_names() -> list[str]:
    return sorted(path.stem for path in config_folder().glob("*.py"))


def load_config(name: str) -> ConfigDict:
    """Loads a config by calling its `get_config`. A config file is code, so give only one that you trust.

    Args:
        name: a shipped config as "NAME" or "NAME:ARG", or your own as "FILE.py" or "FILE.py:ARG".

    Returns:
        A `ConfigDict`, with a default for each key that the file does not set.

    Raises:
        InputError: if there is no such config, or its code fails.

    Example:
        >>> from latent_ood.settings import load_config
        >>> config = load_config("cifar10_cpu")
        >>> config.study, config.train.epochs
        ('benchmark', 15)
    """
    if ".py" in name:
        stem, _, argument = name.rpartition(".py")
        path = Path(stem + ".py")
    else:
        stem, _, argument = name.partition(":")
        path = config_folder() / f"{stem}.py"
    if not path.is_file():
        raise InputError(f"no config {name!r}: give one of {', '.join(config_names())}, or a .py file")
    try:
        get_config = plugins.run_file(path.resolve())["get_config"]
        return with_values(get_config(argument.removeprefix(":")) if argument else get_config(), {})
    except InputError:
        raise
    except Exception as error:  # a config is the user's code, and can raise anything
        raise InputError(f"config {name!r} does not load: {error!r}") from error


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Flat:
    """Paths become text, and plain lists become tuples, as JSON's once were."""
    flat: Flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{name}.")
        elif isinstance(value, os.PathLike):
            flat[prefix + name] = os.fspath(value)
        else:
            flat[prefix + name] = tuple(value) if isinstance(value, list) and plugins.is_plain(value) else value
    return flat


def with_values(config: Mapping[str, Any] | ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with its defaults, and with dotted keys set. Text is read as the key's type.

    A name below a key that holds the user's code is one of that code's arguments.
    """
    flat, schema = flatten(config), _schema(config)
    flat |= {name: tuple(x) for name, x in flat.items() if _key(schema, name).many and isinstance(x, list)}
    flat |= {name: key.default for name, key in schema.items() if name not in flat and key.default is not None}
    for name, value in sorted(values.items()):  # code before its arguments
        owner, _, argument = name.rpartition(".")
        if owner in flat and type(flat[owner]) is not tuple and not plugins.is_plain(flat[owner]):
            flat[owner] = plugins.with_arguments(flat[owner], {argument: _argument(name, value, flat[owner])})
        else:
            flat[name] = _parsed(name, value, _key(schema, name))
    return _nested({name.removesuffix(".*"): {} for name in schema if name.endswith("*")} | flat)


def finalize(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Overridden and checked, with absolute paths, so that the stored copy works from any folder."""
    base, config = with_values(config, {}), with_values(config, overrides)
    flat, schema = flatten(config), _schema(config)
    for name, value in flat.items():
        _check(name, value, _key(schema, name))
    if missing := [name for name in schema if name not in flat and not name.endswith("*")]:
        raise InputError(f"the config lacks the key {missing[0]!r}")
    _check_combinations(config, flat)
    if config.model.backbone != base.model.backbone and config.model.weights == base.model.weights != "none":
        raise InputError(
            f"model.weights must be none to train a {config.model.backbone} from scratch: "
            f"the network is that of {config.model.weights}"
        )

    names = ("data.root", "run.cache", "optional.coil", "optional.mstar30", "optional.sample")
    paths = {name: flat[name] for name in names if flat.get(name, "") not in ("", "auto", "none")}
    if config.model.weights != "none" and Path(config.model.weights).expanduser().exists():
        paths["model.weights"] = config.model.weights
    absolute: Flat = {name: _absolute(path) for name, path in paths.items()}
    if "data.tests" in flat:
        absolute["data.tests"] = tuple(map(_absolute, config.data.tests))
    return with_values(config, absolute).lock()


def as_stored(config: ConfigDict) -> dict[str, Any]:
    """As plain data, in which the user's code and arrays are only described."""
    schema = _schema(config)
    return _nested({name: _described(x, _key(schema, name)) for name, x in flatten(config).items()}).to_dict()


def training_keys(config: ConfigDict) -> Flat:
    """What a workdir is bound to."""
    flat, schema = flatten(with_values(config, {})), _schema(config)
    return {name: _described(x, key) for name, x in flat.items() if not (key := _key(schema, name)).free}


def _described(value: Any, key: Key) -> Any:
    return tuple(map(plugins.described, value)) if key.many else plugins.described(value)


def _nested(flat: Flat) -> ConfigDict:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, leaf = name.split(".")
        section = nested
        for each in sections:
            section = section.setdefault(each, {})
        section[leaf] = value
    return ConfigDict(nested, type_safe=False)  # code may take the place of text, and `finalize` checks the rest


def _schema(config: Mapping[str, Any] | ConfigDict) -> dict[str, Key]:
    if config.get("study") not in SCHEMAS:
        raise InputError(f"study must be one of {', '.join(SCHEMAS)}, not {config.get('study')!r}")
    return SCHEMAS[config["study"]]


def _key(schema: dict[str, Key], name: str) -> Key:
    section, _, leaf = name.rpartition(".")
    if key := schema.get(name) or schema.get(f"{section}.*"):
        return key
    close = [known for known in schema if known.endswith(f".{leaf}")] or difflib.get_close_matches(name, schema, 1)
    raise InputError(f"unknown config key {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def _argument(name: str, text: Any, code: Any) -> Any:
    """A Python literal, unless the default is text."""
    known, argument = plugins.arguments_of(code, defaults=True), name.rpartition(".")[2]
    if argument not in known:
        raise InputError(f"{name} is no argument of {plugins.name_of(code)}; it has {', '.join(known) or 'none'}")
    if not isinstance(text, str) or isinstance(known[argument], str):
        return text
    try:
        value = ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (ValueError, SyntaxError):
        raise InputError(f"{name} takes a value like {known[argument]!r}, not {text!r}") from None
    return (value,) if isinstance(known[argument], tuple) and not isinstance(value, list | tuple) else value


def _parsed(name: str, text: Any, key: Key) -> Any:
    if not isinstance(text, str):
        return text
    if key.many:
        inner = text.strip()[1:-1] if text.strip()[:1] + text.strip()[-1:] in ("()", "[]") else text
        items = [item.strip().strip("'\"") for item in inner.split(",")]
        return tuple(_parsed(name, item, key._replace(many=False)) for item in items if item)
    if key.code and plugins.names_code(text):
        return plugins.named_code(text)
    try:
        return {"true": True, "false": False}[text.lower()] if key.kind is bool else _READERS[key.kind](text)
    except (KeyError, ValueError):
        raise InputError(f"{name} takes {_WORDS[key.kind]}, not {text!r}") from None


_READERS = {int: int, float: float, str: str, object: str}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _check(name: str, value: Any, key: Key) -> None:
    if key.kind is object:
        return
    (test, wanted), items = key.rule, value if type(value) is tuple else (value,)
    plain = [item for item in items if plugins.is_plain(item) or item is None or not key.code]
    allowed = (int, float) if key.kind is float else (key.kind,)
    if key.many != (type(value) is tuple) or any(type(item) not in allowed for item in plain):
        raise InputError(f"{name} must be {'a tuple, each item ' * key.many}{_WORDS[key.kind]}, not {value!r}")
    if key.kind is not float and len(set(plain)) < len(plain):
        raise InputError(f"{name} repeats a value: {value}")
    if not items and key.rule is not ANYTHING:
        raise InputError(f"{name} must not be empty")
    if not all((key.kind is not float or math.isfinite(item)) and test(item) for item in plain):
        raise InputError(f"{name} must be {wanted}, not {value!r}")


def _check_combinations(config: ConfigDict, flat: Flat) -> None:
    data, model = config.data, config.model
    if flat.get("train.max_shift", 0) >= data.size // 2:
        raise InputError(f"train.max_shift must be below half of data.size, not {config.train.max_shift}")
    if flat.get("data.tests") and data.name != "folder":
        raise InputError(f"data.tests needs data.name=folder, not {data.name}")
    if model.weights != "none" and model.module != "":
        raise InputError("model.weights must be none with model.module: published weights bring their own network")
    if model.frozen_blocks and model.weights == "none":
        raise InputError("model.frozen_blocks must be 0 without model.weights: random layers are not worth freezing")
    for name, unchanged in ({"train.crop": 1, "train.augment": ""} | {x: JITTER[x].default for x in JITTER}).items():
        if model.frozen_blocks and flat.get(name, unchanged) != unchanged:
            raise InputError(f"{name} must be {unchanged!r} with frozen blocks, whose output is computed only once")


def _absolute(path: str) -> str:
    # Links are not followed: optional sets are sought beside the root as it was named.
    return path if path.startswith("tfds:") else os.path.abspath(Path(path).expanduser())  # noqa: PTH100
