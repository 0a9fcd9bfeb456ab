"""How well scores tell outliers from the rest."""

import warnings
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from latent_ood.devices import is_traced
from latent_ood.errors import InputError
from latent_ood.io.arrays import as_scores
from latent_ood.kernels.arrays import namespace
from latent_ood.metrics import METRICS, Ranks, bootstrap, figures, interval

if TYPE_CHECKING:
    from latent_ood.api.comparison_table import Comparison


def ood_metrics(id_scores: Any, ood_scores: Any, *, resamples: int = 0, seed: int = 0) -> dict[str, float]:
    """How well scores tell outliers from the rest, by rank. The figures are exact under ties.

    It warns if the AUROC is below 0.3, since the scores may be the wrong way round. Without `resamples` it works under
    `jit` and `vmap`, where a NaN score makes every figure NaN.

    Args:
        id_scores: [n], of in-distribution inputs. Larger is more outlying.
        ood_scores: [m], of OOD inputs.
        resamples: if above 0, each figure gets a 95% bootstrap interval, as `auroc_low` and `auroc_high`.
        seed: of the bootstrap's draws.

    Returns:
        A dict of fractions.

        - `auroc`: the chance that an OOD score is above an in-distribution one. Ties count half.
        - `aupr_in`, `aupr_out`: the average precision, with that side as the positive one.
        - `fpr95_id_positive`: the share of OOD inputs accepted where 95% of in-distribution ones are.
        - `fpr95_ood_positive`: the share of in-distribution inputs flagged where 95% of OOD ones are.

    Raises:
        InputError: if a side is empty, is not a vector, or holds NaN or infinity.

    Example:
        >>> lo.ood_metrics([0.1, 0.2, 0.3, 0.6], [0.5, 0.9])["auroc"]
        0.875
    """
    pair = as_scores(id_scores, ood_scores, traceable=not resamples)
    if any(map(is_traced, pair)):
        xp = namespace(*pair)
        values = xp.where(xp.isnan(xp.concat(pair)).any(), xp.nan, Ranks(*pair).metrics())
        return dict(zip(METRICS, values, strict=True))
    found = figures(*pair)
    if found["auroc"] < 0.3:
        message = f"the AUROC is {found['auroc']:.3f}, far below chance: does a larger score mean more outlying?"
        warnings.warn(message, stacklevel=2)
    if resamples:
        for end, values in zip(("low", "high"), interval(bootstrap([pair], resamples, seed)[:, 0]), strict=True):
            found |= {f"{name}_{end}": value for name, value in zip(METRICS, values.tolist(), strict=True)}
    return found


@overload
def compare_detectors(first: Any = None, *, resamples: int = 2000, seed: int = 0, **data: Any) -> "Comparison": ...
@overload
def compare_detectors(
    first: Any, second: Any, *, resamples: int = 2000, seed: int = 0
) -> dict[str, dict[str, float]]: ...
def compare_detectors(
    first: Any = None, second: Any = None, *, resamples: int = 2000, seed: int = 0, **data: Any
) -> Any:
    """Compares every detector that a dataset allows, or two detectors by their scores.

    Args:
        first: the reference, as `fit_detector` takes its `features`. Or, with `second`, one detector's scores as a
            pair: [n] of in-distribution inputs and [m] of OOD ones.
        second: another detector's such pair, of the same inputs.
        resamples: the number of random draws behind the intervals and tests.
        seed: of those draws, and of the reference's split.
        **data: with a reference, `labels`, `logits`, `groups`, `head`, `classes`, `calibration` and `own_classes` as
            for `fit_detector`, and these:

            - `outliers`: like the reference; or several such sets, in a list or a dict by name. Without it, each class
              is left out in turn and stands in for them.
            - `methods`: names and detectors of your own, in a list or a dict by name. Ours all take part unless it
              names some and not "all".
            - `alpha`: the false-alarm rate that thresholds are set for (0.05).

    Returns:
        For a reference, a `Comparison`, which prints as a table. For two pairs, a dict by the keys of `ood_metrics`.
        Each entry has the `difference`, first less second, its 95% interval from `low` to `high`, and a two-sided
        `p_value`. These come from a bootstrap that redraws inputs for both at once.

    Raises:
        InputError: for what `fit_detector` refuses, if there are neither outliers nor labels, or if the two pairs
            differ in length.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> known, wide = rng.normal(size=(600, 8)), 3 * rng.normal(size=(200, 8))
        >>> lo.compare_detectors(known, outliers=wide, methods=["knn", "mahalanobis"]).best
        'mahalanobis'
        >>> perfect, useless = ([0, 1, 2, 3], [4, 5]), ([0, 0, 0, 0], [0, 0])
        >>> lo.compare_detectors(perfect, useless)["auroc"]["difference"]
        0.5
    """
    if second is None:
        from latent_ood.api.comparison import compared

        return compared(*([] if first is None else [first]), resamples=resamples, seed=seed, **data)
    if data or len(first) != 2 or len(second) != 2:
        raise InputError("each detector must be a pair, (id_scores, ood_scores); with features, give outliers= by name")
    pairs = [as_scores(*first), as_scores(*second)]
    if len({tuple(map(len, pair)) for pair in pairs}) > 1:
        raise InputError("a paired comparison needs both detectors' scores of the same inputs; their counts differ")
    drawn = -np.diff(bootstrap(pairs, resamples, seed), axis=1)[:, 0]
    tail = (np.minimum((drawn <= 0).sum(0), (drawn >= 0).sum(0)) + 1) / (resamples + 1)
    table = np.vstack(
        [Ranks(*pairs[0]).metrics() - Ranks(*pairs[1]).metrics(), interval(drawn), np.minimum(2 * tail, 1)]
    )
    keys = ("difference", "low", "high", "p_value")
    return {name: dict(zip(keys, column, strict=True)) for name, column in zip(METRICS, table.T.tolist(), strict=True)}
