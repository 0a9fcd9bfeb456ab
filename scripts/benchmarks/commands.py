"""The commands, as whole processes. `detect score` is also timed in an earlier release, if one is given."""

import csv
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from support import ROOT
from support.harness import Case, Work
from support.inputs import Arrays, Inputs

from benchmarks import samples


class Side(NamedTuple):
    inputs: Inputs
    name: str = "ours"
    checkout: Path = ROOT

    @property
    def folder(self) -> Path:
        (folder := self.inputs.cache / "features" / self.name).mkdir(parents=True, exist_ok=True)
        return folder

    def command(self, name: str, *words: str) -> Work:
        """Python keeps its bytecode, as it has for an installed package, even where the environment says not to."""
        line, kept = [sys.executable, "-m", f"latent_ood.{name}", *words], str(self.inputs.cache / "bytecode")
        own = {"PYTHONPATH": str(self.checkout), "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": kept}

        def work() -> None:
            if (done := subprocess.run(line, capture_output=True, cwd=self.folder, env=os.environ | own)).returncode:
                raise RuntimeError(done.stderr.decode(errors="replace")[-400:])

        return work

    def written(self, name: str, arrays: Arrays) -> Path:
        if (file := self.folder / name).suffix == ".npz":
            np.savez(file, **arrays)
        elif file.suffix == ".npy":
            np.save(file, arrays["features"])
        else:
            parts = [pd.DataFrame(x).add_prefix(role.removesuffix("s")) for role, x in arrays.items()]
            getattr(pd.concat(parts, axis=1), f"to_{file.suffix[1:]}")(file)
        return file


def _evaluate(side: Side) -> Work:
    return side.command("evaluate", f"--workdir={samples.demo(side.inputs)}")


def _fit(flags: list[str], side: Side, count: int) -> Work:
    reference = side.written("reference.npy", *samples.rows(count))
    return side.command("detect", "fit", *flags, f"--reference={reference}", "--out=fitted")


def _fit_with_labels(side: Side, count: int) -> Work:
    reference = side.written(
        "reference.npz", {role: x for role, x in samples.rows(count)[0].items() if role != "logits"}
    )
    return side.command("detect", "fit", f"--reference={reference}", "--out=fitted")


def _fit_on_images(model: str | None, side: Side, count: int) -> Work:
    """With no `model` it takes the demo's."""
    words = f"--reference={samples.chips(side.inputs, count)}", f"--model={model or samples.demo(side.inputs)}"
    return side.command("detect", "fit", *words, "--alpha=0.1", "--out=fitted")


def _compare(side: Side, count: int) -> Work:
    known, others = samples.rows(count, count // 10)
    files = side.written("reference.npz", known), side.written("outliers.npz", samples.drifted(others))
    return side.command("detect", "compare", f"--reference={files[0]}", f"--outliers={files[1]}")


@cache
def _detector_of_rows(side: Side) -> Path:
    """`auto` on 10,000 rows, calibrated on 2,000. Each side makes its own, since formats may differ."""
    sets = samples.rows(*((1000, 200) if side.inputs.small else (10_000, 2000)))
    files = side.written("reference.npz", sets[0]), side.written("calibration.npz", sets[1])
    side.command("detect", "fit", f"--reference={files[0]}", f"--calibration={files[1]}", "--out=of_rows")()
    return side.folder / "of_rows"


def _score(side: Side, detector: Path, source: Path, has_page: bool) -> Work:
    shutil.rmtree(side.folder / "history", ignore_errors=True)
    more = ["--html=verdict.html", "--json=verdict.json", "--history=history"] * has_page
    command = side.command("detect", "score", f"--detector={detector}", f"--input={source}", "--out=scores.csv", *more)
    return lambda: command() or side.folder / "scores.csv"


def _score_rows(suffix: str, has_page: bool, side: Side, count: int) -> Work:
    detector, batch = _detector_of_rows(side), samples.drifted(samples.rows(12_000, count)[1])
    return _score(side, detector, side.written(f"input.{suffix}", batch), has_page)


def _score_images(model: str | None, side: Side, count: int) -> Work:
    _fit_on_images(model, side, 30 if model or side.inputs.small else 1000)()
    return _score(side, side.folder / "fitted", samples.chips(side.inputs, count, "cluttered"), has_page=False)


def _scores_agree(count: int, answers: dict[str, Path]) -> tuple[bool, str]:
    """Each side fits and embeds for itself, so their scores may differ by rounding."""
    tables = [list(csv.DictReader(file.read_text("utf-8").splitlines())) for file in answers.values()]
    if any(len(table) != count for table in tables):
        return False, f"a side did not score {count} inputs"
    scores = np.array([[row["score"] for row in table] for table in tables], float)
    gap = np.ptp(scores, axis=0).max() / scores.std()
    return bool(gap < 0.01), f"all sides' scores within {gap:.0e} of their deviation"


def cases(inputs: Inputs) -> Iterator[Case]:
    ours, sizes = Side(inputs), partial(samples.sizes, inputs)
    for name in ("train", "detect"):
        yield Case(f"{name} --help", {"ours": partial(ours.command, name, "--help")})
    yield Case("evaluate on the demo, with its report", {"ours": partial(_evaluate, ours)})

    on_dinov2 = () if inputs.small else (32,)  # it is a download
    prepare: Callable[[Side, int], Work]
    for name, prepare, counts in (
        ("detect fit --method=knn, rows of .npy", partial(_fit, ["--method=knn"]), sizes(10_000)),
        ("detect fit, rows of .npy", partial(_fit, []), sizes(5000)),
        ("detect fit with labels and no logits, rows of .npz", _fit_with_labels, sizes(5000)),
        (
            "detect fit on the demo's network, images",
            partial(_fit_on_images, None),
            (30,) if inputs.small else sizes(100),
        ),
        ("detect fit on DINOv2-small, images", partial(_fit_on_images, samples.DINOV2), on_dinov2),
        ("detect compare, rows of .npz", _compare, (300,) if inputs.small else sizes(1000)),
    ):
        for count in counts:
            yield Case(f"{name}: {count}", {"ours": partial(prepare, ours, count)})

    both = [ours] + [Side(inputs, "release", inputs.release)] * bool(inputs.release)
    for name, prepare, counts in (
        ("detect score, rows of .npz", partial(_score_rows, "npz", False), sizes(1000)),
        ("detect score, rows of .csv", partial(_score_rows, "csv", False), sizes(1000)),
        ("detect score, rows of .parquet", partial(_score_rows, "parquet", False), sizes(1000)),
        ("detect score with its page, JSON and history, rows of .npz", partial(_score_rows, "npz", True), sizes(1000)),
        ("detect score on the demo's network, images", partial(_score_images, None), sizes(1000)[:1]),
        ("detect score on DINOv2-small, images", partial(_score_images, samples.DINOV2), (8,) * len(on_dinov2)),
    ):
        for count, sides in zip(counts, (both, [ours]), strict=False):
            prepared = {side.name: partial(prepare, side, count) for side in sides}
            yield Case(f"{name}: {count}", prepared, partial(_scores_agree, count))
