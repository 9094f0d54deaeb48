"""The synthetic dataset. Scenes, cues and digests are listed without rendering."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from agl_env.data.scene import SPLITS, Cue, Scene
from agl_env.data.synthetic import captions
from agl_env.data.synthetic.ground_view import render_ground_view
from agl_env.data.synthetic.landscape import Landscape, render_landscape
from agl_env.errors import AGLError, build_name_error
from agl_env.store import compute_digest

GENERATOR_VERSION = 2  # part of every digest: increment it when a pixel or a caption changes
CELL_SIZE = 64  # px
MAX_GRID_SIZE = 64
MAX_SCENE_COUNT = 100_000
# For grids up to 10 x 10. Larger grids get fewer scenes, with the same total area.
DEFAULT_SCENE_COUNTS = {"train": 200, "val": 20, "test": 30}

# Stored format: cache keys and the `trained_on` digests of runs hash these strings.
SCENE_KEY = "Place(seed={seed!r}, grid={grid!r})"
AERIAL_IMAGE_KEY = "Aerial(place={scene}, disaster={disaster!r})"
GROUND_IMAGE_KEY = "GroundView(place={scene}, cell={cell!r})"
CAPTION_KEY = "{scene}, {cell!r}"


class _UnquotedKey(str):
    """A string that `compute_digest`, which hashes `repr`s, hashes verbatim."""

    __repr__ = str.__str__


@dataclass(frozen=True)
class SceneSpec:
    """The parameters that determine a synthetic scene."""

    seed: tuple[int, ...]
    grid: int

    def compute_digest(self, key_template: str, **fields: object) -> str:
        """Return the digest of the image or caption that `key_template` and `fields` identify."""
        scene_key = SCENE_KEY.format(seed=self.seed, grid=self.grid)
        key = key_template.format(scene=scene_key, **fields)
        return compute_digest(GENERATOR_VERSION, _UnquotedKey(key))


@lru_cache(maxsize=4)  # the cues of one scene are read consecutively
def _render_padded(spec: SceneSpec) -> Landscape:
    """Render the scene with a margin of one cell, so that no ground view leaves the landscape."""
    return render_landscape(spec.seed, -CELL_SIZE, (spec.grid + 2) * CELL_SIZE)


def _get_padded_origin(spec: SceneSpec, cell: int) -> tuple[int, int]:
    row, column = divmod(cell, spec.grid)
    return (row + 1) * CELL_SIZE, (column + 1) * CELL_SIZE


def _get_cell_cover(spec: SceneSpec, cell: int) -> np.ndarray:
    top, left = _get_padded_origin(spec, cell)
    return _render_padded(spec).cover[top : top + CELL_SIZE, left : left + CELL_SIZE]


@lru_cache(maxsize=1024)  # matcher training and the feature cache both read the captions
def _generate_captions(spec: SceneSpec) -> list[str]:
    return [captions.generate_caption(_get_cell_cover(spec, cell)) for cell in range(spec.grid**2)]


@dataclass(frozen=True)
class SyntheticAerialImage:
    """The `ImageSource` of a scene, before or after its disaster."""

    spec: SceneSpec
    disaster: bool = False

    def read(self) -> np.ndarray:
        return render_landscape(self.spec.seed, 0, self.spec.grid * CELL_SIZE, self.disaster).image

    def digest(self) -> str:
        return self.spec.compute_digest(AERIAL_IMAGE_KEY, disaster=self.disaster)


@dataclass(frozen=True)
class SyntheticGroundImage:
    """The `ImageSource` of one cell's ground view."""

    spec: SceneSpec
    cell: int

    def read(self) -> np.ndarray:
        top, left = _get_padded_origin(self.spec, self.cell)
        rng = np.random.default_rng([*self.spec.seed, self.cell + 1])
        return render_ground_view(_render_padded(self.spec), top, left, CELL_SIZE, rng)

    def digest(self) -> str:
        return self.spec.compute_digest(GROUND_IMAGE_KEY, cell=self.cell)


