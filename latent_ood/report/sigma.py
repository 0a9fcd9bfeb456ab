"""The plot of a search for the noise level."""

import json
from pathlib import Path

import pandas as pd

from latent_ood.report import plotting


def plot_search(folder: Path) -> None:
    results = pd.read_csv(folder / "results.csv").query("metric == 'mean_class_accuracy'")
    means = results.groupby("sigma").value.mean()
    figure, [[axis]] = plotting.grid(1, 1, 6.5, 4)
    axis.plot(means.index, means, color=plotting.COLORS[0], label="mean")
    axis.scatter(results.sigma, results.value, s=16, color=plotting.COLORS[1], label="one seed", zorder=3)
    axis.axvline(means.idxmax(), color="grey", linestyle=":", label=f"best: σ = {means.idxmax():g}")
    title = json.loads((folder / "search.json").read_bytes())["validation"]
    axis.set(xlabel="Training noise σ", ylabel="Mean class accuracy", title=title)
    axis.legend(frameon=False)
    plotting.save(figure, folder / "sigma_search")
