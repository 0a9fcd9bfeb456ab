"""What `Detector.assess` returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from latent_ood.verdict.sentences import sentences

LEVEL = 0.05

Curve = tuple[tuple[float, float], ...]  # shares of rows sent for review, each with the accuracy of the rest


class Interval(NamedTuple):
    """A fraction, and its 90% interval.

    Attributes:
        value: the estimate.
        low: the interval's lower end.
        high: its upper end.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> detector = lo.fit_detector("mahalanobis", rng.normal(size=(2000, 8)))
        >>> batch = np.concatenate([rng.normal(size=(100, 8)), rng.normal(5, size=(100, 8))])
        >>> value, low, high = detector.assess(batch).unfamiliar_share
        >>> low < 0.5 < high
        True
    """

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    """What `Detector.assess` says of a batch as a whole. It prints as sentences.

    All its fields are plain Python values, and shares are fractions. What cannot be known is None.

    Attributes:
        rows: how many rows were judged.
        p_value: against "every row is like some known class", whatever the classes' shares.
        unfamiliar_share: an `Interval`. Unknown rows that look like known ones are not counted, so it errs low.
        mix_p_value: against "the known classes have the held-out rows' shares". It is at least 0.0005.
        class_shares: a dict of each class's share among the familiar rows.
        held_out_shares: the same among the held-out rows.
        accuracy: an `Interval`, estimated without labels. Rows of unknown classes count as wrong.
        why_no_accuracy: the reason, if `accuracy` is None.
        looks_shifted: whether the whole batch has moved, as under blur. `accuracy.value` then takes it to be of known
            classes.
        review: pairs of a share of rows sent for review, in the order of their `error_probability`, and the estimated
            accuracy of the rest.
        true_accuracy: over the rows with labels. A label that the model lacks counts as wrong.
        true_review: like `review`, from the labels.
        labelled_rows: how many rows have a label.
        notes: sentences on what limits this verdict.
        level: the p-value at or below which a change is reported, 0.05.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> detector = lo.fit_detector("mahalanobis", rng.normal(size=(2000, 8)))
        >>> print(detector.assess(2 * rng.normal(size=(200, 8))))
        This batch has drifted. ...
    """

    rows: int
    p_value: float
    unfamiliar_share: Interval
    mix_p_value: float | None = None
    class_shares: dict[Any, float] | None = None
    held_out_shares: dict[Any, float] | None = None
    accuracy: Interval | None = None
    why_no_accuracy: str | None = None
    looks_shifted: bool = False
    review: Curve | None = None
    true_accuracy: float | None = None
    true_review: Curve | None = None
    labelled_rows: int = 0
    notes: tuple[str, ...] = ()
    level: float = LEVEL

    def __str__(self) -> str:
        return "\n".join(sentences(self))

    @property
    def drifted(self) -> bool:
        """Whether the batch has more unfamiliar rows than chance explains. It is so if `p_value` is at most `level`.

        Example:
            >>> rng = np.random.default_rng(0)
            >>> detector = lo.fit_detector("mahalanobis", rng.normal(size=(2000, 8)))
            >>> detector.assess(2 * rng.normal(size=(200, 8))).drifted
            True
        """
        return self.p_value <= self.level

    @property
    def mix_changed(self) -> bool:
        """Whether the known classes' shares differ from the held-out rows' by more than chance explains.

        Example:
            >>> rng, labels = np.random.default_rng(0), np.arange(1500) % 3
            >>> means = 6 * np.eye(8)
            >>> detector = lo.fit_detector("knn", means[labels] + rng.normal(size=(1500, 8)), labels=labels)
            >>> verdict = detector.assess(means[0] + rng.normal(size=(100, 8)))  # all of one known class
            >>> verdict.mix_changed, verdict.drifted
            (True, False)
        """
        return self.mix_p_value is not None and self.mix_p_value <= self.level
