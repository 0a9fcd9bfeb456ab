"""What NCI, NECO, WeiPer, CoRP and AdaSCALE promise beyond the contract in `test_detectors`."""

import tracemalloc
from dataclasses import replace

import jax
import numpy as np
import pytest
from latents import HEAD, WIDTH, draw, draw_perturbed
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from sklearn.preprocessing import normalize

import latent_ood as lo
from latent_ood.detectors import METHODS, needs_perturbed
from latent_ood.kernels.distribution import row_histograms
from latent_ood.kernels.rows import map_rows

LEADERS = ["nci", "neco", "weiper", "corp", "adascale"]


def scores(text, reference, new):
    return lo.fit_detector(text, reference, calibration=draw_perturbed(99, 2)).score(new)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_adascale_with_one_quantile_is_scale():
    reference, new = draw_perturbed(200, 1), draw_perturbed(50, 3)
    fixed = scores("adascale:low=0.8:high=0.8", reference, new)
    np.testing.assert_allclose(fixed, scores("scale:quantile=0.8", reference, new), rtol=1e-5)


def test_adascale_finds_the_same_features_more_outlying_if_they_move_further():
    reference, new = draw_perturbed(200, 1), draw(50, 3)
    still, moved = (replace(new, layers={"perturbed": new.features + shift}) for shift in (0, 5))
    gains = scores("adascale", reference, moved) - scores("adascale", reference, still)
    assert gains.min() >= 0 and np.median(gains) > 0.1  # a row may have the lowest quantile already


def test_adascale_does_not_depend_on_the_order_of_tied_features():
    def tied(count, seed, order):
        record = draw_perturbed(count, seed)
        layers = {"perturbed": record.layers["perturbed"][:, order]}
        return lo.Embedding(record.features.clip(0, 2)[:, order], None, layers, head=(HEAD[0][order], HEAD[1]))

    forward, backward = (
        lo.fit_detector("adascale", tied(300, 1, order)).score(tied(99, 3, order))
        for order in (np.arange(WIDTH), np.arange(WIDTH)[::-1])
    )
    np.testing.assert_allclose(forward, backward, rtol=1e-5)


def test_adascale_says_what_is_missing():
    assert [method for method in METHODS if needs_perturbed(method)] == ["adascale"]
    assert needs_perturbed("adascale:on_logits") and not needs_perturbed(object())
    detector, plain = lo.fit_detector("adascale", draw_perturbed(200, 1)), draw(200, 2)
    for call in (detector.score, lambda x: lo.fit_detector("adascale", x)):
        with pytest.raises(ValueError, match=r"embed\(images, perturbed=True\)"):
            call(plain)
    with pytest.raises(ValueError, match="perturbed features are 3 wide, and the features 24"):
        lo.fit_detector("adascale", replace(plain, layers={"perturbed": plain.features[:, :3]}))


def test_corp_approaches_exact_kernel_pca():
    reference, new = draw(200, 1), np.concatenate([draw(50, 3).features, draw(50, 4, known=False).features])
    rows, others = normalize(reference.features), normalize(new)
    kernel, across = (np.exp(-2 * cdist(x, rows, "sqeuclidean")) for x in (rows, others))
    own, centred = (x - x.mean(1, keepdims=True) - kernel.mean(0) + kernel.mean() for x in (kernel, across))
    variances, axes = (x[..., ::-1] for x in np.linalg.eigh(own))
    kept = np.searchsorted(variances.cumsum() / variances.sum(), 0.8) + 1
    inside = ((centred @ axes[:, :kept]) ** 2 / variances[:kept]).sum(1)
    exact = np.sqrt(1 - 2 * across.mean(1) + kernel.mean() - inside)
    np.testing.assert_allclose(scores("corp:fourier_features=16384", reference, new), exact, rtol=0.05)


def test_neco_ranks_alike_when_every_logit_is_negative():
    reference, new = (replace(draw(200, seed), logits=None) for seed in (1, 3))
    lowered = replace(reference, head=(HEAD[0], HEAD[1] - 20))
    found, expected = (lo.fit_detector("neco", x).score(new) for x in (lowered, reference))
    assert spearmanr(found, expected).statistic > 0.9999


def test_neco_takes_features_alone_if_it_is_told_the_dimension():
    detector = lo.fit_detector("neco:dimension=3:max_logit=false", draw(400, 1).features)
    assert detector.is_outlier(draw(99, 3, known=False).features).mean() > 0.9


@pytest.mark.parametrize("method", LEADERS)
@pytest.mark.parametrize("value", [0, 1.5])
def test_a_reference_that_never_varies_gives_finite_scores(method, value):
    reference = jax.tree.map(lambda x: np.full_like(x, value), replace(draw_perturbed(40, 1), logits=None))
    assert np.isfinite(scores(method, reference, draw_perturbed(20, 3))).all()


def test_weiper_with_a_thousand_classes_needs_little_memory(monkeypatch):
    monkeypatch.setattr("latent_ood.parallel.usable_cores", lambda: 2)
    rng = np.random.default_rng(0)
    rows, head = rng.random((1500, 32), np.float32), (rng.standard_normal((32, 1000), np.float32), None)
    # A hundred copies' logits for all rows take 600 MB.
    assert peak_bytes(lambda: lo.fit_detector("weiper", rows, head=head).score(rows)) < 150e6


def test_corps_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr("latent_ood.parallel.usable_cores", lambda: 2)
    monkeypatch.setattr("latent_ood.detectors.corp._MOST_ROWS", 200)
    rows = np.random.default_rng(0).random((20_000, 8), np.float32)
    # All rows' Fourier features take 160 MB.
    assert peak_bytes(lambda: lo.fit_detector("corp", rows, groups=np.arange(len(rows))).score(rows)) < 30e6


def test_histograms_share_a_value_between_its_two_bins():
    places, expected = np.float32([[0, 1.25, 2, 9], [-3, 0.5, 0.5, 1]]), np.array([[1, 0.75, 2.25], [2, 2, 0]]) / 4
    for given in (places, jax.numpy.asarray(places)):
        np.testing.assert_allclose(row_histograms(given, 3), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nci", "weiper", "corp", "adascale"])
def test_a_devices_blocks_change_no_score_or_slope(method, monkeypatch):
    detector, rows = lo.fit_detector(method, draw_perturbed(200, 1)), draw_perturbed(300, 3)
    rows = lo.Embedding(rows.features, layers=rows.layers)

    def scores_and_slopes():
        jax.clear_caches()
        found, pull_back = jax.vjp(detector.score, rows)
        return found, pull_back(jax.numpy.ones_like(found))[0].features

    whole = scores_and_slopes()
    monkeypatch.setattr("latent_ood.kernels.rows._DEVICE_VALUES", 1)
    assert "scan" in str(jax.make_jaxpr(lambda x: map_rows(lambda x: x, x, width=WIDTH))(rows.features))
    for found, expected in zip(scores_and_slopes(), whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nci:norm_weight=-1", "norm_weight must be a number above 0"),
        ("neco:dimension=24", "below 24"),
        ("weiper:repeats=0.5", "repeats must be a whole number"),
        ("corp:variance=80", "below 1"),
        ("adascale:low=0.9", "low must be at most high"),
        ("adascale:on_logits=2", "true or false"),
    ],
)
def test_bad_options(text, message):
    with pytest.raises(ValueError, match=message):
        lo.fit_detector(text, draw_perturbed(200, 1))
