from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from trees import write_coil, write_image, write_mstar, write_phoenix, write_sample

from latent_ood.data import mstar, phoenix, sample
from latent_ood.data.coil import load_coil
from latent_ood.data.labelled import balanced_copies, stratified_split
from latent_ood.data.sar import ChipPreprocessing, match_clutter, rayleigh_noise, vehicle_labels
from latent_ood.data.synthetic import magnitude_chip, synthetic_chips
from latent_ood.errors import InputError
from latent_ood.io.decoding import read_grey

MAGNITUDE = np.random.default_rng(0).rayleigh(size=(20, 24))


def test_qpm_crop_and_scale():
    pixels = np.pad([[0.0, 1.0], [4.0, 16.0]], ((1, 1), (2, 3)), constant_values=99)
    np.testing.assert_allclose(ChipPreprocessing(2, "magnitude")(pixels, "x"), [[-1, -0.5], [0, 1]])
    np.testing.assert_allclose(ChipPreprocessing(2, "qpm", transpose=True)(pixels, "x"), [[-1, -0.5], [-0.875, 1]])
    decibels = 1 + 20 * np.log10(MAGNITUDE) / 64
    np.testing.assert_allclose(
        ChipPreprocessing(8, "decibel")(decibels, "x"), ChipPreprocessing(8, "magnitude")(MAGNITUDE, "x")
    )
    assert (ChipPreprocessing(2, "qpm")(np.ones((2, 2)), "x") == -1).all()
    with pytest.raises(ValueError, match=r"tiny\.png is 4x7"):
        ChipPreprocessing(8, "qpm")(pixels, "tiny.png")


def test_sample_names_give_the_angles():
    assert sample.parse_name(Path("t72_synth_A_elevDeg_016_azCenter_013_77_serial_812.png")) == ("t72", 16, 13.77)
    with pytest.raises(ValueError, match="not named like"):
        sample.parse_name(Path("t72_synth_A_elevDeg_016_azCenter_013_77_serial_812 (1).png"))


def test_sample_png_and_mat_agree(tmp_path):
    write_sample(tmp_path, {"2s1": (3, 2), "t72": (3, 1)}, mat=True)
    png, mat = (sample.load_sample(tmp_path / sample.FOLDERS[form] / "real", form, 64) for form in ("qpm", "mat"))
    np.testing.assert_allclose(png.images, mat.images, atol=0.02)
    assert png.ids.tolist() == mat.ids.tolist()
    assert (len(png.between(13.5, 16.5)), len(png.between(16.5, 17.5))) == (6, 3)
    damaged = next(tmp_path.glob("mat_files/real/t72/*"))
    damaged.write_bytes(damaged.read_bytes()[:300])
    with pytest.raises(ValueError, match=damaged.name):
        sample.load_sample(tmp_path / "mat_files/real", "mat", 64)


def test_phoenix_is_filtered_by_angle_and_class_and_transposed(tmp_path):
    write_phoenix(tmp_path / "a/HB1.000", MAGNITUDE, native=b"x" * 512)
    write_phoenix(tmp_path / "a/HB2.026", 2 * MAGNITUDE, vehicle="zsu23-4_gun")
    write_phoenix(tmp_path / "a/HB0 copy.000", MAGNITUDE)
    write_phoenix(tmp_path / "a/HB3.000", MAGNITUDE, azimuth=120)
    write_phoenix(tmp_path / "b/HB4.000", MAGNITUDE, depression=17.1)
    write_phoenix(tmp_path / "b/HB5.001", MAGNITUDE, vehicle="brdm2_truck")
    write_image(tmp_path / "b/HB5.JPG", MAGNITUDE)
    chips = mstar.load_phoenix(tmp_path, 16, ["2S1", "ZSU_23_4"], (29.5, 30.5), (10, 80))
    assert chips.ids.tolist() == ["a/HB1.000", "a/HB2.026"]
    assert vehicle_labels(chips.names, ["ZSU_23_4", "t72", "2S1"]).tolist() == [2, 0]
    expected = np.sqrt(MAGNITUDE[2:18, 4:20].T)
    assert np.corrcoef(chips.images[0].ravel(), expected.ravel())[0, 1] > 0.999999


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:-9], "cut short"),
        (lambda raw: raw[:-1] + b"\1", "checksum"),
        (lambda raw: raw[:60], "no end"),
        (lambda raw: raw.replace(b"TargetAz", b"TargetXx"), "TargetAz"),
        (lambda raw: raw.replace(b"Rows= 20", b"Rows= -2"), "impossible"),
    ],
)
def test_damaged_phoenix(tmp_path, damage, message):
    path = write_phoenix(tmp_path / "HB1.000", MAGNITUDE)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        mstar.load_phoenix(tmp_path, 16, ["2s1"], (0, 90))


