"""An epoch as one call, which is the accelerators' way, forced on the CPU."""

import os
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from launching import free_address
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from latent_ood.errors import InputError, Stopped
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training import checkpoints, loop, stopping
from latent_ood.training.augment import clipped_noise
from latent_ood.training.losses import forward_dpn
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.scalars import ScalarLog
from latent_ood.training.seeds import SeedTrainer
from latent_ood.training.step import Examples, Recipe, balanced_weights, initial_state

pytestmark = pytest.mark.slow  # nearly every test compiles

LABELS = np.repeat(np.arange(3, dtype=np.int32), [8, 6, 2])
IMAGES = (np.random.default_rng(0).normal(0, 0.2, (16, 8, 8, 1)) + 0.5 * (LABELS - 1)[:, None, None, None]).astype("f")
EXAMPLES = Examples(IMAGES, LABELS, balanced_weights(LABELS), outliers=-IMAGES[:5])
ADAM = partial(build_optimizer, learning_rate=1e-3, schedule="cosine")
# Batches of 6, 6 and 4, through one convolution with BatchNorm: that compiles quickly.
RECIPE = Recipe(ResNet20(3, 4, 0), partial(clipped_noise, sigma=0.1), 4, 6, ADAM, 1e-4, forward_dpn)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def start(trainer, count, recipe=RECIPE, examples=EXAMPLES):
    return trainer.stack([initial_state(recipe, seed, examples) for seed in range(count)])


@pytest.fixture(scope="module")
def trainers():
    """Of two seeds, by `whole_epochs`. Shared, because each takes seconds to compile."""
    return {whole: SeedTrainer(RECIPE, EXAMPLES, 2, whole_epochs=whole) for whole in (False, True)}


@pytest.fixture
def train(trainers, monkeypatch, tmp_path):
    """Runs the loop, and returns the seeds' last states."""
    monkeypatch.setattr(loop, "SeedTrainer", lambda *args, whole_epochs: trainers[whole_epochs])

    def run(whole, name="run", **options):
        folders = [lambda seed, kind=kind: tmp_path / name / f"{kind}{seed}" for kind in ("seed", "log")]
        loop.train_seeds(RECIPE, EXAMPLES, range(2), *folders, whole_epochs=whole, **options)
        return [checkpoints.read(folders[0](seed), RECIPE.epochs) for seed in range(2)]

    return run


def test_the_platform_chooses_and_streaming_overrules():
    gpu = mock.Mock(platform="gpu", memory_stats=lambda: {"bytes_limit": 2**30})
    assert not SeedTrainer(RECIPE, EXAMPLES, 1).whole_epochs
    with mock.patch("jax.local_devices", lambda: [gpu]), mock.patch("jax.pmap"):
        assert SeedTrainer(RECIPE, EXAMPLES, 1).whole_epochs
        assert not SeedTrainer(RECIPE, EXAMPLES, 1, whole_epochs=False).whole_epochs
        assert not SeedTrainer(RECIPE, EXAMPLES, 1, "always", whole_epochs=True).whole_epochs


def test_an_epoch_is_one_dispatch(trainers, tmp_path):
    def dispatches(trainer, folder):
        state, _ = trainer.train_epoch(start(trainer, 2), 1)
        with jax.profiler.trace(folder):
            trainer.train_epoch(state, 2)
        planes = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb")))).planes
        names = [event.name for plane in planes for line in plane.lines for event in line.events]
        return sum(name.startswith("PjitFunction") for name in names)

    per_step, whole = (dispatches(trainers[whole], tmp_path / str(whole)) for whole in (False, True))
    assert per_step == 4 * whole > 0  # the shuffle and three steps; a call may leave several events


@pytest.mark.filterwarnings("error:.*[Dd]onated")
@pytest.mark.parametrize("count", [1, 2])
def test_the_new_state_takes_over_the_old_ones_buffers(trainers, count):
    def addresses(state):
        return [part.data.unsafe_buffer_pointer() for x in jax.tree.leaves(state) for part in x.addressable_shards]

    trainer = trainers[True] if count == 2 else SeedTrainer(RECIPE, EXAMPLES, 1, whole_epochs=True)
    old, _ = trainer.train_epoch(start(trainer, count), 1)
    on_host = trainer.unstack(old)  # as for a checkpoint that is still being written
    before, values = addresses(old), flat(on_host)
    new, _ = trainer.train_epoch(old, 2)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old)) and addresses(new) == before
    np.testing.assert_array_equal(flat(on_host), values)


