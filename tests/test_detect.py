"""`detect`, and the `folder` config whose model it screens with, through real processes."""

import html
import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from latents import HEAD, draw
from safetensors.numpy import save_file
from trees import flags, write_scenes
from weights import write_weights

import latent_ood as lo
from latent_ood.detectors import METHODS

KNOWN = {"=red": (200, 40, 40), "<b>grün & $x$": (40, 200, 40), "青": (40, 40, 200)}


def write_features(path, record):
    np.savez(path, z=record.features, labels=record.labels)
    return path


@pytest.fixture(scope="module")
def features(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("features")
    save_file({"fc.weight": np.ascontiguousarray(HEAD[0].T), "fc.bias": HEAD[1]}, folder / "model.safetensors")
    reference, held_out = (write_features(folder / f"{seed}.npz", draw(300, seed)) for seed in (1, 2))
    arguments = [f"--reference={reference}", f"--calibration={held_out}", f"--head={folder}/model.safetensors:fc"]
    command("detect", "fit", *arguments, "--features=z", "--k=2", "--alpha=0.05", f"--out={folder}/detector")
    return folder


def test_features_in_a_spreadsheet_give_the_python_apis_decisions(features, command, tmp_path):
    new = np.concatenate([draw(60, 3).features, draw(20, 4, known=False).features])
    pd.DataFrame(new, [f"=A{row}" for row in range(80)]).to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    arguments = [f"--detector={features}/detector", f"--input={tmp_path}/new.csv", f"--out={tmp_path}/scores.csv"]
    output = command("detect", "score", *arguments, "--fdr=0.1").stdout
    table = pd.read_csv(tmp_path / "scores.csv")
    detector = lo.fit_detector("knn", draw(300, 1), calibration=draw(300, 2), k=2, alpha=0.05)
    assert table.id.tolist() == [f"'=A{row}" for row in range(80)]
    expected = pd.DataFrame(detector.decide(new)._asdict()).assign(is_discovery=detector.discoveries(new))
    pd.testing.assert_frame_equal(table.drop(columns="id"), expected, rtol=1e-5)
    assert f"{table.is_outlier.sum()} of 80 inputs are outliers" in output and table.is_outlier[60:].all()


def test_an_input_with_no_rows(features, command, tmp_path):
    np.save(tmp_path / "none.npy", draw(0, 0).features)
    command(
        "detect", "score", f"--detector={features}/detector", f"--input={tmp_path}/none.npy", f"--out={tmp_path}/s.csv"
    )
    assert pd.read_csv(tmp_path / "s.csv").columns.tolist()[:4] == ["id", "score", "p_value", "is_outlier"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "score --detector={f}/detector --input={t}/nan.npy --out={t}/out",
            "nan.npy: features has NaN or infinity in row 2",
        ),
        ("score --detector={f}/detector --input={t}/narrow.npy --out={t}/out", "3 wide"),
        ("score --detector={f}/detector --input={t}/narrow.npy --out={t}/narrow.npy", "an input"),
        ("score --detector={f}/detector --input={f}/1.npz --out={t}/nan.npy", "named like an input"),
        ("score --detector={f}/detector --input={f}/1.npz --out={t}/out --html={t}/nan.npy/page", "nan.npy"),
        ("score --detector={f}/detector --input={t} --out={t}/out", "cannot score the images"),
        ("score --detector={f} --input={f}/1.npz --out={t}/out", "not a saved detector"),
        ("fit --reference={f}/1.npz --out={t}/out --k=400", "k=400"),
        ("fit --reference={f}/1.npz --out={t}/out --alpha=0.001", "needs 999"),
        ("fit --reference={f}/1.npz --out={t}/out --method=vim --no-own-classes", "needs head"),
        ("fit --reference={f}/1.npz --out={t}", "holds other files"),
        ("fit --reference={t}/nothing --out={t}/out", "does not exist"),
        ("fit --out={t}/out", "--reference"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(features, refusal, tmp_path, words, message):
    np.save(tmp_path / "narrow.npy", np.ones((4, 3)))
    np.save(tmp_path / "nan.npy", np.where(np.arange(4)[:, None] == 2, np.nan, draw(4, 0).features))
    assert message in refusal("detect", *words.format(f=features, t=tmp_path).split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nan.npy", "narrow.npy"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_scenes(root / "known", KNOWN, 70)
    write_scenes(root / "@mixed", KNOWN | {"yellow": (200, 200, 40)}, 12, seed=1)
    return root


@pytest.fixture(scope="module")
def workdir(photos, command):
    data = {"data.root": photos / "known", "data.tests": photos / "@mixed", "data.size": 16, "data.test_share": 0.4}
    training = {"num_seeds": 2, "model.width": 4, "train.epochs": 25, "train.batch_size": 42}
    analysis = {"analysis.detectors": ",".join(METHODS), "analysis.shifts": "gain"}
    command("train", "--config=folder", f"--workdir={photos}/run", *flags(data | training | analysis))
    return photos / "run"


@pytest.mark.slow
def test_the_folder_config_tests_on_named_folders_with_every_detector(workdir):
    results = pd.read_csv(workdir / "results.csv").set_index(["dataset", "metric"]).sort_index()
    assert results.loc["'@mixed", "accuracy"].value.min() > 0.9
    aurocs = results.loc["'@mixed_unknown", "auroc"].groupby("method").value.mean()
    assert set(aurocs.index) == set(METHODS) and aurocs[["knn", "mahalanobis", "layered_knn"]].min() > 0.95
    assert len(results.loc["shift_gain_4_balanced", "accuracy_estimate"]) == 2 * 5
    page = (workdir / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page and all(name in html.unescape(page) for name in KNOWN) and str(workdir.parent) not in page
    assert "Estimates under shifts" in page and r"@mixed" in (workdir / "tables/detectors.tex").read_text()


def test_a_trained_model_calibrates_on_images_it_never_saw_and_travels_with_the_detector(
    workdir, photos, command, tmp_path
):
    model, known = shutil.copytree(workdir, tmp_path / "run"), shutil.copytree(photos / "known", tmp_path / "known")
    command("detect", "fit", f"--reference={known}", f"--model={model}", "--alpha=0.02", f"--out={tmp_path}/detector")
    detector, record = lo.load_detector(tmp_path / "detector"), lo.load_model(model).embed(known)
    assert record.seen.sum() == 126 and len(detector.attached.reference_ids) == 210 - 49
    assert set(record.ids[record.seen]) <= set(detector.attached.reference_ids)

    shutil.rmtree(model)
    archive = shutil.make_archive(tmp_path / "new", "zip", photos / "@mixed")
    arguments = [f"--detector={tmp_path}/detector", f"--input={archive}", f"--out={tmp_path}/scores.csv"]
    output = command("detect", "score", *arguments, f"--html={tmp_path}/page.html").stdout
    table = pd.read_csv(tmp_path / "scores.csv", index_col="id")
    np.testing.assert_allclose(table.score, detector.score(lo.load_model(workdir).embed(photos / "@mixed")), rtol=1e-3)
    foreign = table.index.str.startswith("yellow")
    assert (
        table.is_outlier[foreign].all() and table.is_outlier[~foreign].mean() < 0.2 and "estimated accuracy" in output
    )
    assert table.loc["'=red/000.png", "predicted_class"] == "'=red" and table.nearest_reference["青/000.png"][0] == "青"
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "yellow/" in page.split("<h3>Group 1")[1].split("<figcaption>")[1]
    assert page.split("The most outlying inputs")[1].count("data:image/jpeg") == 2 * 48


def test_published_weights_screen_with_no_training_and_an_unreadable_image_gets_a_row(
    photos, command, refusal, tmp_path
):
    fit = ["fit", f"--model={write_weights(tmp_path)}", "--method=mahalanobis:normalize", f"--out={tmp_path}/detector"]
    command("detect", *fit, f"--reference={photos}/known")
    new = shutil.copytree(photos / "@mixed/yellow", tmp_path / "new")
    tifffile.imwrite(new / "bands.tif", np.zeros((9, 9, 5), np.uint8), photometric="minisblack", planarconfig="contig")

    def scored(folder):
        files = [f"--detector={tmp_path}/detector", f"--input={folder}", f"--out={tmp_path}/scores.csv"]
        result = command("detect", "score", *files, "--fdr=0.1", f"--html={tmp_path}/page.html")
        return pd.read_csv(tmp_path / "scores.csv", index_col="id", dtype=str, keep_default_na=False), result

    before, result = scored(new)
    assert (before.is_outlier == "True").all() and before.nearest_reference.str.endswith(".png").all()
    assert "5 bands; the first three are used" in result.stderr
    (new / "003b.JPG").write_bytes(b"not an image")
    table, result = scored(new)
    pd.testing.assert_frame_equal(table.drop("003b.JPG"), before)
    assert table.iloc[4].tolist()[:-1] == ["", "", "True", "", "", "", "True"] and "damaged" in table.error.iloc[4]
    assert "13 of 13" in result.stdout and "003b.JPG" in result.stdout
    assert "003b.JPG" in (tmp_path / "page.html").read_text(encoding="utf-8")
    pd.testing.assert_frame_equal(scored(new / "003b.JPG")[0], table.iloc[4:5])
    assert "003b.JPG" in refusal("detect", *fit, f"--reference={new}", "--alpha=0.1")


@pytest.mark.parametrize(
    ("flags", "method"), [([], "auto"), (["--k=2"], "knn"), (["--threshold-rule=algorithm1"], "knn")]
)
def test_the_default_is_auto_unless_a_flag_is_knns(features, command, tmp_path, flags, method):
    output = command("detect", "fit", f"--reference={features}/1.npz", f"--out={tmp_path}", *flags).stdout
    assert lo.load_detector(tmp_path).method == method and ("auto relies on" in output) == (method == "auto")
