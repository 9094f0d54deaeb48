"""A matcher that is trained for seconds on noise, whose texture is easy to match."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from agl_encoders.dense.losses import DescriptorLoss
from agl_encoders.dense.matcher import DenseMatcher
from agl_encoders.dense.sampling import LatticeSampler
from agl_env import AGLError, store
from agl_env.data.perturbation import FIELD, draw_distortions, render_layer
from agl_env.data.scene import ArrayImage, Scene
from agl_env.training.stage import TrainingStage
from agl_env.training.weights import save_weights
from second_device import NAME, SecondDevice


def make_image(seed, height=320, width=320):
    noise = np.random.default_rng(seed).normal(size=(height, width, 3))
    noise = gaussian_filter(noise, (2.5, 2.5, 0))
    return (128 + 35 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def make_scene(seed):
    return Scene(f"noise-{seed}", (5, 5), ArrayImage(make_image(seed)))


def describe(matcher, scene, layer):
    kind = "aerial" if layer == "search" else layer
    return torch.from_numpy(matcher.describe(render_layer(scene, layer, FIELD), kind))


def crop_cue(image, centre, similarity, size):
    linear = np.array([[similarity.real, -similarity.imag], [similarity.imag, similarity.real]])
    coefficients = np.c_[linear, np.array(centre) - linear @ size / 2].ravel().tolist()
    method = Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(image).transform(size, *method))


@pytest.fixture(scope="module")
def matcher():
    torch.manual_seed(0)
    matcher = DenseMatcher(steps=40)
    matcher.fit([make_scene(0), make_scene(1)], [make_scene(2)], "aerial", TrainingStage())
    return matcher.requires_grad_(False)


@pytest.mark.parametrize(("kind", "minimum_rate"), [("aerial", 0.6), ("drone", 0.5)])
def test_evidence_points_to_a_cue_that_overlaps_the_patch(matcher, kind, minimum_rate):
    scene = make_scene(3)
    cues, patches = describe(matcher, scene, kind), describe(matcher, scene, "search")
    # Pair each inner cue with the neighbour that it is shifted toward.
    cells = np.array([6, 7, 8, 11, 12, 13, 16, 17, 18])
    offset = draw_distortions(scene, kind, FIELD).offset[cells]
    x, y = (np.sign(offset) * (np.abs(offset) == np.abs(offset).max(1)[:, None])).astype(int).T
    evidence = matcher.compare(cues[cells], patches[cells + 5 * y + x], kind)
    assert evidence.shape == (9, 96)
    assert (evidence[:, 18:27].argmax(1).numpy() == 4 - 3 * y - x).mean() >= minimum_rate


def test_evidence_separates_the_cues_own_cell_from_another_scene(matcher):
    cues = describe(matcher, make_scene(3), "aerial")
    own, other = (
        matcher.compare(cues, describe(matcher, make_scene(seed), "search"), "aerial")
        for seed in (3, 4)
    )
    assert (own[:, 4] > other[:, 4].max()).float().mean() >= 0.8


def test_evidence_of_a_pair_does_not_depend_on_its_batch(matcher):
    cues, patches = (describe(matcher, make_scene(3), layer) for layer in ("aerial", "search"))
    cue, patch = [0, 0, 0, 1, 1, 1, 7, 0, 7], [0, 1, 5, 0, 1, 5, 8, 1, 2]
    together = matcher.compare(cues[cue], patches[patch], "aerial")
    alone = [
        matcher.compare(cues[[i]], patches[[j]], "aerial") for i, j in zip(cue, patch, strict=True)
    ]
    torch.testing.assert_close(together, torch.cat(alone), atol=2e-2, rtol=0)


@pytest.mark.parametrize("kind", ["aerial", "drone"])
def test_blank_images_of_any_size_give_finite_evidence(matcher, kind):
    images = np.zeros((2, 5, 9, 3), np.uint8)
    images[1] = 255
    cue, patch = (torch.from_numpy(matcher.describe(images, each)) for each in (kind, "aerial"))
    evidence = matcher.compare(cue, patch, kind)
    assert evidence.isfinite().all()
    assert evidence[:, 18:27].abs().max() < 0.05


def test_another_device_gives_the_same_evidence_and_loss(matcher):
    image = make_image(7)
    cue, patch = crop_cue(image, (170, 165), 1j, (64, 64)), image[128:192, 128:192]

    def compute_outputs(matcher, device):
        rows = (
            torch.as_tensor(matcher.describe(x[None], "aerial"), device=device)
            for x in (cue, patch)
        )
        rng = np.random.default_rng(0)
        batch = LatticeSampler([make_scene(0)], rng, device).sample_batch(rng, 1)
        torch.manual_seed(0)
        loss = DescriptorLoss(matcher.descriptors, device)(batch)["pose"]
        return [*matcher.compare(*rows, "aerial")[0].tolist(), float(loss)]

    expected, other = compute_outputs(matcher, torch.device("cpu")), copy.deepcopy(matcher)
    with SecondDevice():
        assert compute_outputs(other.to(NAME), torch.device(NAME)) == pytest.approx(expected)


def test_the_descriptor_loss_survives_mixed_precision(matcher):
    rng, device = np.random.default_rng(0), torch.device("cpu")
    batch = LatticeSampler([make_scene(0)], rng, device).sample_batch(rng, 2)
    losses = []
    for enabled in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            losses.append(float(DescriptorLoss(matcher.descriptors, device)(batch)["pose"]))
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_offset_scores_add_the_heads_logit_at_its_offset(matcher, convert):
    evidence = np.zeros((2, 96), np.float32)
    evidence[1, 5] = math.asinh(3 / 2)  # the cue's cell is to the right
    scores = np.asarray(matcher.score_offsets(convert(evidence), 2))
    expected = np.zeros((5, 5))
    expected[2, 3] = 3
    np.testing.assert_allclose(scores[1] - scores[0], expected, atol=1e-5)


def test_a_run_restores_the_matcher_and_is_not_trained_again(matcher, tmp_path):
    save_weights(matcher, tmp_path / "matcher.safetensors")
    store.write_json(tmp_path / "training.json", {"trained_on": ["digest"]})
    restored = DenseMatcher(tmp_path)
    restored.fit([make_scene(5)], [make_scene(6)], "drone", TrainingStage())
    assert restored.fingerprint == matcher.fingerprint
    assert restored.trained_on == ["digest"]
    assert (tmp_path / "matcher.safetensors").stat().st_size < 2_000_000


def test_missing_weights_and_missing_pixels_are_refused(tmp_path):
    with pytest.raises(AGLError, match="has not been fitted"):
        DenseMatcher().describe(make_image(0)[None], "aerial")
    with pytest.raises(AGLError, match=r"matcher\.safetensors does not exist"):
        DenseMatcher(tmp_path)
    imported = replace(make_scene(0), features=lambda layer: np.zeros((25, 4)))
    with pytest.raises(AGLError, match="requires imagery"):
        DenseMatcher().fit([imported], [imported], "aerial", TrainingStage())
