"""What the shift study found, and what is odd in it."""

from collections.abc import Iterator

import pandas as pd

from latent_ood.report import estimates, findings
from latent_ood.report.findings import LEVEL, level, listed, percent, quoted, span
from latent_ood.report.saved import Saved
from latent_ood.verdict.sentences import count, p_text

# By a radar study's familiar noisy set: the clean set of the same domain, and what that holds.
_CLEAN_TWINS = {
    "test_noisy": ("source_clean", "holds the training chips themselves"),
    "fresh": ("fresh_clean", "holds the same chips"),
}


def familiar_sets(saved: Saved) -> list[str]:
    """Of the training domain. The first is held out from training, and drawn like the calibration images."""
    home = saved.summary["tests"][0]
    return [home, _CLEAN_TWINS[home][0]] if home in _CLEAN_TWINS else [home]


def _shifted_sets(saved: Saved) -> list[str]:
    return [name for name in saved.summary["tests"] if name not in familiar_sets(saved)]


def _knn(saved: Saved, name: str, rule: str, k: int | None = None) -> float:
    k = k or min(saved.config["analysis"]["k"])
    return saved.values("outlier_rate", name, method="knn", k=k, threshold_rule=rule).mean()


def _by_detector(saved: Saved, metric: str, names: list[str]) -> dict[str, pd.Series]:
    return {x: findings.mean_over([saved.of_detector(metric, name, x) for name in names]) for x in saved.detectors}


def found(saved: Saved) -> Iterator[str]:
    home, shifted, analysis = familiar_sets(saved)[0], _shifted_sets(saved), saved.config["analysis"]
    labelled = [name for name in shifted if name in saved.labelled_tests]
    text = (
        f"On {quoted(saved.title(home))}, held-out images of the training domain, mean class accuracy is "
        f"{percent(saved.values('mean_class_accuracy', home).mean())}."
    )
    if accuracies := {saved.title(name): saved.values("mean_class_accuracy", name).mean() for name in labelled}:
        text += f" On the shifted sets it is {span(accuracies)}."
    yield text
    text = (
        f"At {level(analysis['alpha'])} and k = {min(analysis['k'])}, kNN's conformal threshold flags "
        f"{percent(_knn(saved, home, 'conformal'))} of that familiar set."
    )
    if rates := {saved.title(name): estimates.outlier_rates(saved, name).mean() for name in shifted}:
        clean = ", with the threshold from clean chips," * (saved.threshold_rule != "conformal")
        text += f" Of the shifted and foreign sets{clean} it flags {span(rates)}."
    yield text
    yield from _outliers_and_mistakes(saved, labelled)
    yield from _correlations(saved)
    yield from estimates.found(saved)
    if foreign := [name for name in shifted if name not in labelled]:
        opening = f"On images of no known class ({listed(quoted(saved.title(name)) for name in foreign)})"
        yield from findings.ranking(opening, _by_detector(saved, "auroc", foreign), "AUROC")
    risks = _by_detector(saved, "aurc", saved.labelled_tests)
    yield from findings.ranking(
        "In picking out mistakes, over all labelled sets", risks, "area under the risk curve", min
    )
    yield from estimates.found_under_shifts(saved)


def _outliers_and_mistakes(saved: Saved, names: list[str]) -> Iterator[str]:
    """The sets on which flags and mistakes part furthest, each way."""
    flagged = {name: estimates.outlier_rates(saved, name).mean() for name in names}
    wrong = {name: 1 - saved.values("accuracy", name).mean() for name in names}
    for sign, opening in ((1, "An outlier need not be a mistake"), (-1, "A mistake need not be an outlier")):
        if cases := [name for name in names if sign * (flagged[name] - 0.5) > 0 > sign * (wrong[name] - 0.5)]:
            name = max(cases, key=lambda name: abs(flagged[name] - wrong[name]))
            yield (
                f"{opening}: {percent(flagged[name])} of {quoted(saved.title(name))} is flagged, and "
                f"{percent(wrong[name])} of it is classified wrongly."
            )


