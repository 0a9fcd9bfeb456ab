"""The tables of docs/results/verdict.md, on real features: a history's alarms, and the groups of unfamiliar rows.

    python scripts/check_monitoring.py history --data=DATA --cifar=WORKDIR
    python scripts/check_monitoring.py groups --data=DATA

DATA is laid out as `tasks/catalogue.py` says, and WORKDIR is a run of `cifar10_cpu`. The features are made once.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import support
from latents import draw
from support.inputs import CACHE, Inputs
from tasks.catalogue import CIFAR, DINOV2, RESNET18, RESNET50, Part, Split, Task
from tasks.records import records

import latent_ood as lo
from latent_ood.embedding import combine
from latent_ood.verdict.drift import Comparison, drift_p_value
from latent_ood.verdict.kinds import kinds
from latent_ood.verdict.looks import level_of, spent
from latent_ood.verdict.record import LEVEL
from latent_ood.verdict.rows import Rows

# The rule for groups was chosen on the first three. The others were set aside, and scored once.
GROUPED = [(DINOV2, "ucmerced"), (RESNET50, "ucmerced"), (RESNET18, "mstar17_cropped")]
GROUPED += [(DINOV2, "amazon"), (RESNET18, "amazon")]

_HELD_OUT, _BATCH, _NEW = 1000, 200, 30


def history_table(reference: lo.Embedding, known: lo.Embedding, unknown: lo.Embedding, runs: int) -> pd.DataFrame:
    """Each run draws its own held-out rows, which all its batches share. Rows are drawn with replacement."""
    pool = combine([known, unknown], np.concatenate)
    scores, guesses = lo.fit_detector("knn", reference).score(pool), pool.need("logits").argmax(1)
    labels, rng = np.unique(known.labels, return_inverse=True)[1], np.random.default_rng(0)
    marks, alarms, found = (1, 10, 30, 100), [], []
    for _ in range(runs):
        rows = rng.integers(len(known), size=_HELD_OUT)
        held_out = Rows(scores[rows], guesses[rows], np.arange(_HELD_OUT), labels[rows])
        p_values = []
        for count in [0] * marks[-1] + [_BATCH // 10, _BATCH // 5, 3 * _BATCH // 10]:
            rows = np.r_[rng.integers(len(known), size=_BATCH - count), rng.integers(len(known), len(pool), count)]
            batch = Rows(scores[rows], guesses[rows], np.arange(_BATCH))
            p_values.append(drift_p_value(Comparison.of(batch, held_out, held_out.labels)))
        alarms.append(p_values[:-3])
        found.append(p_values[-3:])
    levels = np.array([level_of(look, LEVEL) for look in range(1, marks[-1] + 1)])
    table = {
        look: {
            "false alarm, each alone": (np.array(alarms) <= LEVEL)[:, :look].any(1).mean(),
            "false alarm, history": (np.array(alarms) <= levels)[:, :look].any(1).mean(),
            "its bound": spent(look, LEVEL),
            **{f"finds {tenths}0%": x for tenths, x in enumerate((np.array(found) <= levels[look - 1]).mean(0), 1)},
        }
        for look in marks
    }
    return 100 * pd.DataFrame(table).T.rename_axis("batches")


def new_classes(record: lo.Embedding, runs: int) -> Iterator[tuple[float, float, float]]:
    """For each new class: its share that is found unfamiliar, that part's share in one group, and the group's purity.

    A batch has a quarter of the known classes' rows, and one to three other classes. Its unfamiliar rows are the
    highest-scoring ones, as many as the new classes have, so that this measures the groups and not the share.
    """
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        classes = rng.permutation(np.unique(record.labels))
        known, new = classes[: min(7, len(classes) - 3)], classes[-1 - seed % 3 :]
        rows = rng.permutation(np.flatnonzero(np.isin(record.labels, known)))
        strangers = [rng.permutation(np.flatnonzero(record.labels == name))[:_NEW] for name in new]
        batch = record[np.concatenate([rows[: len(rows) // 4], *strangers])]
        reference = record[rows[len(rows) // 4 :]]
        detector = lo.fit_detector("knn", reference.features, labels=reference.labels, alpha=0.05, own_classes=False)
        chosen = np.argsort(-detector.score(batch.features))[: _NEW * len(new)]
        groups = [chosen[own] for own in kinds(batch.features[chosen], detector.attached.baseline.centres)[0]]
        for name in new:
            is_own = batch.labels == name
            best = max(groups, key=lambda group: is_own[group].sum(), default=np.empty(0, int))
            count, together = is_own[chosen].sum(), is_own[best].sum()
            yield count / _NEW, together / max(count, 1), together / max(len(best), 1)


def groups_table(sets: dict[str, lo.Embedding], runs: int) -> pd.DataFrame:
    table = {}
    for name, record in sets.items():
        found = pd.DataFrame(new_classes(record, runs), columns=["unfamiliar", "in one group", "purity"])
        table[name] = {**100 * found.mean(), "both 80%": 100 * (found.iloc[:, 1:].min(axis=1) >= 0.8).mean()}
    return pd.DataFrame(table).T


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("table", choices=("history", "groups"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cifar", metavar="WORKDIR")
    parser.add_argument("--cache", type=Path, default=CACHE / "tasks")
    parser.add_argument("--runs", type=int, help="1,000 histories, or 60 batches")
    flags = parser.parse_args()
    if not flags.small and not (flags.data and (flags.cifar or flags.table == "groups")):
        parser.error("give --data, and for a history --cifar")
    inputs = Inputs.of(flags.data, flags.cache, flags.small)
    runs = flags.runs or (3 if flags.small else 1000 if flags.table == "history" else 60)

    def read(network: str, *sources: str) -> list[lo.Embedding]:
        split = Split(*([Part(source)] for source in sources))
        return records(Task("", network, "features labels logits", split), inputs, {CIFAR: flags.cifar})

    if flags.table == "history" and flags.small:
        table = history_table(draw(300, 0), draw(300, 1), draw(300, 2, known=False), runs)
    elif flags.table == "history":
        table = history_table(*read(CIFAR, "cifar10_train", "cifar10_test", "cifar100"), runs)
    elif flags.small:
        table = groups_table({"synthetic": replace(draw(600, 0), head=None)}, runs)
    else:
        sets = {f"{source}, {network}": read(network, *[source] * 3)[0] for network, source in GROUPED}
        table = groups_table(sets, runs)
    print(table.round(1).to_string())


if __name__ == "__main__":
    main()
