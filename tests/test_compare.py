"""Comparing detectors on a dataset. The data are synthetic."""

from dataclasses import replace
from typing import ClassVar

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import no_warnings
from latents import draw
from scipy import special
from sklearn.metrics import roc_auc_score
from test_docs import run_python
from test_scripts import data, script  # noqa: F401 - fixtures
from trees import write_scenes
from weights import write_weights

import latent_ood as lo
from latent_ood.calibration import paired
from latent_ood.calibration.paired import Values
from latent_ood.detectors import METHODS
from latent_ood.screening import compare, reference
from latent_ood.screening.inputs import TableOptions

REFERENCE, FAR = draw(500, 1), draw(100, 2, known=False)


def scores(rng, count, gaps, first=0, copies=1):
    """Of correlated detectors. Those with a gap g have the AUROC Φ(g / √2) against those with none."""
    values = 0.8 * rng.normal(size=(count, 1)) + 0.6 * rng.normal(size=(count, len(gaps))) + gaps
    return Values(values.repeat(copies, 0), first + np.arange(count).repeat(copies))


def test_the_auroc_is_scikit_learns_and_its_error_the_jackknifes():
    rng = np.random.default_rng(0)
    known, other = (rng.integers(top, size=(count, 2)).astype(float) for top, count in ((6, 60), (9, 45)))
    items = rng.integers(30, size=105)  # groups of any size, on both sides
    rows, is_other = np.vstack([known, other]), np.arange(105) >= 60
    weights = 1 / np.bincount(2 * items + is_other)[2 * items + is_other]

    def auroc(kept):
        return [roc_auc_score(is_other[kept], column[kept], sample_weight=weights[kept]) for column in rows.T]

    found = paired.mean_auroc([(Values(known, items[:60]), Values(other, items[60:]))])
    np.testing.assert_allclose(found.value, auroc(items >= 0))
    without = np.array([auroc(items != item) for item in np.unique(items)])
    jackknife = (len(without) - 1) * np.cov(without.T, bias=True)
    np.testing.assert_allclose(found.covariance, jackknife, atol=0.05 * jackknife.max())


@pytest.mark.parametrize(("gap", "copies"), [(1, 1), (1, 5), (3, 1)])
def test_intervals_cover_and_equal_detectors_seldom_differ(gap, copies):
    rng, truth, covered, alarms = np.random.default_rng(0), special.ndtr(gap / 2**0.5), [], []
    for trial in range(300):
        pair = scores(rng, 100, [0] * 8, 0, copies), scores(rng, 60, [gap] * 8, 100, copies)
        low, high = paired.interval(figure := paired.mean_auroc([pair]))
        covered += [*((low <= truth) & (truth <= high))]
        alarms.append((paired.differences(figure, 300, trial).p_value <= 0.05).any())
    assert 0.92 < np.mean(covered) < 0.99 and np.mean(alarms) < 0.08


def test_a_row_that_serves_in_every_round_adds_no_certainty():
    rng = np.random.default_rng(0)
    pair = scores(rng, 50, [0, 0]), scores(rng, 50, [1, 2], 50)
    np.testing.assert_allclose(paired.mean_auroc([pair] * 4).covariance, paired.mean_auroc([pair]).covariance)


def test_pairing_shows_a_gap_that_separate_intervals_hide_and_a_perfect_score_has_an_interval():
    known, other = scores(np.random.default_rng(0), 200, [0]), scores(np.random.default_rng(1), 200, [1], 200)
    known = known._replace(by_detector=known.by_detector + np.zeros(4))
    figure = paired.mean_auroc([(known, other._replace(by_detector=other.by_detector + np.array([0, 0, 0.1, 50])))])
    (low, high), gaps = paired.interval(figure), paired.differences(figure, 2000, 0)
    assert low[2] < figure.value[0] and gaps.p_value[2, 0] < 0.01 and gaps.low[2, 0] > 0 and gaps.p_value[0, 1] == 1
    assert 0.97 < low[3] < 0.99 and high[3] == pytest.approx(1)


