"""One page of the most outlying inputs, each beside its nearest reference."""

import base64
import heapq
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from latent_ood.errors import InputError
from latent_ood.files import write_text
from latent_ood.io.decoding import read_image
from latent_ood.io.images import resize
from latent_ood.io.listing import Listing
from latent_ood.io.pixels import darkest_for_no_data, has_white
from latent_ood.report.templates import render

_SHOWN, _SIDE = 48, 144


def _thumbnail(file: Any) -> str | None:
    try:
        pixels = darkest_for_no_data(read_image(file, 3))
    except InputError:  # a reference that was damaged after the fit is shown by name
        return None
    small = resize(pixels, _SIDE)
    small = small if has_white(pixels.dtype) and pixels.itemsize == 1 else (small - small.min()) / (np.ptp(small) or 1)
    Image.fromarray((255 * small).round().astype(np.uint8)).save(encoded := io.BytesIO(), "jpeg", quality=88)
    return base64.b64encode(encoded.getvalue()).decode()


def write_outliers(
    path: Path,
    columns: Mapping[str, list[Any]],
    inputs: Listing | None,
    references: Listing | None,
    notes: Sequence[str],
) -> None:
    """`columns` are those of scores.csv. Without a listing, that side is shown by name alone."""
    places = {name: place for place, name in enumerate(references.ids)} if references else {}
    cards = []
    scored = (row for row, score in enumerate(columns["score"]) if score is not None)
    for row in heapq.nsmallest(_SHOWN, scored, lambda row: (columns["p_value"][row], -columns["score"][row])):
        card = {name: column[row] for name, column in columns.items()}
        if inputs:
            card["image"] = _thumbnail(inputs.files[row])
        if references and card.get("nearest_reference") in places:
            card["reference_image"] = _thumbnail(references.files[places[card["nearest_reference"]]])
        cards.append(card)
    write_text(path, render("outliers.html", title="The most outlying inputs", notes=notes, cards=cards))
