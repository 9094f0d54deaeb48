"""Dataset inspection for `agl data check`: decode every image, and report facts and problems."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from agl_env.data.datasets.image_directory import ImageDirectoryDataset
from agl_env.data.datasets.tiles import tile_image
from agl_env.data.georeferencing import is_georeferenced
from agl_env.data.io.bands import format_bands
from agl_env.data.io.files import format_names
from agl_env.data.leakage.no_data import compute_blank_fraction
from agl_env.data.leakage.provenance import find_split_overlaps
from agl_env.data.leakage.scan import MAX_BLANK_FRACTION, measure_border_fractions, scan_rasters
from agl_env.data.raster import Raster
from agl_env.data.scene import CUE_KINDS, Scene, extract_patches
from agl_env.errors import AGLError
from agl_env.interfaces import Dataset
from agl_env.utils.progress import track_progress

SPLIT_NAMES = ("train", "val", "test")

type SplitScene = tuple[str, Scene]


@dataclass
class InspectionReport:
    """The result of `inspect_dataset`.

    Attributes:
        facts: One line per statistic.
        problems: One message per distinct problem, as an ordered set.
        readable_scenes: The (split, scene) pairs whose images all decode.
    """

    facts: list[str] = field(default_factory=list)
    problems: dict[str, None] = field(default_factory=dict)
    readable_scenes: list[SplitScene] = field(default_factory=list)

    @contextmanager
    def record_errors(self) -> Generator[None]:
        """Suppress an AGLError in the block and add its message to `problems`."""
        try:
            yield
        except AGLError as error:
            self.problems[str(error)] = None


def inspect_dataset(dataset: Dataset, grid: int) -> InspectionReport:
    """Decode every image of a dataset. Unlike a run, this continues past a bad file.

    Args:
        dataset: The dataset to inspect.
        grid: The grid size that scenes are loaded for.

    Returns:
        The report. It has no facts if the scenes cannot be listed.
    """
    report = InspectionReport()
    split_scenes = None
    with report.record_errors():
        split_scenes = [(split, s) for split in SPLIT_NAMES for s in dataset.scenes(split, grid)]
    if split_scenes is None:
        if isinstance(dataset, ImageDirectoryDataset):
            _record_unreadable_files(dataset, report)
        return report

    report.facts += _describe_scenes(split_scenes)
    sizes: Counter[str] = Counter()
    blank_ids = []
    for split, scene in track_progress(split_scenes, f"Checking {dataset.name}"):
        if not scene.has_pixels:
            continue
        with report.record_errors():
            image = _decode_scene(scene)
            sizes[f"{image.shape[1]}x{image.shape[0]} px"] += 1
            if compute_blank_fraction(image) > MAX_BLANK_FRACTION:
                blank_ids.append(scene.id)
            report.readable_scenes.append((split, scene))
    if report.readable_scenes:
        report.facts.append(f"sizes: {_format_counts(sizes)}")
        report.facts += _describe_rasters([scene for _, scene in report.readable_scenes])
    if blank_ids:
        report.facts.append(f"mostly blank, and kept: {len(blank_ids)} ({format_names(blank_ids)})")
    imported = [(split, scene) for split, scene in split_scenes if not scene.has_pixels]
    _record_overlaps(report.readable_scenes + imported, report)
    return report


def _record_unreadable_files(dataset: ImageDirectoryDataset, report: InspectionReport) -> None:
    """Name every bad file, since listing the scenes stops at the first."""
    with report.record_errors():
        for path in dataset.image_paths:
            with report.record_errors():
                scan_rasters(tile_image(path, dataset.scene_size, dataset.bands))


def _record_overlaps(split_scenes: Sequence[SplitScene], report: InspectionReport) -> None:
    overlaps = find_split_overlaps(split_scenes)
    report.facts.append(f"scenes that overlap another split: {len({b for _, (_, b) in overlaps})}")
    for (first_split, first), (second_split, second) in overlaps:
        pair = f"{first.id} ({first_split}) and {second.id} ({second_split})"
        report.problems[f"{pair} share imagery; keep them in one split"] = None


def _describe_scenes(split_scenes: Sequence[SplitScene]) -> list[str]:
    scenes = [scene for _, scene in split_scenes]
    split_counts = Counter(split for split, _ in split_scenes)
    cue_counts = {kind: sum(len(s.get_cue_cells(kind)) for s in scenes) for kind in CUE_KINDS}
    return [
        f"scenes: {len(scenes)} ({', '.join(f'{split_counts[s]} {s}' for s in SPLIT_NAMES)})",
        f"cues: {', '.join(f'{count} {kind}' for kind, count in cue_counts.items())}",
        *sorted({f"features: {scene.feature_space}" for scene in scenes if not scene.has_pixels}),
    ]


def _describe_rasters(scenes: Sequence[Scene]) -> list[str]:
    """Describe the scenes that are read from image files."""
    rasters = [scene.search for scene in scenes if isinstance(scene.search, Raster)]
    if not rasters:
        return []
    fractions = measure_border_fractions(scenes)
    return [
        f"bands: {_format_counts(Counter(format_bands(raster.get_bands()) for raster in rasters))}",
        f"georeferenced: {sum(is_georeferenced(raster.path) for raster in rasters)}",
        f"no-data borders: {fmean(fractions):.1%} of the area, in "
        f"{np.count_nonzero(fractions)} of {len(scenes)} scenes",
    ]


def _format_counts(counts: Counter[str]) -> str:
    return format_names(f"{label} ({count})" for label, count in counts.most_common())


def _decode_scene(scene: Scene) -> np.ndarray:
    """Decode every image of the scene, and return the search image."""
    for cue in scene.cues.get("ground", ()):
        if isinstance(cue.content, Raster):
            cue.content.read()
    for source in filter(None, (scene.before, scene.search)):
        image = source.read()
        try:
            extract_patches(image, scene.shape)
        except AGLError as error:
            raise AGLError(f"{scene.id}: {error}") from error
    return image
