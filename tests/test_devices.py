"""What the library does to a process, and what it leaves alone. Each test is a new interpreter."""

import subprocess
import sys

import pytest

PRELUDE = """
import os, sys
import numpy as np
import latent_ood as lo
rows = np.random.default_rng(0).random((300, 8), np.float32)
labels = np.arange(300) % 3
"""


@pytest.fixture
def printed(environment):
    def run(program, **env):
        own = {name: x for name, x in environment.items() if name != "XLA_PYTHON_CLIENT_PREALLOCATE"} | env
        result = subprocess.run([sys.executable, "-c", PRELUDE + program], env=own, capture_output=True, timeout=200)
        assert result.returncode == 0, result.stderr.decode()[-3000:]
        return result.stdout.decode().splitlines()

    return run


def test_numpy_input_never_imports_jax_and_a_detector_is_a_pytree_once_it_is_imported(printed):
    program = """
from latent_ood.detectors import METHODS
record = lo.Embedding(rows, None, {"frozen_stage3": rows, "perturbed": rows}, labels, head=(rows[:3], None))
detectors = [lo.fit_detector(method, record) for method in METHODS]
scores = [detector.decide(record).score for detector in detectors]
print("jax" in sys.modules, "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ)
import jax
print(np.allclose(jax.jit(lambda detector, x: detector.score(x))(detectors[-2], rows), scores[-2], atol=1e-5))
"""
    assert printed(program) == ["False False", "True"]


@pytest.mark.parametrize(
    ("call", "env", "expected"),
    [
        ("lo.kth_neighbor_distance(rows, rows, 1)", {}, "False"),
        ("lo.load_model(FOLDER).embed(np.zeros((1, 8, 8, 3), np.uint8))", {}, "False"),
        ("lo.kth_neighbor_distance(rows, rows, 1)", {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "True"),
    ],
)
def test_a_library_call_starts_jax_without_taking_most_of_the_card(printed, tmp_path, call, env, expected):
    """It prints the option that a GPU's client would get, at the moment when JAX starts."""
    program = f"""
from jax._src import xla_bridge
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
from latent_ood.kernels.knn import index
from weights import write_weights
from pathlib import Path
FOLDER, index._LEAST_DEVICE_WORK = write_weights(Path({str(tmp_path)!r})), 1
def starting(*args):
    print(options().get("preallocate"), flush=True)
    os._exit(0)
xla_bridge._init_backend = starting
{call}
"""
    assert printed(program, LATENT_OOD_SCORING="device", **env) == [expected]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.slow
def test_a_forked_child_scores_on_the_host_and_refuses_at_once_what_would_hang(printed):
    program = """
import jax, signal
def attempt(call):
    sys.stdout.flush()
    if not os.fork():
        signal.alarm(60)
        try:
            print(call().shape, flush=True)
        except lo.InputError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
on_host = lo.fit_detector("subspace", rows, labels=labels)
attempt(lambda: on_host.score(jax.numpy.asarray(rows)))
on_device, placed = lo.fit_detector("knn", jax.numpy.asarray(rows)), jax.numpy.asarray(rows)
on_device.score(rows), on_host.score(placed)
attempt(lambda: on_host.score(rows))
attempt(lambda: on_host.score(placed))
attempt(lambda: on_device.score(rows))
attempt(lambda: lo.kth_neighbor_distance(rows, rows, 1, devices=jax.devices()))
"""
    lines = printed(program, LATENT_OOD_SCORING="device")
    assert lines[:2] == ["(300,)"] * 2 and len(lines) == 5
    assert all("forked after JAX had started" in line and "spawn" in line for line in lines[2:])


def test_a_mistyped_choice_is_refused(monkeypatch):
    from latent_ood.devices import accelerators

    monkeypatch.setenv("LATENT_OOD_SCORING", "gpu")
    with pytest.raises(ValueError, match="auto or device, not 'gpu'"):
        accelerators()


def test_a_first_search_makes_none_of_the_callers_programs_compile_again(printed):
    program = """
import jax, jax.numpy as jnp, latent_ood as lo
traces = []
second = lambda rows: lo.kth_neighbor_distance(rows, rows, 2)
search = jax.jit(lambda rows: traces.append(1) or second(rows) + second(fixed))
fixed = jnp.eye(3)
search(fixed)
print(round(float(search(fixed)[0]) ** 2), len(traces))
"""
    assert printed(program, LATENT_OOD_SCORING="device") == ["8 1"]
