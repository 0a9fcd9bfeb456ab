"""From images to scores in one traced function. `test_open_set` has the fine-tuned models."""

import shutil

import jax
import numpy as np
import pytest
from conftest import ROOT
from serving import assert_traceable
from weights import write_weights

import latent_ood as lo
from latent_ood.data.sar import ChipPreprocessing
from latent_ood.detectors import METHODS
from latent_ood.io.images import PhotoPreprocessing

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shutil.unpack_archive(ROOT / "tests/stored/workdir_2_shift.zip", folder := tmp_path_factory.mktemp("run"))
    return lo.load_model(folder)


def inputs(model, count):
    return RNG.uniform(-1, 1, (count, model.preprocessing.size, model.preprocessing.size, 1)).astype(np.float32)


def test_a_workdirs_model_with_every_detector(model):
    assert_traceable(model, inputs(model, 16), METHODS)


def test_published_weights_on_stored_pixels(tmp_path):
    assert_traceable(
        lo.load_model(write_weights(tmp_path)), RNG.integers(256, size=(8, 30, 50), dtype=np.uint8), ["vim"]
    )


@pytest.mark.parametrize(
    ("prepare", "shape"),
    [
        *((ChipPreprocessing(16, rendering, True), (21, 30)) for rendering in ("magnitude", "decibel", "qpm")),
        *((PhotoPreprocessing(16), shape) for shape in ((50, 37, 3), (9, 11))),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_traced_pixels_are_prepared_as_stored_ones(prepare, shape, dtype):
    pixels = RNG.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    np.testing.assert_allclose(jax.jit(lambda x: prepare(x, ""))(pixels), prepare(pixels, ""), atol=1e-5)


@pytest.mark.parametrize(("scale", "value_range"), [(np.uint8(1), None), (np.float32(1 / 255), (0, 1))])
def test_traced_colour_with_alpha_and_channels_first_is_read_as_on_the_host(model, scale, value_range):
    images = RNG.integers(256, size=(2, 4, 30, 34), dtype=np.uint8) * scale
    traced = jax.jit(lambda x: model.embed(x, value_range=value_range).features)(images)
    np.testing.assert_allclose(traced, model.embed(images, value_range=value_range).features, atol=2e-3)


def test_traced_floats_are_the_networks_input_however_bright(model):
    images = np.abs(inputs(model, 2))
    expected = model.embed(images, value_range=(-1, 1)).features
    np.testing.assert_allclose(jax.jit(model.embed)(images).features, expected, atol=1e-4)


def test_an_image_with_nan_is_an_outlier_and_slopes_reach_the_others_pixels(model):
    detector, images = lo.fit_detector("knn", model.embed(inputs(model, 60)), alpha=0.1), inputs(model, 3)
    images[0, 3, 3] = np.nan

    def total(images):
        found = detector.decide(model.embed(images))
        return found.score[1:].sum(), found

    slopes, found = jax.jit(jax.grad(total, has_aux=True))(images)
    assert found.is_outlier[0] and np.isfinite(slopes).all() and np.abs(slopes[1:]).max((1, 2, 3)).all()
    np.testing.assert_allclose(found.score[1:], detector.score(model.embed(images[1:])), rtol=1e-3)


def test_images_that_are_split_over_a_mesh(model):
    images, by_rows = inputs(model, 6), jax.NamedSharding(jax.make_mesh((3,), ("rows",)), jax.P("rows"))
    found = jax.jit(lambda x: model.embed(x).features)(jax.device_put(images, by_rows))
    assert found.sharding.is_equivalent_to(by_rows, 2)
    np.testing.assert_allclose(found, model.embed(images).features, atol=1e-4)


def test_jax_images_give_jax_features_and_a_model_is_not_lost_unseen(model, tmp_path):
    record = model.embed(jax.device_put(inputs(model, 60), jax.devices()[1]))
    assert record.features.devices() == {jax.devices()[1]} and not record.seen.any()
    detector = lo.fit_detector("knn", record, alpha=0.1)
    detector.save(tmp_path)
    with pytest.raises(ValueError, match="left its model behind"):
        jax.device_put(detector).save(tmp_path)
    assert lo.load_model(tmp_path).classes == model.classes
