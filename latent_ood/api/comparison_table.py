"""The result of comparing detectors, and how it is printed."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_MOST_SETS = 4  # of outliers, that get a column each


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare_detectors` finds on a dataset. Figures are fractions, and `print` shows the command's table.

    Attributes:
        table: a DataFrame with a row for each detector, the best first. `auroc`, `detected` and `false_alarms` each
            have a 95% interval, `_low` to `_high`. `fit_seconds` is for one fit, `score_seconds` for 1,000 rows.
            `is_behind_best` is whether the gap to the first row is real.
        differences: a row for each pair (better, worse), with the `difference` in AUROC, `low`, `high`, `p_value` and
            `is_real`. They allow for the number of pairs.
        by_outliers: the AUROC against each set of outliers, or each left-out class.
        left_out: why each missing detector is missing.
        alpha: the false-alarm rate that the thresholds were set for.
        notes: how the rows were used, in sentences.
        is_fair: false if the left-out classes are the model's own. The table then says little about real outliers.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> known, wide = rng.normal(size=(600, 8)), 3 * rng.normal(size=(200, 8))
        >>> found = lo.compare_detectors(known, outliers=wide, methods=["knn", "mahalanobis", "msp"])
        >>> found.table.is_behind_best.to_dict(), list(found.left_out)
        ({'mahalanobis': False, 'knn': True}, ['msp'])
    """

    table: "pd.DataFrame"
    differences: "pd.DataFrame"
    by_outliers: "pd.DataFrame"
    left_out: dict[str, str]
    alpha: float
    notes: list[str]
    is_fair: bool

    @property
    def best(self) -> str | None:
        """The name of the detector with the highest AUROC, or None if the test was not fair.

        Example:
            >>> rng = np.random.default_rng(0)
            >>> known, wide = rng.normal(size=(600, 8)), 3 * rng.normal(size=(200, 8))
            >>> found = lo.compare_detectors(known, outliers=wide, methods=["knn", "mahalanobis"])
            >>> lo.fit_detector(found.best, known).method
            'mahalanobis'
        """
        return str(self.table.index[0]) if self.is_fair else None

    def __repr__(self) -> str:
        before, after = (
            [textwrap.fill(x, 116, break_long_words=False) for x in part] for part in (self.notes, self._findings())
        )
        return "\n".join([*before, "", *self._rows(), "", *after])

    def _rows(self) -> Iterator[str]:
        table, sets = self.table, self.by_outliers

        def with_interval(name: str) -> list[str]:
            figures = 100 * table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            return ["{:5.1f} ({:.1f}-{:.1f})".format(*row) for row in figures]

        columns: dict[str, Any] = {"method": table.index, "AUROC": with_interval("auroc")}
        if self.is_fair:
            columns["vs best"] = ["best", *table.is_behind_best.iloc[1:].map({True: "worse", False: "unclear"})]
        if len(sets.columns) > 1:
            shown = {"lowest": sets.min(axis=1)} if len(sets.columns) > _MOST_SETS else sets.add_prefix("on ")
            columns |= {name: [f"{100 * x:5.1f}" for x in values] for name, values in shown.items()}
        columns |= {"detected %": with_interval("detected"), "false alarms %": with_interval("false_alarms")}
        columns["fit s"] = [f"{x:5.2f}" for x in table.fit_seconds]
        columns["score ms"] = [f"{1000 * x:8.1f}" for x in table.score_seconds]
        widths = [max(map(len, [name, *cells])) for name, cells in columns.items()]
        for cells in [list(columns), *zip(*columns.values(), strict=True)]:
            yield "  ".join(map(str.ljust, cells, widths)).rstrip()

    def _findings(self) -> Iterator[str]:
        near = self.table.index[~self.table.is_behind_best][1:]
        if not self.is_fair:
            yield (
                "Do not choose a detector by this table. The model trained on the left-out classes: its own logits "
                "were not used, but its features still set those classes apart, as they would not a new one. "
                "Give real outliers, or keep the default detector."
            )
        elif len(near):
            yield f"{self.best} has the highest AUROC, but these rows cannot tell it from {', '.join(near)}."
        elif len(self.table) > 1:
            yield f"{self.best} has the highest AUROC, and its lead over every other detector is real."
        test = '"worse" is by a paired test, at 5% for all pairs together. ' * self.is_fair
        yield (
            f"Intervals are 95%. {test}Thresholds are for alpha={self.alpha:g}, and no tested row set one. "
            "Scoring is timed per 1,000 rows."
        )
        yield from reasons(self.left_out)


def reasons(left_out: dict[str, str]) -> Iterator[str]:
    """A sentence for each, with the detectors that it applies to."""
    for reason in dict.fromkeys(left_out.values()):
        yield f"Left out {', '.join(name for name in left_out if left_out[name] == reason)}: {reason}."
