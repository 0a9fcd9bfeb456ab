"""Fitting, calibrating and scoring, against each detector's twin in pytorch-ood, with the same settings."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from benchmarks import latents
from benchmarks.harness import Case, Inputs, Work

import latent_ood as lo
from latent_ood.detectors import parse_method

_CALIBRATION, _ALPHA = 2000, 0.01
ON_LOGITS = ("msp", "max_logit", "energy", "gen")
TWINS = ("knn:k=50", "mahalanobis", "mahalanobis:relative", "vim", "nnguide", "fdbd", "react", "scale", *ON_LOGITS)


def _arrays(inputs: Inputs, width: int, method: str) -> tuple[list[np.ndarray], np.ndarray, tuple[np.ndarray, ...]]:
    """The reference, calibration and queries, as logits if the method takes only those; labels; and the head."""
    arrays = latents.load(width, inputs.data, inputs.cache)
    head, sets = (
        (arrays["weights"], arrays["bias"]),
        [arrays["reference"], *np.split(arrays["queries"], [_CALIBRATION])],
    )
    return [x @ head[0] + head[1] for x in sets] if method in ON_LOGITS else sets, arrays["labels"], head


def ours(text: str, sets: list[np.ndarray], labels: np.ndarray, head: tuple[np.ndarray, ...]) -> Work:
    """Returns scores and decisions for the last of `sets`."""
    (method, options), key = parse_method(text), "logits" if text in ON_LOGITS else "features"
    reference, calibration, queries = ({key: rows} for rows in sets)
    options |= (
        {"labels": labels} if method == "mahalanobis" else {} if method in ("knn", *ON_LOGITS) else {"head": head}
    )

    def work() -> tuple[np.ndarray, np.ndarray]:
        detector = lo.fit_detector(method, reference, calibration=calibration, alpha=_ALPHA, **options)
        return (scores := detector.score(queries)), scores > detector.threshold

    return work


def theirs(text: str, sets: list[np.ndarray], labels: np.ndarray, head: tuple[np.ndarray, ...]) -> Work:
    import torch
    from pytorch_ood import detector as peer

    torch.set_grad_enabled(False)
    (reference, calibration, queries), targets = map(torch.from_numpy, sets), torch.from_numpy(labels).long()
    linear = torch.nn.Linear(*head[0].shape)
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
        threshold, scores = np.quantile(score(calibration).numpy(), 1 - _ALPHA), score(queries).numpy()
        return scores, scores > threshold

    return work


def _prepared(side: Any, inputs: Inputs, width: int, text: str) -> Work:
    return side(text, *_arrays(inputs, width, text))


def _ranks_agree(text: str, answers: dict[str, Any]) -> tuple[bool, str]:
    from scipy.stats import spearmanr

    # Its Mahalanobis has no shrinkage, and its GEN clamps probabilities at 1e-7.
    correlation = spearmanr(*(scores for scores, _ in answers.values())).statistic
    return correlation > (
        0.95 if text.startswith(("mahalanobis", "gen")) else 0.99
    ), f"rank correlation {correlation:.4f}"


def cases(inputs: Inputs) -> Iterator[Case]:
    for width in (256, 2048):
        for text in TWINS:
            sides = {
                name: partial(_prepared, x, inputs, width, text)
                for name, x in (("ours", ours), ("pytorch-ood", theirs))
            }
            yield Case(f"{text}, {width} wide", sides, partial(_ranks_agree, text))
