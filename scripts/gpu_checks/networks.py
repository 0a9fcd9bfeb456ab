"""Convolution, BatchNorm and the networks on the device, against float64 on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import transformer_reference
import weights
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from support.harness import Result
from test_network import keras_forward
from test_resnet50 import IMAGES, torch_forward

import latent_ood as lo
from gpu_checks.tolerance import excess, verdict
from latent_ood.kernels.batch_norm import batch_norm as normalize
from latent_ood.kernels.convolution import convolve
from latent_ood.models.inference import Runner
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.seeds import SeedTrainer
from latent_ood.training.step import Examples, Recipe, initial_state

# The type, the products' precision, and the error allowed as a share of the largest value. Training uses the last two.
_ARITHMETICS = {
    "float32": ("float32", "highest", 1e-4),
    "default": ("float32", "default", 5e-3),
    "bfloat16": ("bfloat16", "default", 2e-2),
}


def _with_gradients(function: Callable[..., Array], direction: Array, *inputs: Array) -> tuple[Array, ...]:
    value, pull = jax.vjp(function, *inputs)
    return value, *pull(direction)


def _against_autodiff(ours: Callable[..., Array], plain: Callable[..., Array], shapes: Sequence[tuple]) -> Result:
    """The value, and the gradient for each input."""
    rng = np.random.default_rng(0)
    output = jax.eval_shape(plain, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    # All 24 bits are used, or a product in TF32 would pass for one in float32.
    arrays = [rng.standard_normal(shape, np.float32) + 0.5 for shape in (output.shape, *shapes)]
    both = jax.jit(_with_gradients, static_argnums=0)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(both(plain, *(array.astype(float) for array in arrays)))
    excesses = {}
    for name, (dtype, precision, share) in _ARITHMETICS.items():
        with jax.default_matmul_precision(precision):  # vectors stay in float32, as in the networks
            found = both(ours, *(jnp.asarray(array, dtype if array.ndim > 1 else None) for array in arrays))
        excesses[name] = np.max([excess(x, y, share * np.abs(y).max()) for x, y in zip(found, expected, strict=True)])
    return verdict(excesses)


def convolution(image: tuple[int, ...], size: int, channels: int, stride: int, centered: bool) -> Result:
    def plain(x: Array, kernel: Array) -> Array:
        padding = ((size // 2,) * 2,) * 2 if centered else "SAME"
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    shapes = image, (size, size, image[-1], channels)
    return _against_autodiff(lambda x, kernel: convolve(x, kernel, stride, centered), plain, shapes)


def batch_norm(image: tuple[int, ...]) -> Result:
    def plain(x: Array, scale: Array, offset: Array) -> Array:
        return jax.nn.standardize(x, (0, 1, 2), epsilon=1e-3) * scale + offset

    return _against_autodiff(lambda *inputs: normalize(*inputs, 1e-3)[0], plain, (image, image[-1:], image[-1:]))


def epoch(size: int, width: int) -> Result:
    """An epoch as one graph, whose kernels overlap, against a call a step. A race would move the weights otherwise."""
    rng, descent = np.random.default_rng(0), partial(build_optimizer, learning_rate=0.01, optimizer="sgd")
    images = rng.uniform(-1, 1, (4 * size, size, size, 1)).astype(np.float32)
    examples = Examples(images, np.arange(len(images)) % 10, np.ones(len(images), np.float32))
    recipe = Recipe(ResNet20(10, width, blocks=1), lambda _, image: image, 1, size, descent)
    start, moves = jax.device_get(initial_state(recipe, 0, examples)), []
    for whole_epochs in (True, False):
        trainer = SeedTrainer(recipe, examples, 1, whole_epochs=whole_epochs)
        [end] = trainer.unstack(trainer.train_epoch(trainer.stack([start]), 1)[0])
        moves.append(ravel_pytree(end.variables["params"])[0] - ravel_pytree(start.variables["params"])[0])
    return verdict({"weights": excess(moves[0], np.asarray(moves[1]), 1e-2 * np.abs(moves[1]).max())})


def _outputs_match(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> Result:
    pairs = zip(("features", "logits"), jax.device_put(found), expected, strict=True)
    return verdict({name: excess(x, y, 1e-4 * np.abs(y).max()) for name, x, y in pairs})


def resnet20(width: int) -> Result:
    network, rng = ResNet20(10, width), np.random.default_rng(0)
    images = rng.uniform(-1, 1, (2, 64, 64, 1)).astype(np.float32)

    def drawn(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        spread = np.prod(leaf.shape[:-1]) ** -0.5
        return np.float32(rng.uniform(0.2, 0.8, leaf.shape) if leaf.ndim == 1 else rng.normal(0, spread, leaf.shape))

    variables = jax.tree.map(drawn, jax.eval_shape(network.init, jax.random.key(0), images))
    return _outputs_match(Runner(network, variables)(images)[:2], keras_forward(variables, images, train=False))


def resnet50(width: int, folder: Path) -> Result:
    """With random weights, and fewer blocks in each stage."""
    weights.WIDTH = width
    embedding = lo.load_model(weights.write_weights(folder)).embed(IMAGES)
    stages, logits = torch_forward(weights.random_tensors("timm"), IMAGES)
    return _outputs_match((embedding.features, embedding.logits), (stages[-1], logits))


def transformer(folder: Path) -> Result:
    """A tiny DINOv2 classifier with random weights."""
    (folder := folder / "transformer").mkdir()
    images = np.random.default_rng(0).uniform(-1, 1, (3, 32, 32, 3)).astype(np.float32)
    embedding = lo.load_model(weights.write_transformer(folder, "giant_classifier")).embed(images)
    expected = transformer_reference.forward("giant_classifier", transformer_reference.normalized(images))
    return _outputs_match((embedding.features, embedding.logits), (expected["features"], expected["logits"]))
