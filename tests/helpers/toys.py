"""Minimal plugins and scenes whose outputs are known exactly."""

import numpy as np
import torch

from agl_env import register
from agl_env.core.feature_tables import FeatureTables
from agl_env.core.simulator import SearchSimulator
from agl_env.data.scene import ArrayImage, Cue, Scene
from agl_env.features.extractor import FeatureExtractor

CPU = torch.device("cpu")


def make_labelled_scene(index, shape=(5, 5), **fields):
    """A scene whose cell (row, column) has the flat colour (index, row, column)."""
    row, column = np.indices(shape)
    cells = np.stack([row * 0 + index, row, column], -1).astype(np.uint8)
    return Scene(f"scene-{index}", shape, ArrayImage(cells.repeat(4, 0).repeat(4, 1)), **fields)


def make_photo_scene(index):
    """MM-GAG's shape: an 11x11 mosaic whose photo and caption belong to the centre."""
    photo = ArrayImage(np.full((6, 9, 3), (index, 5, 5), np.uint8))
    cues = {"ground": [Cue(60, photo)], "text": [Cue(60, f"{index} 5 5")]}
    return make_labelled_scene(index, (11, 11), goals=(60,), cues=cues)


class ColourEncoder:
    """Encodes a labelled patch as (scene, row, column)."""

    takes = ("aerial", "ground", "text")
    fingerprint = "toy-colour"

    def space(self, kind):
        return self.fingerprint

    def encode(self, items, kind):
        rows = [item.split() if kind == "text" else item[0, 0] for item in items]
        return np.array(rows).astype(np.float32)


class OffsetMatcher(ColourEncoder):
    """A matcher whose evidence is the exact offset of the goal."""

    describe = ColourEncoder.encode

    def compare(self, cue, patch, kind):
        return (cue - patch)[:, 1:]


class LabelledDataset:
    """A dataset of labelled scenes."""

    name = "labelled"

    def scenes(self, split, grid):
        indices = {"train": [0, 1, 2, 3], "val": [4, 5], "test": [6, 7, 8], "all": range(9)}
        return [make_labelled_scene(index, (grid, grid)) for index in indices[split]]


def make_simulator(
    scenes=2,
    size=5,
    protocol="standard",
    budget=None,
    cue="aerial",
    matcher=None,
    device=None,
    stop_action=False,
):
    if isinstance(scenes, int):
        scenes = [make_labelled_scene(index, (size, size)) for index in range(scenes)]
    tables = FeatureTables(
        scenes,
        size,
        cue,
        FeatureExtractor.build_feature_extractor(ColourEncoder(), matcher=matcher),
    )
    return SearchSimulator(
        tables if device is None else tables.to(device), protocol, budget, stop_action
    )


ENV_ID = "Toy/Labelled-v0"
register(ENV_ID, "toys:LabelledDataset", encoder="toys:ColourEncoder")
