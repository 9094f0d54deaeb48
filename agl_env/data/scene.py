"""The scene: a lattice of cells over an image, and the cues that identify its cells."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, get_args

import numpy as np

from agl_env.data import oblique
from agl_env.errors import AGLError
from agl_env.store import compute_array_digest

if TYPE_CHECKING:
    from agl_env.data.perturbation import Perturbation

CueKind = Literal["aerial", "ground", "text", "drone"]
CUE_KINDS: tuple[str, ...] = get_args(CueKind)
IMAGE_CUE_KINDS = ("aerial", "ground", "drone")
RENDERED_CUE_KINDS = ("aerial", "drone")  # taken from the scene's image
SPLITS = ("train", "val", "test", "all")
DISJOINT_SPLITS = SPLITS[:3]
MIN_PATCH_SIZE = 4


class ImageSource(Protocol):
    """An image that is decoded on demand."""

    def read(self) -> np.ndarray:
        """Return the pixels as uint8 [height, width, 3], RGB, north up."""

    def digest(self) -> str:
        """Return a hash that changes with the pixels and does not depend on the file path."""


@dataclass(frozen=True, eq=False)
class ArrayImage:
    """An `ImageSource` backed by a uint8 [height, width, 3] array."""

    array: np.ndarray

    def read(self) -> np.ndarray:
        return self.array

    def digest(self) -> str:
        return compute_array_digest(self.array)


@dataclass(frozen=True)
class Cue:
    """A ground photo or a caption (`content`) of the lattice cell `cell`."""

    cell: int
    content: ImageSource | str

    def digest(self) -> str:
        """Return the cue's contribution to a cache key: the caption, or the photo's digest."""
        return self.content if isinstance(self.content, str) else self.content.digest()


@dataclass(frozen=True, eq=False)
class Scene:
    """An H x W lattice of cells over an image. A cell's index is `row * W + column`.

    The lattice is at least as large as the K x K grid; a task uses any K x K window that contains
    its goal. `agl_env.data.layers.get_layer` gives the scene's encoder inputs.

    Attributes:
        id: Name of the scene, unique within its dataset.
        shape: (H, W).
        search: The image that the agent searches.
        before: The image that aerial and drone cues are taken from. Defaults to `search`.
        goals: The cells that aerial and drone cues may show. Defaults to all cells.
        cues: Ground photos and captions, under the keys "ground" and "text".
        gap: Fraction of a cell's side that its patch omits, half at each edge.
        features: For imported features only. Maps "search" to [H * W, D], and a cue kind to
            [len(get_cue_cells(kind)), D].
        feature_space: The embedding space of `features`.
        perturbation: Distorts the patches and the cues. Set it with `perturb_scene`.
        cue_kind: For a training view: "aerial" or "drone", which replaces the task's cue kind.
    """

    id: str
    shape: tuple[int, int]
    search: ImageSource
    before: ImageSource | None = None
    goals: tuple[int, ...] | None = None
    cues: Mapping[str, Sequence[Cue]] = field(default_factory=dict)
    gap: float = 0.0
    features: Callable[[str], np.ndarray] | None = None
    feature_space: str | None = None
    perturbation: Perturbation | None = None
    cue_kind: str | None = None

    def __post_init__(self) -> None:
        if self.gap:
            require_pixels([self], f"gap={self.gap}")
        if self.perturbation:
            require_pixels([self], f"perturbation {str(self.perturbation)!r}")

    @property
    def has_pixels(self) -> bool:
        """False for a scene of imported features."""
        return self.features is None

    @property
    def aerial_image(self) -> ImageSource:
        """The image that aerial and drone cues are taken from."""
        return self.before or self.search

    def get_cue_cells(self, kind: str) -> Sequence[int]:
        """Return the lattice cell of each cue of `kind`; empty if the scene has no such cue."""
        if kind == "aerial" or (kind == "drone" and self.has_pixels):
            return range(self.shape[0] * self.shape[1]) if self.goals is None else self.goals
        return [cue.cell for cue in self.cues.get(kind, ())]

    def render_drone_views(self) -> np.ndarray:
        """Return a simulated oblique view of each possible goal, as uint8 [cues, h, w, 3]."""
        image, cells = self.aerial_image.read(), self.get_cue_cells("drone")
        view_as_patches(image, self.shape)  # validates the cell size
        poses = oblique.generate_poses(self.aerial_image.digest(), self.shape[0] * self.shape[1])
        return np.stack(
            [oblique.render_view(image, self.shape, cell, poses[cell]) for cell in cells]
        )


def require_pixels(scenes: Iterable[Scene], consumer: str) -> None:
    """Check that no scene consists of imported features.

    Args:
        scenes: The scenes to check.
        consumer: What needs the pixels, for the error message, such as "a matcher".

    Raises:
        AGLError: If a scene has no pixels.
    """
    for scene in scenes:
        if not scene.has_pixels:
            raise AGLError(
                f"{consumer} requires imagery, but scene {scene.id!r} holds imported features and "
                "no pixels; set data to the original imagery"
            )


def view_as_patches(image: np.ndarray, shape: tuple[int, int], gap: float = 0.0) -> np.ndarray:
    """View an image as a lattice of equal patches, without copying.

    Remainder pixels at the bottom and right are dropped, so that adjacent cells abut exactly.

    Args:
        image: [height, width, 3].
        shape: (H, W) of the lattice.
        gap: Fraction of a cell's side to omit, half at each edge.

    Returns:
        [H, W, h, w, 3].

    Raises:
        AGLError: If a patch side would be under `MIN_PATCH_SIZE`.
    """
    rows, columns = shape
    cell_height, cell_width = image.shape[0] // rows, image.shape[1] // columns
    top, left = round(cell_height * gap / 2), round(cell_width * gap / 2)
    if min(cell_height - 2 * top, cell_width - 2 * left) < MIN_PATCH_SIZE:
        raise AGLError(
            f"{image.shape[1]}x{image.shape[0]} px in {rows}x{columns} cells gives patches under "
            f"{MIN_PATCH_SIZE} px; use a smaller grid or gap, or a larger image"
        )
    cells = image[: rows * cell_height, : columns * cell_width]
    cells = cells.reshape(rows, cell_height, columns, cell_width, 3)
    return cells[:, top : cell_height - top, :, left : cell_width - left].swapaxes(1, 2)


def extract_patches(image: np.ndarray, shape: tuple[int, int], gap: float = 0.0) -> np.ndarray:
    """Return the patches of `view_as_patches` in row-major order, as [H * W, h, w, 3]."""
    patches = view_as_patches(image, shape, gap)
    return patches.reshape(-1, *patches.shape[2:])
