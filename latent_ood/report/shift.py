"""The shift study's report."""

from pathlib import Path

from latent_ood.report import estimates, plotting, shift_findings
from latent_ood.report import shift_figures as figures
from latent_ood.report import shift_tables as tables
from latent_ood.report.cells import Headline
from latent_ood.report.page import write_page
from latent_ood.report.saved import Saved

_DATA = {
    "sample": ("SAMPLE", ""),
    "folder": ("your images", ""),
    "mstar": ("MSTAR", "This study trains on measured MSTAR chips. It is not the paper's experiment on SAMPLE."),
    "synthetic": (
        "synthetic chips",
        "Synthetic data: these chips come from a small built-in generator. The figures show how the study works, and "
        "say nothing about real radar images.",
    ),
}
_PARTS = (
    figures.datasets,
    figures.augmentation,
    figures.validation_accuracy,
    tables.instances,
    tables.outlier_rates,
    tables.inliers_and_outliers,
    tables.accuracies,
    figures.inliers_against_accuracy,
    tables.correlations,
    tables.divergences,
    tables.detectors,
)


def headline(saved: Saved) -> Headline:
    figures = {}
    for name in ["validation", *saved.summary["tests"]]:
        figures[saved.title(name), "mean class accuracy"] = saved.values("mean_class_accuracy", name)
        figures[saved.title(name), "conformal kNN outliers"] = estimates.outlier_rates(saved, name)
    return figures


@plotting.paper_style()
def write_report(folder: Path) -> Path:
    saved = Saved(folder)
    config, (name, banner) = saved.config, _DATA[saved.config["data"]["name"]]
    subtitle = (
        f"{saved.training} at σ = {config['train']['noise_sigma']:g}. After Rainey et al., “Latent space analysis and "
        "generalization to out-of-distribution data” (50 seeds of a ResNet-20, 500 epochs at σ = 1.2)."
    )
    parts = [part for part in _PARTS if part is not figures.augmentation or config["train"]["noise_sigma"]]
    if (saved.results.metric == "accuracy_estimate").any():
        parts = [estimates.unfamiliarity_chart, *parts, estimates.beside_outliers, estimates.correlations]
    return write_page(
        folder,
        [*(part(saved) for part in parts), estimates.risk_against_coverage(saved), *estimates.under_shifts(saved)],
        title=f"Outliers and accuracy under shift: {name}",
        subtitle=subtitle,
        banner=banner,
        found=list(shift_findings.found(saved)),
        odd=list(shift_findings.odd(saved)),
        notes=saved.summary["notes"],
        facts=saved.facts(),
    )
