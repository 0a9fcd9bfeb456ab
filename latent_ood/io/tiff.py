"""The bands of a TIFF, wherever it keeps them. The one door to tifffile."""

import logging
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPageSeries

from latent_ood.io.pixels import has_white, to_unit_range, upright

MOST_PIXELS = 178_956_970  # Pillow's own limit

__all__ = ["TiffFile", "first_page", "needs_pillow", "no_data_value", "read_bands", "require_whole"]

# It logs what is wrong with a file before it raises, and an error gets one line.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def first_page(part: Any) -> Any:
    """`part`, here and below, is tifffile's file, series, page or frame."""
    return part.pages.first if isinstance(part, TiffFile) else part[0] if isinstance(part, TiffPageSeries) else part


def require_whole(part: Any) -> None:
    """tifffile makes do with what is left of a file, and some codecs fill in the rest."""
    file = first_page(part).parent
    pages = list(part.pages) if isinstance(part, TiffFile | TiffPageSeries) else [part]
    ends = [sum(strip) for x in filter(None, pages) for strip in zip(x.dataoffsets, x.databytecounts, strict=False)]
    if max(ends, default=0) > file.filehandle.size:
        raise ValueError("it is cut short")
    if part is file and first_page(part).samplesperpixel == 1 and (link := file.pages.next_page_offset):
        file.filehandle.seek(link)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):  # a page, so a band, is lost
            raise ValueError("it is cut short")


def needs_pillow(part: Any) -> bool:
    """Whether its samples are not plain grey levels or bands, but need a conversion that Pillow has."""
    page = first_page(part).keyframe
    if page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED):
        return page.bitspersample <= 8
    return (
        page.photometric in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
        or page.dtype is None
        or (page.dtype != bool and page.bitspersample < 8)
        or page.compression == COMPRESSION.OJPEG
        or (page.dtype == np.uint8 and page.shape[2:] == (4,) and page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,))
    )


def no_data_value(part: Any) -> float | None:
    try:
        return float(first_page(part).keyframe.tags.valueof("GDAL_NODATA"))
    except (TypeError, ValueError):
        return None


def read_bands(part: Any, legacy: bool) -> np.ndarray:
    """Upright, as [height, width] or [height, width, bands]."""
    page = first_page(part).keyframe
    layers = [first_page(part)] if legacy or page.samplesperpixel > 1 else _layers(part)
    if sum(each.size for each in layers) > 4 * MOST_PIXELS or page.imagewidth * page.imagelength > MOST_PIXELS:
        raise ValueError(f"its shape {layers[0].shape} exceeds the limit of {MOST_PIXELS} pixels")
    if page.dtype.kind == "c":
        raise ValueError("its pixels are complex; store their magnitudes")
    arrays = [_bands_last(each.asarray(), each.axes) for each in layers]
    pixels = arrays[0] if len(arrays) == 1 else np.dstack(arrays)
    pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels
    if page.photometric == PHOTOMETRIC.PALETTE:
        pixels = page.colormap.T[np.atleast_3d(pixels)[..., 0]]
    elif page.photometric == PHOTOMETRIC.SEPARATED and not legacy:
        unprinted = 1 - to_unit_range(pixels).clip(0, 1)
        pixels = (65535 * unprinted[..., :3] * unprinted[..., [3]]).round().astype(np.uint16)
    elif page.photometric == PHOTOMETRIC.MINISWHITE and has_white(pixels.dtype):
        pixels = ~pixels
    if legacy and page.axes == "SYX" and page.dtype == np.uint8 and page.photometric != PHOTOMETRIC.RGB:
        pixels = pixels[..., 0]
    return upright(pixels, page.tags.valueof("Orientation", 1))


def _layers(part: Any) -> list[Any]:
    """Grey pages of one size and type are bands, whether they were written as one series or as one each."""
    if not isinstance(part, TiffFile):
        return [part]
    if not (part.pages.is_multipage or part.is_shaped or part.is_imagej):  # these two may list one page for all
        return [part.pages.first]
    first = part.series[0]
    return [first] if first.ndim > 2 else [x for x in part.series if (x.shape, x.dtype) == (first.shape, first.dtype)]


def _bands_last(pixels: np.ndarray, axes: str) -> np.ndarray:
    """Of times, depths and any other axis that the file names as no band, it takes the first."""
    if axes == "QYX":
        # tifffile cuts any array into pages, even [height, width, bands]. The two sides are the more alike in length.
        first_step, last_step = np.abs(np.diff(np.log(pixels.shape)))
        axes = "YXQ" if last_step > first_step else axes
    band = next((axis for axis in "SCEQI" if axes.count(axis) == 1), "")
    kept = "YX" + band
    pixels = pixels[tuple(slice(None) if axis in kept else 0 for axis in axes)]
    return pixels.transpose([[axis for axis in axes if axis in kept].index(axis) for axis in kept])
