"""xBD (Gupta et al., 2019) as the PNG release, the GeoTIFF release, or regrouped by disaster."""

import re
from pathlib import Path

from agl_env.data.datasets.base import ANY_SHAPE, BenchmarkDataset
from agl_env.data.io import files
from agl_env.data.raster import Raster
from agl_env.data.scene import Scene
from agl_env.data.splits import assign_splits_by_key

SPLIT_NAMES = files.SPLIT_DIRECTORY_NAMES | {"tier1": "train", "tier3": "train", "hold": "val"}
_STEM_PATTERN = re.compile(r"(.+_\d{8})_(pre|post)_disaster")

type ImagePair = dict[str, Path]  # by phase: "pre" or "post"


class XbdPre(BenchmarkDataset):
    """Both the cue and the search image are from before the disaster."""

    name = "xbd-pre"
    expected_content = "xBD images (DISASTER_NUMBER_pre_disaster.png)"
    required_phases = frozenset({"pre"})

    def find_scenes(self) -> list[tuple[str, Scene]]:
        split_scenes, incomplete_ids = [], []
        for split, scene_id, pair in self._find_pairs():
            if self.required_phases <= pair.keys():
                split_scenes.append((split, self._build_scene(scene_id, pair)))
            else:
                incomplete_ids.append(scene_id)
        files.warn_skipped(self.name, "images without their pre or post image", incomplete_ids)
        return split_scenes

    def _build_scene(self, scene_id: str, pair: ImagePair) -> Scene:
        return Scene(scene_id, ANY_SHAPE, Raster(pair["pre"]))

    def _find_pairs(self) -> list[tuple[str, str, ImagePair]]:
        """Return (split, ID, pair). A copy outside the split directories is ignored."""
        pairs: dict[tuple[str | None, str], ImagePair] = {}
        for path in self.image_paths:
            if match := _STEM_PATTERN.fullmatch(path.stem.lower()):
                key = self.infer_split(path, SPLIT_NAMES), match[1]
                pairs.setdefault(key, {}).setdefault(match[2], path)
        unsplit_ids = {scene_id for _, scene_id in pairs}
        unsplit_ids -= {scene_id for split, scene_id in pairs if split}
        fallback_splits = assign_splits_by_key(unsplit_ids)
        return [
            (split or fallback_splits[scene_id], scene_id, pair)
            for (split, scene_id), pair in pairs.items()
            if split or scene_id in unsplit_ids
        ]


class XbdDisaster(XbdPre):
    """The cue is from before the disaster, and the search image from after it."""

    name = "xbd-disaster"
    expected_content = "xBD pairs (DISASTER_NUMBER_pre_disaster.png and _post_disaster.png)"
    required_phases = frozenset({"pre", "post"})

    def _build_scene(self, scene_id: str, pair: ImagePair) -> Scene:
        return Scene(scene_id, ANY_SHAPE, Raster(pair["post"]), before=Raster(pair["pre"]))
