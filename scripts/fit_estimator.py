"""Fits the weights of the default accuracy estimator, and writes them into the package or to `--out`.

    pip install ".[test]" && python scripts/fit_estimator.py --data=DATA

DATA holds `mstar10`, `ucmerced` and `coil100` (the shipped weights saw 17 of its objects).
It takes about 35 minutes of one core, most of it to train the
pool of classifiers, which is kept. The printed figures are cross-validated over kinds of shift.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))
sys.path.append(str(ROOT / "tests"))

import numpy as np
import pandas as pd
import platformdirs
from estimator import episodes, networks, pool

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
            figures = {"error": abs(error), "cot_error": abs(each.cot - each.accuracy), "width": below + above}
            rows.append(
                {"mix": each.mix, "complete": each.complete, "needed": max(-error / below, error / above)} | figures
            )
    return pd.DataFrame(rows)


def fit(drawn: list[episodes.Episode], steps: int, out: Path) -> None:
    table = cross_validated(drawn, steps)
    # Margins that fit the shifts that were seen are too narrow for a new one, by this factor in the worst class mix.
    widening = table.groupby("mix").needed.quantile(_COVERAGE).max()
    table = table.assign(covered=table.pop("needed") <= widening, width=widening * table.width)
    print(
        f"{len(drawn)} episodes; margins widened by {widening:.2f}",
        table.groupby(["complete", "mix"]).mean().round(3),
        sep="\n",
    )
    weights = {name: array.astype(np.float16) for name, array in networks.fit(drawn, members=5, steps=steps).items()}
    write_arrays(out, weights | {"widening": widening})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=platformdirs.user_cache_path("latent_ood") / "pool")
    parser.add_argument("--out", type=Path, default=geometry.WEIGHTS, help="by default, over the shipped weights")
    parser.add_argument("--small", action="store_true", help="rehearse on a tiny pool, with no download; needs --out")
    args = parser.parse_args()
    if args.small and args.out.resolve() == geometry.WEIGHTS.resolve():
        parser.error("--small needs another --out: its weights must not replace the shipped ones")
    per_set, steps = (1, 110) if args.small else (12, 4000)
    files = sorted(pool.build(args.data, args.cache / ("small" if args.small else ""), args.small))
    fit([each for file in files for each in episodes.draw(file, per_set)], steps, args.out)


if __name__ == "__main__":
    main()
