"""The pages of `detect score`: the verdict on a batch, and a history of verdicts."""

import heapq
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from latent_ood.report import charts, verdict_findings
from latent_ood.report.templates import render
from latent_ood.verdict.sentences import Headline, count, p_text, percent

if TYPE_CHECKING:
    from latent_ood.report.pictures import Finder

Summary = Mapping[str, Any]  # as `--json` writes it
Entries = Sequence[dict[str, Any]]  # of a history, a batch each

_CARDS, _GROUPS, _PICTURES_A_GROUP, _CLASSES, _BATCHES = 48, 8, 12, 12, 200  # the most that a page shows
_WORDING = {"percent": percent, "p_text": p_text, "count": count}


def illustrations(
    summary: Summary, columns: Mapping[str, list[Any]], inputs: "Finder", references: "Finder"
) -> dict[str, list[dict[str, Any]]]:
    """The parts of `batch_page` that read images. `columns` are those of scores.csv."""
    from latent_ood.report.pictures import thumbnail

    scored = (row for row, score in enumerate(columns["score"]) if score is not None)
    rows = heapq.nsmallest(_CARDS, scored, lambda row: (columns["p_value"][row], -columns["score"][row]))
    cards = [{name: column[row] for name, column in columns.items()} for row in rows]
    for card in cards:
        card["image"] = thumbnail(inputs(card["id"]))
        card["reference_image"] = thumbnail(references(card.get("nearest_reference")))
    groups = [
        {
            "title": f"{title}: {'about ' * (size != len(ids))}{count(size, 'input')}",
            "about": f"{percent(size / summary['rows'])} of the batch. {about}",
            "shown": [(name, thumbnail(inputs(name))) for name in _spread(ids)],
        }
        for title, size, ids, about in _shown_groups(summary)
    ]
    return {"cards": cards, "groups": groups}


def batch_page(
    summary: Summary, headline: Headline, illustrated: Mapping[str, Any], notes: list[str], entries: Entries
) -> str:
    """One file, with its pictures and charts inside, and no script."""
    return render(
        "verdict.html",
        title="The verdict on a batch",
        summary=summary,
        headline=headline,
        notes=notes,
        odd=list(verdict_findings.odd_in_batch(summary)),
        classes=_made_of(summary),
        tenths=charts.of_shares([0, 0.2, *summary["tenths"]]),
        review=_review(summary),
        line=_timeline(entries) if len(entries) > 1 else None,
        **illustrated,
        **_WORDING,
    )


def history_page(entries: Entries, rate: float) -> str:
    """`rate` is the chance of a false alarm that the history holds."""
    found, odd = verdict_findings.found_in_history(entries, rate), verdict_findings.odd_in_history(entries)
    title = "The verdicts over time"
    return render("history.html", title=title, found=list(found), odd=list(odd), line=_timeline(entries), **_WORDING)


def _shown_groups(summary: Summary) -> list[tuple[str, int, list[Any], str]]:
    """Each one's title, size, ids and description. Small groups join the ungrouped inputs."""

    def about(group: dict[str, Any]) -> str:
        commonest = (("The model calls {} of them “{}”.", "predicted_class"), ("{} of their labels say “{}”.", "label"))
        return " ".join(text.format(percent(x["share"]), x["name"]) for text, key in commonest if (x := group[key]))

    groups, rest = summary["groups"][:_GROUPS], [*summary["groups"][_GROUPS:], summary["ungrouped"]]
    shown = [(f"Group {number}", own["size"], own["ids"], about(own)) for number, own in enumerate(groups, 1)]
    if ids := [name for own in rest for name in own["ids"]]:
        shown.append(("In no large group", sum(own["size"] for own in rest), ids, "False alarms tend to land here."))
    return shown


def _spread(ids: list[Any]) -> list[Any]:
    """From the whole of a group: its most typical rows alone could hide that it has two kinds."""
    shown = min(len(ids), _PICTURES_A_GROUP)
    return [ids[step * len(ids) // shown] for step in range(shown)]


def _made_of(summary: Summary) -> list[dict[str, Any]]:
    """The unfamiliar inputs and then the known classes, as shares of the whole batch."""
    if not summary["classes"]:
        return []
    unfamiliar = summary["unfamiliar_share"]["value"]
    moved = heapq.nlargest(_CLASSES, summary["classes"], lambda own: abs(own["share"] - own["held_out_share"]))
    known = [own | {"share": own["share"] * (1 - unfamiliar)} for own in moved]
    return [{"name": "Unfamiliar", "held_out_share": 0, "share": unfamiliar}, *known]


def _review(summary: Summary) -> dict[str, Any] | None:
    kinds = (("review", "blue", "— Estimated accuracy of the rest"), ("true_review", "black dashed", "- - True"))
    found = {key: [(own["share"], own["accuracy"]) for own in summary[key]] for key, _, _ in kinds}
    if not (first := found["review"] or found["true_review"]):
        return None
    across = charts.of_shares(x for curve in found.values() for x, _ in curve)
    up = charts.of_shares([0.95, 1, *(y for curve in found.values() for _, y in curve)])
    share, gained = min(first, key=lambda point: abs(point[0] - 0.2))
    return {
        "across": across,
        "up": up,
        "legend": [(colour, text) for key, colour, text in kinds if found[key]],
        "curves": [(colour, [(across.place(x), up.place(y)) for x, y in found[key]]) for key, colour, _ in kinds],
        "example": f"With {percent(share)} sent for review, the accuracy of the rest goes from "
        f"{percent(first[0][1])} to about {percent(gained)}.",
    }


def _timeline(entries: Entries) -> dict[str, Any]:
    shown = entries[-_BATCHES:]
    looks, evidence = charts.of_counts(shown[0]["look"], shown[-1]["look"]), charts.of_p_values()
    accuracies = [entry["accuracy"]["low"] for entry in shown if entry["accuracy"]]
    accuracies += [entry["true_accuracy"] for entry in shown if entry["true_accuracy"] is not None]
    steps = [(entry["look"] + side, entry["level"]) for entry in shown for side in (-0.5, 0.5)]
    return {
        "entries": shown,
        "place": looks.place,
        "ticks": looks.ticks,
        "shares": charts.of_shares([0, 0.1, *(entry["unfamiliar_share"]["high"] for entry in shown)]),
        "accuracies": charts.of_shares([0.95, 1, *accuracies]) if accuracies else None,
        "evidence": evidence,
        "levels": [(looks.place(look), evidence.place(level)) for look, level in steps],
    }
