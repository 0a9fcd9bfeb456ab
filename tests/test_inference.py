"""Running a network over images: the CPU's own kernels against XLA's plain ones, and what a model keeps."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from test_network import assert_same_values_and_gradients, randoms
from weights import write_weights

import latent_ood as lo
from latent_ood.kernels import convolution
from latent_ood.models import inference, layers
from latent_ood.models.contract import infer
from latent_ood.models.resnet import _max_pool
from latent_ood.models.resnet20 import ResNet20
from latent_ood.trained.model import TrainedModel, _growing_spans

COUNT = 2 * inference.batch_size(36 * 36) + 3
IMAGES = np.random.default_rng(0).uniform(-1, 1, (COUNT, 36, 36, 3)).astype(np.float32)


@pytest.fixture
def model(tmp_path):
    loaded = lo.load_model(write_weights(tmp_path, bottleneck=False))
    return TrainedModel(loaded.network, loaded.variables, loaded.classes, loaded.preprocessing._replace(size=36))


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


@pytest.mark.parametrize("stride", [1, 2])
def test_pieces_need_not_divide_the_batch(monkeypatch, stride):
    def plain(x, kernel):
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    monkeypatch.setattr(convolution, "_FORWARD_PIXELS", 300)
    monkeypatch.setattr(convolution, "_BACKWARD_PIXELS", 300 // stride**2)
    inputs = randoms((7, 11, 10, 3), (3, 3, 3, 5))
    assert_same_values_and_gradients(partial(convolution.convolve, stride=stride), plain, inputs)


@pytest.mark.parametrize("shape", [(2, 8, 7, 3), (1, 1, 2, 1)])
def test_the_max_pool_gives_a_ties_gradient_to_the_first(shape):
    plain = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    assert_same_values_and_gradients(_max_pool, plain, [randoms(shape)[0].round() - 5])


def test_nothing_meant_for_a_cpu_reaches_an_accelerator_and_both_agree(model, monkeypatch):
    def program():
        return jax.jit(partial(infer, model.network)).lower(model.variables, IMAGES).as_text()

    found = model.run(IMAGES)
    assert "optimization_barrier" in program()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(inference, "batch_size", lambda pixels: 9)  # several rounds of the devices
    for name in ("with_transformed_kernels", "_apply_on_a_core"):
        monkeypatch.delattr(inference, name)
    assert "optimization_barrier" not in program()
    assert_close(found, inference.Runner(model.network, model.variables)(IMAGES))


def test_an_image_does_not_depend_on_its_batch(model):
    whole = model.embed(IMAGES).features
    np.testing.assert_array_equal(model.embed(IMAGES[:4:-1]).features, whole[:4:-1])
    assert_close(model.embed(IMAGES[-1:]).features, whole[-1:])
    assert model.run(IMAGES[:0]).features.shape == (0, whole.shape[1])


def test_kernels_are_transformed_once_a_model(model, monkeypatch):
    seen = []
    monkeypatch.setattr(layers, "transform_kernel", lambda x: seen.append(x) or convolution.transform_kernel(x))
    model.embed(IMAGES, views=2)
    first = len(seen)
    model.embed(IMAGES)
    model.embed(IMAGES, views=3)
    assert first == len(seen) == 10


def test_a_used_model_can_be_pickled_and_may_first_be_used_inside_jit(model):
    inside = jax.jit(lambda scale: scale * model.embed(IMAGES).features)(1.0)
    assert_close(model.embed(IMAGES).features, inside)
    assert_close(pickle.loads(pickle.dumps(model)).embed(IMAGES).features, inside)


def test_resnet20_in_groups_keeps_each_images_row():
    network, images = ResNet20(3, width=4, blocks=1), IMAGES[:70, :32, :32]
    variables = jax.jit(network.init)(jax.random.key(0), images[:1])
    assert_close(inference.Runner(network, variables)(images), jax.jit(network.apply)(variables, images))


@pytest.mark.parametrize("count", [0, 1, 4, 5, 200])
def test_pieces_hold_every_row_once_and_stay_small(count):
    spans = _growing_spans(count, 4)
    assert spans and [row for span in spans for row in span] == list(range(count))
    assert len(spans[0]) <= 4 and max(map(len, spans)) <= 32
