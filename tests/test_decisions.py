"""Calibration, thresholds per class, false discoveries, and a detector's folder."""

import json
from dataclasses import replace

import numpy as np
import pytest
from forking import CONTEXT
from latents import NAMES, draw
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

import latent_ood as lo
from latent_ood.calibration.scales import Scales
from latent_ood.calibration.thresholds import conformal_threshold
from latent_ood.detectors.parts import Settings
from latent_ood.io import detector_folder


@pytest.mark.parametrize("seed", range(20))
def test_each_of_exchangeable_scores_in_turn_is_flagged_at_most_alpha_of_the_time(seed):
    rng = np.random.default_rng(seed)
    scores, alpha = rng.integers(rng.choice([3, 10**6]), size=rng.integers(25, 80)), rng.choice([0.05, 0.07, 0.2, 0.5])
    settings, others = Settings("knn", alpha, "conformal", ()), np.arange(len(scores) - 1)
    scales = [Scales.of(settings, np.delete(scores, row), others, 0 * others) for row in range(len(scores))]
    flags = np.array([score > scale.limits[0] for score, scale in zip(scores, scales, strict=True)])
    p_values = np.array([scale.p_values(score, 0) for score, scale in zip(scores, scales, strict=True)])
    np.testing.assert_allclose(p_values, (scores >= scores[:, None]).mean(1))
    np.testing.assert_array_equal(flags, p_values <= alpha)
    assert flags.sum() <= alpha * len(scores) + 1e-9


