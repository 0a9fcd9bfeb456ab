"""Sentences that any study's report may open with. Each function says nothing where it has nothing true to say."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from latent_ood.report.cells import Better, mean_cell, printed
from latent_ood.report.saved import Saved
from latent_ood.verdict.sentences import count

LEVEL = 0.05  # of every test
_MOST_NAMED = 4
_FAR_BEHIND = 0.1  # of accuracy, behind the median seed


def percent(share: float, digits: int = 1) -> str:
    return f"{share:.{digits}%}"


def level(alpha: float) -> str:
    return f"α = {100 * alpha:.3g}%"


def quoted(name: str) -> str:
    """Names hold commas, or are words such as "best"."""
    return f"“{name}”"


def listed(items: Iterable[object]) -> str:
    """As in "a, b and c". A long list is cut short."""
    texts = list(map(str, items))
    if len(texts) > _MOST_NAMED + 1:
        texts[_MOST_NAMED:] = [f"{len(texts) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))


def span(shares: Mapping[str, float]) -> str:
    """As in "between 1.0% (“a”) and 2.0% (“b”)"."""
    low, high = (pick(shares, key=shares.__getitem__) for pick in (min, max))
    if percent(shares[low]) == percent(shares[high]):
        return f"{percent(shares[low])} ({listed(map(quoted, shares))})"
    return f"between {percent(shares[low])} ({quoted(low)}) and {percent(shares[high])} ({quoted(high)})"


def seeds_separate(first: pd.Series, second: pd.Series, tries: int = 1) -> bool | None:
    """A paired t-test, as one of so many `tries`. None with fewer than two seeds in common."""
    gaps = (first - second).dropna().to_numpy()
    if len(gaps) < 2:
        return None
    margin = stats.t.isf(LEVEL / 2 / tries, len(gaps) - 1) * gaps.std(ddof=1) / math.sqrt(len(gaps))
    # Where one lacks seeds, those in common might favour the other.
    return bool(gaps.mean() * np.sign(first.mean() - second.mean()) > margin)


def leaders(figures: Mapping[str, pd.Series], better: Better = max) -> list[str]:
    """Those with the best mean, as the tables print it."""
    means = {name: printed(mean_cell(seeds, 2)) for name, seeds in figures.items() if len(seeds)}
    return [name for name, mean in means.items() if mean == better(means.values())]


def ranking(opening: str, figures: Mapping[str, pd.Series], metric: str, better: Better = max) -> Iterator[str]:
    """Who leads, who is next, and whether the seeds bear the lead out. `figures` are each method's, by seed."""
    if not (first := leaders(figures, better)):
        return
    top, names, extreme = figures[first[0]], listed(map(quoted, first)), "highest" if better is max else "lowest"
    others = {name: seeds for name, seeds in figures.items() if len(seeds) and name not in first}
    value = percent(top.mean(), 2)
    if not others:
        yield f"{opening}, the {metric} is {value} for {names}{' alike' * (len(first) > 1)}."
        return
    order = sorted(others, key=lambda name: others[name].mean(), reverse=better is max)
    text = (
        f"{opening}, {names} {'has' if len(first) == 1 else 'tie for'} the {extreme} {metric}, {value}. "
        f"Next is {quoted(order[0])}, with {percent(others[order[0]].mean(), 2)}."
    )
    apart = {name: seeds_separate(top, others[name]) for name in order}
    if len(first) == 1 and (close := [name for name in order if apart[name] is False]):
        text += f" Its {len(top)} seeds do not confirm its lead over {listed(map(quoted, close))}."
    elif len(first) == 1 and all(apart.values()):
        text += f" Its {len(top)} seeds confirm the lead."
    yield text


def chance_limit(alpha: float, held_out: int, tested: int, tries: int = 1) -> float:
    """The share of `tested` familiar images that a sound conformal threshold exceeds with a chance of at most `LEVEL`.

    Given the number of `held_out` images that set the threshold, the number flagged is beta-binomial.
    """
    above = max(math.floor(round(alpha * (held_out + 1), 9)), 1)
    chances = stats.betabinom.pmf(np.arange(tested + 1), tested, above, held_out + 1 - above)
    return int(np.searchsorted(chances.cumsum(), 1 - LEVEL / tries)) / tested


