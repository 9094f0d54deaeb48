from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agl_env import AGLError
from agl_env.data.perturbation import (
    FIELD,
    NONE,
    Perturbation,
    compute_lattice_window,
    draw_distortions,
    render_layer,
)
from agl_env.data.scene import ArrayImage, Cue, Scene, extract_patches

GEOMETRY = replace(FIELD, photometric=0.0)
perturbations = st.builds(
    Perturbation,
    shift=st.sampled_from([0, 0.1, 0.5]),
    rotation=st.sampled_from([0, 12.5, 45, 180]),
    scale=st.sampled_from([1, 1.25, 2.5]),
    position=st.sampled_from([0, 0.05, 0.3]),
)


def make_coordinate_scene(height=250, width=250, shape=(5, 5), **fields):
    """Red is the pixel's column, green its row, and blue is 200."""
    y, x = np.indices((height, width))
    image = np.stack([x, y, np.full_like(x, 200)], -1).astype(np.uint8)
    return Scene("coordinates", shape, ArrayImage(image), **fields)


def make_noise_scene(seed=0, **fields):
    image = np.random.default_rng(seed).integers(256, size=(203, 161, 3), dtype=np.uint8)
    return Scene("noise", (5, 4), ArrayImage(image), **fields)


def fit_poses(images):
    """Return the centre, heading, scale and residual of the similarity that each image shows."""
    y, x = np.indices(images.shape[1:3]) - (np.array(images.shape[1:3])[:, None, None] - 1) / 2
    design = np.c_[np.ones(x.size), (x + 1j * y).ravel()]
    # Add 0.5 for a pixel's centre, and 0.5 because Pillow truncates interpolated values.
    points = (images[..., 0] + 1j * images[..., 1] + (1 + 1j)).reshape(len(images), -1).T
    solution = np.linalg.lstsq(design, points)[0]
    residual = np.abs(design @ solution - points).max(0)
    return solution[0], np.angle(solution[1], deg=True), np.abs(solution[1]), residual


@pytest.mark.parametrize(
    ("text", "expected", "canonical"),
    [
        ("none", Perturbation(), "none"),
        ("shift=0", Perturbation(), "none"),
        ("field", Perturbation(0.25, 180, 1.25, 0.05, 0.2), "field"),
        (" rotation = 30.0, shift=.1", Perturbation(0.1, 30), "shift=0.1,rotation=30"),
        (
            "field,rotation=0,position=0",
            Perturbation(0.25, 0, 1.25, 0, 0.2),
            "shift=0.25,scale=1.25,photometric=0.2",
        ),
    ],
)
def test_parse_accepts_presets_and_terms(text, expected, canonical):
    assert Perturbation.parse(text) == Perturbation.parse(expected) == expected
    assert str(expected) == canonical
    assert bool(expected) == (canonical != "none")


@given(perturbations)
def test_parse_inverts_str(perturbation):
    assert Perturbation.parse(str(perturbation)) == perturbation


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("feild", "field"),
        ("", "unknown perturbation term"),
        ("shift=0.1,field", "unknown perturbation term 'field'"),
        ("rotate=30", "rotation"),
        ("shift", "shift must be a number, as in shift=0.25"),
        ("shift=0.1,shift=0.2", "sets shift twice"),
        ("shift=0.6", r"shift must be in \[0, 0.5\], got 0.6"),
        ("scale=0.8", r"scale must be in \[1, 4\], got 0.8"),
        ("rotation=nan", "rotation must be in"),
        (0.1, "must be none, field or name=value terms, got 0.1"),
    ],
)
def test_parse_names_the_invalid_term(text, message):
    with pytest.raises(AGLError, match=message):
        Perturbation.parse(text)


@pytest.mark.parametrize("gap", [0, 0.2])
@pytest.mark.parametrize("layer", ["search", "aerial"])
def test_no_perturbation_renders_the_exact_patches(layer, gap):
    scene = make_noise_scene(gap=gap)
    expected = extract_patches(scene.search.read(), scene.shape, gap)
    np.testing.assert_array_equal(render_layer(scene, layer, NONE), expected)


def test_no_perturbation_renders_the_unperturbed_drone_views():
    scene = make_coordinate_scene(goals=(0, 12, 19))
    difference = render_layer(scene, "drone", NONE).astype(int) - scene.render_drone_views()
    assert np.abs(difference).max() <= 1


@pytest.mark.parametrize("layer", ["search", "aerial"])
def test_images_show_the_drawn_poses(layer):
    scene = make_coordinate_scene()
    rows, columns = compute_lattice_window((250, 250), scene.shape, GEOMETRY)
    assert (rows, columns) == (slice(27, 222), slice(27, 222))  # 5 cells of 39 px
    drawn = draw_distortions(scene, layer, GEOMETRY)
    centre, heading, scale, _ = fit_poses(render_layer(scene, layer, GEOMETRY))
    row, column = np.divmod(np.arange(25), 5)
    expected = (27 + 39 * (np.c_[column, row] + 0.5 + drawn.offset)) @ [1, 1j]
    np.testing.assert_allclose(centre, expected, atol=0.75)
    np.testing.assert_allclose(heading, drawn.heading, atol=0.5)
    np.testing.assert_allclose(scale, drawn.scale, atol=0.01)


