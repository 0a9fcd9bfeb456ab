"""What a user can bring from a config file: the examples, and modules, losses and optimizers of other kinds."""

import re
import shlex
import shutil
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from conftest import ROOT
from trees import TINY, flags, write_scenes

import latent_ood as lo
from latent_ood import plugins
from latent_ood.cluster import Cluster
from latent_ood.experiment import jobs, scoring
from latent_ood.experiment.recipes import build_recipe, program_digest
from latent_ood.settings import finalize, load_config
from latent_ood.studies import find_study
from latent_ood.training import checkpoints
from latent_ood.training.loop import train_seeds
from latent_ood.training.step import Examples, initial_state, train_step
from latent_ood.workdir import Workdir

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
IMAGES = np.random.default_rng(0).uniform(-1, 1, (8, 16, 16, 3)).astype(np.float32)
BATCH = Examples(IMAGES, np.arange(8, dtype=np.int32) % 3, np.ones(8, np.float32))


class Kitchen(nn.Module):
    """BatchNorm, dropout, a stream and a collection of its own, a sown value, and a field that has no hash."""

    num_classes: int
    widths: list
    slope: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(self.widths[0], kernel_init=nn.with_partitioning(nn.initializers.lecun_normal(), (None, None)))(
            x.reshape(len(x), -1)
        )
        centre = self.variable("memory", "centre", lambda: x.mean(0) * 0)
        if train:
            centre.value = centre.value + 1
            x += 0.01 * jax.random.normal(self.make_rng("noise"), x.shape)
        x = nn.leaky_relu(nn.BatchNorm(not train, momentum=0.5)(x), self.slope)
        self.sow("losses", "size", x.mean())
        x = nn.Dropout(0.2, deterministic=not train)(x)
        return x, nn.Dense(self.num_classes, name="last")(x)


class Plain(nn.Module):
    """No `train`, no count of classes, no linear last layer, and a part that is made outside it."""

    body: nn.Module

    def setup(self):
        self.out = nn.Dense(3)

    def __call__(self, x):
        features = self.body(x.reshape(len(x), -1))
        return lo.Embedding(features, 3 * jnp.tanh(self.out(features)))


class Flagged(nn.Module):
    @nn.compact
    def __call__(self, x, fitting=True):
        x = nn.BatchNorm(not fitting)(x.mean((1, 2)))
        return x, nn.Dense(3)(x)


class Necked(nn.Module):
    """Its mode is a field, its names hold slashes, and only training shows that it has no linear head."""

    stages: tuple = ((8, 1),)
    activation: object = nn.relu
    limit: float | None = 0.1
    train: bool = True

    @nn.compact
    def __call__(self, x):
        x = nn.SpectralNorm(nn.Dense(self.stages[0][0]))(x.reshape(len(x), -1), update_stats=self.train)
        x = jnp.clip(self.activation(x), max=self.limit)
        return x, nn.Dense(3)(nn.BatchNorm(not self.train, momentum=0.5)(x))


class Unusual(nn.Module):
    """Flax's idiom for a mode in two places, bfloat16 weights, a tuple as state, and a layer for training alone."""

    deterministic: bool | None = None

    @nn.compact
    def __call__(self, x, deterministic=None):
        testing = nn.merge_param("deterministic", self.deterministic, deterministic)
        pair = self.variable("memory", "pair", lambda: (jnp.zeros(()), jnp.ones(())))
        x = nn.relu(nn.Dense(8, param_dtype=jnp.bfloat16)(x.reshape(len(x), -1))) * pair.value[1]
        logits = nn.Dense(3, param_dtype=jnp.bfloat16)(x)
        return x.at[:, 0].set(0), logits, {} if testing else {"projected": nn.Dense(2)(x)}


class Inverting:
    def fit(self, features):
        self.precision = np.linalg.inv(np.cov(features.T))

    def score(self, features):
        return (features @ self.precision * features).sum(1)


KITCHEN = partial(Kitchen, widths=[12])


def config_with(base=f"{ROOT}/examples/own_data.py", **values):
    return finalize(load_config(base), {key.replace("__", "."): x for key, x in values.items()})


