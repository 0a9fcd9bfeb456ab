import json
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file
from weights import DEPTHS, random_tensors, write_weights

import latent_ood as lo
from latent_ood.io.images import turned
from latent_ood.io.weights import load_published
from latent_ood.models.inference import Runner

IMAGES = np.random.default_rng(0).uniform(-1, 1, (2, 224, 224, 3)).astype(np.float32)


def torch_forward(tensors, images):
    """timm's ResNet in NumPy and float64, on its own names and channels-first layout."""

    def windows(x, size, stride):
        x = np.pad(x, ((0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2))
        return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def layer(x, conv, norm, stride=1):
        weight = tensors[f"{conv}.weight"]
        y = np.einsum("nchwij,ocij->nohw", windows(x, weight.shape[-1], stride), weight, optimize=True)
        parts = (tensors[f"{norm}.{part}"][:, None, None] for part in ("weight", "bias", "running_mean", "running_var"))
        scale, bias, mean, variance = parts
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = (((images.astype(float) + 1) / 2 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    x, stages = windows(np.maximum(layer(x, "conv1", "bn1", 2), 0), 3, 2).max((-2, -1)), []
    for stage, depth in enumerate(DEPTHS, 1):
        for block in range(depth):
            at, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            if f"{at}.conv3.weight" in tensors:
                y = np.maximum(layer(x, f"{at}.conv1", f"{at}.bn1"), 0)
                y = layer(np.maximum(layer(y, f"{at}.conv2", f"{at}.bn2", stride), 0), f"{at}.conv3", f"{at}.bn3")
            else:
                y = layer(np.maximum(layer(x, f"{at}.conv1", f"{at}.bn1", stride), 0), f"{at}.conv2", f"{at}.bn2")
            if f"{at}.downsample.0.weight" in tensors:
                x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = np.maximum(x + y, 0)
        stages.append(x.mean((2, 3)))
    return stages, stages[-1] @ tensors["fc.weight"].T + tensors["fc.bias"]


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("layout", ["timm", "transformers"])
@pytest.mark.parametrize("bottleneck", [True, False])
def test_loaded_weights_match_an_independent_forward_pass(tmp_path, layout, bottleneck):
    embedding = lo.load_model(write_weights(tmp_path, layout, bottleneck)).embed(IMAGES)
    stages, logits = torch_forward(random_tensors("timm", bottleneck), IMAGES)
    for stage, expected in enumerate(stages, 1):
        assert_close(embedding.layers[f"stage{stage}"], expected)
    assert_close(embedding.features, stages[-1])
    assert_close(embedding.logits, logits)


def test_the_two_sides_of_a_cut_make_the_whole(tmp_path):
    pretrained = load_published(str(write_weights(tmp_path))).pretrained
    at_cut, layers = pretrained.frozen_stages(4)(IMAGES)
    stages, _ = torch_forward(random_tensors("timm"), IMAGES)
    assert_close(layers["frozen_stage3"], stages[2])
    assert_close(Runner(pretrained.network(5, frozen_blocks=4), pretrained.variables)(at_cut).features, stages[3], 2e-3)


def test_four_views_make_an_embedding_indifferent_to_rotation(tmp_path):
    model, rotated = lo.load_model(write_weights(tmp_path)), np.rot90(IMAGES, 1, (1, 2))
    assert_close(model.embed(rotated, views=4).features, model.embed(IMAGES, views=4).features, 1e-6)
    assert np.abs(model.embed(rotated).features - model.embed(IMAGES).features).max() > 1e-4
    assert len({turned(IMAGES, view).tobytes() for view in range(8)}) == 8


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda t: t.pop("layer2.0.bn2.running_var"), {}, "stage2_0/conv2/variance"),
        (lambda t: t.update({"conv1.0.weight": t["conv1.weight"].copy()}), {}, "conv1.0.weight"),
        (lambda t: t.update({"layer1.0.conv2.weight": np.zeros((4, 1, 3, 3), "f")}), {}, "stage1_0/conv2/kernel"),
        (lambda t: None, {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        (lambda t: None, {"pretrained_cfg": {"mean": [0.5] * 4}}, "mean"),
        *(
            (lambda t: None, {"architecture": name}, name)
            for name in ("resnetblur50", "resnetaa50", "resnet50_gn", "seresnet50", "resnetrs50", "wide_resnet50_2")
        ),
        *(
            (lambda t: None, {"architecture": "resnet50", "model_args": {key: value}}, key)
            for key, value in (("act_layer", "silu"), ("output_stride", 8), ("aa_layer", "avg"), ("novelty", 1))
        ),
        (lambda t: None, {"architecture": "resnet50", "global_pool": "max"}, "global_pool"),
        (lambda t: None, {"model_type": "resnet", "auto_map": {"AutoModel": "own.Net"}}, "auto_map"),
        (lambda t: None, [], "JSON object"),
    ],
)
def test_other_networks_are_refused(tmp_path, change, config, message):
    tensors = random_tensors("timm")
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        lo.load_model(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "resnet50", "num_classes": 5, "global_pool": "avg", "model_args": {"drop_path_rate": 0.1}},
        {"architecture": "resnet50", "pretrained_cfg": {"license": "mit", "mean": [0.485, 0.456, 0.406]}},
        {
            "model_type": "resnet",
            "hidden_act": "relu",
            "depths": DEPTHS,
            "transformers_version": "5",
            "_name_or_path": "",
        },
    ],
)
def test_plain_configs_are_accepted(tmp_path, config):
    (write_weights(tmp_path) / "config.json").write_text(json.dumps(config))
    assert lo.load_model(tmp_path).network.depths == DEPTHS


def test_damaged_or_absent_weights(tmp_path):
    (tmp_path / "model.safetensors").write_text("half a download")
    with pytest.raises(ValueError, match="cannot read weights"):
        lo.load_model(tmp_path)
    with pytest.raises(ValueError, match="does not exist"):
        lo.load_model(tmp_path / "absent")
    with pytest.raises(ValueError, match="neither a folder nor a hub name"):
        lo.load_model(tmp_path / "absent" / "too")


def test_pickled_weights_are_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    for name in ("pytorch_model.bin", "model.safetensors"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
        for source in (tmp_path / name, tmp_path):
            with pytest.raises(ValueError, match=r"cannot read weights.*(bin is a pickle|model\.safetensors: )"):
                lo.load_model(source)
    assert not (tmp_path / "ran").exists()
