"""Fits the weights of the default accuracy estimator, and writes them into the package or to `--out`.

    pip install ".[test]" && python scripts/fit_estimator.py --data=DATA

DATA holds `mstar10`, `ucmerced` and `coil100` (the shipped weights saw 17 of its objects).
It takes about 35 minutes of one core, most of it to train the pool of classifiers, which is kept.
The printed figures are cross-validated over kinds of shift.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import support
from estimator import episodes, networks, pool
from support.inputs import CACHE, Inputs

from latent_ood.accuracy import geometry
from latent_ood.files import write_arrays

_FOLDS = (
    ("noise", "gamma", "zoom", "offset"),
    ("blur", "impulses", "haze", "contraction"),
    ("gain", "translation", "stripes", "jitter"),
)
_COVERAGE = 0.9


def cross_validated(drawn: list[episodes.Episode], steps: int) -> pd.DataFrame:
    """Each shifted episode's estimate, by networks that never saw its kind of shift."""
    rows = []
    for kinds in _FOLDS:
        weights = networks.fit([each for each in drawn if each.kind not in kinds], members=2, steps=steps)
        for each in (each for each in drawn if each.kind in kinds):
            value, below, above = geometry.weigh(weights, each.evidence)
            error = each.accuracy - value
            misses = {"error": abs(error), "cot_error": abs(each.cot - each.accuracy)}
            margins = {"width": below + above, "needed": max(-error / below, error / above)}
            rows.append({"mix": each.mix, "complete": each.complete} | misses | margins)
    return pd.DataFrame(rows)


def fit(drawn: list[episodes.Episode], steps: int, out: Path) -> None:
    table = cross_validated(drawn, steps)
    # Margins that fit the shifts that were seen are too narrow for a new one, by this factor in the worst class mix.
    widening = table.groupby("mix").needed.quantile(_COVERAGE).max()
    table = table.assign(covered=table.pop("needed") <= widening, width=widening * table.width)
    print(f"{len(drawn)} episodes; margins widened by {widening:.2f}")
    print(table.groupby(["complete", "mix"]).mean().round(3))
    weights = {name: array.astype(np.float16) for name, array in networks.fit(drawn, members=5, steps=steps).items()}
    write_arrays(out, weights | {"widening": widening})


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=CACHE / "pool")
    parser.add_argument("--out", type=Path, default=geometry.WEIGHTS, help="by default, over the shipped weights")
    args = parser.parse_args()
    if args.small and args.out.resolve() == geometry.WEIGHTS.resolve():
        parser.error("--small needs another --out: its weights must not replace the shipped ones")
    per_set, steps = (1, 110) if args.small else (12, 4000)
    files = sorted(pool.build(Inputs.of(args.data, args.cache, args.small)))
    fit([each for file in files for each in episodes.draw(file, per_set)], steps, args.out)


if __name__ == "__main__":
    main()
