"""Images as people have them."""

import io
import json
import shutil
import struct
import zipfile
import zlib
from dataclasses import replace

import imagecodecs
import jax
import numpy as np
import pytest
import tifffile
from conftest import no_warnings
from PIL import Image, ImageOps
from weights import write_weights

import latent_ood as lo
from latent_ood.data.sar import ChipPreprocessing
from latent_ood.io.batches import as_batch, read_piece
from latent_ood.io.decoding import read_image
from latent_ood.io.images import PhotoPreprocessing, described, find_levels
from latent_ood.io.listing import list_images
from latent_ood.trained.model import TrainedModel

RGB = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
DIM = np.random.default_rng(1).integers(200, size=(8, 8, 3), dtype=np.uint16)  # all black at 8 bits


def prepared(path, levels=None):
    return (PhotoPreprocessing(8, levels=levels)(read_image(path, 3), path) + 1) / 2


@no_warnings
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_eight_bit_modes(tmp_path, mode):
    image, path = Image.fromarray(RGB).convert(mode), tmp_path / ("a.tif" if mode == "CMYK" else "a.png")
    image.save(path, **({"transparency": bytes([255] * 200)} if mode == "P" else {}))
    np.testing.assert_allclose(prepared(path), np.asarray(image.convert("RGB")) / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.png", lambda path: path.write_bytes(imagecodecs.png_encode(DIM))),
        ("a.png", lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([DIM, ~(0 * DIM[..., 0])])))),
        ("a.tif", lambda path: tifffile.imwrite(path, DIM, compression="lzw", byteorder=">")),
        (
            "a.tif",
            lambda path: tifffile.imwrite(path, DIM.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        ),
        ("a.tif", lambda path: tifffile.imwrite(path, DIM / 65535, photometric="rgb")),
    ],
)
def test_deep_colour_keeps_its_depth(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_allclose(prepared(tmp_path / name) * 65535, DIM, atol=0.01)


def test_a_black_drawing_on_nothing_is_not_all_black(tmp_path):
    Image.fromarray(np.dstack([0 * RGB, RGB[..., 0]])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", 1), 255 - RGB[..., 0])


def test_float_images_get_their_levels_from_the_reference_and_are_not_clipped(tmp_path):
    for name, factor in (("a.tif", 1), ("b.tif", 3)):
        tifffile.imwrite(tmp_path / name, np.float32(factor * DIM[..., 0]))
    with pytest.raises(ValueError, match=r"a\.tif .* white level"):
        prepared(tmp_path / "a.tif")
    levels = find_levels([tmp_path / "a.tif"])
    assert levels == (0, DIM[..., 0].max())
    np.testing.assert_allclose(prepared(tmp_path / "b.tif", levels)[..., 1], 3 * DIM[..., 0] / levels[1], atol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(RGB[:5]).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(RGB[:5]).save(tmp_path / "b.tif", exif=exif)
    tifffile.imwrite(tmp_path / "c.tif", RGB[:5].astype(np.uint16), extratags=[(274, "H", 1, orientation)])
    for name in ("a.png", "b.tif", "c.tif"):
        np.testing.assert_array_equal(
            read_image(tmp_path / name, 3), ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
        )


def test_a_folder_and_its_zip_list_alike(tmp_path):
    root = tmp_path / "set"
    for name in (
        "cat/b.JPG",
        "cat/more/a.Png",
        "dog/a.TIFF",
        "dog/Thumbs.db",
        "dog/._a.TIFF",
        "notes.txt",
        "__MACOSX/a.png",
    ):
        (root / "Images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB).save(root / "Images" / name, "png")
    archive = shutil.make_archive(tmp_path / "set", "zip", root)
    (root / "Images/dog/up").symlink_to(root)
    for listing in map(list_images, (root, archive)):
        assert listing.ids == ["Images/cat/b.JPG", "Images/cat/more/a.Png", "Images/dog/a.TIFF"]
        assert (listing.labels, listing.skipped) == (["cat", "cat", "dog"], 1)
        np.testing.assert_array_equal(read_image(listing.files[2], 3), RGB)
    assert list_images(root / "Images/cat").labels is None


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "deep.tif"])
@pytest.mark.parametrize("kept", [0, 0.0002, 0.05, 0.6])
def test_a_cut_image_is_named(tmp_path, name, kept, capfd):
    path, pixels = tmp_path / name, np.tile(RGB, (8, 8, 1))
    tifffile.imwrite(path, pixels.astype(np.uint16)) if name == "deep.tif" else Image.fromarray(pixels).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=name):
        read_image(path, 3)
    assert not capfd.readouterr().err


def test_the_limits_on_pixels_and_unpacking_hold_before_any_decoding(tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    raw = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + raw[24:29]
    (tmp_path / "a.png").write_bytes(raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:])
    tifffile.imwrite(tmp_path / "b.tif", shape=(15_000, 15_000), dtype=np.uint16)  # a sparse file
    for name in ("a.png", "b.tif"):
        with pytest.raises(ValueError, match="limit of 178956970"):
            read_image(tmp_path / name, 3)
    with zipfile.ZipFile(tmp_path / "c.zip", "w") as archive:
        archive.writestr("a.png", raw)
        archive.filelist[0].file_size = 2**32
    with pytest.raises(ValueError, match="unpacks to more than"):
        read_image(list_images(tmp_path / "c.zip").files[0], 3)


@pytest.mark.parametrize(("mode", "name"), [("RGB", "a.png"), ("L", "a.jpg"), ("P", "a.tif"), ("CMYK", "a.tif")])
def test_images_up_to_the_limit_are_read_and_no_warning_is_filtered(tmp_path, monkeypatch, mode, name):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(RGB[:5]).convert(mode).save(path := tmp_path / name, exif=exif)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("L" if mode == "L" else "RGB"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20)  # Pillow warns above this, and refuses above twice this
    with pytest.warns(Image.DecompressionBombWarning):
        np.testing.assert_array_equal(read_image(path, 3), expected)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 19)
    with pytest.raises(lo.InputError, match="limit of 38 pixels"):
        read_image(path, 3)


