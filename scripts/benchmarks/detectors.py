"""Fitting, calibrating and scoring, against each detector's twin in pytorch-ood, with the same settings.

The methods that it lacks are timed alone.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from support.harness import Case, Work
from support.inputs import Arrays, Inputs

import latent_ood as lo
from benchmarks import latents
from latent_ood.detectors import needs_perturbed, parse_method
from latent_ood.embedding import PERTURBED

_ALPHA = 0.01
_ON_LOGITS = ("msp", "max_logit", "energy", "gen")
_ON_FEATURES = ("knn:k=50", "mahalanobis", "mahalanobis:relative", "vim", "nnguide", "fdbd", "nci", "react", "scale")
TWINS = (*_ON_FEATURES, *_ON_LOGITS)
WITHOUT_TWIN = ("neco", "corp", "weiper", "adascale")
_WITH_CLASSIFIER = "energy, with the classifier that labels bring"
_ALONE = (*WITHOUT_TWIN, "subspace", "layered_knn", "auto", "auto, without labels", _WITH_CLASSIFIER)
UNSHRUNK = ":shrinkage=1e-9"  # its Mahalanobis has no shrinkage, so with this ours is the same estimate


def _sets(text: str, arrays: Arrays) -> list[np.ndarray]:
    """The reference, calibration and queries, as logits if the method takes only those."""
    sets = [arrays[name] for name in ("reference", "calibration", "queries")]
    return [x @ arrays["weights"] + arrays["bias"] for x in sets] if text in _ON_LOGITS else sets


def ours(text: str, arrays: Arrays, device: str | None = None) -> Work:
    """Its work returns the queries' scores and decisions."""
    sets, head = _sets(text, arrays), (arrays["weights"], arrays["bias"])
    if device:
        import jax

        sets, head = jax.block_until_ready(jax.device_put((sets, head)))
    reference, calibration, queries = ({"logits" if text in _ON_LOGITS else "features": rows} for rows in sets)
    method, options = parse_method(text.partition(",")[0])
    if needs_perturbed(method):  # synthetic ones, which take as long to score
        reference, calibration, queries = (lo.Embedding(rows, layers={PERTURBED: 1.1 * rows}) for rows in sets)
    if method == "layered_knn":  # half of the columns stand in for the stage before the last
        reference, calibration, queries = (lo.Embedding(x, layers={"stage": x[:, ::2].copy()}) for x in sets)
    if method in ("mahalanobis", "subspace", "layered_knn"):
        options |= {"labels": arrays["labels"], "own_classes": False}  # no twin fits a classifier either
    elif text in ("auto", _WITH_CLASSIFIER):
        options["labels"] = arrays["labels"]
    if method not in ("knn", "mahalanobis", "subspace", "layered_knn", *_ON_LOGITS):
        options["head"] = head

    def work() -> tuple[np.ndarray, np.ndarray]:
        detector = lo.fit_detector(method, reference, calibration=calibration, alpha=_ALPHA, **options)
        return (scores := np.asarray(detector.score(queries))), scores > detector.threshold

    return work


def theirs(text: str, arrays: Arrays, device: str | None = None) -> Work:
    import torch
    from pytorch_ood import detector as peer

    torch.set_grad_enabled(False)
    # Its kNN is scikit-learn's, and refuses a reference that is on a GPU.
    device = "cpu" if text.startswith("knn") else device
    reference, calibration, queries = (torch.as_tensor(rows, device=device) for rows in _sets(text, arrays))
    targets = torch.as_tensor(arrays["labels"], device=device).long()
    linear = torch.nn.Linear(*arrays["weights"].shape, device=device)
    linear.load_state_dict({"weight": torch.from_numpy(arrays["weights"].T), "bias": torch.from_numpy(arrays["bias"])})

    def fitted() -> Callable[[Any], Any]:
        if text in _ON_LOGITS:
            kinds = {"msp": peer.MaxSoftmax, "max_logit": peer.MaxLogit, "energy": peer.EnergyBased}
            return kinds.get(text, partial(peer.GEN, M=100 if len(linear.bias) > 100 else None))(None).predict_logits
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
            "nci": partial(peer.NCI, head=linear),
        }.get(text) or partial(peer.KNN, **parse_method(text)[1])
        return build(None).fit_features(reference, targets).predict_features

    def work() -> tuple[np.ndarray, np.ndarray]:
        # It has no threshold of its own, so it gets the least that a user would add: a quantile.
        score = fitted()
        threshold, scores = np.quantile(score(calibration).cpu().numpy(), 1 - _ALPHA), score(queries).cpu().numpy()
        return scores, scores > threshold

    return work


def _prepared(side: Callable[..., Work], text: str, load: Callable[[], Arrays], device: str | None) -> Work:
    arrays = load()
    calibration, queries = np.split(arrays["queries"], [max(100, len(arrays["queries"]) // 5)])
    return side(text, arrays | {"calibration": calibration, "queries": queries}, device)


def _ranks_agree(text: str, answers: dict[str, tuple[np.ndarray, np.ndarray]]) -> tuple[bool, str]:
    """Our last side, which has the peer's settings, must rank the queries as the peer does."""
    from scipy.stats import spearmanr

    scores = {name: own for name, (own, _) in answers.items()}
    if (peer := scores.pop("pytorch-ood", None)) is None:
        return 0 < np.ptp(scores["ours"]) < np.inf, "no peer ranks them"
    correlations = {name: spearmanr(own, peer).statistic for name, own in scores.items()}
    bar = 0.95 if text == "gen" else 0.99  # its GEN clamps probabilities at 1e-7
    listed = ", ".join(f"{value:.4f} ({name})" for name, value in correlations.items())
    return np.isfinite(scores["ours"]).all() and list(correlations.values())[-1] > bar, f"rank correlation {listed}"


def twins(size: str, load: Callable[[], Arrays], device: str | None = None) -> Iterator[Case]:
    """With a `device`, as PyTorch names it, each side's inputs start there."""
    for text in TWINS:
        sides = {"ours": partial(_prepared, ours, text, load, device)}
        if text.startswith("mahalanobis"):
            sides["candidate, no shrinkage"] = partial(_prepared, ours, text + UNSHRUNK, load, device)
        sides["pytorch-ood"] = partial(_prepared, theirs, text, load, device)
        yield Case(f"{text}, {size}", sides, partial(_ranks_agree, text), hurried=bool(device))


def cases(inputs: Inputs) -> Iterator[Case]:
    for width in (256, 2048):
        load = partial(latents.load, width, inputs, latents.rectified)
        yield from twins(size := f"{load()['reference'].shape[1]} wide", load)
        for text in _ALONE:
            sides = {"ours": partial(_prepared, ours, text, load, None)}
            yield Case(f"{text}, {size}", sides, partial(_ranks_agree, text))
