"""The open-set study's figures. `arrays` is the content of `scores.npz`."""

import numpy as np

from latent_ood.metrics import roc_curve
from latent_ood.report import plotting
from latent_ood.report.page import Picture
from latent_ood.report.saved import Saved

Arrays = dict[str, np.ndarray]


def roc_curves(saved: Saved, arrays: Arrays) -> Picture:
    figure, [[whole, corner]] = plotting.grid(1, 2, 9, 4.2)
    for number, method in enumerate(saved.summary["methods"]):
        for index, scores in enumerate(zip(arrays[f"{method}/known"], arrays[f"{method}/unknown"], strict=True)):
            for axis in (whole, corner):
                axis.plot(*roc_curve(*scores), **plotting.line(number), linewidth=1, label=None if index else method)
    whole.set(xlabel="Known images flagged", ylabel="Unknown images flagged")
    whole.legend(frameon=False, loc="lower right")
    corner.set(xlabel="Known images flagged", xlim=(0, 0.25), ylim=(0.6, 1.005))
    return Picture("roc", "ROC curves", "A line for each seed. The right panel enlarges the corner.", figure)


def histograms(saved: Saved, arrays: Arrays) -> Picture:
    methods = saved.summary["methods"]
    figure, axes = plotting.panels(methods)
    for axis, method in zip(axes, methods, strict=True):
        scores = {part: arrays[f"{method}/{part}"][0] for part in ("known", "unknown")}
        edges = np.histogram_bin_edges(np.concatenate(list(scores.values())).astype(float), 30)
        for (part, values), color in zip(scores.items(), plotting.COLORS, strict=False):
            axis.hist(values, edges, density=True, histtype="stepfilled", alpha=0.55, color=color, label=part)
        axis.set(xlabel="Score", yticks=[])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return Picture("histograms", "Scores", "Each method's first seed. Larger is more outlying.", figure)


def latent_space(saved: Saved, arrays: Arrays) -> Picture:
    figure, [[axis]] = plotting.grid(1, 1, 6.5, 6)
    axis.scatter(*arrays["map/unknown"].T, s=9, marker="x", linewidths=0.6, color="grey", label="unknown")
    axis.scatter(*arrays["map/test"].T, s=14, c=arrays["labels"] % 10, cmap="tab10", vmin=0, vmax=9)
    for label, (name, anchor) in enumerate(zip(saved.config["data"]["known"], arrays["map/anchors"], strict=True)):
        axis.plot([0, anchor[0]], [0, anchor[1]], color=f"C{label % 10}", linewidth=0.8, zorder=0)
        axis.text(*1.12 * anchor, name, ha="center", va="center")
    axis.set(aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.25, 1.25))
    axis.set_axis_off()
    axis.legend(frameon=False, loc="upper right")
    caption = (
        f"Test images, for {saved.summary['mapped']}; known ones have their class's colour. Each class pulls an image "
        "toward its spoke's end by their squared cosine, so an image on a class's subspace lies at the tip and one far "
        "from all lies at the centre."
    )
    return Picture("latent", "The latent space", caption, figure)


def worst_images(saved: Saved, arrays: Arrays) -> Picture:
    columns = max(len(arrays[f"worst/{part}"]) for part in ("test", "unknown"))
    figure, axes = plotting.grid(2, columns, 1.35 * columns, 3.6)
    for row, part in zip(axes, ("test", "unknown"), strict=True):
        for axis, image, name in zip(row, arrays[f"worst/{part}"], arrays[f"worst/{part}_ids"], strict=False):
            axis.imshow(image)
            axis.set_title(name.replace("/", "\n", 1), fontsize=7.5)
    for axis in axes.flat:
        axis.set_axis_off()
    caption = (
        f"Under {saved.summary['shown']}, by mean rank over seeds. Above, the known images that look most outlying; "
        "below, the unknown images that look most familiar."
    )
    return Picture("worst", "The most wrongly scored images", caption, figure)
