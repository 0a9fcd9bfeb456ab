"""Reading features, and a last layer, from files. None of the formats can run code."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.io.records import as_record

_ARRAYS, _TEXT = (".npy", ".npz", ".safetensors"), (".csv", ".tsv", ".txt")
BINARY_SUFFIXES = (*_ARRAYS, ".parquet", ".pq")
FEATURE_SUFFIXES = (*BINARY_SUFFIXES, *_TEXT)
_USUAL = {"features": "features", "logits": "logits", "labels": "labels?", "groups": "groups?", "ids": "ids?"}


def read_features(
    path: Path,
    choices: Mapping[str, str] | None = None,
    header: bool | None = None,
    encoding: str = "",
    hints: Mapping[str, str] | None = None,
    labelled: bool = True,
) -> Embedding:
    """`choices` names the array or columns of each role (features, labels, ...) that is not called the usual way.

    `hints` are choices that count only where the file has what they name.
    """
    choices, hints, suffix = choices or {}, hints or {}, path.suffix.lower()
    with _naming(path):
        if suffix in _ARRAYS:
            arrays = _read_arrays(path)
            record = _from_arrays(
                arrays,
                {role: name for role, name in hints.items() if name in arrays and role in _USUAL} | dict(choices),
            )
        elif suffix in _TEXT:
            from latent_ood.io.csv_table import read_csv

            record = read_csv(path, choices, hints, header, encoding)
        else:
            import pandas as pd

            from latent_ood.io.columns import assign_roles, from_frame, require_plain_features, with_hints

            frame = pd.read_parquet(path)
            names = [str(name) for name in frame.columns]
            roles = assign_roles(names, choices := with_hints(names, choices, hints))
            if "features" not in choices:
                require_plain_features(frame, roles["features"])
            record = from_frame(frame, roles)
        return as_record(record, labelled)


def read_head(source: str) -> tuple[np.ndarray, np.ndarray | None]:
    """`FILE` holds a matrix and perhaps a vector; `FILE:LAYER` takes those whose names start with `LAYER`."""
    file, _, layer = (source, "", "") if Path(source).exists() or ":" not in source else source.rpartition(":")
    with _naming(Path(file)):
        if Path(file).suffix.lower() not in _ARRAYS:
            raise InputError(f"a head must be in one of {', '.join(_ARRAYS)}")
        arrays = _read_arrays(Path(file))
        own = [array for name, array in arrays.items() if re.match(rf"{re.escape(layer)}([\W_]|$)", name) or not layer]
        matrices, vectors = ([array for array in own if array.ndim == axes] for axes in (2, 1))
        if len(matrices) != 1 or len(vectors) > 1:
            raise InputError(f"name the last layer as {file}:LAYER; the arrays end with {', '.join(list(arrays)[-4:])}")
        return matrices[0], vectors[0] if vectors else None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = "it holds Python objects, or is damaged" if "pickle" in str(error) else error
        raise InputError(f"cannot read {path}: {reason}") from error


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() == ".safetensors":
        import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(error) from error
    stored = np.load(path, mmap_mode="r")
    if isinstance(stored, np.ndarray):
        return {"features": stored}
    with stored:
        return {name: _member(stored, name) for name in stored}


def _member(stored: Mapping[str, Any], name: str) -> np.ndarray:
    """One that would need pickle becomes a lone object, which is refused only if it is wanted."""
    try:
        return np.asarray(stored[name])
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        return np.empty((), object)


def _from_arrays(arrays: dict[str, np.ndarray], choices: Mapping[str, str]) -> Embedding:
    names = {role: name for role, usual in _USUAL.items() for name in arrays if re.fullmatch(usual, name.lower())}
    names = {role: name for role, name in (names | dict(choices)).items() if name != "none"}
    if missing := [f"--{role}={name}" for role, name in names.items() if name not in arrays]:
        raise InputError(f"{missing[0]} is none of its arrays: {', '.join(arrays)}")
    others = [name for name, array in arrays.items() if array.ndim == 2 and name not in names.values()]
    if "features" not in names and len(others) == 1:
        names["features"] = others.pop()
    if "features" not in names and (others or "logits" not in names):
        raise InputError(f"say with --features which of its arrays holds them: {', '.join(arrays)}")
    if pickled := [name for name in names.values() if arrays[name].dtype == object]:
        raise InputError(f"{pickled[0]} holds Python objects, which could run code; save it with .astype(str)")
    fields: dict[str, Any] = {"features": None} | {role: arrays[name] for role, name in names.items()}
    return Embedding(**fields, layers={name: arrays[name] for name in others if re.search("stage|layer", name)})