class SyntheticCaption(Cue):
    """A text cue whose `content` is generated on first access."""

    spec: SceneSpec

    def __init__(self, spec: SceneSpec, cell: int) -> None:
        vars(self).update(spec=spec, cell=cell)

    @property
    def content(self) -> str:
        return _generate_captions(self.spec)[self.cell]

    @property
    def regions(self) -> list[captions.Region]:
        """The cell's bounding boxes and their descriptions."""
        return captions.find_regions(_get_cell_cover(self.spec, self.cell))

    def digest(self) -> str:
        return self.spec.compute_digest(CAPTION_KEY, cell=self.cell)


@dataclass(frozen=True)
class SyntheticCueSequence(Sequence[Cue]):
    """A lazy sequence with one cue of `kind` per cell."""

    spec: SceneSpec
    kind: str

    def __len__(self) -> int:
        return self.spec.grid**2

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[cell] for cell in selection]
        if self.kind == "text":
            return SyntheticCaption(self.spec, selection)
        return Cue(selection, SyntheticGroundImage(self.spec, selection))


class Synthetic:
    """Generated landscapes of 64 px cells, with a ground view and a caption for each cell.

    Args:
        train: Number of training scenes. Defaults to 200, and to fewer on grids over 10 x 10.
        val: Number of validation scenes. Defaults to 20, scaled likewise.
        test: Number of test scenes. Defaults to 30, scaled likewise.
        disaster: If true, the search image shows the scene after a flood, a fire or an
            earthquake, and every cue shows it before.
        seed: Selects another set of scenes.

    Raises:
        AGLError: If a count or the seed is not an integer in its valid range.
    """

    def __init__(
        self,
        *,
        train: int | None = None,
        val: int | None = None,
        test: int | None = None,
        disaster: bool = False,
        seed: int = 0,
    ) -> None:
        self.scene_counts = {"train": train, "val": val, "test": test}
        for split, count in self.scene_counts.items():
            if count is not None:
                _validate_integer(split, count, 0, MAX_SCENE_COUNT)
        _validate_integer("seed", seed, 0, 2**32 - 1)
        self.disaster, self.seed = disaster, int(seed)
        self.name = "synthetic-disaster" if disaster else "synthetic"

    def scenes(self, split: str, grid: int) -> list[Scene]:
        """Return the scenes of `split`, each of `grid` x `grid` cells."""
        if split not in SPLITS:
            raise build_name_error("split", split, SPLITS)
        _validate_integer("grid", grid, 2, MAX_GRID_SIZE)
        if split == "all":
            return [scene for name in self.scene_counts for scene in self.scenes(name, grid)]
        count = self.scene_counts[split]
        if count is None:
            count = max(2, round(DEFAULT_SCENE_COUNTS[split] * min(1, 100 / grid**2)))
        return [self._build_scene(split, index, int(grid)) for index in range(count)]

    def _build_scene(self, split: str, index: int, grid: int) -> Scene:
        spec = SceneSpec((self.seed, SPLITS.index(split), index), grid)
        return Scene(
            f"{split}-{index:04}" + (f"-seed{self.seed}" if self.seed else ""),
            (grid, grid),
            SyntheticAerialImage(spec, self.disaster),
            before=SyntheticAerialImage(spec) if self.disaster else None,
            cues={kind: SyntheticCueSequence(spec, kind) for kind in ("ground", "text")},
        )


class SyntheticDisaster(Synthetic):
    """`Synthetic(disaster=True)`, registered as the dataset `synthetic-disaster`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(disaster=True, **options)


def _validate_integer(parameter: str, value: Any, minimum: int, maximum: int) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise AGLError(
            f"{parameter} must be an integer in [{minimum}, {maximum}] for the synthetic dataset, "
            f"got {value!r}"
        )
