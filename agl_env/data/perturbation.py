"""Perturbations: cues and patches that are shifted, rotated, scaled and recoloured.

Nothing is padded. Any fill, mirrored or constant, can be recognized in a cue and would show that
the goal lies on the border; moving such a cue inward would make those goals easier to find. So
the lattice shrinks toward the image's centre until every possible footprint lies on real pixels,
and all cells draw their poses from one distribution.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self, cast

import numpy as np
from PIL import Image

from agl_env import store
from agl_env.data import oblique
from agl_env.data.scene import ImageSource, Scene, view_as_patches
from agl_env.errors import AGLError, build_name_error

RENDERER_VERSION = 1  # for cache keys: increment it when a perturbed image would get other pixels
TERM_RANGES = {
    "shift": (0, 0.5),
    "rotation": (0, 180),
    "scale": (1, 4),
    "position": (0, 0.5),
    "photometric": (0, 0.9),
}
DRONE_REACH = 2.2  # cells from the centre of a drone view to its farthest corner, at most


@dataclass(frozen=True)
class Perturbation:
    """The limits of uniform draws. It is false if it changes nothing, and `str` inverts `parse`.

    Attributes:
        shift: Offset of the cue's centre on each axis, in cells.
        rotation: Rotation of the cue either way, in degrees.
        scale: The cue's footprint is log-uniform from 1 / scale to scale cells.
        position: Offset of each patch's centre on each axis, in cells.
        photometric: Gain, gamma and the red and blue gains each lie within 1 +- photometric,
            separately for the cue and for each patch.
    """

    shift: float = 0.0
    rotation: float = 0.0
    scale: float = 1.0
    position: float = 0.0
    photometric: float = 0.0

    def __post_init__(self) -> None:
        for name, (low, high) in TERM_RANGES.items():
            value = getattr(self, name)
            if not low <= value <= high:
                raise AGLError(f"perturbation {name} must be in [{low}, {high}], got {value!r}")

    @classmethod
    def parse(cls, text: str | Self) -> Self:
        """Parse `none`, `field`, `shift=0.1,rotation=30` or `field,rotation=0`.

        Raises:
            AGLError: If a term is unknown, repeated, not a number or out of range.
        """
        if isinstance(text, cls):
            return text
        if not isinstance(text, str):
            raise AGLError(f"perturbation must be none, field or name=value terms, got {text!r}")
        terms = [term.strip() for term in text.split(",")]
        has_preset = terms[0] in PRESETS
        base = PRESETS[terms.pop(0)] if has_preset else NONE
        values: dict[str, float] = {}
        for term in terms:
            name, _, number = map(str.strip, term.partition("="))
            if name not in TERM_RANGES:
                presets = () if has_preset or values else PRESETS  # a preset must come first
                raise build_name_error("perturbation term", name, [*presets, *TERM_RANGES])
            if name in values:
                raise AGLError(f"perturbation {text!r} sets {name} twice; set it once")
            try:
                values[name] = float(number)
            except ValueError:
                example = f"{name}={getattr(FIELD, name):g}"
                raise AGLError(
                    f"perturbation {name} must be a number, as in {example}, got {term!r}"
                ) from None
        return cls(**vars(base) | values)

    def __str__(self) -> str:
        for name, preset in PRESETS.items():
            if self == preset:
                return name
        changed = (field.name for field in fields(self) if vars(self)[field.name] != field.default)
        return ",".join(f"{name}={vars(self)[name]:.12g}" for name in changed)

    def __bool__(self) -> bool:
        return self != NONE

    def restrict_to_cue(self, kind: str) -> Self:
        """Drop the cue's geometric terms for a kind of cue that is not rendered from the scene."""
        if kind in ("aerial", "drone"):
            return self
        return replace(self, shift=0.0, rotation=0.0, scale=1.0)

    def compute_margin(self, aspect_ratio: float = 1.0) -> float:
        """Return how many cells a footprint can extend beyond its cell along one axis.

        Args:
            aspect_ratio: A cell's length across that axis, divided by its length along it.
        """
        angle = min(math.radians(self.rotation), math.atan(aspect_ratio))
        extent = self.scale * (math.cos(angle) + aspect_ratio * math.sin(angle))
        return max(self.shift + (extent - 1) / 2, self.position)


NONE = Perturbation()
FIELD = Perturbation(shift=0.25, rotation=180.0, scale=1.25, position=0.05, photometric=0.2)
PRESETS = {"none": NONE, "field": FIELD}


class Distortions(NamedTuple):
    """What was drawn for each of N images."""

    offset: np.ndarray  # [N, 2]: x to the east and y to the south of the cell's centre, in cells
    heading: np.ndarray  # [N]: direction of the image's top, in degrees clockwise from north
    scale: np.ndarray  # [N]: side of the footprint, in cells
    colour: np.ndarray  # [N, 4]: gain, gamma, red gain, blue gain


def draw_distortions(scene: Scene, layer: str, perturbation: Perturbation) -> Distortions:
    """Draw the distortions of one layer. They depend on the scene's content alone.

    Args:
        scene: The scene.
        layer: "search" for the patches, or a kind of cue.
        perturbation: The limits. Every perturbation scales the same uniform draws.

    Returns:
        A row for each lattice cell, or for each cue of the kinds "ground" and "text".
    """
    count = len(scene.cues[layer]) if layer in ("ground", "text") else math.prod(scene.shape)
    source = scene.search if layer == "search" else scene.aerial_image
    seed = int(store.compute_digest("perturbation", layer, source.digest()), 16)
    draws = np.random.default_rng(seed).uniform(-1, 1, (count, 8))
    limits = Perturbation(shift=perturbation.position) if layer == "search" else perturbation
    return Distortions(
        offset=limits.shift * draws[:, :2],
        heading=limits.rotation * draws[:, 2],
        scale=limits.scale ** draws[:, 3],
        colour=1 + perturbation.photometric * draws[:, 4:],
    )


