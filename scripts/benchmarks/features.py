"""Our other features from Python, at a size and at ten times it, and then from the command line."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from support.harness import Case, Work
from support.inputs import Arrays, Inputs
from verdicts.bridge import Alibi

import latent_ood as lo
from benchmarks import commands, samples

_PERMUTATIONS = 20  # the fewest with which MMD can test at 5%; its default of 100 takes about five times as long


def _fit(roles: list[str], inputs: Inputs, count: int) -> Work:
    [rows] = samples.rows(count)
    return lambda: lo.fit_detector("auto", {role: rows[role] for role in roles}).threshold


def _compare(inputs: Inputs, count: int) -> Work:
    """With no outliers, so each class is left out in turn."""
    [rows] = samples.rows(max(count, 200))
    return lambda: lo.compare_detectors(rows["features"], labels=rows["labels"], alpha=0.1).table


def _monitored(inputs: Inputs, count: int) -> tuple[Arrays, Arrays, Arrays]:
    """A reference and held-out rows, 10,000 of each, and a drifted batch."""
    reference, held_out, batch = samples.rows(*[500 if inputs.small else 10_000] * 2, count)
    return reference, held_out, samples.drifted(batch)


def _calling(method: str, inputs: Inputs, count: int) -> Work:
    reference, held_out, batch = _monitored(inputs, count)
    return partial(getattr(lo.fit_detector("auto", reference, calibration=held_out), method), batch)


def _mmd(inputs: Inputs, count: int) -> Work:
    (_, held_out, batch), peer = _monitored(inputs, count), Alibi(inputs.alibi)
    # Its own rule for the kernel's width, on a sample. On all pairs that would add half a minute to the untimed fit.
    sigma = float(np.median(np.linalg.norm(np.diff(held_out["features"], axis=0), axis=1))) / 2**0.5
    peer.fit("MMD", held_out["features"], sigma=sigma, n_permutations=_PERMUTATIONS)
    return partial(peer.has_drifted, batch["features"])


def _all_see_drift(answers: dict[str, lo.Verdict | bool]) -> tuple[bool, str]:
    blind = [side for side, answer in answers.items() if not getattr(answer, "drifted", answer)]
    return not blind, f"{', '.join(blind) or 'no side'} misses the drift"


def _save(inputs: Inputs, count: int) -> Work:
    return partial(lo.fit_detector("auto", *samples.rows(count)).save, inputs.cache / "features" / "saved")


def _load(inputs: Inputs, count: int) -> Work:
    _save(inputs, count)()
    return lambda: lo.load_detector(inputs.cache / "features" / "saved").threshold


def _perturbed(inputs: Inputs, count: int) -> Work:
    model, images = lo.load_model(samples.demo(inputs)), samples.chips(inputs, count)
    return lambda: len(model.embed(images, perturbed=True))


def _load_dinov2() -> Work:
    return lambda: lo.load_model(samples.DINOV2).views


def _bootstrap(inputs: Inputs, count: int) -> Work:
    return partial(lo.ood_metrics, *np.random.default_rng(0).normal([[0], [1]], size=(2, count)), resamples=1000)


def _divergence(inputs: Inputs, count: int) -> Work:
    return partial(lo.henze_penrose, *(rows["features"] for rows in samples.rows(count, count)))


def _accuracy(inputs: Inputs, count: int) -> Work:
    source, batch = samples.rows(2000, count)
    features = batch["features"], source["features"]
    return partial(lo.estimate_accuracy, batch["logits"], source["logits"], source["labels"], *features)


def _checkpoint(inputs: Inputs, count: int) -> Work:
    from latent_ood.training import checkpoints
    from latent_ood.training.step import State

    weights = {str(layer): np.random.default_rng(0).random(count // 100, np.float32) for layer in range(100)}
    state, folder = State(np.array(0), np.array(0), weights, [weights, weights]), inputs.cache / "features/checkpoints"
    # Only the epoch is the answer, or the state would be sent back.
    return lambda: (checkpoints.save(folder, 1, state), checkpoints.newest(folder)[0])


def cases(inputs: Inputs) -> Iterator[Case]:
    yield from commands.cases(inputs)
    for name, prepare, count in (
        ("fit_detector with auto, rows", partial(_fit, ["features"]), 2000),
        ("fit_detector with auto and a linear classifier, rows", partial(_fit, ["features", "labels"]), 2000),
        ("compare_detectors with each class left out, rows", _compare, 200),
        ("decide, rows", partial(_calling, "decide"), 1000),
        ("save, rows of reference", _save, 5000),
        ("load_detector, rows of reference", _load, 5000),
        ("embed with perturbed=True on the demo's network, images", _perturbed, 100),
        ("1000 bootstrap resamples, scores a side", _bootstrap, 1000),
        ("henze_penrose, rows a side", _divergence, 500),
        ("estimate_accuracy, rows", _accuracy, 10_000),
        ("writing and verifying a checkpoint, weights", _checkpoint, 276_000),
    ):
        for size in samples.sizes(inputs, count):
            yield Case(f"{name}: {size}", {"ours": partial(prepare, inputs, size)})
    if not inputs.small:
        yield Case("load_model, DINOv2-small", {"ours": _load_dinov2})
    for size, has_peer in zip(samples.sizes(inputs, 1000), (inputs.alibi, False), strict=False):
        sides = {"ours": partial(_calling, "assess", inputs, size)}
        sides |= {f"alibi-detect, MMD of {_PERMUTATIONS} permutations": partial(_mmd, inputs, size)} if has_peer else {}
        yield Case(f"assess, rows: {size}", sides, _all_see_drift, fresh=bool(has_peer))  # which frees its gigabytes
