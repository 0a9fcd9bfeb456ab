"""Each tutorial's own code blocks, in an empty folder. `tutorials.py` runs them at their full size."""

import io
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from tutorials import NUMBER, Step, follow


@pytest.fixture
def tutorial(tmp_path, monkeypatch, environment):
    """Follows a page after replacing some of its text, and returns the steps whose output it shows."""
    (scripts := tmp_path / "bin").mkdir()
    for name, arguments in {"python": "", "latent-ood": "-m latent_ood"}.items():
        (scripts / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (scripts / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)

    def run(name, replaced):
        page = (ROOT / f"docs/tutorials/{name}.md").read_text(encoding="utf-8")
        for old, new in replaced.items():
            assert old in page
            page = page.replace(old, new)
        steps = follow(page, environment | {"PATH": f"{scripts}{os.pathsep}{environment['PATH']}"})
        return [step for step in steps if step.shown]

    return run


def without_numbers(step):
    return Step(step.code, *(re.sub(rf" *{NUMBER}", " 0", text) for text in step[1:]))


def test_a_step_is_as_shown_only_if_every_shown_line_was_printed():
    assert Step("", "a\nb\nc\nd\n", "a\n...\nd\n").is_as_shown()
    assert not Step("", "a\nb\n", "a\n").is_as_shown() and not Step("", "a\nb\nc\n", "a\n...\nd\n").is_as_shown()


def test_from_images_to_a_verdict(tutorial):
    pytest.importorskip("skimage")
    shutil.unpack_archive(ROOT / "tests/stored/workdir_2_open_set.zip", "tiny")
    fit, monday, tuesday, _ = tutorial("images", {"--reference=known": "--reference=known --model=tiny"})
    assert "from 60 rows left out" in fit.printed and "the reference's 3 classes" in fit.printed
    for step in (monday, tuesday):  # the last three lines depend little on the network
        _, printed, shown = without_numbers(step)
        assert printed.splitlines()[-3:] == shown.splitlines()[-3:]
    assert monday.printed.startswith("No drift") and tuesday.printed.startswith("This batch has drifted")
    assert len(pd.read_csv("tuesday.csv")) == 88 and Path("tuesday.png").exists() and Path("tuesday.html").exists()


def test_from_your_own_model_to_a_monitored_one(tutorial):
    steps = tutorial("own-model", {})
    assert len(steps) >= 4 and steps[3].is_as_shown() and Path("history/history.html").exists()
    for step in steps:
        assert without_numbers(step).is_as_shown(), step.printed
        printed, shown = (list(map(int, re.findall(r"(\d+)%", text))) for text in step[1:])
        assert printed == pytest.approx(shown, abs=3)


def write_tar(path, files):
    with tarfile.open(path, "w:gz", compresslevel=0) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def test_your_own_method_on_cifar(tutorial):
    rng = np.random.default_rng(0)

    def batch(count, label_bytes=1):  # synthetic, in the layout of CIFAR's binary files
        labels = np.arange(count)[:, None] % 10
        pixels = 20 * labels + rng.integers(60 * label_bytes, size=(count, 3072))
        return np.hstack([*[labels] * label_bytes, pixels]).astype(np.uint8).tobytes()

    names = "\n".join("abcdefghij").encode()
    Path("data").mkdir()
    training = {f"data_batch_{number}.bin": batch(50) for number in range(1, 6)}
    write_tar("data/cifar-10-binary.tar.gz", {"batches.meta.txt": names, "test_batch.bin": batch(200), **training})
    write_tar("data/cifar-100-binary.tar.gz", {"fine_label_names.txt": names, "test.bin": batch(100, 2)})
    small = "config.train.epochs, config.train.batch_size, config.model.width = 1, 50, 4"
    steps = tutorial("own-method", {"config.train.epochs = 3": small})
    assert len(steps) == 2
    for step in steps:  # the line before the last gives the sets' sizes
        printed, shown = (text.splitlines() for text in without_numbers(step)[1:])
        assert [line.split() for line in printed[:-2]] == [line.split() for line in shown[:-2]]
        assert printed[-2].startswith("Absent, and in no mean: ") and printed[-1] == shown[-1]
    assert {"prototypes_0.02", "energy"} < set(pd.read_csv("second/results.csv").method)
