import jax
import numpy as np
import pytest
from sklearn import metrics

import latent_ood as lo
from latent_ood.metrics import risk_by_coverage, roc_curve


@pytest.mark.parametrize("seed", range(30))
def test_match_scikit_learn_with_and_without_ties(seed):
    rng = np.random.default_rng(seed)
    levels = rng.choice([4, 30, 10**6])
    known, unknown = (rng.integers(levels, size=rng.choice([1, 20, 40, 73])) + x * levels // 3 for x in (0, 2))
    is_ood, scores = np.r_[0 * known, 0 * unknown + 1], np.r_[known, unknown]

    def fpr95(positive, scores):
        false, true, _ = metrics.roc_curve(positive, scores, drop_intermediate=False)
        return false[np.argmax(true >= 0.95)]

    assert lo.ood_metrics(known, unknown) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(is_ood, scores),
            "aupr_in": metrics.average_precision_score(1 - is_ood, -scores),
            "aupr_out": metrics.average_precision_score(is_ood, scores),
            "fpr95_id_positive": fpr95(1 - is_ood, -scores),
            "fpr95_ood_positive": fpr95(is_ood, scores),
        }
    )
    np.testing.assert_allclose(
        roc_curve(known, unknown), metrics.roc_curve(is_ood, scores, drop_intermediate=False)[:2]
    )


def test_under_jit_and_vmap():
    known, unknown = np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 4, 300)).round(1).astype(np.float32)
    unknown[3, 7] = np.nan
    found = jax.jit(jax.vmap(lo.ood_metrics))(known, unknown)
    for row in range(3):
        assert {name: x[row] for name, x in found.items()} == pytest.approx(lo.ood_metrics(known[row], unknown[row]))
    assert all(np.isnan(x[3]) for x in found.values())
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: lo.ood_metrics(x, x, resamples=5))(known[0])


def test_only_ranks_matter():
    known, unknown = np.random.default_rng(0).normal([[0], [1]], size=(2, 300))
    assert lo.ood_metrics(np.exp(100 * known), np.exp(100 * unknown)) == lo.ood_metrics(known.tolist(), unknown)


def test_intervals_are_those_of_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    known, unknown = rng.normal([[0], [1.5]], size=(2, 300)).round(1)
    found = lo.ood_metrics(known, unknown, resamples=1000)
    plain = [lo.ood_metrics(rng.choice(known, 300), rng.choice(unknown, 300)) for _ in range(1000)]
    for name in plain[0]:
        low, high = np.quantile([each[name] for each in plain], [0.025, 0.975])
        assert (found[f"{name}_low"], found[f"{name}_high"]) == pytest.approx((low, high), abs=0.12 * (high - low))


def test_a_paired_comparison_sees_a_gap_that_separate_intervals_hide():
    known, unknown = np.random.default_rng(0).normal([[0], [1]], size=(2, 300))
    result = lo.compare_detectors((known, unknown + 0.05), (known, unknown), resamples=500)["auroc"]
    alone = lo.ood_metrics(known, unknown, resamples=500)
    assert 0 < result["low"] < result["difference"] < result["high"] < alone["auroc_high"] - alone["auroc"]
    assert result["p_value"] < 0.01
    assert lo.compare_detectors((known, unknown), (known, unknown), resamples=50)["auroc"]["p_value"] == 1
    with pytest.raises(ValueError, match="same inputs"):
        lo.compare_detectors((known, unknown), (known[1:], unknown))


def test_warns_far_below_chance_and_refuses_bad_scores():
    with pytest.warns(UserWarning, match="far below chance"):
        lo.ood_metrics([3, 4], [1, 2])
    for scores, message in (([], "at least one"), ([1, np.nan], "row 1"), (np.ones((2, 2)), "shape")):
        with pytest.raises(ValueError, match=message):
            lo.ood_metrics(scores, [1.0])


def test_risk_by_coverage_shares_errors_among_ties():
    risks = risk_by_coverage(np.array([2, 0, 1, 1]), np.array([False, True, False, True]))
    np.testing.assert_allclose(risks, [0, 0.5 / 2, 1 / 3, 2 / 4])
