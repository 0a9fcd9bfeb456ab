"""A method, fitted and calibrated: scores, p-values and decisions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from latent_ood.api import verdicts
from latent_ood.calibration.thresholds import discoveries
from latent_ood.detectors import OWN, find_method, own
from latent_ood.detectors.parts import Attachments, Fitted, Settings
from latent_ood.detectors.scoring import Decisions, compiled_decide, decide
from latent_ood.devices import is_jax, is_on_device, is_traced, jax_arrays, placed_like, pytree, use_jax
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError, named_as
from latent_ood.files import as_path
from latent_ood.io import detector_folder, own_detector
from latent_ood.io.arrays import as_array
from latent_ood.io.detector_input import as_inputs
from latent_ood.io.records import as_record
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.plugins import is_plain, named_code, names_code
from latent_ood.verdict.record import Verdict
from latent_ood.verdict.rows import Rows


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """A method, fitted and calibrated. `fit_detector` and `load_detector` make one.

    It is a pytree, and `score`, `p_value`, `is_outlier` and `decide` work under `jit` and `vmap`. JAX arrays in give
    JAX arrays out, on their devices. Traced values cannot be checked, so there a row with NaN or infinity scores
    infinity, and is an outlier.

    Example:
        >>> import jax
        >>> detector = lo.fit_detector("mahalanobis", np.random.default_rng(0).normal(size=(500, 2)))
        >>> screen = jax.jit(lambda detector, rows: detector.is_outlier(rows))
        >>> screen(detector, np.array([[0.0, 0.0], [9.0, 9.0]])).tolist()
        [False, True]
    """

    settings: Settings
    fitted: Fitted
    calibration: dict[str, Array]  # the held-out rows' scores, groups and strata
    attached: Attachments = field(default_factory=Attachments)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Settings]:
        return (self.fitted, self.calibration), self.settings

    @classmethod
    def tree_unflatten(cls, settings: Settings, children: tuple[Any, ...]) -> "Detector":
        return cls(settings, *children)

    def __reduce__(self) -> tuple[Any, ...]:
        return Detector, (self.settings, self.fitted, self.calibration, self.attached)  # without its copies on devices

    def __repr__(self) -> str:
        is_whole = hasattr(getattr(self.fitted.scales, "limits", None), "tolist")  # a tree's leaves can be anything
        threshold = self.threshold if is_whole else None
        return f"Detector({self.method!r}, alpha={self.alpha}, threshold={threshold}, options={self.attached.options})"

    @property
    def method(self) -> str:
        """The method's name, without its options.

        Example:
            >>> lo.fit_detector("knn:k=5", np.random.default_rng(0).normal(size=(500, 8))).method
            'knn'
        """
        return self.settings.method.removeprefix(OWN)

    @property
    def alpha(self) -> float:
        """The false-alarm rate that the threshold was set for.

        Example:
            >>> lo.fit_detector("knn", np.random.default_rng(0).normal(size=(500, 8))).alpha
            0.01
        """
        return self.settings.alpha

    @property
    def threshold(self) -> Any:
        """A score above it is an outlier. With thresholds per class, it is a dict by class.

        Example:
            >>> detector = lo.fit_detector("mahalanobis", np.random.default_rng(0).normal(size=(500, 2)))
            >>> (detector.score([[0.0, 0.0], [9.0, 9.0]]) > detector.threshold).tolist()
            [False, True]
        """
        limits, names = self.fitted.scales.limits, self.settings.threshold_classes
        each = limits.T if is_traced(limits) or limits.ndim > 1 else limits.tolist()
        return each[0] if names is None else dict(zip(names, each, strict=True))

    @property
    def held_out_accuracy(self) -> float | None:
        """Of the classifier that was fitted to the reference's labels, on the calibration rows; None if none was.

        Example:
            >>> labels = np.arange(600) % 3
            >>> features = np.random.default_rng(0).normal(size=(600, 8)) + 10 * np.eye(8)[labels]
            >>> lo.fit_detector("knn", features, labels=labels).held_out_accuracy
            1.0
        """
        return self.attached.notes.get("classifier", {}).get("accuracy")

    @property
    def relies_on(self) -> str | None:
        """A sentence on what `auto` chose to rely on. It is None for a method that chooses nothing.

        Example:
            >>> lo.fit_detector("auto", np.random.default_rng(0).normal(size=(500, 8))).relies_on
            "auto relies on the Mahalanobis distance of the columns, on a row's length, ..."
        """
        module = find_method(self.settings.method)
        return module.describe(self.fitted.state) if hasattr(module, "describe") else None

    def score(self, features: Any = None, *, logits: Any = None) -> Array:
        """Scores each row. Larger is more outlying. It works under `grad` too, with a slope of 0 at distance 0.

        Args:
            features: [n, width], a DataFrame, a dict, or the record that `embed` returns. A vector is one row.
            logits: [n, classes], if the method reads them, and neither `features` nor a head gives them.

        Returns:
            [n] floats.

        Raises:
            InputError: if the rows are not as wide as the reference's, lack something that the method reads, or hold a
                value that is not finite.

        Example:
            >>> detector = lo.fit_detector("mahalanobis", np.random.default_rng(0).normal(size=(500, 2)))
            >>> usual, unusual = detector.score([[0.0, 0.0], [9.0, 9.0]])
            >>> bool(usual < unusual)
            True
        """
        return self._answer(features, logits, "score").score

    def p_value(self, features: Any = None, *, logits: Any = None) -> Array:
        """The conformal p-value: for data like the calibration's, it is at most p with probability at most p.

        Args:
            features: [n, width], or anything else that `score` takes.
            logits: [n, classes], as for `score`.

        Returns:
            [n] fractions. With m calibration rows, none is below 1 / (m + 1).

        Raises:
            InputError: as `score` does.

        Example:
            >>> rng = np.random.default_rng(0)
            >>> train, validation = rng.normal(size=(500, 2)), rng.normal(size=(99, 2))
            >>> detector = lo.fit_detector("mahalanobis", train, calibration=validation)
            >>> detector.p_value([[9.0, 9.0]]).round(2)
            array([0.01])
        """
        return self._answer(features, logits, "p_value").p_value

    def is_outlier(self, features: Any = None, *, logits: Any = None) -> Array:
        """Whether each row's score is above its threshold.

        Args:
            features: [n, width], or anything else that `score` takes.
            logits: [n, classes], as for `score`.

        Returns:
            [n] booleans. Of rows like the calibration's, at most the share `alpha` are true, in expectation.

        Raises:
            InputError: as `score` does.

        Example:
            >>> detector = lo.fit_detector("mahalanobis", np.random.default_rng(0).normal(size=(500, 2)))
            >>> detector.is_outlier([[0.0, 0.0], [9.0, 9.0]]).tolist()
            [False, True]
        """
        return self._answer(features, logits, "is_outlier").is_outlier

    def decide(self, features: Any = None, *, logits: Any = None) -> Decisions:
        """All that the detector can say of each row, from one pass. Under `jit`, numbers stand in for text.

        Args:
            features: [n, width], or anything else that `score` takes.
            logits: [n, classes], as for `score`.

        Returns:
            `Decisions`, in which each field is [n] or None.

        Raises:
            InputError: as `score` does.

        Example:
            >>> features = np.random.default_rng(0).normal(size=(600, 2)) + np.repeat([[9, 0], [0, 9]], 300, axis=0)
            >>> detector = lo.fit_detector("mahalanobis", features, labels=["cat"] * 300 + ["dog"] * 300)
            >>> decisions = detector.decide([[9.0, 0.0], [0.0, 30.0]])
            >>> decisions.predicted_class.tolist(), decisions.is_outlier.tolist()
            (['cat', 'dog'], [False, True])
        """
        return self._answer(features, logits, *Decisions._fields)

    def discoveries(self, features: Any = None, *, logits: Any = None, fdr: float = 0.1) -> Array:
        """Flags rows of a batch so that, in expectation, at most the share `fdr` of the flags are false alarms.

        Args:
            features: [n, width], or anything else that `score` takes. It cannot be called under `jit`.
            logits: [n, classes], as for `score`.
            fdr: the false-discovery rate, between 0 and 1.

        Returns:
            [n] booleans, by Benjamini and Hochberg's rule.

        Raises:
            InputError: as `score` does, if there are too few calibration rows for anything to be flagged, or if the
                threshold is Algorithm 1's.

        Example:
            >>> detector = lo.fit_detector("mahalanobis", np.random.default_rng(0).normal(size=(500, 2)))
            >>> detector.discoveries([[0.0, 0.0], [0.5, 0.5], [9.0, 9.0]], fdr=0.1).tolist()
            [False, False, True]
        """
        p_values = as_array(self.decisions_of(self.checked(features, logits), ("p_value",)).p_value, "features")
        return placed_like(self.discoveries_among(p_values, fdr), _first_jax_array(features, logits))

    def assess(self, features: Any = None, *, logits: Any = None, labels: Any = None, groups: Any = None) -> Verdict:
        """A verdict on a batch: whether it has drifted, how much is unfamiliar, and how accurate the model is on it.

        Args:
            features: [n, width], or anything else that `score` takes.
            logits: [n, classes], as for `score`.
            labels: [n]. If there are any, the true accuracy stands beside the estimate, which never reads them.
                A row with none has -1, NaN or None.
            groups: [n], a name for each row. Rows of one group, such as frames of a clip, count as one piece of
                evidence.

        Returns:
            A `Verdict`, which prints as sentences.

        Raises:
            InputError: as `score` does, if the batch is empty, or under `jit`, `vmap` or `grad`.

        Example:
            >>> rng = np.random.default_rng(0)
            >>> detector = lo.fit_detector("mahalanobis", rng.normal(size=(2000, 8)))
            >>> batch = rng.normal(size=(200, 8))
            >>> detector.assess(batch).drifted
            False
            >>> batch[:60] += 5
            >>> verdict = detector.assess(batch)
            >>> verdict.drifted, round(verdict.unfamiliar_share.value, 1)
            (True, 0.3)
        """
        given = {"logits": logits, "labels": labels, "groups": groups}
        record = as_record(features, True, self.settings.columns or (), gaps=True, **given)
        inputs = self.checked(record, labelled=True)
        if any(map(is_traced, [*inputs.matrices().values(), *self._jax_arrays])):
            raise InputError("a verdict depends on the rows' values, so call assess outside jit, vmap and grad")
        rows = self.observed(inputs, self.decisions_of(inputs, ("score",)).score)
        if labels is None and inputs.model is not None and rows.labels is not None:
            is_class = (rows.labels >= 0) & (rows.labels < inputs[:1].need("logits").shape[1])
            rows = rows if is_class.any() else rows._replace(labels=None)  # such folders may be days or sites
        return self.verdict_of([rows], inputs)

    def observed(self, inputs: Embedding, scores: Array) -> Rows:
        """The few numbers a row that `verdict_of` needs, for a batch that comes in pieces of checked inputs."""
        return verdicts.observed(self.settings, self.attached.baseline, self._on_host.errors, inputs, scores)

    def verdict_of(self, pieces: Sequence[Rows], sample: Embedding | None) -> Verdict:
        """Scores nothing. `sample` is the checked inputs, or some thousands of them at random, for the accuracy."""
        return verdicts.verdict_of(self.settings, self.calibration, self.attached, pieces, sample)

    def discoveries_among(self, p_values: np.ndarray, fdr: float) -> np.ndarray:
        if self.settings.threshold_rule != "conformal":
            raise InputError("false-discovery control needs conformal p-values, and Algorithm 1 gives none")
        return discoveries(p_values, fdr, self.fitted.scales.most_items)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that appears, or replaces an earlier detector, only once it is whole.

        Args:
            path: a new or empty folder, or an earlier detector's.

        Raises:
            InputError: if the folder holds other files, or a detector of your own holds more than arrays and plain
                values.

        Example:
            >>> lo.fit_detector("knn", np.random.default_rng(0).normal(size=(500, 8))).save("detector")
            >>> lo.load_detector("detector").method
            'knn'
        """
        if self.settings.has_model and self.attached.model is None:
            raise InputError("this detector left its model behind when it passed through JAX; save the original")
        self._require_single()
        fitted, attached = self.fitted, self.attached
        if self.settings.is_own:
            attached = replace(attached, options={name: x for name, x in attached.options.items() if is_plain(x)})
            with named_as(f"{self.method} cannot be saved"):
                fitted = fitted._replace(state=own_detector.described(fitted.state, fitted.head, attached.options))
        detector_folder.write(as_path(path), (self.settings, fitted, self.calibration, attached))

    def checked(self, features: Any, logits: Any = None, labelled: bool = False) -> Embedding:
        """The inputs as the method takes them."""
        return as_inputs(self.settings, self.fitted.head, features, logits, labelled)

    def decisions_of(self, inputs: Embedding, wanted: tuple[str, ...] = Decisions._fields) -> Decisions:
        """Of checked inputs: on a device if they or the detector are there, and otherwise on the host."""
        self._require_single()
        rows = Embedding(inputs.features, inputs.logits, inputs.layers)
        given, method = _first_jax_array(rows), self.settings.method
        if self.settings.is_own:
            has_jax = given is not None or bool(self._jax_arrays)
            in_jax = has_jax and own.is_in_jax(own.score, self.fitted.state, replace(rows, head=self.fitted.head))
        else:
            in_jax = given is not None or any(map(is_on_device, self._jax_arrays))
        if in_jax:
            use_jax()
            found = compiled_decide(method, wanted)(rows, self._beside(given))
            if given is None and not is_traced(found.score):
                found = Decisions(*(x if x is None else np.asarray(x) for x in found))
        elif is_traced(given) or any(map(is_traced, self._jax_arrays)):
            raise InputError(f"the score of {self.method} is not written in JAX, so call it outside jit, vmap and grad")
        else:
            found = decide(method, wanted, rows if given is None else own.host_copy(rows), self._on_host)
        if not is_traced(found.score) and not (finite := np.isfinite(np.asarray(found.score))).all():
            fault = "gets NaN or infinity from {}" if self.settings.is_own else "is too large for {} to score"
            raise InputError(f"row {finite.argmin()} {fault.format(self.method)}")
        ids = self.attached.reference_ids
        return found._replace(
            predicted_class=_named(found.predicted_class, self.settings.classes),
            nearest_reference=None if ids is None else _named(found.nearest_reference, ids),
        )

    def _answer(self, features: Any, logits: Any, *wanted: str) -> Decisions:
        found, given = self.decisions_of(self.checked(features, logits), wanted), _first_jax_array(features, logits)
        return Decisions(*(placed_like(x, given) if _fits_jax(x) else x for x in found))

    def _require_single(self) -> None:
        if self.fitted.scales is not None and self.fitted.scales.limits.ndim > 1:
            raise InputError("this is a stack of detectors; map over it with jax.vmap, or take one out of it")

    @cached_property
    def _jax_arrays(self) -> list[Any]:
        return jax_arrays(self.fitted)

    @cached_property
    def _on_host(self) -> Fitted:
        """With NumPy's views of any JAX arrays."""
        if not self._jax_arrays:
            return self.fitted
        return use_jax().tree.map(lambda x: np.asarray(x) if is_jax(x) else x, self.fitted)

    @cached_property
    def _copies(self) -> dict[Any, Fitted]:
        return {}

    def _beside(self, rows: Any) -> Fitted:
        """Its arrays on the devices of `rows`. They move there once, and not at every call."""
        if rows is None or any(map(is_traced, self._jax_arrays)):
            return self.fitted
        jax, place = use_jax(), None if is_traced(rows) or not rows.committed else rows.sharding
        place = jax.NamedSharding(place.mesh, jax.P()) if isinstance(place, jax.NamedSharding) else place
        if place not in self._copies:
            is_tied = place is None and any(array.committed for array in self._jax_arrays)  # and must be free to follow
            with jax.core.eval_context():  # or the copies could be some outer `jit`'s traced values
                self._copies[place] = jax.device_put(self._on_host if is_tied else self.fitted, place)
        return self._copies[place]


