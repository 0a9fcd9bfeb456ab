"""How processes find each other and split the GPUs. The real ones run on the CPU, over loopback."""

import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from conftest import ROOT
from launching import each_mpirun, free_address, two_ranks
from member import fake_driver

from latent_ood.cluster import Cluster, gpus, joined, launchers
from latent_ood.cluster.joining import coordinator_address
from latent_ood.cluster.launchers import Launch
from latent_ood.cluster.notes import Notes
from latent_ood.errors import InputError
from latent_ood.files import require_ours

MEMBER = [sys.executable, str(ROOT / "tests/member.py")]
LOOPBACK = ["127.0.0.1"] if sys.platform == "linux" else []


def open_mpi_5(rank, size=2, here=2):
    numbers = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % here, "LOCAL_SIZE": here}
    world = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in numbers.items()}
    return world | {"OMPI_VERSION": "5.0.11", "PMIX_NAMESPACE": "prterun-node-7@1"}


def slurm(rank, size=2, machines=1):
    numbers = {"PROCID": rank, "STEP_NUM_TASKS": size, "STEP_NUM_NODES": machines, "JOB_ID": 41, "STEP_ID": 0}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()}


def run_members(environment, members):
    """Each member is its arguments and its own variables. Returns what each found, and all that they warned of."""

    def run(member):
        words, env = [*MEMBER, *map(str, member[0])], environment | member[1]
        return subprocess.run(words, env=env, capture_output=True, text=True, timeout=120)

    with ThreadPoolExecutor(len(members)) as pool:
        results = list(pool.map(run, members))
    assert not any(result.returncode for result in results), [result.stderr[-1500:] for result in results]
    return [json.loads(result.stdout) for result in results], "".join(result.stderr for result in results)


@pytest.mark.parametrize("count", [1, 3, 4, 8])
@pytest.mark.parametrize("processes", [1, 2, 3, 5])
def test_every_gpu_is_used_and_none_is_shared_without_need(count, processes):
    names = list("abcdefgh"[:count])
    seen = [names[rank:] + names[:rank] for rank in range(processes)]  # each in an order of its own
    shares = [[seen[rank][number] for number in gpus.share(seen, rank)] for rank in range(processes)]
    users, sizes = [sum(name in share for share in shares) for name in names], list(map(len, shares))
    assert sum(sizes) == max(count, processes)
    assert min(users) >= max(1, max(users) - 1) and min(sizes) >= max(1, max(sizes) - 1)


def test_a_missing_or_failing_driver_shows_no_gpu():
    with mock.patch("ctypes.CDLL", side_effect=[fake_driver("ab"), fake_driver("ab", status=100), OSError]):
        assert [len(set(gpus.visible())) for _ in range(3)] == [2, 0, 0]


def test_processes_split_the_gpus_that_they_see_together(environment, tmp_path):
    expected = [
        ({"FAKE_GPUS": "abcd"}, [0, 2]),
        ({"FAKE_GPUS": "efg"}, [0, 1, 2]),  # alone on its machine, or given these by the user or the launcher
        ({"FAKE_GPUS": "abcd"}, [1, 3]),
        ({"FAKE_GPUS": "efg", "JAX_LOCAL_DEVICE_IDS": "2"}, [2]),
        ({"FAKE_GPUS": "h"}, [0]),
        ({"FAKE_GPUS": "h"}, [0]),
    ]
    address = free_address()
    members = [((tmp_path, address, len(expected), rank), env) for rank, (env, _) in enumerate(expected)]
    found, warnings = run_members(environment, members)
    assert [member["gpus"] for member in found] == [numbers for _, numbers in expected]
    assert warnings.count("UserWarning: 2 processes see 1 GPU") == 1


@pytest.mark.parametrize("launcher", [open_mpi_5, slurm])
def test_a_launchers_variables_are_enough(environment, tmp_path, launcher):
    workdir = tmp_path / "new" / "run"
    found, _ = run_members(environment, [([workdir], launcher(rank) | {"FAKE_GPUS": "ab"}) for rank in range(2)])
    assert found == [{"rank": rank, "size": 2, "gpus": [rank], "listening": LOOPBACK} for rank in range(2)]
    assert not list(workdir.iterdir())


@each_mpirun
def test_mpirun_needs_no_coordinator_and_listens_on_loopback(environment, tmp_path, mpirun):
    words, env = [*two_ranks(mpirun), *MEMBER, tmp_path], environment | {"FAKE_GPUS": "ab"}
    lines = subprocess.check_output(words, env=env, text=True, timeout=120).splitlines()
    found = [json.loads(line) for line in sorted(lines)]
    assert found == [{"rank": rank, "size": 2, "gpus": [rank], "listening": LOOPBACK} for rank in range(2)]


