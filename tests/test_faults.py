"""What a long run meets, with real processes on a tiny `mstar` study."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from launching import each_mpirun, free_address, two_ranks
from trees import TINY, flags, write_mstar

from latent_ood.training import checkpoints

EPOCHS = 30


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    own = {
        "data.root": write_mstar(tmp_path_factory.mktemp("data") / "mstar10"),
        "analysis.alpha": 0.05,
        "analysis.k": 1,
    }
    own |= {"train.epochs": EPOCHS, "train.batch_size": 36, "analysis.detectors": "()", "run.checkpoint_seconds": 0}
    return ["--config=mstar", *flags(TINY | own)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command, arguments):
    workdir = tmp_path_factory.mktemp("run")
    command("train", f"--workdir={workdir}", *arguments)
    return workdir


def assert_same_run(first, second):
    for seed in ("seed_0", "seed_1"):
        states = (jax.tree.leaves(checkpoints.read(run / "checkpoints" / seed, EPOCHS)) for run in (first, second))
        np.testing.assert_equal(*states)
    pd.testing.assert_frame_equal(*(pd.read_csv(run / "results.csv") for run in (first, second)), check_exact=True)


def wait_until(condition, *running):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline and all(each.process.is_alive() for each in running), running[0].result(0)
        time.sleep(0.002)


def test_twenty_kills_change_no_bit(finished, arguments, command, tmp_path):
    rng, seeds, inside_a_write = np.random.default_rng(0), tmp_path / "checkpoints", 0

    def writing():
        return any((seeds / seed / ".partial").exists() for seed in ("seed_0", "seed_1"))

    for attempt in range(20):
        before = checkpoints.saved_epochs(seeds / "seed_0")
        with command("train", f"--workdir={tmp_path}", *arguments, wait=False) as running:
            if attempt % 2 and EPOCHS not in before:
                wait_until(lambda before=before: checkpoints.saved_epochs(seeds / "seed_0") != before, running)
            time.sleep(rng.uniform(0, 0.15 if attempt % 2 else 1.2))
        inside_a_write += attempt % 2 and writing()
    assert inside_a_write >= 2 and not (tmp_path / "report.html").exists()
    assert "damaged" not in command("train", f"--workdir={tmp_path}", *arguments, JAX_NUM_CPU_DEVICES="1").stdout
    assert_same_run(tmp_path, finished)


def logged_epochs(workdir, seed):
    return sum(path.read_bytes().count(b"train/loss") for path in workdir.glob(f"tensorboard/seed_{seed}/*"))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_leaves_quickly_and_a_second_run_is_refused(arguments, command, refusal, tmp_path, stop):
    endless = [
        f"--workdir={tmp_path}",
        *arguments,
        "--config.train.epochs=1000000",
        "--config.run.checkpoint_seconds=1e6",
    ]
    with command("train", *endless, wait=False) as running:
        wait_until(lambda: logged_epochs(tmp_path, 1) > 2, running)
        assert "in use by another process" in refusal("train", *endless)
        os.kill(running.process.pid, stop)
        result = running.result(timeout=15)
    assert (
        result.returncode == 128 + stop and "run the same command" in result.stderr and "Traceback" not in result.stderr
    )
    assert checkpoints.saved_epochs(tmp_path / "checkpoints/seed_1") == [logged_epochs(tmp_path, 1)]


def test_damaged_checkpoints_fall_back_and_say_so(finished, arguments, command, refusal, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "run")
    for seed, damage in enumerate(
        [lambda raw: raw[: len(raw) // 2], lambda raw: raw[:999] + bytes([raw[999] ^ 1]) + raw[1000:]]
    ):
        largest = max(
            (workdir / f"checkpoints/seed_{seed}/{EPOCHS}").rglob("d/*"), key=lambda path: path.stat().st_size
        )
        largest.write_bytes(damage(largest.read_bytes()))
    assert "is damaged; run `train`" in command("evaluate", f"--workdir={workdir}", expect=2).stderr
    assert command("train", f"--workdir={workdir}", *arguments).stdout.count(f"going back to epoch {EPOCHS - 1}") == 2
    assert_same_run(workdir, finished)


@pytest.mark.parametrize("lost", ["_METADATA", "manifest.ocdbt", "*"])
def test_a_checkpoint_that_lost_a_file_is_set_aside_by_name(finished, tmp_path, capsys, lost):
    folder = shutil.copytree(finished / "checkpoints/seed_0", tmp_path / "seed_0")
    for path in [path for path in (folder / str(EPOCHS)).rglob(lost) if path.is_file()]:
        path.unlink()
    assert checkpoints.newest(folder)[0] == EPOCHS - 1
    assert f"{EPOCHS} is damaged" in capsys.readouterr().out and (folder / f"{EPOCHS}.damaged").is_dir()


def test_a_diverged_seed_is_named_and_the_other_finishes(finished, arguments, command, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "run")
    for seed in (0, 1):
        shutil.rmtree(workdir / f"checkpoints/seed_{seed}/{EPOCHS}")
    state = checkpoints.read(workdir / "checkpoints/seed_0", EPOCHS - 1)
    blown_up = jax.tree.map(lambda x: x + np.float32(1e30), state.variables)
    checkpoints.save(workdir / "checkpoints/seed_0", EPOCHS - 1, state._replace(variables=blown_up))
    assert "Seed 0 diverged" in command("train", f"--workdir={workdir}", *arguments).stdout
    assert "Seed 0 diverged" in (workdir / "report.html").read_text(encoding="utf-8")
    found, expected = (pd.read_csv(run / "results.csv").query("metric == 'accuracy'") for run in (workdir, finished))
    assert found.value.tolist() == expected[expected.seed == 1].value.tolist()


def test_a_full_disk_gives_one_line_and_keeps_the_last_checkpoint(finished, arguments, environment, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=4m tmpfs {disk}"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount]).returncode:
        pytest.skip("this system cannot mount a small private file system")
    before = shutil.copytree(
        finished, tmp_path / "before", ignore=shutil.ignore_patterns("cache", "figures", str(EPOCHS))
    )
    train = shlex.join([sys.executable, "-m", "latent_ood.train", f"--workdir={disk}/run", *arguments])
    fill = f"cat /dev/zero 2>/dev/null > {disk}/filler; truncate -s -40K {disk}/filler"
    script = f"{mount}; cp -r {before} {disk}/run; {fill}; {train}; echo $?; cp -r {disk}/run {tmp_path}/after"
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], env=environment, capture_output=True, text=True, timeout=200
    )
    assert result.stdout == "2\n" and "Traceback" not in result.stderr
    assert "checkpoint" in result.stderr.splitlines()[-1] and "No space left" in result.stderr.splitlines()[-1]
    assert checkpoints.newest(tmp_path / "after/checkpoints/seed_0")[0] == EPOCHS - 1


def test_tasks_abandoned_by_a_failed_write_print_nothing(environment):
    # On a full disk that takes a race, which the test above meets about once in twenty runs.
    program = """if True:
        import asyncio
        from latent_ood import cli
        def main():
            asyncio.new_event_loop().create_future().set_exception(ValueError("another array"))
            raise OSError("the disk is full")
        cli.run(main)"""
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stderr == "error: the disk is full\n"


@pytest.fixture
def coordinator():
    return f"--coordinator={free_address()}"


def two_processes(command, coordinator, *arguments):
    shared = [*arguments, coordinator, "--num-processes=2", "--heartbeat=8"]
    return [command("train", *shared, f"--process-id={index}", wait=False) for index in range(2)]


def test_a_lost_process_ends_the_other(arguments, command, coordinator, tmp_path):
    first, second = two_processes(command, coordinator, f"--workdir={tmp_path}", *arguments)
    with first:
        with second:
            wait_until(lambda: checkpoints.saved_epochs(tmp_path / "checkpoints/seed_1"), first, second)
        result = first.result(timeout=90)
    assert result.returncode == 2 and "process 1 was lost" in result.stderr.splitlines()[-1]


@each_mpirun
def test_plain_mpirun_finishes_a_killed_run(finished, arguments, command, environment, tmp_path, mpirun):
    with command("train", f"--workdir={tmp_path}", *arguments, wait=False) as running:
        wait_until(lambda: checkpoints.saved_epochs(tmp_path / "checkpoints/seed_1"), running)
    train = [*two_ranks(mpirun), sys.executable, "-m", "latent_ood.train", f"--workdir={tmp_path}", *arguments]
    result = subprocess.run(train, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stdout.count("report: ") == 1, result.stderr[-3000:]
    assert_same_run(tmp_path, finished)


def test_losing_the_coordinator_ends_the_other_and_keeps_its_checkpoints(arguments, command, coordinator, tmp_path):
    endless = [f"--workdir={tmp_path}", *arguments, "--config.train.epochs=1000000"]
    first, second = two_processes(command, coordinator, *endless)
    with second:
        with first:
            wait_until(lambda: checkpoints.saved_epochs(tmp_path / "checkpoints/seed_1"), first, second)
        result = second.result(timeout=90)
    ours, from_older_jax = result.returncode == 2, result.returncode == -signal.SIGABRT
    assert (ours and "process 0 was lost" in result.stderr) or (from_older_jax and "task died" in result.stderr)
    assert checkpoints.newest(tmp_path / "checkpoints/seed_1")[0] > 0


def test_two_processes_share_the_seeds_and_one_error_reaches_both(finished, arguments, command, coordinator, tmp_path):
    results = [each.result() for each in two_processes(command, coordinator, f"--workdir={tmp_path}", *arguments)]
    assert [(result.returncode, "report: " in result.stdout) for result in results] == [(0, True), (0, False)], results
    assert [logged_epochs(tmp_path, seed) for seed in (0, 1)] == [EPOCHS] * 2
    assert_same_run(tmp_path, finished)
    other_data = f"--config.data.root={write_mstar(tmp_path / '.other', train=70)}"
    for each in two_processes(command, coordinator, f"--workdir={tmp_path}", *arguments, other_data):
        assert (result := each.result(60)).returncode == 2 and "differs from what" in result.stderr


def test_a_signal_to_one_process_makes_both_save(arguments, command, coordinator, tmp_path):
    endless = ["--config.train.epochs=1000000", "--config.run.checkpoint_seconds=1e6"]
    first, second = two_processes(command, coordinator, f"--workdir={tmp_path}", *arguments, *endless)
    with first, second:
        wait_until(lambda: min(logged_epochs(tmp_path, seed) for seed in (0, 1)) > 2, first, second)
        os.kill(first.process.pid, signal.SIGTERM)
        assert [each.result(30).returncode for each in (first, second)] == [143, 2]
    assert all(checkpoints.saved_epochs(tmp_path / f"checkpoints/seed_{seed}") for seed in (0, 1))


def test_the_slurm_script_passes_its_arguments_to_train(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    script, env = ["bash", ROOT / "scripts/train.sbatch", "--workdir=a b"], {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(script, env=env, text=True).splitlines()[-3:] == [
        "-m",
        "latent_ood.train",
        "--workdir=a b",
    ]
