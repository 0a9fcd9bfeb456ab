"""What `detect` does not make a user wait for: libraries that it will not use, and images that it will refuse."""

import re
import subprocess
import sys

import numpy as np
import pytest
from latents import draw
from trees import write_image
from weights import write_weights

import latent_ood as lo

SLOW = {"jax", "flax", "pandas", "pyarrow", "scipy", "matplotlib", "jinja2", "PIL", "ml_collections"}


def test_scoring_features_imports_no_slow_library(environment, tmp_path):
    """The batch has drifted, so its accuracy is estimated."""
    known, held_out, new = draw(300, 1), draw(300, 2), draw(100, 3, known=False)
    lo.fit_detector("auto", known, calibration=held_out, layers=["features"]).save(tmp_path / "detector")
    np.savez(tmp_path / "new.npz", features=new.features)
    flags = "--detector=detector", "--input=new.npz", "--out=scores.csv", "--json=verdict.json"
    words = [sys.executable, "-X", "importtime", "-m", "latent_ood.detect", "score", *flags]
    done = subprocess.run(words, env=environment, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)
    imported = set(re.findall(r"\| +([\w.]+)", done.stderr))
    assert "latent_ood.api.accuracy" in imported and not imported & SLOW


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("few"), np.random.default_rng(0)
    for name, count in (("known", 21), ("other", 19), ("few", 4)):
        for number in range(count):
            write_image(root / name / "ab"[number % 2] / f"{number}.png", rng.random((8, 8, 3)))
    return root


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit", "needs 99 independent rows to calibrate on and 10 more to fit, not 21"),
        ("fit --alpha=2", "alpha must be"),
        ("fit --alpha=0.04 --calibration={}/other", "needs at least 24 independent calibration items, not 19"),
        ("fit --alpha=0.08 --per-class", "12 independent calibration items of each of 2 classes"),
        ("fit --alpha=0.99 --threshold-rule=algorithm1", "leaves no inlier among 21"),
        ("compare", "no class can be left out"),
        ("compare --outliers={}/other", "needs 19 independent held-out rows"),
        ("compare --alpha=0.5 --outliers={}/few", "few: a set of outliers needs 5"),
    ],
)
def test_too_few_images_are_refused_before_the_model_is_opened(command, images, tmp_path, words, message):
    flags = f"--reference={images}/known", f"--model={tmp_path}/absent", f"--out={tmp_path}/out"
    assert message in command("detect", *words.format(images).split(), *flags, expect=2).stderr


@pytest.mark.parametrize("words", ["--alpha=0.05", "--alpha=0.05 --calibration={}/other"])
def test_just_enough_images_are_not(command, images, tmp_path, words):
    flags = f"--reference={images}/known", f"--model={write_weights(tmp_path)}", f"--out={tmp_path}/out"
    assert "from 19 rows" in command("detect", "fit", "--k=1", *words.format(images).split(), *flags).stdout
