from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy import special
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from latent_ood.models.resnet20 import ResNet20
from latent_ood.training import checkpoints
from latent_ood.training.augment import clipped_noise, random_contrast, random_shift, random_symmetry
from latent_ood.training.loop import train_seeds
from latent_ood.training.losses import forward_dpn
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.seeds import SeedTrainer
from latent_ood.training.step import Examples, Recipe, balanced_weights, batch_loss, initial_state

LABELS = np.repeat(np.arange(3, dtype=np.int32), [8, 6, 2])
IMAGES = (np.random.default_rng(0).normal(0, 0.2, (16, 8, 8, 1)) + 0.5 * (LABELS - 1)[:, None, None, None]).astype("f")
EXAMPLES = Examples(IMAGES, LABELS, balanced_weights(LABELS))
ADAM = partial(build_optimizer, learning_rate=1e-3)
RECIPE = Recipe(ResNet20(3, width=4, blocks=1), partial(clipped_noise, sigma=0.1), 2, 8, ADAM, l2=1e-4)


def trained(folder, seeds, recipe=RECIPE, **options):
    train_seeds(recipe, EXAMPLES, seeds, lambda s: folder / f"{s}", lambda s: folder / f"log{s}", **options)
    return {seed: checkpoints.read(folder / f"{seed}", recipe.epochs).variables for seed in seeds}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.fixture(scope="module")
def four_seeds(tmp_path_factory):
    """On three devices: a wave of three, then seed 3 alone."""
    folder = tmp_path_factory.mktemp("seeds")
    return folder, trained(folder, range(4), checkpoint_seconds=0)


@pytest.mark.slow
def test_a_seed_ignores_its_companions_and_its_device(four_seeds, tmp_path):
    _, together = four_seeds
    regrouped = trained(tmp_path, [3, 1])
    for seed in regrouped:
        np.testing.assert_array_equal(flat(regrouped[seed]), flat(together[seed]))
    assert np.abs(flat(together[0]) - flat(together[1])).max() > 0.1


@pytest.mark.slow
def test_seeds_sharing_a_device_agree_within_rounding(four_seeds, tmp_path):
    shared = trained(tmp_path, range(5), seeds_per_device=2)
    for seed, alone in four_seeds[1].items():
        np.testing.assert_allclose(flat(shared[seed]), flat(alone), atol=2e-4)


@pytest.mark.slow
def test_examples_streamed_from_the_host_give_the_same_weights():
    recipe = replace(RECIPE, loss=forward_dpn)
    examples, results = EXAMPLES._replace(outliers=-IMAGES[:5]), []
    for stream in ("never", "always"):
        trainer = SeedTrainer(recipe, examples, 2, stream)
        state = trainer.stack([initial_state(recipe, seed, examples) for seed in range(2)])
        for epoch in (1, 2):
            state, _ = trainer.train_epoch(state, epoch)
        results.append(flat(trainer.unstack(state)))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_symmetries_are_the_squares_own():
    image, keys = np.arange(4.0).reshape(2, 2, 1), jax.random.split(jax.random.key(0), 100)
    for count in (1, 2, 4, 8):
        drawn = np.unique(
            jax.vmap(lambda key, count=count: random_symmetry(key, image, count))(keys).reshape(-1, 4), axis=0
        )
        assert len(drawn) == count and (drawn[:, 0] + drawn[:, 3] == 3).all()


@pytest.mark.slow
def test_resumes_exactly_and_logs_each_epoch_once(four_seeds):
    folder, expected = four_seeds
    (folder / "1" / "2").rename(folder / "1" / "2.orbax-checkpoint-tmp")
    (folder / "1" / "2").mkdir()  # an empty folder must not pass for a checkpoint
    untouched = (folder / "0" / "2").stat().st_mtime_ns
    np.testing.assert_array_equal(flat(trained(folder, range(4))), flat(expected))
    assert (folder / "0" / "2").stat().st_mtime_ns == untouched
    assert [event.step for event in EventAccumulator(str(folder / "log1")).Reload().Scalars("train/loss")] == [1, 2]


def test_a_checkpoint_of_another_network_is_refused(four_seeds):
    folder = four_seeds[0] / "0"
    other = initial_state(replace(RECIPE, model=ResNet20(3, width=2, blocks=1)), 0, EXAMPLES)
    with pytest.raises(ValueError, match="another network"):
        checkpoints.shaped_like(checkpoints.read(folder, 2), other, folder)


