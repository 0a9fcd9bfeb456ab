"""A detector on disk: `detector.json`, and a folder of NumPy arrays that it names.

Replacing the JSON file is the one step that swaps an old detector for a new one. Neighbour indexes have a file each,
which is memory-mapped when read. From format 2, the JSON file has a checksum of itself and of every other file.
"""

import hashlib
import itertools
import json
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from latent_ood.calibration.scales import Scales
from latent_ood.detectors import find_method
from latent_ood.detectors.common import State
from latent_ood.detectors.parts import Attachments, Baseline, Fitted, Settings, as_tuple
from latent_ood.devices import is_jax
from latent_ood.embedding import Head, PackedModel
from latent_ood.errors import InputError
from latent_ood.files import copy_access, replacing, require_ours, write_arrays, write_json
from latent_ood.kernels.knn import Index
from latent_ood.parallel import in_parallel
from latent_ood.verdict.errors import ErrorModel

FORMAT_VERSION = 3
MARKER = "detector.json"

_ARRAYS = "arrays-" + "[0-9a-f]" * 8
_FILES = r"arrays\.npz|index\d+\.npy|\..*"
_PLAIN_SETTINGS = ("method", "alpha", "threshold_rule", "logits_form", "columns", "logit_columns")
_TUPLES: dict[str, Any] = {"head": Head, "model": PackedModel, "baseline": Baseline, "errors": ErrorModel}

Parts = tuple[Settings, Fitted, dict[str, Any], Attachments]  # the third is the calibration


def _own_arrays(folder: Path) -> list[Path]:
    """A user's folder may be named alike, but does not hold only such files."""
    return [x for x in folder.glob(_ARRAYS + "/") if all(re.fullmatch(_FILES, file.name) for file in x.glob("*"))]


def require_free(folder: Path) -> None:
    require_ours(folder, MARKER, *(path.name for path in _own_arrays(folder)))
    if (folder / MARKER).exists() and not any(folder.glob(_ARRAYS)):
        raise InputError(f"{folder} holds other files ({MARKER}, with no arrays); choose a new or empty folder")


def write(folder: Path, parts: Parts) -> None:
    from filelock import FileLock  # slow to import, and reading takes no lock

    require_free(folder)
    data, existed, numbers = folder / f"arrays-{secrets.token_hex(4)}", folder.exists(), itertools.count()
    small: dict[str, np.ndarray] = {}

    def stored(value: Any) -> Any:
        if isinstance(value, Index):
            number = next(numbers)
            with replacing(data / f"index{number}.npy") as partial:
                np.save(partial, value.rows, allow_pickle=False)
            return {"$index": number}
        if isinstance(value, np.ndarray) or is_jax(value):
            small[str(len(small))] = np.asarray(value)
            return {"$array": len(small) - 1}
        if isinstance(value, Mapping | Head | PackedModel | Baseline | ErrorModel):
            return {
                key: stored(item) for key, item in (value if isinstance(value, Mapping) else value._asdict()).items()
            }
        if isinstance(value, list):
            return list(map(stored, value))
        return value.item() if isinstance(value, np.generic) else value

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        earlier = _own_arrays(folder)
        try:
            data.mkdir()
            if earlier:  # the arrays hold the reference, which must not get more readers
                copy_access(earlier[0], data)
            description = stored(_fields(*parts))
            write_arrays(data / "arrays.npz", small)
            if earlier and (old := earlier[0] / "arrays.npz").exists():
                for file in data.iterdir():
                    copy_access(old, file)
            checksums = _checksums(description, data, (path.name for path in data.iterdir()))
            header = {"format_version": FORMAT_VERSION, "arrays": data.name, "checksums": checksums}
            write_json(folder / MARKER, header | description)
        except BaseException:
            if not (folder / MARKER).exists() or data.name.encode() not in (folder / MARKER).read_bytes():
                shutil.rmtree(data if existed else folder, ignore_errors=True)
            raise
        for old in earlier:
            shutil.rmtree(old, ignore_errors=True)