def _correlations(saved: Saved) -> Iterator[str]:
    """Table 4 holds many tests, so each gets its share of the level."""
    seeds, tests = len(saved.values("accuracy", "reference")), {}
    for name in saved.labelled_tests:
        for k in saved.config["analysis"]["k"]:
            r, p = (saved.values(f"pearson_{part}", name, k=k, threshold_rule="algorithm1") for part in "rp")
            if len(p):
                tests[name, k] = r.item(), p.item()
    question = "whether a seed with more inliers is more accurate"
    if not tests:
        why = "that takes three seeds" if seeds < 3 else "on each set, one of the two is the same for all seeds"
        yield f"This run cannot tell {question}: {why}."
        return
    (name, k), (r, p) = min(tests.items(), key=lambda test: test[1][1])
    clear = [r for r, p in tests.values() if p < LEVEL / len(tests)]
    strongest = f"r = {r:.2f} on {quoted(saved.title(name))} at k = {k} ({p_text(p)})".replace("r = -", "r = −")
    among = f"{count(len(tests), 'correlation')} in Table 4"
    if not clear:
        yield (
            f"The {seeds} seeds do not show {question}. Of {among}, none is significant once their number is allowed "
            f"for. The strongest is {strongest}."
        )
        return
    signs = {"more" if r > 0 else "less" for r in clear}
    trend = f"{signs.pop()} accurate" if len(signs) == 1 else "more accurate in some cases, and less in others"
    yield (
        f"Over {seeds} seeds, the share of inliers goes with accuracy in {len(clear)} of {among}, once their number is "
        f"allowed for. There, a seed with more inliers tends to be {trend}. The strongest is {strongest}."
    )


def odd(saved: Saved) -> Iterator[str]:
    home, shifted = familiar_sets(saved)[0], _shifted_sets(saved)
    flagged = {x: saved.of_detector("outlier_rate", home, x, threshold_rule="conformal") for x in saved.detectors}
    yield from findings.on_seeds(saved, flagged)
    yield from findings.on_training(saved.values("accuracy", home), quoted(saved.title(home)))
    yield from _algorithm1(saved)
    rates = {method: seeds.mean() for method, seeds in flagged.items()}
    yield from findings.false_alarms(saved, rates, home, saved.summary["calibration"]["conformal"])
    aurocs = {(x, name): saved.of_detector("auroc", name, x) for name in [home, *shifted] for x in saved.detectors}
    yield from findings.below_chance(saved, aurocs, saved.summary["source"], saved.labelled_tests)
    by_set = {quoted(saved.title(name)): estimates.outlier_rates(saved, name) for name in saved.summary["tests"]}
    ranges = {name: (seeds.min(), seeds.max()) for name, seeds in by_set.items()}
    if wide := [f"{x} ({percent(low)} to {percent(high)})" for x, (low, high) in ranges.items() if high - low > 0.5]:
        yield (
            f"Seeds differ by over 50 points in the share that kNN's conformal threshold flags of {listed(wide)}. "
            "The mean says little of any one network there."
        )
    yield from estimates.odd(saved)


def _algorithm1(saved: Saved) -> Iterator[str]:
    """Where it flags more of a familiar set than a sound threshold would by chance."""
    alpha, ks = saved.config["analysis"]["alpha"], saved.config["analysis"]["k"]
    home, *twins = familiar_sets(saved)
    chips = saved.originals("reference")
    copies = saved.summary["sets"]["reference"]["size"] / chips

    def limit(name: str) -> float:
        return findings.chance_limit(alpha, chips, saved.originals(name), len(ks))

    k = max(ks, key=lambda k: _knn(saved, home, "algorithm1", k))
    if (rate := _knn(saved, home, "algorithm1", k)) > limit(home):
        text = (
            f"Algorithm 1 flags {percent(rate)} of the familiar set {quoted(saved.title(home))} at k = {k}, though "
            f"{level(alpha)}. It takes its threshold from distances among images that the network trained on, so it "
            "promises nothing for new ones."
        )
        if k < copies < max(ks) and (later := _knn(saved, home, "algorithm1", max(ks))) < rate / 2:
            text += (
                f" The reference has {round(copies, 1):g} noisy copies of a chip on average, which can be each "
                f"other's nearest neighbours. At k = {max(ks)}, past those copies, the rate is {percent(later)}."
            )
        yield text
    for twin in twins if saved.config["train"]["noise_sigma"] else ():
        k, sigma = min(ks), saved.config["train"]["noise_sigma"]
        clean, noisy = (_knn(saved, name, "algorithm1") for name in (twin, home))
        if clean > max(limit(twin), 2 * noisy):
            yield (
                f"Algorithm 1 flags {percent(clean)} of {quoted(saved.title(twin))} at k = {k}, against "
                f"{percent(noisy)} of {quoted(saved.title(home))}, though the clean set {_CLEAN_TWINS[home][1]}. "
                f"Its threshold comes from a reference with noise (σ = {sigma:g}), and "
                "to that a clean chip is itself a shift. The conformal threshold from clean chips flags "
                f"{percent(_knn(saved, twin, 'conformal_clean'))}."
            )
