"""Datasets of imported features, which have vectors instead of pixels.

The directory contains `agl-features.json` and one safetensors file per split, with the arrays
`search` [N, H, W, D] and optionally `before` [N, H, W, D], `goals` [N], `ground` and `text` [N, D].
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from agl_env import store
from agl_env.data.scene import DISJOINT_SPLITS, Cue, Scene
from agl_env.data.splits import select_split
from agl_env.errors import AGLError

MANIFEST_NAME = "agl-features.json"


@dataclass(frozen=True)
class FeatureDigest:
    """The `ImageSource` of an imported scene: it identifies the content but has no pixels."""

    dataset_name: str
    value: str

    def read(self) -> np.ndarray:
        raise AGLError(
            f"{self.dataset_name} holds imported features and no pixels; "
            "set data to the original imagery"
        )

    def digest(self) -> str:
        return self.value


class PrecomputedDataset:
    """The directory `root`, as written by `save_features`.

    Raises:
        AGLError: If the manifest is missing, corrupt or of a newer format.
    """

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).absolute()
        self.name = self.root.name
        manifest_path = self.root / MANIFEST_NAME
        if not manifest_path.is_file():
            raise AGLError(
                f"{self.root} has no {MANIFEST_NAME}; set data to an output of agl data import"
            )
        self.space = store.read_json(manifest_path).get("space")
        if not isinstance(self.space, str):
            raise AGLError(
                f"{manifest_path}: space must be a string, got {self.space!r}; "
                "import the features again"
            )

    def scenes(self, split: str, grid: int) -> list[Scene]:
        """Return the scenes of `split`. Without fixed goals, `grid` must be the imported one."""
        scenes = select_split(self._split_scenes, split)
        for scene in scenes:
            if scene.goals is None and scene.shape != (grid, grid):
                side = scene.shape[0]
                raise AGLError(
                    f"{self.name} was encoded on a {side}x{side} grid, but grid is {grid}; "
                    f"use --grid {side}"
                )
        return scenes

    @cached_property
    def _split_scenes(self) -> list[tuple[str, Scene]]:
        split_scenes = []
        for split in DISJOINT_SPLITS:
            if (path := self.root / f"{split}.safetensors").exists():
                arrays, metadata = store.read_arrays(path)
                for index, name in enumerate(metadata["ids"]):
                    scene_arrays = {key: array[index] for key, array in arrays.items()}
                    split_scenes.append((split, self._build_scene(f"{split}/{name}", scene_arrays)))
        return split_scenes

    def _build_scene(self, scene_id: str, arrays: Mapping[str, np.ndarray]) -> Scene:
        digests = {
            key: FeatureDigest(self.name, hashlib.sha256(array.tobytes()).hexdigest()[:32])
            for key, array in arrays.items()
        }
        height, width, feature_size = arrays["search"].shape
        goals = (int(arrays["goals"]),) if "goals" in arrays else None
        aerial = arrays.get("before", arrays["search"]).reshape(-1, feature_size)
        layer_features = {
            "search": arrays["search"].reshape(-1, feature_size),
            "aerial": aerial[list(goals)] if goals else aerial,
        }
        cues = {}
        for kind in {"ground", "text"} & arrays.keys():
            layer_features[kind] = arrays[kind][None]
            cues[kind] = [Cue(int(arrays["goals"]), digests[kind])]
        return Scene(
            scene_id,
            (height, width),
            digests["search"],
            digests.get("before"),
            goals,
            cues,
            features=layer_features.__getitem__,
            feature_space=self.space,
        )


def save_features(
    root: Path, space: str, splits: Mapping[str, tuple[list[str], Mapping[str, np.ndarray]]]
) -> None:
    """Add splits to a feature directory.

    Args:
        root: A new or empty directory, or one that holds features of the same `space`.
        space: Name of the features' embedding space.
        splits: Maps a split's name to its scene IDs and its arrays.

    Raises:
        AGLError: If `root` holds other files, another space, or different features for a split.
    """
    if (root / MANIFEST_NAME).exists():
        if (stored_space := PrecomputedDataset(root).space) != space:
            raise AGLError(
                f"{root} holds features of space {stored_space!r}, not {space!r}; "
                "choose another --out"
            )
    elif root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise AGLError(f"--out must be a new or empty directory, but {root} is in use")
    for split, (_, arrays) in splits.items():
        if (path := root / f"{split}.safetensors").exists():
            stored = store.read_arrays(path)[0]
            if stored.keys() != arrays.keys() or not all(
                np.array_equal(stored[key], arrays[key]) for key in stored
            ):
                raise AGLError(f"{root} already holds other {split} features; choose another --out")
    store.write_json(root / MANIFEST_NAME, {"space": space})
    for split, (scene_ids, arrays) in splits.items():
        store.write_arrays(root / f"{split}.safetensors", arrays, ids=scene_ids)
