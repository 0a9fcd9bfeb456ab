"""Real processes that start quickly: each is forked from a server that has done the slow imports, and nothing else."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["forking", "preloading"])


def _run(name, args, env, folder):
    import jax

    for number, stream in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{folder}/{stream}", os.O_WRONLY | os.O_APPEND), number)
    os.environ.update(env)
    # JAX is imported already, too early for the variables that the commands set.
    jax.config.update("jax_compilation_cache_dir", f"{env['XDG_CACHE_HOME']}/latent_ood/xla")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.config.update("jax_num_cpu_devices", int(env.get("JAX_NUM_CPU_DEVICES", 2)))
    sys.argv = [name, *args]
    runpy.run_module(f"latent_ood.{name}", run_name="__main__")


class Forked:
    def __init__(self, name, args, env):
        self._output = tempfile.TemporaryDirectory()
        for stream in ("stdout", "stderr"):
            Path(self._output.name, stream).touch()
        self.process = CONTEXT.Process(target=_run, args=(name, list(map(str, args)), env, self._output.name))
        self.process.start()

    def result(self, timeout=500):
        self.process.join(timeout)
        code = self.process.exitcode
        self.process.kill()
        texts = (Path(self._output.name, stream).read_text(encoding="utf-8") for stream in ("stdout", "stderr"))
        return subprocess.CompletedProcess([], code, *texts)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()