@pytest.mark.parametrize(
    ("shape", "resized", "corner"),
    [((20, 24), (8, 9), (0, 0)), ((23, 16), (11, 8), (2, 0)), ((4, 7), (8, 14), (0, 3)), ((8, 13), (8, 13), (0, 2))],
)
def test_the_center_crop_is_torchvisions(shape, resized, corner):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    whole = np.asarray(Image.fromarray(pixels).resize(resized[::-1], Image.Resampling.BILINEAR))
    expected = whole[corner[0] :, corner[1] :][:8, :8] / 127.5 - 1
    prepare = PhotoPreprocessing(8, center_crop=True)
    np.testing.assert_allclose(prepare(pixels, ""), expected, atol=1.01 / 127.5)  # Pillow rounds after each axis
    np.testing.assert_allclose(jax.jit(lambda x: prepare(x, ""))(pixels), prepare(pixels, ""), atol=1e-5)


def test_the_center_crop_is_stored_only_where_it_is_set():
    assert described(PhotoPreprocessing(8)) == {"size": 8, "channels": 3, "levels": None}
    assert PhotoPreprocessing(**described(PhotoPreprocessing(8, center_crop=True))).center_crop


BANDS = np.random.default_rng(2).integers(256, size=(20, 24, 6), dtype=np.uint8)
COLOUR, GREY = BANDS[..., :3].copy(), BANDS[..., 0].copy()
PHOTO, CHIP = PhotoPreprocessing(8), ChipPreprocessing(8, "magnitude")


def inputs(images, prepare=PHOTO, value_range=None):
    """What the network gets."""
    batch = as_batch(images, value_range)
    piece = read_piece(batch, range(len(batch.items)), prepare)
    assert not piece.errors
    return piece.inputs


def assert_same_picture(images, pixels, value_range=None):
    for prepare in (PHOTO, CHIP):
        plain = np.asarray(Image.fromarray(pixels).convert("L")) if prepare is CHIP else pixels
        found = inputs(images, prepare, value_range)
        expected = np.broadcast_to(np.atleast_3d(prepare(plain, "")), found.shape)
        assert len(found)
        np.testing.assert_allclose(found, expected, atol=0.02 if prepare is CHIP else 1e-5)  # 8-bit luma is rounded


