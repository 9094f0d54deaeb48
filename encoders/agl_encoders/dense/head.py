"""From the votes, the pixel verification and the overall appearance to a logit for each region."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from agl_encoders.dense import alignment
from agl_encoders.dense.descriptors import CELL_PIXELS, SUMMARY_SIZE
from agl_encoders.dense.search import REGION_COUNT, TEMPERATURES, PoseSearch
from agl_encoders.dense.views import Description

ALIGNMENT_BATCH_SIZE = 125  # pairs; their windows fit a CPU's cache
GROUP_COUNT, GROUP_SIZE = 4, 4  # learned distances between zones, and the length of their vectors
WIDTH = 64
POOLED_SIZE = len(TEMPERATURES) + 1
REGION_FEATURE_COUNT = POOLED_SIZE + alignment.FEATURE_COUNT + 3


class PairFeatures(NamedTuple):
    """The head's inputs for M cues and N patches."""

    regions: Tensor  # [M, N, REGION_COUNT, REGION_FEATURE_COUNT]
    cue_summary: Tensor  # [M, 9, SUMMARY_SIZE]
    patch_summary: Tensor  # [N, 9, SUMMARY_SIZE]


@torch.no_grad()
def extract_pair_features(
    search: PoseSearch, cues: Description, patches: Description
) -> PairFeatures:
    """Search each cue in each patch, and verify the best poses on the pixels.

    A region's features are its pooled votes, then, if it was verified: the match's strength, the
    alignment's features, a 1, and the refined centre's distance from the region's. Otherwise 0.
    """
    votes = search(cues.maps, patches.maps)
    parts, patch_count = [], len(patches.maps)
    for pair in torch.arange(len(votes.regions), device=cues.maps.device).split(
        ALIGNMENT_BATCH_SIZE
    ):
        cue, patch = cues.luminance[pair // patch_count], patches.luminance[pair % patch_count]
        poses = CELL_PIXELS * votes.centres[pair], votes.similarities[pair]
        windows = alignment.select_windows(cue, *poses)
        parts.append(alignment.align_poses(cue, patch, *poses, windows))
    centres, _, features = map(torch.cat, zip(*parts, strict=True))
    cells = torch.stack([votes.regions % 3, votes.regions // 3], -1) - 1
    distance = (torch.view_as_real(centres) / CELL_PIXELS - cells).abs().amax(-1, keepdim=True)
    strength = features[..., 1:2] * features[..., 2:3]
    verified = torch.cat([strength, features, torch.ones_like(distance), 3 * distance], -1)
    index = votes.regions[..., None].expand_as(verified)
    verified = verified.new_zeros(len(index), REGION_COUNT, index.shape[2]).scatter(
        1, index, verified.clamp(-4, 4)
    )
    regions = torch.cat([(votes.pooled / 2).asinh(), verified], -1)
    return PairFeatures(regions.unflatten(0, (-1, patch_count)), cues.summary, patches.summary)


class RegionHead(nn.Module):
    """Scores "the cue's cell is this region" against "it is farther away".

    Regions share the weights, and the two images meet only in distances, which leaves the head no
    way to memorize a scene.
    """

    region_types: Tensor  # [REGION_COUNT]: 0 for the patch's cell, 1 for a side, 2 for a corner

    def __init__(self) -> None:
        super().__init__()
        self.appearance = nn.Linear(SUMMARY_SIZE, GROUP_COUNT * GROUP_SIZE, bias=False)
        self.input = nn.Linear(REGION_FEATURE_COUNT + 4 * GROUP_COUNT, WIDTH)
        self.type_embedding = nn.Parameter(torch.randn(3, WIDTH) * 0.3)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.context = nn.Linear(3 * WIDTH, WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, 1)
        types = torch.tensor([2, 1, 2, 1, 0, 1, 2, 1, 2])
        self.register_buffer("region_types", types, persistent=False)

    def _compare_zones(self, features: PairFeatures) -> Tensor:
        """Return log distances [M, N, REGION_COUNT, 4 * GROUP_COUNT] that ignore the heading."""
        cue, patch = (
            self.appearance(summary).float().unflatten(-1, (GROUP_COUNT, GROUP_SIZE))
            for summary in features[1:]
        )
        zones = (cue[:, None, :, None] - patch[:, None]).square().sum(-1)  # [M, N, cue, patch, G]
        overall = (cue.mean(1)[:, None] - patch.mean(1)).square().sum(-1)[:, :, None]
        nearest = 1 / (1 / (zones + 0.02)).mean(2)
        distances = [nearest, zones.mean(2), nearest.mean(2, keepdim=True), overall]
        return (torch.cat(torch.broadcast_tensors(*distances), -1) + 0.02).log() / 2

    def forward(self, features: PairFeatures) -> Tensor:
        """Return log likelihood ratios [M, N, REGION_COUNT]."""
        inputs = torch.cat([features.regions, self._compare_zones(features)], -1)
        hidden = (self.input(inputs) + self.type_embedding[self.region_types]).relu()
        context = torch.cat([hidden.mean(2), hidden.amax(2), hidden[:, :, 4]], -1)
        hidden = (self.hidden(hidden) + 0.5 * self.context(context)[:, :, None]).relu()
        return self.output(hidden)[..., 0].float() + features.regions[..., 0]