def false_alarms(saved: Saved, rates: Mapping[str, float], name: str, held_out: str) -> Iterator[str]:
    """On conformal thresholds that flag more than α of the familiar set `name`. `rates` are each method's."""
    alpha, calibration = saved.config["analysis"]["alpha"], saved.originals(held_out)
    if not (above := {method: rate for method, rate in rates.items() if min(rate, round(rate, 3)) > alpha}):
        return
    limit = chance_limit(alpha, calibration, saved.originals(name), len(rates))
    beyond = {method: rate for method, rate in above.items() if rate > limit}
    named = beyond or above
    worst = listed(f"{quoted(x)} ({percent(named[x])})" for x in sorted(named, key=named.__getitem__, reverse=True))
    text = f"The false alarms on {quoted(saved.title(name))} are above {level(alpha)} for {worst}."
    chance = f"a threshold from {calibration:,} held-out images gives up to {percent(limit)} by chance"
    if beyond:
        yield f"{text} That is too many: {chance}. The promise holds only if the two sets are drawn alike."
    else:
        yield f"{text} That breaks no promise, since α holds on average: {chance}."


def below_chance(
    saved: Saved, aurocs: Mapping[tuple[str, str], pd.Series], familiar: str, shifted: Sequence[str] = ()
) -> Iterator[str]:
    """`aurocs` are by method and set, against the set `familiar`. Two standard errors of a guess count as chance.

    That is no oddity on a set of known classes that is only `shifted`, since its shift may be slight.
    """
    below, near = {}, []
    for (method, name), seeds in aurocs.items():
        n, m, mean = saved.originals(familiar), saved.originals(name), seeds.mean()
        margin, case = 2 * math.sqrt((n + m + 1) / (12 * n * m)), f"{quoted(method)} on {quoted(saved.title(name))}"
        if mean < 0.5 - margin:
            below[f"{case} ({percent(mean)})"] = mean
        elif mean <= 0.5 + margin and name not in shifted:
            near.append(f"{case} ({percent(mean)})")
    if below:
        yield (
            f"The AUROC is below the 50% of a guess for {listed(sorted(below, key=below.__getitem__))}. "
            f"There the score tends to rate those images as more familiar than {quoted(saved.title(familiar))}."
        )
    if near:
        yield f"On this many images, the AUROC cannot be told from the 50% of a guess for {listed(near)}."


def on_seeds(saved: Saved, figures: Mapping[str, pd.Series]) -> Iterator[str]:
    """On a single seed, and on seeds that have no results. `figures` are any of each method's, by seed."""
    total, lacking = saved.config["num_seeds"], dict[tuple[int, ...], list[str]]()
    for method, seeds in figures.items():
        lacking.setdefault(tuple(sorted(set(range(total)) - set(seeds.index))), []).append(method)
    for missing, methods in lacking.items():
        if missing:
            whose = "The figures" + f" of {listed(map(quoted, methods))}" * (len(lacking) > 1)
            which = f"seed{'s' * (len(missing) > 1)} {listed(missing)}"
            yield f"{whose} rest on {total - len(missing)} of the {total} seeds, without {which}."
    if notes := [note for note in saved.summary["notes"] if re.match(r"Seed \d+ ", note)]:
        yield notes[0] + f" The notes below have {count(len(notes) - 1, 'more such case')}." * (len(notes) > 1)
    if max(map(len, figures.values())) == 1:
        yield "There is one seed, so no figure has a spread, and another seed may lead to other findings."


def on_training(accuracies: pd.Series, where: str, whose: str = "") -> Iterator[str]:
    """On networks that learned little. `accuracies` are each seed's, on familiar images."""
    median = accuracies.median()
    if accuracies.mean() < 0.5:
        yield (
            f"Accuracy{whose} on {where} is only {percent(accuracies.mean())}, so most familiar images are classified "
            "wrongly. Detectors read the network's outputs, and may do otherwise on one that has learned more."
        )
    elif len(behind := accuracies[accuracies < median - _FAR_BEHIND].sort_values()):
        seeds = listed(f"seed {seed:.0f} ({percent(value)})" for seed, value in behind.items())
        yield (
            f"Accuracy{whose} on {where} is over {100 * _FAR_BEHIND:.0f} points below the median of {percent(median)} "
            f"for {seeds}. Such seeds count in every mean."
        )


def mean_over(figures: Sequence[pd.Series]) -> pd.Series:
    """Each seed's, over several sets."""
    return pd.concat(figures, axis=1).mean(axis=1) if figures else pd.Series(dtype=float)
