"""Keep the few likeliest poses of a cue, and test each against every patch that it overlaps."""

import math
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from agl_experiments.locate.calibration import Calibration
from agl_experiments.locate.pose_search import (
    Measurement,
    Patch,
    Pose,
    PoseSearch,
    compute_heading,
)

TRACK_COUNT, NEW_TRACK_COUNT = 4, 2  # poses that are kept, and that one patch may add
REACH = 3  # rows or columns from the cell of a cue's centre to any cell that it overlaps
TOLERANCE = 0.5  # cells between two centres that are the same location
MARGIN = 0.25  # cells by which a centre may lie outside the grid
MIN_OVERLAP = 0.05


class CuePose(NamedTuple):
    """Where a cue lies. x and y are in cells, rightward and downward from the grid's corner.

    Attributes:
        x: The cue's centre.
        y: The cue's centre.
        heading: The direction of the cue's top, in degrees clockwise from the grid's top.
        width: The width of its footprint, in cells.
        corners: [4, 2], x and y of its corners, clockwise from its top left.
    """

    x: float
    y: float
    heading: float
    width: float
    corners: np.ndarray


class Candidate(NamedTuple):
    """A possible location of the cue."""

    centre: complex  # x + iy, in cells
    features: dict[str, float]  # the inputs of a `Calibration`
    pose: CuePose | None = None


@dataclass
class _Track:
    """One pose, measured on each patch that it overlaps."""

    measurements: list[Measurement] = field(default_factory=list)

    def estimate_pose(self) -> Pose:
        """Average the refined poses, which also averages the patches' position errors."""
        poses = [each.pose for each in self.measurements]
        weights = [
            each.overlap * max(each.agreement, 0.05) ** 2 + 1e-9 for each in self.measurements
        ]
        centre, similarity = np.average([pose[1:] for pose in poses], 0, weights)
        return Pose(poses[0].view, complex(centre), complex(similarity))

    def compute_features(self) -> dict[str, float]:
        votes, agreement, overlap = np.array([each[1:] for each in self.measurements]).T
        area = max(float(overlap.sum()), 1e-3)
        mean_agreement = float(agreement @ overlap) / area
        return {
            "bias": 1.0,
            "significance": mean_agreement * math.sqrt(area),
            "extent": math.sqrt(area),
            "agreement": mean_agreement,
            "votes": math.asinh(votes.sum() / 10),
        }


class PoseTracker:
    """Accumulates the evidence of visited patches. Each patch costs constant time.

    Args:
        search: The cue's templates.
        shape: Rows and columns of the grid.
        calibration: Ranks the poses.
    """

    def __init__(
        self, search: PoseSearch, shape: tuple[int, int], calibration: Calibration
    ) -> None:
        self.search, self.shape, self.calibration = search, shape, calibration
        self._patches: dict[tuple[int, int], Patch] = {}
        self._tracks: list[_Track] = []

    @torch.inference_mode()
    def add_patch(self, row: int, column: int, image: np.ndarray) -> None:
        """Measure the known poses on a cell's first image, and add the best that it proposes."""
        search = self.search
        patch = search.describe_patch(image, complex(column + 0.5, row + 0.5))
        self._patches[row, column] = patch
        overlapping = [
            track for track in self._tracks if self._filter_patches(track.estimate_pose(), [patch])
        ]
        proposals = [pose for pose in search.propose_poses(patch) if self._is_on_grid(pose)]
        poses = [track.estimate_pose() for track in overlapping] + proposals
        proposed = [_Track() for _ in proposals]
        measurements = search.measure_poses([(pose, patch) for pose in poses])
        for track, measurement in zip(overlapping + proposed, measurements, strict=True):
            track.measurements.append(measurement)

        poses = [track.estimate_pose() for track in self._select_tracks(proposed, NEW_TRACK_COUNT)]
        tracks, pairs = [], []
        for pose in poses:
            self._tracks.append(track := _Track())
            for each in [patch, *self._find_other_patches(pose, patch)]:
                tracks.append(track)
                pairs.append((pose, each))
        for track, measurement in zip(tracks, search.measure_poses(pairs), strict=True):
            track.measurements.append(measurement)
        self._tracks = self._select_tracks(self._tracks, TRACK_COUNT)

    def release_rows(self, row: int) -> None:
        """Drop the patches that no pose proposed in `row` or a later row can overlap."""
        first_row = row - 2 * REACH
        self._patches = {key: each for key, each in self._patches.items() if key[0] >= first_row}

    def list_candidates(self) -> list[Candidate]:
        """Return distinct locations, the likeliest first."""
        candidates = []
        for track in self._tracks:
            pose = track.estimate_pose()
            corners = self.search.compute_corners(pose)
            cue_pose = CuePose(
                pose.centre.real,
                pose.centre.imag,
                compute_heading(pose),
                self.search.compute_width(pose),
                np.c_[corners.real, corners.imag],
            )
            candidates.append(Candidate(pose.centre, track.compute_features(), cue_pose))
        return candidates

    def _is_on_grid(self, pose: Pose) -> bool:
        coordinates = zip((pose.centre.imag, pose.centre.real), self.shape, strict=True)
        return all(-MARGIN <= value <= count + MARGIN for value, count in coordinates)

    def _filter_patches(self, pose: Pose, patches: list[Patch]) -> list[Patch]:
        overlaps = self.search.estimate_overlap(pose, np.array([each.centre for each in patches]))
        return [each for each, share in zip(patches, overlaps, strict=True) if share >= MIN_OVERLAP]

    def _find_other_patches(self, pose: Pose, patch: Patch) -> list[Patch]:
        spans = (
            range(int(value) - REACH, int(value) + REACH + 1)
            for value in (pose.centre.imag, pose.centre.real)
        )
        nearby = (self._patches.get((row, column)) for row, column in product(*spans))
        return self._filter_patches(pose, [each for each in nearby if each and each is not patch])

    def _select_tracks(self, tracks: list[_Track], count: int) -> list[_Track]:
        """Return the `count` best tracks, omitting any at the location of a better one."""
        selected: dict[complex, _Track] = {}
        for track in sorted(tracks, key=self._compute_logit, reverse=True):
            centre = track.estimate_pose().centre
            if all(abs(centre - other) > TOLERANCE for other in selected):
                selected[centre] = track
        return list(selected.values())[:count]

    def _compute_logit(self, track: _Track) -> float:
        return self.calibration.compute_logit(track.compute_features())