def run(config, folder):
    jobs.train(find_study(config.study), config, Workdir(folder), Cluster())
    return pd.read_csv(folder / "results.csv")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_runs_as_its_docstring_says(example, command, tmp_path):
    [line] = re.findall(r"latent-ood train (.*)", example.read_text())
    words = shlex.split(line.replace("examples/", f"{ROOT}/examples/").replace("runs/", f"{tmp_path}/"))
    is_demo = load_config(str(example)).study == "shift"
    small = TINY | {"train.epochs": 6, "analysis.k": 1} if is_demo else {"model.width": 4}
    output = command("train", *words, *flags(small)).stdout
    results = pd.read_csv(tmp_path / example.stem / "results.csv")
    accuracy = results.query("metric == 'accuracy' and dataset in ('source_clean', 'test')").value
    assert len(accuracy) == 2 and accuracy.min() > (0.15 if is_demo else 0.8) and "report: " in output
    assert ("NearestMean" in output) == (example.stem == "own_detector")
    module = f"{example}:Mixer" if example.stem == "own_model" else None
    model = lo.load_model(tmp_path / example.stem, seed=1, module=module)
    assert model.embed(np.zeros((1, 16, 16), np.uint8)).logits.shape == (1, 10 if is_demo else 3)


def test_a_step_is_what_plain_flax_and_optax_give():
    def loss(outputs, labels, progress):
        return (
            jnp.square(outputs.features).mean()
            + optax.softmax_cross_entropy_with_integer_labels(outputs.logits, labels).mean()
        )

    module = Plain(nn.Dense(5))
    config = config_with(
        model__module=module,
        train__loss=loss,
        train__optimizer=optax.lion,
        train__schedule=optax.constant_schedule(0.02),
        train__augment=lambda key, image: -image,
    )
    recipe = build_recipe(config, 3, "", None)
    state = initial_state(recipe, 0, BATCH)
    params = state.variables["params"]
    grads = jax.grad(lambda params: loss(module.apply({"params": params}, -IMAGES), BATCH.labels, 0))(params)
    expected = optax.apply_updates(params, optax.lion(0.02).update(grads, optax.lion(0.02).init(params), params)[0])
    found = train_step(recipe, 8, state, BATCH)[0].variables
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), found, {"params": expected})


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.01),
        partial(optax.noisy_sgd, key=0),
        optax.MultiSteps(optax.adam(0.01), 3),
        lambda rate: optax.chain(optax.adam(rate), optax.contrib.reduce_on_plateau()),
    ],
    ids=["no state", "a key", "no tuple", "takes the loss"],
)
@pytest.mark.slow
def test_any_collections_and_optimizer_resume_exactly(optimizer, tmp_path):
    config = config_with(model__module=KITCHEN, train__optimizer=optimizer, train__epochs=2, train__batch_size=4)
    train = partial(train_seeds, build_recipe(config, 3, "", None), BATCH, [0, 1], lambda x: tmp_path / str(x))
    whole = train(lambda seed: tmp_path / "log", checkpoint_seconds=0)
    for seed in "01":
        shutil.rmtree(tmp_path / seed / "2")
    assert checkpoints.saved_epochs(tmp_path / "1") == [1]
    jax.tree.map(np.testing.assert_array_equal, train(lambda seed: tmp_path / "log"), whole)
    assert whole[0].keys() == {"params", "batch_stats", "memory"} and (whole[0]["memory"]["centre"] == 4).all()


