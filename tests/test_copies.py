"""The false-alarm rate and the power on data that holds copies which nobody has declared. All rows are synthetic."""

import gc
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import no_warnings

import latent_ood as lo
from latent_ood.calibration.copies import find_copies

ALPHA = 0.05


def items(count, seed, width=32):
    return np.random.default_rng([seed, width]).standard_normal((count, width), np.float32)


def frames(rows, count, noise, seed=0):
    """`count` copies of each row: one number for all, or one for each."""
    copies = np.repeat(rows, count, 0)
    return copies + noise * np.random.default_rng(seed).standard_normal(copies.shape, np.float32)


def mean_rate(fit, fresh):
    return np.mean([fit(seed).is_outlier(fresh).mean() for seed in range(1, 7)])


def drifting(rows):
    steps = np.random.default_rng(0).standard_normal((len(rows), 12, rows.shape[1]), np.float32)
    return (rows[:, None] + 0.05 * steps.cumsum(1)).reshape(-1, rows.shape[1])


FORMS = {
    "bursts": lambda rows: frames(rows, 6, 0.01),
    "loose copies, shuffled": lambda rows: np.random.default_rng(0).permutation(frames(rows, 4, 0.2)),
    "drifting clips": drifting,
    "few long clips": lambda rows: frames(rows[:110], 30, 0.05),
    "clips of any length": lambda rows: frames(rows, np.random.default_rng(0).zipf(1.7, len(rows)).clip(1, 200), 0.02),
    "pairs among single rows": lambda rows: frames(rows, 1 + np.arange(len(rows)) % 2, 0.01),
    "frames saved many times": lambda rows: frames(rows[:200], 3, 0.05).repeat(12, 0),
    "forty clips": lambda rows: frames(rows[:40], 60, 0.05),
    "under a hundred rows": lambda rows: frames(rows[:32], 3, 0.01),
    "other gains": lambda rows: frames(rows, 4, 0.01) * np.random.default_rng(0).uniform(0.5, 2, (4 * len(rows), 1)),
}


@pytest.mark.filterwarnings("ignore:.*near copies of")
@pytest.mark.parametrize("form", FORMS)
def test_copies_keep_the_rate(form):
    rate = mean_rate(lambda seed: lo.fit_detector("knn", FORMS[form](items(400, seed)), alpha=ALPHA), items(1000, 0))
    assert 0.3 * ALPHA < rate < 1.6 * ALPHA


@pytest.mark.parametrize("method", ["knn", "mahalanobis"])
def test_at_one_percent_and_with_fewer_items_than_columns(method):
    rate = mean_rate(lambda seed: lo.fit_detector(method, frames(items(250, seed, 300), 6, 0.01)), items(1000, 0, 300))
    assert rate < 0.025