def one_series_each(path, bands):
    for band in bands.transpose(2, 0, 1):
        tifffile.imwrite(path, band, append=True)


def planes(**options):
    return lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1), **options)


@no_warnings
@pytest.mark.parametrize("count", [3, 4, 6])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
@pytest.mark.parametrize(
    "write",
    [
        lambda path, x: tifffile.imwrite(path, x, photometric="minisblack", planarconfig="contig", compression="zstd"),
        lambda path, x: tifffile.imwrite(path, x, photometric="rgb", planarconfig="contig"),
        lambda path, x: tifffile.imwrite(path, x, photometric="minisblack"),
        planes(photometric="minisblack", planarconfig="separate"),
        planes(photometric="minisblack"),
        planes(photometric="minisblack", metadata=None),
        planes(imagej=True, metadata={"axes": "CYX"}),
        planes(ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
        planes(photometric="minisblack", truncate=True),
        one_series_each,
    ],
)
def test_the_first_three_bands_are_the_picture_however_they_are_stored(tmp_path, write, scale, count):
    write(path := tmp_path / "a.tif", BANDS[..., :count] * scale)
    with tifffile.TiffFile(path) as opened:
        assert_same_picture([path, opened], COLOUR)


@pytest.mark.parametrize("compression", ["lzw", "jpeg", "zlib"])
@pytest.mark.parametrize("count", [1, 3])
def test_what_is_left_of_a_cut_tiff_is_no_picture(tmp_path, compression, count):
    planes(photometric="minisblack", compression=compression)(path := tmp_path / "a.tif", BANDS[..., :count])
    whole = path.read_bytes()
    for length in range(8, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(lo.InputError, match=r"a\.tif"):
            read_image(path, 3)


def test_frames_overviews_and_chosen_pages_are_no_bands(tmp_path):
    stack = BANDS.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "time.tif", stack, imagej=True, metadata={"axes": "TYX"})
    with tifffile.TiffWriter(tmp_path / "overviews.tif") as file:
        for step in (1, 2, 4):
            file.write(GREY[::step, ::step], subfiletype=int(step > 1), metadata=None)
    assert_same_picture(tmp_path, GREY)
    with tifffile.TiffFile(tmp_path / "time.tif") as opened, Image.open(tmp_path / "time.tif") as image:
        image.seek(2)
        assert_same_picture([opened.pages[2], opened.series[0][2], image], stack[2])


@pytest.mark.parametrize("suffix", ["pnm", "tga", "pcx", "sgi", "jp2", "dib", "apng", "dds", "TIFF"])
def test_any_suffix_that_pillow_reads(tmp_path, suffix):
    Image.fromarray(COLOUR).save(tmp_path / f"a.{suffix}")
    assert_same_picture(tmp_path, COLOUR)


def test_postscript_is_never_handed_to_another_program(tmp_path):
    for name in ("a.eps", "b.png"):
        Image.fromarray(COLOUR).save(tmp_path / name, "eps")
    assert list_images(tmp_path).ids == ["b.png"]
    with pytest.raises(ValueError, match="no known format"):
        read_image(tmp_path / "b.png", 3)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [*((x, "png") for x in ("1", "L", "P", "RGB")), *((x, "tif") for x in ("1", "L", "P", "RGB", "CMYK", "YCbCr"))],
)
def test_a_file_and_its_objects_are_one_picture(tmp_path, mode, suffix):
    image = Image.fromarray(COLOUR).convert(mode)
    image.save(path := tmp_path / f"a.{suffix}", **({"compression": "tiff_lzw"} if suffix == "tif" else {}))
    with Image.open(path) as opened, Image.open(path) as loaded, path.open("rb") as file:
        loaded.load()
        expected = np.asarray(loaded.convert("RGB"))
        assert_same_picture([path, opened, opened, loaded, file, file, path.read_bytes()], expected)
        assert_same_picture(image, np.asarray(image.convert("RGB")))
    if suffix == "tif":
        with tifffile.TiffFile(path) as opened:
            assert_same_picture([opened, opened.pages[0]], expected)