def test_flaxs_batch_norm_keeps_its_own_momentum():
    recipe = build_recipe(config_with(model__module=KITCHEN), 3, "", None)
    state = initial_state(recipe, 0, BATCH)
    dense = state.variables["params"]["Dense_0"]
    mean = train_step(recipe, 8, state, BATCH)[0].variables["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(mean, 0.5 * (IMAGES.reshape(8, -1) @ dense["kernel"]).mean(0), atol=0.01)


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    config = config_with(model__module=KITCHEN, model__module__slope="0.3")
    run(config, folder := tmp_path_factory.mktemp("kitchen"))
    return config, folder


def test_a_model_loads_only_with_its_module_and_keeps_its_arguments(kitchen, tmp_path):
    for module, message in ((None, "your own Kitchen: name it"), (Plain, "Kitchen, not Plain")):
        with pytest.raises(lo.InputError, match=message):
            lo.load_model(kitchen[1], module=module)
    model = lo.load_model(kitchen[1], module=Kitchen)
    features, logits = Kitchen(3, [12], 0.3).apply(model.variables, IMAGES, False)
    record = model.embed(IMAGES)
    np.testing.assert_allclose(record.features, features, atol=1e-5)
    np.testing.assert_allclose(record.head(record.features), logits, atol=1e-5)
    np.testing.assert_allclose(
        jax.jit(lo.load_model(kitchen[1], module=Kitchen).embed)(IMAGES).logits, logits, atol=1e-5
    )

    lo.fit_detector("knn", record[:4], calibration=record[4:], alpha=0.5).save(tmp_path)
    np.testing.assert_array_equal(lo.load_model(tmp_path, module=Kitchen).embed(IMAGES).features, record.features)

    class Edited(Kitchen):
        def __call__(self, x, train):
            return super().__call__(2 * x, train)

    Edited.__name__ = "Kitchen"
    with pytest.raises(lo.InputError, match="has changed since"):
        lo.load_model(tmp_path, module=Edited)


@pytest.mark.slow
def test_seeds_are_scored_on_the_devices_in_turn_and_give_the_same(kitchen, tmp_path, monkeypatch):
    config, folder = kitchen
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    places, real = [], scoring.score
    monkeypatch.setattr(scoring, "score", lambda *x: places.append(x[2]["test"].features.device) or real(*x))
    shutil.copytree(folder, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    found = run(
        finalize(config, {"analysis.detectors": "knn", "num_seeds": 5, "run.seeds_per_device": 2}), tmp_path / "run"
    )
    assert [place.id for place in places] == [0, 1, 2, 0, 1]
    both = found.merge(pd.read_csv(folder / "results.csv"), on=found.columns[:-1].tolist())
    assert len(both) == (found.seed < 2).sum()
    np.testing.assert_allclose(both.value_x, both.value_y, atol=5e-3)


def test_detectors_that_do_not_suit_a_module_are_named(tmp_path):
    results = run(config_with(model__module=Plain(nn.Dense(5)), num_seeds=1), tmp_path)
    assert {"knn", "energy"} <= set(results.method) and not {"vim", "react", "layered_knn"} & set(results.method)
    assert "vim is left out" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_detector_that_fails_after_training_costs_only_its_own_figures_and_arguments_come_back(tmp_path):
    module = Necked(((9, 1),), nn.tanh, None)
    results = run(config_with(model__module=module, num_seeds=1), folder := tmp_path / "run")
    assert {"knn", "energy"} <= set(results.method) and "vim" not in set(results.method)
    assert "Seed 0 is left out of vim" in (folder / "report.html").read_text("utf-8")
    with pytest.raises(lo.InputError, match="with all its arguments"):
        lo.load_model(folder, module=Necked)
    record = lo.load_model(folder, module=partial(Necked, activation=nn.tanh)).embed(IMAGES)
    assert record.features.shape == (8, 9) and record.features.max() > 0.1
    lo.fit_detector("knn", record[:4], calibration=record[4:], alpha=0.5).save(tmp_path / "detector")
    np.testing.assert_array_equal(
        lo.load_model(tmp_path / "detector", module=module).embed(IMAGES).logits, record.logits
    )


@pytest.mark.slow
def test_an_unusual_module_and_a_detector_that_raises_on_its_dead_unit(tmp_path):
    config = config_with(model__module=Unusual, analysis__detectors=("msp", Inverting()), num_seeds=1)
    results = run(config, folder := tmp_path / "run")
    assert set(results.method.dropna()) == {"msp"}
    assert re.search("left out of Inverting: it fails at .*LinAlgError", (folder / "report.html").read_text("utf-8"))
    model = lo.load_model(folder, module=Unusual)
    assert model.variables["params"]["Dense_2"]["kernel"].shape == (8, 2)
    record = model.embed(IMAGES)
    lo.fit_detector("msp", record[:4], calibration=record[4:], alpha=0.5).save(tmp_path / "detector")
    found = lo.load_model(tmp_path / "detector", module=Unusual).embed(IMAGES)
    np.testing.assert_allclose(found.logits, record.logits, atol=1e-5)


def test_large_constants_are_part_of_the_code():
    assert len({program_digest(lambda x, k=k: x + np.arange(1000.0) * k, 1.0) for k in (1, 1, 2)}) == 2


@pytest.mark.slow
def test_own_module_and_detector_in_the_open_set_study(tmp_path):
    colors = {"beach": (200, 40, 40), "golfcourse": (40, 40, 200), "river": (40, 200, 40)}
    detector = plugins.named_code(f"{ROOT}/examples/own_detector.py:NearestMean")
    config = config_with(
        "ucm:1",
        data__root=str(write_scenes(tmp_path / "data", colors, 20)),
        data__known="beach,golfcourse",
        data__unknown="river",
        data__outliers="()",
        data__size=16,
        model__module=KITCHEN,
        model__weights="none",
        methods=("subspace", detector),
        num_seeds=1,
    )
    results = run(config, tmp_path / "run").query("metric == 'auroc'")
    assert results.method.tolist() == ["subspace", "NearestMean"] and results.value.min() > 0.9
    assert 0 <= lo.load_model(tmp_path / "run", module=Kitchen).embed(IMAGES).logits.min() <= 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model__module": Kitchen(4, [12])}, "3 logits"),
        ({"model__module": nn.Dense(3)}, "must return .features, logits."),
        ({"model__module": lambda: 3}, "must be a flax.linen module"),
        ({"model__module": Flagged}, "when it is not training; it must take its mode as one of train"),
        ({"model__module": Kitchen}, "given only `num_classes`, fails.*widths"),
        (
            {"model__module": KITCHEN, "train__loss": lambda *_: 1 / 0},
            r"train.loss.* at .*test_plugins.py:\d+: ZeroDiv",
        ),
        ({"model__module": KITCHEN, "train__augment": lambda key, x: x[2:]}, "must keep an image's shape"),
        ({"model__module": KITCHEN, "train__augment": lambda key, x: x * np.random.rand()}, "outside JAX"),
        ({"model__module": KITCHEN, "train__schedule": optax.cosine_onecycle_schedule}, "named learning_rate and"),
        ({"model__module": "Net"}, "FILE.py:NAME"),
        ({"model__module": KITCHEN, "model__module__slop": "1"}, "no argument of Kitchen; it has .*slope"),
        ({"model__module": KITCHEN, "train__dtype": "bfloat16"}, "needs a field `dtype`"),
        ({"model__module": KITCHEN, "analysis__detectors": "layered_knn"}, "layered_knn does not suit"),
        ({"model__module": KITCHEN, "train__loss": lambda outputs, *_: outputs.logits}, "one for each of 64 images"),
        ({"model__module": KITCHEN, "analysis__detectors": (object(),)}, "fit"),
    ],
)
def test_bad_code_is_refused_before_anything_is_written(values, message, tmp_path):
    with pytest.raises(lo.InputError, match=message):
        run(config_with(**values), tmp_path / "run")
    assert not (tmp_path / "run").exists()


