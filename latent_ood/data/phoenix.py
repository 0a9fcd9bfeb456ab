"""MSTAR's raw Phoenix format: a text header, then big-endian float32 magnitudes and phases."""

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latent_ood.errors import InputError

_START, _END = b"[PhoenixHeaderVer", b"[EndofPhoenixHeader]"
_MAX_HEADER_BYTES = 16_384  # real ones are about 2,000


class Header(NamedTuple):
    vehicle: str
    azimuth: float
    depression: float  # the target's elevation angle to the radar
    shape: tuple[int, int]
    offset: int
    md5: str


def read_header(path: Path) -> Header | None:
    """None for a file that is not a Phoenix file. Their suffixes are target numbers, and tell nothing."""
    with path.open("rb") as file:
        head = file.read(_MAX_HEADER_BYTES)
    if not head.lstrip().startswith(_START):
        return None
    text, end, _ = head.partition(_END)
    if not end:
        raise InputError(f"the Phoenix header of {path} has no end")
    pairs = (line.partition("=") for line in text.decode("latin-1").splitlines())
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    try:
        header = Header(
            vehicle=fields["TargetType"],
            azimuth=float(fields["TargetAz"]),
            depression=float(fields["MeasuredDepression"]),
            shape=(int(fields["NumberOfRows"]), int(fields["NumberOfColumns"])),
            offset=int(fields["PhoenixHeaderLength"]) + int(fields.get("native_header_length", 0)),
            md5=fields.get("Chip_MD5_CheckSum", "").lower(),
        )
    except (KeyError, ValueError) as error:
        raise InputError(f"the Phoenix header of {path} has a missing or bad field: {error}") from error
    if min(*header.shape, header.offset) < 1 or not math.isfinite(header.azimuth + header.depression):
        raise InputError(f"the Phoenix header of {path} gives an impossible size or angle")
    return header


def read_magnitude(path: Path, header: Header) -> np.ndarray:
    """In the file's own orientation, with shadows falling up."""
    payload, pixels = path.read_bytes()[header.offset :], math.prod(header.shape)
    if len(payload) < 8 * pixels:
        raise InputError(f"{path} is cut short: {len(payload)} bytes of data, not {8 * pixels}")
    if header.md5 and hashlib.md5(payload[: 8 * pixels], usedforsecurity=False).hexdigest() != header.md5:
        raise InputError(f"{path} does not match the checksum in its header")
    magnitude = np.frombuffer(payload, ">f4", pixels).reshape(header.shape)
    if not np.isfinite(magnitude).all():
        raise InputError(f"{path} holds NaN or infinity")
    return magnitude.astype(np.float64)
