"""Values that could be misread, in the forms that a Python caller holds them."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from latents import HEAD, WIDTH, draw
from scipy import special

import latent_ood as lo

REFERENCE, NEW = draw(300, 1), draw(40, 2)
FORMS = {
    "probabilities": lambda x: special.softmax(x, 1),
    "probabilities in half precision": lambda x: special.softmax(x, 1).astype(np.float16),
    "log-probabilities": lambda x: special.log_softmax(x, 1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["msp", "gen"])
def test_probabilities_serve_the_methods_that_read_nothing_else(method, form, tmp_path):
    convert, plain = FORMS[form], lo.fit_detector(method, logits=REFERENCE.logits)
    lo.fit_detector(method, logits=convert(REFERENCE.logits)).save(tmp_path)
    detector, expected = lo.load_detector(tmp_path), plain.score(logits=NEW.logits)
    for found in (
        detector.score(logits=convert(NEW.logits)),
        detector.score(logits=NEW.logits),
        plain.score(logits=convert(NEW.logits)),
        np.concatenate([detector.score(logits=row) for row in convert(NEW.logits)]),
        jax.jit(lambda x: detector.score(logits=x))(convert(NEW.logits)),
    ):
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["energy", "max_logit", "nnguide"])
def test_the_others_refuse_them_in_fitting_calibrating_and_scoring(method, form):
    reference, new = (replace(x, logits=FORMS[form](x.logits), head=None) for x in (REFERENCE, draw(99, 2)))
    detector = lo.fit_detector(method, replace(REFERENCE, head=None))
    for call in (
        lambda: lo.fit_detector(method, reference),
        lambda: lo.fit_detector(method, REFERENCE, calibration=new),
        lambda: detector.score(new),
        lambda: detector.score(new[:3] if "half" in form else new[:1]),
    ):
        with pytest.raises(ValueError, match=f"logits are {form.split()[0]}"):
            call()


@pytest.mark.parametrize(
    "convert",
    [
        lambda p: p.round(2),
        lambda p: 100 * p,
        lambda p: p * (np.arange(len(p)) > 0)[:, None],
        lambda p: np.where(p < 0.02, -np.inf, np.log(p / (p * (p >= 0.02)).sum(1, keepdims=True))),
    ],
    ids=["rounded", "percent", "an empty row", "the logarithm of 0"],
)
def test_probabilities_as_people_keep_them(convert):
    shares = special.softmax(3 * np.random.default_rng(0).normal(size=(1000, 10)), 1)
    for fitted_on in (shares, np.log(shares) + 5, convert(shares)):
        detector = lo.fit_detector("msp", logits=fitted_on, alpha=0.1)
        assert detector.is_outlier(logits=convert(shares)).mean() == pytest.approx(0.1, abs=0.06)
    with pytest.raises(ValueError, match="probabilities"):
        lo.fit_detector("energy", logits=convert(shares))


def test_a_binary_classifiers_probability_and_certain_ones():
    lone = REFERENCE.logits[:, :1] - 1
    expected = lo.fit_detector("msp", logits=lone).decide(logits=lone)
    found = lo.fit_detector("msp", logits=special.expit(lone)).decide(logits=special.expit(lone))
    np.testing.assert_allclose(found.score, expected.score, atol=1e-4)
    np.testing.assert_array_equal(found.predicted_class, expected.predicted_class)
    with pytest.raises(ValueError, match="one column within"):
        lo.fit_detector("msp", logits=lone).score(logits=special.expit(lone))
    detector = lo.fit_detector("msp", replace(REFERENCE, logits=special.softmax(REFERENCE.logits, 1)))
    assert detector.is_outlier(logits=[[1, 0, 0, 0], [0.3, 0.3, 0.4, 0]]).tolist() == [False, True]


def test_an_estimate_of_accuracy_refuses_a_lone_column_of_probabilities_by_name():
    lone, labels = REFERENCE.logits[:, 0] - 1, REFERENCE.labels == "a"
    with pytest.raises(ValueError, match=r"^source_logits is one column within"):
        lo.estimate_accuracy(lone, special.expit(lone), labels)
    with pytest.raises(ValueError, match=r"^logits is one column within"):
        lo.estimate_accuracy(special.expit(lone), lone, labels)


def test_logits_that_only_resemble_probabilities_stay_logits():
    cosines, detector = np.random.default_rng(0).random((200, 4)), lo.fit_detector("max_logit", logits=REFERENCE.logits)
    for rows in (cosines, [[0.5, 0.2, 0.2, 0.101]], [[0.5, 0.2, 0.2, 0.101]] * 9, np.zeros((9, 4))):
        np.testing.assert_allclose(detector.score(logits=rows), -np.max(rows, 1))


def test_an_estimate_of_accuracy_takes_probabilities_and_leaves_out_unlabelled_rows():
    source, batch, labels = (
        draw(300, 1).logits,
        draw(200, 2, known=False).logits,
        np.searchsorted(list("abcd"), REFERENCE.labels),
    )
    expected = lo.estimate_accuracy(batch, source[50:], labels[50:])
    labels[:50] = -1
    for convert in (FORMS["probabilities"], FORMS["log-probabilities"]):
        assert lo.estimate_accuracy(convert(batch), convert(source), labels) == pytest.approx(expected, abs=2e-3)


def test_whatever_has_named_columns_is_matched_by_name():
    reference, new = (pd.DataFrame(x.features).add_prefix("f") for x in (REFERENCE, NEW))
    detector, turned = lo.fit_detector("mahalanobis", reference), new.iloc[:, ::-1]
    expected = detector.score(NEW.features)
    for rows in (turned.iloc[0], turned.assign(id="a").iloc[0], [turned.iloc[0], new.iloc[1]], {"features": turned}):
        np.testing.assert_allclose(found := detector.score(rows), expected[: len(found)], rtol=1e-5)
    np.testing.assert_allclose(detector.score(pa.Table.from_pandas(turned)), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="lacks the column 'f3'"):
        detector.score(new.iloc[0].rename({"f3": "g3"}))
    assert not lo.kth_neighbor_distance(turned, new, 1).any()
    with pytest.raises(ValueError, match="index in another order"):
        lo.fit_detector("subspace", reference, labels=pd.Series(REFERENCE.labels)[::-1])
    logits = pd.DataFrame(REFERENCE.logits, columns=list("wxyz"))
    found = lo.fit_detector("msp", logits=logits).decide(logits=logits.iloc[:, ::-1])
    np.testing.assert_array_equal(found.predicted_class, REFERENCE.logits.argmax(1))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: pd.Series(list(x)),
        lambda x: pd.Series(x.tolist()).to_numpy(),
        lambda x: x[:, :, None, None],
        lambda x: x[:, None, None, :],
        lambda x: x.astype(object),
        np.ma.masked_invalid,
    ],
)
def test_vectors_in_other_holders(convert):
    found = lo.fit_detector("knn", convert(REFERENCE.features)).score(convert(NEW.features))
    np.testing.assert_allclose(found, lo.fit_detector("knn", REFERENCE.features).score(NEW.features), rtol=1e-5)
    assert not lo.kth_neighbor_distance(convert(NEW.features), NEW.features, 1).any()


def test_a_series_of_vectors_as_text():
    detector, texts = lo.fit_detector("knn", REFERENCE), pd.Series(NEW.features.tolist()).astype(str)
    np.testing.assert_allclose(detector.score(texts), detector.score(NEW), rtol=1e-5)


def test_a_masked_value_a_map_of_features_and_saved_bfloat16_are_named():
    detector, masked = lo.fit_detector("knn", REFERENCE), np.ma.array(NEW.features)
    masked[5, 2] = np.ma.masked
    for call in (
        detector.score,
        lambda x: lo.kth_neighbor_distance(x, NEW.features, 1),
        lambda x: detector.score(list(x)),
    ):
        with pytest.raises(ValueError, match="masked value in row 5"):
            call(masked)
    with pytest.raises(ValueError, match="labels has a masked value in row 5"):
        lo.fit_detector("subspace", NEW.features, labels=masked[:, 2])
    with pytest.raises(ValueError, match="bfloat16"):
        detector.score(np.zeros((3, WIDTH), "V2"))
    with pytest.raises(ValueError, match=r"not \[3, 6, 2, 2\]"):
        detector.score(np.ones((3, 6, 2, 2)))


@pytest.mark.parametrize("method", ["react", "knn"])
def test_changing_the_callers_arrays_afterwards_changes_nothing(method):
    given = {"features": REFERENCE.features.copy(), "ids": np.arange(300), "classes": np.arange(4)}
    head = HEAD[0].copy(), HEAD[1].copy()
    detector = lo.fit_detector(method, given, head=head, calibration=draw(99, 3).features)
    before = detector.decide(NEW.features)
    for array in (*given.values(), *head):
        array *= 0
    np.testing.assert_equal(detector.decide(NEW.features), before)


@pytest.mark.parametrize("mark", [-1, -100, -1.0, "-1"])
@pytest.mark.parametrize("method", ["mahalanobis", "subspace"])
def test_a_mark_for_no_label_is_no_class(method, mark):
    labels = np.searchsorted(list("abcd"), REFERENCE.labels).astype(type(mark) if mark != "-1" else "U4")
    labels[:100] = mark
    arguments = {"calibration": draw(400, 3).features, "head": HEAD, "alpha": 0.1, "per_class": True}
    found = lo.fit_detector(method, REFERENCE.features, labels=labels, **arguments)
    expected = lo.fit_detector(method, REFERENCE.features[100:], labels=labels[100:], **arguments)
    np.testing.assert_equal(found.decide(NEW.features), expected.decide(NEW.features))
    assert len(found.threshold) == 4


def test_unlabelled_rows_are_still_neighbours_and_minus_one_can_be_a_class():
    numbers = np.searchsorted(list("abcd"), REFERENCE.labels)
    detector = lo.fit_detector("knn", REFERENCE.features, labels=numbers - 1, calibration=draw(99, 2).features)
    assert not detector.score(REFERENCE.features).any()
    for labels, given in ((numbers % 2 * 2 - 1, {}), (numbers.clip(0, 2) - 1, {}), (numbers - 1, {"head": HEAD})):
        detector = lo.fit_detector("mahalanobis", REFERENCE.features, labels=labels, alpha=0.1, per_class=True, **given)
        assert -1 in detector.threshold
    assert set(detector.decide(NEW.features).predicted_class) == {-1, 0, 1, 2}
    with pytest.raises(ValueError, match="needs labels"):
        lo.fit_detector("subspace", REFERENCE.features, labels=0 * numbers - 1)


def test_rows_that_differ_only_beyond_float32_are_not_copies():
    rows = 1.7e9 + 20 * np.random.default_rng(0).normal(size=(1300, 2))
    assert lo.fit_detector("mahalanobis", rows[:300]).is_outlier(rows[300:]).mean() < 0.05


def test_options_may_be_written_after_the_name():
    found, expected = (
        lo.fit_detector("mahalanobis:normalize", REFERENCE, shrinkage=0.5),
        lo.fit_detector("mahalanobis", REFERENCE, normalize=True, shrinkage=0.5),
    )
    assert (found.method, found.threshold) == ("mahalanobis", expected.threshold)
