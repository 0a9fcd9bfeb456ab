"""MSTAR chips, from image folders or raw Phoenix files, turned to SAMPLE's orientation."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from latent_ood.data import phoenix
from latent_ood.data.labelled import LabelledImages
from latent_ood.data.sar import ChipPreprocessing, vehicle_name
from latent_ood.errors import InputError
from latent_ood.io.decoding import read_grey
from latent_ood.io.images import read_all
from latent_ood.io.listing import image_files, visible_files


def preprocessing(size: int) -> ChipPreprocessing:
    return ChipPreprocessing(size, "magnitude", transpose=True)


def load_image_folders(folder: Path, size: int) -> LabelledImages:
    """Reads `folder/<class>/*`, whose pixels are linear magnitudes."""
    paths = image_files(folder)
    if not paths:
        raise InputError(f"{folder} holds no images")
    if loose := [path for path in paths if path.parent == folder]:
        raise InputError(f"{loose[0]} is not inside a class folder")
    [(stem, count)] = Counter((path.relative_to(folder).parts[0], path.stem) for path in paths).most_common(1)
    if count > 1:
        raise InputError(f"{folder / stem[0]} has {count} images named {stem[1]}; keep one copy of each chip")
    prepare = preprocessing(size)
    return LabelledImages.of(
        read_all(lambda path: prepare(read_grey(path), path), paths),
        names=[path.relative_to(folder).parts[0] for path in paths],
        ids=[path.relative_to(folder.parent).as_posix() for path in paths],
    )


def has_phoenix_files(folder: Path) -> bool:
    return any(map(phoenix.read_header, visible_files(folder)))


def load_phoenix(
    folder: Path,
    size: int,
    vehicles: Iterable[str],
    elevation: tuple[float, float],
    azimuth: tuple[float, float] = (0.0, 360.0),
) -> LabelledImages:
    """Reads the raw chips anywhere under `folder` that show one of `vehicles` within the angles."""
    wanted = {vehicle_name(name) for name in vehicles}
    headers = {
        path: header
        for path in visible_files(folder)
        if (header := phoenix.read_header(path))
        and vehicle_name(header.vehicle) in wanted
        and elevation[0] <= header.depression < elevation[1]
        and azimuth[0] <= header.azimuth <= azimuth[1]
    }
    # A second copy of a chip must not land in another part of a split.
    headers = {path: headers[path] for path in {header.md5 or path: path for path, header in headers.items()}.values()}
    if not headers:
        raise InputError(
            f"{folder} holds no Phoenix chips of {', '.join(sorted(wanted))} at {elevation[0]}° to "
            f"{elevation[1]}° elevation and {azimuth[0]}° to {azimuth[1]}° azimuth"
        )
    prepare = preprocessing(size)
    return LabelledImages.of(
        read_all(lambda path: prepare(phoenix.read_magnitude(path, headers[path]), path), list(headers)),
        names=[vehicle_name(header.vehicle) for header in headers.values()],
        ids=[path.relative_to(folder).as_posix() for path in headers],
        elevations=[header.depression for header in headers.values()],
    )
