"""Shows that memory stays flat on large synthetic inputs. It needs Linux, and 13 GB of disk.

    python scripts/check_scale.py [--references=2000000] [--images=100000]

Private memory is the process's anonymous resident memory: pages of a mapped file are the system's to drop.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import support
from benchmarks import knn, latents
from PIL import Image
from support import ROOT, machine
from support.inputs import Inputs

from latent_ood.kernels.rows import blocks

_K, _QUERIES = 50, 1000
_SEARCH = """
import sys, numpy as np, jax, latent_ood as lo
jax.config.update("jax_num_cpu_devices", 2)
queries, reference = np.load("queries.npy"), np.load("reference.npy", mmap_mode="r")
np.save("found.npy", lo.kth_neighbor_distance(queries, reference, {k}, devices={devices}))
"""


def measured(title: str, folder: Path, words: list[str]) -> None:
    """Runs Python with those arguments, and prints its time and its peak of private memory."""
    peak, start, environment = 0, time.perf_counter(), os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, *words], cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = np.fmax(peak, machine.memory_mb("RssAnon", process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{title} failed")
    print(f"{title:52}{time.perf_counter() - start:7.1f} s {peak:7.0f} MB", flush=True)


def detect(line: str) -> list[str]:
    return ["-m", "latent_ood.detect", *line.split()]


def references(inputs: Inputs, count: int) -> None:
    folder, rng = inputs.cache, np.random.default_rng(0)
    arrays = latents.synthetic(min(count, 100_000), 2 * _QUERIES, 512)
    stored = np.lib.format.open_memmap(folder / "reference.npy", "w+", np.float32, (count, 512))
    for part in blocks(count, 50_000):  # unit-length mixtures of two points, so that no row repeats
        first, second = arrays["reference"][rng.integers(len(arrays["reference"]), size=(2, part.stop - part.start))]
        stored[part] = (mixed := first + 0.05 * second) / np.linalg.norm(mixed, axis=1, keepdims=True)
    np.save(folder / "queries.npy", arrays["queries"][:_QUERIES])
    np.save(folder / "calibration.npy", arrays["queries"][_QUERIES:])
    truth = knn.float64_distances(arrays["queries"][:8], stored, _K)

    for title, devices in (("on the host", "None"), ("streamed to 2 JAX devices", "jax.devices()")):
        measured(f"{_QUERIES} x {count} x 512, {title}", folder, ["-c", _SEARCH.format(k=_K, devices=devices)])
        np.testing.assert_allclose(np.load(folder / "found.npy")[:8], truth, rtol=1e-4)
    fit = f"fit --reference=reference.npy --calibration=calibration.npy --k={_K} --out=large"
    for line in (fit, "score --detector=large --input=queries.npy --out=scores.csv"):
        measured(f"detect {line.split()[0]} on that reference", folder, detect(line))
    np.testing.assert_allclose(pd.read_csv(folder / "scores.csv").score[:8], truth, rtol=1e-4)


def images(inputs: Inputs, count: int) -> None:
    folder = inputs.cache
    (folder / "known").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(500, 32, 32), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"known/{index:07d}.png")
    measured("train the demo", folder, inputs.train_arguments("demo", "demo", {"num_seeds": 1}))
    measured("detect fit", folder, detect("fit --reference=known --model=demo --out=small"))
    for name, size in (("few", count // 10), ("many", count)):
        (folder / name).mkdir()
        for index in range(size):
            shutil.copyfile(folder / f"known/{index % 500:07d}.png", folder / f"{name}/{index:07d}.png")
        score = detect(f"score --detector=small --input={name} --out=scores.csv")
        measured(f"detect score, {size} images", folder, score)
        np.testing.assert_equal(np.isfinite(pd.read_csv(folder / "scores.csv").score).sum(), size)


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--references", type=int, help="rows; 0 skips that part")
    parser.add_argument("--images", type=int, help="files; 0 skips that part")
    small = parser.parse_args().small
    parser.set_defaults(references=2000 if small else 2_000_000, images=50 if small else 100_000)
    args = parser.parse_args()
    for check, count in ((references, args.references), (images, args.images)):
        if count:
            with tempfile.TemporaryDirectory() as folder:
                check(Inputs(None, Path(folder), small), count)


if __name__ == "__main__":
    main()