@no_warnings
def test_every_detector_is_in_the_table_or_is_named_with_its_reason():
    found = lo.compare_detectors(REFERENCE.features, outliers=FAR.features)
    assert sorted([*found.table.index, *found.left_out]) == sorted(METHODS)
    assert "needs logits" in found.left_out["energy"] and "needs labels" in found.left_out["subspace"]
    assert found.table.auroc.is_monotonic_decreasing and found.table.auroc["knn"] > 0.99
    assert all(name in str(found) for name in METHODS) and "give calibration" in str(found)
    lacking = lo.compare_detectors(REFERENCE, outliers={"bare": FAR.features}, methods=["knn", "layered_knn"])
    assert lacking.left_out["layered_knn"].startswith("on bare: it needs frozen_stage3")
    shares = replace(REFERENCE, logits=special.softmax(REFERENCE.logits, 1))
    assert (
        "are probabilities" in lo.compare_detectors(shares, outliers=FAR, methods=["energy", "msp"]).left_out["energy"]
    )


class Spy:
    """Scores at random, and records the rows that it meets by their first feature."""

    calls: ClassVar = []

    def fit(self, reference):
        Spy.calls.append([reference])

    def score(self, state, inputs):
        Spy.calls[-1].append(inputs)
        return np.sin(1e3 * inputs.features[:, 1:].sum(1))


def spied(record, **given):
    Spy.calls.clear()
    found = lo.compare_detectors(record, methods=["knn", Spy()], **given)
    return found, [[np.unique(rows.features[:, 0].astype(int)) for rows in each] for each in Spy.calls]


def numbered(record, numbers):
    return replace(record, features=np.c_[numbers * 1.0, 1e4 * record.features], logits=None, head=None)


def test_no_group_plays_two_parts_and_none_that_the_network_saw_is_held_out():
    groups = np.arange(900) // 3
    record = replace(numbered(draw(900, 1), groups), groups=groups, seen=np.arange(900) % 9 == 0)
    found, [(fitted, threshold, *_, known, outliers)] = spied(record, outliers=numbered(FAR, 1000 + np.arange(100)))
    assert sorted([*fitted, *threshold, *known]) == list(range(300)) and len(known) == len(threshold) == 60
    assert (np.r_[threshold, known] % 3).all() and len(outliers) == 100
    row = found.table.loc["Spy"]
    assert row.auroc_low < 0.5 < row.auroc_high and row.is_behind_best and found.best == "knn"
    assert found.differences.loc["knn", "Spy"].is_real and "its lead over every other detector is real" in str(found)


def test_its_figures_are_those_of_a_detector_that_is_fitted_by_hand():
    held_out = numbered(draw(300, 3), np.arange(300))
    record, sets = numbered(REFERENCE, np.zeros(500)), [numbered(x, np.zeros(100)) for x in (FAR, draw(100, 4))]
    found, [(_, threshold, known, *_)] = spied(record, calibration=held_out, outliers=sets, alpha=0.1)
    detector, row = lo.fit_detector("knn", record, calibration=held_out[threshold], alpha=0.1), found.table.loc["knn"]
    aurocs = [lo.ood_metrics(detector.score(held_out[known]), detector.score(x))["auroc"] for x in sets]
    assert found.by_outliers.loc["knn"].tolist() == pytest.approx(aurocs) and row.auroc == pytest.approx(
        np.mean(aurocs)
    )
    assert row.false_alarms == pytest.approx(detector.is_outlier(held_out[known]).mean())
    assert row.detected == pytest.approx(np.mean([detector.is_outlier(x).mean() for x in sets]))


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_left_out_class_reaches_neither_the_fit_nor_the_head_nor_the_threshold(is_calibrated):
    record, held_out = draw(400, 1), draw(200, 2)
    record.labels = np.where(np.arange(400) < 20, "-1", record.labels)
    Spy.calls.clear()
    found = lo.compare_detectors(record, calibration=held_out if is_calibrated else None, methods=["msp", Spy])
    assert found.by_outliers.columns.tolist() == list("abcd") and "left out in turn" in str(found)
    assert found.best is None and "Do not choose" in str(found) and "vs best" not in str(found)
    for left_out, (fitted, *scored) in enumerate(Spy.calls):
        classes = [set((x.features @ record.head[0] + record.head[1]).argmax(1)) for x in (fitted, *scored)]
        assert classes == [{0, 1, 2, 3} - {left_out}] * 3 + [{left_out}] and "-1" not in fitted.labels
        assert {x.need("logits").shape[1] for x in (fitted, *scored)} == {3}
    assert left_out == 3 and found.table.auroc["msp"] > 0.9