@pytest.mark.parametrize(
    ("count", "batch_size", "outliers"),
    [(2, 6, True), (5, 8, True), (1, 20, False)],
    ids=["a short last batch", "seeds share a device", "less than a batch"],
)
def test_both_ways_agree(trainers, count, batch_size, outliers):
    recipe, examples = replace(RECIPE, batch_size=batch_size), EXAMPLES if outliers else Examples(*EXAMPLES[:3])
    results = []
    for whole in (False, True):
        trainer = trainers[whole] if count == 2 else SeedTrainer(recipe, examples, count, whole_epochs=whole)
        state = start(trainer, count, recipe, examples)
        for epoch in (1, 2):
            state, metrics = trainer.train_epoch(state, epoch)
        results.append(flat((trainer.unstack(state), metrics)))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_lowers_for_cuda_with_no_call_to_the_host(dtype):
    recipe = replace(RECIPE, model=ResNet20(3, 4, 1, dtype))
    with mock.patch("latent_ood.training.seeds.with_options", lambda _, mapped: mapped):  # which cannot be traced
        trainer = SeedTrainer(recipe, EXAMPLES, 2, whole_epochs=True)
    state = start(trainer, 2, recipe)
    with mock.patch("jax.default_backend", lambda: "gpu"):  # for the GPU's convolutions
        traced = jax.jit(lambda state: trainer.start_epoch(state, 1)).trace(state)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text and "stablehlo.convolution" in text and "stablehlo.sort" in text
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv|all_|collective)", text)


def test_donation_works_among_several_processes(environment, tmp_path):
    # There `pmap` rewraps each array, and copies one that is laid out otherwise, with a warning.
    program = """if True:
        import sys, warnings
        from pathlib import Path
        from test_epochs import EXAMPLES, RECIPE, checkpoints, loop
        from latent_ood import cluster
        warnings.filterwarnings("error", ".*[Dd]onated")
        address, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
        with cluster.joined(address, 2, rank, 60, folder) as group, group.together("trained"):
            folders = [lambda seed, kind=kind: folder / f"{kind}{seed}" for kind in ("seed", "log")]
            loop.train_seeds(RECIPE, EXAMPLES, group.share(2), *folders, checkpoint_seconds=0, whole_epochs=True)"""
    address = free_address()
    running = [
        subprocess.Popen([sys.executable, "-c", program, address, rank, tmp_path], env=environment) for rank in "01"
    ]
    try:
        assert [process.wait(200) for process in running] == [0, 0]
    finally:
        for process in running:
            process.kill()
    assert [checkpoints.newest(tmp_path / f"seed{seed}")[0] for seed in range(2)] == [RECIPE.epochs] * 2


def interrupt(*args):
    os.kill(os.getpid(), signal.SIGTERM)


def fill_the_disk(*args):
    raise OSError("No space left on device")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("fault", "raised"), [(interrupt, Stopped), (fill_the_disk, OSError)])
def test_a_stop_or_an_error_saves_and_the_run_resumes_exactly(train, tmp_path, whole, fault, raised):
    add = ScalarLog.add

    def add_then_fail(log, epoch, scalars):
        add(log, epoch, scalars)
        if epoch == 2:
            fault()

    with mock.patch.object(ScalarLog, "add", add_then_fail), pytest.raises(raised):
        train(whole)
    # A whole epoch is logged when the next is already running, and that one is kept too.
    assert [checkpoints.saved_epochs(tmp_path / f"run/seed{seed}") for seed in range(2)] == [[3 if whole else 2]] * 2
    np.testing.assert_array_equal(flat(train(whole)), flat(train(whole, "unbroken", checkpoint_seconds=0)))
    logged = EventAccumulator(str(tmp_path / "run/log0")).Reload().Scalars("train/loss")
    assert [event.step for event in logged] == [1, 2, 3, 4]


