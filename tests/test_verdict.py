"""`Detector.assess` and `error_probability`, through the public interface, on synthetic latents."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import asdict, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, lowered_for_cuda, no_warnings

import latent_ood as lo
from latent_ood.detectors import METHODS
from latent_ood.embedding import Head, PackedModel, combine

NAMES = np.array(list("abcde"))
MEANS = np.random.default_rng(0).normal(0, 0.6, (5, 24))
HEAD = Head(MEANS.T, -np.square(MEANS).sum(1) / 2)


def draw(count, seed, classes=range(5), unknown=0.0, moved=0.0, apart=1):
    """About a twelfth of the known rows are misclassified. The unknown ones come first, and form one class."""
    rng, foreign = np.random.default_rng(seed), round(unknown * count)
    labels = rng.choice(classes, count)
    features = apart * MEANS[labels] + rng.normal(size=(count, 24)) * (0.8 + 0.1 * labels[:, None])
    features[:, 12:] *= 0.3
    features[:foreign, 12:] = rng.normal(0.5, 1, (foreign, 12))
    features[:, 12:] += moved * (-1) ** np.arange(12)
    labels = np.where(np.arange(count) < foreign, "new", NAMES[labels])
    return lo.Embedding(features, HEAD(features), labels=labels)


@pytest.fixture(scope="module")
def detector():
    return lo.fit_detector("mahalanobis", draw(2000, 0), calibration=draw(1000, 1))


def holds(interval, truth):
    return interval.low <= truth <= interval.high


@no_warnings
def test_a_clean_batch_and_one_of_two_classes_have_not_drifted(detector):
    clean, two = detector.assess(draw(600, 2)), detector.assess(draw(600, 3, [0, 4]))
    for verdict in (clean, two):
        assert not verdict.drifted and not verdict.looks_shifted and not verdict.notes
        assert verdict.unfamiliar_share.low == 0 and verdict.unfamiliar_share.value < 0.05
        assert holds(verdict.accuracy, verdict.true_accuracy) and verdict.accuracy.high - verdict.accuracy.low < 0.2
    assert not clean.mix_changed and two.mix_changed and two.mix_p_value < 0.001
    assert two.class_shares == pytest.approx({"a": 0.5, "b": 0, "c": 0, "d": 0, "e": 0.5}, abs=0.05)
    assert two.held_out_shares == pytest.approx(pd.Series(draw(1000, 1).labels).value_counts(True).to_dict())


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5])
def test_unknown_rows_count_as_wrong(detector, share):
    verdict = detector.assess(batch := draw(1000, 4, unknown=share))
    assert verdict.true_accuracy == np.mean(NAMES[batch.logits.argmax(1)] == batch.labels)
    assert verdict.drifted and not verdict.looks_shifted and not verdict.mix_changed
    assert verdict.unfamiliar_share.value == pytest.approx(share, abs=0.05) and holds(verdict.unfamiliar_share, share)
    assert verdict.accuracy.value == pytest.approx(verdict.true_accuracy, abs=0.05)
    assert holds(verdict.accuracy, verdict.true_accuracy)
    assert verdict.review[0] == pytest.approx((0, verdict.accuracy.value), abs=1e-4)
    np.testing.assert_allclose(verdict.review, verdict.true_review, atol=0.08)


def test_shifted_rows_of_known_classes_are_not_all_counted_as_wrong(detector):
    verdict = detector.assess(draw(600, 5, moved=0.4))
    assert verdict.drifted and verdict.looks_shifted and verdict.unfamiliar_share.value > 0.8
    assert (
        verdict.true_accuracy > 0.6 and verdict.accuracy.value > 0.4 and holds(verdict.accuracy, verdict.true_accuracy)
    )
    assert verdict.accuracy.low < 0.2  # since they might be of unknown classes


def test_the_estimates_never_read_the_batchs_labels(detector):
    batch = draw(300, 6, unknown=0.3)
    labelled, bare = detector.assess(batch), detector.assess(batch.features, logits=batch.logits)
    assert replace(labelled, true_accuracy=None, true_review=None, labelled_rows=0) == bare != labelled
    assert f"true accuracy is {labelled.true_accuracy:.0%}" in str(labelled)
    assert json.loads(json.dumps(asdict(labelled)))["p_value"] == labelled.p_value


def test_the_true_accuracy_takes_column_numbers_and_leaves_out_blank_and_trained_on_rows(detector):
    batch = draw(200, 7)
    columns, is_right = np.searchsorted(NAMES, batch.labels), NAMES[batch.logits.argmax(1)] == batch.labels
    assert detector.assess(batch, labels=columns).true_accuracy == is_right.mean()
    is_first = np.arange(200) < 50
    for verdict in (
        detector.assess(batch, labels=np.where(is_first, -1, columns)),
        detector.assess(replace(batch, seen=is_first)),
    ):
        assert (verdict.true_accuracy, verdict.labelled_rows) == (is_right[50:].mean(), 150)


def test_image_folders_of_which_none_is_a_class_are_not_labels(detector):
    images = replace(draw(50, 7), labels=np.full(50, "monday"), model=PackedModel({}, {}))
    assert detector.assess(images).true_accuracy is None
    assert detector.assess(images, labels=images.labels).true_accuracy == 0


def test_a_verdict_outlives_the_estimators_refusal():
    def crossed(rows):
        return replace(rows, labels=(np.searchsorted(NAMES, rows.labels) + 1) % 5)

    detector = lo.fit_detector("mahalanobis", draw(500, 0), calibration=crossed(draw(500, 1)))
    verdict = detector.assess(draw(200, 2, unknown=0.5))
    assert verdict.drifted and verdict.accuracy is None and verdict.why_no_accuracy


def test_no_accuracy_comes_from_rows_that_the_model_may_have_trained_on():
    reference, batch = draw(1500, 0), draw(200, 2, unknown=0.4)
    unsure = lo.fit_detector("mahalanobis", reference)
    verdict = unsure.assess(batch)
    assert verdict.accuracy is None and verdict.review is None and "calibration" in verdict.why_no_accuracy
    assert verdict.drifted and "trained on" in verdict.notes[0] and verdict.true_accuracy is not None
    assert unsure.decide(batch).error_probability is None
    listed = lo.fit_detector("mahalanobis", replace(reference, seen=np.arange(1500) < 1000))
    assert listed.assess(batch).accuracy and listed.decide(batch).error_probability is not None


@pytest.mark.parametrize(
    ("absent", "reason", "first_class"),
    [
        (("labels",), "no labels", 0),
        (("logits",), None, "a"),  # a classifier is fitted to the labels
        (("labels", "logits"), "no logits", "cluster 1"),
    ],
)
def test_a_verdict_needs_neither_labels_nor_logits(absent, reason, first_class):
    def bare(*arguments, **options):
        return replace(draw(*arguments, **options, apart=2), **dict.fromkeys(absent))

    detector = lo.fit_detector("mahalanobis", bare(2000, 0), calibration=bare(1000, 1))
    mixed, foreign = detector.assess(bare(300, 2, [3, 4])), detector.assess(bare(300, 3, unknown=0.3))
    assert not mixed.drifted and mixed.mix_changed and next(iter(mixed.class_shares)) == first_class
    assert foreign.drifted and foreign.unfamiliar_share.value == pytest.approx(0.3, abs=0.07)
    assert reason in foreign.why_no_accuracy if reason else foreign.accuracy


def test_a_batch_without_its_logits_is_compared_by_the_classes_centres(detector):
    verdict = detector.assess(draw(400, 2, [4]).features)
    assert not verdict.drifted and verdict.class_shares["e"] > 0.9 and "no logits" in verdict.why_no_accuracy


def test_logits_alone_and_held_out_rows_with_few_labels_will_do():
    reference, held_out, batch = draw(500, 0), draw(1000, 1), draw(400, 2, [1, 2])
    labels = np.where(np.arange(1000) < 300, np.searchsorted(NAMES, held_out.labels), -1)
    detector = lo.fit_detector(
        "msp", logits=reference.logits, calibration={"logits": held_out.logits, "labels": labels}
    )
    verdict = detector.assess(logits=batch.logits, labels=np.searchsorted(NAMES, batch.labels))
    assert not verdict.drifted and verdict.mix_changed and holds(verdict.accuracy, verdict.true_accuracy)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_a_verdict_and_error_probabilities(method):
    def whole(count, seed):
        rows = draw(count, seed)
        layers = {"frozen_stage3": rows.features[:, :12], "perturbed": 1.01 * rows.features}
        return replace(rows, head=HEAD, layers=layers)

    detector, batch = lo.fit_detector(method, whole(400, 0), calibration=whole(600, 1)), whole(400, 2)
    verdict = detector.assess(batch)
    assert verdict.p_value > 0.001 and verdict.accuracy.value == pytest.approx(verdict.true_accuracy, abs=0.12)
    assert detector.decide(batch).error_probability.mean() == pytest.approx(1 - verdict.true_accuracy, abs=0.05)


@pytest.mark.parametrize("options", [{"per_class": True, "alpha": 0.1}, {"threshold_rule": "algorithm1"}])
def test_other_thresholds_give_a_verdict(options):
    detector = lo.fit_detector("knn", draw(1500, 0), **options)
    assert not detector.assess(draw(200, 2, [4])).drifted and detector.assess(draw(200, 3, unknown=0.5)).drifted


def test_a_detector_with_two_scores_gives_a_verdict():
    class Far:
        def fit(self, features):
            pass

        def score(self, features):
            return 1.0 * (features[:, 12:].max(1) > 1.5)

    detector = lo.fit_detector(Far, draw(300, 0).features, calibration=draw(1000, 1).features)
    assert not detector.assess(draw(300, 2).features).drifted
    assert detector.assess(draw(300, 3, unknown=0.3).features).drifted


def test_copies_in_a_batch_are_one_piece_of_evidence(detector):
    batch = draw(60, 8, unknown=0.05)
    once, copies = detector.assess(batch), batch[np.arange(60).repeat(20)]
    noisy = replace(copies, features=copies.features + np.random.default_rng(0).normal(0, 1e-4, (1200, 24)))
    assert detector.assess(noisy).p_value < once.p_value / 10
    for verdict in (detector.assess(copies), detector.assess(noisy, groups=np.arange(1200) // 20)):
        assert 0.3 < verdict.p_value / once.p_value < 3 and "weigh as 60" in verdict.notes[-1]


def test_a_batch_is_taken_to_come_in_clips_if_the_held_out_rows_did():
    def clips(count, seed):
        frames = draw(count, seed)[np.arange(count).repeat(10)]
        return replace(frames, features=frames.features + np.random.default_rng(seed).normal(0, 0.01, (10 * count, 24)))

    held_out = replace(clips(400, 1), groups=np.arange(4000) // 10)
    detector = lo.fit_detector("mahalanobis", draw(1000, 0), calibration=held_out)
    unnamed, named = detector.assess(clips(40, 2)), detector.assess(clips(40, 2), groups=np.arange(400) // 10)
    assert unnamed.p_value == named.p_value and "weigh as 40" in unnamed.notes[-1]
    assert detector.assess(clips(40, 2), groups=np.arange(400)).p_value != named.p_value


def test_a_stuck_sensor_is_drift(detector):
    stuck = draw(1, 9, unknown=1)[np.zeros(100, int)]
    assert detector.assess(combine([draw(100, 2), stuck], np.concatenate)).drifted
    assert detector.assess(combine([draw(7000, 2), *[stuck] * 30], np.concatenate)).p_value < 0.002


def test_a_batch_too_thin_to_show_drift_is_not_called_unfamiliar(detector):
    verdicts = [detector.assess(draw(1, seed)[np.zeros(100, int)]) for seed in range(20)]
    calm = [verdict for verdict in verdicts if not verdict.drifted]
    assert len(calm) > 16 and all(x.unfamiliar_share.value == 0 and x.unfamiliar_share.high > 0.5 for x in calm)


def test_logits_that_lose_their_confidence_lower_the_accuracy_though_no_score_rises(detector):
    batch = draw(400, 2)
    verdict = detector.assess(replace(batch, logits=np.random.default_rng(0).normal(size=(400, 5))))
    assert verdict.true_accuracy < 0.3 and verdict.accuracy.value < 0.6


def test_a_batchs_labels_are_read_as_the_held_out_rows_were():
    def from_one(rows):
        return replace(rows, labels=1 + np.searchsorted(NAMES, rows.labels))

    detector = lo.fit_detector("msp", replace(draw(100, 0), labels=None), calibration=from_one(draw(300, 1)))
    assert detector.assess(from_one(draw(200, 2))).true_accuracy > 0.8


def test_pieces_saving_pickling_and_jax_arrays_change_nothing(detector, tmp_path):
    batch = draw(300, 2, unknown=0.2)[np.r_[:300, :40]]
    expected, pieces = detector.assess(batch), [detector.checked(batch[x], labelled=True) for x in np.s_[:0, :99, 99:]]
    observed = [detector.observed(piece, detector.score(piece)) for piece in pieces]
    detector.save(tmp_path)
    for verdict in (
        detector.verdict_of(observed, detector.checked(batch)),
        lo.load_detector(tmp_path).assess(batch),
        pickle.loads(pickle.dumps(detector)).assess(batch),
        detector.assess(jax.tree.map(jnp.asarray, batch)),
    ):
        assert verdict.p_value == pytest.approx(expected.p_value, rel=0.02)
        assert verdict.accuracy == pytest.approx(expected.accuracy, abs=0.005)
        assert verdict.true_accuracy == expected.true_accuracy


def test_what_cannot_be_assessed_is_refused(detector):
    batch = draw(50, 2)
    with pytest.raises(lo.InputError, match="no rows to assess"):
        detector.assess(batch[:0])
    with pytest.raises(lo.InputError, match="outside jit"):
        jax.jit(detector.assess)(batch.features)
    with pytest.raises(lo.InputError, match="use the original"):
        jax.device_put(detector).assess(batch)
    with pytest.raises(lo.InputError, match="labels must have one value for each of 50"):
        detector.assess(batch, labels=[0, 1])
    assert detector.assess(batch[:1]).why_no_accuracy == "it needs 30 rows, not 1"


def test_error_probabilities_are_calibrated_and_rank_better_than_the_logits(detector):
    def aurocs(batch):
        decided = detector.decide(batch)
        wrong = decided.predicted_class != batch.labels
        doubt = np.diff(np.sort(batch.logits)[:, :-3:-1])[:, 0]
        return [lo.ood_metrics(x[~wrong], x[wrong])["auroc"] for x in (decided.error_probability, doubt)]

    decided = detector.decide(clean := draw(10_000, 2))
    gaps = decided.error_probability - (decided.predicted_class != clean.labels)
    assert np.mean([abs(x.mean()) for x in np.split(gaps[np.argsort(decided.error_probability)], 10)]) < 0.02
    (ours, theirs), (ours_foreign, theirs_foreign) = aurocs(clean), aurocs(draw(2000, 3, unknown=0.3))
    assert ours > theirs - 0.01 and ours_foreign > theirs_foreign + 0.1


def test_error_probabilities_are_the_same_under_jit_and_vmap(detector):
    batch = draw(40, 2, unknown=0.3)
    features, logits, expected = batch.features.copy(), batch.logits.copy(), detector.decide(batch).error_probability

    def errors(detector, features, logits):
        return detector.decide(features, logits=logits).error_probability

    features[5], logits[6], expected[5:7] = np.nan, np.inf, 1
    np.testing.assert_allclose(jax.jit(errors)(detector, features, logits), expected, atol=2e-4)
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), detector)
    found = jax.jit(jax.vmap(errors, (0, None, None)))(stacked, features, logits)
    np.testing.assert_allclose(found[1], expected, atol=2e-4)
    lowered_for_cuda(errors, detector, features, logits)


def test_check_verdict(environment, alibi):
    words = [sys.executable, ROOT / "scripts/check_verdict.py", "--small", "--method=knn", f"--peer={alibi}"]
    text = subprocess.run(words, env=environment, capture_output=True, encoding="utf-8", check=True).stdout
    tables = {part.split(":")[0]: part for part in text.split("## ")[1:]}

    def figures(table, row):
        return np.array(re.search(rf"^{row} +([-\d. ]+)$", tables[table], re.MULTILINE)[1].split(), float)

    assert len(tables) == 9 and figures("alarms", "200 rows").max() < 15 < 80 < figures("power", "CIFAR-10 +knn")[2]
    assert figures("peers", "clean")[0] < 50 and figures("peers", "clean")[1:].tolist() == [100] * 3
    assert figures("unknown", "CIFAR-100")[1] < 8
    assert tables["example"].count("has drifted") == 1


def test_the_docs_example_runs():
    page = (ROOT / "docs/guides/verdict.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["verdict"].drifted and holds(names["verdict"].accuracy, names["verdict"].true_accuracy)
