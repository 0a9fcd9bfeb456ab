"""A user's own detector gets what ours get: calibration, JAX's transforms, devices, saving and the commands."""

import dataclasses
import json
import pickle
import re
import shutil
import sys
import threading
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, no_warnings
from latents import NAMES, draw
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import KernelDensity

import latent_ood as lo
from latent_ood.detectors import knn
from latent_ood.io.detector_folder import read_model

REFERENCE, HELD_OUT = draw(200, 1), draw(99, 2)
NEW = np.concatenate([draw(30, 3).features, draw(10, 4, known=False).features])


def fitted(method, reference=REFERENCE, **options):
    return lo.fit_detector(method, reference, calibration=HELD_OUT, alpha=0.1, **options)


def distances(rows, k=1, reference=REFERENCE):
    return np.sort(cdist(rows, reference.features))[:, k - 1]


class Nearest:
    """As in scikit-learn, with what only NumPy's arrays allow."""

    def __init__(self, k=1):
        self.k = k

    def fit(self, features):
        self.rows = features

    def score(self, features):
        features[:] *= 2
        return np.sort(cdist(features, 2 * self.rows))[:, self.k - 1] / 2


def jax_distances(rows, bank, k):
    return jnp.sort(jnp.linalg.norm(rows[:, None] - bank, axis=2))[:, k - 1]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    k: int = 1
    rows: jax.Array | None = None

    def fit(self, features):
        return dataclasses.replace(self, rows=jnp.asarray(features))

    def score(self, features):
        return jax_distances(features, self.rows, self.k)


class Bank(NamedTuple):
    rows: jax.Array
    k: int


@dataclasses.dataclass
class Fields:
    rows: jax.Array
    k: int


def fit_bank(reference, *, k=1):
    return Bank(reference.features, k)


def score_bank(state, inputs):
    return jax_distances(jnp.asarray(inputs), state.rows, state.k)


MODULE = ModuleType("bank")
MODULE.fit, MODULE.score = fit_bank, score_bank
IN_JAX = {
    "frozen": (Frozen(k=2), {}),
    "module": (MODULE, {"k": 2}),
    "namespace": (SimpleNamespace(fit=fit_bank, score=score_bank), {"k": 2}),
}
FORMS = {"instance": (Nearest(2), {}), "class": (Nearest, {"k": 2}), **IN_JAX}


@pytest.fixture(params=["host", "device"])
def placed(request, monkeypatch):
    if request.param == "host":
        return lambda rows: rows
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    return lambda rows: jax.device_put(rows, jax.devices()[1])


@no_warnings
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_calibrated_saved_and_pickled(form, placed, tmp_path):
    (method, options), new = FORMS[form], NEW.copy()
    detector = fitted(method, placed(REFERENCE), **options)
    detector.save(tmp_path)
    held_out, scores = distances(HELD_OUT.features, 2), distances(NEW, 2)
    for each in (detector, lo.load_detector(tmp_path, method=method), pickle.loads(pickle.dumps(detector))):
        found = each.decide(placed(new))
        assert type(found.score) is type(placed(new)) and each.threshold == pytest.approx(np.sort(held_out)[89])
        np.testing.assert_allclose(found.score, scores, rtol=1e-5)
        np.testing.assert_allclose(found.p_value, (1 + (held_out >= scores[:, None]).sum(1)) / 100, rtol=1e-6)
        assert found.is_outlier[30:].all() and each.discoveries(new, fdr=0.2)[30:].all()
    assert detector.score(placed(new[:0])).shape == (0,)
    np.testing.assert_array_equal(new, NEW)


def test_the_users_object_and_arrays_stay_their_own():
    method, rows = Nearest(), REFERENCE.features.copy()
    first, second = fitted(method, rows), fitted(method, draw(200, 7))
    assert vars(method) == {"k": 1} and first.method == "Nearest"
    method.k, rows[:] = 5, 0
    np.testing.assert_allclose(first.score(NEW), distances(NEW), rtol=1e-5)
    np.testing.assert_allclose(second.score(NEW), distances(NEW, 1, draw(200, 7)), rtol=1e-5)


