"""Published transformers, the preprocessing that a model's files state, and fine-tuning. All weights are random."""

import json
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, lowered_for_cuda
from flax import linen as nn
from PIL import Image
from safetensors.numpy import load_file, save_file
from test_resnet50 import assert_close
from transformer_reference import forward, normalized
from trees import flags, write_scenes
from weights import MEAN, TRANSFORMERS, write_transformer, write_weights

import latent_ood as lo
from latent_ood.data.ucmerced import SETTINGS
from latent_ood.experiment.runner import Experiment
from latent_ood.io.images import PhotoPreprocessing
from latent_ood.models.catalogue import BACKBONES
from latent_ood.models.inference import Runner
from latent_ood.screening.images import DEFAULT_MODEL
from latent_ood.settings import finalize, load_config
from latent_ood.studies.benchmark import study
from latent_ood.workdir import Workdir

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(-1, 1, (3, 32, 32, 3)).astype(np.float32)
PIXELS = RNG.integers(256, size=(12, 45, 59, 3), dtype=np.uint8)


def change(file, **values):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return lo.load_model(write_transformer(tmp_path_factory.mktemp("vit"), "vit"))


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_a_transformer_matches_an_independent_forward_pass(tmp_path, kind):
    record = lo.load_model(write_transformer(tmp_path, kind)).embed(IMAGES)
    for name, expected in (found := forward(kind, normalized(IMAGES))).items():
        assert_close(record.need(name), expected, 1e-5)
    assert {x is None for x in (record.logits, record.head, record.classes)} == {"logits" not in found}


@pytest.mark.parametrize("size", [16, 52])
def test_positions_are_fitted_to_another_size(vit, size):
    images = RNG.uniform(-1, 1, (1, size, size, 3)).astype(np.float32)
    found = Runner(vit.network, vit.variables)(images).features
    assert_close(found, forward("vit", normalized(images))["features"], 1e-5)


@pytest.mark.parametrize(
    ("name", "millions"), [("resnet34", 21.797672), ("resnet101", 44.549160), ("resnet152", 60.192808)]
)
def test_resnets_have_torchvisions_sizes(name, millions):
    params = jax.eval_shape(BACKBONES[name](1000).init, jax.random.key(0), IMAGES)["params"]
    assert sum(x.size for x in jax.tree.leaves(params)) == round(millions * 1e6)


_CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "crop_pct": 0.9, "resample": 3}
_BIT = {"image_processor_type": "BitImageProcessorFast", "size": {"shortest_edge": 36}, "crop_size": 32}
_TIMM = {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic"}


@pytest.mark.parametrize(
    ("file", "stated", "shape", "corner", "resample"),
    [
        ("preprocessor_config", _CONVNEXT, (45, 35), (6, 1), 3),
        ("preprocessor_config", _BIT, (47, 36), (7, 2), 3),
        ("preprocessor_config", {"image_processor_type": "ViTImageProcessor", "size": 32}, (32, 32), (0, 0), 2),
        ("config", {"pretrained_cfg": _TIMM}, (45, 35), (6, 2), 3),
        (
            "config",
            {"pretrained_cfg": _TIMM | {"crop_mode": "squash", "interpolation": "bilinear"}},
            (35, 35),
            (2, 2),
            2,
        ),
    ],
)
def test_images_are_resized_and_cropped_as_the_files_say(tmp_path, file, stated, shape, corner, resample):
    change(write_weights(tmp_path) / f"{file}.json", **stated)
    prepare, (left, top) = lo.load_model(tmp_path).preprocessing, corner
    expected = np.asarray(Image.fromarray(PIXELS[0]).resize(shape, resample).crop((left, top, left + 32, top + 32)))
    for pixels in (PIXELS[0], PIXELS[0] / np.float32(255), PIXELS[0] * np.uint16(257)):
        np.testing.assert_allclose(127.5 * (prepare(pixels, "") + 1), expected, atol=1e-3)
    traced = 127.5 * (jax.jit(lambda x: prepare(x, ""))(PIXELS[0]) + 1)
    assert np.abs(traced - expected).max() < 1.001 and np.abs(traced - expected).mean() < 0.02  # at ties


def test_deep_pixels_are_not_rounded_to_eight_bits(vit):
    pixels = RNG.integers(100, size=(45, 59), dtype=np.uint16)
    for prepared in (vit.preprocessing(pixels, ""), jax.jit(lambda x: vit.preprocessing(x, ""))(pixels)):
        assert 65535 * (prepared.mean() + 1) / 2 == pytest.approx(pixels.mean(), abs=2)


def test_stored_pixels_to_features_is_one_program_with_a_gradient(vit):
    def features(pixels):
        return vit.embed(pixels, value_range=(0, 1)).features

    pixels = PIXELS[:2] / np.float32(255)
    lowered_for_cuda(features, pixels)
    assert_close(jax.jit(features)(pixels), vit.embed(PIXELS[:2]).features, 2e-3)
    assert np.abs(jax.jit(jax.grad(lambda x: features(x)[0, 0]))(pixels)[0]).max() > 1e-4


@pytest.mark.parametrize(
    ("stated", "mean", "std"),
    [({"do_normalize": False}, 0, 1), ({"do_rescale": False, "image_mean": 127.5, "image_std": [51] * 3}, 0.5, 0.2)],
)
def test_other_scalings_become_a_mean_and_deviation(tmp_path, stated, mean, std):
    change(write_weights(tmp_path) / "preprocessor_config.json", **stated)
    network = lo.load_model(tmp_path).network
    assert (*network.mean, *network.std) == pytest.approx([mean] * 3 + [std] * 3)


def test_class_names_come_from_either_layout(tmp_path, vit):
    change(write_weights(tmp_path) / "config.json", label_names=list("vwxyz"))
    assert lo.load_model(tmp_path).classes == tuple("vwxyz") and vit.classes == tuple("abcde")


def test_half_precision_weights_are_read(tmp_path, vit):
    file = write_transformer(tmp_path, "vit") / "model.safetensors"
    save_file({name: x.astype(jax.numpy.bfloat16) for name, x in load_file(file).items()}, file)
    assert_close(lo.load_model(tmp_path).embed(IMAGES).features, vit.embed(IMAGES).features, 3e-2)


@pytest.mark.parametrize(
    ("kind", "file", "stated", "message"),
    [
        ("vit", "config", {"model_type": "deit"}, "model_type is 'deit'"),
        ("vit", "config", {"hidden_act": "quick_gelu"}, "quick_gelu"),
        ("vit", "config", {"num_attention_heads": 5}, "attention heads"),
        ("vit", "config", {"layer_norm_eps": None}, "absent or odd"),
        ("dinov2", "config", {"model_type": "dinov2_with_registers"}, "dinov2_with_registers"),
        ("timm_vit", "config", {"global_pool": "avg"}, "global_pool"),
        ("timm_vit", "config", {"architecture": "vit_base_patch16_clip_224"}, "clip_224"),
        ("timm_dinov2", "config", {"architecture": "vit_small_patch14_reg4_dinov2"}, "reg4"),
        ("timm_vit", "config", {"pretrained_cfg": _TIMM | {"crop_mode": "border"}}, "border"),
        ("timm_vit", "config", {"pretrained_cfg": _TIMM | {"input_size": [3, 32, 64]}}, "input_size"),
        ("timm_vit", "config", {"pretrained_cfg": _TIMM | {"interpolation": "nearest"}}, "nearest"),
        ("vit", "preprocessor_config", {"image_processor_type": "OwnImageProcessor"}, "OwnImageProcessor"),
        ("vit", "preprocessor_config", {"do_center_crop": False}, "do_center_crop"),
        ("vit", "preprocessor_config", {"crop_size": 64}, "crop_size"),
        ("vit", "preprocessor_config", {"image_std": [0, 1, 1]}, "image_std"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, kind, file, stated, message):
    change(write_transformer(tmp_path, kind) / f"{file}.json", **stated)
    with pytest.raises(lo.InputError, match=message):
        lo.load_model(tmp_path)


def test_a_transformer_needs_its_config_and_no_other_tensors(tmp_path):
    file = write_transformer(tmp_path, "timm_vit") / "model.safetensors"
    save_file(load_file(file) | {"norm_pre.weight": np.ones(12, np.float32)}, file)
    with pytest.raises(lo.InputError, match="norm_pre"):
        lo.load_model(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(lo.InputError, match=r"needs its config\.json"):
        lo.load_model(tmp_path)


def test_a_detector_keeps_its_model_and_preprocessing(tmp_path):
    (folder := tmp_path / "weights").mkdir()
    record = lo.load_model(write_transformer(folder, "dinov2")).embed(PIXELS)
    lo.fit_detector("knn", record[:6], calibration=record[6:], alpha=0.5).save(tmp_path / "detector")
    shutil.rmtree(folder)
    again = lo.load_model(tmp_path / "detector")
    assert again.preprocessing != PhotoPreprocessing(32)
    np.testing.assert_array_equal(again.embed(PIXELS).features, record.features)
    with pytest.raises(lo.InputError, match="no head"):
        again.embed(PIXELS, perturbed=True)


def test_perturbed_features_match_finite_differences(vit):
    image = normalized(IMAGES[2:])
    best = forward("vit", image)["logits"].argmax()
    steps = 1e-6 * np.eye(image.size, dtype=np.float32).reshape(-1, *image.shape[1:])
    slopes = forward("vit", image + steps)["logits"][:, best] - forward("vit", image)["logits"][0, best]
    assert np.abs(slopes).min() > 2e-13  # or rounding would decide a sign
    moves = 0.5 * np.sign(slopes) * (np.abs(slopes).argsort().argsort() < int(0.05 * image.size))
    expected = forward("vit", image + moves.reshape(image.shape))["features"]
    record = vit.embed(IMAGES, perturbed=True)
    assert_close(record.layers["perturbed"][2:], expected)
    assert np.abs(record.features[2:] - expected).max() > 0.01 and "perturbed" not in vit.embed(IMAGES).layers


def test_a_backbone_is_not_silently_replaced_by_the_weights():
    with pytest.raises(lo.InputError, match=r"model\.weights must be none"):
        finalize(load_config("ucm:1"), {"model.backbone": "resnet18"})


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root / "known", {"beach": (200, 40, 40), "forest": (40, 200, 40)}, 40)
    write_scenes(root / "new", {"river": (40, 40, 200)}, 20)
    return root


def test_the_open_set_study_fine_tunes_a_transformers_last_block(scenes, tmp_path, command):
    (weights := tmp_path / "tiny").mkdir()
    own = {"data.root": scenes, "data.known": "beach,forest", "data.unknown": "river", "data.outliers": "()"}
    own |= {"data.size": 40, "model.weights": write_transformer(weights, "dinov2"), "model.frozen_blocks": 3}
    own |= {"methods": "best,auto,adascale", "num_seeds": 1, "model.views": 2, "analysis.resamples": 100}
    command("train", "--config=ucm_cpu:1", f"--workdir={tmp_path}/run", *flags(own))
    assert "1 seed of tiny, 5 epochs" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    results = pd.read_csv(tmp_path / "run/results.csv").set_index(["method", "metric"]).sort_index().value
    assert min(results[name, "auroc_mean"].item() for name in ("best", "auto")) > 0.9

    start = lo.load_model(weights).variables["params"]["block3"]["fc1"]["kernel"]
    shutil.rmtree(weights)
    model = lo.load_model(tmp_path / "run", network="softmax")
    assert model.variables["params"].keys() == {"block3", "norm", "head"} and model.network.mean == tuple(MEAN)
    assert 0 < np.abs(model.variables["params"]["block3"]["fc1"]["kernel"] - start).max() < 0.3
    found, cached = model.embed(scenes / "new", perturbed=True), tmp_path / "run/cache/softmax/seed_0"
    assert_close(found.features, np.load(cached / "unknown.npz")["features"], 5e-3)
    # The study keeps images in half precision, which may change the few values that move.
    perturbed = np.load(cached / "perturbed/unknown.npz")["features"]
    assert np.abs(found.layers["perturbed"] - perturbed).mean() < 0.3 * np.abs(found.features - perturbed).mean()

    lo.fit_detector("adascale", found[:10], calibration=found[10:], alpha=0.5).save(tmp_path / "detector")
    again = lo.load_model(tmp_path / "detector").embed(scenes / "new")
    np.testing.assert_array_equal(again.layers["perturbed"], found.layers["perturbed"])


@pytest.mark.parametrize("kind", ["vit", "basic_resnet"])
def test_the_benchmark_study_fine_tunes_a_whole_network(scenes, tmp_path, command, kind):
    weights = write_transformer(tmp_path, kind) if kind == "vit" else write_weights(tmp_path, "transformers", False)
    own = {"data.train": scenes / "known", "data.near.river": scenes / "new", "model.weights": weights}
    own |= {"analysis.detectors": "knn", "analysis.alpha": 0.2, "num_seeds": 1, "train.epochs": 2}
    own |= {"train.dtype": "bfloat16"} if kind == "vit" else {"model.head": "cosine"}
    command("train", "--config=benchmark", f"--workdir={tmp_path}/run", *flags(own))
    model = lo.load_model(tmp_path / "run")
    before, after = (jax.tree.leaves(each.variables["params"]["stem"]) for each in (model.pretrained, model))
    assert all(0 < np.abs(x - y).max() < 0.01 for x, y in zip(before, after, strict=True))
    results = pd.read_csv(tmp_path / "run/results.csv")
    assert results.query("dataset == 'river' and metric == 'auroc'").value.item() > 0.9


def test_images_with_no_model_get_the_default_and_its_download_is_announced(scenes, tmp_path, command):
    """The hub's cache is filled by hand, with a tiny network under the default's name."""
    cached = tmp_path / f"hub/models--{DEFAULT_MODEL.replace('/', '--')}"
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(snapshot.name)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    fit = ["fit", f"--reference={scenes}/known", "--alpha=0.1", f"--out={tmp_path}/detector"]
    assert f"downloading {DEFAULT_MODEL}" in command("detect", *fit, expect=2, **offline).stderr
    write_transformer(snapshot, "dinov2")
    notes = command("detect", *fit, **offline).stderr
    assert DEFAULT_MODEL in notes and "downloading" not in notes
    score = [f"--detector={tmp_path}/detector", f"--input={scenes}/new", f"--out={tmp_path}/scores.csv"]
    assert "20 of 20 inputs are outliers" in command("detect", "score", *score).stdout


def test_detect_asks_for_perturbed_features_when_the_method_needs_them(scenes, tmp_path, command):
    fit = [f"--reference={scenes}/known", f"--model={write_transformer(tmp_path, 'vit')}", "--method=adascale"]
    command("detect", "fit", *fit, "--alpha=0.1", f"--out={tmp_path}/detector")
    command("detect", "score", f"--detector={tmp_path}/detector", f"--input={scenes}/new", f"--out={tmp_path}/out.csv")
    expected = lo.load_detector(tmp_path / "detector").score(
        lo.load_model(tmp_path).embed(scenes / "new", perturbed=True)
    )
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").score, expected, rtol=1e-4)


class WithNoGradient(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images):
        means = images.mean((1, 2))
        features = nn.Dense(4)(jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(means.shape, means.dtype), means))
        return features, nn.Dense(self.num_classes)(features)


def test_a_module_with_no_gradient_to_its_pixels_only_loses_adascale(scenes, tmp_path):
    own = {"data.train": str(scenes / "known"), "data.near.river": str(scenes / "new"), "analysis.alpha": 0.2}
    config = finalize(load_config("benchmark"), own | {"model.module": WithNoGradient})
    experiment = Experiment(study, config, Workdir(tmp_path), study.load_data(config))
    assert {"adascale", "scale"} & {method.name for method in experiment.methods[""]} == {"scale"}
    assert any("no perturbed features" in note for note in experiment.notes)


def test_choose_backbone(tmp_path, environment):
    colours = RNG.integers(30, 200, (21, 3))
    write_scenes(tmp_path / "ucmerced", dict(zip(" ".join(SETTINGS["1"].values()).split(), colours, strict=True)), 10)
    words = [ROOT / "scripts/choose_backbone.py", "--small", f"--data={tmp_path}", f"--cache={tmp_path}/cache"]
    table = subprocess.check_output([sys.executable, *words], env=environment, encoding="utf-8")
    assert float(re.search(r"Mean +(\S+)", table)[1]) > 80
