"""The shift study's four figures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from latent_ood.report import plotting
from latent_ood.report.page import Picture
from latent_ood.report.saved import Saved

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _show(axis: "Axes", rows: Sequence[np.ndarray]) -> None:
    """Image j of row i lies at (j, i). They make one mosaic, which draws far faster than an axis each."""
    across, gap = max(map(len, rows)), max(rows[0].shape[1] // 32, 1)
    padded = [np.pad(x, ((0, across - len(x)), (gap, gap), (gap, gap), (0, 0)), constant_values=1) for x in rows]
    mosaic = np.vstack([np.hstack(list(images)) for images in padded]).astype(np.float32)
    pixels = np.broadcast_to((127.5 * (mosaic.clip(-1, 1) + 1)).round().astype(np.uint8), (*mosaic.shape[:2], 3))
    axis.imshow(pixels, interpolation="nearest", extent=(-0.5, across - 0.5, len(rows) - 0.5, -0.5))
    axis.set(xticks=[], yticks=[], frame_on=False)
    axis.tick_params(length=0)


def datasets(saved: Saved) -> Picture:
    examples = saved.arrays("examples")
    names = [name for name in saved.summary["tests"] if f"set/{name}" in examples]
    figure, [[axis]] = plotting.grid(1, 1, plotting.PAGE, 0.53 * len(names) + 0.1)
    _show(axis, [examples[f"set/{name}"] for name in names])
    axis.set_anchor("E")  # or spare width would be shared with the names' margin, and cut them
    axis.set_yticks(range(len(names)), [plotting.fitted(saved.title(name), 1.2, lines=3) for name in names])
    return Picture("figure1", "Figure 1. The datasets", "Without added noise, as the network sees them.", figure)


def augmentation(saved: Saved) -> Picture:
    rows, sigma = saved.arrays("examples")["augmentation"], saved.config["train"]["noise_sigma"]
    count = rows.shape[1]
    figure, [[axis]] = plotting.grid(1, 1, plotting.COLUMN, (plotting.COLUMN - 0.1) * len(rows) / count + 0.25)
    _show(axis, list(rows))
    synthetic = saved.config["data"]["name"] == "synthetic"
    headings = ["training chip", f"σ = {sigma:g}", f"σ = {sigma:g}", "cluttered twin" if synthetic else "measured twin"]
    axis.set_xticks(range(count), headings[:count])
    axis.tick_params(labeltop=True, labelbottom=False)
    caption = f"Chips of {saved.summary['training_title']}, each with two draws of clipped Gaussian noise."
    return Picture("figure2", "Figure 2. Training noise", caption, figure)


def validation_accuracy(saved: Saved) -> Picture:
    accuracy, instances = 100 * saved.values("mean_class_accuracy", "validation"), saved.summary["instances"]
    figure, [[axis]] = plotting.grid(1, 1, plotting.COLUMN, 2)
    others = accuracy.drop(list(instances.values()))
    axis.plot(others.index, others, **plotting.points(0), fillstyle="none")
    for letter, seed in instances.items():
        axis.plot(seed, accuracy[seed], **plotting.points(1))
        side = -1 if letter in "AB" else 1  # B and C are level, and may be neighbours
        axis.annotate(
            letter, (seed, accuracy[seed]), (0, 7 * side), textcoords="offset points", ha="center", va="center"
        )
    axis.set(xlabel="Seed", ylabel="Mean class accuracy (%)")
    axis.margins(y=0.15)
    axis.set_ylim(plotting.within_percent(axis.get_ylim()))
    axis.locator_params("x", integer=True, min_n_ticks=1)
    axis.locator_params("y", nbins=5, steps=[1, 2, 5, 10])
    caption = f"On {saved.title('validation')}. Letters mark the instances."
    return Picture("figure3", "Figure 3. Validation accuracy by seed", caption, figure)


def inliers_against_accuracy(saved: Saved) -> Picture:
    names, handles = saved.labelled_tests, {}
    figure, axes = plotting.panels([saved.title(name) for name in names])
    for axis, name in zip(axes, names, strict=True):
        accuracy = 100 * saved.values("mean_class_accuracy", name)
        for index, k in enumerate(saved.config["analysis"]["k"]):
            inliers = 100 * (1 - saved.values("outlier_rate", name, k=k, threshold_rule="algorithm1"))
            [handles[f"k = {k}"]] = axis.plot(inliers, accuracy, **plotting.points(index), fillstyle="none")
        axis.margins(0.08)
        axis.set(xlim=plotting.within_percent(axis.get_xlim()), ylim=plotting.within_percent(axis.get_ylim()))
    figure.supxlabel("Inliers under Algorithm 1 (%)")
    figure.supylabel("Mean class accuracy (%)")
    plotting.legend(figure, handles)
    caption = "One point for each seed and k. Each panel has its own scales."
    return Picture("figure4", "Figure 4. Inliers against accuracy", caption, figure)
