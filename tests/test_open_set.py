"""UC Merced's readers and split, and the open-set study end to end on synthetic scenes."""

import html
import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from serving import assert_traceable
from sklearn.metrics import roc_auc_score
from trees import flags, write_scenes
from weights import write_weights

import latent_ood as lo
from latent_ood.data import photos
from latent_ood.experiment.runner import Experiment, training_record
from latent_ood.io.decoding import read_image
from latent_ood.io.images import PhotoPreprocessing
from latent_ood.settings import finalize, load_config
from latent_ood.studies.open_set import study
from latent_ood.workdir import Workdir

CLASSES = ["beach", "<b>$x$ & _y", "golfcourse", "river", "runway"]
SETTING = {"data.known": "beach,<b>$x$ & _y,Golf Course", "data.unknown": "river", "data.outliers": "runway"}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Each class is a colour. The first two pictures of each are the same, and the last has an odd size."""
    root, rng = tmp_path_factory.mktemp("ucm") / "UCMerced_LandUse", np.random.default_rng(0)
    for name, color in zip(
        CLASSES, [(200, 40, 40), (40, 200, 40), (40, 40, 200), (215, 215, 40), (9, 9, 9)], strict=True
    ):
        (root / "Images" / name).mkdir(parents=True)
        for index in range(20):
            if index != 1:
                pixels = color + rng.integers(40, size=(32, 32, 3) if index < 19 else (29, 31, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / "Images" / name / f"{name}{index:02d}.tif")
    return root


def loaded(root, **overrides):
    config = finalize(load_config("ucm:1"), SETTING | {"data.root": str(root), "data.size": "32"} | overrides)
    return study.load_data(config)


def prepare(config, workdir):
    return Experiment(study, config, workdir, study.load_data(config))


def ids(data, part):
    return set(data.sets[part].ids)


def test_settings_divide_the_21_classes(shared_data):
    for setting in ("1", "2", "dev1", "fresh1"):
        data = load_config(f"ucm:{setting}").data
        assert [len(part) for part in (data.known, data.outliers, data.unknown)] == [7, 7, 7]
        assert {*data.known, *data.outliers, *data.unknown} == photos.files_by_class(
            str(shared_data / "ucmerced")
        ).keys()


def test_real_twins_and_odd_sizes(shared_data):
    planes = photos.load_classes(photos.files_by_class(str(shared_data / "ucmerced")), ["airplane"], 32)
    sides = [photos.held_out(planes, 0.3, [seed]) for seed in range(20)]
    assert all(side.sum() == 30 and side[1] == side[2] for side in sides)
    shapes = [PhotoPreprocessing(256)(read_image(path, 3), path).shape for path in shared_data.glob("formats/*.tif")]
    assert shapes == [(256, 256, 3)] * 3


def test_the_split_is_seeded_and_keeps_identical_pictures_together(scenes):
    tests = [ids(loaded(scenes, **{"data.seed": str(seed)}), "test") for seed in range(8)]
    assert all(len(test) == 18 and ("beach/beach00" in test) == ("beach/beach01" in test) for test in tests)
    assert any("beach/beach00" in test for test in tests) and tests[0] != tests[1]


def test_development_never_meets_a_known_test_image(scenes):
    whole, development = loaded(scenes), loaded(scenes, **{"data.part": "development"})
    assert ids(development, "train") | ids(development, "test") == ids(whole, "train")
    swapped = loaded(scenes, **{"data.part": "development", "data.known": "river,golfcourse", "data.unknown": "beach"})
    assert ids(swapped, "unknown") < ids(whole, "train")


def test_a_zip_and_prepared_tfds_give_the_folders_images(scenes, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class UcMerced(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("2.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=CLASSES)}
            features = tfds.features.FeaturesDict(features | {"filename": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for path in scenes.glob("Images/*/*.tif"):
                Image.open(path).save(png := io.BytesIO(), "png")
                yield path.name, {"image": png.getvalue(), "label": path.parent.name, "filename": path.name}

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(ValueError, match="tfds build uc_merced"):
        loaded("tfds:uc_merced")
    builder = UcMerced(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    expected = loaded(scenes)
    for source in ("tfds:uc_merced", shutil.make_archive(tmp_path / "ucm", "zip", scenes.parent)):
        assert training_record(loaded(source)) == training_record(expected)
        assert ids(loaded(source), "test") == ids(expected, "test")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.unknown": "rivers"}, "no class 'rivers'"),
        ({"data.unknown": "Beach"}, "named twice"),
        ({"data.outliers": "()"}, "leave dpn out"),
        ({"methods": "vim@subspace"}, "needs head"),
        ({"methods": "knn:k=500"}, "k=500"),
        ({"data.test_share": "0.01"}, "too few"),
        ({"data.root": "nowhere"}, "latent_ood.download ucmerced"),
        ({"methods": "kmeans"}, "unknown method"),
    ],
)
@pytest.mark.slow
def test_bad_settings(scenes, tmp_path, overrides, message):
    small = {"data.root": str(scenes), "data.size": "32", "model.backbone": "resnet20", "model.weights": "none"}
    with pytest.raises(ValueError, match=message):
        prepare(finalize(load_config("ucm:1"), SETTING | small | overrides), Workdir(tmp_path))


@pytest.mark.parametrize(("backbone", "stage"), [("resnet20", "stage2"), ("resnet50", "stage3")])
@pytest.mark.slow
def test_from_scratch_best_takes_the_stage_before_the_last(scenes, tmp_path, backbone, stage):
    own = {"data.root": str(scenes), "data.size": "32", "model.backbone": backbone, "model.weights": "none"}
    config = finalize(load_config("ucm:1"), SETTING | own)
    [best] = prepare(finalize(config, {"methods": "best"}), Workdir(tmp_path)).methods["subspace"]
    assert best.options["layers"] == {"features": 1, stage: 2}


def test_classes_may_hold_folders_or_lie_in_groups(scenes, tmp_path):
    nested, grouped = (shutil.copytree(scenes, tmp_path / name) for name in ("nested", "grouped"))
    for index, file in enumerate(sorted(nested.glob("Images/*/*.tif"))):
        (file.parent / f"day{index % 3}").mkdir(exist_ok=True)
        file.rename(file.parent / f"day{index % 3}" / file.name)
    (grouped / "Images/water").mkdir()
    for name in ("beach", "river"):
        (grouped / "Images" / name).rename(grouped / "Images/water" / name)
    assert training_record(loaded(nested)) == training_record(loaded(grouped)) == training_record(loaded(scenes))
    for day in ("day0", "day1"):
        shutil.copy(scenes / "Images/river/river05.tif", nested / f"Images/river/{day}/1.tif")
    assert {"river/day0/1", "river/day1/1"} < ids(loaded(nested), "unknown")


def test_a_workdir_that_never_saw_its_classes_subfolders_keeps_its_split(scenes, tmp_path):
    root, flat = shutil.copytree(scenes, tmp_path / "data"), loaded(scenes)
    shutil.copytree(scenes / "Images/runway", root / "Images/beach/more")
    own = {"data.root": str(root), "data.size": "32", "model.backbone": "resnet20", "model.weights": "none"}
    config, workdir = finalize(load_config("ucm:1"), SETTING | own | {"methods": "softmax"}), Workdir(tmp_path / "run")
    assert len(prepare(config, workdir).data.train) > len(flat.train)
    workdir.write(config, training_record(flat), np.empty(0), {})
    assert prepare(config, workdir).record == training_record(flat)


def test_one_picture_in_two_encodings_is_refused(scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "copy")
    Image.open(root / "Images/beach/beach05.tif").save(root / "Images/beach/beach05.jpg")
    with pytest.raises(ValueError, match="one class and name"):
        loaded(root)


@pytest.fixture(scope="module")
def arguments(scenes, tmp_path_factory):
    small = {"data.root": scenes, "data.size": 32, "train.batch_size": 14, "analysis.resamples": 100, "model.views": 2}
    return flags(SETTING | small | {"model.weights": write_weights(tmp_path_factory.mktemp("weights"))})


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command, arguments):
    workdir, own = tmp_path_factory.mktemp("run"), {"model.frozen_blocks": 4, "num_seeds": 2, "train.epochs": 80}
    own |= {"methods": "subspace,softmax,enn,dpn,best,vim,knn:k=2@subspace"}
    command(
        "train", "--config=ucm_cpu:1", f"--workdir={workdir}", *arguments, *flags(own | {"train.learning_rate": 0.01})
    )
    return workdir


def test_every_method_trains_and_is_scored(finished):
    results, scores = (
        pd.read_csv(finished / "results.csv").set_index(["method", "metric"]).sort_index(),
        np.load(finished / "scores.npz"),
    )
    for method in ("subspace", "softmax", "enn", "dpn", "best", "vim", "knn:k=2@subspace"):
        pairs = zip(scores[f"{method}/known"], scores[f"{method}/unknown"], strict=True)
        expected = [roc_auc_score([0] * 18 + [1] * 20, np.concatenate(pair)) for pair in pairs]
        figures = results.loc[method].value
        assert sorted(figures["auroc"]) == pytest.approx(sorted(expected))
        assert figures["auroc_images_low"] <= figures["auroc_mean"] <= figures["auroc_images_high"]
        assert figures["accuracy_mean"] > 0.9
        assert figures["auroc_mean"] > (0.9 if method == "best" else 0.6)


def test_class_names_stay_text_and_the_paper_stays_out_of_other_settings(finished):
    page = (finished / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page and CLASSES[1] in html.unescape(page)
    assert "the paper's" not in html.unescape(page) and page.count("data:image/png") == 4


def test_best_is_the_public_detector_on_the_public_model(finished, scenes):
    model, data = lo.load_model(finished, seed=1), loaded(scenes)
    train, test = (model.embed(data.sets[part].images, value_range=(-1, 1)) for part in ("train", "test"))
    detector = lo.fit_detector("layered_knn", train, labels=data.train.labels, calibration=test, alpha=0.1)
    found = detector.score(model.embed(scenes / "Images/river"))
    np.testing.assert_allclose(found, np.load(finished / "scores.npz")["best/unknown"][1], rtol=1e-3)
    assert detector.is_outlier(model.embed(scenes / "Images/river")).mean() > 0.8


def test_scoring_on_the_devices_gives_the_hosts_scores(finished, tmp_path, command):
    command("evaluate", f"--workdir={finished}", f"--out={tmp_path}", LATENT_OOD_SCORING="device")
    found, expected = (np.load(folder / "scores.npz") for folder in (tmp_path, finished))
    for name in (name for name in expected if name.endswith("known")):
        np.testing.assert_allclose(found[name], expected[name], rtol=2e-3, atol=2e-3 * np.ptp(expected[name]))
    assert not np.array_equal(found["best/known"], expected["best/known"])


@pytest.mark.parametrize("network", ["subspace", "enn"])
def test_images_to_scores_is_one_program_through_frozen_stages_and_views(finished, network):
    images = np.random.default_rng(0).integers(256, size=(12, 40, 36, 3), dtype=np.uint8)
    assert_traceable(lo.load_model(finished, network=network), images, ["layered_knn"])


def test_evaluate_reuses_the_frozen_stages(finished, tmp_path, command, refusal):
    entries = {path: path.stat().st_mtime_ns for path in (finished / "cache/frozen").iterdir()}
    assert len(entries) == len(CLASSES) * 2 * 2  # two sides of each class, and two views
    command(
        "evaluate", f"--workdir={finished}", f"--out={tmp_path}", "--config.methods=softmax", "--config.num_seeds=1"
    )
    assert set(pd.read_csv(tmp_path / "results.csv").method) == {"softmax"}
    assert {path: path.stat().st_mtime_ns for path in (finished / "cache/frozen").iterdir()} == entries
    assert "stage9" in refusal("evaluate", f"--workdir={finished}", "--config.analysis.layers=features,stage9")


def test_the_suite_of_shifts_runs_in_this_study_too(tmp_path, command, arguments):
    write_scenes(tmp_path / "data", {"beach": (200, 40, 40), "golfcourse": (40, 40, 200), "river": (9, 9, 9)}, 64)
    own = {
        "data.root": tmp_path / "data",
        "data.known": "beach,golfcourse",
        "data.outliers": "()",
        "data.test_share": 0.5,
    }
    own |= {"methods": "softmax", "num_seeds": 1, "model.frozen_blocks": 4, "analysis.shifts": "gain"}
    command("train", "--config=ucm_cpu:1", f"--workdir={tmp_path}/run", *arguments, *flags(own))
    rows = pd.read_csv(tmp_path / "run/results.csv").query("method == 'geometry' and metric == 'accuracy_estimate'")
    assert {f"shift_gain_{level}_balanced" for level in "1234"} <= set(rows.dataset)
    assert "Estimates under shifts" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_the_full_fine_tune_moves_the_stem_and_keeps_the_frozen_copy(tmp_path, command, arguments):
    own = {"methods": "best,auto@subspace", "num_seeds": 1, "train.epochs": 1}
    command("train", "--config=ucm:1", f"--workdir={tmp_path}", *arguments, *flags(own), LATENT_OOD_SCORING="device")
    assert set(pd.read_csv(tmp_path / "results.csv").method) == {"best", "auto@subspace"}
    model = lo.load_model(tmp_path)
    before, after = (each.variables["params"]["stem"]["kernel"] for each in (model.pretrained, model))
    assert 0 < np.abs(after - before).max() < 4 * load_config("ucm:1").train.learning_rate  # three Adam steps
    assert {"frozen_stage3", "stage3"} <= model.embed(np.zeros((1, 40, 40, 3), np.uint8)).layers.keys()
