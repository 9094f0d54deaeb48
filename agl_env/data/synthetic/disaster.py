"""Flood, fire and earthquake effects on a canvas."""

import numpy as np

from agl_env.data.synthetic.canvas import Canvas, LandCover, scale_colour
from agl_env.data.synthetic.noise import FieldSampler, compute_coverage, get_speckle_texture


def apply_disaster(
    sampler: FieldSampler, canvas: Canvas, water: np.ndarray, strength: np.ndarray
) -> None:
    """Apply one random disaster, and the colour shift of another acquisition date.

    Args:
        sampler: The sampler of the canvas's window.
        canvas: Modified in place.
        water: [side, side], signed distance in px, positive inside rivers and lakes.
        strength: [side, side], each building's resistance in [0, 1), and 1 outside buildings.
    """
    kind = sampler.rng.integers(3)
    speckle = sampler.sample_texture(get_speckle_texture())
    intensity = sampler.sample_field(150, 600) + sampler.sample_field(15, 90, 0.2)
    if kind == 0:
        _apply_flood(canvas, intensity + np.maximum(water, -70) / 45 + 1.1, water, speckle)
    elif kind == 1:
        _apply_fire(sampler, canvas, np.minimum(intensity * 5 + 0.5, -water), strength, speckle)
    else:
        _apply_earthquake(sampler, canvas, intensity, water, strength, speckle)
    gain = sampler.sample_uniform(0.86, 1.08) * sampler.rng.uniform(0.94, 1.06, 3)
    canvas.colour *= gain.astype(np.float32)[:, None, None]
    canvas.colour += sampler.sample_uniform(0, 14)


def _apply_flood(canvas: Canvas, level: np.ndarray, water: np.ndarray, speckle: np.ndarray) -> None:
    """Submerge everything but roofs and tall trees in muddy water."""
    canvas.colour *= 1 - 0.18 * compute_coverage(level * 4 + 1)  # wet ground is darker
    depth = np.maximum(level * 9, water)
    submerged = compute_coverage(np.minimum(depth, 3.2) - canvas.height * 0.75 - 0.5)
    mud = scale_colour((138, 120, 90), 1 - 0.05 * np.minimum(level, 2) + 0.008 * speckle)
    canvas.blend_layer(submerged * 0.93, mud)
    canvas.height *= 1 - submerged


def _apply_fire(
    sampler: FieldSampler,
    canvas: Canvas,
    heat: np.ndarray,
    strength: np.ndarray,
    speckle: np.ndarray,
) -> None:
    """Add a burn scar with a scorched border, destroyed buildings and smoke."""
    is_flammable = canvas.cover < LandCover.HOUSE.value
    grey = canvas.colour.mean(0)
    canvas.blend_layer(
        compute_coverage(heat / 2 + 0.5) * is_flammable * 0.75,
        scale_colour((1.35, 0.98, 0.66), grey),
    )
    canvas.blend_layer(
        compute_coverage(heat / 1.5 - 0.5) * is_flammable,
        scale_colour((1.06, 0.97, 0.92), 26 + grey * 0.3 + 5 * speckle),
    )
    canvas.height *= 1 - 0.7 * compute_coverage(heat - 1) * is_flammable
    _collapse_buildings(canvas, (heat > 0) & (strength < 0.75), (112, 106, 102), speckle)
    smoke = sampler.sample_field(70, 400, 0.2) + np.minimum(heat, 2) * 0.02 - 0.08
    canvas.blend_layer(np.clip(smoke, 0, 0.5), (176, 176, 182))


def _apply_earthquake(
    sampler: FieldSampler,
    canvas: Canvas,
    intensity: np.ndarray,
    water: np.ndarray,
    strength: np.ndarray,
    speckle: np.ndarray,
) -> None:
    """Add collapsed buildings, landslides and dust."""
    is_collapsed = strength < np.clip(0.65 + 0.3 * intensity, 0, 0.99)
    _collapse_buildings(canvas, is_collapsed, (158, 146, 132), speckle)
    instability = sampler.sample_field(45, 200) + 0.6 * intensity - 1.55
    landslide = compute_coverage(instability * 5 + 0.3 * speckle) * compute_coverage(-water)
    canvas.blend_layer(landslide, scale_colour((146, 128, 102), 1 + 0.09 * speckle))
    canvas.height *= 1 - landslide
    canvas.blend_layer(np.clip(0.1 + 0.09 * intensity, 0, 0.3), (176, 164, 146))


def _collapse_buildings(
    canvas: Canvas, mask: np.ndarray, colour: tuple[int, int, int], speckle: np.ndarray
) -> None:
    """Replace the buildings in `mask` with rubble, dilated by one pixel."""
    canvas.height *= ~mask
    for axis in (0, 1):
        mask = mask | np.roll(mask, 1, axis) | np.roll(mask, -1, axis)
    canvas.blend_layer(
        mask * compute_coverage(0.35 + 0.3 * abs(speckle)), scale_colour(colour, 1 + 0.24 * speckle)
    )