@pytest.mark.parametrize("unique_id", [False, True])
def test_a_repeating_id_links_rows_that_lie_too_far_apart_to_tell(unique_id):
    def fit(seed, ids=np.arange(1200) // 30):  # noqa: B008
        table = pd.DataFrame(frames(items(40, seed), 30, 0.7)).add_prefix("f").assign(video_id=ids)
        return lo.fit_detector("knn", table.assign(id=range(1200)) if unique_id else table, alpha=0.1)

    assert (
        mean_rate(fit, items(1000, 0))
        < 0.2
        < 0.9
        < mean_rate(lambda seed: fit(seed, np.arange(1200) % 3), items(99, 0))
    )


@pytest.mark.parametrize("leaked", [0.3, 0.9, 1])
@pytest.mark.filterwarnings("ignore:calibration holds copies")
def test_calibration_that_holds_noisy_copies_of_the_reference(leaked):
    def fit(seed):
        reference, count = items(500, seed), round(150 * leaked)
        calibration = np.concatenate([frames(reference[:count], 2, 0.01, seed), items(2 * (150 - count), seed + 50)])
        return lo.fit_detector("knn", frames(reference, 2, 0.01), calibration=calibration, alpha=ALPHA)

    assert 0.2 * ALPHA < mean_rate(fit, items(1000, 0)) < 1.3 * ALPHA


@pytest.mark.parametrize("name", ["video_id", "group"])
@pytest.mark.filterwarnings("ignore:calibration holds copies")
def test_a_table_that_was_split_by_rows_is_matched_by_its_names(name):
    def fit(seed):
        table = pd.DataFrame(frames(items(500, seed), 6, 0.6)).add_prefix("f").assign(**{name: np.arange(3000) // 6})
        table = table.assign(id=range(3000), frame_id=np.arange(3000) % 6).sample(frac=1, random_state=0)
        return lo.fit_detector("knn", table[:2000], calibration=table[2000:], alpha=ALPHA)

    assert mean_rate(fit, frames(items(1000, 0), 1, 0.6)) < 1.6 * ALPHA


@no_warnings
@pytest.mark.parametrize(
    "evidence", ["labels", "partly wrong labels", "a head", "labels, and an id that names the class"]
)
@pytest.mark.parametrize("given", [False, True])
def test_hundreds_of_collapsed_classes_keep_their_power_if_anything_names_them(evidence, given):
    centers, labels = items(200, 1), np.arange(6000) // 30
    rows, rng = centers[labels] + 0.1 * items(6000, 2), np.random.default_rng(0)
    wrong = np.where(rng.random(6000) < 0.2 * ("wrong" in evidence), rng.permutation(labels), labels)
    record = {"head": (centers.T, -np.square(centers).sum(1) / 2)} if "head" in evidence else {"labels": wrong}
    record |= {"features": rows, "ids": labels if "id" in evidence else None}
    calibration = centers[labels[::10]] + 0.1 * items(600, 3) if given else None
    assert lo.fit_detector("knn", record, calibration=calibration).is_outlier(items(300, 4)).all()


def test_with_nothing_to_name_them_it_says_what_it_took_them_for():
    with pytest.warns(UserWarning, match="near copies of 200 items.*give labels"):
        lo.fit_detector("knn", frames(items(200, 1), 10, 0.1))


def test_copies_within_the_calibration_count_once():
    detector = lo.fit_detector("knn", items(500, 1), calibration=frames(items(199, 2), 5, 0.01))
    assert detector.p_value(items(2000, 3)).min() == pytest.approx(1 / 200)


def test_too_few_items_for_alpha_still_fit_and_say_what_to_expect():
    with pytest.warns(UserWarning, match="copies of only 45 items"):
        detector = lo.fit_detector("knn", frames(items(90, 1), 20, 0.01))
    assert detector.is_outlier(items(1000, 0)).mean() < 0.1


@no_warnings
@pytest.mark.parametrize("share", [0.03, 0.15, 0.6])
@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("given", [False, True])
def test_a_row_that_recurs_by_nature_is_not_flagged_and_costs_no_power(share, noise, given):
    def draw(count, seed, blank):
        rows = items(count, seed, 8) + 3 * np.eye(8, dtype=np.float32)[0]
        return np.where(np.random.default_rng(seed).random((count, 1)) < share, blank + noise * rows, rows)

    # For max_logit the blank row scores highest, and for knn it lies far from every other.
    for method, key, blank in (("max_logit", "logits", np.full(8, -5)), ("knn", "features", 9 * np.eye(8)[1])):

        def fit(seed, method=method, key=key, blank=blank):
            calibration = {key: draw(400, seed + 50, blank)} if given else None
            return lo.fit_detector(method, {key: draw(1000, seed, blank)}, calibration=calibration, alpha=0.02)

        assert mean_rate(fit, {key: draw(2000, 0, blank)}) < 0.03
    assert mean_rate(fit, items(300, 0, 8) - 3 * np.eye(8)[0]) > 0.9


@no_warnings
@pytest.mark.parametrize(
    ("classes", "spread", "labelled"), [(1, 1, False), (10, 2e-3, False), (40, 0.01, False), (200, 0.01, True)]
)
def test_clean_and_collapsed_data_are_split_as_independent_rows(classes, spread, labelled):
    labels = np.arange(3000) % classes
    rows = items(classes, 1)[labels] + np.float32(spread) * items(3000, 2)
    arguments = {"labels": labels if labelled else None}
    found, expected = (lo.fit_detector("knn", rows, groups=x, **arguments) for x in (None, np.arange(3000)))
    assert found.threshold == expected.threshold


@no_warnings
@pytest.mark.parametrize("width", [3, 32])
@pytest.mark.parametrize("spread", [0.05, 0.1, 0.15, 0.2, 0.3])
def test_tight_classes_in_order_are_no_clips(width, spread):
    labels = np.arange(600) // 150
    rows = items(4, 1, width)[labels] + spread * (1 + labels[:, None] % 2 / 2) * items(600, 2, width)
    found, expected = (lo.fit_detector("knn", rows, groups=groups) for groups in (None, np.arange(600)))
    assert found.threshold == expected.threshold


@pytest.mark.filterwarnings("ignore:.*copies of")
def test_short_clips_give_up_as_many_rows_as_alpha_needs():
    assert lo.fit_detector("knn", frames(items(50, 1), 3, 0.01)).is_outlier(items(1000, 0)).mean() < 0.15


def test_both_calibrations_are_saved_with_thresholds_per_class(tmp_path):
    labels = np.arange(2400) // 1200
    rows = frames(items(600, 1), 4, 0.01) + 9 * labels[:, None]
    (detector := lo.fit_detector("mahalanobis", rows, labels=labels, alpha=0.1, per_class=True)).save(tmp_path)
    np.testing.assert_equal(lo.load_detector(tmp_path).decide(items(500, 0)), detector.decide(items(500, 0)))
    assert detector.is_outlier(items(500, 0)).mean() < 0.2


@pytest.mark.parametrize("remembered", ["directions", "columns", None])
def test_a_device_finds_the_copies_that_the_host_does(monkeypatch, remembered):
    rows = frames(np.maximum(items(300, 0, 80), 0), 4, 0.01)
    rows[1::4] = rows[::4]
    rows[:2, 40] = 0.0, -0.0
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    for place in (np.asarray, jax.device_put):
        distinct, sets = find_copies([lo.Embedding(place(rows[:800])), lo.Embedding(place(rows[800:]))], remembered)
        numbers = np.arange(1200)
        np.testing.assert_array_equal(distinct, numbers - (numbers % 4 == 1))
        np.testing.assert_array_equal(sets[0 if remembered else 800 :], (numbers // 4 * 4)[0 if remembered else 800 :])


@pytest.mark.parametrize("method", ["mahalanobis", "knn"])
def test_the_calibration_may_lie_on_another_device_than_the_reference(monkeypatch, method):
    def threshold(reference, calibration):
        return lo.fit_detector(method, reference, calibration=calibration, alpha=ALPHA).threshold

    rows = items(200, 0, 8), items(100, 1, 8)
    expected = threshold(*rows)
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    assert threshold(*map(jax.device_put, rows, jax.devices())) == pytest.approx(expected, 1e-4)


def test_the_search_for_copies_holds_the_rows_in_no_cycle(monkeypatch):
    monkeypatch.setattr("latent_ood.parallel.usable_cores", lambda: 1)  # a thread may let go a moment later
    record = lo.Embedding(items(200, 0))
    rows = weakref.ref(record.features)
    gc.disable()
    try:
        find_copies([record], "columns")
        del record
        assert rows() is None
    finally:
        gc.enable()
