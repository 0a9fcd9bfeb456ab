"""Saved analyses whose figures are made up, so that what a report should say of them is known."""

import json

import numpy as np
import pandas as pd
from scipy import stats

from latent_ood.report.saved import Saved
from latent_ood.settings import as_stored, load_config

COLUMNS = ["seed", "dataset", "method", "k", "alpha", "threshold_rule", "metric", "value"]
OTHER_METRICS = ("aupr_in", "aupr_out", "fpr95_id_positive", "fpr95_ood_positive")


def rows(metric, dataset, values, **columns):
    """A row for each seed whose value is not None."""
    own = {"metric": metric, "dataset": dataset, **columns}
    return [own | {"seed": seed, "value": value} for seed, value in enumerate(values) if value is not None]


def save(folder, config, seeds, results, sets, **summary):
    config = as_stored(load_config(config)) | {"num_seeds": seeds}
    sets = {name: {"title": name, "size": size, "chips": chips} for name, (size, chips) in sets.items()}
    summary = {"config": config, "fingerprint": "0", "environment": {}, "notes": [], "sets": sets} | summary
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "analysis.json").write_text(json.dumps(summary))
    pd.DataFrame(results, columns=COLUMNS).to_csv(folder / "results.csv", index=False)
    return Saved(folder)


def benchmark(folder, aurocs, false_alarms=None, accuracies=None, far=None, names=("a",), notes=()):
    """`aurocs` are each method's on every near set, by seed. FPR95 is what they lack of 1."""
    seeds = len(next(iter(aurocs.values())))
    results = rows("accuracy", "test", accuracies or [0.9] * seeds)
    for method, near in aurocs.items():
        rate = (false_alarms or {}).get(method, 0.04)
        results += rows("outlier_rate", "test", [x and rate for x in near], method=method)
        for name, own in {
            **dict.fromkeys([*names, "near"], near),
            **dict.fromkeys(["z", "far"], (far or aurocs)[method]),
        }.items():
            for metric in ("auroc", "outlier_rate", *OTHER_METRICS):
                values = [x and 1 - x for x in own] if metric.startswith("fpr") else own
                results += rows(metric, name, values, method=method)
    sets = {"validation": (1000, 1000)} | dict.fromkeys(["test", *names, "z"], (5000, 5000))
    groups = {"near": dict.fromkeys(names, True), "far": {"z": True}}
    return save(
        folder, "cifar10", seeds, results, sets, methods=list(aurocs), groups=groups, caveat="", notes=list(notes)
    )


def shift(folder, seeds=4, algorithm1=None, copies=1, slope=0.0, flagged=0.2, accuracy=0.8, estimate=0.8):
    """On `sample`'s sets. `algorithm1` has rates by set and k. The rest is of `target_clean`, where accuracy rises
    with the share of inliers by `slope`."""
    rng, results, arrays = np.random.default_rng(0), [], {}
    labelled, methods = ["test_noisy", "source_clean", "target_clean"], ["knn", "msp"]
    for name in ["reference", "validation", *labelled, "rayleigh"]:
        is_shifted, luck = name in ("target_clean", "rayleigh"), rng.uniform(-0.005, 0.005, (2, seeds))
        luck -= luck.mean(1, keepdims=True)
        right = accuracy + luck[0] - slope * luck[1] if is_shifted else 0.95 + luck[0]
        if name != "rayleigh":
            results += rows("accuracy", name, right) + rows("mean_class_accuracy", name, right)
        for method, ks in (("knn", (1, 10, 100)), ("msp", (None,))):
            arrays[f"risk/{name}/{method}"] = np.linspace(0, 0.2, 100) ** (1 + (method == "msp"))
            for k in ks:
                own = {"method": method, "k": k}
                results += rows("auroc", name, (0.9 - 0.1 * (k is None) if is_shifted else 0.5) + luck[0], **own)
                results += rows("aurc", name, 0.1 - 0.05 * (k is None) + luck[0], **own)
                for rule in ("conformal", "conformal_clean", "algorithm1")[: 2 + bool(k)]:
                    rate = (algorithm1 or {}).get((name, k)) if rule == "algorithm1" else None
                    rates = (rate or (flagged if is_shifted else 0.008)) + luck[1] / 2
                    results += rows("outlier_rate", name, rates, threshold_rule=rule, **own)
                    if rule == "algorithm1" and name in labelled and seeds > 2:
                        for part, value in zip("rp", stats.pearsonr(-rates, right), strict=True):
                            results += [
                                {"metric": f"pearson_{part}", "dataset": name, "value": value, "threshold_rule": rule}
                                | own
                            ]
        results += rows("divergence", name, 0.5 + luck[0])
        for end, offset in (("", 0), ("_low", -0.03), ("_high", 0.03)) if name in labelled else ():
            values = [(estimate if is_shifted else 0.95) + offset] * seeds
            results += rows(f"accuracy_estimate{end}", name, values, method="geometry")
        arrays[f"set/{name}"] = rng.uniform(-1, 1, (10, 8, 8, 1))
    sets = dict.fromkeys([*labelled, "rayleigh", "validation", "calibration_clean"], (1000, 1000))
    saved = save(
        folder,
        "sample",
        seeds,
        results,
        sets | {"reference": (800 * copies, 800)},
        methods=methods,
        tests=[*labelled, "rayleigh"],
        instances=dict(zip("ABCD", range(seeds), strict=False)),
        calibration={"conformal": "test_noisy", "conformal_clean": "calibration_clean"},
        source="calibration_clean",
        training_title="train",
    )
    np.savez(folder / "examples.npz", augmentation=rng.uniform(-1, 1, (4, 4, 8, 8, 1)), **arrays)
    return saved


def open_set(folder, aurocs, alpha=0.05):
    """In the paper's Setting 1, with no arrays. Each interval over test images reaches a point either way."""
    results = []
    for method, own in aurocs.items():
        results += rows("auroc", "test", own, method=method) + rows(
            "accuracy", "test", [0.99] * len(own), method=method
        )
        results += rows("outlier_rate", "unknown", own, method=method, alpha=alpha)
        for end, offset in (("low", -0.01), ("high", 0.01)):
            results.append(
                {"metric": f"auroc_images_{end}", "dataset": "test", "method": method, "value": np.mean(own) + offset}
            )
    sets = {"test": (210, 210), "unknown": (700, 700)}
    return save(folder, "ucm_cpu:1", len(own), results, sets, methods=list(aurocs), sizes={"test": 210})