def test_classes_that_the_network_saw_under_other_names_are_no_fair_test():
    record = replace(REFERENCE, classes=list("wxyz"))
    assert lo.compare_detectors(record, methods="knn").best == "knn"
    assert lo.compare_detectors(replace(record, seen=np.arange(500) < 200), methods="knn").best is None


def test_two_classes_rare_ones_and_many():
    two = lo.compare_detectors(REFERENCE[REFERENCE.labels < "c"], methods=["knn", "energy"])
    assert two.table.index.tolist() == ["knn"] and "energy" in two.left_out
    assert "energy" in lo.compare_detectors(REFERENCE, methods=["knn", "energy"], own_classes=False).left_out
    usual = lo.compare_detectors(REFERENCE.features, labels=np.minimum(np.arange(500) // 10, 2), methods="knn")
    assert usual.by_outliers.columns.tolist() == ["0", "1"]
    labels = np.r_[99, 99, np.arange(498) % 25]
    many = lo.compare_detectors(REFERENCE.features, labels=labels, methods="knn")
    assert sorted(map(int, ", ".join(many.by_outliers).split(", "))) == list(range(25)) and "too few rows" in str(many)
    assert len(many.by_outliers.columns) == 10 and many.table.auroc_low["knn"] < 0.5 < many.table.auroc_high["knn"]


def test_frames_of_a_clip_count_once():
    clips = np.repeat(draw(150, 1).features, 6, 0) + np.random.default_rng(0).normal(0, 1e-3, (900, 24))
    found = lo.compare_detectors(clips, outliers=draw(200, 2).features, methods="knn").table.loc["knn"]
    assert found.auroc_low < 0.5 < found.auroc_high and found.auroc_high - found.auroc_low > 0.15


def test_own_detectors_join_and_one_that_fails_is_left_out():
    class Broken(Spy):
        def fit(self, reference):
            raise KeyError("oops")

    found = lo.compare_detectors(features=REFERENCE[:200], outliers=FAR, methods={"mine": Spy(), "broken": Broken})
    assert {"mine", "knn", "energy"} <= set(found.table.index) and "KeyError" in found.left_out["broken"]


def test_tables_and_arrays_on_a_device(monkeypatch):
    given = {"labels": REFERENCE.labels, "methods": ["knn", "energy"]}
    expected = lo.compare_detectors(REFERENCE.features, outliers=FAR.features, **given).table.auroc
    frames = [pd.DataFrame(x.features).add_prefix("f") for x in (REFERENCE, FAR)]
    found = lo.compare_detectors(frames[0], outliers=frames[1].iloc[:, ::-1], **given)
    pd.testing.assert_series_equal(found.table.auroc, expected)
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    found = lo.compare_detectors(
        jax.numpy.asarray(REFERENCE.features), outliers=jax.numpy.asarray(FAR.features), **given
    )
    pd.testing.assert_series_equal(found.table.auroc, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"features": REFERENCE.features}, "give outliers, or a reference with labels"),
        ({"logits": REFERENCE.logits, "labels": REFERENCE.labels}, "logits know every class"),
        ({"features": REFERENCE, "calibration": draw(99, 2).features}, "calibration needs labels"),
        ({"features": REFERENCE, "calibration": REFERENCE}, "must be held out"),
        ({"features": REFERENCE[:40]}, "no class can be left out"),
        ({"features": REFERENCE[:30], "outliers": FAR}, "needs 19 independent held-out rows"),
        ({"features": REFERENCE, "outliers": {"few": FAR[:3]}}, "few: a set of outliers needs 5"),
        ({"features": REFERENCE, "outliers": FAR[:0]}, "needs 5 independent rows, not 0"),
        ({"features": REFERENCE, "outliers": []}, "holds no set"),
        ({"features": REFERENCE, "outliers": FAR.features[:, :3]}, "outliers: features is 3 wide"),
        ({"features": REFERENCE, "methods": "nearest"}, "unknown method"),
        ({"features": REFERENCE, "methods": [Spy, Spy()]}, "two detectors are called Spy"),
        ({"features": REFERENCE.features, "outliers": FAR.features, "methods": "vim"}, "no detector can be compared"),
        ({"features": REFERENCE, "alpha": 5}, "alpha must be"),
        ({"first": REFERENCE.features, "second": FAR.features}, "give outliers= by name"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(lo.InputError, match=message):
        lo.compare_detectors(**given)


def test_the_command_gives_pythons_table(command, refusal, tmp_path):
    near = draw(80, 3)
    np.savez(tmp_path / "known.npz", features=REFERENCE.features, labels=REFERENCE.labels)
    np.save(tmp_path / "far.npy", FAR.features)
    np.save(tmp_path / "near.npy", near.features)
    (tmp_path / "own.py").write_text(
        "class Sum:\n    name = '=sum'\n    def fit(self, rows): pass\n    def score(self, rows): return -rows.sum(1)"
    )
    words = [
        "compare",
        f"--reference={tmp_path}/known.npz",
        *(f"--outliers={tmp_path}/{x}.npy" for x in ("far", "near")),
    ]
    output = command("detect", *words, f"--method={tmp_path}/own.py:Sum", f"--out={tmp_path}/table.csv").stdout
    table = pd.read_csv(tmp_path / "table.csv", index_col="method")
    expected = lo.compare_detectors(REFERENCE.features, labels=REFERENCE.labels, outliers=[FAR.features, near.features])
    pd.testing.assert_series_equal(table.auroc.drop("'=sum"), expected.table.auroc)
    assert "on far.npy" in output and "Left out layered_knn" in output and "held-out accuracy was 100" in output
    assert "not an earlier comparison" in refusal("detect", *words, f"--out={tmp_path}/own.py")
    assert "names the reference" in refusal("detect", *words, f"--outliers={tmp_path}/known.npz")


@pytest.mark.slow
def test_images_are_embedded_once(tmp_path, monkeypatch):
    write_scenes(tmp_path / "known", {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}, 25)
    embedded, titles = reference.embedded, []
    monkeypatch.setattr(reference, "embedded", lambda *args, **more: titles.append(args[2]) or embedded(*args, **more))
    flags = {"alpha": 0.1, "classes": None, "own_classes": True, "model": str(write_weights(tmp_path)), "views": None}
    [output] = compare.compare([], str(tmp_path / "known"), None, [], TableOptions(), None, None, **flags)
    assert titles == [str(tmp_path / "known")] and "each of the 3 classes" in output and "\nlayered_knn " in output
    assert "--method=adascale" in output and "vs best" in output and "fair" not in output


def test_the_docs_example_runs():
    names = run_python("docs/guides/compare.md")
    assert names["detector"].method == names["found"].best and names["found"].table.auroc.iloc[0] > 0.9


def test_check_comparison(script, data):  # noqa: F811
    classifier, ranking = script("check_comparison", "--small", f"--data={data}").stdout.strip().split("\n\n")
    accuracy, _, logistic = map(float, classifier.split("resnet-50")[1].split()[:3])
    assert accuracy > logistic - 10 > 50 and "rank correlation" in ranking and "UC Merced 1" in ranking
