import html

import pandas as pd
import pytest
from conftest import ROOT

BASE = [f"--config={ROOT}/examples/own_loss.py", "--config.model.width=4", "--config.train.epochs=2"]


def test_a_sweep_over_training_and_analysis_keys(tmp_path, command):
    folder, detectors = tmp_path / "sweep", "--over=analysis.detectors=(knn,msp),energy"
    output = command("sweep", f"--workdir={folder}", *BASE, "--over", "train.loss.weight=0,2", detectors).stdout
    assert len(list(folder.glob("*/checkpoints"))) == 2 and len(list(folder.glob("*/report.html"))) == 4
    own = ["--config.train.loss.weight=2", "--config.analysis.detectors=energy"]
    command("train", f"--workdir={tmp_path}/alone", *BASE, *own)
    results, alone = (pd.read_csv(each / "results.csv") for each in (folder, tmp_path / "alone"))
    by_weight = [
        x.value.tolist() for _, x in results[results["analysis.detectors"] == "energy"].groupby("train.loss.weight")
    ]
    assert by_weight[1] == pytest.approx(alone.value.tolist()) and by_weight[0] != by_weight[1]
    near = alone.query("dataset == 'near' and metric == 'auroc'").value
    page = html.unescape((folder / "report.html").read_text("utf-8"))
    assert all(f"{100 * near.mean():.2f} ± {100 * near.std():.2f}" in text for text in (output, page))
    assert (folder / "figures/sweep.png").exists() and (folder / "tables/sweep.tex").exists()

    trained = {path: path.stat().st_mtime_ns for path in folder.glob("*/checkpoints/*/*")}
    command("sweep", f"--workdir={folder}", *BASE, "--over", "train.loss.weight=2", "--config.analysis.detectors=msp")
    assert {path: path.stat().st_mtime_ns for path in folder.glob("*/checkpoints/*/*")} == trained


def test_a_point_that_diverges_is_named_and_the_others_go_on(tmp_path, command):
    own = ["--config.train.optimizer=sgd", "--config.analysis.detectors=msp", "--config.num_seeds=1"]
    output = command("sweep", f"--workdir={tmp_path}", *BASE, *own, "--over=train.learning_rate=1e30,0.01").stdout
    assert "train.learning_rate=1e30 has no results: every seed diverged" in output
    assert set(pd.read_csv(tmp_path / "results.csv")["train.learning_rate"]) == {0.01}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--over=train.batch_size=8,0"], "at least 1"),
        (["--over=train.batch=8,16"], "did you mean 'train.batch_size'"),
        (["--over=analysis.detectors=knn,kmeans"], "unknown method 'kmeans'"),
        ([f"--over=train.loss={ROOT}/examples/own_loss.py:outlier_exposure,"], "needs a train.loss"),
        (["--over=train.batch_size"], "give KEY=A,B"),
        (["--over=model.width=8,16"], "give each key once"),
    ],
)
def test_a_bad_point_stops_the_sweep_before_any_trains(tmp_path, refusal, arguments, message):
    assert message in refusal("sweep", f"--workdir={tmp_path}/sweep", *BASE, *arguments)
    assert not (tmp_path / "sweep").exists()
