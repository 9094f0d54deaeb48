"""UniGeo's losses and metrics, against values computed by hand."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import tensor

from agl_encoders.unigeo import metrics
from agl_encoders.unigeo.rerank import compute_reliability
from agl_encoders.unigeo.training import losses


def test_the_answer_loss_ignores_prompt_tokens():
    states = tensor([[[9.0, 9.0], [3.0, 1.0], [1.0, 1.0]]]).log()
    targets = tensor([[losses.IGNORE_INDEX, 0, 1]])
    loss = losses.compute_answer_loss(states, targets, torch.nn.Identity())
    assert float(loss) == pytest.approx(-(math.log(3 / 4) + math.log(1 / 2)) / 2)


def test_the_box_loss_is_l1_plus_giou():
    # The intersection is 1/16 of the image, the union 7/16 and the enclosing box 9/16.
    loss = losses.compute_box_loss(tensor([[0.25, 0.25, 0.5, 0.5]]), tensor([[0.5] * 4]))
    assert float(loss) == pytest.approx(0.5 + 1 - (1 / 7 - 2 / 9))


def test_the_relation_loss_sums_both_axes():
    boxes = tensor(
        [[[0.2, 0.5, 0.1, 0.1], [0.8, 0.55, 0.1, 0.1]], [[0.9, 0.9, 1, 1], [0.5, 0.5, 1, 1]]]
    )
    assert losses.compute_relation_labels(boxes).tolist() == [[0, 1], [2, 2]]
    logits = tensor([[[2.0, 1, 1], [1, 1, 2]]]).log()
    assert float(losses.compute_relation_loss(logits, boxes[:1])) == pytest.approx(math.log(2 * 4))


def test_pose_losses_ignore_unknown_poses():
    poses, has_pose = tensor([[90.0, 40, 1, 2.2], [0, 40, 1, 1.7]]), tensor([True, False])
    predicted = tensor([[1.0, 0, 0.5], [7, 7, 7]])
    heading_loss = losses.compute_heading_loss(predicted[:, :2], poses[:, 0], has_pose)
    assert float(heading_loss) == pytest.approx(2)
    pose_loss = losses.compute_pose_loss(predicted, poses, has_pose)
    assert float(pose_loss) == pytest.approx(2 + 0.5**2 / 2)
    assert float(losses.compute_pose_loss(predicted, poses, has_pose & False)) == 0


def test_verification_losses_weight_the_generated_negatives():
    logits = tensor([3.0]).log(), tensor([[1.0, 3.0]]).log(), tensor([[1.0, 1.0]]).log()
    terms = losses.compute_verification_losses(*logits, 0.3)
    assert float(terms["real"]) == pytest.approx(-math.log(3 / 4 * 1 / 2 * 1 / 4))
    assert float(terms["generated"]) == pytest.approx(0.3 * 2 * math.log(2))


def test_reliability_averages_cosine_pool_overlap_and_word_overlap():
    pool, other_pool = np.arange(4), np.arange(2, 6)
    assert compute_reliability(1, pool, pool, "a pond", "a pond") == 1
    assert compute_reliability(0.5, pool, other_pool, "a pond", "a pond by trees") == 0.5


def test_bleu_and_f1_ignore_case_and_punctuation():
    scores = metrics.compute_text_metrics(["A road, a lake."], [["a road by water"]])
    assert (scores["bleu1"], scores["f1"], scores["bleu4"]) == pytest.approx((0.5, 0.5, 0))
    assert scores["bleu2"] == pytest.approx((1 / 2 * 1 / 3) ** 0.5)


def test_a_tie_is_not_a_region_match():
    assert metrics.is_region_match("a lake", "the lake", ["the lake", "the road"])
    assert not metrics.is_region_match("the", "the lake", ["the lake", "the road"])


def test_psnr_and_ssim_use_the_unit_range():
    images = torch.rand(2, 3, 16, 16) - 0.5
    assert metrics.compute_image_metrics(images + 0.2, images)["psnr"] == pytest.approx(20)
    assert metrics.compute_image_metrics(images, images)["ssim"] == pytest.approx(1)


def test_the_frechet_distance_equals_the_matrix_square_root_formula():
    a, b = np.random.default_rng(0).normal(size=(2, 50, 5)) * [[[1]], [[2]]]
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    trace = np.trace(np.cov(a.T) + np.cov(b.T) - 2 * root)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + trace
    assert metrics.compute_frechet_distance(a, b) == pytest.approx(expected)
