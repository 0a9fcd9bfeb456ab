"""OpenOOD's image lists: text files with a line `relative/path label` for each image."""

import os
import re
from pathlib import Path

from latent_ood.errors import InputError
from latent_ood.io.archives import reading

_LINE = re.compile(r"\s*(.*\S)\s+(-1|\d+)\s*")
_IMAGE_FOLDERS = ("images_classic", "images_largescale", "")


def is_image_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and path.is_file()


def read_image_list(path: Path) -> tuple[list[str], list[str] | None, list[int]]:
    """The images' paths, their class names if all have one, and their numbers."""
    images, numbers = [], []
    with reading(path):
        for count, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
            if match := _LINE.fullmatch(line):
                images.append(match[1].replace("\\", "/"))
                numbers.append(int(match[2]))
            elif line.strip():
                raise InputError(f"line {count} is not `relative/path label`, with a label from 0, or -1 for none")
    if not images:
        raise InputError(f"{path} holds no images")
    if -1 in numbers:
        return images, None, numbers
    folders = [image.rpartition("/")[0].rpartition("/")[2] for image in images]
    pairs = set(zip(folders, numbers, strict=True))
    are_classes = all(folders) and len(pairs) == len(set(folders)) == len(set(numbers))
    return images, folders if are_classes else list(map(str, numbers)), numbers


def image_root(path: Path, first_image: str) -> Path | None:
    """The nearest folder above a list that has its first image."""
    roots = (parent / name for parent in Path(os.path.normpath(path.absolute())).parents for name in _IMAGE_FOLDERS)
    return next((root for root in roots if (root / first_image).exists()), None)
