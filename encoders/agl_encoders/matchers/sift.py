"""The `sift` matcher: OpenCV's SIFT keypoints with RANSAC, the classical baseline of `dense`.

Textbook settings find few keypoints in a patch of 100 px, so the settings here favour recall: a low
contrast threshold, RootSIFT, and a loose ratio test. Knowing the scale to within a factor of two
then rejects most false matches before RANSAC does.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agl_env.data import oblique
from agl_env.errors import import_extra
from agl_env.interfaces import Items

CELL_PIXELS = 128  # side of a cell at SIFT's input, which SIFT doubles again
DRONE_CELLS = 1.75  # side of a rectified drone view, as in `dense`
KEYPOINT_COUNT = 256  # the strongest are kept
CONTRAST_THRESHOLD = 0.01
GEOMETRY_SIZE, DESCRIPTOR_SIZE = 4, 128  # x, y, log size and angle; then the descriptor
RATIO = 0.92  # of the distances to the nearest and the second nearest descriptor
MAX_SCALE = 2.0
MAX_ANGLE_ERROR = math.radians(30)  # between a keypoint pair's rotation and the model's
INLIER_DISTANCE = 0.04  # cells
ITERATION_COUNT = 500
EVIDENCE_SIZE = 9 + 6


class SiftMatcher:
    """Fits a similarity transform from the cue's keypoints to the patch's. It needs no training.

    Raises:
        AGLError: OpenCV is not installed.
    """

    takes: Collection[str] = ("aerial", "drone")

    def __init__(self) -> None:
        self.fingerprint = f"sift-1-{_import_opencv().__version__}"

    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return float16 [N, KEYPOINT_COUNT, 4 + 128]. Rows without a keypoint are zero.

        A row holds x and y in cells from the image's centre, the log size, the angle in radians,
        and the RootSIFT descriptor. A drone view is first rectified by the mean camera pose.
        """
        cv2 = _import_opencv()
        detector = cv2.SIFT_create(
            KEYPOINT_COUNT, contrastThreshold=CONTRAST_THRESHOLD, enable_precise_upscale=True
        )
        rows = np.zeros((len(items), KEYPOINT_COUNT, GEOMETRY_SIZE + DESCRIPTOR_SIZE), np.float16)
        for row, image in zip(rows, items, strict=True):
            grey = _resample_image(image, kind)
            keypoints, descriptors = detector.detectAndCompute(grey, None)
            if not keypoints:
                continue
            geometry = np.array(
                [(*k.pt, math.log(k.size), math.radians(k.angle)) for k in keypoints]
            )
            geometry[:, :2] = (geometry[:, :2] + 0.5 - len(grey) / 2) / CELL_PIXELS
            roots = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(min=1))
            row[: len(keypoints)] = np.hstack([geometry, roots])[:KEYPOINT_COUNT]
        return rows

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        """Compute the evidence of N pairs of descriptions.

        Returns:
            [N, 15]. The first 9 columns map the 3 x 3 cells around the patch, row by row: the log
            inlier count, at the cell of the cue's centre. Then the log counts of inliers, of
            matches and of either image's keypoints, and the best and mean descriptor similarity.
        """
        pairs = zip(cue.cpu(), patch.cpu(), strict=True)
        evidence = [
            _compare_pair(first.float().numpy(), second.float().numpy()) for first, second in pairs
        ]
        return torch.tensor(np.stack(evidence), dtype=torch.float32, device=cue.device)


def _import_opencv() -> Any:
    return import_extra("cv2", "sift")


def _resample_image(image: np.ndarray, kind: str) -> np.ndarray:
    """Return the ground in grey, at CELL_PIXELS per cell and stretched to the full contrast."""
    cv2 = _import_opencv()
    grey = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)
    method = cv2.INTER_AREA if len(grey) > CELL_PIXELS else cv2.INTER_CUBIC
    grey = cv2.resize(grey, (CELL_PIXELS, CELL_PIXELS), interpolation=method)
    grey = cv2.normalize(grey, None, 0, 255, cv2.NORM_MINMAX)
    if kind != "drone":
        return grey
    side = round(DRONE_CELLS * CELL_PIXELS)
    to_view = np.array([[2, 0, 1 - CELL_PIXELS], [0, 2, 1 - CELL_PIXELS], [0, 0, CELL_PIXELS]])
    to_canvas = np.array(
        [[CELL_PIXELS, 0, (side - 1) / 2], [0, CELL_PIXELS, (side - 1) / 2], [0, 0, 1]]
    )
    matrix = to_canvas @ oblique.compute_homography(oblique.MEAN_POSE) @ to_view
    return cv2.warpPerspective(grey, matrix, (side, side), borderValue=float(grey.mean()))


def _compare_pair(cue: np.ndarray, patch: np.ndarray) -> np.ndarray:
    cue, patch = (rows[: np.count_nonzero(rows[:, 2])] for rows in (cue, patch))
    evidence = np.zeros(EVIDENCE_SIZE)
    evidence[11:13] = np.log1p([len(cue), len(patch)])
    if min(len(cue), len(patch)) < 2:
        return evidence
    similarity = cue[:, GEOMETRY_SIZE:] @ patch[:, GEOMETRY_SIZE:].T
    rows, nearest = np.arange(len(cue)), similarity.argmax(1)
    best, is_mutual = similarity[rows, nearest], similarity.argmax(0)[nearest] == rows
    similarity[rows, nearest] = 0
    is_distinct = 1 - best < RATIO**2 * (1 - similarity.max(1))  # the vectors have unit length
    is_in_scale = np.abs(cue[:, 2] - patch[nearest, 2]) < math.log(MAX_SCALE)
    is_match = is_mutual & is_distinct & is_in_scale
    source, target = cue[is_match, :GEOMETRY_SIZE], patch[nearest[is_match], :GEOMETRY_SIZE]
    inlier_count, centre = _fit_transform(source, target)
    evidence[9:11], evidence[13:] = np.log1p([inlier_count, len(source)]), (best.max(), best.mean())
    # A soft assignment, since a centre near a cell's border may lie on either side of it.
    x, y = 1 / (1 + np.exp(20 * (np.abs(centre.clip(-3, 3)[:, None] - [-1, 0, 1]) - 0.5)))
    evidence[:9] = np.outer(y, x).ravel() * math.log(max(inlier_count, 1))
    return evidence


def _fit_transform(source: np.ndarray, target: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the inlier count of matched keypoints [M, 4], and the cue's centre in the patch."""
    if len(source) < 2:
        return 0, np.zeros(2)
    cv2 = _import_opencv()
    points = (np.ascontiguousarray(each[:, :2]) for each in (source, target))
    matrix, is_inlier = cv2.estimateAffinePartial2D(
        *points, method=cv2.RANSAC, ransacReprojThreshold=INLIER_DISTANCE, maxIters=ITERATION_COUNT
    )
    similarity = 0 if matrix is None else complex(matrix[0, 0], matrix[1, 0])
    if not 1 / MAX_SCALE < abs(similarity) < MAX_SCALE:
        return 0, np.zeros(2)
    angle_error = np.angle(np.exp(1j * (target[:, 3] - source[:, 3])) / similarity)
    inliers = source[is_inlier[:, 0].astype(bool) & (np.abs(angle_error) < MAX_ANGLE_ERROR)]
    # SIFT repeats a keypoint for each dominant orientation.
    return len(set(map(tuple, inliers[:, :2].tolist()))), matrix[:, 2]
