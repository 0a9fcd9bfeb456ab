"""Every detector that the inputs allow, on the user's own data."""

import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from latent_ood import plugins
from latent_ood.api.comparison_table import Comparison, reasons
from latent_ood.api.fitting import checked_alpha, checked_method, fit_detector, with_classifier
from latent_ood.calibration import paired, rounds
from latent_ood.calibration.held_out import Split, given_part
from latent_ood.calibration.paired import Values
from latent_ood.calibration.rounds import Round
from latent_ood.detectors import METHODS, find_method
from latent_ood.detectors.common import option, switch
from latent_ood.detectors.parts import Settings
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError, named_as
from latent_ood.io.detector_input import as_inputs, as_reference, on_one_device, require_raw_logits
from latent_ood.io.labels import name_text
from latent_ood.io.logits import FITTED, LOGITS


class Outcome(NamedTuple):
    """Of one detector in one round. The lists are for the known rows, and then each set of outliers."""

    scores: list[np.ndarray]
    flags: list[np.ndarray]
    fit_seconds: float
    score_seconds: float  # for 1,000 rows


class Plan(NamedTuple):
    rounds: Iterable[Round]
    round_count: int
    settings: Settings
    notes: list[str]
    is_fair: bool = True


def compared(
    features: Any = None,
    *,
    resamples: int = 2000,
    seed: int = 0,
    outliers: Any = None,
    calibration: Any = None,
    methods: Any = None,
    alpha: float = 0.05,
    own_classes: bool = True,
    labels: Any = None,
    logits: Any = None,
    groups: Any = None,
    head: Any = None,
    classes: Any = None,
) -> Comparison:
    """`compare_detectors` says what these are."""
    chosen, alpha = chosen_methods(methods), checked_alpha(alpha)
    seed, resamples = option("seed", seed, -1, 2**32, whole=True), option("resamples", resamples, 19, whole=True)
    given = {"labels": labels, "logits": logits, "groups": groups, "head": head, "classes": classes}
    settings = Settings("knn", alpha, "conformal")  # a method that takes logits in any form
    own_classes = switch("own_classes", own_classes)
    reference, settings = as_reference(settings, features, own_classes or outliers is None, **given)
    unseen = None
    if calibration is not None:
        with named_as("calibration"):
            others = _like(reference, settings, calibration)
            reference, unseen, _ = given_part(reference, others, alpha, seed, "directions")
            unseen = rounds.with_items(unseen, len(reference))
    reference = rounds.with_items(reference, 0)
    if outliers is None:
        each_round = settings._replace(logits_form=FITTED if own_classes else LOGITS, classes=None)
        plan = _leaving_classes_out(reference, unseen, each_round, seed)
    else:
        plan = _against(_outlier_sets(outliers), reference, unseen, settings, seed)
    if unseen is None and reference.seen is None and reference.model is None:
        plan.notes.append("If the network trained on the reference, the figures are too good: give calibration rows.")
    return _run(plan, chosen, resamples, seed)


def require_enough(
    reference: Embedding, unseen: Embedding | None, outliers: Mapping[str, Embedding] | None, alpha: float
) -> None:
    """Refuses what `compared` would for the labels and the numbers of rows alone. Each record has its `groups`."""
    alpha = checked_alpha(alpha)
    if outliers is None:
        _leaving_classes_out(reference, unseen, Settings("knn", alpha, "conformal"), 0)
        return
    for name, record in outliers.items():
        with named_as(name):
            _require_outliers(record)
    rounds.round_of(reference, unseen, {}, alpha, [0])


def _require_outliers(record: Embedding) -> None:
    if (count := rounds.item_count(record)) < rounds.FEWEST_ITEMS:
        raise InputError(f"a set of outliers needs {rounds.FEWEST_ITEMS} independent rows, not {count}")


def chosen_methods(methods: Any) -> dict[str, Any]:
    """By their names in the table. "all" stands for ours, and so does naming none of ours."""
    if not isinstance(methods, Mapping):
        listed = [] if methods is None else list(methods) if isinstance(methods, list | tuple) else [methods]
        names = [each if isinstance(each, str) else plugins.label_of(each) for each in listed]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"two detectors are called {repeated[0]}; give yours an attribute `name`")
        methods = dict(zip(names, listed, strict=True))
    texts = [each for each in methods.values() if isinstance(each, str)]
    chosen = {str(name): each for name, each in methods.items() if not (isinstance(each, str) and each == "all")}
    for each in chosen.values():
        checked_method(each, {})
    if texts and "all" not in texts:
        return chosen
    if taken := [name for name in METHODS if name in chosen and not isinstance(chosen[name], str)]:
        raise InputError(f"{taken[0]} is the name of a built-in detector; give yours another attribute `name`")
    return {name: name for name in METHODS} | chosen


