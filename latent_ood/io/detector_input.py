"""What a detector is fitted on and what it scores, checked against each other."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from latent_ood.detectors import find_method
from latent_ood.detectors.linear_classifier import are_learnable, are_noise
from latent_ood.detectors.parts import Settings, as_tuple
from latent_ood.devices import gathered, is_traced
from latent_ood.embedding import Embedding, Head
from latent_ood.errors import InputError, named_as
from latent_ood.io.heads import as_head
from latent_ood.io.labels import as_names, class_numbers, name_text, unlabelled_rows
from latent_ood.io.logits import FITTED, LOGITS, as_logits, form_of, with_both_classes
from latent_ood.io.names import in_order, permuted
from latent_ood.io.records import as_record


def as_reference(
    settings: Settings, features: Any, own_classes: bool, calibration: Any = None, **given: Any
) -> tuple[Embedding, Settings]:
    """The record, and the settings with what new input must have in common with it.

    With `own_classes`, a record whose labels are not its classifier's comes without that classifier, and the settings
    say that one is to be fitted. If only the `calibration` has logits, their classifier is the one to be judged.
    """
    record = on_one_device(as_record(features, **given))
    if not len(record) or not record.matrices():
        raise InputError("there are no rows to fit")
    if any(map(is_traced, record.matrices().values())):
        raise InputError("fit_detector chooses rows by their values, so it must be called outside jit, vmap and grad")
    record.logits, form = _logits(record, None)
    record.head = None if record.head is None else as_head(record.head, record, form)
    record.ids = np.arange(len(record)) if record.ids is None else record.ids.copy()
    count = record.logit_count
    if record.labels is not None:
        record.unlabelled = unlabelled_rows(record.labels, record.classes, count)
        if record.unlabelled is not None and record.unlabelled.all():
            record.labels = record.unlabelled = None
    if own_classes and not count and calibration is not None:
        with named_as("calibration"):
            own_classes = as_record(calibration, False, record.columns or ()).logits is None
    if own_classes and _lacks_a_classifier_for_its_labels(record, count):
        if count and are_noise(record):  # logits for such labels would leave the detectors at chance
            warnings.warn("the features do not tell the labels apart, so the model's own classes stay", stacklevel=3)
        else:
            record, count, form = replace(record, logits=None, head=None, classes=None, logit_columns=None), 0, FITTED
    require_raw_logits(settings.method, form)
    return record, settings._replace(
        widths=tuple((name, matrix.shape[1]) for name, matrix in record.matrices().items()),
        classes=as_tuple(_class_names(record, count) if count else None),
        columns=as_tuple(record.columns),
        logit_columns=as_tuple(record.logit_columns),
        logits_form=form,
        has_model=record.model is not None,
    )


def has_own_classes(settings: Settings) -> bool:
    """Whether the detector's head was fitted to the reference's labels, and is not the network's."""
    return settings.logits_form == FITTED


def as_inputs(settings: Settings, head: Head | None, features: Any, logits: Any, labelled: bool) -> Embedding:
    inputs = as_record(features, labelled, settings.columns or (), logits=logits)
    if "features" in inputs.matrices():
        inputs.features = in_order(inputs.features, inputs.columns, settings.columns)
    if has_own_classes(settings):
        if len(inputs) and "features" not in inputs.matrices():
            raise InputError("this detector needs features: it has a classifier of its own, and reads no logits")
        inputs.logits = inputs.classes = None
    if inputs.logits is not None:
        inputs.logits = permuted(inputs.logits, inputs.logit_columns, settings.logit_columns)
        expected = settings.logits_form
        inputs.logits, form = _logits(inputs, expected) if expected else (with_both_classes(inputs.logits), LOGITS)
        require_raw_logits(settings.method, form)
    inputs.columns = inputs.logit_columns = None
    widths = dict(settings.widths)
    if not len(inputs):
        empty = {name: np.empty((0, width), np.float32) for name, width in widths.items()}
        inputs = Embedding(empty.pop("features", inputs.features), empty.pop("logits", None), empty)
    for name, matrix in inputs.matrices().items():
        if matrix.shape[1] != (width := widths.get(name, matrix.shape[1])):
            raise InputError(f"{name} is {matrix.shape[1]} wide, but the detector was fitted on {width}")
    return replace(inputs, head=head)


def on_one_device(record: Embedding) -> Embedding:
    layers = {name: gathered(layer) for name, layer in record.layers.items()}
    return replace(record, features=gathered(record.features), logits=gathered(record.logits), layers=layers)


def require_raw_logits(method: str, form: str | None) -> None:
    """Refuses probabilities and their logarithms, if the method cannot use them."""
    if form not in (LOGITS, FITTED) and getattr(find_method(method), "NEEDS_RAW_LOGITS", False):
        raise InputError(
            f"the logits are {form}, and {method} reads the size that a softmax removes; "
            "give the last layer's raw output, or use msp or gen"
        )


def _logits(record: Embedding, expected: str | None) -> tuple[Any, str]:
    """As logits, with the form that they came in."""
    if record.logits is None or not record.logits.size:
        return record.logits, LOGITS
    if record.model is not None and record.head is None:  # our own cosine head, whose output can sum to 1
        return record.logits, LOGITS
    form = form_of(record.logits, expected)
    return as_logits(record.logits, form), form


def _class_names(record: Embedding, count: int) -> np.ndarray | None:
    if record.classes is not None:
        return as_names(record.classes, count)
    if record.labels is None:
        return None
    sample = _with_every_label(record)
    try:
        return class_numbers(sample.labels, np.asarray(sample.need("logits")))[1]
    except InputError:  # the labels need not be the classifier's classes
        return None


def _lacks_a_classifier_for_its_labels(record: Embedding, count: int) -> bool:
    """Labels are the classifier's if they are its classes' names, or if it has no names and one logit for each.

    So are column numbers, if they fill its columns or if it predicts them at twice the rate of chance.
    """
    if record.labels is None or "features" not in record.matrices():
        return False
    if not are_learnable(labels := record.labels if record.unlabelled is None else record.labels[~record.unlabelled]):
        return False
    if not count:
        return True
    names = set(map(name_text, np.unique(labels).tolist()))
    if record.classes is None and len(names) == count:
        return False
    if record.classes is not None and names <= set(map(name_text, as_names(record.classes, count).tolist())):
        return False
    if not names <= set(map(str, range(count))):
        return True
    sample = _with_every_label(record)
    agreement = np.mean(np.asarray(sample.need("logits")).argmax(1) == sample.labels.astype(int))
    return len(names) < count and bool(agreement <= 2 / count)


def _with_every_label(record: Embedding) -> Embedding:
    """About 2,000 of its labelled rows."""
    return record[np.r_[: len(record) : 1 + len(record) // 2000, np.unique(record.labels, True)[1]]].labelled()
