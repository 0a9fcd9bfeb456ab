import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from forking import Forked

ROOT = Path(__file__).resolve().parents[1]

# Several devices, so that `pmap` really maps.
jax.config.update("jax_num_cpu_devices", 3)

# What the garbage collector reports belongs to whichever earlier test left it, such as one with a truncated file.
no_warnings = pytest.mark.filterwarnings(
    "error", "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that runs a command or a script is slow."""
    for item in items:
        if "environment" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def lowered_for_cuda(function, *arguments):
    """The program's text, once it is seen to call nothing on the host and to keep every product in full float32."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)|custom_call", text)
    assert all("HIGHEST" in line for line in re.findall(r"stablehlo\.(?:dot|convolution).*", text))
    return text


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real images are not at ../shared/data")
    return folder


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """For a command. The compilation cache is shared by pytest's workers, and is new in each run."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    return os.environ | {"XDG_CACHE_HOME": str(cache)}


@pytest.fixture(scope="session")
def command(environment):
    """Runs `python -m latent_ood.NAME` in a process of its own: a forked one, or with `fresh` as a user would."""

    def run(name, *args, expect=0, wait=True, fresh=False, **env):
        if fresh:
            words = [sys.executable, "-m", f"latent_ood.{name}", *map(str, args)]
            result = subprocess.run(words, env=environment | env, capture_output=True, encoding="utf-8", timeout=500)
        else:
            running = Forked(name, args, environment | env)
            if not wait:
                return running
            result = running.result()
        assert result.returncode == expect, result.stderr[-3000:]
        return result

    return run


@pytest.fixture(scope="session")
def refusal(command):
    """Runs a command that must fail with one line, and returns the line."""

    def run(name, *args):
        [line] = command(name, *args, expect=2).stderr.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture
def alibi(tmp_path):
    """A stand-in for alibi-detect's Python, which calls every batch drifted."""
    script = "import sys\nfor _ in sys.stdin: print('true', flush=True)"
    (python := tmp_path / "python").write_text(f"#!{sys.executable}\n{script}")
    python.chmod(0o700)
    return python
