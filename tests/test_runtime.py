"""The process-wide settings, each in a new process: JAX reads them as it is imported."""

import subprocess
import sys

import pytest

COMPILE = """if True:
    from unittest import mock
    from latent_ood import runtime
    runtime.configure()
    import jax
    from jax._src import compiler
    with mock.patch.object(compiler, "backend_compile_and_load", wraps=compiler.backend_compile_and_load) as build:
        assert jax.jit(lambda x: x + 1)(1) == 2
    options = build.call_args.args[3].executable_build_options.debug_options
    print(options.xla_gpu_per_fusion_autotune_cache_dir + options.xla_gpu_kernel_cache_file, end="")"""


def compile_with(environment, **own):
    """Prints the paths of XLA's own caches."""
    env = {name: value for name, value in environment.items() if not name.startswith("JAX_") or "CACHE" not in name}
    env |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"} | {name: str(value) for name, value in own.items()}
    return subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True, check=True)


def test_programs_are_cached_but_autotuning_only_if_the_user_asks(environment, tmp_path):
    assert compile_with(environment, XDG_CACHE_HOME=tmp_path).stdout == ""
    assert list((tmp_path / "latent_ood/xla").glob("jit*"))
    asked = compile_with(environment, XDG_CACHE_HOME=tmp_path / "new", JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES="all")
    assert "autotune" in asked.stdout


@pytest.fixture
def unwritable(tmp_path):
    """Even for root."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


def test_an_unwritable_default_cache_is_silently_done_without(environment, unwritable):
    assert "cache" not in compile_with(environment, XDG_CACHE_HOME=unwritable).stderr


def test_an_unwritable_cache_of_the_users_choice_only_warns(environment, unwritable):
    assert "compilation cache" in compile_with(environment, JAX_COMPILATION_CACHE_DIR=unwritable).stderr


def test_a_file_that_the_users_code_leaves_open_is_flushed(environment, tmp_path):
    (tmp_path / "own.py").write_text("class Mine:\n    log = open('log', 'w')\n    log.write('kept')")
    program = "from latent_ood import plugins, runtime; runtime.configure(); plugins.named_code('own.py:Mine')"
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "kept"
