import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).resolve().parents[1]

# Several devices, so that `pmap` really maps.
jax.config.update("jax_num_cpu_devices", 3)


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real images are not at ../shared/data")
    return folder


@pytest.fixture(scope="session")
def compilation_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def command(compilation_cache):
    """Runs `python -m latent_ood.NAME` as a user would."""

    def run(name, *args, expect=0, wait=True, **env):
        words = [sys.executable, "-m", f"latent_ood.{name}", *map(str, args)]
        env = os.environ | {"XDG_CACHE_HOME": str(compilation_cache), "PYTHONPATH": str(ROOT)} | env
        if not wait:
            return subprocess.Popen(words, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        result = subprocess.run(words, env=env, capture_output=True, encoding="utf-8", timeout=500)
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
