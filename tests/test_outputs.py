"""What a command may write over, and a disk that is full."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from latents import draw

import latent_ood as lo


@pytest.fixture
def words(tmp_path):
    pd.DataFrame(draw(200, 1).features).add_prefix("f").to_csv(tmp_path / "ref.csv", index_label="id")
    shutil.copy(tmp_path / "ref.csv", tmp_path / "new.csv")
    lo.fit_detector("knn", draw(200, 1).features).save(tmp_path / "detector")
    return ["detect", "score", f"--detector={tmp_path}/detector", f"--input={tmp_path}/new.csv"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_output_replaces_nothing_but_an_earlier_one_of_its_kind(words, command, refusal, tmp_path):
    command(*words, f"--out={tmp_path}/scores.csv", f"--html={tmp_path}/page.html", "--fdr=0.5")
    (tmp_path / "notes.html").write_text("<!doctype html><title>Mine</title>")
    pd.read_csv(tmp_path / "scores.csv").assign(checked="yes").to_csv(tmp_path / "annotated.csv", index=False)
    (tmp_path / "link.csv").symlink_to("ref.csv")
    (tmp_path / "loop").symlink_to("loop")
    before = contents(tmp_path)
    for name in ("ref.csv", "link.csv", "new.csv", "annotated.csv", "page.html", "detector/detector.json", "loop"):
        assert name in refusal(*words, f"--out={tmp_path}/{name}")
    for name in ("ref.csv", "notes.html", "scores.csv", "other.csv"):
        assert name in refusal(*words, f"--out={tmp_path}/other.csv", f"--html={tmp_path}/{name}")
    assert "an input" in refusal(*words, f"--input={tmp_path}/scores.csv", f"--out={tmp_path}/scores.csv")
    assert contents(tmp_path) == before


def test_a_replaced_output_keeps_its_permissions(words, command, tmp_path):
    outputs = {tmp_path / "scores.csv": 0o600, tmp_path / "page.html": 0o640}
    for path, mode in outputs.items():
        path.touch(mode)
    for _ in range(2):
        command(*words, f"--out={tmp_path}/scores.csv", f"--html={tmp_path}/page.html")
    assert {path: path.stat().st_mode & 0o777 for path in outputs} == outputs
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 200


def test_a_full_temporary_folder_is_named(environment, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=1m tmpfs {disk}"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount]).returncode:
        pytest.skip("this system cannot mount a small private file system")
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).random((20_000, 64), np.float32))
    (tmp_path / "fit.py").write_text(
        "from latent_ood import cli, detect\nfrom latent_ood.kernels import rows\n"
        "rows._MOST_COPIED_BYTES = 2**20\ncli.run(detect.main)"
    )
    script = f"{mount}; TMPDIR={disk} {sys.executable} fit.py fit --reference=rows.npy --out=detector"
    result = subprocess.run(["unshare", "-rm", "sh", "-c", script], env=environment, cwd=tmp_path, capture_output=True)
    [line] = result.stderr.decode().splitlines()
    assert result.returncode == 2 and "No space left" in line and "TMPDIR" in line
    assert "detector" not in os.listdir(tmp_path)  # noqa: PTH208
