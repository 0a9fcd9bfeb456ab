"""Images as people have them."""

import shutil
import struct
import zipfile
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from conftest import no_warnings
from PIL import Image, ImageOps

from latent_ood.io.images import PhotoPreprocessing, find_levels, read_image
from latent_ood.io.listing import list_images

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
        ("a.png", lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([DIM, DIM[..., 0]])))),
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
        list_images(tmp_path / "c.zip")