def _like(reference: Embedding, settings: Settings, rows: Any) -> Embedding:
    return on_one_device(as_inputs(settings, reference.head, rows, None, True))


def _outlier_sets(outliers: Any) -> Mapping[Any, Any]:
    """A dict with an array of features or of logits is one set, and any other has a set for each name."""
    if isinstance(outliers, Mapping):
        is_one = not all(isinstance(outliers.get(key, {}), Embedding | Mapping) for key in ("features", "logits"))
        return {"outliers": outliers} if is_one else outliers
    are_sets = isinstance(outliers, list | tuple) and all(
        isinstance(each, Embedding | Mapping) or np.ndim(each) > 1 for each in outliers
    )
    return {f"outliers {n + 1}": each for n, each in enumerate(outliers)} if are_sets else {"outliers": outliers}


def _against(
    given: Mapping[Any, Any], reference: Embedding, unseen: Embedding | None, settings: Settings, seed: int
) -> Plan:
    sets, first = {}, 1 + (reference if unseen is None else unseen).groups.max(initial=len(reference))
    for name, rows in given.items():
        with named_as(name):
            record = _like(reference, settings, rows)
            record = rounds.with_items(record, first) if len(record) else replace(record, groups=np.empty(0, int))
            _require_outliers(record)
        sets[str(name)], first = record, first + len(record)
    if not sets:
        raise InputError("outliers holds no set; leave it out to test on the reference's own classes")
    only = rounds.round_of(reference, unseen, sets, settings.alpha, [seed])
    sizes = "; ".join(f"{len(record)} of {name}" for name, record in only.outliers.items())
    notes = [
        f"Fitted on {len(only.reference)} rows, with {len(only.calibration)} others for the threshold. "
        f"Tested on {len(only.known)} more known rows, against {sizes}."
    ]
    for name, record in sets.items():
        are_named = record.labels is not None and reference.labels is not None and record.labels.dtype.kind == "U"
        if are_named and (count := int(np.isin(record.labels, reference.labels.astype(str)).sum())):
            notes.append(f"{count} rows of {name} have a label of the reference's. They count as outliers too.")
    return Plan([only], 1, settings, notes)


def _leaving_classes_out(reference: Embedding, unseen: Embedding | None, settings: Settings, seed: int) -> Plan:
    """The model's own last layer is dropped, as it would name the left-out class with confidence.

    Its features cannot be made to forget that class. The reference still has logits only if the labels are theirs.
    """
    is_fair = not reference.has_logits and (reference.seen is None or not reference.seen.any())
    if reference.labels is None or len(np.unique(reference.labelled().labels)) < 2:
        raise InputError("give outliers, or a reference with labels of two classes or more, to leave out in turn")
    if "features" not in reference.matrices():
        raise InputError("logits know every class, so none can be left out; give outliers, or features too")
    if unseen is not None and unseen.labels is None:
        raise InputError("calibration needs labels, or the left-out class would set the threshold; or give outliers")

    def bare(record: Embedding) -> Embedding:
        labels = np.array([name_text(label) for label in record.labels.tolist()], str)
        return replace(record, labels=labels, logits=None, head=None, classes=None, logit_columns=None)

    reference = bare(reference.labelled())  # a row with no label may be of the left-out class
    if unseen is not None:
        unseen = (unseen := bare(unseen))[np.isin(unseen.labels, reference.labels)]
    if not (classes := rounds.classes_to_leave_out(reference, unseen, settings.alpha)):
        raise InputError(
            f"no class can be left out: it needs {rounds.FEWEST_ITEMS} independent held-out rows, and the others "
            f"enough for alpha={settings.alpha}; raise alpha, or give more rows or outliers"
        )
    count, total = sum(map(len, classes)), len(np.unique(reference.labels))
    which = (
        f"each of the {total} classes"
        if count == total
        else f"each of {count} classes (the others have too few rows, or nearly all)"
    )
    notes = [
        f"No outliers were given, so {which} was left out in turn and stood in for them, in {len(classes)} rounds."
    ]
    if is_fair and not (reference.model and reference.model.description["published"]):
        notes.append("That is a fair test only if the network did not train on these classes.")
    each = rounds.rounds_without(classes, reference, unseen, settings.alpha, seed)
    return Plan(each, len(classes), settings, notes, is_fair)


