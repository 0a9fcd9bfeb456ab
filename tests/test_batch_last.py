"""The layers that train ResNet-20 on a CPU, against autodiff of plain ones in float64."""

from functools import partial
from itertools import pairwise
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_training import ADAM, RECIPE, flat

from latent_ood.kernels import batch_last
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training.seeds import SeedTrainer
from latent_ood.training.step import Examples, Recipe, initial_state


def randoms(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def layers_of(*channels):
    return [batch_last.Layer(*randoms((3, 3, c, o), o, o)) for c, o in pairwise(channels)]


def ours(stride, images, layers):
    y, moments = batch_last.normalized_convolutions(batch_last.from_images(images), layers, stride, 1e-3)
    return lax.collapse(jnp.moveaxis(y, 4, 1), 0, 2), moments


def plain(stride, x, layers):
    moments = []
    for place, (kernel, scale, offset) in enumerate(layers):
        x, strides = (jax.nn.relu(x), (1, 1)) if place else (x, (stride, stride))
        x = lax.conv_general_dilated(x, kernel, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        moments.append(jnp.stack([mean, variance]))
        x = (x - mean) / jnp.sqrt(variance + 1e-3) * scale + offset
    return x, moments


def gradients(layers_function, *inputs):
    def loss(*inputs):
        outputs = layers_function(*inputs)
        return (outputs[0] * randoms(outputs[0].shape)[0][::-1]).sum(), outputs

    return jax.grad(loss, (0, 1), has_aux=True)(*inputs)


def assert_close_to_float64(found, reference, *inputs):
    with jax.enable_x64():
        expected = jax.device_get(jax.jit(reference)(*jax.tree.map(lambda x: x.astype(float), inputs)))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-5 * np.abs(other).max())


@pytest.mark.parametrize(
    ("shape", "channels", "stride"),
    [((6, 16, 7, 3), (5, 4), 1), ((4, 18, 19, 2), (6, 3), 2), ((8, 3, 1, 1), (4,), 1), ((8, 2, 5, 3), (2,), 2)],
)
def test_values_and_gradients_match_autodiff(shape, channels, stride):
    inputs = randoms(shape)[0] + 1, layers_of(shape[-1], *channels)
    found = jax.jit(partial(gradients, partial(ours, stride)))(*inputs)
    assert_close_to_float64(found, partial(gradients, partial(plain, stride)), *inputs)


def test_the_gradient_of_a_gradient_under_vmap():
    def second(function, images, layers):
        def size(images):
            return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(gradients(function, images, layers)[0]))

        return jax.vmap(jax.grad(size))(images)

    inputs = randoms((2, 4, 5, 4, 2))[0], layers_of(2, 3)
    found = jax.jit(partial(second, partial(ours, 1)))(*inputs)
    assert_close_to_float64(found, partial(second, partial(plain, 1)), *inputs)


def test_resnet20_trains_alike_with_the_batch_first_or_last():
    network, [images] = ResNet20(3, width=3, blocks=1), randoms((64, 7, 14, 2))
    rng, shapes = np.random.default_rng(1), jax.eval_shape(network.init, jax.random.key(0), images)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)

    def loss(params, images):
        outputs, collections = network.apply(variables | {"params": params}, images, True, mutable="batch_moments")
        return outputs.logits.var() + outputs.layers["stage1"].var(), (outputs, collections)

    def results():
        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables["params"], images)

    assert batch_last.suits(len(images))
    found = results()
    with mock.patch.object(batch_last, "suits", return_value=False):
        expected = results()
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-4 * np.abs(other).max())


@pytest.mark.slow
def test_a_pair_of_devices_ends_with_the_same_bits_as_one():
    [images] = randoms((128, 16, 16, 1))
    examples = Examples(images, np.arange(128, dtype=np.int32) % 3, np.ones(128, np.float32))
    recipe = Recipe(RECIPE.model, RECIPE.augment, 1, 64, ADAM, l2=1e-4)
    start, results = initial_state(recipe, 0, examples), []
    for seeds, copies in (1, 2), (2, 1):  # of the three devices
        trainer = SeedTrainer(recipe, examples, seeds)
        assert trainer.copies == copies
        state, metrics = trainer.train_epoch(trainer.stack([start] * seeds), 1)
        results.append(flat((trainer.unstack(state)[0], metrics[0])))
    np.testing.assert_array_equal(*results)


def test_no_tile_loop_reaches_a_gpu():
    network, images = ResNet20(3, width=4, blocks=1), jax.ShapeDtypeStruct((128, 8, 8, 1), np.float32)
    variables = jax.eval_shape(network.init, jax.random.key(0), images)
    for backend in "cpu", "gpu":
        with mock.patch("jax.default_backend", return_value=backend):
            program = jax.make_jaxpr(partial(network.apply, train=True, mutable=True))(variables, images)
        assert ("scan" in str(program)) == (backend == "cpu")
