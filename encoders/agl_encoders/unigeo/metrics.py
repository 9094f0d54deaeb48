"""Metrics of generated descriptions and views."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from agl_encoders.unigeo.modules import geometry
from agl_env.data.oblique import Pose
from agl_env.errors import import_extra

HEADING_STEP_DEGREES, HEADING_IMAGE_SIZE = 3, 32  # the resolution of the heading search


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`. A hyphenated compound is one word."""
    return re.findall(r"[\w-]+", text.casefold())


def compute_unigram_f1(prediction: str, reference: str) -> float:
    """Return the F1 score of the two texts' word multisets."""
    first, second = Counter(split_words(prediction)), Counter(split_words(reference))
    return 2 * (first & second).total() / max(1, first.total() + second.total())


def compute_text_metrics(
    predictions: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Return corpus "bleu1", "bleu2" and "bleu4", and the mean "f1" with the closest reference."""
    bleu_score = import_extra("torchmetrics.functional.text", "unigeo").bleu_score
    hypotheses = [" ".join(split_words(text)) for text in predictions]
    targets = [[" ".join(split_words(text)) for text in texts] for texts in references]
    f1 = fmean(
        max(compute_unigram_f1(prediction, text) for text in texts)
        for prediction, texts in zip(predictions, references, strict=True)
    )
    return {f"bleu{n}": float(bleu_score(hypotheses, targets, n)) for n in (1, 2, 4)} | {"f1": f1}


def is_region_match(prediction: str, reference: str, alternatives: Sequence[str]) -> bool:
    """Return whether `prediction` has a higher F1 with `reference` than with any alternative."""
    f1 = compute_unigram_f1(prediction, reference)
    return all(f1 > compute_unigram_f1(prediction, x) for x in alternatives if x != reference)


def compute_image_metrics(generated: Tensor, targets: Tensor) -> dict[str, float]:
    """Return the mean "psnr" and "ssim" of images [N, 3, H, W] in [-1, 1]."""
    metrics = import_extra("torchmetrics.functional.image", "unigeo")
    images = (generated + 1) / 2, (targets + 1) / 2
    return {
        "psnr": float(metrics.peak_signal_noise_ratio(*images, 1.0, dim=(1, 2, 3))),
        "ssim": float(metrics.structural_similarity_index_measure(*images, data_range=1.0)),
    }


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Frechet distance, as in FID, between Gaussians fitted to two samples [N, D].

    The matrix square root's trace is computed from the covariances' triangular factors, which is
    exact also for N < D.
    """
    first, second = first.astype(np.float64), second.astype(np.float64)
    a, b = (
        np.array(np.linalg.qr(x - x.mean(0), "r")) / (len(x) - 1) ** 0.5 for x in (first, second)
    )
    root_trace = np.linalg.norm(a @ b.T, "nuc")
    mean_distance = np.square(first.mean(0) - second.mean(0)).sum()
    return float(mean_distance + np.square(a).sum() + np.square(b).sum() - 2 * root_trace)


def compute_heading_errors(satellites: Tensor, views: Tensor, poses: Sequence[Pose]) -> np.ndarray:
    """Measure each view's heading by pixel correlation, independently of the pose estimator.

    Args:
        satellites: Images [N, C, H, W].
        views: Drone views [N, C, H, W] of the same places.
        poses: The intended pose of each view.

    Returns:
        The absolute errors [N] in degrees. Chance is 90.
    """
    # The offsets are symmetric and exclude 0, so that a tie favours no heading.
    offsets = np.arange(-180 + HEADING_STEP_DEGREES / 2, 180, HEADING_STEP_DEGREES)
    pool, errors = torch.nn.AdaptiveAvgPool2d(HEADING_IMAGE_SIZE), []
    for satellite, view, pose in zip(pool(satellites), pool(views), poses, strict=True):
        candidates = np.array([pose._replace(heading=pose.heading + offset) for offset in offsets])
        grids = geometry.compute_sampling_grid(candidates, HEADING_IMAGE_SIZE, to_drone=True)
        (scores,) = geometry.compute_correlation(satellite[None], view[None], grids[None])
        errors.append(np.abs(offsets)[(scores == scores.max()).cpu().numpy()].mean())
    return np.array(errors)