def _run(plan: Plan, methods: dict[str, Any], resamples: int, seed: int) -> Comparison:
    outcomes, left_out = {name: list[Outcome]() for name in methods}, {}
    items, names, accuracies = list[list[np.ndarray]](), list[str](), list[float]()
    with (
        tqdm(
            desc="detectors", total=plan.round_count * len(methods), unit="fit", disable=None, leave=False
        ) as progress,
        warnings.catch_warnings(record=True) as caught,
    ):
        for each in plan.rounds:
            split, settings, found = with_classifier(Split(each.reference, each.calibration), plan.settings)
            accuracies += [measured["accuracy"] for measured in found.values()]
            items.append([record.groups for record in (each.known, *each.outliers.values())])
            names += each.outliers
            for name in list(outcomes):
                try:
                    outcomes[name].append(_outcome(methods[name], split, each, settings, seed))
                except InputError as error:
                    left_out[name] = str(error).replace("this method needs", "it needs")
                    del outcomes[name]
                progress.update()
    for message in dict.fromkeys(str(each.message) for each in caught):  # once, and not for every fit
        warnings.warn(message, stacklevel=4)
    if not outcomes:
        raise InputError(" ".join(["no detector can be compared.", *reasons(left_out)]))
    if accuracies:
        plan.notes.append(
            "Detectors that read logits got those of a linear classifier, fitted to the labels of the rows that they "
            f"were fitted on. Its held-out accuracy was {np.mean(accuracies):.1%}."
        )
    return Comparison(
        *_tables(outcomes, items, names, resamples, seed), left_out, plan.settings.alpha, plan.notes, plan.is_fair
    )


def _outcome(method: Any, split: Split, rows: Round, settings: Settings, seed: int) -> Outcome:
    name, _ = checked_method(method, {})
    find_method(name)  # its import is no part of its time
    require_raw_logits(name, settings.logits_form)
    scores, flags = [], []
    with plugins.blamed("it"):
        start = time.perf_counter()
        detector = fit_detector(
            method, split.reference, calibration=split.items, alpha=settings.alpha, seed=seed, own_classes=False
        )
        fitted = time.perf_counter()
        for title, record in (("the known rows", rows.known), *rows.outliers.items()):
            with named_as(f"on {title}"):
                found = detector.decisions_of(detector.checked(record), ("is_outlier",))
            scores.append(np.asarray(found.score, float))
            flags.append(np.asarray(found.is_outlier, float))
    return Outcome(scores, flags, fitted - start, 1000 * (time.perf_counter() - fitted) / sum(map(len, scores)))


def _tables(
    outcomes: dict[str, list[Outcome]], items: list[list[np.ndarray]], names: list[str], resamples: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """A `Comparison`'s first three fields."""

    def by_round(field: str) -> Iterator[list[Values]]:
        for own, found in zip(items, zip(*outcomes.values(), strict=True), strict=True):
            yield [Values(np.column_stack([getattr(x, field)[n] for x in found]), own[n]) for n in range(len(own))]

    pairs = [(known, other) for known, *others in by_round("scores") for other in others]
    flags, index, columns = list(by_round("flags")), pd.Index(outcomes, name="method"), {}
    figures = {
        "auroc": paired.mean_auroc(pairs),
        "detected": paired.mean_share([other for _, *others in flags for other in others]),
        "false_alarms": paired.mean_share([known for known, *_ in flags]),
    }
    for name, figure in figures.items():
        columns[name] = figure.value
        columns[f"{name}_low"], columns[f"{name}_high"] = paired.interval(figure)
    for name in ("fit_seconds", "score_seconds"):
        columns[name] = np.array([np.median([getattr(x, name) for x in own]) for own in outcomes.values()])
    gaps, order = paired.differences(figures["auroc"], resamples, seed), np.argsort(-columns["auroc"], kind="stable")
    is_real = (gaps.low > 0) & (gaps.p_value <= 0.05)
    columns["is_behind_best"] = is_real[order[0]]
    first, second = (order[x] for x in np.triu_indices(len(order), 1))
    differences = pd.DataFrame(
        {name: x[first, second] for name, x in (gaps._asdict() | {"is_real": is_real}).items()},
        pd.MultiIndex.from_arrays([index[first], index[second]], names=["better", "worse"]),
    )
    by_outliers = pd.DataFrame(np.transpose([paired.mean_auroc([pair]).value for pair in pairs]), index, names)
    return pd.DataFrame(columns, index).iloc[order], differences, by_outliers.iloc[order]
