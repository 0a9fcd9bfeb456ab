"""Shows that memory stays flat on large synthetic inputs. It needs Linux, and 13 GB of disk.

    python scripts/check_scale.py [--references=2000000] [--images=100000]

Private memory is the process's anonymous resident memory: pages of a mapped file are the system's to drop.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))
sys.path.append(str(ROOT / "tests"))

import numpy as np
import pandas as pd
from benchmarks import latents
from PIL import Image
from scipy.spatial.distance import cdist
from support import rehearsal

from latent_ood.kernels.rows import blocks

_K, _QUERIES = 50, 1000
_SEARCH = """
import sys, numpy as np, jax, latent_ood as lo
jax.config.update("jax_num_cpu_devices", 2)
queries, reference = np.load("queries.npy"), np.load("reference.npy", mmap_mode="r")
np.save("found.npy", lo.kth_neighbor_distance(queries, reference, {k}, devices={devices}))
"""


def measured(title: str, folder: Path, *words: str) -> None:
    peak, start = 0, time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *words], cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{title} failed")
    print(f"{title:52}{time.perf_counter() - start:7.1f} s {peak / 1024:7.0f} MB", flush=True)


def references(folder: Path, count: int) -> None:
    arrays, rng = latents.synthetic(min(count, 100_000), 2 * _QUERIES, 512), np.random.default_rng(0)
    stored, queries = (
        np.lib.format.open_memmap(folder / "reference.npy", "w+", np.float32, (count, 512)),
        arrays["queries"][:_QUERIES],
    )
    for part in blocks(count, 50_000):  # unit-length mixtures of two points, so that no row repeats
        first, second = arrays["reference"][rng.integers(len(arrays["reference"]), size=(2, part.stop - part.start))]
        stored[part] = (mixed := first + 0.05 * second) / np.linalg.norm(mixed, axis=1, keepdims=True)
    np.save(folder / "queries.npy", queries)
    np.save(folder / "calibration.npy", arrays["queries"][_QUERIES:])
    truth = np.partition(np.hstack([cdist(queries[:8], stored[part]) for part in blocks(count, 50_000)]), _K - 1)[
        :, _K - 1
    ]

    def check(found: np.ndarray) -> None:
        np.testing.assert_allclose(found[:8], truth, rtol=1e-4)

    for title, devices in (("on the host", "None"), ("streamed to 2 JAX devices", "jax.devices()")):
        measured(f"{_QUERIES} x {count} x 512, {title}", folder, "-c", _SEARCH.format(k=_K, devices=devices))
        check(np.load(folder / "found.npy"))
    fit = f"fit --reference=reference.npy --calibration=calibration.npy --k={_K} --out=large"
    for words in (fit, "score --detector=large --input=queries.npy --out=scores.csv"):
        measured(f"detect {words.split()[0]} on that reference", folder, "-m", "latent_ood.detect", *words.split())
    check(pd.read_csv(folder / "scores.csv").score)


def images(folder: Path, count: int, small: bool) -> None:
    encoded = [io.BytesIO() for _ in range(500)]
    for file, pixels in zip(
        encoded, np.random.default_rng(0).integers(256, size=(500, 32, 32), dtype=np.uint8), strict=True
    ):
        Image.fromarray(pixels).save(file, "png")
    for name, size in (("known", 500), ("few", count // 10), ("many", count)):
        (folder / name).mkdir()
        for index in range(size):
            (folder / name / f"{index:07d}.png").write_bytes(encoded[index % 500].getvalue())
    measured("train the demo", folder, *rehearsal.train_arguments("demo", folder / "demo", small, {"num_seeds": 1}))
    measured("detect fit", folder, "-m", "latent_ood.detect", "fit", "--reference=known", "--model=demo", "--out=small")
    for name, size in (("few", count // 10), ("many", count)):
        measured(
            f"detect score, {size} images",
            folder,
            "-m",
            "latent_ood.detect",
            "score",
            "--detector=small",
            f"--input={name}",
            "--out=scores.csv",
        )
        np.testing.assert_equal(np.isfinite(pd.read_csv(folder / "scores.csv").score).sum(), size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--references", type=int, help="rows; 0 skips that part")
    parser.add_argument("--images", type=int, help="files; 0 skips that part")
    parser.add_argument("--small", action="store_true", help="rehearse at a tiny size")
    small = parser.parse_args().small
    parser.set_defaults(references=2000 if small else 2_000_000, images=50 if small else 100_000)
    args = parser.parse_args()
    for check, count in ((references, args.references), (partial(images, small=small), args.images)):
        if count:
            with tempfile.TemporaryDirectory() as folder:
                check(Path(folder), count)


if __name__ == "__main__":
    main()
