"""What joins a detector's parts to the `verdict` package, when it is fitted and when it assesses a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latent_ood.calibration.held_out import Split
from latent_ood.calibration.thresholds import tied_with
from latent_ood.detectors.parts import Attachments, Baseline, Settings, as_tuple
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.io.detector_input import has_own_classes
from latent_ood.io.verdict_input import batch_labels, held_out_labels
from latent_ood.kernels.rows import sampled_rows
from latent_ood.verdict.assessment import Classes, Shift, assessed
from latent_ood.verdict.baseline import baseline_of, nearest_centres
from latent_ood.verdict.errors import ErrorModel
from latent_ood.verdict.movement import Points, movement
from latent_ood.verdict.record import Interval, Verdict
from latent_ood.verdict.rows import Rows, effective_count, identities_of

_MOST_SOURCE_ROWS = 10_000
_MOST_SAMPLED_ROWS = 5000
_FEWEST_ROWS = 30  # for an accuracy, on either side
_REFIT = "An earlier release saved this detector without its held-out rows' classes"


def for_verdicts(
    settings: Settings, split: Split, scores: np.ndarray, is_given: bool
) -> tuple[Baseline, dict[str, np.ndarray], ErrorModel | None]:
    """What verdicts and error probabilities need of the held-out rows, whose `scores` these are.

    They are unseen by the model if the user gave them as calibration, or if it lists its training images, or if it is
    our own classifier on a published network.
    """
    is_conformal = settings.threshold_rule == "conformal"
    rows, model = split.items if is_conformal else split.reference, split.reference.model
    rows = replace(rows, logits=rows.need("logits")) if rows.has_logits else rows  # once, if the head must give them
    is_ours = has_own_classes(settings) and model is not None and model.description["published"]
    is_unseen = is_conformal and bool(is_given or rows.seen is not None or is_ours)
    labels, names, are_columns = held_out_labels(rows, settings.classes)
    baseline = baseline_of(split.reference, rows, labels, names, labels_are_columns=are_columns, is_unseen=is_unseen)
    if labels is None or not are_columns or not is_conformal:
        return baseline, {}, None
    chosen = np.flatnonzero(labels >= 0)
    sample = rows[chosen := chosen[sampled_rows(len(chosen), _MOST_SOURCE_ROWS)]]
    logits, labels, scores = np.asarray(sample.need("logits")), labels[chosen], scores[chosen]
    source = {"features": np.asarray(sample.features), "logits": logits, "labels": labels, "scores": scores}
    errors = None if _why_no_accuracy(baseline) else ErrorModel.of(logits, scores, logits.argmax(1) != labels)
    return baseline, source, errors


def observed(
    settings: Settings, baseline: Baseline | None, errors: ErrorModel | None, inputs: Embedding, scores: Any
) -> Rows:
    baseline, scores, identities = _required(baseline), np.asarray(scores, float), _identities(inputs)
    groups = next(x for x in (inputs.groups, inputs.shared_ids, identities) if x is not None)
    rows = Rows(scores, np.zeros(len(scores), int), groups, identities=identities, has_groups=groups is not identities)
    if inputs.has_logits and baseline.predicted is not None:
        logits = np.asarray(inputs.need("logits"))
        classes = as_tuple(baseline.label_names) if baseline.labels_are_columns else settings.classes
        labels = batch_labels(inputs.labels, classes, logits.shape[1])
        return rows._replace(
            guesses=logits.argmax(1),
            labels=labels if labels is None or inputs.seen is None else np.where(inputs.seen, -1, labels),
            error_probabilities=None if errors is None else errors.probability(logits, scores),
            has_logits=True,
        )
    if baseline.centres is None:
        return rows
    return rows._replace(guesses=nearest_centres(inputs.need("features"), baseline.centres))


def verdict_of(
    settings: Settings,
    calibration: dict[str, Any],
    attached: Attachments,
    pieces: Sequence[Rows],
    sample: Embedding | None,
) -> Verdict:
    baseline, scores = _required(attached.baseline), np.asarray(calibration["scores"], float)
    if not any(len(piece.scores) for piece in pieces):
        raise InputError("there are no rows to assess")
    batch = Rows.joined(pieces)
    batch = batch._replace(scores=tied_with(batch.scores, scores))
    held_out = Rows(scores, np.zeros(len(scores), int), np.asarray(calibration["groups"]))
    batch, classes, shift = batch._replace(groups=_likely_groups(batch, held_out)), None, None
    if (guesses := baseline.predicted if batch.has_logits else baseline.nearest) is not None:
        held_out = held_out._replace(guesses=guesses, labels=baseline.labels)
        classes = _classes(settings, baseline, batch.has_logits, 1 + max(guesses.max(), batch.guesses.max()))
    if not (reason := _why_no_accuracy(baseline)):
        if sample is None or not batch.has_logits:
            reason = "the batch has no logits"
        elif len(sample) < _FEWEST_ROWS:
            reason = f"it needs {_FEWEST_ROWS} rows, not {len(sample)}"
        else:
            shift = _shift(attached.source, batch, sample)
    try:
        verdict = assessed(batch, held_out, classes, shift)
    except InputError as error:  # the estimator's, which must not cost the rest
        verdict, reason = assessed(batch, held_out, classes, None), str(error)
    return replace(verdict, why_no_accuracy=reason, notes=tuple(_notes(verdict, settings, baseline, batch)))


def _likely_groups(batch: Rows, held_out: Rows) -> np.ndarray:
    """If the held-out rows came in groups, as frames of clips do, so may a batch that names none."""
    size = round(len(held_out.groups) / (held_out.groups.max() + 1))
    if batch.has_groups or size == 1:
        return batch.groups
    return min(batch.groups, np.arange(len(batch.groups)) // size, key=effective_count)


def _shift(source: dict[str, np.ndarray], batch: Rows, sample: Embedding) -> Shift:
    sample = sample[sampled_rows(len(sample), _MOST_SAMPLED_ROWS)] if len(sample) > _MOST_SAMPLED_ROWS else sample
    identities, first = np.unique(np.asarray(batch.identities), return_index=True)
    rows, logits = first[np.searchsorted(identities, _identities(sample))], np.asarray(sample.need("logits"))
    features: Any = (np.asarray(sample.features), source["features"])
    features = features if all(x.size for x in features) else ()

    def accuracy() -> Interval:
        from latent_ood.api.accuracy import estimate_accuracy  # only a drifted batch waits for its imports

        return Interval._make(estimate_accuracy(logits, source["logits"], source["labels"], *features))

    own, others = features or (logits, source["logits"])
    held_out = Points(others, source["scores"], source["logits"].argmax(1))
    once = np.unique(batch.groups[rows], return_index=True)[1]
    return Shift(movement(Points(own[once], batch.scores[rows[once]], batch.guesses[rows[once]]), held_out), accuracy)


def _identities(inputs: Embedding) -> np.ndarray:
    return identities_of(np.asarray(next(iter(inputs.matrices().values()))))


def _required(baseline: Baseline | None) -> Baseline:
    if baseline is None:
        raise InputError("this detector left its held-out rows behind when it passed through JAX; use the original")
    return baseline


def _classes(settings: Settings, baseline: Baseline, has_logits: bool, width: int) -> Classes:
    if baseline.label_names is not None:
        return Classes(baseline.label_names.tolist(), has_logits and baseline.labels_are_columns)
    if has_logits:
        return Classes(settings.classes or range(width), True)
    if baseline.centre_names is not None:
        return Classes(baseline.centre_names.tolist(), True)
    return Classes([f"cluster {number + 1}" for number in range(width)], True)


def _why_no_accuracy(baseline: Baseline) -> str | None:
    if baseline.is_unseen is None:
        return "an earlier release saved this detector, and did not record what the model trained on; fit it again"
    if baseline.predicted is None:
        return "the held-out rows had no logits"
    if baseline.labels is None or not baseline.labels_are_columns:
        return "the held-out rows had no labels of the model's classes"
    if not baseline.is_unseen:
        return "the model may have trained on the held-out rows; give rows that it has not seen as calibration"
    if (count := int((baseline.labels >= 0).sum())) < _FEWEST_ROWS:
        return f"it needs {_FEWEST_ROWS} labelled held-out rows, not {count}"
    return None


def _notes(verdict: Verdict, settings: Settings, baseline: Baseline, batch: Rows) -> Iterator[str]:
    if has_own_classes(settings) and (verdict.accuracy or verdict.true_accuracy is not None):
        yield "The model here is the linear classifier that was fitted to the reference's labels, not one of your own."
    if verdict.drifted and not baseline.is_unseen:
        yield "If the model trained on the held-out rows, any new rows look unfamiliar; give others as calibration."
    if verdict.mix_p_value is None and baseline.is_unseen is None:
        yield f"{_REFIT}, so a change of class mix may pass for drift; fit it again."
    elif verdict.mix_p_value is None:
        yield "There is nothing to tell the classes by, so a change of class mix may pass for drift."
    if verdict.drifted and verdict.mix_changed and baseline.labels is None:
        yield "The held-out rows had no labels, so if the classes overlap, this change of mix may pass for drift."
    elif verdict.mix_changed and verdict.looks_shifted:
        yield "Under a new look the model's mistakes change too, so these shares of the classes may be far off."
    elif verdict.drifted and verdict.mix_changed:
        yield "Unfamiliar rows that pass for a known class can look like a change of mix."
    if (count := effective_count(batch.groups)) < 0.6 * verdict.rows:
        weight = f"so these {verdict.rows:,} weigh as {count:,.0f}"
        if batch.has_groups:
            yield f"Rows of one group count once, {weight}."
        elif np.array_equal(batch.groups, np.asarray(batch.identities)):
            yield f"Equal rows count once, {weight}."
        else:
            yield f"The rows are taken to come in groups, as the held-out ones did, {weight}; or name their groups."
