"""Every detector on real features: its false-alarm rate, and its AUROC beside pytorch-ood's.

    pip install ".[benchmark]" torch timm "pytorch-ood==0.4.*"
    python scripts/check_detectors.py --data=DATA

DATA holds `mstar10` and `ucmerced`. The features are made once, and shared with `benchmark.py`. Without
pytorch-ood, its columns are skipped.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))
sys.path.append(str(ROOT / "tests"))

import numpy as np
import pandas as pd
import platformdirs
from benchmarks import detectors, harness, latents
from sklearn.linear_model import LogisticRegression
from support import rehearsal

import latent_ood as lo
from latent_ood.detectors import METHODS, parse_method
from latent_ood.report.open_set_paper import SETTINGS
from latent_ood.shifts import shifted
from latent_ood.studies.cache import cached
from latent_ood.studies.shift.study import load_data
from latent_ood.workdir import Workdir

_ALPHA = 0.05


def false_alarms(
    text: str, splits: int, record: lo.Embedding, items: np.ndarray, fitted: int, grouped: bool = True
) -> float:
    """The mean rate on other items, when the detector gets the rows of `fitted` random ones and calibrates itself."""
    (method, options), rates = parse_method(text), []
    options |= {"layers": ["features", *record.layers]} if method == "layered_knn" else {}
    for seed in range(splits):
        given = np.isin(items, np.random.default_rng(seed).permutation(np.unique(items))[:fitted])
        groups = items[given] if grouped else None
        detector = lo.fit_detector(method, record[given], groups=groups, alpha=_ALPHA, seed=seed, **options)
        rates.append(detector.is_outlier(record[~given]).mean())
    return 100 * np.mean(rates)


def aurocs(
    name: str, reference: lo.Embedding, known: np.ndarray, unknown: np.ndarray
) -> dict[tuple[str, str], pd.Series]:
    def auroc(side: Callable[..., Callable], text: str) -> float:
        sets = [reference.features, known, np.concatenate([known, unknown])]
        sets = [x @ reference.head[0] + reference.head[1] for x in sets] if text in detectors.ON_LOGITS else sets
        scores = side(text, sets, reference.labels, reference.head)()[0]
        return 100 * lo.ood_metrics(scores[: len(known)], scores[len(known) :])["auroc"]

    sides = {"ours": detectors.ours, "pytorch-ood": detectors.theirs}
    columns = {
        (name, side): pd.Series({text: auroc(run, text) for text in detectors.TWINS})
        for side, run in sides.items()
        if not harness.missing_packages(side)
    }
    barely = {
        text: auroc(detectors.ours, f"{text}:shrinkage=1e-9") for text in detectors.TWINS if "mahalanobis" in text
    }
    return columns | {(name, "ours, shrinkage 1e-9"): pd.Series(barely)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=platformdirs.user_cache_path("latent_ood") / "benchmark")
    parser.add_argument("--small", action="store_true", help="rehearse with tiny networks, and no download")
    args = parser.parse_args()
    inputs = harness.Inputs.of(args.data, args.cache, args.small)
    splits, fitted_scenes, fitted_chips = (2, 100, 100) if args.small else (10, 700, 1200)
    resnet50 = rehearsal.resnet50("microsoft/resnet-50", inputs.cache, args.small)
    if absent := harness.missing_packages("pytorch-ood"):
        print(f"pytorch-ood is skipped; not installed: {', '.join(absent)}")

    def aerial() -> dict[str, np.ndarray]:
        record = lo.load_model(resnet50).embed(args.data / "ucmerced")
        return {"features": record.features, "frozen_stage3": record.layers["frozen_stage3"], "labels": record.labels}

    # UC Merced: a linear head on ImageNet's features, trained on 70% of Setting 1's known classes.
    arrays = cached(inputs.cache / "ucmerced.npz", resnet50, aerial)
    known, unknown = (np.isin(arrays["labels"], SETTINGS["1"][part].split()) for part in ("known", "unknown"))
    trains = known & (np.random.default_rng(0).random(len(known)) < 0.7)
    probe = LogisticRegression(max_iter=500).fit(arrays["features"][trains], arrays["labels"][trains])
    head = probe.coef_.T.astype(np.float32), probe.intercept_.astype(np.float32)
    scenes = lo.Embedding(
        arrays["features"], None, {"frozen_stage3": arrays["frozen_stage3"]}, arrays["labels"], head=head
    )

    # MSTAR: noisy copies of the 15° chips, which the network never saw.
    radar, workdir = latents.load(256, inputs, latents.rectified), Workdir(latents.radar_workdir(inputs, 256))
    [test] = (each for each in load_data(workdir.read()[0]).tests if each.name == "test_clean")
    chips, head = np.arange(len(radar["queries"])) % len(test.ids), (radar["weights"], radar["bias"])
    copies = lo.Embedding(radar["queries"], labels=test.labels[chips], head=head)

    cases = {
        "UC Merced, n < d": (scenes[~trains], np.arange((~trains).sum()), fitted_scenes),
        "MSTAR": (copies[: len(test.ids)], chips[: len(test.ids)], fitted_chips),
        "copies as groups": (copies, chips, fitted_chips),
        "copies, no groups": (copies, chips, fitted_chips, False),
    }
    texts = [*METHODS, "mahalanobis:normalize", "mahalanobis:relative"]
    rates = {name: {text: false_alarms(text, splits, *case) for text in texts} for name, case in cases.items()}
    print(
        f"Percent flagged at alpha={_ALPHA}, over {splits} splits", pd.DataFrame(rates).round(1).to_string(), sep="\n"
    )

    blurred = lo.load_model(workdir.path).embed(shifted(test.images[::2], "blur", 2), value_range=(-1, 1)).features
    numbered = replace(scenes[trains], labels=np.unique(scenes.labels[trains], return_inverse=True)[1])
    table = aurocs("UC Merced", numbered, scenes.features[known & ~trains], scenes.features[unknown])
    reference = lo.Embedding(radar["reference"], labels=radar["labels"], head=head)
    table |= aurocs("MSTAR, blurred", reference, copies.features[: len(test.ids)], blurred)
    print("AUROC", pd.DataFrame(table).round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
