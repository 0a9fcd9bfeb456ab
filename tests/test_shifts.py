import numpy as np
import pytest
from scipy import ndimage

from latent_ood.shifts import LEVELS, SHIFTS, class_mixes, shifted

IMAGES = np.tanh(
    9 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(40, 48, 48, 3)), (0, 6, 6, 0))
).astype("f")


@pytest.mark.parametrize("kind", SHIFTS)
def test_each_level_moves_images_further_and_repeats_itself(kind):
    levels = [shifted(IMAGES, kind, level) for level in LEVELS]
    assert (np.diff([0, *(np.abs(each - IMAGES).mean() for each in levels)]) > 0).all() and np.abs(levels).max() <= 1
    np.testing.assert_array_equal(shifted(IMAGES[:7], kind, 2), levels[1][:7])


def test_against_scipy_and_plain_arithmetic():
    inner = np.s_[:, 9:-9, 9:-9]
    np.testing.assert_allclose(
        shifted(IMAGES, "blur", 4)[inner], ndimage.gaussian_filter(IMAGES, (0, 2.16, 2.16, 0))[inner], atol=1e-3
    )
    cells = IMAGES.reshape(40, 12, 4, 12, 4, 3).mean((2, 4))
    np.testing.assert_allclose(shifted(IMAGES, "resolution", 3), cells.repeat(4, 1).repeat(4, 2), atol=1e-5)
    turns = [ndimage.rotate(IMAGES, angle, (1, 2), False, order=1, mode="mirror") for angle in (30, -30)]
    gaps = np.abs(shifted(IMAGES, "rotation", 3) - turns).max((2, 3, 4))
    assert gaps.min(0).max() < 1e-4 and len(set(gaps.argmin(0))) == 2
    assert ((shifted(IMAGES, "occlusion", 3) != IMAGES).any(3).mean((1, 2)) == 0.25).all()
    np.testing.assert_allclose(shifted(IMAGES, "gain", 3), (IMAGES - 1) / 2, atol=1e-6)
    np.testing.assert_allclose(shifted(IMAGES, "gamma", 3), (IMAGES + 1) ** 2 / 2 - 1, atol=1e-6)
    assert shifted(0 * IMAGES, "noise", 1).std() == pytest.approx(0.1, rel=0.02)
    speckled = (shifted(np.full_like(IMAGES, -0.9), "speckle", 2) + 1) / 0.1
    assert (speckled.mean(), np.log(speckled).std()) == pytest.approx((1, 0.2), abs=0.005)


def test_class_mixes():
    labels = np.arange(5000) % 10
    counts = {
        name: np.bincount(labels[rows], minlength=10) for name, rows in class_mixes(labels, np.random.RandomState(0))
    }
    assert [(counts[name] == 500).sum() for name in ("balanced", "fifth", "half")] == [10, 2, 5]
    assert counts["imbalanced"].max() / counts["imbalanced"].min() == pytest.approx(10, rel=0.3)