def test_deep_ink_and_palettes_are_colours(tmp_path):
    inks = np.dstack([~COLOUR, 0 * GREY]) * np.uint16(257)
    tifffile.imwrite(tmp_path / "a.tif", inks, photometric="separated")
    palette = np.resize(COLOUR * np.uint16(257), (2**16, 3)).T
    tifffile.imwrite(tmp_path / "b.tif", np.arange(GREY.size, dtype=np.uint16).reshape(GREY.shape), colormap=palette)
    assert_same_picture(tmp_path, COLOUR)


def test_an_opened_image_keeps_its_depth_and_is_turned_once_and_left_alone(tmp_path):
    np.testing.assert_array_equal(inputs(Image.open(io.BytesIO(imagecodecs.png_encode(DIM)))), inputs(DIM[None]))
    (exif := Image.Exif())[274] = 6
    Image.fromarray(np.rot90(COLOUR)).save(tmp_path / "a.webp", lossless=True, exif=exif)
    with Image.open(tmp_path / "a.webp") as image:
        assert_same_picture([image, image, ImageOps.exif_transpose(image)], COLOUR)
        assert image.size == (20, 24)


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_is_laid_on_white_in_every_form(tmp_path, channels):
    pixels = BANDS[..., :channels].copy()
    expected = np.squeeze((255 - (255 - pixels[..., :-1]) * (pixels[..., -1:] / 255)).round().astype(np.uint8))
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert_same_picture([tmp_path / "a.png", Image.fromarray(pixels), pixels], expected)
    deep = inputs([imagecodecs.png_encode(pixels * np.uint16(257)), pixels / 255], value_range=(0, 1))
    np.testing.assert_allclose(deep, inputs([expected] * 2), atol=4e-3)


class Tensor:
    """As much of PyTorch's as the library uses."""

    def __init__(self, values):
        self.values, self.ndim = values, values.ndim

    detach = cpu = lambda self: self
    is_floating_point = lambda self: False  # noqa: E731

    def __iter__(self):
        return map(Tensor, self.values)

    def __array__(self, dtype=None, copy=None):
        return self.values


def test_arrays_of_any_layout_and_size():
    first = COLOUR.transpose(2, 0, 1)
    for images in (first[None], Tensor(first[None]), [Tensor(first), COLOUR, BANDS], BANDS[None]):
        assert_same_picture(images, COLOUR)
    assert_same_picture([GREY > 99], (GREY > 99) * np.uint8(255))
    np.testing.assert_array_equal(inputs(x for x in (COLOUR, RGB, GREY)), [PHOTO(x, "") for x in (COLOUR, RGB, GREY)])
    assert_same_picture(first[None] / 255, COLOUR, (0, 1))
    assert_same_picture([COLOUR.astype(int), first.astype(np.float32)], COLOUR, (0, 255))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def model(weights):
    return replace(lo.load_model(weights), preprocessing=PHOTO)


@pytest.mark.parametrize(
    ("images", "value_range", "message"),
    [
        (RGB[None] / 255, None, "ambiguous"),
        ([RGB / 255, COLOUR / 255], None, "ambiguous"),
        (RGB[None] * 1.0, None, r"in \[-1, 1\]; .* value_range"),
        (RGB[None].astype(int), None, "value_range"),
        (RGB[None] / 100, (0, 1), "image 0 has values outside"),
        (RGB[None] / 255, (1, 0), "black below"),
        (RGB[None], (0, 1), "levels"),
        (Tensor(COLOUR.transpose(2, 0, 1)), None, "one image"),
        (GREY, None, "one image"),
        (np.zeros((1, 9, 9, 9), np.uint8), None, "no axis"),
        ([RGB, b"no image"], None, "image number 1"),
        (None, None, "not NoneType"),
    ],
)
def test_unclear_arrays_are_refused(model, images, value_range, message):
    with pytest.raises(lo.InputError, match=message):
        model.embed(images, value_range=value_range)


def test_the_range_of_floats_is_judged_over_the_whole_call(model):
    images = np.full((2000, 8, 8, 3), 0.5, np.float32)
    images[-1] = -0.5
    first, *others = model.stream(images)
    assert others
    np.testing.assert_allclose(first.features[:2], model.embed(images[:2], value_range=(-1, 1)).features, rtol=1e-5)


