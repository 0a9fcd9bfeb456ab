"""Synthetic SAR-like chips, for the demo and for tests. They are not a simulation of any real vehicle.

A vehicle is a box with point scatterers. The radar looks from the right, as in SAMPLE: tall parts lean toward
it, and the shadow falls left and shortens as the elevation rises.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latent_ood.data.labelled import LabelledImages
from latent_ood.data.sar import ChipPreprocessing
from latent_ood.io.images import stack_images

_SCATTERERS = 9


class Domain(NamedTuple):
    clutter: float  # the ground's magnitude, relative to a strong scatterer's
    mismatch: float  # how far scatterers stray from the vehicle's design
    bushes: int  # bright points on the ground


DOMAINS = {"clean": Domain(0.02, 0.1, 0), "cluttered": Domain(0.1, 0.4, 6)}


def magnitude_chip(
    vehicle: int, azimuth: float, elevation: float, domain: str, size: int, rng: np.random.RandomState
) -> np.ndarray:
    """One chip of linear magnitudes. Lengths are in chip widths, so any `size` shows the same scene."""
    design, scene = np.random.RandomState(vehicle), DOMAINS[domain]
    half_box = design.uniform([0.16, 0.07], [0.34, 0.2])
    height = design.uniform(0.04, 0.1)
    offsets = design.uniform(-1, 1, (_SCATTERERS, 2)) * half_box
    heights, facings, strengths = design.uniform([0, 0, 0.5], [height, np.pi, 1], (_SCATTERERS, 3)).T

    turn, tilt = np.radians(azimuth), np.radians(elevation)
    rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
    points = (offsets + 0.02 * scene.mismatch * rng.randn(_SCATTERERS, 2)) @ rotation
    points[:, 0] = points[:, 0] * np.cos(tilt) + 2 * heights * np.sin(tilt)
    strengths = strengths * (0.6 + 0.4 * np.cos(turn - facings) ** 2)
    strengths *= np.exp(scene.mismatch * rng.randn(_SCATTERERS))
    points = np.concatenate([points, rng.uniform(-0.5, 0.5, (scene.bushes, 2))])
    returns = np.concatenate([strengths, rng.uniform(0.1, 0.4, scene.bushes)])
    returns = returns * np.exp(2j * np.pi * rng.rand(len(returns)))

    axis = (np.arange(size) + 0.5) / size - 0.5
    across, down = (np.exp(-0.5 * ((axis - points[:, [i]]) / 0.025) ** 2) for i in range(2))
    field = (down.T * returns) @ across

    # The shadow is the box swept away from the radar.
    sweep = np.linspace(0, height / np.tan(tilt), 6)[:, None, None]
    ground = np.stack(np.broadcast_arrays(axis / np.cos(tilt) + sweep, axis[:, None]), -1)
    covered = (np.abs(ground @ rotation.T) <= half_box).all(-1)
    level = np.where(covered[0], 0.16, np.where(covered.any(0), 0.2, 1.0) * scene.clutter)
    speckle = (rng.randn(size, size) + 1j * rng.randn(size, size)) / np.sqrt(2)
    return np.abs(field + level * speckle)


def synthetic_chips(
    vehicles: int, per_elevation: int, elevations: Sequence[int], domain: str, size: int, seed: int
) -> LabelledImages:
    """Chips at azimuths from 10° to 80°. Both domains take the same poses, in the same order."""
    poses = [
        (vehicle, 10 + 70 * ((step + 0.37 * elevation) % per_elevation) / per_elevation, elevation)
        for vehicle in range(vehicles)
        for elevation in elevations
        for step in range(per_elevation)
    ]
    rng = np.random.RandomState([seed, list(DOMAINS).index(domain), *elevations])
    prepare = ChipPreprocessing(size, "magnitude")
    return LabelledImages.of(
        stack_images(prepare(magnitude_chip(*pose, domain, size, rng), "chip") for pose in poses),
        names=[f"synthetic{vehicle}" for vehicle, _, _ in poses],
        ids=[f"{domain}_{vehicle}_{elevation}_{azimuth:.2f}" for vehicle, azimuth, elevation in poses],
        elevations=[elevation for _, _, elevation in poses],
    )
