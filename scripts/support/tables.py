"""A benchmark's results as the Markdown tables of the docs."""

from collections.abc import Iterator
from itertools import groupby

from support.harness import PASSED, Result, is_peer

_COLUMNS = ("Work", "Ours", "First call", "MB", "Peer", "Its time", "Its MB", "Ratio")
_ALIGNMENTS = ("---", "--:", "--:", "--:", "---", "--:", "--:", "--:")


def markdown(cases: list[Result]) -> str:
    """For each group, a table of the cases with a peer and one of the rest. A case that did not pass has no figures."""
    lines = []
    for group, own in groupby(cases, lambda case: case["group"]):
        rows = [row for case in own for row in _rows(case)]
        lines += [f"## {group}", ""]
        for width in sorted({len(row) for row in rows}, reverse=True):
            table = [_COLUMNS[:width], _ALIGNMENTS[:width], *(row for row in rows if len(row) == width)]
            lines += [*(f"| {' | '.join(row)} |" for row in table), ""]
    return "\n".join(lines)


def _rows(case: Result) -> Iterator[tuple[str, ...]]:
    """Each of our sides against each peer, at the settings with which that peer is fastest."""
    if case["status"] != PASSED or "sides" not in case:
        yield case["name"], case["detail"] if case["status"] == PASSED else case["status"]
        return

    def figures(side: Result) -> tuple[str, str]:
        warm = f"{case['items'] / side['warm_s']:,.{0 if case['items'] > 100 * side['warm_s'] else 1}f} images/s"
        return warm if case["items"] else _duration(
            side["warm_s"]
        ), f"{max(0, side['card_mb'] or side['peak_mb']):,.0f}"

    slowest_first = sorted(case["sides"].items(), key=lambda pair: -pair[1]["warm_s"])
    peers = {name.partition(",")[0]: (name, side) for name, side in slowest_first if is_peer(name)}
    for name, side in case["sides"].items():
        if name.startswith("ours"):
            warm, memory = figures(side)
            ours = case["name"] + name.removeprefix("ours"), warm, _duration(side["cold_s"]), memory
            yield from [
                (*ours, label, *figures(peer), f"{peer['warm_s'] / side['warm_s']:.2f}×")
                for label, peer in reversed(peers.values())
            ] or [ours]


def _duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
