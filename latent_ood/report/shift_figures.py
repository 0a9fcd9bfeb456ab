"""The shift study's four figures."""

import textwrap
from typing import Any

import numpy as np

from latent_ood.report import plotting
from latent_ood.report.page import Picture
from latent_ood.report.saved import Saved


def _show_row(axis: Any, images: np.ndarray) -> None:
    """Side by side in one image, which draws far faster than an axis each."""
    strip = np.hstack([np.pad(image, ((0, 0), (1, 1), (0, 0)), constant_values=1) for image in images]).astype(float)
    axis.imshow(np.clip((strip + 1) / 2, 0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axis.set(xticks=[], yticks=[], frame_on=False)


def datasets(saved: Saved) -> Picture:
    examples = saved.arrays("examples")
    names = [name for name in saved.summary["tests"] if f"set/{name}" in examples]
    figure, axes = plotting.grid(len(names), 1, 9.5, 0.88 * len(names))
    for [axis], name in zip(axes, names, strict=True):
        _show_row(axis, examples[f"set/{name}"])
        axis.set_ylabel(textwrap.fill(saved.title(name), 18), rotation=0, ha="right", va="center", fontsize=9)
    return Picture("figure1", "Figure 1. The datasets", "Without added noise, as the network sees them.", figure)


def augmentation(saved: Saved) -> Picture:
    rows, sigma = saved.arrays("examples")["augmentation"], saved.config["train"]["noise_sigma"]
    count, size = rows.shape[1:3]
    figure, axes = plotting.grid(len(rows), 1, 1.25 * count + 0.3, 1.3 * len(rows) + 0.5)
    for [axis], images in zip(axes, rows, strict=True):
        _show_row(axis, images)
    synthetic = saved.config["data"]["name"] == "synthetic"
    headings = ["training chip", f"σ = {sigma:g}", f"σ = {sigma:g}", "cluttered twin" if synthetic else "measured twin"]
    axes[0, 0].set_xticks((np.arange(count) + 0.5) * (size + 2), headings[:count])
    axes[0, 0].tick_params(top=False, bottom=False, labeltop=True, labelbottom=False)
    figure.suptitle(saved.summary["training_title"], fontsize=10)
    return Picture("figure2", "Figure 2. Training noise", "Each chip with two draws of clipped Gaussian noise.", figure)


def validation_accuracy(saved: Saved) -> Picture:
    accuracy = saved.values("mean_class_accuracy", "validation")
    figure, [[axis]] = plotting.grid(1, 1, 7.5, 3.4)
    axis.scatter(accuracy.index, accuracy, color=plotting.COLORS[0])
    for letter, seed in saved.summary["instances"].items():
        axis.scatter(seed, accuracy[seed], color=plotting.COLORS[1])
        axis.annotate(letter, (seed, accuracy[seed]), (0, 6), textcoords="offset points", ha="center")
    axis.set(xlabel="Seed", ylabel="Mean class accuracy", title=saved.title("validation"))
    axis.margins(y=0.15)
    axis.locator_params("x", integer=True, min_n_ticks=1)
    return Picture("figure3", "Figure 3. Validation accuracy by seed", "Letters mark the instances.", figure)


def inliers_against_accuracy(saved: Saved) -> Picture:
    names = saved.labelled_tests
    figure, axes = plotting.panels([saved.title(name) for name in names])
    for axis, name in zip(axes, names, strict=True):
        accuracy = saved.values("mean_class_accuracy", name)
        for index, k in enumerate(saved.config["analysis"]["k"]):
            inliers = 100 * (1 - saved.values("outlier_rate", name, k=k, threshold_rule="algorithm1"))
            color, marker = plotting.color(index), plotting.MARKERS[index % 6]
            axis.scatter(inliers, accuracy, s=22, facecolors="none", edgecolors=color, marker=marker, label=f"k = {k}")
        left, right = axis.get_xlim()
        axis.set_xlim(min(left, 99), max(right, 1))  # or points that are all at 0 get an axis of hundredths
    figure.supxlabel("Inliers under Algorithm 1 (%)", fontsize=11)
    figure.supylabel("Mean class accuracy", fontsize=11)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    return Picture("figure4", "Figure 4. Inliers against accuracy", "One point for each seed and k.", figure)
