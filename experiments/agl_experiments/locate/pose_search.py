"""Propose poses of a whole cue in one patch with the dense descriptors, and measure given poses.

The matcher's `compare` assumes that a cue covers about one cell. This search does not: a patch that
shows any part of a wide cue determines where its centre lies. Points are complex, x + iy with y
down, in cells from the grid's top left corner.
"""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from agl_encoders.dense import alignment, views, voting
from agl_encoders.dense.descriptors import (
    CELL_PIXELS,
    CELL_STEPS,
    MAP_SIZE,
    STRIDE,
    DescriptorNetwork,
    build_steering_matrices,
)

MAX_CANVAS_CELLS = 4  # a wider cue is cropped to its centre
PERIODS = (40, 50, 60, 80)  # sizes of the circular correlation, in descriptors
BANDWIDTH = voting.VOLUME_SIZE / voting.PERIOD  # share of the frequencies that is kept
CROP_PIXELS = 2 * CELL_PIXELS  # of the cue around a patch, which holds it at any heading
WINDOW_SIZE = CELL_PIXELS // 2  # samples along a patch's side in the pixel verification
SHIFT_RADIUS = 2  # descriptors by which a patch may be off its cell when a pose is measured
MIN_REFINED_CORRELATION = 0.3  # below it the pixels differ too much to improve on a pose


class Pose(NamedTuple):
    """A placement of the cue on the grid."""

    view: int  # index of the assumed width
    centre: complex
    similarity: complex  # scale relative to the assumed width, times exp(i * heading)


class Patch(NamedTuple):
    """A described patch."""

    centre: complex
    maps: Tensor  # [C, MAP_SIZE, MAP_SIZE]
    luminance: Tensor  # [CELL_PIXELS, CELL_PIXELS]


class Measurement(NamedTuple):
    """The agreement of one pose with one patch."""

    pose: Pose  # refined on this patch's pixels
    votes: float  # the descriptors' log likelihood ratio
    agreement: float  # Fisher's z of the correlation of the two images' gradients
    overlap: float  # share of the patch that the cue covers


