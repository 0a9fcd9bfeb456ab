import tracemalloc

import numpy as np
import pytest
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.metrics import balanced_accuracy_score

import latent_ood as lo
from latent_ood.calibration.thresholds import algorithm1_threshold, conformal_threshold, cross_fitted_thresholds
from latent_ood.metrics import mean_class_accuracy
from latent_ood.parallel import usable_cores
from latent_ood.studies.shift.study import choose_instances


@pytest.mark.parametrize(("alpha", "count", "rank"), [(0.07, 1000, 930), (0.01, 10_000, 9900), (0.01, 150, 148)])
def test_algorithm1_takes_the_order_statistic(alpha, count, rank):
    assert algorithm1_threshold(np.random.default_rng(0).permutation(count) + 1.0, alpha) == rank


@pytest.mark.parametrize(("alpha", "count", "rank"), [(0.01, 99, 99), (0.01, 199, 198), (0.29, 99, 71)])
def test_conformal_takes_the_order_statistic(alpha, count, rank):
    assert conformal_threshold(np.random.default_rng(0).permutation(count) + 1.0, alpha) == rank


def test_conformal_counts_groups_not_rows():
    with pytest.raises(ValueError, match=r"at least 99 .* not 98"):
        conformal_threshold(np.arange(980.0), 0.01, np.arange(980) // 10)
    scores = np.random.default_rng(0).normal(size=200)
    copies = np.repeat(np.arange(200), np.arange(200) % 7 + 1)
    assert conformal_threshold(scores[copies], 0.05, copies) == conformal_threshold(scores, 0.05)


def test_conformal_keeps_its_rate_with_correlated_copies():
    rng, rates = np.random.default_rng(0), {"grouped": [], "as rows": []}
    groups = np.repeat(np.arange(25), 20)
    for _ in range(1500):
        scores = rng.normal(size=25)[groups] + 0.1 * rng.normal(size=500)
        fresh = np.sqrt(1.01) * rng.normal(size=200)
        rates["grouped"].append((fresh > conformal_threshold(scores, 0.1, groups)).mean())
        rates["as rows"].append((fresh > conformal_threshold(scores, 0.1)).mean())
    assert 0.1 - 2 / 26 < np.mean(rates["grouped"]) <= 0.1 < np.mean(rates["as rows"])


def test_no_group_sets_its_own_threshold():
    groups, scores = np.arange(150).astype(str), np.arange(150.0)
    thresholds = cross_fitted_thresholds(scores, groups, np.array(["149", "new"]), 0.01, folds=5)
    assert thresholds[0] < 149 == thresholds[1]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_mean_class_accuracy_is_over_the_classes_present():
    rng = np.random.default_rng(0)
    labels, predictions = rng.choice([1, 3], 200, p=[0.9, 0.1]), rng.integers(5, size=200)
    assert mean_class_accuracy(predictions, labels) == pytest.approx(balanced_accuracy_score(labels, predictions))


@pytest.mark.parametrize("shift", [0.5, 1.5])
def test_henze_penrose_matches_scipys_tree(shift):
    rng = np.random.default_rng(0)
    points = np.concatenate([rng.normal(size=(120, 6)), shift + rng.normal(size=(80, 6))])
    starts, ends = minimum_spanning_tree(cdist(points, points)).nonzero()
    expected = 1 - ((starts < 120) != (ends < 120)).sum() * 200 / (2 * 120 * 80)
    assert lo.henze_penrose(points[:120], points[120:]) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_henze_penrose_on_clusters_larger_than_the_neighbours_it_remembers(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 900)
    points = 9 * rng.normal(size=(12, 4))[rng.integers(12, size=count)] + rng.normal(size=(count, 4))
    size = np.clip((points[:, 0] + rng.normal(size=count) < 0).sum(), 1, count - 1)
    points = points[np.argsort(points[:, 1] + 3 * rng.normal(size=count))]
    starts, ends = minimum_spanning_tree(cdist(points, points)).nonzero()
    expected = 1 - ((starts < size) != (ends < size)).sum() * count / (2 * size * (count - size))
    assert lo.henze_penrose(points[:size], points[size:]) == pytest.approx(max(0, expected))


def test_henze_penrose_takes_little_memory_and_refuses_too_many_rows():
    first, second = np.random.default_rng(0).normal(size=(2, 3000, 8))
    tracemalloc.start()
    found, peak = lo.henze_penrose(first, second), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found < 0.05 and peak < 6000**2 * 8 / 4 * max(1, usable_cores() / 2)
    with pytest.raises(ValueError, match="limit is 100000"):
        lo.henze_penrose(np.zeros((100_000, 1)), [[1.0]])


def test_henze_penrose_limits():
    first, second = np.random.default_rng(0).normal(size=(2, 500, 3))
    assert lo.henze_penrose(first, second) < 0.1
    assert lo.henze_penrose(first, second + 100) > 0.99
    assert lo.henze_penrose(np.ones((200, 3)), np.ones((200, 3))) < 0.1


def test_instances_are_lowest_middle_and_highest():
    accuracy = dict(enumerate([0.5, 0.9, 0.1, 0.7, 0.3, 0.6]))
    assert choose_instances(accuracy) == {"A": 2, "B": 0, "C": 5, "D": 1}
    assert choose_instances({0: 0.9, 1: 0.2}) == {"A": 1, "D": 0}