def test_another_processes_failure_saves(train, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_POLL_SECONDS", 0)
    answers = iter([False, False, False, True])  # before the wave, then before each epoch
    with stopping.also_when(answers.__next__), pytest.raises(InputError, match="another process"):
        train(True)
    assert checkpoints.saved_epochs(tmp_path / "run/seed1") == [2]


def test_a_call_that_fails_with_the_state_is_reported_as_itself(train, trainers, tmp_path):
    real = trainers[True].start_epoch

    def lose_the_third(state, epoch, before_call):
        result = real(state, epoch, before_call)
        if epoch == 3:
            raise jax.errors.JaxRuntimeError("the device is gone")
        return result

    with mock.patch.object(trainers[True], "start_epoch", lose_the_third), pytest.raises(RuntimeError, match="is gone"):
        train(True)
    assert checkpoints.saved_epochs(tmp_path / "run/seed0") == []


def test_the_next_epoch_starts_before_the_last_is_read(train, trainers):
    spy = mock.Mock(wraps=trainers[True], whole_epochs=True)
    with mock.patch.object(loop, "SeedTrainer", return_value=spy):
        train(True)
    calls = [name for name, _, _ in spy.method_calls]
    assert calls == ["stack", "start_epoch", *["start_epoch", "mean_metrics"] * 3, "mean_metrics", "unstack"]


def test_training_goes_on_while_a_checkpoint_is_written_and_ends_if_that_fails(train, trainers):
    second_began, real = threading.Event(), trainers[True].start_epoch

    def note(state, epoch, before_call):
        if epoch == 2:
            second_began.set()
        return real(state, epoch, before_call)

    def slow_failure(*args):
        assert second_began.wait(20)
        raise InputError("cannot write")

    with (
        mock.patch.object(trainers[True], "start_epoch", side_effect=note) as started,
        mock.patch.object(checkpoints, "save", slow_failure),
        pytest.raises(InputError, match="cannot write"),
    ):
        train(True, checkpoint_seconds=0)
    assert started.call_count == 2


@pytest.mark.parametrize(("fault", "raised"), [(interrupt, Stopped), (fill_the_disk, OSError)])
def test_a_fault_while_one_wave_is_written_and_the_next_trains(trainers, monkeypatch, tmp_path, fault, raised):
    second_began, save = threading.Event(), checkpoints.save
    monkeypatch.setattr(loop, "SeedTrainer", lambda *args, whole_epochs: trainers[True])
    monkeypatch.setattr(loop, "waves", lambda seeds, _: [seeds[at : at + 2] for at in range(0, len(seeds), 2)])

    def log_folder(seed):
        if seed == 2:
            second_began.set()
        return tmp_path / f"log{seed}"

    def save_late(folder, *args):
        if folder.name == "1":
            assert second_began.wait(20)
            fault()
        save(folder, *args)

    def run(name):
        seeds = range(4)
        found = loop.train_seeds(RECIPE, EXAMPLES, seeds, lambda seed: tmp_path / name / str(seed), log_folder)
        return flat([found[seed] for seed in seeds])

    with mock.patch.object(checkpoints, "save", save_late), pytest.raises(raised):
        run("run")
    saved = [checkpoints.saved_epochs(tmp_path / "run" / seed) for seed in "01"]
    assert saved == [[RECIPE.epochs], [RECIPE.epochs] if fault is interrupt else []]
    monkeypatch.setattr(loop, "waves", lambda seeds, _: [[seed] for seed in seeds])
    monkeypatch.setattr(trainers[True], "count", 1)  # its spare place repeats the seed
    np.testing.assert_array_equal(run("run"), run("unbroken"))


def test_the_coordinator_is_asked_once_a_second():
    clock, others_failed = mock.Mock(), mock.Mock(return_value=False)
    clock.monotonic.return_value = 0
    with mock.patch.object(stopping, "time", clock), stopping.also_when(others_failed), stopping.deferred() as check:
        for step in range(3 * 128):
            clock.monotonic.return_value = step / 128
            check()
    assert others_failed.call_count == 3
