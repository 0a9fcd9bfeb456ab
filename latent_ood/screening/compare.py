"""From a reference and outliers on disk to a table of detectors."""

from pathlib import Path
from typing import Any

from latent_ood.api.comparison import chosen_methods, compared, require_enough
from latent_ood.api.comparison_table import Comparison
from latent_ood.detectors import METHODS, needs_perturbed
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.files import replacing, spreadsheet_text
from latent_ood.io.feature_files import read_head
from latent_ood.screening.inputs import TableOptions
from latent_ood.screening.reference import read_all

_HEADER = b"method,auroc,auroc_low,"


def compare(
    methods: list[Any],
    reference: str,
    calibration: str | None,
    outliers: list[str],
    table: TableOptions,
    head: str | None,
    out: Path | None,
    **flags: Any,
) -> list[str]:
    """Returns the lines to print. The other `flags` are `compare_detectors`' and `read_all`'s."""
    chosen_methods(methods)  # refuses now, and not after the images have been embedded
    known = {Path(x).resolve() for x in (reference, calibration) if x is not None}
    if len({Path(x).resolve() for x in outliers} - known) < len(outliers):
        raise InputError("--outliers names the reference, the calibration, or one path twice")
    if out is not None:
        _require_free(out)
    options = {key: flags.pop(key) for key in ("alpha", "classes", "own_classes")}
    options["head"] = None if head is None else read_head(head)
    perturbed = any(needs_perturbed(x) for x in methods if x != "all")  # only on request, as it takes so long
    names = _short_names(outliers)

    def require(stand_ins: dict[str, Embedding]) -> None:
        if reference in stand_ins and (calibration is None or calibration in stand_ins):
            given = {name: stand_ins[x] for name, x in zip(names, outliers, strict=True) if x in stand_ins}
            unseen = None if calibration is None else stand_ins[calibration]
            require_enough(stand_ins[reference], unseen, given if outliers else None, options["alpha"])

    data = read_all(reference, calibration, outliers, table, require, perturbed=perturbed, **flags)
    sets = dict(zip(names, data.others, strict=True)) or None
    found = compared(data.reference, outliers=sets, calibration=data.calibration, methods=methods, **options)
    for name in found.left_out:
        if data.is_of_images and not perturbed and name in METHODS and needs_perturbed(name):
            found.left_out[name] = f"it makes embedding slower, so it joins only with --method=all --method={name}"
    if out is not None:
        _write(out, found)
    return [*filter(None, [data.reference.described]), str(found), *([] if out is None else [f"wrote {out}"])]


def _short_names(paths: list[str]) -> list[str]:
    names = [Path(path).name for path in paths]
    return names if len(set(filter(None, names))) == len(paths) else paths


def _require_free(out: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder; --out is a CSV file")
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(_HEADER)) not in (b"", _HEADER):
                raise InputError(f"{out} exists, and is not an earlier comparison; choose another file, or delete it")


def _write(out: Path, found: Comparison) -> None:
    table = found.table.join(found.by_outliers.add_prefix("auroc on ")).rename(index=spreadsheet_text)
    with replacing(out) as partial:
        table.to_csv(partial, errors="backslashreplace", compression=None)
