"""The `mstar` config on a small generated tree: resuming, and what protects a workdir."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from trees import TINY, flags, write_image, write_mstar, write_phoenix

from latent_ood.experiment.jobs import evaluate
from latent_ood.kernels.knn import device
from latent_ood.settings import finalize, load_config
from latent_ood.studies import find_study
from latent_ood.studies.shift.sources import optional_mstar30
from latent_ood.studies.shift.study import load_data
from latent_ood.workdir import Workdir


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    root = write_mstar(tmp_path_factory.mktemp("data") / "mstar10")
    own = {"data.root": root, "analysis.alpha": 0.05, "train.epochs": 8, "train.batch_size": 36}
    return {key: str(value) for key, value in (TINY | own).items()}


@pytest.fixture(scope="module")
def arguments(overrides):
    return ["--config=mstar", *flags(overrides)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command, arguments):
    workdir = tmp_path_factory.mktemp("run")
    command("train", f"--workdir={workdir}", *arguments)
    return workdir


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_the_four_parts_share_no_chip(overrides):
    data = load_data(finalize(load_config("mstar"), overrides))
    parts = [set(each.ids) for each in (data.train, data.validation, data.calibration, data.tests[0])]
    assert [len(part) for part in parts] == [108, 18, 27, 27]
    assert len(set.union(*parts)) == 180
    assert set(data.reference.ids) == parts[0]


def test_raw_chips_can_stand_in_for_image_folders(tmp_path, overrides):
    for index, chip in enumerate(np.random.default_rng(0).rayleigh(size=(60, 16, 16))):
        vehicle, depression = ["t72_tank", "d7_bulldozer"][index % 2], [17.1, 16.9, 15.0][index % 3]
        write_phoenix(tmp_path / f"raw/HB{index}.0", chip, vehicle, 6.0 * index, depression)
    data = load_data(finalize(load_config("mstar"), overrides | {"data.root": str(tmp_path / "raw")}))
    assert (data.classes, len(data.train.ids)) == (("d7", "t72"), 24)


def test_chips_at_30_degrees_are_found_as_images_and_lose_their_gain(tmp_path, overrides):
    def steep(**own):
        data = load_data(finalize(load_config("mstar"), overrides | {"data.root": str(tmp_path / "mstar10")} | own))
        return next(each for each in data.tests if each.name == "elevation_30"), data

    write_mstar(tmp_path / "mstar10")
    chip = np.random.default_rng(0).rayleigh(size=(20, 20))
    for name in ("2S1", "ZSU_23_4", "BRDM_2"):  # the same file names in each, as in the real set
        for index, ceiling in enumerate((1.5, 4)):
            write_image(tmp_path / f"mstar30/{name}/HB{index}.jpeg", np.minimum(chip, ceiling))
    chips, data = steep()
    assert [data.classes[label] for label in chips.labels] == ["2S1", "2S1", "ZSU_23_4", "ZSU_23_4"]
    assert len(set(chips.ids)) == 4 and "all azimuths" in str(data.notes) and "lacks BRDM_2" in str(data.notes)
    np.testing.assert_allclose(np.median(chips.images, (1, 2, 3)), np.median(data.train.images), atol=1e-5)
    write_image(tmp_path / "other/D7/a.jpeg", chip)
    with pytest.raises(ValueError, match="no class folder named for one of 2S1"):
        steep(**{"optional.mstar30": str(tmp_path / "other")})


def test_the_real_chips_at_30_degrees(shared_data):
    config = finalize(load_config("mstar"), {"data.root": str(shared_data / "mstar10")})
    chips = optional_mstar30(config, ("2S1", "BRDM2", "T72", "ZSU234"), [])
    assert chips.images.shape == (1151, 64, 64, 1) and len(set(chips.ids)) == 1151


def test_on_an_accelerator_even_a_tiny_study_searches_there_and_finds_the_same(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    searched = []
    monkeypatch.setattr(device, "search", lambda *args, real=device.search: searched.append(args[2]) or real(*args))
    evaluate(find_study("shift"), Workdir(finished).read()[0], Workdir(finished), tmp_path)
    assert {max(ranks) for ranks in searched} == {1, 10, 100, 2, 11, 101}
    found, expected = (pd.read_csv(x / "results.csv").query("metric == 'threshold'") for x in (tmp_path, finished))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3)


def test_missing_optional_sets_are_named(finished):
    text = (finished / "report.html").read_text(encoding="utf-8")
    assert "COIL-100 is left out" in text and "MSTAR at 30° is left out" in text


def test_more_seeds_train_only_the_new_ones(finished, tmp_path, command, arguments):
    workdir = shutil.copytree(finished, tmp_path / "moved")
    before = contents(workdir / "checkpoints")
    command("train", f"--workdir={workdir}", *arguments, "--config.num_seeds=3")
    assert before.items() < contents(workdir / "checkpoints").items()
    assert pd.read_csv(workdir / "results.csv").seed.nunique() == 3


def test_another_run_overwrites_nothing(finished, tmp_path, refusal, arguments, overrides):
    before, train = contents(finished), ["train", f"--workdir={finished}", *arguments]
    assert "train.epochs=8, not 9" in refusal(*train, "--config.train.epochs=9")
    assert "train.noise_sigma" in refusal("evaluate", f"--workdir={finished}", "--config.train.noise_sigma=1")
    assert "seed 2" in refusal("evaluate", f"--workdir={finished}", "--config.num_seeds=3")
    other = shutil.copytree(overrides["data.root"], tmp_path / "mstar10")
    for path in (other / "train/2S1").iterdir():
        write_image(path, np.eye(20))
    assert "differs from what" in refusal(*train, f"--config.data.root={other}")
    assert contents(finished) == before


def test_foreign_folders_are_refused(finished, tmp_path, refusal, arguments):
    (tmp_path / "results.csv").write_text("mine")
    assert "holds other files" in refusal("train", f"--workdir={tmp_path}", *arguments)
    assert "holds other files" in refusal("evaluate", f"--workdir={finished}", f"--out={tmp_path}")
    assert "not a workdir" in refusal("evaluate", f"--workdir={tmp_path}")
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_newer_format_is_refused(finished, tmp_path, refusal):
    stored = json.loads((finished / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"format_version": stored["format_version"] + 1}))
    assert "upgrade" in refusal("evaluate", f"--workdir={tmp_path}")


def test_an_unreadable_test_image_stops_before_training(tmp_path, refusal, arguments, overrides):
    root = shutil.copytree(overrides["data.root"], tmp_path / "mstar10")
    path = root / "test/BMP2/hb00003.jpeg"
    path.write_bytes(path.read_bytes()[:200])
    assert str(path) in refusal("train", f"--workdir={tmp_path}/run", *arguments, f"--config.data.root={root}")
    assert not (tmp_path / "run").exists()


def test_sigma_search_plots_validation_accuracy(finished, tmp_path, command, refusal, arguments):
    own = load_config("mstar").train.noise_sigma
    for sigma in (own, 1.4):  # the second command adds to the first
        output = command("search_sigma", f"--workdir={tmp_path}", f"--sigmas={sigma}", *arguments).stdout
    search, study = (
        pd.read_csv(f / "results.csv").query("metric == 'mean_class_accuracy'") for f in (tmp_path, finished)
    )
    assert search[search.sigma == own].value.tolist() == study[study.dataset == "validation"].value.tolist()
    assert f"noise_sigma={search.groupby('sigma').value.mean().idxmax():g}\n" in output
    assert (tmp_path / "sigma_search.png").read_bytes().startswith(b"\x89PNG")
    other = f"--config.data.root={write_mstar(tmp_path / '.other', train=70)}"
    assert "differs from what" in refusal("search_sigma", f"--workdir={tmp_path}", "--sigmas=0", *arguments, other)
    assert not (tmp_path / "sigma_0.0").exists()
