"""The SAMPLE dataset (Lewis et al. 2019) as published: PNG renderings and complex `.mat` files."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latent_ood.data.labelled import LabelledImages
from latent_ood.data.sar import ChipPreprocessing
from latent_ood.errors import InputError
from latent_ood.io.decoding import read_grey
from latent_ood.io.images import read_all
from latent_ood.io.listing import visible_files

FOLDERS = {"qpm": "png_images/qpm", "mat": "mat_files", "decibel": "png_images/decibel"}

_NAME = re.compile(r"([^_]+)_(?:real|synth)_[^_]+_elevDeg_(\d+)_azCenter_(\d+)_(\d+)_serial_[^_ ()]+")


class ChipName(NamedTuple):
    vehicle: str
    elevation: float
    azimuth: float


def parse_name(path: Path) -> ChipName:
    """`t72_synth_A_elevDeg_016_azCenter_013_77_serial_812` is a T-72 at 16° elevation and 13.77° azimuth."""
    match = _NAME.fullmatch(path.stem)
    if match is None:
        raise InputError(f"{path} is not named like a SAMPLE chip (CLASS_real_A_elevDeg_017_azCenter_...)")
    vehicle, elevation, degrees, hundredths = match.groups()
    return ChipName(vehicle.lower(), float(elevation), float(f"{degrees}.{hundredths}"))


def preprocessing(form: str, size: int) -> ChipPreprocessing:
    return ChipPreprocessing(size, "magnitude" if form == "mat" else form)


def load_sample(folder: Path, form: str, size: int) -> LabelledImages:
    """Reads a `real` or `synth` folder whose files have the `form` "qpm", "decibel" or "mat"."""
    suffix = ".mat" if form == "mat" else ".png"
    paths = [path for path in visible_files(folder) if path.suffix.lower() == suffix]
    # The paper's range of azimuths, which is also the public release's.
    names = {path: name for path in paths if 10 <= (name := parse_name(path)).azimuth < 81}
    if not names:
        raise InputError(f"{folder} holds no {suffix} chips at 10° to 80° azimuth")
    paths, parsed = list(names), names.values()
    prepare, read = preprocessing(form, size), _read_magnitude if form == "mat" else read_grey
    return LabelledImages.of(
        read_all(lambda path: prepare(read(path), path), paths),
        names=[name.vehicle for name in parsed],
        ids=[path.stem for path in paths],
        elevations=[name.elevation for name in parsed],
    )


def _read_magnitude(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    try:
        magnitude = np.abs(loadmat(path, variable_names=["complex_img"])["complex_img"].astype(complex))
    except Exception as error:  # SciPy raises a dozen types for a damaged file
        raise InputError(f"cannot read `complex_img` from {path}: {error!r}") from error
    if magnitude.ndim != 2 or not np.isfinite(magnitude).all():
        raise InputError(f"`complex_img` in {path} is not a finite 2-D array")
    return magnitude