@pytest.mark.parametrize(
    ("fit", "labelled", "expected"),
    [
        (lambda x, classes: SimpleNamespace(score=lambda x: np.full(len(x), len(set(classes)))), True, 4),
        (lambda x, y=(): SimpleNamespace(score=lambda x: np.full(len(x), len(set(y)))), True, 4),
        (lambda x, *, labels=(): SimpleNamespace(score=lambda x: np.full(len(x), len(set(labels)))), True, 4),
        (lambda x, y=(): SimpleNamespace(score=lambda x: np.full(len(x), len(set(y)))), False, 0),
        (lambda x, other=(): SimpleNamespace(score=lambda x: np.full(len(x), len(set(other)))), True, 0),
    ],
)
def test_fit_gets_labels_if_it_asks_for_them(fit, labelled, expected):
    method = SimpleNamespace(fit=fit, score=lambda x: None)
    assert fitted(method, REFERENCE if labelled else REFERENCE.features).score(NEW[:1]) == expected


def test_our_form_gets_the_whole_record(placed):
    energy = SimpleNamespace(fit=lambda _: None, score=lambda _, x: -jax.nn.logsumexp(x.need("logits"), 1))
    found, expected = (fitted(method, placed(REFERENCE)).decide(placed(NEW)) for method in (energy, "energy"))
    np.testing.assert_allclose(found[:2], expected[:2], rtol=1e-5)
    np.testing.assert_array_equal(found.predicted_class, expected.predicted_class)
    tree = SimpleNamespace(fit=lambda x: KDTree(np.asarray(x)), score=lambda tree, x: tree.query(np.asarray(x))[0])
    np.testing.assert_allclose(fitted(tree, placed(REFERENCE)).score(placed(NEW)), distances(NEW), rtol=1e-5)


def test_copies_are_held_out_together_and_classes_get_the_thresholds_that_ours_get():
    noisy = draw(500, 1).features.repeat(4, 0) + np.random.default_rng(0).normal(0, 0.01, (2000, NEW.shape[1]))
    with pytest.warns(UserWarning, match="near copies of"):
        assert lo.fit_detector(Nearest, noisy, alpha=0.05).is_outlier(draw(1000, 2)).mean() < 0.1
    own, ours = (lo.fit_detector(method, draw(600, 1), alpha=0.1, per_class=True, k=2) for method in (knn, "knn"))
    assert own.threshold == ours.threshold and list(own.threshold) == list(NAMES)
    np.testing.assert_array_equal(own.p_value(NEW), ours.p_value(NEW))


@pytest.mark.parametrize("form", IN_JAX)
def test_under_jit_vmap_and_grad(form):
    (method, options), traces = IN_JAX[form], []
    detectors = [fitted(method, draw(200, seed), **options) for seed in (1, 7)]
    expected = [distances(NEW, 2, draw(200, seed)) for seed in (1, 7)]
    decide = jax.jit(lambda detector, rows: traces.append(1) or detector.decide(rows)[:3])
    for detector, scores in zip(detectors, expected, strict=True):
        np.testing.assert_allclose(decide(detector, NEW), [scores, *detector.decide(NEW)[1:3]], rtol=1e-5)
    assert len(traces) == 1
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *detectors)
    np.testing.assert_allclose(jax.jit(jax.vmap(lambda x: x.score(NEW)))(stack), expected, rtol=1e-5)
    offsets = NEW - REFERENCE.features[np.argsort(cdist(NEW, REFERENCE.features))[:, 1]]
    slopes = jax.jit(jax.grad(lambda rows: detectors[0].score(rows).sum()))(NEW)
    np.testing.assert_allclose(slopes, offsets / expected[0][:, None], atol=1e-5)