def test_fuzzed_phoenix_files_are_read_or_refused_by_name(tmp_path):
    path, rng, outcomes = write_phoenix(tmp_path / "HB1.000", MAGNITUDE), np.random.default_rng(0), []
    sound, tokens = (
        path.read_bytes(),
        [b"", b"0", b"-", b"=", b"\n", b"nan", b"1e999", b"9" * 30, b"9" * 5000, b"\xff\0"],
    )
    for _ in range(1500):
        raw = bytearray(sound[: rng.choice([len(sound), rng.integers(len(sound))], p=[0.9, 0.1])])
        for place in rng.integers(300, size=rng.integers(1, 4)):
            raw[place : place + rng.integers(4)] = (
                tokens[rng.integers(len(tokens))] if rng.random() < 0.7 else rng.bytes(2)
            )
        path.write_bytes(raw)
        try:
            header = phoenix.read_header(path)
            outcomes.append(header and bool(np.isfinite(phoenix.read_magnitude(path, header)).all()))
        except InputError as error:
            assert str(path) in str(error)
            outcomes.append("refused")
    assert set(outcomes) == {None, True, "refused"}


def test_image_folders_ignore_clutter_and_name_a_bad_file(tmp_path):
    folder = write_mstar(tmp_path, train=2, test=1) / "train"
    clean = mstar.load_image_folders(folder, 16)
    for stray in ("Thumbs.db", "2S1/._hb00000.jpeg", "__MACOSX/2S1/x.jpeg", ".ipynb_checkpoints/x.png"):
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("not an image")
    (folder / "2S1/hb00000.jpeg").rename(folder / "2S1/hb00000.JPG")
    np.testing.assert_array_equal(mstar.load_image_folders(folder, 16).images, clean.images)
    write_image(folder / "BMP2/hb00000.png", MAGNITUDE)
    with pytest.raises(ValueError, match="2 images named hb00000"):
        mstar.load_image_folders(folder, 16)
    (folder / "BMP2/hb00000.png").unlink()
    (folder / "BMP2/bad.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"BMP2/bad\.png"):
        mstar.load_image_folders(folder, 16)


@pytest.mark.parametrize(("name", "dtype", "top"), [("a.png", np.uint16, 65535), ("a.tif", np.float32, 1)])
def test_deep_images_keep_their_depth(tmp_path, name, dtype, top):
    pixels = np.linspace(0, 1, 1024).reshape(32, 32)
    Image.fromarray((pixels * top).astype(dtype)).save(tmp_path / name)
    np.testing.assert_allclose(read_grey(tmp_path / name), pixels, atol=2e-5)


def test_coil_is_grey_resized_and_scaled(tmp_path):
    folder = write_coil(tmp_path / "coil-100", 3)
    Image.new("RGB", (128, 128), (255, 0, 0)).save(folder / "obj0__0.png")
    images = load_coil(tmp_path, 64)
    assert images.shape == (4, 64, 64, 1)
    np.testing.assert_allclose(images[0], 2 * 0.299 - 1, atol=0.01)


def test_rayleigh_noise_is_in_qpm():
    qpm = rayleigh_noise(1, 400, np.random.RandomState(0)).ravel() + 1
    # The fourth power of QPM is intensity, which is exponential: its deviation equals its mean.
    assert (qpm**4).std() / (qpm**4).mean() == pytest.approx(1, abs=0.1)


def test_splits_and_copies_are_balanced():
    chips, rng = synthetic_chips(3, 20, [17], "clean", 16, 0), np.random.RandomState(0)
    parts = stratified_split(chips, (0.6, 0.1, 0.15, 0.15), rng)
    assert sorted(np.concatenate([part.ids for part in parts])) == sorted(chips.ids)
    assert [np.unique(part.names, return_counts=True)[1].tolist() for part in parts] == [[n] * 3 for n in (12, 2, 3, 3)]
    copies = balanced_copies(chips[np.arange(47)], 30, rng)
    assert np.unique(copies.names, return_counts=True)[1].tolist() == [30] * 3
    assert set(np.unique(copies.ids, return_counts=True)[1]) == {1, 2, 4, 5}


def test_synthetic_shadows_fall_left_and_shorten_with_elevation():
    def shadow(elevation):
        rng = np.random.RandomState(0)
        mean = np.mean([magnitude_chip(0, 45, elevation, "cluttered", 48, rng) for _ in range(40)], 0)
        return np.argwhere(mean < 0.05)[:, 1]

    assert shadow(15).mean() < 20
    assert len(shadow(30)) < 0.8 * len(shadow(15))


def test_real_phoenix_chip(shared_data):
    path = shared_data / "formats/HB14931.015"
    header = phoenix.read_header(path)
    assert header[:4] == ("slicey", 162.952271, 15.042969, (54, 54))
    peak = np.unravel_index(phoenix.read_magnitude(path, header).argmax(), header.shape)
    assert np.abs(np.array(peak) - 27).max() < 8


def test_real_sample_chip_lines_up_with_its_mstar_twin(shared_data):
    measured = sample.load_sample(shared_data / "sample_part/real", "decibel", 64)
    assert (len(measured), len(measured.between(13.5, 16.5))) == (274, 171)
    chip = measured[measured.ids == "2s1_real_A_elevDeg_017_azCenter_050_22_serial_b01"].images
    twin = mstar.preprocessing(64)(read_grey(shared_data / "mstar10/train/2S1/hb19932.jpeg"), "twin")
    chip = match_clutter(chip, twin)[0, :, :, 0]
    moves = [(i, j) for i in range(-4, 5) for j in range(-4, 5)]

    def error(other):
        return min(np.abs(np.roll(chip, move, (0, 1)) - other)[4:-4, 4:-4].mean() for move in moves)

    assert error(twin) < 0.5 * error(twin.T)
