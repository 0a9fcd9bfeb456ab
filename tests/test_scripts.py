"""Every script, run as a user would but at a tiny size, on synthetic files."""

import asyncio
import json
import os
import re
import select
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT
from PIL import Image, ImageOps
from trees import write_coil, write_mstar, write_scenes

from latent_ood.data.ucmerced import SETTINGS
from latent_ood.detectors import METHODS

SCRIPTS = ROOT / "scripts"
PEER_MODULES = {
    "FAISS": ["faiss"],
    "JAX": [],
    "Keras": ["keras", "tensorflow"],
    "PyTorch": ["torch"],
    "PyTorch with timm": ["torch", "timm"],
    "pytorch-ood": ["torch", "pytorch_ood"],
}


@pytest.fixture(scope="module")
def script(environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    # Most of the time goes into compiling the same few programs, in many processes.
    shared = {
        "JAX_COMPILATION_CACHE_DIR": f"{environment['XDG_CACHE_HOME']}/latent_ood/xla",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "OPENBLAS_NUM_THREADS": "1",  # more would spin on the other tests' cores
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": "",  # a bare checkout
    }

    def run(name, *args, expect=0, **env):
        words = [sys.executable, SCRIPTS / f"{name}.py", *args]
        done = subprocess.run(words, env=environment | shared | env, cwd=folder, capture_output=True, encoding="utf-8")
        assert done.returncode == expect, done.stdout[-6000:] + done.stderr[-3000:]
        return done

    return run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for part, count in (("known", 54), ("unknown", 6)):
        write_scenes(
            root / "ucmerced",
            {name: 200 * rng.integers(2, size=(16, 3)) for name in SETTINGS["1"][part].split()},
            count,
        )
    for chip in write_mstar(root / "mstar10", test=60).rglob("*.jpeg"):
        with Image.open(chip) as image:
            ImageOps.expand(image, 22).save(chip)  # the benchmark crops 64 pixels
    for index, view in enumerate(sorted(write_coil(root / "coil100", 36).iterdir())):
        view.rename(view.with_name(f"obj{index % 3}__{1000 + index}.png"))  # enough views of each to split
    return root


@pytest.fixture
def importable(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


def assert_peers_are_compared_or_skipped(case):
    ours = {name for name in case["sides"] if name.startswith(("ours", "candidate"))}
    peers = (case["sides"].keys() | case["unmeasured"].keys()) - ours
    installed = {name for name in peers if all(map(find_spec, PEER_MODULES[name.partition(",")[0]]))}
    assert case["status"] == "passed" and ours and peers and case["detail"]
    assert case["sides"].keys() - ours == case["ratios"].keys() - ours == installed
    assert all(case["unmeasured"][name]["status"] == "skipped" for name in peers - installed)


def benchmarked(script, file, *args):
    script("benchmark", "--small", "--rounds=1", f"--json={file}", f"--tables={file}.md", *args)
    assert "| Work | Ours |" in Path(f"{file}.md").read_text(encoding="utf-8")
    return json.loads(file.read_bytes())


def test_every_script_and_benchmark_group_has_a_test(importable):
    from benchmark import GROUPS

    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").glob("test_*.py"))
    assert not [path.name for path in SCRIPTS.glob("*.py") if f"def test_{path.stem}(" not in tests]
    assert set(GROUPS) == {*WITH_DATA, *WITHOUT_DATA}


WITH_DATA = ("knn", "detectors", "embedding")
WITHOUT_TWIN = ("neco,", "corp,", "weiper,", "adascale,", "subspace,", "layered_knn,", "auto,", "energy, with the")
WITHOUT_DATA = {"training": "", "features": "", "gpu": "kNN"}  # `test_check_gpu` runs the other GPU rows


@pytest.mark.parametrize("source", ["synthetic", "real"])
def test_benchmark(script, data, tmp_path, source):
    results = benchmarked(script, tmp_path / "out.json", *WITH_DATA, *[f"--data={data}"] * (source == "real"))
    assert results["data"] == source
    assert {case["group"] for case in results["cases"]} == set(WITH_DATA)
    for case in results["cases"]:
        if case["name"].startswith(WITHOUT_TWIN):
            assert list(case["sides"]) == ["ours"] and case["status"] == "passed"
        else:
            assert_peers_are_compared_or_skipped(case)


@pytest.mark.parametrize("group", ["training", "gpu"])
def test_benchmark_groups_that_read_no_data(script, tmp_path, group):
    cases = benchmarked(script, tmp_path / "out.json", group, f"--match={WITHOUT_DATA[group]}")["cases"]
    assert cases
    for case in cases:
        assert_peers_are_compared_or_skipped(case)


def test_benchmark_features(script, tmp_path, alibi):
    """This checkout stands in for an earlier release."""
    alone = benchmarked(script, tmp_path / "out.json", "features")["cases"]
    assert len(alone) > 20 and all(list(case["sides"]) == ["ours"] for case in alone)
    flags = f"--alibi={alibi}", f"--release={ROOT}", "--match=score, rows of .npz|assess"
    beside = benchmarked(script, tmp_path / "out.json", "features", *flags)["cases"]
    assert [peer.partition(",")[0] for case in beside for peer in case["ratios"]] == ["release", "alibi-detect"]


def test_the_features_judges_refuse_other_scores_and_a_missed_drift(importable, tmp_path):
    from benchmarks.commands import _scores_agree
    from benchmarks.features import _all_see_drift

    for name, scores in {"ours": "123", "other": "124", "short": "12"}.items():
        (tmp_path / name).write_text("\n".join(["score", *scores]))
    found = [
        _scores_agree(3, {"ours": tmp_path / "ours", "release": tmp_path / x})[0] for x in ("ours", "other", "short")
    ]
    assert found == [True, False, False]
    assert not _all_see_drift({"ours": True, "alibi-detect": False})[0]


def test_the_tables_hold_each_of_our_sides_against_each_peer_at_its_fastest(importable):
    from support.tables import markdown

    def case(name, seconds, items=0, status="passed"):
        sides = {side: {"warm_s": x, "cold_s": 2 * x, "peak_mb": 7, "card_mb": 0} for side, x in seconds.items()}
        return {"group": "g", "name": name, "status": status, "detail": "", "sides": sides, "items": items}

    times = {"ours, a": 1, "ours, b": 2, "candidate": 0.1, "Keras, quick": 3, "Keras, slow": 9}
    lines = markdown(
        [case("x", times, 600), case("y", {"ours": 0.0123}), case("z", times, status="failed")]
    ).splitlines()
    assert [line for line in lines if line.startswith(("| x", "| y", "| z"))] == [
        "| x, a | 600 images/s | 2.00 s | 7 | Keras, quick | 200 images/s | 7 | 3.00× |",
        "| x, b | 300 images/s | 4.00 s | 7 | Keras, quick | 200 images/s | 7 | 1.50× |",
        "| y | 12.3 ms | 24.6 ms | 7 |",
        "| z | failed |",
    ]


def test_check_detectors(script, data):
    rates, aurocs = script("check_detectors", "--small", f"--data={data}").stdout.split("AUROC")

    def figures(table, method):
        return np.array(re.search(rf"^{method} (.*)", table, re.MULTILINE)[1].split(), float)

    # The last column shows what goes wrong without groups.
    assert 2 < np.mean([figures(rates, method)[:3] for method in METHODS if method != "adascale"]) < 8
    assert figures(rates, "knn")[3] > figures(rates, "knn")[2]
    assert figures(aurocs, "knn:k=50")[0] > 65
    assert ("pytorch-ood" in aurocs) == bool(find_spec("pytorch_ood")) != ("pytorch-ood is skipped" in rates)


@pytest.mark.skipif(not all(map(find_spec, ["timm", "transformers"])), reason="it needs timm and transformers")
def test_check_backbones(script, data):
    assert script("check_backbones", "--small", f"--images={data}/ucmerced").stdout.count("features") == 5


def test_check_scale(script):
    lines = script("check_scale", "--small").stdout.splitlines()
    assert len(lines) == 8 and all(int(line.split()[-2]) > 0 for line in lines)


def test_check_gpu(script, tmp_path):
    script("check_gpu", "--small", "--seconds=3000", f"--json={tmp_path}/out.json")
    results = json.loads((tmp_path / "out.json").read_bytes())
    assert results["passed"] and results["data"] == "synthetic"
    assert all(any(name.startswith(f"detector {method},") for name in results["steps"]) for method in METHODS)
    *timings, study = [step for name, step in results["steps"].items() if name.startswith("timing")]
    assert re.fullmatch(r"\d+ s for 1 seeds; .*", study["detail"])
    assert len(timings) == 15  # training, thirteen detectors and a search
    for case in timings:
        assert_peers_are_compared_or_skipped(case)


@pytest.mark.parametrize(
    ("args", "first", "others"), [([], "failed", "not run"), (["--small", "--seconds=0"], "out of time", "out of time")]
)
def test_check_gpu_fails_without_a_gpu_or_without_time(script, tmp_path, args, first, others):
    script("check_gpu", f"--json={tmp_path}/out.json", *args, expect=1, JAX_PLATFORMS="cpu")
    results = json.loads((tmp_path / "out.json").read_bytes())
    assert not results["passed"] and results["steps"].pop("machine")["status"] == first
    assert {step["status"] for step in results["steps"].values()} == {others}


def test_check_gpu_names_every_missing_package(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(platformdirs=None, tensorboardX=None)")
    refusal = script("check_gpu", "--small", expect=1, PYTHONPATH=str(tmp_path)).stderr
    assert re.match("not installed: platformdirs, .*tensorboardX", refusal)


@pytest.mark.parametrize("name", ["benchmark", "check_gpu"])
def test_two_cudnns_are_refused(script, tmp_path, name):
    for cuda in (12, 13):
        (folder := tmp_path / f"nvidia_cudnn_cu{cuda}-9.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: nvidia-cudnn-cu{cuda}\nVersion: 9.0\n")
    refusal = script(name, "--small", expect=1, PYTHONPATH=str(tmp_path)).stderr
    assert "nvidia-cudnn-cu12 and nvidia-cudnn-cu13" in refusal and "pip install" in refusal


def results_of(steps, **options):
    from support.harness import run

    results = []
    asyncio.run(run(steps, results.append, **options))
    return results


def test_steps_go_on_after_an_error_and_a_crash_and_leave_no_process(importable, tmp_path):
    from support.harness import Check

    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        leave_a_child = f"exec >'{pipe}'; echo started; sleep 600 &"
        steps = [
            Check("raises", partial(int, "x")),
            Check("crashes", partial(os._exit, 1)),
            Check("leaves a child", partial(eval, f"{{'status': __import__('os').system({leave_a_child!r})}}")),
        ]
        assert [result["status"] for result in results_of(steps)] == ["failed", "failed", 0]
        assert reader.read(100) == b"started\n"
        assert select.select([reader], [], [], 60)[0] and reader.read(1) == b""  # no process holds the pipe now


def test_a_worker_has_no_thread_and_ends_when_its_parent_is_killed():
    job = "print(__import__('threading').active_count(), flush=True) or __import__('time').sleep(600)"
    program = f"""
import asyncio, functools, math
from support.worker import Worker
asyncio.run(Worker().call(functools.partial(eval, {job!r}), math.inf))
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=SCRIPTS, stdout=subprocess.PIPE, bufsize=0) as parent:
        threads = parent.stdout.readline()
        parent.kill()
        assert threads == b"1\n"
        assert select.select([parent.stdout], [], [], 60)[0] and parent.stdout.read(1) == b""  # nothing holds the pipe


@pytest.mark.slow
def test_a_step_that_hangs_leaves_time_for_the_next(importable):
    from support.harness import Check

    steps = [Check("hangs", partial(time.sleep, 600)), Check("passes", partial(dict, status="passed"))]
    results = results_of(steps, deadline=time.monotonic() + 20)
    assert [result["status"] for result in results] == ["out of time", "passed"]


def test_a_side_that_fails_or_answers_wrongly_fails_its_case_and_the_others_are_still_timed(importable):
    from support.harness import Case

    def is_one(answers):
        return answers["ours"] == 1, ""

    one, two, broken = (partial(partial, int, text) for text in "12x")
    cases = [{"ours": one}, {"ours": two}, {"candidate": broken, "ours": one}]
    results = results_of([Case("", sides, is_one) for sides in cases], rounds=1)
    assert [result["status"] for result in results] == ["passed", "failed", "failed"]
    assert list(results[2]["sides"]) == ["ours"] and "ValueError" in results[2]["unmeasured"]["candidate"]["detail"]


def test_each_judge_refuses_a_peer_that_differs(importable):
    from benchmarks import detectors, embedding, knn, training

    queries, reference = np.random.default_rng(0).normal(size=(2, 50, 8))
    distances = np.linalg.norm(queries[:, None] - reference, axis=2).min(1)
    [twin] = (case for case in detectors.twins("", dict) if case.name.startswith("vim"))
    for judge, peer, right, wrong in (
        (knn.case("", {}, lambda: (queries, reference), 1).judge, "FAISS", distances, 1.001 * distances),
        (twin.judge, "pytorch-ood", (distances, None), (np.sort(distances), None)),
        (training.case("", {}, 1).judge, "Keras", 1.0, 2.5),
        (partial(embedding._logits_agree, 50), "PyTorch", queries, 1.05 * queries),
    ):
        assert judge({"ours": right})[0] and judge({"ours": right, peer: right})[0]
        assert not judge({"ours": right, peer: wrong})[0]


@pytest.mark.parametrize("found", [1.1, np.nan])
def test_an_inexact_answer_fails_its_step(importable, found):
    from gpu_checks.tolerance import excess, verdict

    exact, inexact = (excess(jnp.array([1.0, value]), np.ones(2), 1e-4) for value in (1.0, found))
    assert verdict({"a": exact})["status"] == "passed"
    assert verdict({"a": exact, "b": inexact})["status"] == "failed"
