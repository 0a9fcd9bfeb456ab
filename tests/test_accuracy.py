"""Accuracy without labels, on synthetic latents."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, no_warnings
from scipy import optimize, sparse, special
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import latent_ood as lo
from latent_ood.accuracy.batch import Batch, fit_temperature
from latent_ood.accuracy.evidence import gather
from latent_ood.accuracy.geometry import fitted
from latent_ood.accuracy.sides import prepared

KNOWN_FAULT = pytest.mark.xfail(strict=True, reason="docs/results/accuracy.md lists it under Where it fails")
CLASSES = 8
MEANS = 0.9 * np.random.default_rng(0).normal(size=(CLASSES, 30))


def draw(count, seed, classes=CLASSES, kept=1.0, noise=1.0):
    """Synthetic latents. Below 1, `kept` draws them all toward class 0, as a shift does in a real network."""
    labels, rng = np.arange(count) % classes, np.random.default_rng(seed)
    return np.maximum(
        kept * (MEANS[labels] + noise * rng.normal(size=(count, 30))) + (1 - kept) * MEANS[0] + 1, 0
    ), labels


MODELS = [LogisticRegression(max_iter=300).fit(*draw(240, seed)) for seed in range(3)]
SOURCE, SOURCE_LABELS = draw(480, 10)


def logits(features):
    return np.stack([model.decision_function(features) for model in MODELS])


def estimated(features, **options):
    return lo.estimate_accuracy(logits(features), logits(SOURCE), SOURCE_LABELS, features, SOURCE, **options)


def probabilities(features):
    return special.softmax(logits(features)[0] / fit_temperature(logits(SOURCE)[0], SOURCE_LABELS), 1)


def test_the_temperature_has_the_most_likelihood_at_any_scale():
    own = logits(SOURCE)[0]
    best = optimize.minimize_scalar(lambda t: log_loss(SOURCE_LABELS, special.softmax(own / t, 1)), bounds=(0.1, 9)).x
    assert fit_temperature(1e4 * own, SOURCE_LABELS) == pytest.approx(1e4 * best, rel=1e-3)


def test_the_baselines_match_their_definitions():
    features, _ = draw(400, 1, kept=0.6)
    target, source, predictions = probabilities(features), probabilities(SOURCE), logits(features).argmax(2)
    assert estimated(features, method="confidence") == pytest.approx((target.max(1).mean(), None, None))
    own, others = ((p * np.log(p)).sum(1) for p in (source, target))
    threshold = np.quantile(own, (source.argmax(1) != SOURCE_LABELS).mean())
    assert estimated(features, method="atc").value == pytest.approx((others > threshold).mean(), abs=0.02)
    assert estimated(features, method="agreement").value == pytest.approx(np.mean(predictions[1:] == predictions[0]))
    means = np.array([features[predictions[0] == label].mean(0) for label in predictions[0]])
    expected = np.log(np.square(means - features.mean(0)).sum() / (CLASSES - 1))
    assert estimated(features, method="dispersion").value == pytest.approx(expected)


@pytest.mark.parametrize("kept", [1, 0.5, 0.1])
@pytest.mark.parametrize("shares", [np.ones(CLASSES), np.arange(CLASSES)])
def test_cot_matches_a_linear_program(kept, shares):
    features, _ = draw(200, 1, kept=kept)
    costs = np.abs(probabilities(features)[:, None] - np.eye(CLASSES)).max(2)
    margins = sparse.vstack(
        [sparse.kron(sparse.eye(200), np.ones(CLASSES)), sparse.kron(np.ones(200), sparse.eye(CLASSES))]
    )
    cost = optimize.linprog(costs.ravel(), A_eq=margins, b_eq=np.r_[np.full(200, 1 / 200), shares / shares.sum()]).fun
    assert estimated(features, method="cot", class_shares=shares).value == pytest.approx(1 - cost, abs=0.003)


def test_the_default_tells_a_subset_from_a_collapse_and_beats_the_baselines():
    errors, covered = [], []
    for classes in (CLASSES, 2):
        for shift in ({}, {"noise": 2}, {"kept": 0.7}, {"kept": 0.5}, {"kept": 0.3}):
            features, labels = draw(800, 1, classes, **shift)
            truth, found = (logits(features)[0].argmax(1) == labels).mean(), estimated(features)
            others = (estimated(features, method=name).value for name in ("cot", "atc", "confidence", "agreement"))
            errors.append(np.abs(np.array([found.value, *others]) - truth))
            covered.append(found.low - 0.02 <= truth <= found.high + 0.02)
            assert 0 <= found.low < found.value < found.high <= 1
    ours, *baselines = np.mean(errors, 0)
    assert ours < min(0.1, 0.6 * min(baselines)) and errors[5][0] < 0.05 < 0.5 < errors[5][1] and sum(covered) >= 8


def test_a_large_subset_or_one_of_copies_is_not_taken_for_a_collapse():
    features, labels = draw(3000, 1, classes=2)
    truth = (logits(features)[0].argmax(1) == labels).mean()
    for batch in (features, features[:150].repeat(10, 0)):
        assert estimated(batch).value == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=KNOWN_FAULT), 1, 2])
def test_an_unshifted_batch_of_a_weak_binary_classifier_gets_about_the_sources_accuracy(seed):
    x, y = make_classification(6000, 10, n_informative=4, class_sep=0.3, flip_y=0.2, random_state=seed)
    margins = LogisticRegression().fit(x[:2000], y[:2000]).decision_function(x)
    found = lo.estimate_accuracy(margins[4000:], margins[2000:4000], y[2000:4000], x[4000:], x[2000:4000])
    _, on_source, on_batch = ((margins > 0) == y).reshape(3, -1).mean(1)
    assert found.value == pytest.approx(on_source, abs=0.02) and found.low < on_batch < found.high < found.low + 0.12


@KNOWN_FAULT
def test_an_unshifted_batch_of_a_thousand_classes_is_covered():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 1000
    means = rng.normal(size=(1000, 64))
    source, batch = means[labels] + 1.4 * rng.normal(size=(2, 3000, 64))
    own, others = (x @ means.T - np.square(means).sum(1) / 2 for x in (batch, source))
    found = lo.estimate_accuracy(own, others, labels, batch, source)
    assert found.low < (own.argmax(1) == labels).mean() < found.high < found.low + 0.06


def test_a_few_foreign_rows_in_a_familiar_batch_are_covered():
    covered, labels = 0, np.arange(2000) % 10
    for rng in map(np.random.default_rng, range(10)):
        means = rng.normal(size=(10, 32))
        source, batch = means[labels] + rng.normal(size=(2, 2000, 32))
        batch[:80] -= 0.9 * means[labels[:80]]
        own, others = (x @ means.T - np.square(means).sum(1) / 2 for x in (batch, source))
        found = lo.estimate_accuracy(own, others, labels, batch, source)
        covered += found.low <= (own.argmax(1) == labels).mean() <= found.high
    assert covered >= 8


def test_tables_and_names_as_people_hold_them():
    features, names = draw(300, 1, kept=0.6)[0], dict(enumerate("abcdefgh"))
    arrays = logits(features)[0], logits(SOURCE)[0]
    expected = lo.estimate_accuracy(*arrays, SOURCE_LABELS, features, SOURCE, class_shares=np.ones(CLASSES))
    tables = pd.DataFrame(features).add_prefix("f").iloc[:, ::-1], pd.DataFrame(SOURCE).add_prefix("f")
    shares = pd.Series(SOURCE_LABELS.astype(float)).value_counts(normalize=True)
    assert lo.estimate_accuracy(*arrays, SOURCE_LABELS, *tables, class_shares=shares) == pytest.approx(expected)
    for classes in (names, {name: column for column, name in reversed(names.items())}, list(names.values())):
        found = lo.estimate_accuracy(*arrays, SOURCE_LABELS, *tables, classes, dict.fromkeys("abcdefgh", 1))
        assert found == pytest.approx(expected)


def test_scales_offsets_and_the_order_of_classes_do_not_matter():
    features, _ = draw(300, 1, kept=0.6)
    target, source, names = logits(features)[0][:, ::-1], logits(SOURCE)[0][:, ::-1], np.array(list("abcdefgh"))
    found = lo.estimate_accuracy(
        50 * target + 7, 50 * source + 7, names[SOURCE_LABELS], 1e6 * features, 1e6 * SOURCE, names[::-1]
    )
    plain = lo.estimate_accuracy(target[:, ::-1], source[:, ::-1], SOURCE_LABELS, features, SOURCE)
    assert found == pytest.approx(plain, abs=0.002)


def test_known_shares_narrow_the_interval_of_an_ambiguous_batch():
    features, _ = draw(400, 1, kept=0.2)
    arguments = logits(features)[0], logits(SOURCE)[0], SOURCE_LABELS
    unknown, known = (
        lo.estimate_accuracy(*arguments, class_shares=x) for x in (None, dict.fromkeys(range(CLASSES), 1))
    )
    assert known.high - known.low < unknown.high - unknown.low and known.value < 0.25


@no_warnings
@pytest.mark.parametrize(
    ("features", "most"),
    [
        (np.ones((40, 30)), 0.3),
        (np.zeros((40, 30)), 0.8),
        pytest.param(draw(40, 1)[0][:, ::-1], 0.3, marks=KNOWN_FAULT),
    ],
    ids=["constant", "zero", "columns reversed"],
)
def test_a_batch_that_has_lost_its_classes_is_covered_at_chance(features, most):
    truth, found = (logits(features)[0].argmax(1) == draw(40, 1)[1]).mean(), estimated(features)
    assert 0 <= found.low <= truth <= found.high <= 1 and found.low < found.value < min(most, found.high)


@no_warnings
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("factor", [1e-20, 1e-3, 100, 1e20])
def test_a_batch_in_other_units_is_covered(factor, dtype):
    for count, shift in ((40, {}), (400, {}), (400, {"noise": 2.5})):
        features, labels = draw(count, 1, **shift)
        features = (factor * features).astype(dtype)
        found = lo.estimate_accuracy(
            logits(features)[0].astype(dtype),
            logits(SOURCE)[0].astype(dtype),
            SOURCE_LABELS,
            features,
            SOURCE.astype(dtype),
        )
        assert found.low <= (logits(features)[0].argmax(1) == labels).mean() <= found.high


@no_warnings
@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_units_that_both_sides_share_do_not_matter_in_single_precision(factor):
    features, _ = draw(300, 1, kept=0.6)
    arrays = logits(features)[0], logits(SOURCE)[0], features, SOURCE
    plain, scaled = ([np.float32(each * x) for x in arrays] for each in (1, factor))
    expected = lo.estimate_accuracy(*plain[:2], SOURCE_LABELS, *plain[2:])
    assert lo.estimate_accuracy(*scaled[:2], SOURCE_LABELS, *scaled[2:]) == pytest.approx(expected, abs=0.002)


def test_a_forest_with_a_rare_class_is_covered_under_noise():
    errors, covered = [], 0
    for seed in range(8):
        x, y = make_classification(3000, 20, n_informative=6, weights=[0.95], class_sep=1.5, random_state=100 + seed)
        forest = RandomForestClassifier(30, random_state=0).fit(x[:1000], y[:1000])
        source, batch = x[1000:2000], x[2000:] + np.random.default_rng(seed).normal(size=(1000, 20))
        found = lo.estimate_accuracy(*map(forest.predict_proba, (batch, source)), y[1000:2000], batch, source)
        errors.append(abs(found.value - (truth := forest.score(batch, y[2000:]))))
        covered += found.low <= truth <= found.high
    assert covered >= 7 and np.mean(errors) < 0.03


def test_a_probability_of_zero_counts_as_half_the_least_other():
    votes = [np.round(20 * probabilities(x)) for x in (draw(300, 1, noise=2)[0], SOURCE)]
    votes = [x / x.sum(1, keepdims=True) for x in votes]
    least = min(x[x > 0].min() for x in votes)
    expected = lo.estimate_accuracy(*(3 + np.log(np.maximum(x, least / 2)) for x in votes), SOURCE_LABELS)
    assert lo.estimate_accuracy(*votes, SOURCE_LABELS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("lacking", [[0], [3], [2, 5]])
@pytest.mark.parametrize("shift", [{}, {"kept": 0.3}], ids=["unshifted", "collapsed"])
def test_a_source_may_lack_classes(lacking, shift):
    (features, labels), kept = draw(800, 1, **shift), ~np.isin(SOURCE_LABELS, lacking)
    own, source = logits(features)[0], SOURCE[kept]
    found = lo.estimate_accuracy(own, logits(source)[0], SOURCE_LABELS[kept], features, source)
    truth = (own.argmax(1) == labels).mean()
    assert found.low <= truth <= found.high and found.value == pytest.approx(truth, abs=0.25 if shift else 0.03)


def test_the_statistics_are_unmoved_by_a_change_of_class_mix_alone():
    def means(features):
        evidence = gather(prepared(Batch(logits(features), logits(SOURCE), SOURCE_LABELS, features, SOURCE)))
        return dict(zip(evidence.names, evidence.shares @ evidence.statistics, strict=True))

    subset, collapse = means(draw(400, 1, classes=2)[0]), means(draw(400, 1, kept=0.4)[0])
    assert all(abs(subset[name]) < 0.08 for name in ("distance", "class_spread", "confidence_change", "length"))
    assert collapse["class_spread"] < -0.4 and collapse["batch_move"] > subset["batch_move"] + 0.5
    assert subset["predicted_share"] == pytest.approx(np.log(CLASSES / 2), abs=0.1)


def test_the_shipped_file_names_its_statistics_and_records_its_run():
    features, _ = draw(300, 1, kept=0.6)
    batch, shipped = Batch(logits(features), logits(SOURCE), SOURCE_LABELS, features, SOURCE), fitted()
    every, docs = gather(sides := prepared(batch)), (ROOT / "docs/reference/accuracy.md").read_text(encoding="utf-8")
    assert every.names == shipped.statistics and all(f"`{name}`" in docs for name in every.names)
    np.testing.assert_array_equal(gather(sides, every.names[::-1]).statistics, every.statistics[:, ::-1])
    assert shipped.record["command"] == "python scripts/fit_estimator.py --data=DATA"
    assert shipped.record["worth"].keys() == set(every.names)


def test_the_default_estimate_imports_neither_scipy_nor_jax():
    program = """if True:
        import sys, numpy as np, latent_ood as lo
        logits = np.random.default_rng(0).normal(size=(50, 3))
        lo.estimate_accuracy(logits, logits, logits.argmax(1))
        assert not {"scipy", "jax"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": np.ones((5, CLASSES))}, "at least 30 rows"),
        ({"logits": np.ones((50, 3))}, "3 classes"),
        ({"logits": np.full((50, CLASSES), np.nan)}, "row 0"),
        ({"source_labels": SOURCE_LABELS[1:]}, "each of 480"),
        ({"source_labels": (SOURCE_LABELS + 1) % CLASSES}, "another order"),
        ({"source_labels": np.array(list("hgfedcba"))[SOURCE_LABELS]}, "give classes"),
        ({"classes": list("abcdefgh"), "source_labels": SOURCE_LABELS + 1}, "none of the model's classes"),
        ({"logits": np.linspace(0, 1, 50), "source_logits": np.linspace(0, 1, 480)}, "probabilities"),
        ({"classes": list("abcdefgh"), "source_labels": SOURCE_LABELS[::-1] % 3}, "none of the model's classes"),
        ({"features": SOURCE}, "both"),
        ({"features": SOURCE[:9], "source_features": SOURCE}, "rows"),
        ({"class_shares": [0.5, 0.5]}, "each of 8"),
        ({"method": "agreement"}, "two seeds"),
        ({"method": "magic"}, "unknown method"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"logits": logits(SOURCE)[0], "source_logits": logits(SOURCE)[0], "source_labels": SOURCE_LABELS}
    with pytest.raises(ValueError, match=message):
        lo.estimate_accuracy(**arguments | changes)
