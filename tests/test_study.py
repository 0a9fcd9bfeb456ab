"""The `sample` and `demo` configs, end to end through the commands."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize
from trees import TINY, flags, write_coil, write_phoenix, write_sample

import latent_ood as lo


def figures(folder, **columns):
    rows = pd.read_csv(folder / "results.csv")
    for column, value in columns.items():
        rows = rows[rows[column] == value]
    return rows.value.to_numpy()


def report_text(folder):
    return html.unescape((folder / "report.html").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def sample_run(tmp_path_factory, command):
    data = tmp_path_factory.mktemp("data")
    write_sample(data / "sample")
    write_coil(data / "coil100")
    for index, chip in enumerate(np.random.default_rng(0).rayleigh(size=(6, 158, 158))):
        write_phoenix(data / f"mstar30/HB{index}.000", chip, vehicle=["2s1_gun", "zsu23-4_gun"][index % 2])
    workdir = tmp_path_factory.mktemp("sample")
    overrides = TINY | {"data.root": data / "sample", "data.size": 64, "num_seeds": 4, "analysis.copies_per_class": 120}
    command("train", "--config=sample", f"--workdir={workdir}", *flags(overrides))
    return workdir, data


def test_sample_keeps_the_papers_sets_whole(sample_run):
    sets = json.loads((sample_run[0] / "analysis.json").read_text())["sets"]
    assert {name: (each["size"], each["chips"]) for name, each in sets.items()} == {
        "reference": (1200, 806),
        "test_noisy": (1200, 539),
        "source_clean": (1345, 1345),
        "target_clean": (1345, 1345),
        "elevation_30": (6, 6),
        "coil": (12, 12),
        "rayleigh": (40, 40),
        "validation": (539, 539),
        "calibration_clean": (539, 539),
    }


def test_results_match_an_independent_algorithm1(sample_run):
    workdir, data = sample_run
    model = lo.load_model(workdir, seed=1)
    files = sorted((data / "sample/png_images/qpm/real").rglob("*.png"))
    embedding = model.embed(files)
    correct = np.array(model.classes)[embedding.logits.argmax(1)] == [path.parent.name for path in files]
    where = {"seed": 1, "dataset": "target_clean"}
    assert figures(workdir, metric="accuracy", **where) == pytest.approx([correct.mean()])

    reference = normalize(np.load(workdir / "cache/seed_1/reference.npz")["features"].astype(float))
    for k in (1, 10, 100):
        threshold = np.sort(np.sort(cdist(reference, reference), 1)[:, k])[1188 - 1]
        distances = np.sort(cdist(normalize(embedding.features.astype(float)), reference), 1)[:, k - 1]
        rule = {"k": k, "threshold_rule": "algorithm1"}
        assert figures(workdir, seed=1, metric="threshold", **rule) == pytest.approx([threshold], rel=1e-4)
        rate = figures(workdir, metric="outlier_rate", **where, **rule)
        assert rate == pytest.approx([(distances > threshold).mean()], abs=1 / 1345)


def test_sample_report_is_self_contained_and_shows_the_paper(sample_run):
    workdir, data = sample_run
    text = report_text(workdir)
    assert all(source.startswith(("data:", "#")) for source in re.findall(r'(?:src|href)="([^"]*)"', text))
    assert "The paper's" in text and "78.9" in text
    assert "left out" not in text and str(data) not in text
    for number in "1234":
        assert f"Table {number}." in text and f"Figure {number}." in text
        assert (workdir / f"figures/figure{number}.pdf").read_bytes().startswith(b"%PDF")
        latex = (workdir / f"tables/table{number}.tex").read_text()
        assert latex.isascii() and r"\begin{tabular}" in latex and not re.search(r"\d%", latex)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory, command):
    workdir = tmp_path_factory.mktemp("demo")
    cache = tmp_path_factory.mktemp("cache")
    command("train", "--config=demo", f"--workdir={workdir}", fresh=True, XDG_CACHE_HOME=str(cache))
    assert any(cache.glob("latent_ood/xla/*"))
    return workdir


def test_demo_learns_and_says_that_it_is_synthetic(demo_run):
    accuracies = figures(demo_run, dataset="test_noisy", metric="mean_class_accuracy")
    assert len(accuracies) == 4 and accuracies.min() > 0.5
    text = report_text(demo_run)
    assert "Synthetic data" in text and "COIL-100 is left out" in text and "The paper's" not in text
    columns = pd.read_csv(demo_run / "results.csv").columns.tolist()
    assert columns == ["seed", "dataset", "method", "k", "alpha", "threshold_rule", "metric", "value"]


def test_table4_is_pearsons_r_over_seeds(demo_run):
    rule = {"dataset": "target_clean", "k": 1, "threshold_rule": "algorithm1"}
    accuracy = figures(demo_run, dataset="target_clean", metric="mean_class_accuracy")
    expected = stats.linregress(1 - figures(demo_run, metric="outlier_rate", **rule), accuracy)
    assert figures(demo_run, metric="pearson_r", **rule) == pytest.approx([expected.rvalue])
    assert figures(demo_run, metric="pearson_p", **rule) == pytest.approx([expected.pvalue])


def test_evaluate_with_other_settings_leaves_the_workdir_alone(demo_run, tmp_path, command):
    before = [(demo_run / name).read_bytes() for name in ("results.csv", "config.json")]
    overrides = {"analysis.alpha": 0.2, "analysis.k": 5, "num_seeds": 1}
    command("evaluate", f"--workdir={demo_run}", f"--out={tmp_path}", *flags(overrides))
    rates = figures(tmp_path, dataset="test_noisy", metric="outlier_rate", threshold_rule="conformal", k=5)
    assert rates == pytest.approx([0.2], abs=0.03)
    assert [(demo_run / name).read_bytes() for name in ("results.csv", "config.json")] == before


def test_embed_takes_prepared_and_stored_pixels(demo_run):
    model = lo.load_model(demo_run)
    stored = np.random.default_rng(0).integers(256, size=(35, 32, 32), dtype=np.uint8)
    stored[:, 0, :2] = 0, 255
    embedding = model.embed(stored)
    np.testing.assert_allclose(model.embed(stored[-2:] / 127.5 - 1).logits, embedding.logits[-2:], atol=1e-4)
    assert {name: layer.shape[1] for name, layer in embedding.layers.items()} == {
        "stage1": 8,
        "stage2": 16,
        "stage3": 32,
    }
    assert model.embed(stored[:0]).features.shape == (0, 128)
    with pytest.raises(ValueError, match=r"\[-1, 1\]"):
        model.embed(stored.astype(float))
    with pytest.raises(ValueError, match="one image"):
        model.embed(np.zeros((40, 40, 3), np.uint8))
    with pytest.raises(ValueError, match="seeds 0 to 3, not 9"):
        lo.load_model(demo_run, seed=9)