def _first_jax_array(features: Any, logits: Any = None) -> Any:
    record = vars(features) if isinstance(features, Embedding) else features
    if not isinstance(record, Mapping):
        record = {"features": features}
    candidates = record.get("features"), logits, record.get("logits"), *(record.get("layers") or {}).values()
    return next(filter(is_jax, candidates), None)


def _fits_jax(values: Any) -> bool:
    """Text does not, nor whole numbers beyond 32 bits."""
    if not isinstance(values, np.ndarray):
        return is_jax(values)
    return values.dtype.kind in "bf" or (values.dtype.kind in "iu" and np.abs(values).max(initial=0) < 2**31)


def _named(numbers: Array, names: Any) -> Array:
    if numbers is None or names is None:
        return numbers
    names = np.asarray(names)
    if not is_traced(numbers):
        return names[np.asarray(numbers)]
    return namespace(numbers).asarray(names)[numbers] if _fits_jax(names) else numbers


def load_detector(path: str | os.PathLike[str], method: Any = None) -> Detector:
    """Opens what `Detector.save` or `detect fit` wrote. It runs no code from the folder, nor any that it names.

    Args:
        path: the detector's folder.
        method: for a detector of your own, its code again: itself, or as "FILE.py:NAME".

    Returns:
        The `Detector`.

    Raises:
        InputError: if the folder holds no detector, a damaged one, or one of a newer format; or if your own method is
            not given, or does not score as it did.

    Example:
        >>> lo.fit_detector("mahalanobis", np.random.default_rng(0).normal(size=(500, 2))).save("detector")
        >>> lo.load_detector("detector").is_outlier([[0.0, 0.0], [9.0, 9.0]]).tolist()
        [False, True]
    """
    detector = Detector(*detector_folder.read(as_path(path)))
    name, fitted = detector.method, detector.fitted
    if not detector.settings.is_own:
        if method not in (None, name):
            raise InputError(f"{path} holds the built-in {name}, which takes no other method")
        return detector
    if method is None:
        raise InputError(f"{path} holds your own {name}, but not its code: give method=, or --method=FILE.py:NAME")
    code = named_code(method) if names_code(method) else method
    with named_as(f"the method is not the {name} that {path} was calibrated with"):
        state = own_detector.restored(fitted.state, fitted.head, detector.attached.options, code)
    return replace(detector, fitted=fitted._replace(state=state))
