"""Synthetic files in the published datasets' layouts and formats."""

import hashlib

import numpy as np
from PIL import Image
from scipy.io import savemat

from latent_ood.data.synthetic import magnitude_chip

# Chips of each class below 16.5° and at 17°, in SAMPLE's public release.
SAMPLE_COUNTS = {
    "2s1": (116, 58),
    "bmp2": (55, 52),
    "btr70": (43, 49),
    "m1": (78, 51),
    "m2": (75, 53),
    "m35": (76, 53),
    "m548": (75, 53),
    "m60": (116, 60),
    "t72": (56, 52),
    "zsu23": (116, 58),
}

# Overrides that make any shift config train and analyse in seconds.
TINY = {
    "num_seeds": 2,
    "data.size": 16,
    "model.width": 4,
    "model.blocks": 1,
    "train.epochs": 2,
    "analysis.copies_per_class": 60,
    "analysis.rayleigh_count": 40,
    "analysis.divergence_size": 50,
}


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.round(255 * pixels / pixels.max()).astype(np.uint8)).save(path)


def write_sample(root, counts=SAMPLE_COUNTS, size=128, mat=False):
    rng = np.random.RandomState(0)
    for vehicle, (name, (low, high)) in enumerate(counts.items()):
        elevations = [14 + index % 3 for index in range(low)] + [17] * high
        for elevation, azimuth in zip(elevations, np.linspace(10, 79, len(elevations)), strict=True):
            angles = f"elevDeg_{elevation:03d}_azCenter_{azimuth:06.2f}".replace(".", "_")
            for domain, scene in (("synth", "clean"), ("real", "cluttered")):
                chip = magnitude_chip(vehicle, azimuth, elevation, scene, min(size, 64), rng)
                chip = np.pad(chip, (size - len(chip)) // 2, mode="reflect")
                stem = f"{domain}/{name}/{name}_{domain}_A_{angles}_serial_{vehicle}01"
                write_image(root / f"png_images/qpm/{stem}.png", np.sqrt(chip))
                if mat:
                    path = root / f"mat_files/{stem}.mat"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    field = chip * np.exp(2j * np.pi * rng.rand(*chip.shape))
                    savemat(path, {"complex_img": field, "azimuth": azimuth, "elevation": elevation})
    return root


def write_phoenix(path, magnitude, vehicle="2s1_gun", azimuth=45.0, depression=30.1, native=b""):
    payload = np.stack([magnitude, np.zeros_like(magnitude)]).astype(">f4").tobytes()
    fields = {
        "PhoenixHeaderLength": "#####",
        "native_header_length": len(native),
        "Chip_MD5_CheckSum": hashlib.md5(payload).hexdigest(),
        "NumberOfColumns": magnitude.shape[1],
        "NumberOfRows": magnitude.shape[0],
        "TargetType": vehicle,
        "TargetAz": azimuth,
        "MeasuredDepression": depression,
    }
    lines = ["", "[PhoenixHeaderVer01.04]", *(f"{key}= {value}" for key, value in fields.items())]
    header = "\n".join([*lines, "[EndofPhoenixHeader]", ""])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.replace("#####", f"{len(header):05d}").encode() + native + payload)
    return path


def write_mstar(root, classes=("2S1", "BMP2", "ZSU_23_4"), train=60, test=10):
    rng = np.random.RandomState(1)
    for vehicle, name in enumerate(classes):
        for split, count, elevation in (("train", train, 17), ("test", test, 15)):
            for index in range(count):
                chip = magnitude_chip(vehicle, rng.uniform(10, 80), elevation, "cluttered", 20 + vehicle, rng)
                write_image(root / split / name / f"hb{index:05d}.jpeg", chip.T)
    return root


def write_coil(root, count=12):
    root.mkdir(parents=True)
    for index, pixels in enumerate(np.random.RandomState(2).randint(0, 256, (count, 128, 128, 3), np.uint8)):
        Image.fromarray(pixels).save(root / f"obj{index // 4 + 1}__{5 * index}.png")
    return root


def write_scenes(root, colors, count, seed=0):
    """A folder for each class, whose pictures are noise around one colour, in mixed sizes."""
    rng = np.random.default_rng(seed)
    for name, color in colors.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = color + rng.integers(20, size=3) + rng.integers(30, size=(16 + index % 3, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index:03d}.png")
    return root