def test_code_in_jax_never_leaves_the_device_and_other_code_says_that_it_must(monkeypatch):
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    only_jax = SimpleNamespace(
        fit=lambda x: x.features.at[0].get(), score=lambda first, x: x.features.at[:].subtract(first).sum(1)
    )
    rows = jax.device_put(NEW, jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows")))
    detector = lo.fit_detector(only_jax, jax.device_put(REFERENCE), calibration=jax.device_put(HELD_OUT))
    np.testing.assert_allclose(found := detector.score(rows), (NEW - REFERENCE.features[0]).sum(1), atol=1e-4)
    assert found.devices() == rows.devices()
    with pytest.raises(lo.InputError, match=r"Nearest.*outside jit"):
        jax.jit(fitted(Nearest).score)(NEW)


def test_a_sort_in_place_is_numpys_although_jax_could_trace_it(placed):
    def score(bank, inputs):
        squares = ((inputs.features[:, None] - bank.rows) ** 2).sum(2)
        squares.sort(axis=1)
        return squares[:, 0] ** 0.5

    detector = fitted(SimpleNamespace(fit=fit_bank, score=score), placed(REFERENCE))
    np.testing.assert_allclose(detector.score(placed(NEW)), distances(NEW), rtol=1e-5)


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"features": draw(600, 1).features}
    page = (ROOT / "docs/guides/own-detector.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    flags = names["detector"].is_outlier(NEW)
    assert flags[:30].mean() < 0.1 and flags[30:].mean() > 0.5


def test_a_name_of_ours_is_never_taken_for_ours(tmp_path):
    def named_knn(factor):
        return SimpleNamespace(name="knn", fit=fit_bank, score=lambda state, x: factor * score_bank(state, x))

    score, ours = jax.jit(lo.Detector.score), fitted("knn")
    np.testing.assert_allclose(score(ours, NEW), ours.score(NEW), rtol=1e-4)
    for factor in (1, 3):
        np.testing.assert_allclose(score(fitted(named_knn(factor)), NEW), factor * distances(NEW), rtol=1e-5)
    fitted(named_knn(1)).save(tmp_path / "own")
    ours.save(tmp_path / "ours")
    assert lo.load_detector(tmp_path / "own", named_knn(1)).method == "knn"
    for name, method, message in (
        ("own", None, "your own knn"),
        ("own", "knn", "fails"),
        ("ours", MODULE, "built-in"),
    ):
        with pytest.raises(lo.InputError, match=message):
            lo.load_detector(tmp_path / name, method)


@pytest.mark.parametrize(
    "state",
    [
        None,
        np.arange(3.0),
        {"$array": 1, np.str_("b"): np.float32(2), 3: [np.inf, "x", NAMES], (1, 2): (True, np.int8(1), jnp.ones(2))},
        Bank(np.ones(2), 3),
        [Fields(np.ones(2), 3)],
    ],
)
def test_a_state_comes_back_with_its_values_and_their_types(state, tmp_path):
    seen = []
    method = SimpleNamespace(fit=lambda _: state, score=lambda state, x: seen.append(state) or x.features[:, 0])
    fitted(method).save(tmp_path)
    lo.load_detector(tmp_path, method).score(NEW)
    assert repr(seen[-1]) == repr(state).replace("Bank", "Record").replace("Fields", "namespace")
    assert {path.suffix for path in tmp_path.rglob("[!.]*.*")} == {".json", ".npz"}


class Forest:
    def fit(self, features):
        self.forest = IsolationForest(n_estimators=5, random_state=0).fit(features)

    def score(self, features):
        return -self.forest.score_samples(features)


class Closure(Nearest):
    def fit(self, features):
        self.measure = lambda rows: cdist(rows, features).min(1)

    def score(self, features):
        return self.measure(features)


class Active(Bank):
    def measure(self, rows):
        return cdist(rows, self.rows).min(1)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Forest, "holds IsolationForest"),
        (Closure, "no attribute 'measure'"),
        (SimpleNamespace(fit=lambda x: Active(x.features, 1), score=lambda s, x: s.measure(x)), "attribute 'measure'"),
        (SimpleNamespace(fit=lambda _: [np.sum], score=lambda s, x: s[0](x.features, 1)), "only arrays and plain"),
        (SimpleNamespace(fit=lambda _: np.array([{}]), score=lambda _, x: x.features[:, 0]), "only arrays and plain"),
    ],
)
def test_what_would_not_come_back_is_refused_with_nothing_written(method, message, tmp_path):
    with pytest.raises(lo.InputError, match=f"cannot be saved.*{message}"):
        fitted(method).save(tmp_path / "detector")
    assert not list(tmp_path.iterdir())