def test_launchers_are_recognised():
    assert launchers.detect(open_mpi_5(3, size=4) | slurm(1)) == Launch(3, 4, False, "prterun-node-7@1")
    assert launchers.detect(slurm(5, size=8, machines=2)) == Launch(5, 8, False, "41.0")
    for alone in ({}, slurm(0, size=1), open_mpi_5(0, size=1, here=1) | slurm(1), {"SLURM_NTASKS": "8"}):
        assert launchers.detect(alone) is None
    with pytest.raises(InputError, match="OMPI_COMM_WORLD_RANK"):
        launchers.detect({"OMPI_COMM_WORLD_SIZE": "2"})


@pytest.mark.parametrize(
    ("given", "complaint"),
    [((None, 2, 0), "give --coordinator"), (("127.0.0.1:1", 2, 2), "below"), (("127.0.0.1", 2, 0), "HOST:PORT")],
)
def test_bad_flags_are_refused(tmp_path, given, complaint):
    with pytest.raises(InputError, match=complaint), joined(*given, 60, tmp_path):
        pass


def address_for(rank, folder, job="job", patience=30, on_one_machine=True):
    notes = Notes(folder, job, rank, 2)
    return coordinator_address(Launch(rank, 2, on_one_machine, job), notes, patience), notes


def beat_until(is_done, notes):
    while not is_done():
        notes.post()
        time.sleep(0.01)


def test_only_a_living_process_0_of_the_same_job_is_believed(tmp_path):
    address_for(0, tmp_path)  # a run of the same name, killed before it could clear up
    assert list(tmp_path.iterdir())
    require_ours(tmp_path, "config.json")
    with ThreadPoolExecutor() as pool:
        misled = pool.submit(address_for, 1, tmp_path, patience=0.5)
        beat_until(misled.done, address_for(0, tmp_path, "another job")[1])
        with pytest.raises(InputError, match=r"did not answer .* one workdir"):
            misled.result()
        early = pool.submit(address_for, 1, tmp_path)
        address, notes = address_for(0, tmp_path)
        beat_until(early.done, notes)
        assert early.result()[0] == address
    notes.close()
    assert not list(tmp_path.iterdir())


def test_other_machines_are_told_the_host_name_and_a_chosen_port(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "4321")
    assert address_for(0, tmp_path, on_one_machine=False)[0] == f"{socket.gethostname()}:4321"


def test_a_later_job_of_the_same_name_is_not_heard(tmp_path):
    own, later = (Notes(tmp_path, "job", 0, 1) for _ in range(2))
    own.post()
    own.roll_call(30)
    later.post(failure="the workdir is in use")
    assert not Cluster(0, 1, own).others_failed()
    later.close()
    own.post()
    assert own.read() == [own.own]


def test_a_stage_holds_all_back_each_time_and_a_failure_reaches_all(tmp_path):
    events = []

    def run(rank):
        group = Cluster(rank, 3, Notes(tmp_path, "job", rank, 3))
        for turn in range(2):
            with group.together("the same name"):
                time.sleep(0.3 * (rank == turn))
                events.append(turn)
            assert events.count(turn) == 3
        with group.together("last"):
            if rank == 1:
                raise OSError("no file named \udcff" + "!" * 5000)
            while not group.others_failed():
                time.sleep(0.01)

    with ThreadPoolExecutor(3) as pool:
        errors = [each.exception(60) for each in [pool.submit(run, rank) for rank in range(3)]]
    assert list(map(type, errors)) == [InputError, OSError, InputError]
    assert str(errors[0]) == str(errors[2]) == f"process 1 stopped: {errors[1]}"


def test_a_failure_is_passed_on_although_the_disk_is_full(environment, tmp_path):
    mount = f"mount -t tmpfs -o size=64k tmpfs {tmp_path}"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount]).returncode:
        pytest.skip("this system cannot mount a small private file system")
    program = """if True:
        import sys
        from pathlib import Path
        from latent_ood.cluster.notes import Notes
        notes = Notes(Path(sys.argv[1]), "job", 0, 1)
        notes.post()
        try:
            Path(sys.argv[1], "filler").write_bytes(bytes(2**20))
        except OSError as error:
            notes.post(failure=str(error))
        print(notes.read()[0]["failure"])"""
    words = ["unshare", "-rm", "sh", "-c", f'{mount}; "$@"', "sh", sys.executable, "-c", program, tmp_path]
    assert "No space left" in subprocess.check_output(words, env=environment, text=True)