def read(folder: Path) -> Parts:
    if not (marker := folder / MARKER).is_file():
        raise InputError(f"{folder} is not a saved detector: it has no {MARKER}")
    while True:
        text = marker.read_bytes()
        try:
            description = json.loads(text)
            if (version := description.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
                break
            data, stated = folder / Path(description.pop("arrays")).name, description.pop("checksums", {})
            if version > 1 or stated:
                found = _checksums(description, data, stated.keys() - {MARKER})
                if changed := [name for name in found if found[name] != stated.get(name)]:
                    raise ValueError(f"{changed[0]} is not as it was saved")
            return _parts(_restored(description, data))
        except (ValueError, KeyError, TypeError, AttributeError, OSError, EOFError, zipfile.BadZipFile) as error:
            if marker.read_bytes() == text:  # or else another process has just replaced it, and removed these arrays
                raise InputError(f"the detector {folder} is damaged: {error!r}") from error
    raise InputError(
        f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade latent_ood"
    )


def read_model(folder: Path) -> PackedModel | None:
    """It needs no code of a user's own detector."""
    return read(folder)[-1].model


def _checksums(description: dict[str, Any], data: Path, names: Iterable[str]) -> dict[str, str]:
    def of_file(name: str) -> tuple[str, str]:
        with (data / Path(name).name).open("rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    own = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
    return {MARKER: own, **dict(in_parallel(of_file, sorted(names)))}


def _restored(description: dict[str, Any], data: Path) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(restored, value)) if isinstance(value, list) else value
        if "$index" in value:
            return Index(np.asarray(np.load(data / f"index{value['$index']:d}.npy", mmap_mode="r")))
        return small[str(value["$array"])] if "$array" in value else {key: restored(x) for key, x in value.items()}

    with np.load(data / "arrays.npz") as small:
        fields = restored(description)
    return fields | {name: kind(**fields[name]) for name, kind in _TUPLES.items() if fields.get(name) is not None}


def _fields(settings: Settings, fitted: Fitted, calibration: dict[str, Any], attached: Attachments) -> dict[str, Any]:
    """The format keeps a state's settings as arrays, and leaves out the scales, which follow from the calibration."""
    if settings.threshold_classes is not None:
        calibration = calibration | {"names": np.array(settings.threshold_classes)}
    return {
        **{name: getattr(settings, name) for name in _PLAIN_SETTINGS},
        **vars(attached),
        "widths": dict(settings.widths),
        "classes": None if settings.classes is None else np.array(settings.classes),
        "state": {
            name: np.asarray(x) if isinstance(x, int | tuple | np.generic) else x for name, x in fitted.state.items()
        },
        "head": fitted.head,
        "errors": fitted.errors,
        "calibration": calibration | ({} if fitted.class_means is None else {"means": fitted.class_means}),
    }


def _parts(fields: dict[str, Any]) -> Parts:
    def as_setting(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind == "f":
            return value
        return as_tuple(value) if value.ndim else value.item()

    find_method(fields["method"])
    calibration = fields.pop("calibration")
    plain: dict[str, Any] = {name: fields.pop(name, None) for name in _PLAIN_SETTINGS}  # format 1 lacks some
    plain |= {name: as_tuple(plain[name]) for name in ("columns", "logit_columns")}
    settings = Settings(
        **plain,
        widths=tuple(fields.pop("widths").items()),
        classes=as_tuple(fields.pop("classes")),
        threshold_classes=as_tuple(calibration.pop("names", None)),
        has_model=fields["model"] is not None,
    )
    state = State({name: as_setting(value) for name, value in fields.pop("state").items()})
    head, means, errors = fields.pop("head"), calibration.pop("means", None), fields.pop("errors", None)
    fitted = Fitted(state, head, means, Scales.of(settings, **calibration), errors)
    if "baseline" not in fields:  # before format 3
        fields |= _recovered(fields["source"], calibration["scores"], settings.classes, fields["model"])
    return settings, fitted, calibration, Attachments(**fields)


def _recovered(source: dict[str, Any], scores: np.ndarray, classes: Any, model: PackedModel | None) -> dict[str, Any]:
    """Formats 1 and 2 have the held-out rows' classes only in `source`, and in their order only if it has them all."""
    if not source or len(source["labels"]) != len(scores):
        return {"baseline": Baseline()}
    is_unseen = True if model is not None and "trained_on" in model.arrays else None
    labels = {"labels": source["labels"], "label_names": np.asarray(classes), "labels_are_columns": True}
    baseline = Baseline(source["logits"].argmax(1), **labels, is_unseen=is_unseen)
    return {"baseline": baseline, "source": source | {"scores": scores}}
