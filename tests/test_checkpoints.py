"""Checkpoints of whatever state a user's network and optimizer have."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from launching import free_address

from latent_ood.errors import InputError
from latent_ood.training import checkpoints
from latent_ood.training.step import State

PARAMS = {"dense": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T}}
OTHERS = {
    "counters": {"calls": np.int32(7), "key": np.uint32([0, 2**32 - 1]), "mask": np.array([True, False])},
    "halves": {"vector": np.array([1.5, -3], jnp.bfloat16), "scalar": np.array(2, jnp.bfloat16), "flag": np.True_},
    "sown": {"pair": (np.ones(2, np.float16), np.zeros(1, np.int8))},
    "empty": {},
}


def state_of(optimizer, collections, seed=0):
    return State(np.int32(seed), np.int32(5), {"params": PARAMS, **collections}, optimizer.init(PARAMS))


def assert_reads_back(folder, state):
    checkpoints.save(folder, 1, state)
    epoch, stored = checkpoints.newest(folder)
    assert epoch == 1 and stored.variables.keys() == state.variables.keys()
    found = checkpoints.shaped_like(stored, state, folder)
    jax.tree.map(lambda own, expected: np.testing.assert_array_equal(own, expected, strict=True), found, state)


@pytest.mark.parametrize("collections", [{}, OTHERS], ids=["params alone", "other collections"])
@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(0.1, mu_dtype=jnp.bfloat16)], ids=["sgd", "adam"])
def test_a_state_reads_back_with_its_values_and_types(tmp_path, optimizer, collections):
    assert_reads_back(tmp_path, state_of(optimizer, collections))


def test_another_optimizer_is_refused(tmp_path):
    checkpoints.save(tmp_path, 1, state_of(optax.sgd(0.1), {}))
    with pytest.raises(InputError, match="another network or optimizer"):
        checkpoints.shaped_like(checkpoints.read(tmp_path, 1), state_of(optax.adam(0.1), {}), tmp_path)


def test_the_newest_two_are_kept_and_an_epoch_can_be_saved_again(tmp_path):
    for seed, epoch in enumerate([8, 9, 10, 10]):
        checkpoints.save(tmp_path, epoch, state_of(optax.sgd(0.1), {}, seed))
    assert {path.name: checkpoints.read(tmp_path, int(path.name)).seed for path in tmp_path.iterdir()} == {
        "9": 1,
        "10": 3,
    }


def test_each_process_saves_at_its_own_pace_and_a_lone_one_reads_it(environment, tmp_path):
    program = """if True:
        import sys
        from pathlib import Path
        from test_checkpoints import OTHERS, assert_reads_back, optax, state_of
        from latent_ood import cluster
        address, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
        with cluster.joined(address, 2, rank, 60, folder) as group, group.together("saved"):
            for seed in group.share(3):
                assert_reads_back(folder / str(seed), state_of(optax.sgd(0.1), OTHERS, seed))"""
    words = [sys.executable, "-c", program, free_address()]
    running = [subprocess.Popen([*words, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [process.wait(200) for process in running] == [0, 0]
    finally:
        for process in running:
            process.kill()
    assert [checkpoints.read(tmp_path / str(seed), 1).seed for seed in range(3)] == [0, 1, 2]
