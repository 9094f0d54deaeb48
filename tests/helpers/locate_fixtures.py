"""Imagery and toy plugins for the tests of `agl locate`."""

import cmath
import math

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from agl_env.data.perturbation import render_footprint
from agl_env.data.scene import ArrayImage, Cue, Scene

CELL = 64
SEEDS = {"train": range(2), "val": range(2, 4), "test": range(4, 6), "all": range(6)}


def make_ground(seed, rows=5, columns=5):
    """Smooth noise, which descriptors learn to match in seconds."""
    noise = np.random.default_rng(seed).normal(size=(rows * CELL, columns * CELL, 3))
    noise = gaussian_filter(noise, (2.5, 2.5, 0))
    return (128 + 35 * noise / noise.std()).clip(1, 255).astype(np.uint8)


def take_photo(ground, x, y, width=1.5, heading=30, shape=(120, 160)):
    """Return the view of `width` cells around (x, y), in cells."""
    centre, scale = CELL * np.array([x, y]), width * CELL / shape[1]
    return render_footprint(Image.fromarray(ground), shape, centre, heading, scale)


def compute_angle_error(first, second):
    return abs(math.degrees(cmath.phase(cmath.rect(1, math.radians(first - second)))))


class NoiseDataset:
    name = "noise"

    def scenes(self, split, grid):
        return [Scene(str(seed), (5, 5), ArrayImage(make_ground(seed))) for seed in SEEDS[split]]


def make_colour_scene(seed):
    """Flat cells of random colours, each captioned "RED GREEN BLUE"."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    captions = [" ".join(map(str, colour)) for colour in colours.reshape(-1, 3)]
    image = ArrayImage(colours.repeat(20, 0).repeat(20, 1))
    return Scene(
        str(seed), (5, 5), image, cues={"text": [Cue(*each) for each in enumerate(captions)]}
    )


class ColourDataset:
    name = "colours"

    def scenes(self, split, grid):
        return [make_colour_scene(seed) for seed in SEEDS[split]]


class CaptionEncoder:
    """Maps a caption and the patch of its colour to one vector."""

    takes = ("aerial", "text")
    fingerprint = "caption-colour"

    def space(self, kind):
        return self.fingerprint

    def encode(self, items, kind):
        rows = [item.split() if kind == "text" else np.median(item, (0, 1)) for item in items]
        angles = np.array(rows).astype(np.float32) / 80
        return np.hstack([np.cos(angles), np.sin(angles)])
