import numpy as np
import pytest
from scipy import linalg, special
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.preprocessing import normalize

import latent_ood as lo
from latent_ood.detectors import METHODS
from latent_ood.embedding import Embedding
from latent_ood.metrics import auroc, bootstrap_interval, roc_curve

CENTERS = 2 * np.random.default_rng(0).normal(size=(4, 12))


def draw(count, seed, known=True):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=count)
    features = (CENTERS[labels] * known + rng.normal(size=(count, 12))).astype(np.float32)
    layer = np.tanh(features[:, :8]) + 0.1 * rng.normal(size=(count, 8))
    return Embedding(features, features @ CENTERS.T, {"frozen_stage3": layer}, np.array(list("abcd"))[labels])


@pytest.mark.parametrize("method", METHODS)
def test_every_detector_keeps_its_rate_and_finds_outliers(method):
    detector, fresh = lo.fit_detector(method, draw(3000, 1), alpha=0.1), draw(2000, 2)
    assert detector.is_outlier(fresh).mean() == pytest.approx(0.1, abs=0.04)
    np.testing.assert_array_equal(detector.is_outlier(fresh), detector.p_value(fresh) <= 0.1)
    assert auroc(detector.score(fresh), detector.score(draw(300, 3, known=False))) > 0.9
    assert detector.score(fresh[:0]).shape == (0,)
    assert detector.score(fresh[:1]) == pytest.approx(detector.score(fresh)[:1], rel=1e-4)


def test_knn_and_msp_match_their_definitions():
    reference, queries = draw(200, 1), draw(99, 2)
    found = lo.fit_detector("knn", reference.features, calibration=queries.features, k=3).score(queries.features)
    np.testing.assert_allclose(
        found, np.sort(cdist(normalize(queries.features), normalize(reference.features)))[:, 2], 1e-4
    )
    logits = queries.logits / 20
    odds = lo.fit_detector("msp", reference, calibration=queries).score(queries.features, logits=logits)
    np.testing.assert_allclose(special.expit(-odds), special.softmax(logits, 1).max(1))


@pytest.mark.parametrize("count", [9, 200])
def test_layered_knn_matches_full_matrix_whitening(count):
    reference, queries, expected = draw(count, 1), draw(99, 2), 1
    for name, power in (("features", 1 / 3), ("frozen_stage3", 2 / 3)):
        rows, others = (normalize(each.matrices()[name].astype(float)) for each in (reference, queries))
        residuals = np.array(
            [x - rows[reference.labels == y].mean(0) for x, y in zip(rows, reference.labels, strict=True)]
        )
        covariance = residuals.T @ residuals
        whiten = linalg.fractional_matrix_power(
            covariance + covariance.diagonal().mean() * np.eye(len(covariance)), -0.5
        )
        expected *= cdist(*(normalize((x - rows.mean(0)) @ whiten) for x in (others, rows))).min(1) ** power
    found = lo.fit_detector("layered_knn", reference, calibration=queries).score(queries)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_copies_are_held_out_together():
    chips = draw(1000, 1).features
    copies = np.repeat(chips, 4, 0) + 0.01 * np.random.default_rng(0).normal(size=(4000, 12))
    grouped = lo.fit_detector("knn", copies, groups=np.arange(4000) // 4, alpha=0.05)
    assert grouped.is_outlier(draw(1000, 2).features).mean() < 0.09
    assert lo.fit_detector("knn", copies, alpha=0.05).is_outlier(draw(1000, 2).features).mean() > 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lo.fit_detector("kmeans", x), "unknown method"),
        (lambda x: lo.fit_detector("knn", x, kk=2), "no option 'kk'"),
        (lambda x: lo.fit_detector("knn", x, k=500), "k=500"),
        (lambda x: lo.fit_detector("knn", x[:50]), "needs 99"),
        (lambda x: lo.fit_detector("knn", x, calibration=x[:120]), "must be held out"),
        (lambda x: lo.fit_detector("subspace", x), "needs labels"),
        (lambda x: lo.fit_detector("subspace", x, labels=[1, None] * 100), "row 1"),
        (lambda x: lo.fit_detector("layered_knn", x), "needs frozen_stage"),
        (lambda x: lo.fit_detector("knn", x).score(x[:, :5]), "5 wide"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(draw(200, 1).features)


def test_auroc_and_roc_match_scikit_learn_under_ties():
    rng = np.random.default_rng(0)
    known, unknown = rng.integers(8, size=50), rng.integers(3, 10, size=70)
    labels, scores = [0] * 50 + [1] * 70, np.concatenate([known, unknown])
    assert auroc(known, unknown) == pytest.approx(metrics.roc_auc_score(labels, scores))
    np.testing.assert_allclose(
        roc_curve(known, unknown), metrics.roc_curve(labels, scores, drop_intermediate=False)[:2]
    )


def test_bootstrap_interval_has_the_normal_width_and_keeps_seeds_paired():
    sample = np.random.default_rng(0).normal(size=400)
    low, high = bootstrap_interval(np.mean, np.stack([sample] * 3))
    assert high - low == pytest.approx(2 * 1.96 * sample.std() / 20, rel=0.1)