def compute_lattice_window(
    image_shape: tuple[int, ...], shape: tuple[int, int], perturbation: Perturbation
) -> tuple[slice, slice]:
    """Return the pixel rows and columns that the lattice covers under `perturbation`.

    Args:
        image_shape: Height and width of the image, in pixels.
        shape: Rows and columns of the lattice.
        perturbation: Without geometric terms, the window is the unperturbed lattice's.
    """
    size, counts = np.array(image_shape[:2]), np.array(shape)
    cell = size / counts
    margins = np.array([perturbation.compute_margin(ratio) for ratio in cell[::-1] / cell])
    if margins.any():  # one spare pixel absorbs the rounding of the corner
        zoom = ((size - 1) / ((counts + 2 * margins) * cell)).min()
        extent = (cell * zoom).astype(int) * counts
        top, left = (size - extent) // 2
    else:
        extent, top, left = size // counts * counts, 0, 0
    return slice(int(top), int(top + extent[0])), slice(int(left), int(left + extent[1]))


def render_layer(scene: Scene, layer: str, perturbation: Perturbation) -> np.ndarray | list:
    """Render the patches or the cues of a scene.

    Args:
        scene: A scene with pixels.
        layer: "search" for the patches, or a kind of cue.
        perturbation: Already restricted to the task's kind of cue, and the same for both layers.

    Returns:
        For "search" and "aerial", uint8 [H * W, h, w, 3]: every cell. For "drone", the same for
        the cells that may be goals. For "ground" and "text", a list with an item for each cue.

    Raises:
        AGLError: If the patches would be too small.
    """
    if layer == "text":
        return [cue.content for cue in scene.cues[layer]]
    distortions = draw_distortions(scene, layer, perturbation)
    if layer == "ground":
        pairs = zip(scene.cues[layer], distortions.colour, strict=True)
        return [
            recolour_image(cast(ImageSource, cue.content).read(), colour) for cue, colour in pairs
        ]

    image = (scene.search if layer == "search" else scene.aerial_image).read()
    rows, columns = compute_lattice_window(image.shape, scene.shape, perturbation)
    patch_shape = view_as_patches(image[rows, columns], scene.shape, scene.gap).shape[2:4]
    cell_size = np.array(image[rows, columns].shape[1::-1]) // scene.shape[::-1]
    cells = np.indices(scene.shape)[::-1].reshape(2, -1).T
    centres = (columns.start, rows.start) + (cells + 0.5 + distortions.offset) * cell_size
    if layer == "drone":
        indices = scene.get_cue_cells(layer)
        views = _render_drone_views(scene, image, centres, cell_size, distortions)
    else:
        indices, source = range(len(cells)), Image.fromarray(image)
        poses = zip(centres, distortions.heading, distortions.scale, strict=True)
        views = [render_footprint(source, patch_shape, *pose) for pose in poses]
    pairs = zip(views, indices, strict=True)
    return np.stack([recolour_image(view, distortions.colour[index]) for view, index in pairs])


def render_footprint(
    image: Image.Image, shape: tuple[int, ...], centre: np.ndarray, heading: float, scale: float
) -> np.ndarray:
    """Resample a rotated rectangle of `image`.

    Args:
        image: RGB.
        shape: Height and width of the result.
        centre: The rectangle's x and y, in pixels.
        heading: Direction of the result's top, in degrees clockwise from the image's.
        scale: Pixels of `image` for each pixel of the result.

    Returns:
        uint8 [*shape, 3], black beyond the image.
    """
    factor = math.ceil(scale / 1.5)  # supersampling, against aliasing in a wide footprint
    size = factor * np.array(shape[::-1])
    cos, sin = math.cos(math.radians(heading)), math.sin(math.radians(heading))
    linear = scale / factor * np.array([[cos, -sin], [sin, cos]])
    coefficients = np.c_[linear, centre - linear @ size / 2].ravel().tolist()
    method = Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    return np.asarray(image.transform(tuple(size.tolist()), *method).reduce(factor))


def _render_drone_views(
    scene: Scene,
    image: np.ndarray,
    centres: np.ndarray,
    cell_size: np.ndarray,
    distortions: Distortions,
) -> list[np.ndarray]:
    """A view reaches too far for any margin, so it sees mirrored ground, as an unperturbed one."""
    radius = math.ceil(DRONE_REACH * distortions.scale.max())
    side = 2 * radius + 1  # cells of a neighbourhood that has the view's target in its centre cell
    width, height = side * cell_size
    padded = np.pad(image, [(height // 2,) * 2, (width // 2,) * 2, (0, 0)], "symmetric")
    poses, views = oblique.generate_poses(scene.aerial_image.digest(), len(centres)), []
    for cell in scene.get_cue_cells("drone"):
        heading, pitch, _, distance = poses[cell]
        pose = oblique.Pose.looking(
            heading + distortions.heading[cell], pitch, distance * distortions.scale[cell]
        )
        left, top = centres[cell].astype(int)
        ground = padded[top : top + height, left : left + width]
        views.append(oblique.render_view(ground, (side, side), side**2 // 2, pose))
    return views


def recolour_image(image: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Apply `colour` (gain, gamma, red gain, blue gain) to uint8 [h, w, 3]."""
    gain, gamma, red, blue = colour
    levels = np.outer([red, 1, blue], 255 * gain * np.linspace(0, 1, 256) ** gamma)
    return np.asarray(Image.fromarray(image).point(levels.round().clip(0, 255).ravel().tolist()))
