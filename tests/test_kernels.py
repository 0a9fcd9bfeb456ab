"""The host's shortcuts for large matrices, each against SciPy in float64, at sizes and values that reach them."""

import jax
import numpy as np
import pytest
import references
from scipy import linalg, special

import latent_ood as lo
from latent_ood.detectors.common import log_sum_exp
from latent_ood.detectors.scoring import fit_state
from latent_ood.embedding import Head
from latent_ood.kernels import principal
from latent_ood.kernels.arrays import cholesky_inverse, times_upper, transposed
from latent_ood.kernels.distribution import ranked_value
from latent_ood.kernels.moments import class_means
from latent_ood.kernels.subspace import class_directions


@pytest.mark.parametrize("width", [1, 47, 301])
def test_the_inverse_factor_of_an_ill_conditioned_matrix_whitens_it(width):
    rng = np.random.default_rng(0)
    axes = linalg.qr(rng.normal(size=(width, width)))[0]
    matrix = axes * np.geomspace(1e3, 1e-6, width) @ axes.T
    upper, rows = cholesky_inverse(matrix), rng.normal(size=(20, width))
    np.testing.assert_allclose(upper.T @ matrix @ upper, np.eye(width), atol=1e-5)
    np.testing.assert_allclose(times_upper(rows, upper), rows @ upper, atol=1e-9)
    np.testing.assert_array_equal(transposed(upper[:, 1:]), upper.T[1:])
    matrix[-1, -1] = -1
    assert np.isnan(cholesky_inverse(matrix)).all()


@pytest.mark.parametrize("method", ["vim", "neco"])
@pytest.mark.parametrize(("offset", "stretch"), [(1, 1), (100, 1), (1, 3000)])
def test_float32_reflections_are_taken_only_where_they_keep_the_scores(method, offset, stretch, monkeypatch):
    rng, found = np.random.default_rng(0), []
    reflected = principal._by_float32_reflections
    monkeypatch.setattr(principal, "_LEAST_REDUCED", 0)
    monkeypatch.setattr(principal, "_by_float32_reflections", lambda *x: found.append(reflected(*x)) or found[-1])
    rows = offset + rng.normal(size=(699, 150)) / np.arange(1, 151) ** 0.5 @ rng.normal(size=(150, 150))
    rows[:, 70:73] *= stretch
    rows, head = rows.astype("f"), (rng.normal(size=(150, 9)).astype("f") / offset / stretch, np.ones(9, "f"))
    reference, new = (lo.Embedding(x, x @ head[0] + 1, head=head) for x in np.split(rows.astype(float), [600]))
    scores = lo.fit_detector(method, rows[:600], head=head, calibration=rows[600:]).score(rows[600:])
    np.testing.assert_allclose(
        scores, expected := getattr(references, method)(reference, new), atol=2e-4 * np.ptp(expected)
    )
    assert (found[0] is not None) == (stretch == 1 and hasattr(linalg.lapack, "dstevd"))


@pytest.mark.parametrize("is_singular", [False, True])
def test_vims_origin_is_the_pseudo_inverses(is_singular):
    rng = np.random.default_rng(0)
    rows, weights, bias = (rng.standard_normal(shape, np.float32) for shape in [(200, 80), (80, 60), 60])
    weights -= is_singular * weights.mean(1, keepdims=True)
    origin = fit_state("vim", lo.Embedding(rows, head=Head(weights, bias)))["origin"]
    np.testing.assert_allclose(origin, -linalg.pinv(weights.T.astype(float), rtol=1e-6) @ bias, atol=1e-5)


@pytest.mark.parametrize("sample", [1, 2**14])  # so small a sample misses nearly every rank
def test_a_ranked_value_is_the_sorted_one(sample, monkeypatch):
    monkeypatch.setattr("latent_ood.kernels.distribution._SAMPLE", sample)
    rows = np.random.default_rng(0).standard_normal((3000, 100), np.float32)
    for matrix in (rows, np.maximum(rows, 0), rows.T, rows[:1, :1]):
        ranks = (np.array([0, 0.3, 0.9, 1]) * (matrix.size - 1)).astype(int)
        assert [ranked_value(matrix, rank) for rank in ranks] == np.sort(matrix, None)[ranks].tolist()


@pytest.mark.parametrize("classes", [2, 100])
def test_log_sum_exp_where_the_exponentials_overflow_or_vanish(classes):
    logits = (np.random.default_rng(0).normal(size=(401, classes)) + np.linspace(-200, 200, 401)[:, None]).astype("f")
    np.testing.assert_allclose(log_sum_exp(logits), special.logsumexp(logits.astype(float), 1), 2e-7, 1e-6)


@pytest.mark.parametrize("placed", [np.asarray, jax.numpy.asarray])
def test_a_class_direction_that_barely_leads_and_one_that_ties(placed):
    axes = linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]
    leading, tied = (np.array([1, second, 0.5, 0.1, 0, 0, 0, 0])[:, None] * axes for second in (0.99, 1))
    found = np.asarray(class_directions(placed(np.vstack([leading, tied]).astype("f")), np.arange(16) // 8))
    np.testing.assert_allclose(abs(axes @ found[0]), np.eye(8)[0], atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(axes[:2] @ found[1]), 1, atol=1e-5)


def test_a_devices_class_means_of_very_unequal_classes():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat([5, 2, 9, 7], [1, 128, 129, 700]))
    rows = (1000 + labels[:, None] + rng.normal(size=(len(labels), 3))).astype("f")
    expected = [rows[labels == label].mean(0, float) for label in (2, 5, 7, 9)]
    np.testing.assert_allclose(jax.jit(lambda x: class_means(x, labels)[2])(rows), expected, 1e-7)