CONFIG = """
import pathlib, sys
import flax.linen as nn
sys.path.append({examples!r})
import own_data

pathlib.Path(__file__).with_suffix(".ran").touch()

def activation(x):
    return nn.relu(x)

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = activation(nn.Dense(16)(x.reshape(len(x), -1)))
        return x, nn.Dense(3)(x), dict()

def get_config():
    config = own_data.get_config()
    config.model.module, config.analysis.detectors = Net, ("knn",)
    return config
"""


def test_a_workdir_runs_no_code_unasked_and_is_bound_to_what_the_code_computes(tmp_path, command, refusal):
    file, source = tmp_path / "mine.py", CONFIG.format(examples=str(ROOT / "examples"))
    file.write_text(source)
    arguments = [f"--workdir={tmp_path}/run", f"--config={file}"]
    command("train", *arguments)
    file.with_suffix(".ran").unlink()
    assert "give its --config" in refusal("evaluate", arguments[0])
    assert not file.with_suffix(".ran").exists() and "mine.py" not in (tmp_path / "run/config.json").read_text()

    file.write_text(source.replace("nn.relu(x)", "nn.gelu(x)"))
    assert "computes something else" in refusal("train", *arguments)
    file.write_text(source.replace("dict()", "dict(half=x[:, :8])  # only more outputs"))
    assert (
        "layers=half" in command("evaluate", *arguments, "--config.analysis.detectors=layered_knn:layers=half").stdout
    )

    images = write_scenes(tmp_path / "images", {"a": (9, 9, 9)}, 30)
    fit = ["fit", f"--reference={images}", f"--model={tmp_path}/run", f"--out={tmp_path}/detector", "--alpha=0.2"]
    score = ["score", f"--detector={tmp_path}/detector", f"--input={images}", f"--out={tmp_path}/scores.csv"]
    for words in (fit, score):
        assert "--module=FILE.py:NAME" in refusal("detect", *words)
        command("detect", *words, f"--module={file}:Net")
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 30
