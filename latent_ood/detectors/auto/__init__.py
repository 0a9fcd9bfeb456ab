"""A detector that tunes itself on the reference, with no outliers. `docs/reference/auto.md` derives it.

A row may be of a new class, have a new look, or be on another scale. The first two are each a weighted sum of log
distances, in standard deviations of rows that were left out, and the score is their soft maximum. For a new class, a
layer's weight follows how far it sets left-out classes apart, and the classifier's doubt is added. For a new look, all
layers count alike. A length far beyond the reference's adds the square of its excess. A table of few columns may
also have unusual values, which is a third term of the maximum.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latent_ood.detectors.auto import columns, length, space, trials
from latent_ood.detectors.common import State, inner_layers, log_sum_exp
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import map_rows, sampled_rows

REMEMBERS = "directions"
FITS_ON_HOST = True

# These were chosen on the development tasks, where their neighbouring values do about as well.
_NEW_CLASS, _NEW_LOOK = np.array([0, 0.5, 0.25, 0.25]), np.array([0.5, 0, 0.5, 0])  # shares of a layer's four
_POWER = 4  # of a layer's separation, which is its weight
_FULL_SEPARATION = 3  # more tells nothing: a network that trained on the left-out classes parts them by any amount
_DOUBT = 0.4  # the classifier's weight, beside 1 for all distances
_HANDICAP = 1  # of a new look, in standard deviations

_MOST_ROWS = 10_000  # for the statistics of lengths and logits


def fit(reference: Embedding, *, layers: Sequence[str] | None = None) -> State:
    """`layers` names what it may use, among "features", "logits" and the inner layers. By default that is all."""
    names, has_logits = _chosen(reference, layers)
    matrices, sample = [_rows(reference, name) for name in names], sampled_rows(len(reference), _MOST_ROWS)
    found = trials.run(reference, matrices)
    state = State(layers=tuple(names), are_clusters=found.are_clusters, lengths=length.fit(matrices[0][sample]))
    for place, rows in enumerate(matrices):
        state.update({f"{place}/{key}": value for key, value in space.fit(rows, found.classes).items()})
    state.update(_distance_weights(found.outcomes, len(names)))
    # A classifier of labels that the features do not show knows nothing.
    if has_logits and not found.has_idle_labels and (found.outcomes or names == ["logits"]):
        state.update(_doubt_weights(state, Embedding(reference.features, reference.logits, head=reference.head), found))
    if names == ["features"] and matrices[0].shape[1] < columns.FEWEST_OF_A_NETWORK:
        state.update(_table(matrices[0], found))
    return state


def search(state: State, inputs: Embedding) -> tuple[Array, Array]:
    """The nearest row is that of the first layer."""
    _require_all(state, inputs)
    matrices = [_rows(inputs, name) for name in state["layers"]]
    found = [space.log_distances(_space(state, place), rows) for place, rows in enumerate(matrices)]
    xp = namespace(found[0][0])
    distances = xp.stack([each for each, _ in found], 1) - state.get("usual", 0)
    scores = _weighted(distances, state["new_class"])
    if "doubt" in state:
        scores += state["doubt_weight"] * _scaled_doubt(state["doubt"], inputs)
    if "new_look" in state:
        scores = xp.logaddexp(2 * scores, 2 * (_weighted(distances, state["new_look"]) - _HANDICAP)) / 2
    if table := _space(state, "table"):
        far = columns.log_distance(table, matrices[0])
        if "usual" in table:
            scores = xp.logaddexp(2 * scores, 2 * (far - table["usual"][0]) / table["usual"][1]) / 2
        else:
            scores += far
    return scores + length.excess(state["lengths"], matrices[0]) ** 2, found[0][1]


def score(state: State, inputs: Embedding) -> Array:
    return search(state, inputs)[0]


def describe(state: State) -> str:
    """What the score relies on, in a sentence."""
    shares = sorted(zip(np.asarray(state["shares"]).tolist(), state["layers"], strict=True), key=lambda x: -x[0])
    named = [f"{name} ({share:.0%})" if len(shares) > 1 else name for share, name in shares if share >= 0.005]
    kind = "clusters" if state["are_clusters"] else "classes"
    if "usual" not in state:
        how = ", with fixed weights, as there are too few rows to tune on"
    else:
        how = f", weighted by how well each one separated left-out {kind}" * (len(shares) > 1)
    doubt = "the classifier's confidence, on " * ("doubt" in state)
    doubt += "the Mahalanobis distance of the columns, on " * bool(_space(state, "table"))
    return (
        f"auto relies on {doubt}a row's length{',' * bool(doubt)} and on its distances to the reference's rows and "
        f"{kind} in {_listed(named)}{how}."
    )


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _chosen(reference: Embedding, layers: Sequence[str] | None) -> tuple[list[str], bool]:
    """The layers to measure distances in, and whether to read logits. Logits alone are such a layer too."""
    if layers is None:
        layers = ["features"] * ("features" in reference.matrices()) + inner_layers(reference)
        layers += ["logits"] * reference.has_logits
    if not (names := list(dict.fromkeys(np.atleast_1d(np.asarray(layers)).tolist()))):
        raise InputError("layers must name at least one layer")
    return [name for name in names if name != "logits"] or names, "logits" in names


def _require_all(state: State, inputs: Embedding) -> None:
    """The threshold is for the whole score, so no term of it can be dropped."""
    needed = dict.fromkeys([*state["layers"], *["logits"] * ("doubt" in state)])
    present = [name for name in needed if name in inputs.matrices() or (name == "logits" and inputs.has_logits)]
    if missing := [name for name in needed if name not in present]:
        remedy = f", or fit auto:layers={'+'.join(present)}" * bool(present)
        raise InputError(f"auto was fitted with {_listed(missing)}, which the input lacks; give what it had{remedy}")


def _rows(record: Embedding, name: str) -> Array:
    """Logits are centred, since their logarithms are all that probabilities give."""
    rows = record.need(name)
    return rows - rows.mean(1, keepdims=True) if name == "logits" else rows


def _space(state: State, place: int | str) -> dict[str, Any]:
    return {key.partition("/")[2]: value for key, value in state.items() if key.startswith(f"{place}/")}


def _weighted(distances: Array, weights: Array) -> Array:
    return (distances * weights).sum((1, 2))


def _distance_weights(outcomes: list[trials.Outcome], count: int) -> dict[str, np.ndarray]:
    """Of `count` layers. If there were trials, each sum and each term of it has a spread of 1 among left-out rows."""
    shares = np.ones(count) / count
    if not outcomes:
        return {"shares": shares, "new_class": shares[:, None] * _NEW_CLASS}
    usual, spreads = _center_and_spread(outcomes[0].known)
    known, within = outcomes[0].known - usual, _NEW_CLASS / spreads
    within /= _center_and_spread((known * within).sum(2))[1][:, None]
    if outcomes[1:]:
        shares = np.clip(_separations(outcomes[1:], within), 0.01, _FULL_SEPARATION) ** _POWER
        shares /= shares.sum()
    sums = {"new_class": shares[:, None] * within, "new_look": _NEW_LOOK / spreads}
    scaled = {name: weights / _center_and_spread(_weighted(known, weights))[1] for name, weights in sums.items()}
    return scaled | {"usual": usual, "shares": shares}


def _separations(outcomes: list[trials.Outcome], weights: np.ndarray) -> np.ndarray:
    """For each layer, how many standard deviations of the known rows the unknown ones lie above them."""
    known, unknown = [], []
    for outcome in outcomes:
        own, others = ((x * weights).sum(2) for x in outcome)
        center = _center_and_spread(own)[0]
        known.append(own - center)
        unknown.append(others - center)
    return _center_and_spread(np.concat(unknown))[0] / _center_and_spread(np.concat(known))[1]


def _doubt_weights(state: State, reference: Embedding, found: trials.Findings) -> dict[str, np.ndarray]:
    """None for a classifier of other classes, as ImageNet's is for aerial scenes: it predicts few of its own."""
    logits = reference[sampled_rows(len(reference), _MOST_ROWS)].need("logits")
    if 2 * len(np.unique(logits.argmax(1))) < logits.shape[1]:
        return {}
    usual, spread = np.array(_center_and_spread(_doubt(logits))), np.ones(())
    weights = state["new_class"] * (state["layers"] != ("logits",))  # distances between logits only blur the doubt
    if found.outcomes:
        distances = _weighted(found.outcomes[0].known - state["usual"], weights)
        spread = _center_and_spread(distances + _DOUBT * _scaled_doubt(usual, reference[found.tried]))[1]
    return {"doubt": usual, "new_class": weights / spread, "doubt_weight": np.asarray(_DOUBT / spread)}


