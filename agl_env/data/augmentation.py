"""Deterministic scene augmentation: rotations, reflections, crops, gaps and perturbations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from agl_env.data.perturbation import Perturbation
from agl_env.data.scene import RENDERED_CUE_KINDS, Cue, ImageSource, Scene
from agl_env.errors import AGLError
from agl_env.store import compute_digest
from agl_env.utils.lru_cache import get_cached_array

MIN_CROP_FRACTION = 0.8  # of a side

type Crop = tuple[float, float, float]  # top, left and side, as fractions of the image's size


def apply_symmetry(array: np.ndarray, symmetry: int) -> np.ndarray:
    """Apply one of the square's 8 symmetries to the first two axes; 0 is the identity."""
    return np.rot90(array[:, ::-1] if symmetry >= 4 else array, symmetry % 4)


@dataclass(frozen=True)
class AugmentedImage:
    """An `ImageSource` that crops `source` to whole cells of `shape`, then applies `symmetry`."""

    source: ImageSource
    shape: tuple[int, int]
    symmetry: int
    crop: Crop

    def digest(self) -> str:
        return compute_digest("view", self.source.digest(), self.shape, self.symmetry, self.crop)

    def read(self) -> np.ndarray:
        image = get_cached_array(("image", self.source.digest()), self.source.read, streaming=True)
        top, left, side = self.crop
        height, width = image.shape[:2]
        crop_height = int(height * side) // self.shape[0] * self.shape[0]
        crop_width = int(width * side) // self.shape[1] * self.shape[1]
        cropped = image[int(height * top) :, int(width * left) :][:crop_height, :crop_width].copy()
        # Copying 3-byte pixels as units is several times faster than copying single bytes.
        return apply_symmetry(cropped.view("V3"), self.symmetry).copy().view(np.uint8)


def perturb_scene(scene: Scene, perturbation: str | Perturbation, kind: str) -> Scene:
    """Return `scene` under the terms of `perturbation` that apply to cues of this `kind`.

    Raises:
        AGLError: `perturbation` is invalid, or the scene has no pixels to perturb.
    """
    applied = Perturbation.parse(perturbation).restrict_to_cue(kind) or None
    return scene if applied == scene.perturbation else replace(scene, perturbation=applied)


def check_view_kinds(kind: str, cue_kinds: Sequence[str]) -> None:
    """Raise `AGLError` unless views with `cue_kinds` can train an agent for cues of this `kind`."""
    if len(kinds := {kind, *cue_kinds}) > 1 and not kinds.issubset(RENDERED_CUE_KINDS):
        raise AGLError(
            f"training views can mix only aerial and drone cues, got {', '.join(sorted(kinds))}"
        )


def augment_scenes(
    scenes: Sequence[Scene],
    count: int,
    kind: str,
    gaps: Sequence[float] = (),
    perturbations: Sequence[str | Perturbation] = (),
    cue_kinds: Sequence[str] = (),
) -> list[Scene]:
    """Return `count` consecutive views of each scene, of which the first has the scene's image.

    Views depend only on image content, so all runs share their cached features. A scene that
    cannot be transformed is repeated, which preserves its weight among pooled datasets. View i
    takes element i of each of the last three arguments, cyclically; an empty one changes nothing.
    With `perturbations` or `cue_kinds`, i counts on from scene to scene, so that a few views of
    each scene cover a long cycle. Otherwise it restarts at each scene.

    Args:
        scenes: The scenes to augment.
        count: Number of views per scene.
        kind: The cue kind that the views must stay valid for.
        gaps: The gap of each view.
        perturbations: The perturbation of each view.
        cue_kinds: The cue kind of each view.

    Raises:
        AGLError: A perturbation is invalid, or `cue_kinds` fails `check_view_kinds`.
    """
    check_view_kinds(kind, cue_kinds)
    parsed, views = [Perturbation.parse(each) for each in perturbations], []
    for scene in scenes:
        if not scene.has_pixels:
            views += [scene] * count
            continue
        # A caption may name compass directions, which a symmetry would falsify.
        scene_views = [scene] * count if kind == "text" else _sample_views(scene, count, kind)
        for index, view in enumerate(scene_views, len(views) if parsed or cue_kinds else 0):
            if (gap := _select_cyclically(gaps, index, view.gap)) != view.gap:
                view = replace(view, gap=gap)
            if (cue_kind := _select_cyclically(cue_kinds, index, kind)) != kind:
                view = replace(view, cue_kind=cue_kind)
            if parsed:
                view = perturb_scene(view, parsed[index % len(parsed)], kind)
            views.append(view)
    return views


def create_validation_views(
    scenes: Sequence[Scene],
    kind: str,
    gaps: Sequence[float] = (),
    perturbations: Sequence[str | Perturbation] = (),
    cue_kinds: Sequence[str] = (),
    max_count: int | None = None,
) -> list[Scene]:
    """Return one view of each scene per distinct combination in the cycles of `augment_scenes`.

    With `perturbations` or `cue_kinds`, a scene has at most `max_count` of the combinations.
    """
    cycles: list[Sequence] = [gaps, [str(Perturbation.parse(p)) for p in perturbations], cue_kinds]
    period = math.lcm(*(len(cycle) or 1 for cycle in cycles))
    rows = sorted({tuple(_select_cyclically(c, i, None) for c in cycles) for i in range(period)})
    columns = [column if column[0] is not None else () for column in zip(*rows, strict=True)]
    count = min(len(rows), max_count) if max_count and (perturbations or cue_kinds) else len(rows)
    return augment_scenes(scenes, count, kind, *columns)


def _select_cyclically[T](values: Sequence[T], index: int, default: T) -> T:
    return values[index % len(values)] if values else default


def _sample_views(scene: Scene, count: int, kind: str) -> list[Scene]:
    views = [scene]
    if count <= 1:
        return views
    rng = np.random.default_rng(int(compute_digest(scene.search.digest()), 16))
    symmetries = [0, *(1 + rng.permutation(7)).tolist()]
    for index in range(1, count):
        crop: Crop = (0.0, 0.0, 1.0)
        if kind in RENDERED_CUE_KINDS and scene.goals is None:
            side = rng.uniform(MIN_CROP_FRACTION, 1)
            crop = (rng.uniform(0, 1 - side), rng.uniform(0, 1 - side), side)
        views.append(_build_view(scene, f"{scene.id}#{index}", kind, symmetries[index % 8], crop))
    return views


def _build_view(scene: Scene, view_id: str, kind: str, symmetry: int, crop: Crop) -> Scene:
    cells = apply_symmetry(np.arange(np.prod(scene.shape)).reshape(scene.shape), symmetry)
    view_cells = cells.argsort(axis=None).tolist()  # indexed by the scene's cell
    cues = [Cue(view_cells[cue.cell], cue.content) for cue in scene.cues.get(kind, ())]
    return replace(
        scene,
        id=view_id,
        shape=cells.shape,
        search=AugmentedImage(scene.search, scene.shape, symmetry, crop),
        before=scene.before and AugmentedImage(scene.before, scene.shape, symmetry, crop),
        goals=scene.goals and tuple(view_cells[goal] for goal in scene.goals),
        cues={kind: cues} if cues else {},
    )
