"""Finding a study's datasets on disk, and saying how to get the ones that are missing."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from latent_ood.data import mstar, sample
from latent_ood.data.coil import load_coil
from latent_ood.data.downloads import MSTAR_PLACE, download_command
from latent_ood.data.labelled import LabelledImages
from latent_ood.data.photos import class_key
from latent_ood.data.sar import vehicle_labels
from latent_ood.errors import InputError
from latent_ood.io.listing import image_files

_MSTAR_VEHICLES = ("2s1", "bmp2", "brdm2", "btr60", "btr70", "d7", "t62", "t72", "zil131", "zsu23")


def required_sample(config: ConfigDict) -> tuple[LabelledImages, LabelledImages]:
    """SAMPLE's simulated and measured chips."""
    root, form = config.data.root, config.data.format
    folders = [Path(root, sample.FOLDERS[form], domain) for domain in ("synth", "real")]
    if not root or not all(folder.is_dir() for folder in folders):
        lack = f"{root} has no {sample.FOLDERS[form]}/{{synth,real}}" if root else "data.root is not set"
        name = f"sample_{form}".removesuffix("_qpm")
        command = download_command(
            name, root if root and not Path(root).exists() else Path(root or "DATA/_").parent / name
        )
        raise InputError(f"{lack}. Get SAMPLE with `{command}`, and give that folder as --config.data.root")
    simulated, measured = (sample.load_sample(folder, form, config.data.size) for folder in folders)
    return simulated, measured


def required_mstar(config: ConfigDict) -> tuple[LabelledImages, LabelledImages]:
    """MSTAR's chips at 17° and at 15°, from `train/` and `test/` image folders or from raw files."""
    root, size = Path(config.data.root), config.data.size
    if (root / "train").is_dir() and (root / "test").is_dir() and config.data.root:
        return mstar.load_image_folders(root / "train", size), mstar.load_image_folders(root / "test", size)
    if not config.data.root or not root.is_dir() or not mstar.has_phoenix_files(root):
        lack = f"{root} has no MSTAR chips" if config.data.root else "data.root is not set"
        raise InputError(
            f"{lack}. Give --config.data.root a folder of train/<class>/ (17°) and test/<class>/ (15°) images, "
            f"or of raw Phoenix files from {MSTAR_PLACE}"
        )
    high, low = (mstar.load_phoenix(root, size, _MSTAR_VEHICLES, span) for span in ((16, 18), (14, 16)))
    return high, low


def optional_coil(config: ConfigDict, notes: list[str]) -> np.ndarray | None:
    folder = _optional_folder(config, "coil", "coil100", lambda path: bool(image_files(path)))
    if folder is None:
        notes.append(
            f"COIL-100 is left out. Get it with `{download_command('coil100', 'DATA/coil100')}`, {_hint('coil')}"
        )
        return None
    return load_coil(folder, config.data.size)


def optional_mstar30(config: ConfigDict, classes: tuple[str, ...], notes: list[str]) -> LabelledImages | None:
    folder = _optional_folder(config, "mstar30", "mstar30", lambda x: image_files(x) or mstar.has_phoenix_files(x))
    if folder is None:
        notes.append(f"MSTAR at 30° is left out. Get its chips from {MSTAR_PLACE}, {_hint('mstar30')}")
        return None
    if mstar.has_phoenix_files(folder):  # they know their angles, so they come before any images made from them
        return mstar.load_phoenix(folder, config.data.size, classes, elevation=(29.5, 30.5), azimuth=(10, 80))
    chips = mstar.load_image_folders(folder, config.data.size)
    known = vehicle_labels(chips.names, classes) >= 0
    if not known.any():
        raise InputError(f"optional.mstar30: {folder} has no class folder named for one of {', '.join(classes)}")
    others = f" Training lacks {', '.join(np.unique(chips.names[~known]))}, whose chips are left out." * (
        not known.all()
    )
    notes.append(
        "MSTAR at 30° was read from images, which carry no angles: all azimuths are used, where the paper takes 10° to "
        f"80°.{others}"
    )
    return chips[known]


def optional_measured_sample(config: ConfigDict, notes: list[str]) -> LabelledImages | None:
    """From a SAMPLE tree, whose paths tell its format, or a bare `real/` folder, whose format is a setting."""

    def layouts(root: Path) -> list[tuple[Path, str]]:
        known = [(root / folder / "real", form) for form, folder in sample.FOLDERS.items()]
        return [pair for pair in [*known, (root / "real", config.optional.sample_format)] if pair[0].is_dir()]

    root = _optional_folder(config, "sample", "sample", lambda folder: bool(layouts(folder)))
    if root is None:
        command = download_command("sample", "DATA/sample")
        notes.append(f"SAMPLE's measured chips are left out. Get them with `{command}`, {_hint('sample')}")
        return None
    if not layouts(root):
        raise InputError(f"optional.sample: {root} is not a SAMPLE tree, and has no real/ folder")
    folder, form = layouts(root)[0]
    notes.append(f"SAMPLE's measured chips were read in the {form} format and given the training chips' gain.")
    return sample.load_sample(folder, form, config.data.size)


def _hint(key: str) -> str:
    return f"and give the folder as `--config.optional.{key}`."


def _optional_folder(config: ConfigDict, key: str, prefix: str, fits: Callable[[Path], object]) -> Path | None:
    """`optional.KEY` is a path, "none", or "auto": a folder beside `data.root` with that prefix that `fits`."""
    setting = config.optional[key]
    if setting in ("none", "") or (setting == "auto" and not config.data.root):
        return None
    if setting == "auto":
        beside = sorted(path for path in Path(config.data.root).parent.glob("*") if path.is_dir())
        return next((path for path in beside if class_key(path.name).startswith(prefix) and fits(path)), None)
    if not Path(setting).is_dir():
        raise InputError(f"optional.{key}: {setting} is not a folder")
    return Path(setting)
