"""From one image, as a file or as Pillow's or tifffile's object, to its pixels."""

import io
import threading
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from latent_ood.errors import InputError
from latent_ood.io.archives import File, reading
from latent_ood.io.pixels import as_grey, first_bands, has_white, mask_no_data, on_white, to_unit_range, upright

# Pillow knows these by sight, but decodes them only through an outside program or a handler, if at all.
_NOT_DECODED = ("EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
_TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".ptif", ".qptiff", ".lsm", ".stk", ".svs", ".ndpi")
DEEP_SUFFIXES = (*_TIFF_SUFFIXES, ".pfm", ".fit", ".fits", ".im")  # of formats that can hold a type with no white

_one_at_a_time = threading.Lock()  # the caller's objects may share an open file


class Picture(NamedTuple):
    pixels: np.ndarray
    bands: int  # how many the image has, alpha aside
    no_data: float | None = None  # as the file declares it


@cache
def image_suffixes() -> tuple[str, ...]:
    """It loads all of Pillow's plugins, which a command on features need not wait for."""
    Image.preinit()  # so that the common formats are tried first
    known = Image.registered_extensions().items()
    return *(x for x, kind in known if kind in Image.OPEN and kind not in _NOT_DECODED), ".mpo", *_TIFF_SUFFIXES


def is_image_object(value: Any) -> bool:
    """Pillow's image, tifffile's file, series or page, an open file, or a file's bytes."""
    is_tifffiles = type(value).__module__.partition(".")[0] == "tifffile"
    return is_tifffiles or isinstance(value, Image.Image | bytes) or hasattr(value, "read")


def read_picture(source: Any, channels: int, name: object, legacy: bool = False) -> Picture:
    """Upright and opaque, in the file's own type: [height, width] if grey or one channel is asked for, else RGB.

    Pixels with no data are masked. `legacy` reads as the first detectors' references were read: a TIFF's first page,
    one band of 8-bit grey planes, no alpha in a 16-bit PNG, and marks for no data as values.
    """
    with reading(f"image {name}"):
        try:
            pixels, bands, no_data = _from_source(source, legacy)
        except (UnidentifiedImageError, LookupError) as error:
            raise ValueError("it is damaged, or in no known format") from error
    if not (pixels := first_bands(pixels)).size:
        raise InputError(f"image {name} has no pixels")
    may_have_gaps = not has_white(pixels.dtype) or (pixels.itemsize == 2 and no_data is not None)
    if may_have_gaps and not (legacy and np.isfinite(pixels).all()):
        pixels = mask_no_data(pixels, no_data)
    return Picture(as_grey(pixels) if channels == 1 else pixels, bands)


def read_image(path: File, channels: int) -> np.ndarray:
    return read_picture(path, channels, path).pixels


def read_grey(path: File) -> np.ndarray:
    return to_unit_range(read_image(path, 1))


def may_lack_white(path: File) -> bool:
    """False only where a TIFF's header says so, which spares decoding 8- and 16-bit images twice."""
    from latent_ood.io.tiff import TiffFile

    try:
        with path.open("rb") as file, TiffFile(file) as opened:
            return not has_white(np.dtype(opened.pages.first.dtype))
    except Exception:  # another format, or a damage that decoding will name
        return True


def _from_source(source: Any, legacy: bool) -> Picture:
    if is_image_object(source):
        with _one_at_a_time:
            return _from_object(source, legacy)
    with source.open("rb") as file:
        return _from_file(file, legacy)


def _from_object(source: Any, legacy: bool) -> Picture:
    if isinstance(source, Image.Image):
        # Until Pillow has decoded a file, the depth and the tags that it would drop can still be read.
        if source.format in ("PNG", "TIFF") and _is_unread(source):
            return _from_file(_copied(source.fp), legacy)  # type: ignore[attr-defined]
        return _from_pillow(ImageOps.exif_transpose(source), source.format)
    if isinstance(source, bytes):
        return _from_file(io.BytesIO(source), legacy)
    return _from_file(_copied(source), legacy) if hasattr(source, "read") else _from_tiff(source, legacy)


def _is_unread(image: Any) -> bool:
    return bool(image.tile and image.fp and not image.is_animated)


def _copied(file: Any) -> IO[bytes]:
    """All of it, and the file is left where it was."""
    if not getattr(file, "seekable", lambda: hasattr(file, "seek"))():
        return io.BytesIO(file.read())
    place = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(place)
    return io.BytesIO(content)


def _from_file(file: IO[bytes], legacy: bool) -> Picture:
    start = file.read(26)
    file.seek(0)
    if start[:2] in (b"II", b"MM"):
        from latent_ood.io.tiff import TiffFile

        with TiffFile(file) as opened:
            return _from_tiff(opened, legacy)
    image_suffixes()  # fills `Image.ID`
    with Image.open(file, formats=[kind for kind in Image.ID if kind not in _NOT_DECODED]) as image:
        # Pillow would cut 16-bit colour to 8 bits. Bytes 24 and 25 of a PNG are its depth and its colour type.
        if image.format == "PNG" and start[24] == 16 and start[25]:
            from imagecodecs import png_decode

            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            file.seek(0)
            pixels = upright(png_decode(file.read()), orientation)
            return _picture(pixels if legacy else on_white(pixels))
        ImageOps.exif_transpose(image, in_place=True)
        return _from_pillow(image, image.format)


def _from_tiff(part: Any, legacy: bool) -> Picture:
    from latent_ood.io import tiff

    tiff.require_whole(part)
    if not tiff.needs_pillow(part):
        return _picture(tiff.read_bands(part, legacy), tiff.no_data_value(part))
    page = tiff.first_page(part)
    with Image.open(_copied(page.parent.filehandle), formats=["TIFF"]) as image:
        image.seek(page.index)
        return _from_pillow(ImageOps.exif_transpose(image), "TIFF")


def _from_pillow(image: Image.Image, kind: str | None) -> Picture:
    if image.mode.startswith(("I", "F")):
        return _picture(np.asarray(image, np.uint16 if kind == "PPM" and image.mode == "I" else None))
    image = image.convert({"La": "LA", "RGBa": "RGBA"}[image.mode]) if image.mode in ("La", "RGBa") else image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data and kind != "TIFF":  # a TIFF's fourth band is often infrared, though tagged alpha
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _picture(np.asarray(image if image.mode == mode else image.convert(mode)))


def _picture(pixels: np.ndarray, no_data: float | None = None) -> Picture:
    return Picture(pixels, np.atleast_3d(pixels).shape[2], no_data)
