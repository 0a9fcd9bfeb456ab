"""Fitting, calibrating and scoring, against each detector's twin in pytorch-ood, with the same settings."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from benchmarks import latents
from benchmarks.harness import Case, Inputs, Work

import latent_ood as lo
from latent_ood.detectors import parse_method

_ALPHA = 0.01
ON_LOGITS = ("msp", "max_logit", "energy", "gen")
TWINS = ("knn:k=50", "mahalanobis", "mahalanobis:relative", "vim", "nnguide", "fdbd", "react", "scale", *ON_LOGITS)

_load = partial(latents.load, stand_in=latents.rectified)


def arguments(arrays: latents.Arrays, text: str) -> tuple[list[np.ndarray], np.ndarray, tuple[np.ndarray, ...]]:
    """The reference, calibration and queries, as logits if the method takes only those; labels; and the head."""
    head, calibration = (arrays["weights"], arrays["bias"]), max(100, len(arrays["queries"]) // 5)
    sets = [arrays["reference"], *np.split(arrays["queries"], [calibration])]
    return [x @ head[0] + head[1] for x in sets] if text in ON_LOGITS else sets, arrays["labels"], head


def ours(text: str, sets: list[np.ndarray], labels: np.ndarray, head: tuple[np.ndarray, ...]) -> Work:
    """Returns scores and decisions for the last of `sets`."""
    (method, options), key = parse_method(text), "logits" if text in ON_LOGITS else "features"
    reference, calibration, queries = ({key: rows} for rows in sets)
    options |= (
        {"labels": labels} if method == "mahalanobis" else {} if method in ("knn", *ON_LOGITS) else {"head": head}
    )

    def work() -> tuple[np.ndarray, np.ndarray]:
        detector = lo.fit_detector(method, reference, calibration=calibration, alpha=_ALPHA, **options)
        return (scores := np.asarray(detector.score(queries))), scores > detector.threshold

    return work


def theirs(text: str, sets: list[Any], labels: np.ndarray, head: tuple[np.ndarray, ...], device: str = "cpu") -> Work:
    import torch
    from pytorch_ood import detector as peer

    torch.set_grad_enabled(False)
    # Its kNN is scikit-learn's, and refuses a reference that is on a GPU.
    device = "cpu" if text.startswith("knn") else device
    reference, calibration, queries = (torch.as_tensor(rows, device=device) for rows in sets)
    targets, linear = torch.as_tensor(labels, device=device).long(), torch.nn.Linear(*head[0].shape, device=device)
    linear.load_state_dict({"weight": torch.from_numpy(head[0].T), "bias": torch.from_numpy(head[1])})

    def fitted() -> Any:
        if text in ON_LOGITS:
            kinds = {"msp": peer.MaxSoftmax, "max_logit": peer.MaxLogit, "energy": peer.EnergyBased}
            return kinds.get(text, partial(peer.GEN, M=100 if len(head[1]) > 100 else None))(None).predict_logits
        if text == "react":
            return peer.ReAct(None, linear).fit_feature_maps(reference, targets).predict_feature_maps
        if text == "scale":
            scale = peer.SCALE(None, lambda maps: linear(maps.flatten(1)), percentile=0.85)
            return lambda rows: scale.predict_feature_maps(rows[:, :, None, None])
        build = {
            "mahalanobis": peer.Mahalanobis,
            "mahalanobis:relative": peer.RMD,
            "vim": partial(peer.ViM, d=min(reference.shape) // 2, w=linear.weight, b=linear.bias),
            "nnguide": partial(peer.NNGuide, head=linear),
            "fdbd": partial(peer.fDBD, head=linear),
        }.get(text) or partial(peer.KNN, **parse_method(text)[1])
        return build(None).fit_features(reference, targets).predict_features

    def work() -> tuple[np.ndarray, np.ndarray]:
        # It has no threshold of its own, so it gets the least that a user would add: a quantile.
        score = fitted()
        threshold, scores = np.quantile(score(calibration).cpu().numpy(), 1 - _ALPHA), score(queries).cpu().numpy()
        return scores, scores > threshold

    return work


def _prepared(side: Any, inputs: Inputs, width: int, text: str) -> Work:
    return side(text, *arguments(_load(width, inputs), text))


def rank_correlation(text: str, first: np.ndarray, second: np.ndarray) -> tuple[bool, float]:
    """Whether it is as high as a twin's should be, and its value."""
    from scipy.stats import spearmanr

    # Its Mahalanobis has no shrinkage, and its GEN clamps probabilities at 1e-7.
    correlation = spearmanr(first, second).statistic
    return correlation > (0.95 if text.startswith(("mahalanobis", "gen")) else 0.99), correlation


def _ranks_agree(text: str, answers: dict[str, Any]) -> tuple[bool, str]:
    agree, correlation = rank_correlation(text, *(scores for scores, _ in answers.values()))
    return agree, f"rank correlation {correlation:.4f}"


def _follows_its_definition(inputs: Inputs, width: int, text: str, answers: dict[str, Any]) -> tuple[bool, str]:
    import references

    arrays, (method, options), (found, _) = _load(width, inputs), parse_method(text), answers["ours"]
    head = arrays["weights"].astype(float), arrays["bias"].astype(float)
    fit, new = (
        lo.Embedding(rows.astype(float), rows @ head[0] + head[1], labels=labels, head=head)
        for rows, labels in ((arrays["reference"], arrays["labels"]), (arrays["queries"][-len(found) :], None))
    )
    expected = getattr(references, method)(fit, new, **options)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    return error <= 1e-3, f"error against float64 {error:.0e}"


def cases(inputs: Inputs) -> Iterator[Case]:
    for width in (256, 2048):
        columns = _load(width, inputs)["reference"].shape[1]
        for text in TWINS:
            sides = {
                name: partial(_prepared, x, inputs, width, text)
                for name, x in (("ours", ours), ("pytorch-ood", theirs))
            }
            # At full size the definitions would take longer than the benchmark.
            check = partial(_follows_its_definition, inputs, width, text) if inputs.small else None
            yield Case(f"{text}, {columns} wide", sides, check, partial(_ranks_agree, text))
