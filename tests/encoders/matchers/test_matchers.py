"""The evidence of each matcher, and the training of the learned one."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import toys
from agl_encoders.matchers.learned import LearnedMatcher
from agl_encoders.matchers.offsets import (
    CLASS_COUNT,
    CLASSES_PER_ACTION,
    build_class_table,
    compute_information_gain,
)
from agl_encoders.matchers.texture import TextureMatcher
from agl_env import store
from agl_env.core.feature_tables import FeatureTables
from agl_env.core.grid import get_grid
from agl_env.data.scene import ArrayImage, Cue, Scene, extract_patches
from agl_env.errors import AGLError
from agl_env.features.extractor import FeatureExtractor
from agl_env.training.stage import TrainingStage
from agl_env.training.weights import save_weights

build_feature_extractor = FeatureExtractor.build_feature_extractor
GRID = get_grid(5)
CELLS, ACTIONS = np.nonzero(GRID.legal)
ADJACENT_CELLS = GRID.moves[CELLS, ACTIONS]


def make_smooth_image(seed, cell_height=32, cell_width=32):
    """Blurred noise, 5x5 cells large."""
    noise = np.random.default_rng(seed).normal(size=(5 * cell_height, 5 * cell_width, 3))
    smooth = gaussian_filter(noise, (cell_height / 14, cell_width / 14, 0))
    return (120 + 35 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


def make_scenes(seeds):
    return [Scene(str(seed), (5, 5), ArrayImage(make_smooth_image(seed))) for seed in seeds]


def compute_evidence(matcher, image, gap=0.0):
    """[goal, cell, E]"""
    rows = torch.from_numpy(matcher.describe(extract_patches(image, (5, 5), gap), "aerial"))
    with torch.no_grad():
        evidence = matcher.compare(rows.repeat_interleave(25, 0), rows.repeat(25, 1), "aerial")
    return evidence.view(25, 25, -1)


def compute_neighbour_accuracy(scores):
    """How often `scores` [goal, cell, action] is highest for the cell that the action leads to."""
    scores = scores.masked_fill(torch.eye(25, dtype=bool)[..., None], -torch.inf)
    return (scores.argmax(0)[CELLS, ACTIONS].numpy() == ADJACENT_CELLS).mean()


@pytest.fixture(scope="module")
def learned():
    torch.manual_seed(0)
    matcher = LearnedMatcher(steps=40)
    matcher.fit(make_scenes(range(8)), make_scenes([8]), "aerial", TrainingStage())
    return matcher


def test_cosine_evidence_is_the_cosine_of_the_encoders_vectors():
    tables = toys.make_simulator(2, matcher="cosine").tables
    target = np.flatnonzero((tables.targets.scene == 1) & (tables.goal == 7))  # colour (1, 1, 2)
    evidence = tables.get_evidence(target, np.array([10]))  # colour (1, 2, 0)
    assert evidence[0, 0] == pytest.approx(3 / 30**0.5)


def test_cosine_uses_the_cache_key_of_each_kinds_encoder():
    matcher = build_feature_extractor("texture", toys.ColourEncoder(), "cosine").matcher
    assert matcher.fingerprint_of("aerial") == "texture-1"
    assert matcher.fingerprint_of("text") == "toy-colour"
    assert matcher.describe(["1 2 3"], "text").tolist() == [[1, 2, 3]]


def test_cosine_adds_no_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path))
    encoder, text_encoder = toys.ColourEncoder(), toys.ColourEncoder()
    text_encoder.space, text_encoder.fingerprint = encoder.space, "toy-text"
    extractor = build_feature_extractor(encoder, text_encoder, "cosine")
    FeatureTables([toys.make_photo_scene(0)], 5, "text", extractor)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2  # the patches, and the caption


def test_cosine_takes_only_cues_in_the_space_of_its_patches():
    matcher = build_feature_extractor("texture", matcher="cosine").matcher
    assert matcher.takes == {"aerial", "ground", "drone"}


@pytest.mark.parametrize("cell_size", [(32, 32), (60, 90), (300, 200)])
def test_texture_correlates_facing_edges_at_any_cell_size(cell_size):
    evidence = compute_evidence(TextureMatcher(), make_smooth_image(0, *cell_size))
    assert compute_neighbour_accuracy(evidence[..., :20:5]) > 0.97


@pytest.mark.parametrize("cell_size", [(32, 32), (100, 75)])
@pytest.mark.parametrize(("gap", "min_accuracy"), [(0.0, 0.95), (0.1, 0.3)])  # chance is 1/24
def test_learned_finds_neighbours_in_unseen_scenes(learned, cell_size, gap, min_accuracy):
    evidence = compute_evidence(learned, make_smooth_image(20, *cell_size), gap)
    adjacency_logits = evidence[..., :CLASS_COUNT:CLASSES_PER_ACTION]
    assert compute_neighbour_accuracy(adjacency_logits) > min_accuracy


def test_learned_logits_are_equivariant_to_rotation(learned):
    image = make_smooth_image(21, 48, 48)
    cells = np.rot90(np.arange(25).reshape(5, 5)).ravel()
    expected = compute_evidence(learned, image)[cells][:, cells, :CLASS_COUNT]
    rotated = compute_evidence(learned, np.rot90(image))[..., :CLASS_COUNT]
    assert torch.allclose(rotated.roll(CLASSES_PER_ACTION, -1), expected, atol=0.05)


@pytest.mark.parametrize("cell_size", [4, 9, 64])
def test_evidence_is_finite_on_blank_and_tiny_patches(learned, cell_size):
    image = np.zeros((5 * cell_size, 5 * cell_size, 3), np.uint8)
    image[: 2 * cell_size] = 255
    for matcher in (learned, TextureMatcher()):
        assert compute_evidence(matcher, image).isfinite().all()


def test_a_description_does_not_depend_on_its_batch(learned):
    patches = extract_patches(make_smooth_image(22), (5, 5))
    single, batched = (learned.describe(items, "aerial") for items in (patches[:1], patches))
    np.testing.assert_allclose(single[0], batched[0], rtol=2e-3, atol=1e-3)


def test_an_adjacent_goal_has_the_first_class_of_its_action():
    classes = build_class_table(5)[ADJACENT_CELLS, CELLS].numpy()
    assert (classes == ACTIONS * CLASSES_PER_ACTION).all()


def test_information_gain_is_0_for_uniform_logits():
    gain = compute_information_gain(torch.zeros(25, 25, CLASS_COUNT), build_class_table(5))
    assert gain == pytest.approx(0, abs=1e-6)


def test_information_gain_is_the_class_entropy_for_perfect_logits():
    classes = build_class_table(5)
    logits = 50.0 * (classes[..., None] == torch.arange(CLASS_COUNT))
    class_sizes = (classes[:, None] == classes).sum(1)[classes >= 0]
    expected = np.log(24 / class_sizes.numpy()).mean()
    assert compute_information_gain(logits, classes) == pytest.approx(expected, abs=1e-4)


def test_a_resumed_fit_equals_an_uninterrupted_one(tmp_path):
    def fit_matcher(**stage_arguments):
        torch.manual_seed(0)
        matcher, stage = LearnedMatcher(steps=3), TrainingStage(**stage_arguments)
        matcher.fit(make_scenes(range(2)), make_scenes([2]), "aerial", stage)
        return matcher.fingerprint

    def interrupt_at_step_2(name, step, scalars):
        if step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_matcher(checkpoint_directory=tmp_path, logger=interrupt_at_step_2)
    assert fit_matcher(checkpoint_directory=tmp_path) == fit_matcher() != fit_matcher(seed=1)


def test_an_unfitted_matcher_is_rejected(tmp_path):
    with pytest.raises(AGLError, match="has not been fitted"):
        gym.make("agl_env:AGL/Synthetic-v0", matcher="learned").reset(seed=0)
    with pytest.raises(AGLError, match="of a run"):
        LearnedMatcher(tmp_path)


def test_the_matcher_of_a_run_is_reused_without_training(learned, tmp_path):
    save_weights(learned, tmp_path / "matcher.safetensors")
    store.write_json(tmp_path / "training.json", {"trained_on": []})
    matcher = build_feature_extractor(matcher=f"learned:{tmp_path}").matcher
    matcher.fit([], [], "aerial", TrainingStage())
    assert (matcher.fingerprint, matcher.takes) == (learned.fingerprint, ["aerial"])


def test_towers_locate_captions_whose_vector_entries_are_permuted():
    cues = [Cue(cell, f"{cell % 5} 9 {cell // 5}") for cell in range(25)]
    scenes = [toys.make_labelled_scene(index, cues={"text": cues}) for index in range(3)]
    torch.manual_seed(0)
    extractor = build_feature_extractor(toys.ColourEncoder(), matcher=LearnedMatcher(steps=60))
    extractor.matcher.fit(scenes, scenes, "text", TrainingStage())
    evidence = torch.from_numpy(FeatureTables(scenes[:1], 5, "text", extractor).evidence_table)
    assert compute_information_gain(evidence[..., :CLASS_COUNT], build_class_table(5)) > 0.3
    other_extractor = build_feature_extractor("texture", matcher=extractor.matcher)
    with pytest.raises(AGLError, match="other encoders"):
        FeatureTables(scenes, 5, "text", other_extractor)