def test_stored_attributes_come_back_and_edited_code_is_refused(tmp_path):
    class Edited(Nearest):
        def score(self, features):
            return 1.01 * super().score(features)

    fitted(Nearest(k=3)).save(tmp_path)
    np.testing.assert_allclose(lo.load_detector(tmp_path, Nearest(k=1)).score(NEW), distances(NEW, 3), rtol=1e-5)
    for method, message in ((Edited, "other scores"), (Forest, "fails"), (MODULE, "fails")):
        with pytest.raises(lo.InputError, match=f"not the Nearest.*{message}"):
            lo.load_detector(tmp_path, method)


def test_loading_runs_nothing_that_the_folder_names(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("trap", f"{tmp_path}/trap.py:Trap"):
        fitted(SimpleNamespace(name=name, fit=fit_bank, score=score_bank)).save(tmp_path / "detector")
        with pytest.raises(lo.InputError, match="give method="):
            lo.load_detector(tmp_path / "detector")
        assert lo.load_detector(tmp_path / "detector", MODULE).method == name and "trap" not in sys.modules
    assert json.loads((tmp_path / "detector/detector.json").read_text())["format_version"] == 3


def test_its_model_opens_without_its_code(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/workdir_2_shift.zip", tmp_path / "run")
    model, images = lo.load_model(tmp_path / "run"), np.random.default_rng(0).integers(256, size=(40, 32, 32))
    lo.fit_detector(Nearest, model.embed(images.astype(np.uint8)), alpha=0.1).save(tmp_path / "detector")
    assert lo.load_model(tmp_path / "detector").classes == model.classes
    np.testing.assert_equal(read_model(tmp_path / "detector").arrays, jax.device_get(model.packed.arrays))


def scoring(score):
    return SimpleNamespace(fit=lambda x: None, score=score)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (KernelDensity(), {}, r"each of 99 rows, not float64 of shape \[\].*score_samples"),
        (scoring(lambda x: x[:, :1]), {}, r"shape \[99, 1\]"),
        (scoring(lambda x: None), {}, "not object"),
        (scoring(lambda x: np.where(np.arange(len(x)) == 7, np.nan, 0)), {}, "row 7 gets NaN or infinity"),
        (scoring(lambda: 0), {}, r"must require \(features\) or \(state, inputs\)"),
        (IsolationForest(), {}, "IsolationForest has no score"),
        (None, {}, "no fit and no score"),
        (Nearest(threading.Lock()), {}, "cannot be copied"),
        (Nearest, {"kk": 2}, "options for Nearest.*'kk'"),
        (Nearest(), {"k": 2}, "options for Nearest.*'k'"),
        (MODULE, {"kk": 2}, "options for bank.*'kk'"),
        (SimpleNamespace(fit=lambda x, y: None, score=lambda x: x), {}, "needs labels"),
    ],
)
def test_bad_methods(method, options, message, placed):
    with pytest.raises(lo.InputError, match=message):
        fitted(method, placed(REFERENCE.features), **options)


SOURCE = """
from scipy.spatial.distance import cdist

class Mine:
    def __init__(self, k=1):
        self.k = k

    def fit(self, features):
        self.rows = features

    def score(self, features):
        found = cdist(features, self.rows)
        found.sort()
        return found[:, self.k - 1]
"""


def test_from_the_command_line(command, refusal, tmp_path):
    for name, rows in {"reference": REFERENCE.features, "held_out": HELD_OUT.features, "new": NEW}.items():
        np.save(tmp_path / name, rows)
    (tmp_path / "mine.py").write_text(SOURCE)
    method, files = f"--method={tmp_path}/mine.py:Mine", [f"--reference={tmp_path}/reference.npy"]
    files += [f"--calibration={tmp_path}/held_out.npy", f"--out={tmp_path}/detector"]
    assert "Mine: threshold" in command("detect", "fit", *files, method, "--k=2").stdout
    score = ["detect", "score", f"--detector={tmp_path}/detector", f"--input={tmp_path}/new.npy"]
    command(*score, method, f"--out={tmp_path}/scores.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv").score, distances(NEW, 2), rtol=1e-5)

    score.append(f"--out={tmp_path}/other.csv")
    assert "--method=FILE.py:NAME" in refusal(*score) and "does not define Minex" in refusal(*score, f"{method}x")
    (tmp_path / "mine.py").write_text(SOURCE.replace("self.k - 1", "self.k"))
    assert "other scores" in refusal(*score, method) and not (tmp_path / "other.csv").exists()