@pytest.mark.parametrize("groups", [None, (np.arange(300) // 3).astype(str)])
def test_a_studys_threshold_is_a_detectors_even_on_a_tie(groups):
    logits = draw(300, 2).logits + np.float32(10) * (np.arange(300) % 5 > 0)[:, None]
    logits[::5, 0], logits[::5, 1:] = 1, -np.abs(logits[::5, 1:])  # a fifth of the rows share the highest score, -1
    calibration = {"logits": logits, "groups": groups}
    detector = lo.fit_detector("max_logit", logits=draw(200, 1).logits, calibration=calibration, alpha=0.1)
    assert -1 < conformal_threshold(-logits.max(1), 0.1, groups) == detector.threshold < -0.9999


def test_copies_are_held_out_together():
    chips, fresh = draw(1000, 1).features, draw(1000, 2).features
    exact = np.repeat(chips, 4, 0)
    noisy = exact + 0.01 * np.random.default_rng(0).normal(size=exact.shape)
    assert lo.fit_detector("knn", noisy, groups=np.arange(4000) // 4, alpha=0.05).is_outlier(fresh).mean() < 0.09
    assert lo.fit_detector("knn", noisy, alpha=0.05).is_outlier(fresh).mean() < 0.09
    assert lo.fit_detector("knn", noisy, groups=np.arange(4000), alpha=0.05).is_outlier(fresh).mean() > 0.5
    assert lo.fit_detector("knn", exact, alpha=0.05).is_outlier(fresh).mean() < 0.09


@pytest.mark.parametrize("given", [False, True])
def test_a_blank_row_that_recurs_by_nature_keeps_its_weight(given):
    def logits(count, seed):
        return draw(count, seed).logits * (np.random.default_rng(seed + 1000).random((count, 1)) > 0.03)

    fresh, rates = logits(5000, 0), []
    for seed in range(1, 61):
        calibration = {"logits": logits(200, 100 + seed)} if given else None
        detector = lo.fit_detector("msp", logits=logits(400, seed), calibration=calibration)
        rates.append(detector.is_outlier(logits=fresh).mean())
    assert np.mean(rates) < 0.01


def test_a_reference_that_calibration_nearly_uses_up_gets_a_warning():
    with pytest.warns(UserWarning, match="takes 99 of the 120"):
        lo.fit_detector("knn", draw(120, 1))


def test_calibration_never_takes_a_row_that_the_network_or_the_reference_has():
    record = replace(draw(600, 1), seen=np.arange(600) < 480)
    detector = lo.fit_detector("max_logit", record)
    assert sorted(detector.calibration["scores"]) == sorted(detector.score(record[480:]))
    assert len(lo.fit_detector("knn", draw(50, 2), calibration=record).calibration["scores"]) == 120
    assert (
        len(lo.fit_detector("knn", record.features[:300], calibration=record.features[200:]).calibration["scores"])
        == 300
    )
    with pytest.raises(ValueError, match="did not train on, and there are 20"):
        lo.fit_detector("knn", record[:500])


def test_algorithm1_by_name():
    features = draw(200, 1).features
    own = np.sort(np.sort(cdist(normalize(features), normalize(features)))[:, 2])
    detector = lo.fit_detector("knn", features, k=2, alpha=0.07, threshold_rule="algorithm1")
    assert detector.threshold == pytest.approx(own[186 - 1], rel=1e-5)


@pytest.mark.parametrize("labelled", [True, False])
def test_thresholds_per_class_keep_the_rate_in_each(labelled, tmp_path):
    reference, fresh = draw(8000, 1), draw(6000, 2)
    reference = reference if labelled else replace(reference, labels=None, classes=NAMES)

    def rates(detector):
        return [detector.is_outlier(fresh[fresh.labels == name]).mean() for name in NAMES]

    assert max(rates(lo.fit_detector("knn", reference, alpha=0.1))) > 0.2
    lo.fit_detector("knn", reference, alpha=0.1, per_class=True).save(tmp_path)
    detector = lo.load_detector(tmp_path)
    assert rates(detector) == pytest.approx([0.1] * 4, abs=0.045)
    assert list(detector.threshold) == list(NAMES) and detector.threshold["a"] < detector.threshold["d"]
    with pytest.raises(ValueError, match="99 independent calibration items of class a"):
        lo.fit_detector("knn", reference, calibration=fresh[:200], per_class=True)


def test_discoveries_are_benjamini_hochberg_and_keep_their_rate():
    detector, shares = lo.fit_detector("knn", draw(500, 0).features, calibration=draw(3000, 1).features), []
    for seed in range(20):
        batch = np.concatenate([draw(270, 10 + seed).features, draw(30, 50 + seed, known=False).features])
        found = detector.discoveries(batch, fdr=0.2)
        np.testing.assert_array_equal(found, stats.false_discovery_control(detector.p_value(batch)) <= 0.2 + 1e-12)
        assert found[270:].mean() > 0.9
        shares.append(found[:270].sum() / found.sum())
    assert 0.1 < np.mean(shares) < 0.24


def test_discoveries_say_when_the_calibration_is_too_small():
    detector = lo.fit_detector("knn", draw(200, 0).features)
    batch = np.concatenate([draw(200, 1).features, draw(1, 2, known=False).features])
    with pytest.warns(UserWarning, match="too few to flag fewer than 21 of 201"):
        assert not detector.discoveries(batch, fdr=0.1).any()
    with pytest.raises(ValueError, match="can flag nothing with 99"):
        detector.discoveries(batch, fdr=0.005)


def test_saving_replaces_only_a_detector_and_only_when_whole(tmp_path, monkeypatch):
    first, second = (lo.fit_detector("knn", draw(200, seed)) for seed in (1, 2))
    first.save(tmp_path / "detector")
    (tmp_path / "detector/scores.csv").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        first.save(tmp_path)

    def full_disk(*args):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(detector_folder, "write_json", full_disk)
        for name in ("detector", "new"):
            with pytest.raises(OSError, match="No space"):
                second.save(tmp_path / name)
    assert lo.load_detector(tmp_path / "detector").threshold == first.threshold and not (tmp_path / "new").exists()
    second.save(tmp_path / "detector")
    assert lo.load_detector(tmp_path / "detector").threshold == second.threshold
    assert (
        len(list(tmp_path.glob("detector/arrays-*"))) == 1 and (tmp_path / "detector/scores.csv").read_text() == "mine"
    )


@pytest.mark.parametrize("name", ["arrays-original/mine.npy", "arrays-20240101/features.npy", "detector.json"])
def test_a_users_file_that_is_named_like_a_detectors_is_kept(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        lo.fit_detector("knn", draw(200, 1)).save(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["detector.json", "index0.npy", "arrays.npz"])
def test_a_swapped_file_or_one_changed_bit_is_noticed(tmp_path, name):
    for seed in (1, 2):
        lo.fit_detector("knn", draw(200, seed)).save(tmp_path / str(seed))
    own, other = (next((tmp_path / seed).rglob(name)) for seed in "12")
    flipped = bytearray(own.read_bytes())
    flipped[flipped.index(b'"alpha": 0.01') + 12 if name == "detector.json" else 1000] ^= 2
    for content in (other.read_bytes(), flipped):
        own.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            lo.load_detector(tmp_path / "1")


def save_in_turn(folder, count):
    detectors = [lo.fit_detector("knn", draw(200, seed)) for seed in (1, 2)]
    for turn in range(count):
        detectors[turn % 2].save(folder)


def test_loading_while_another_process_saves_gives_one_whole_detector(tmp_path):
    new, found = draw(1, 3), set()
    save_in_turn(tmp_path, 1)
    (saver := CONTEXT.Process(target=save_in_turn, args=(tmp_path, 300))).start()
    while saver.is_alive():
        found.add(((detector := lo.load_detector(tmp_path)).threshold, detector.score(new)[0]))
    assert saver.exitcode == 0 and len(found) == 2


def test_a_path_may_start_at_home_and_may_not_be_a_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (detector := lo.fit_detector("knn", draw(200, 1))).save("~/detector")
    assert (tmp_path / "detector").is_dir() and lo.load_detector("~/detector").threshold == detector.threshold
    (tmp_path / "loop").symlink_to("loop")
    for call in (detector.save, lo.load_detector):
        with pytest.raises(ValueError, match="loop of symbolic links"):
            call(tmp_path / "loop/detector")


def test_saving_again_keeps_a_users_folder_and_the_arrays_permissions(tmp_path):
    (detector := lo.fit_detector("knn", draw(200, 1))).save(tmp_path)
    for path in tmp_path.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    (mine := tmp_path / "arrays-20240101").mkdir(0o700)
    (mine / "reference.npy").touch(0o600)
    detector.save(tmp_path)
    assert (mine / "reference.npy").exists() and len(list(tmp_path.glob("arrays-*"))) == 2
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("[!.]*"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["detector.json", "index0.npy", "arrays.npz", "pickle", "newer"])
def test_a_damaged_newer_or_pickled_detector_is_refused(tmp_path, name):
    lo.fit_detector("knn", draw(200, 1)).save(tmp_path)
    if name == "pickle":
        np.save(next(tmp_path.rglob("index0.npy")), np.array([Trap(tmp_path / "ran")]))
    elif name == "newer":
        stored = json.loads((tmp_path / "detector.json").read_text())
        (tmp_path / "detector.json").write_text(json.dumps(stored | {"format_version": 99}))
    else:
        path = next(tmp_path.rglob(name))
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="upgrade" if name == "newer" else "damaged"):
        lo.load_detector(tmp_path)
    assert not (tmp_path / "ran").exists()