def test_loss_is_weighted_cross_entropy_plus_l2_on_convolutions():
    variables = initial_state(RECIPE, 0, EXAMPLES).variables
    params = variables["params"]
    loss, (logits, _) = jax.jit(partial(batch_loss, replace(RECIPE, l2=0.01)))(params, variables, EXAMPLES, 0.0)
    losses = -special.log_softmax(np.asarray(logits, float), 1)[np.arange(16), LABELS]
    layers = [
        params["stem"],
        *(layer for name in params if name.startswith("stage") for layer in params[name].values()),
    ]
    penalty = 0.01 * sum(np.square(layer["kernel"]).sum() for layer in layers)
    assert loss == pytest.approx(np.mean([losses[label == LABELS].mean() for label in range(3)]) + penalty, rel=1e-5)


def test_running_statistics_are_debiased():
    recipe = replace(RECIPE, augment=lambda key, image: image, batch_size=16)
    start, trainer = initial_state(recipe, 0, EXAMPLES), SeedTrainer(recipe, EXAMPLES, 1)
    [state] = trainer.unstack(trainer.train_epoch(trainer.stack([start]), 1)[0])
    kernel = start.variables["params"]["stem"]["kernel"]
    stem = jax.lax.conv_general_dilated(IMAGES, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    np.testing.assert_allclose(state.variables["batch_stats"]["stem"]["variance"], stem.var((0, 1, 2)), rtol=1e-4)


@pytest.mark.slow
def test_an_epoch_shows_each_example_once_in_a_new_order_with_a_short_last_batch():
    seen = []

    def spy(key, image):
        jax.debug.callback(lambda value: seen.append(float(value)), image[0, 0, 0])
        return image

    recipe = replace(RECIPE, augment=spy, batch_size=7)
    trainer = SeedTrainer(recipe, EXAMPLES, 1)
    state = trainer.stack([initial_state(recipe, 0, EXAMPLES)])
    for epoch in (1, 2):
        state, _ = trainer.train_epoch(state, epoch)
    jax.effects_barrier()
    assert sorted(seen[:16]) == sorted(seen[16:]) == sorted(IMAGES[:, 0, 0, 0])
    assert set(seen[:7]) != set(seen[16:23])


@pytest.mark.slow
def test_bfloat16_learns_and_keeps_float32_weights(tmp_path):
    optimizer = partial(build_optimizer, learning_rate=1e-2, schedule="cosine")
    recipe = replace(RECIPE, model=ResNet20(3, 4, 1, "bfloat16"), epochs=40, optimizer=optimizer)
    variables = trained(tmp_path, [0], recipe)[0]
    assert flat(variables).dtype == np.float32
    assert (RECIPE.model.apply(variables, IMAGES).logits.argmax(1) == LABELS).all()


def test_noise_has_its_sigma_and_is_clipped():
    image = np.zeros((200, 200, 1), np.float32)
    assert clipped_noise(jax.random.key(0), image, 0.2).std() == pytest.approx(0.2, rel=0.02)
    heavy = np.abs(clipped_noise(jax.random.key(0), image, 1.2))
    assert heavy.max() == 1
    assert (heavy == 1).mean() == pytest.approx(2 * special.ndtr(-1 / 1.2), abs=0.01)


def test_shifts_cover_their_range():
    image = np.zeros((9, 9, 1), np.float32)
    image[4, 4] = 1
    moved = jax.vmap(lambda key: random_shift(key, image, 1))(jax.random.split(jax.random.key(0), 200))
    assert {tuple(place) for place in np.argwhere(moved)[:, 1:3]} == {(i, j) for i in (3, 4, 5) for j in (3, 4, 5)}


def test_contrast_spans_its_gains_and_gammas():
    image = np.float32([-1, 2 / np.e - 1, 2 / np.e**2 - 1]).reshape(3, 1, 1)
    drawn = jax.vmap(lambda key: random_contrast(key, image, 0.2))(jax.random.split(jax.random.key(0), 500))
    black, first, second = (np.asarray(drawn).reshape(-1, 3).T + 1) / 2
    assert not black.any()
    for logarithms in (np.log(np.log(first / second)), np.log(first**2 / second)):
        assert (logarithms.min(), logarithms.max()) == pytest.approx((-0.2, 0.2), abs=0.01)