class PoseSearch:
    """Holds one cue's templates for every heading and width.

    Args:
        network: Fitted descriptors.
        cue: uint8 [h, w, 3].
        widths: The least and the greatest width of the cue's footprint, in cells.
        kind: "aerial" for a nadir image, or "drone" for an oblique one.
    """

    def __init__(
        self, network: DescriptorNetwork, cue: np.ndarray, widths: tuple[float, float], kind: str
    ) -> None:
        self.network, self.device = network, network.projection.device
        # Templates span a quarter turn, and each patch is turned four ways.
        self.similarities = voting.build_similarities(voting.HEADING_COUNT // 4, self.device)
        turns = torch.arange(4, device=self.device)
        self.inverse_turns = build_steering_matrices(turns * -math.pi / 2).round()
        aspect_ratio, ratio = cue.shape[0] / cue.shape[1], widths[1] / widths[0]
        base = (views.DRONE_HOMOGRAPHY if kind == "drone" else np.eye(3)) * [1, aspect_ratio, 1]
        if kind == "drone":  # the rows of a tall image must end below the horizon
            base[2, 1] = min(base[2, 1], base[2, 2] / 2)
        # Each view has two scales, so it covers a factor of SCALE_STEP ** 2.
        view_count = max(math.ceil(math.log(ratio, voting.SCALE_STEP**2) - 0.1), 1)
        self.homographies, self.spectra, descriptions = [], [], []
        for index in range(view_count):
            zoom = widths[0] * ratio ** ((index + 0.5) / view_count) / _compute_width(base)
            homography = np.diag([zoom, zoom, 1]) @ base
            corners = _project_corners(homography)
            extent = min(2 * np.abs([corners.real, corners.imag]).max(), MAX_CANVAS_CELLS)
            side = 2 * STRIDE * math.ceil(extent * CELL_STEPS / 2)
            canvas = views.project_to_ground(cue[None], homography, self.device, side)
            descriptions.append(views.describe_images(network, *canvas))
            self.homographies.append(homography)
            self.spectra.append(self._build_spectra(descriptions[-1].maps, np.abs(corners).max()))
        self.maps = _stack_centred([each.maps for each in descriptions])
        self.luminance = pad(
            _stack_centred([each.luminance for each in descriptions]), [CELL_PIXELS] * 4
        )

    def _build_spectra(self, maps: Tensor, radius: float) -> Tensor:
        """Return the templates' conjugate spectra [V, V / 2 + 1, T, C] at a suitable period."""
        required = (2 * radius + 1) * CELL_STEPS
        period = next((each for each in PERIODS if each >= required), PERIODS[-1])
        templates = voting.build_templates(maps, self.similarities[None], period - CELL_STEPS)[0]
        return voting.transform_maps(templates, period).conj_physical().contiguous()

    def describe_patch(self, image: np.ndarray, centre: complex) -> Patch:
        """Describe uint8 [h, w, 3], which covers one cell. Black areas are missing data."""
        pixels = views.resize_images(image[None], (CELL_PIXELS, CELL_PIXELS), self.device)
        is_missing = max_pool2d(pixels.amax(1, keepdim=True), 3, 1, 1) == 0
        mask = 1 - max_pool2d(is_missing.float(), 5, 1, 2)
        maps, _, luminance = views.describe_images(self.network, pixels * mask, mask)
        mean = luminance.sum() / mask.sum().clamp(min=1)
        return Patch(centre, maps[0], luminance[0] + mean * (1 - mask[0, 0]))

    def propose_poses(self, patch: Patch) -> list[Pose]:
        """Return the pose with the most votes for each assumed width."""
        turned = torch.stack([patch.maps.rot90(turn, (1, 2)) for turn in range(4)])
        turned = (self.inverse_turns @ turned.flatten(2)).view_as(turned)
        periods = [round(len(each) / BANDWIDTH) for each in self.spectra]
        patch_spectra = {
            period: voting.transform_maps(turned, period).contiguous() for period in set(periods)
        }
        poses = []
        for view, (period, spectra) in enumerate(zip(periods, self.spectra, strict=True)):
            scores = voting.correlate_spectra(spectra, patch_spectra[period])
            template, turn = divmod(int(scores.amax((2, 3)).argmax()), 4)
            # The offset of the template's corner from the map's, in descriptors.
            offset = (
                np.array(divmod(int(scores[template, turn].argmax()), len(spectra))) / BANDWIDTH
            )
            y, x = (offset + period - (CELL_STEPS + MAP_SIZE) / 2) % period - period / 2
            centre = patch.centre + 1j**turn * complex(x, y) / CELL_STEPS
            poses.append(Pose(view, centre, 1j**turn * complex(self.similarities[template])))
        return poses

    def measure_poses(self, pairs: Sequence[tuple[Pose, Patch]]) -> list[Measurement]:
        """Refine each pose on the pixels of its patch, and measure how well the two agree."""
        if not pairs:
            return []
        view = [pose.view for pose, _ in pairs]
        initial = torch.tensor(
            [
                [CELL_PIXELS * (pose.centre - patch.centre), pose.similarity]
                for pose, patch in pairs
            ],
            dtype=torch.complex64,
            device=self.device,
        )
        window = CELL_PIXELS * voting.build_grid(WINDOW_SIZE, self.device)
        crops, origins = zip(*(self._crop_luminance(*pair) for pair in pairs), strict=True)
        origin = initial.new_tensor(origins)[:, None]
        centres, similarities, features = alignment.align_poses(
            torch.stack(crops),
            torch.stack([patch.luminance for _, patch in pairs]),
            initial[:, :1] + initial[:, 1:] * origin,
            initial[:, 1:],
            window.expand(len(pairs), 1, -1, -1),
        )
        refined = torch.cat([centres - similarities * origin, similarities], 1)
        agreement, overlap = features[:, 0, 1], features[:, 0, 2].square()
        is_refined = agreement[:, None].tanh() >= MIN_REFINED_CORRELATION
        centres, similarities = refined.where(is_refined, initial).unbind(1)

        size, offsets = MAP_SIZE + 2 * SHIFT_RADIUS, -centres[:, None, None, None] / STRIDE
        templates = voting.build_templates(self.maps[view], similarities[:, None], size, offsets)
        maps = torch.fft.rfft2(torch.stack([patch.maps for _, patch in pairs]), (size, size))
        scores = torch.fft.irfft2((torch.fft.rfft2(templates[:, 0]) * maps.conj()).sum(1))
        scores = scores[:, : 2 * SHIFT_RADIUS + 1, : 2 * SHIFT_RADIUS + 1].flatten(1)
        votes = scores.logsumexp(1) - math.log(scores.shape[1])
        columns = (each.tolist() for each in (centres, similarities, votes, agreement, overlap))
        return [
            Measurement(Pose(pose.view, patch.centre + centre / CELL_PIXELS, similarity), *values)
            for (pose, patch), centre, similarity, *values in zip(pairs, *columns, strict=True)
        ]

    def _crop_luminance(self, pose: Pose, patch: Patch) -> tuple[Tensor, complex]:
        """Return the part of the cue around the patch, and its centre in pixels from the cue's."""
        point = CELL_PIXELS * (patch.centre - pose.centre) / pose.similarity
        limit = (self.luminance.shape[1] - CROP_PIXELS) // 2
        x, y = (min(max(round(each), -limit), limit) for each in (point.real, point.imag))
        rows, columns = (slice(limit + each, limit + each + CROP_PIXELS) for each in (y, x))
        return self.luminance[pose.view, rows, columns], complex(x, y)

    def compute_corners(self, pose: Pose) -> np.ndarray:
        """Return the cue's corners, complex [4], clockwise from its top left."""
        return pose.centre + pose.similarity * _project_corners(self.homographies[pose.view])

    def compute_width(self, pose: Pose) -> float:
        """Return the width of the cue's footprint through its centre, in cells."""
        return abs(pose.similarity) * _compute_width(self.homographies[pose.view])

    def estimate_overlap(self, pose: Pose, centres: np.ndarray) -> np.ndarray:
        """Return the approximate share [N] of the cells at `centres` [N] that the cue covers."""
        axis = np.linspace(-0.4, 0.4, 5)
        probes = centres[:, None] + (axis + 1j * axis[:, None]).ravel()
        in_canvas = (probes - pose.centre) / pose.similarity
        points = np.stack([in_canvas.real, in_canvas.imag, np.ones(probes.shape)], -1)
        in_cue = points @ np.linalg.inv(self.homographies[pose.view]).T
        is_inside = np.abs(in_cue[..., :2]).max(-1) < in_cue[..., 2]
        return (is_inside & (np.abs(points[..., :2]).max(-1) < MAX_CANVAS_CELLS / 2)).mean(1)


def compute_heading(pose: Pose) -> float:
    """Return the direction of the cue's top, in degrees clockwise from the grid's top."""
    return (math.degrees(cmath.phase(pose.similarity)) + 360) % 360


def _project_corners(homography: np.ndarray) -> np.ndarray:
    x, y, depth = homography @ [[-1, 1, 1, -1], [-1, -1, 1, 1], [1] * 4]
    return (x + 1j * y) / depth


def _compute_width(homography: np.ndarray) -> float:
    return float(2 * homography[0, 0] / homography[2, 2])


def _stack_centred(squares: list[Tensor]) -> Tensor:
    """Concatenate tensors [1, ..., S, S] of ascending S, padded with zeros to the last one's."""
    side = squares[-1].shape[-1]
    return torch.cat([pad(each, [(side - each.shape[-1]) // 2] * 4) for each in squares])