@no_warnings
@pytest.mark.parametrize(
    ("dtype", "mark", "declared"),
    [
        *((np.float32, x, False) for x in (np.nan, -9999, 65535, np.finfo("f").min, np.finfo("f").max, -np.inf)),
        (np.float32, -3.1, True),
        (np.float64, np.finfo("d").min, True),
        (np.int16, -32768, False),
        (np.int32, 7777, True),
    ],
)
def test_no_data_sets_no_level_and_is_black(tmp_path, dtype, mark, declared):
    pixels, tags = GREY.astype(dtype), [("GDAL_NODATA", "s", 0, str(mark))] * declared
    pixels[:10] = mark
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=tags)
    tifffile.imwrite(tmp_path / "empty.tif", pixels[:10], extratags=tags)
    levels = find_levels(list_images(tmp_path).files)
    assert levels == (0, GREY[10:].max())
    pixels[:10] = 0
    expected = [PHOTO(x / levels[1], "") for x in (pixels, pixels[:10])]
    np.testing.assert_allclose(inputs(tmp_path, PHOTO._replace(levels=levels)), expected, atol=1e-6)
    pixels[:10] = pixels[10:14, 8:16].min()
    np.testing.assert_allclose(inputs(tmp_path, CHIP)[0, ..., 0], CHIP(pixels, ""), atol=1e-6)


def test_saturated_pixels_are_data(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(257) * np.maximum(GREY, 255 * (GREY > 250)))
    assert find_levels([tmp_path / "a.tif"]) == (0, 65535)


def test_given_levels_hold_for_16_bits_and_are_saved(weights, tmp_path):
    def preparation(levels):
        return TrainedModel.unpacked(lo.load_model(weights, levels=levels).packed).preprocessing._replace(size=8)

    twelve, black = GREY * np.uint16(16), GREY * (GREY > 50)
    tifffile.imwrite(tmp_path / "a.tif", np.where(black, twelve, 60000), extratags=[("GDAL_NODATA", "s", 0, "60000")])
    found = inputs([Image.fromarray(twelve), twelve, GREY], preparation((0, 4080)))
    np.testing.assert_allclose(found, inputs([GREY] * 3), atol=1e-6)
    found = inputs([tmp_path / "a.tif", np.where(black, twelve, 65535)], preparation((0, 4080)))
    np.testing.assert_allclose(found, inputs([black] * 2), atol=1e-6)
    np.testing.assert_allclose(inputs([GREY // 5], preparation((0, 51))), inputs([GREY // 5 * 5]), atol=1e-6)


def test_an_early_detectors_model_reads_files_as_it_did(model, tmp_path):
    stored = json.loads(json.dumps(model.packed.description)) | {"preprocessing": {"size": 8, "levels": [0, 255]}}
    del stored["legacy_reading"]
    early, marked = TrainedModel.unpacked(model.packed._replace(description=stored)), np.where(GREY > 9, GREY, -999.0)
    planes(photometric="minisblack")(tmp_path / "a.tif", COLOUR)
    planes(photometric="minisblack", planarconfig="separate")(tmp_path / "b.tif", COLOUR)
    tifffile.imwrite(tmp_path / "c.tif", GREY * np.uint16(257))
    tifffile.imwrite(tmp_path / "d.tif", marked)
    expected = np.stack([PHOTO._replace(levels=(0, 255))(x, "") for x in (GREY, GREY, GREY, marked)])
    for each in (early, TrainedModel.unpacked(early.packed)):
        np.testing.assert_allclose(each.embed(tmp_path).features, model._outputs(expected).features, atol=1e-4)


def test_links_that_loop_or_dangle_and_the_home_folder(model, weights, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("set/a/x.png", "set/b/x.png", "elsewhere/x.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(RGB).save(tmp_path / name)
    links = {"a/b": "../b", "b/a": "../a", "a/up": "../..", "a/gone.png": "none", "loop": "loop", "c": "../elsewhere"}
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    (tmp_path / "weights").symlink_to(weights)
    assert list_images("~/set")[::3] == (["a/x.png", "b/x.png", "c/x.png"], 2)
    assert len(model.embed(["~/set/a/x.png"])) == 1 and len(lo.load_model("~/weights").classes) == 5
    for call in (model.embed, lo.load_model):
        with pytest.raises(lo.InputError, match="a loop of symbolic links"):
            call("~/set/loop")
