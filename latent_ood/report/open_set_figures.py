"""The open-set study's figures. `arrays` is the content of `scores.npz`."""

from typing import Any

import numpy as np

from latent_ood.metrics import roc_curve
from latent_ood.report import plotting
from latent_ood.report.findings import quoted
from latent_ood.report.page import Picture
from latent_ood.report.saved import Saved

Arrays = dict[str, np.ndarray]

_MOST_SPOKES_NAMED = 24  # more names would run into each other


def roc_curves(saved: Saved, arrays: Arrays) -> Picture:
    figure, [[whole, corner]] = plotting.grid(1, 2, plotting.PAGE, 2.9)
    handles = {}
    for number, method in enumerate(saved.summary["methods"]):
        curves = list(map(roc_curve, arrays[f"{method}/known"], arrays[f"{method}/unknown"]))
        # Every curve is straight between these places. Each is taken from both sides, since a curve may jump there.
        places = np.linspace(0, 1, arrays[f"{method}/known"].shape[1] + 1).repeat(2)
        sides = places + np.resize([-1e-9, 1e-9], len(places))
        seeds = 100 * np.array([np.interp(sides, *curve) for curve in curves])
        for axis in (whole, corner):
            axis.fill_between(100 * places, seeds.min(0), seeds.max(0), color=plotting.color(number), alpha=0.13, lw=0)
            [handles[method]] = axis.plot(100 * places, seeds.mean(0), **plotting.line(number))
    whole.set(xlabel="Known images flagged (%)", ylabel="Unknown images flagged (%)", xlim=(-1, 100), ylim=(0, 101))
    corner.set(xlabel="Known images flagged (%)", xlim=(-0.25, 25), ylim=(60, 100.4), yticks=range(60, 101, 10))
    plotting.legend(figure, handles)
    caption = "The mean over seeds, in a band from the lowest to the highest. The right panel enlarges the corner."
    return Picture("roc", "ROC curves", caption, figure)


def histograms(saved: Saved, arrays: Arrays) -> Picture:
    methods, handles = saved.summary["methods"], {}
    figure, axes = plotting.panels(methods)
    styles: dict[str, dict[str, Any]] = {"known": {"fill": True, "alpha": 0.45}, "unknown": {"linewidth": 1.1}}
    for axis, method in zip(axes, methods, strict=True):
        scores = {part: arrays[f"{method}/{part}"][0] for part in styles}
        edges = np.histogram_bin_edges(np.concatenate(list(scores.values())).astype(float), 30)
        for number, (part, values) in enumerate(scores.items()):
            shares = 100 * np.histogram(values, edges)[0] / len(values)
            handles[part] = axis.stairs(shares, edges, color=plotting.color(number), **styles[part])
    figure.supxlabel("Score")
    figure.supylabel("Images (%)")
    plotting.legend(figure, handles)
    return Picture("histograms", "Scores", "Each method's first seed. Larger is more outlying.", figure)


def latent_space(saved: Saved, arrays: Arrays) -> Picture:
    figure, [[axis]] = plotting.grid(1, 1, plotting.COLUMN, 3.1)
    names, anchors = saved.config["data"]["known"], arrays["map/anchors"]
    [unknown] = axis.plot(*arrays["map/unknown"].T, "x", color="0.55", markersize=2, markeredgewidth=0.4)
    for label, (name, (x, y)) in enumerate(zip(names, anchors, strict=True)):
        axis.plot([0, x], [0, y], color=plotting.color(label), linewidth=0.6, zorder=0)
        axis.plot(*arrays["map/test"][arrays["labels"] == label].T, **plotting.points(label), markersize=2.2)
        if len(names) <= _MOST_SPOKES_NAMED:
            turn = np.degrees(np.arctan2(y, x))  # few names lie along the rim, and many along their spokes
            turn = turn % 180 - 90 if len(names) <= 8 else (turn + 90) % 180 - 90
            far, inches = (1.14, 1.1) if len(names) <= 8 else (1.5, 0.7)
            axis.text(far * x, far * y, plotting.fitted(name, inches), ha="center", va="center", rotation=turn)
    reach = 1.95 if 8 < len(names) <= _MOST_SPOKES_NAMED else 1.25
    axis.set(aspect="equal", xlim=(-reach, reach), ylim=(-reach, reach), xticks=[], yticks=[], frame_on=False)
    plotting.legend(figure, {"unknown": unknown})
    caption = (
        f"Test images, for {saved.summary['mapped']}; known ones have their class's colour and shape. Each class pulls "
        "an image toward its spoke's end by their squared cosine, so an image on a class's subspace lies at the tip "
        "and one far from all lies at the centre."
    )
    return Picture("latent", "The latent space", caption, figure)


def worst_images(saved: Saved, arrays: Arrays) -> Picture:
    parts, files = {"test": "known", "unknown": "unknown"}, []
    columns = max(len(arrays[f"worst/{part}"]) for part in parts)
    figure, axes = plotting.grid(2, 1, plotting.PAGE, 2.15)
    for [axis], (part, title) in zip(axes, parts.items(), strict=True):
        images, ids = arrays[f"worst/{part}"], arrays[f"worst/{part}_ids"]
        strip = np.hstack(list(np.pad(images, ((0, 0), (0, 0), (4, 4), (0, 0)), constant_values=255)))
        height = images.shape[1] / (images.shape[2] + 8)
        axis.imshow(strip, extent=(-0.5, len(images) - 0.5, height, 0), interpolation="nearest")
        classes = [plotting.fitted(name.partition("/")[0], 1.07) for name in ids]
        axis.set_xticks(range(len(ids)), classes, fontsize=6)
        axis.set(ylabel=title, yticks=[], xlim=(-0.5, columns - 0.5), frame_on=False)
        axis.tick_params(length=0)
        files.append(", ".join(name.partition("/")[2] or name for name in ids))
    caption = (
        f"Under {quoted(saved.summary['shown'])}, by mean rank over seeds. Above, the known images that look most "
        f"outlying ({files[0]}). Below, the unknown images that look most familiar ({files[1]})."
    )
    return Picture("worst", "The most wrongly scored images", caption, figure)
