"""What a history found, and what is odd in it or in one batch. `detect score` waits on this, so it imports little."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from latent_ood.verdict.sentences import count, percent

Entry = Mapping[str, Any]  # of a history, or a batch's summary

_FEWEST = 30  # inputs of which a share is worth a remark
_MOST_NAMED = 5


def odd_in_batch(summary: Entry) -> Iterator[str]:
    """Where two things on the page seem to contradict each other."""
    rows, alpha = summary["rows"], summary["alpha"]
    if summary["p_value"] is None or rows < _FEWEST:
        return
    flagged = summary["outliers"] / rows
    if alpha is not None and summary["drifted"] and flagged <= alpha:
        yield (
            f"The batch differs from the held-out data, though only {flagged:.1%} of its inputs are outliers. The "
            "verdict weighs all scores together, so it also counts inputs that are not unusual enough to be flagged."
        )
    if alpha is not None and not summary["drifted"] and summary["outliers"] > 2 * alpha * rows + 1:
        yield (
            f"No drift was found, though {flagged:.1%} of the inputs are outliers, over twice the {100 * alpha:g}% "
            "that is promised. The promise is an average over batches like the held-out data, and the verdict allows "
            "for chance and for another mix of classes."
        )
    if (ordinary := summary["tenths"][0]) > 1 / 3:
        yield (
            f"{percent(ordinary)} of the batch lies in the most ordinary tenth of the held-out data. That alone is no "
            "drift. Check whether the batch repeats an input, or holds some that the detector was fitted on."
        )


def found_in_history(entries: Sequence[Entry], rate: float) -> Iterator[str]:
    """`rate` is the chance of a false alarm that the history holds."""
    latest, alarms = entries[-1], [entry for entry in entries if entry["alarm"]]
    run = list(takewhile(lambda entry: entry["alarm"], reversed(entries)))
    if len(run) > 1:
        yield f"Every batch since number {run[-1]['look']} has raised an alarm, {len(run):,} in a row."
    else:
        yield f"The latest batch, number {latest['look']}, raised {'an' if run else 'no'} alarm."
    yield (
        f"The history has {len(entries):,} batch{'es' * (len(entries) > 1)} and {count(len(alarms), 'alarm')}"
        + (f", at {_batches(alarms)}" if len(alarms) > len(run) else "")
        + f". If nothing ever drifts, the chance of even one alarm is at most {percent(rate)}."
    )
    yield _course("The share of unfamiliar inputs", entries, "unfamiliar_share")
    if estimated := [entry for entry in entries if entry["accuracy"]]:
        yield _course("Estimated accuracy", estimated, "accuracy")


def odd_in_history(entries: Sequence[Entry]) -> Iterator[str]:
    if quiet := [entry for entry in entries if entry["drifted"] and not entry["alarm"]]:
        yield (
            f"Taken alone, {_batches(quiet)} would count as drifted, but raised no alarm. Among many batches some do "
            "so by chance, so an alarm takes more evidence."
        )
    known = [entry for entry in entries if entry["accuracy"] and entry["true_accuracy"] is not None]
    if worse := [entry for entry in known if entry["true_accuracy"] < entry["accuracy"]["low"]]:
        yield (
            f"The true accuracy is below the estimate's 90% interval in {len(worse):,} of the {len(known):,} with "
            f"labels: {_batches(worse)}. Trust the labels, if they are many, right and of typical inputs."
        )
    if changed := [entry for entry in entries if entry["detector_changed"]]:
        yield f"The detector changed at {_batches(changed)}. A step in the charts there may come from that alone."


def _batches(entries: Sequence[Entry]) -> str:
    """As in "batches 2, 5 and 9". Of many, the latest are named."""
    *others, last = [str(entry["look"]) for entry in entries[-_MOST_NAMED:]]
    if len(entries) > _MOST_NAMED:
        return f"batches {', '.join([*others, last])} and {len(entries) - _MOST_NAMED:,} earlier"
    return f"batches {', '.join(others)} and {last}" if others else f"batch {last}"


def _course(subject: str, entries: Sequence[Entry], key: str) -> str:
    *earlier, latest = (entry[key]["value"] for entry in entries)
    text = f"{subject} is {percent(latest)} in batch {entries[-1]['look']}."
    if not earlier:
        return text
    low, high = percent(min(earlier)), percent(max(earlier))
    return f"{text} Before, it was {low if low == high else f'between {low} and {high}'}."
