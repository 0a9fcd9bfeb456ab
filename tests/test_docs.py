import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from latents import draw

from latent_ood.detectors import METHODS
from latent_ood.schema import SCHEMAS


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def run_python(name):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", text(name), re.DOTALL):
        exec(block, namespace)
    return namespace


def test_the_api_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = run_python("docs/guides/python.md")
    assert namespace["detector"].is_outlier(namespace["queries"]).mean() < 0.1
    names = run_python("docs/guides/accuracy.md")
    truth, estimate = ((names["features"] @ names["means"].T).argmax(1) == names["labels"]).mean(), names["estimate"]
    assert estimate.low < truth < estimate.high < estimate.low + 0.3 and estimate.value == pytest.approx(truth, abs=0.1)


@pytest.mark.slow
def test_the_jax_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/stored/workdir_2_shift.zip", "runs/demo")
    names = run_python("docs/guides/jax.md")
    expected = names["detector"].decide(record := names["model"].embed(names["images"]))
    np.testing.assert_array_equal(names["classes"], record.logits.argmax(1))
    np.testing.assert_allclose(names["p_values"], expected.p_value, rtol=1e-6)
    assert names["loss"](names["moved"]) < names["loss"](names["start"])
    assert names["each_seeds"].shape == (3, 8) and Path("screen.jax").stat().st_size > 0


def test_no_extra_installs_a_second_cudnn():
    project = tomllib.loads(text("pyproject.toml"))["project"]
    wanted = " ".join([*project["dependencies"], *map(" ".join, project["optional-dependencies"].values())])
    assert "jax[cuda]" in wanted and not re.search("torch|timm|and-cuda", wanted)


def test_the_readmes_python_and_commands_give_the_same_decisions(tmp_path, monkeypatch, environment):
    monkeypatch.chdir(tmp_path)
    np.save("train.npy", draw(500, 1).features)
    np.save("validation.npy", draw(200, 2).features)
    np.save("new.npy", np.concatenate([draw(50, 3).features, draw(50, 4, known=False).features]))
    flagged = run_python("README.md")["flagged"]
    commands = re.findall(r"^latent-ood (detect .*\.npy.*[^\\\n])$", text("README.md"), re.MULTILINE)
    assert len(commands) == 2
    for command in commands:
        subprocess.run([sys.executable, "-m", "latent_ood", *command.split()], env=environment, check=True)
    assert pd.read_csv("scores.csv").is_outlier.tolist() == flagged.tolist()
    assert flagged[:50].mean() < 0.1 < 0.9 < flagged[50:].mean()


def test_every_config_key_and_detector_is_documented():
    keys = {key.replace("*", "NAME") for schema in SCHEMAS.values() for key in schema}
    assert not [key for key in keys if f"`{key}`" not in text("docs/reference/configuration.md")]
    listed = re.findall(r"^\| `(\w+)` \|", text("docs/reference/detectors.md"), re.MULTILINE)
    assert listed[: len(METHODS)] == list(METHODS)


def test_every_flag_of_detect_is_documented():
    flags = re.findall(r'"(--[a-z-]+)"', text("latent_ood/detect.py"))
    assert len(flags) > 20 and not [flag for flag in flags if f"`{flag}" not in text("docs/reference/commands.md")]


def test_links_lead_somewhere_in_a_repository_viewer():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
            linked = page.parent / target if target else page
            assert linked.is_file(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", text(linked), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], page


def test_every_page_that_a_source_file_names_exists():
    folders = ("latent_ood", "configs", "scripts", "tests")
    files = [file for folder in folders for file in ROOT.glob(f"{folder}/**/*.py")]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", text(file))}
    assert named and not [page for page in named if not (ROOT / page).exists()]
