"""Reading a Parquet file, or a folder of parts as Spark, Dask and pyarrow write it."""

import re
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
from pyarrow.parquet import ParquetFile

from latent_ood.errors import InputError


def parquet_parts(folder: Path) -> list[str]:
    """In natural order, part 2 before part 10. Names that start with _ or . are the writer's own bookkeeping."""
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    parts = [name for name in names if name.lower().endswith((".parquet", ".pq")) and not re.search("(^|/)[_.]", name)]
    return sorted(parts, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def read_parquet(path: Path) -> pd.DataFrame:
    if not path.is_dir():
        return ParquetFile(path).read().to_pandas(integer_object_nulls=True)  # as floats, long ids would be rounded
    if (path / "_delta_log").exists():
        raise InputError("it is a Delta table, whose parts may hold deleted rows; export it as plain Parquet")
    parts, frames = parquet_parts(path), []
    for part in parts:
        keys = {key: _key_value(text) for key, text in re.findall("([^/=]+)=([^/]*)/", part)}  # label=cat/part-0
        frames.append(read_parquet(path / part).assign(**keys))
        if odd := set(frames[0].columns) ^ set(frames[-1].columns):
            raise InputError(f"the column {min(map(str, odd))} is in only one of {parts[0]} and {part}")
    frame = pd.concat([frame for frame in frames if len(frame)] or frames)
    frame[list(keys)] = frame[list(keys)].astype("category")
    return frame


def _key_value(text: str) -> int | str | None:
    return int(text) if re.fullmatch(r"0|-?[1-9]\d*", text) else None if text.startswith("__HIVE_") else unquote(text)
