"""Search all poses of cues in patches, and pool the scores by the cell that holds the cue's centre.

A region is one of the 3 x 3 cells around the patch, numbered row by row; region 4 is the patch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agl_encoders.dense import voting
from agl_encoders.dense.descriptors import build_steering_matrices
from agl_encoders.dense.voting import HEADING_COUNT, TRANSLATION_STEP, VOLUME_SIZE

REGION_COUNT = 9
CANDIDATE_COUNT = 2  # regions of each pair whose best pose is verified on the pixels
TEMPERATURES = (1.0, 2.5)  # scores across two dates are overconfident at 1
MAX_SHIFT = 0.3  # in cells: the prior of the cue's centre is flat this far from its cell's centre
TAIL_WEIGHT = 0.03  # of the prior in the rest of the cell


class Votes(NamedTuple):
    """The search's result for N pairs."""

    pooled: Tensor  # [N, REGION_COUNT, len(TEMPERATURES) + 1]: log mean likelihoods, then the peak
    regions: Tensor  # [N, CANDIDATE_COUNT]: the likeliest regions
    centres: Tensor  # [N, CANDIDATE_COUNT]: their best poses, in cells from the patch's centre
    similarities: Tensor  # [N, CANDIDATE_COUNT]


def interpolate_peak(before: Tensor, peak: Tensor, after: Tensor) -> Tensor:
    """Return the vertex, within half a step, of the parabola through three equidistant samples."""
    return ((after - before) / (4 * peak - 2 * (before + after)).clamp(min=1e-3)).clamp(-0.5, 0.5)


class PoseSearch(nn.Module):
    """Has no parameters. Templates span a quarter turn, and each patch is turned four ways."""

    similarities: Tensor  # [T, 2], real: safetensors and `Module.to` mishandle complex buffers
    inverse_turns: Tensor  # [4, C, C]
    turned_indices: Tensor  # [4, V * V]: each translation's index in the volume of a turned patch
    log_prior: Tensor  # [REGION_COUNT, V * V]

    def __init__(self) -> None:
        super().__init__()
        axis = torch.arange(VOLUME_SIZE) - VOLUME_SIZE // 2
        y, x = torch.meshgrid(axis, axis, indexing="ij")
        x, y = torch.stack([x, y, -x, -y]), torch.stack([y, -x, -y, x])
        row, column = ((steps + VOLUME_SIZE // 2) % VOLUME_SIZE for steps in (y, x))
        cells = torch.arange(-1.0, 2.0)
        distance = TRANSLATION_STEP * voting.compute_translation_errors(cells).abs()
        in_cell = (axis * TRANSLATION_STEP - cells[:, None]).abs() <= 0.5
        prior = ((MAX_SHIFT - distance) / 0.02).sigmoid() * (distance < 0.4) + TAIL_WEIGHT * in_cell
        prior = (prior[:, None, :, None] * prior[None, :, None, :]).view(REGION_COUNT, -1)
        similarities = voting.build_similarities(HEADING_COUNT // 4, axis.device)
        buffers = {
            "similarities": torch.view_as_real(similarities),
            "inverse_turns": build_steering_matrices(torch.arange(4) * -math.pi / 2).round(),
            "turned_indices": (row * VOLUME_SIZE + column).flatten(1),
            "log_prior": (prior / prior.sum(1, keepdim=True)).log(),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, cue_maps: Tensor, patch_maps: Tensor) -> Votes:
        """Search each of M cue maps in each of N patch maps. Rows of the result are [M * N]."""
        turned = torch.stack([patch_maps.rot90(turn, (2, 3)) for turn in range(4)], 1)
        turned = (self.inverse_turns @ turned.flatten(3)).view(-1, *patch_maps.shape[1:])
        patches = voting.transform_patches(turned)
        similarities = torch.view_as_complex(self.similarities)
        parts = []
        for cue_map in cue_maps:  # one volume at a time stays in the CPU's cache
            templates = voting.build_templates(cue_map[None], similarities[None])[0]
            scores = voting.correlate_spectra(voting.transform_templates(templates), patches)
            parts.append(self._pool_scores(scores.reshape(len(templates), len(patch_maps), 4, -1)))
        return Votes(*map(torch.cat, zip(*parts, strict=True)))

    def _pool_scores(self, scores: Tensor) -> Votes:
        """Reduce the scores [T, N, 4, V * V] of one cue."""
        count = scores.shape[1]
        best = scores.amax(0).gather(2, self.turned_indices.expand(count, -1, -1)).amax(1)
        peak, position = (best[:, None] + self.log_prior).max(2)
        # Float64 holds the exponential of any score, so one product pools all regions.
        temperatures = best.new_tensor(TEMPERATURES)[:, None, None]
        sums = (best / temperatures).double().exp() @ self.log_prior.T.double().exp()
        means = (sums.log().float() * temperatures).permute(1, 2, 0)
        regions = means[..., 0].topk(CANDIDATE_COUNT)[1]

        position = position.gather(1, regions)
        pair = torch.arange(count, device=scores.device)[:, None, None]
        turns = torch.arange(4, device=scores.device)
        at_peak = scores[:, pair, turns, self.turned_indices.T[position]]
        template_and_turn = at_peak.permute(1, 2, 0, 3).flatten(2).argmax(2)
        template, turn = template_and_turn // 4, template_and_turn % 4
        rotation = torch.polar(torch.ones_like(peak[:, :1]), turn * (math.pi / 2))

        steps = torch.arange(-1, 2, device=scores.device)
        row, column = position[..., None] // VOLUME_SIZE, position[..., None] % VOLUME_SIZE
        across = row * VOLUME_SIZE + (column + steps) % VOLUME_SIZE
        down = (row + steps) % VOLUME_SIZE * VOLUME_SIZE + column
        indices = self.turned_indices[turn[..., None], torch.cat([across, down], -1)]
        samples = scores[template[..., None], pair, turn[..., None], indices].unflatten(-1, (2, 3))
        steps_from_zero = torch.cat([column, row], -1) + interpolate_peak(*samples.unbind(-1))
        # The volume is circular: take the translation that lies nearest to the region's cell.
        cell = torch.stack([regions % 3, regions // 3], -1) - 1
        half = VOLUME_SIZE / 2
        from_cell = (steps_from_zero - cell / TRANSLATION_STEP) % VOLUME_SIZE - half
        return Votes(
            torch.cat([means, peak[..., None]], -1),
            regions,
            torch.view_as_complex(cell + TRANSLATION_STEP * from_cell),
            torch.view_as_complex(self.similarities)[template] * rotation,
        )
