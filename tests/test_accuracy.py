"""Accuracy without labels, on synthetic latents."""

import numpy as np
import pandas as pd
import pytest
from conftest import no_warnings
from scipy import optimize, sparse, special
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import latent_ood as lo
from latent_ood.accuracy.batch import Batch, fit_temperature
from latent_ood.accuracy.evidence import gather
from latent_ood.accuracy.geometry import WEIGHTS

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


@pytest.mark.parametrize("seed", range(3))
def test_an_unshifted_batch_of_a_weak_binary_classifier_gets_about_the_sources_accuracy(seed):
    x, y = make_classification(6000, 10, n_informative=4, class_sep=0.3, flip_y=0.2, random_state=seed)
    margins = LogisticRegression().fit(x[:2000], y[:2000]).decision_function(x)
    found = lo.estimate_accuracy(margins[4000:], margins[2000:4000], y[2000:4000], x[4000:], x[2000:4000])
    _, on_source, on_batch = ((margins > 0) == y).reshape(3, -1).mean(1)
    assert found.value == pytest.approx(on_source, abs=0.02) and found.low < on_batch < found.high < found.low + 0.12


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
    [(np.ones((40, 30)), 0.3), (np.zeros((40, 30)), 0.8), (draw(40, 1)[0][:, ::-1], 0.3)],
    ids=["constant", "zero", "columns reversed"],
)
def test_a_batch_that_has_lost_its_classes_is_covered_at_chance(features, most):
    truth, found = (logits(features)[0].argmax(1) == draw(40, 1)[1]).mean(), estimated(features)
    assert 0 <= found.low <= truth <= found.high <= 1 and found.low < found.value < min(most, found.high)


@no_warnings
def test_a_batch_too_large_to_square_is_not_taken_for_a_familiar_one():
    features, _ = draw(40, 1)
    found = estimated(1e20 * features)
    assert 0 <= found.low < found.value < found.high < 0.5 < 0.9 < estimated(features).low


def test_the_statistics_have_the_order_that_the_shipped_networks_expect():
    features, _ = draw(300, 1, kept=0.6)
    evidence = gather(Batch(logits(features), logits(SOURCE), SOURCE_LABELS, features, SOURCE))
    named = dict(zip(evidence.names, evidence.statistics.T, strict=True))
    assert len(named) == np.load(WEIGHTS)["mean"].shape[1]
    assert named["source_accuracy"] == pytest.approx((logits(SOURCE)[0].argmax(1) == SOURCE_LABELS).mean())
    assert evidence.shares @ named["vote_of_confidence"] == pytest.approx(probabilities(features).max(1).mean(), 1e-3)
    assert estimated(features) == pytest.approx((0.833, 0.789, 0.868), abs=0.003)  # as release 0.2.0 gave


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