def _table(rows: np.ndarray, found: trials.Findings) -> dict[str, Any]:
    """With the centre and spread of left-out rows' distances, if there was a trial."""
    table = columns.fit(rows, found.classes)
    if found.outcomes:
        others = columns.fit(*(np.delete(x, found.tried, 0) for x in (rows, found.classes)))
        table["usual"] = np.array(_center_and_spread(columns.log_distance(others, rows[found.tried])))
    return {f"table/{key}": value for key, value in table.items()}


def _center_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along the first axis, once the highest and lowest tenth are moved in, so that a few copies change neither."""
    inner = np.clip(values, *np.quantile(values, [0.1, 0.9], axis=0))
    return inner.mean(0), np.maximum(inner.std(0) / 0.824, 1e-3)  # that much of a normal's deviation is left


def _doubt(logits: Array) -> Array:
    """The energy of centred logits, which probabilities give too."""
    return map_rows(lambda block: block.mean(1) - log_sum_exp(block), logits).astype(float)


def _scaled_doubt(usual: Array, inputs: Embedding) -> Array:
    """It grows slowly, since a classifier is far surer of the rows that it trained on than of any others."""
    doubt = _doubt(inputs.need("logits"))
    return namespace(doubt).arcsinh((doubt - usual[0]) / usual[1])
