"""Perturbations and mixed cue kinds in feature tables, training views and environments."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

import toys
from agl_env import AGLError
from agl_env.core.feature_tables import FeatureTables, load_scenes
from agl_env.data.augmentation import augment_scenes, create_validation_views, perturb_scene
from agl_env.data.layers import get_layer
from agl_env.data.perturbation import FIELD, render_layer
from agl_env.data.scene import ArrayImage, Scene
from agl_env.envs import rendering
from agl_env.features.extractor import FeatureExtractor


class NoiseDataset:
    name = "noise"

    def scenes(self, split, grid):
        images = np.random.default_rng(0).integers(256, size=(2, 72, 72, 3), dtype=np.uint8)
        return [Scene(f"noise-{i}", (3, 3), ArrayImage(image)) for i, image in enumerate(images)]


class MeanMatcher:
    """Evidence: the cue's mean, the patch's mean, and the width of the cue's description."""

    takes, fingerprint = ("aerial", "drone"), "toy-mean"

    def describe(self, items, kind):
        return np.float32([[item.mean()] * (2 if kind == "drone" else 1) for item in items])

    def compare(self, cue, patch, kind):
        return torch.stack([cue[:, 0], patch[:, 0], cue[:, 0] * 0 + cue.shape[1]], 1)


SCENES = NoiseDataset().scenes("all", 3)


def build_tables(scenes, kind="aerial"):
    extractor = FeatureExtractor.build_feature_extractor(None, None, MeanMatcher(), 8)
    return FeatureTables(scenes, 3, kind, extractor)


def make_env(**options):
    return gym.make(toys.ENV_ID, dataset=NoiseDataset(), grid=3, encoder=None, **options)


def test_unperturbed_cache_keys_are_unchanged_and_perturbed_ones_are_distinct():
    def list_keys(scene):
        return [get_layer(scene, n).compute_cache_key() for n in ("search", "aerial", "drone")]

    plain, *perturbed = (
        load_scenes(NoiseDataset(), "all", 3, "aerial", 0.0, each)[0]
        for each in ("shift=0", "field", "shift=0.1", "shift=0.2")
    )
    assert list_keys(plain) == list_keys(SCENES[0])
    keys = [key for scene in perturbed for key in list_keys(scene)]
    assert len(set(keys) - set(list_keys(plain))) == 9


@pytest.mark.parametrize("goals", [None, (2, 7)])
def test_tables_and_rendering_hold_the_perturbed_cue(goals):
    scene = perturb_scene(replace(SCENES[0], goals=goals), "field", "aerial")
    cues, patches = (render_layer(scene, name, FIELD) for name in ("aerial", "search"))
    tables = build_tables([scene])
    evidence = tables.evidence_table
    assert evidence[:, 0, 0] == pytest.approx(cues.mean((1, 2, 3))[tables.goal])
    assert evidence[0, :, 1] == pytest.approx(patches.mean((1, 2, 3)))
    assert np.array_equal(rendering.render_cue(scene, "aerial", 1), cues[tables.goal[1]])


def test_rendered_window_shows_the_shrunken_lattice():
    image = np.pad(np.full((60, 60, 3), 200, np.uint8), [(6, 6), (6, 6), (0, 0)])
    scene = Scene("framed", (3, 3), ArrayImage(image))
    assert rendering.render_window(scene, 0, 3).min() == 0
    assert rendering.render_window(perturb_scene(scene, "field", "aerial"), 0, 3).min() == 200


def test_environment_cue_equals_the_goal_patch_only_without_a_perturbation():
    for perturbation, is_equal in [("none", True), ("rotation=90", False)]:
        env = make_env(perturbation=perturbation)
        env.reset(options={"scene": 0, "start": 0, "goal": 1})
        observation = env.step(1)[0]
        assert np.array_equal(observation["cue"], observation["patch"]) == is_equal


def test_invalid_perturbation_is_refused():
    with pytest.raises(AGLError, match="did you mean 'field'"):
        make_env(perturbation="feild")


def test_imported_features_cannot_be_perturbed():
    with pytest.raises(AGLError, match="perturbation 'field' requires imagery"):
        perturb_scene(replace(SCENES[0], features=lambda name: None), "field", "aerial")


def test_text_cues_keep_their_cache_key_and_the_lattice_ignores_cue_geometry():
    scene = toys.make_photo_scene(0)
    perturbed = perturb_scene(scene, "field", "text")
    assert str(perturbed.perturbation) == "position=0.05,photometric=0.2"
    assert len({get_layer(s, "text").compute_cache_key() for s in (scene, perturbed)}) == 1


def list_conditions(views):
    return [(view.gap, str(view.perturbation or "none"), view.cue_kind) for view in views]


def test_views_cycle_through_gaps_perturbations_and_cue_kinds():
    cycles = [0.0], ["none", "field"], ["aerial", "aerial", "drone", "aerial"]
    plain, field, drone = (0, "none", None), (0, "field", None), (0, "none", "drone")
    views = augment_scenes(SCENES[:1], 5, "aerial", *cycles)
    assert list_conditions(views) == [plain, field, drone, field, plain]
    views = create_validation_views(SCENES[:1], "aerial", *cycles)
    assert list_conditions(views) == [field, plain, drone]


def test_views_cannot_mix_ground_cues():
    with pytest.raises(AGLError, match="only aerial and drone cues, got aerial, ground"):
        augment_scenes(SCENES, 2, "aerial", cue_kinds=["ground"])


def test_mixed_tables_equal_the_tables_of_each_view():
    views = augment_scenes(SCENES, 3, "aerial", (), ["none", "field"], ["drone", "aerial", "drone"])
    mixed = build_tables(views)
    parts = [build_tables([replace(v, cue_kind=None)], v.cue_kind or "aerial") for v in views]
    assert np.array_equal(mixed.evidence_table, np.concatenate([p.evidence_table for p in parts]))
    assert np.array_equal(mixed.cues[mixed.cue], np.concatenate([p.cues[p.cue] for p in parts]))


def test_controls_of_mixed_tables_replace_only_the_cue_or_the_patches():
    views = augment_scenes(SCENES, 2, "aerial", (), ["field"], ["drone", "aerial"])
    tables = build_tables(views).to(toys.CPU)
    for control, kept_column in [("wrong-cue", 1), ("wrong-scene", 0)]:
        is_equal = tables.apply_control(control).evidence_table == tables.evidence_table
        assert is_equal[..., kept_column].all()
        assert not is_equal[..., 1 - kept_column].any()


def test_a_cycle_that_is_longer_than_the_view_count_continues_across_scenes():
    cycle, scenes = ("none", "field", "shift=0.1"), [SCENES[0]] * 3
    for views in (
        augment_scenes(scenes, 2, "aerial", perturbations=cycle),
        create_validation_views(scenes, "aerial", perturbations=cycle, max_count=2),
    ):
        assert sorted(str(view.perturbation or "none") for view in views) == sorted(2 * cycle)