def test_drone_views_follow_the_shift():
    scene, perturbation = make_coordinate_scene(), Perturbation(shift=0.5)
    rows, _ = compute_lattice_window((250, 250), scene.shape, perturbation)
    offset = draw_distortions(scene, "drone", perturbation).offset[12]
    view = render_layer(scene, "drone", perturbation)[12]
    expected = rows.start + len(view) * (2.5 + offset)
    np.testing.assert_allclose(view[len(view) // 2, len(view) // 2, :2], expected, atol=2)


def test_draws_are_uniform_within_the_limits():
    scene = make_coordinate_scene(shape=(60, 60))
    cue, patch = (draw_distortions(scene, layer, FIELD) for layer in ("aerial", "search"))
    unit_draws = np.c_[
        cue.offset / 0.25,
        cue.heading / 180,
        np.log(cue.scale) / np.log(1.25),
        (cue.colour - 1) / 0.2,
        patch.offset / 0.05,
        (patch.colour - 1) / 0.2,
    ]
    quantiles = np.quantile(unit_draws, [0, 0.25, 0.5, 0.75, 1], axis=0).T
    assert np.abs(quantiles - [-1, -0.5, 0, 0.5, 1]).max() < 0.06
    assert np.abs(unit_draws).max() <= 1
    assert np.abs(np.corrcoef(unit_draws.T) - np.eye(14)).max() < 0.07
    assert not patch.heading.any()
    assert (patch.scale == 1).all()


@given(perturbations, st.sampled_from([(250, 250), (150, 255), (241, 187)]))
def test_no_image_contains_padding(perturbation, size):
    scene = make_coordinate_scene(*size, shape=(3, 4))
    for layer in ("search", "aerial"):
        images = render_layer(scene, layer, perturbation)
        assert (images[..., 2] >= 199).all()  # no constant fill
        assert fit_poses(images)[3].max() < 1.5  # no mirrored or repeated pixels


@given(perturbations, st.sampled_from([(500, 500), (300, 800)]))
def test_the_window_leaves_room_for_the_most_extreme_pose(perturbation, size):
    window = compute_lattice_window(size, (5, 5), perturbation)
    height, width = ((part.stop - part.start) / 5 for part in window)
    turns = np.exp(1j * np.radians(np.linspace(-1, 1, 721) * perturbation.rotation))
    corners = perturbation.scale * turns * (width + 1j * height) / 2
    reaches = np.abs(corners.imag).max(), np.abs(corners.real).max()
    for part, side, cell, reach in zip(window, size, (height, width), reaches, strict=True):
        room = min(part.start, side - part.stop) + cell / 2
        assert reach + perturbation.shift * cell <= room + 1e-6


def test_rendering_depends_on_content_alone():
    cues = render_layer(make_noise_scene(), "aerial", FIELD)
    renamed = replace(make_noise_scene(), id="another")
    np.testing.assert_array_equal(render_layer(renamed, "aerial", FIELD), cues)
    first, second = (draw_distortions(make_noise_scene(seed), "aerial", FIELD) for seed in (0, 1))
    assert (first.heading != second.heading).all()


def test_cues_come_from_the_before_layer():
    scene = make_noise_scene(before=ArrayImage(np.full((100, 80, 3), 90, np.uint8)))
    assert np.abs(render_layer(scene, "aerial", GEOMETRY).astype(int) - 90).max() <= 1
    assert render_layer(scene, "search", GEOMETRY).std() > 30


def test_photometric_applies_gain_gamma_and_white_balance():
    grey = ArrayImage(np.full((50, 50, 3), 100, np.uint8))
    scene = Scene("grey", (5, 5), grey, cues={"ground": [Cue(3, grey)]})
    perturbation = Perturbation(photometric=0.2)
    for layer in ("search", "aerial", "ground"):
        gain, gamma, red, blue = draw_distortions(scene, layer, perturbation).colour.T
        expected = (255 * gain * (100 / 255) ** gamma)[:, None] * np.c_[red, red**0, blue]
        actual = np.asarray(render_layer(scene, layer, perturbation))[:, 0, 0]
        np.testing.assert_allclose(actual, expected, atol=0.5)


def test_photos_and_captions_keep_only_the_terms_that_apply_to_them():
    assert FIELD.restrict_to_cue("aerial") == FIELD.restrict_to_cue("drone") == FIELD
    assert FIELD.restrict_to_cue("ground") == Perturbation(position=0.05, photometric=0.2)
    scene = make_noise_scene(cues={"text": [Cue(3, "a pond")]})
    assert render_layer(scene, "text", FIELD.restrict_to_cue("text")) == ["a pond"]


def test_patches_that_the_margin_makes_too_small_are_refused():
    with pytest.raises(AGLError, match="4 px"):
        render_layer(make_coordinate_scene(22, 22), "search", FIELD)
