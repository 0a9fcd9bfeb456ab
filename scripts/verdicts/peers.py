"""alibi-detect's MMD and Kolmogorov-Smirnov tests, at their defaults, beside ours on the same rows."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from verdicts.bridge import Alibi
from verdicts.parts import Setup, split, with_foreign
from verdicts.whole import fitted

_TESTS = {
    "MMD": lambda rows: rows.features,
    "KS": lambda rows: rows.features,
    "KS on probabilities": lambda rows: softmax(rows.logits, 1),
}


def alarms(setup: Setup) -> pd.DataFrame | str:
    """Batches of 200 that are called drifted at 5%, in %, on the published network if it is given."""
    if not setup.peer:
        return "skipped: give --peer"
    name = "published" if setup.published else "cifar"
    world, peer, found = setup.world(name), Alibi(setup.peer), []
    for draw in setup.draws(20):
        (detector, rest), rng = fitted(setup, name, draw), np.random.default_rng([2, draw])
        held_out = world.known[split(world, np.random.default_rng(draw))[0]]
        for kind in ["clean"] * 2 + ["two classes"] + ["a tenth from CIFAR-100"] * 5:
            classes = rng.permutation(world.known.classes)[: 2 if kind == "two classes" else None]
            known = rest[rng.permutation(np.flatnonzero(np.isin(rest.labels, classes)))[:200]]
            batch = with_foreign(known, world.unknown["CIFAR-100"], 0.1 * ("CIFAR" in kind), rng)
            found.append((kind, "assess", detector.assess(batch).drifted))
            for test, values in _TESTS.items():
                peer.fit(test.split()[0], values(held_out))
                found.append((kind, test, peer.has_drifted(values(batch))))
    return 100 * pd.DataFrame(found, columns=["batch", "test", "x"]).pivot_table("x", "batch", "test", sort=False)
