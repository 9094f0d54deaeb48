"""The self-supervised losses of the descriptors and of the head. Both are static in shape."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from agl_encoders.dense import voting
from agl_encoders.dense.descriptors import DescriptorNetwork
from agl_encoders.dense.head import RegionHead, extract_pair_features
from agl_encoders.dense.sampling import CELL_COUNT, LATTICE_SIZE, Batch
from agl_encoders.dense.search import REGION_COUNT, PoseSearch
from agl_encoders.dense.views import describe_images

NOISE_RATIO = 1000  # wrong poses for each true one: about as many as one cell's region holds
TRANSLATION_SIGMA = 0.6  # in steps; absorbs rounding and the misregistration of two dates
NORMALIZER_WEIGHT = 0.03


class DescriptorLoss:
    """Contrasts a cue's true pose in each adjacent patch with its poses in the distant ones.

    Scoring whole poses, not single descriptors, makes a sum of products a log likelihood ratio.
    """

    def __init__(self, network: DescriptorNetwork, device: torch.device) -> None:
        cells = LATTICE_SIZE * voting.build_grid(LATTICE_SIZE, device).flatten()
        self.network = network
        self.adjacent = (cells[:, None] - cells).abs() < 1.5  # [cue, patch]; a cell's own too
        self.cue_index, self.patch_index = self.adjacent.nonzero().T

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        maps = self.network(batch.images.flatten(0, 2))[0].unflatten(0, (-1, 2, CELL_COUNT))
        cue, patch = self.cue_index, self.patch_index
        # One template for each cue, with the rounding error of the search's headings and scales.
        error = torch.rand(2, *batch.similarities.shape, device=maps.device) - 0.5
        heading_step = 2 * math.pi / voting.HEADING_COUNT
        rounding = torch.polar(voting.SCALE_STEP ** error[0], heading_step * error[1])
        with torch.autocast(maps.device.type, enabled=False):
            similarities = (batch.similarities * rounding).view(-1, 1)
            templates = voting.build_templates(maps[:, 0].flatten(0, 1), similarities)
            spectra = (
                voting.transform_templates(templates[:, 0]),
                voting.transform_patches(maps[:, 1].flatten(0, 1)),
            )
            lattices = (part.unflatten(2, (-1, CELL_COUNT)) for part in spectra)
            scores = voting.correlate_spectra(*lattices)  # [B, cue, patch, V, V]

        # The best translation of a rounded template aligns the overlap, half way to the patch.
        offset = batch.centres[:, 0, cue] - batch.centres[:, 1, patch]
        translation = torch.view_as_real(offset * (1 + rounding[:, cue]) / 2)
        distance = voting.compute_translation_errors(translation) / TRANSLATION_SIGMA
        x, y = (-0.5 * distance.square()).log_softmax(-1).clamp(min=-40).unbind(-2)
        positive = (scores[:, cue, patch] + y[..., None] + x[..., None, :]).logsumexp((-2, -1))
        # The floor keeps the exponentials away from denormal numbers, which are slow on a CPU.
        totals = scores.clamp(min=-30).logsumexp((-2, -1))
        count = voting.VOLUME_SIZE**2 * (~self.adjacent).sum(1)
        normalizer = totals.masked_fill(self.adjacent, -torch.inf).logsumexp(2) - count.log()
        return {
            "pose": softplus(math.log(NOISE_RATIO) + normalizer[:, cue] - positive).mean(),
            "normalizer": NORMALIZER_WEIGHT * normalizer.square().mean(),
        }


class HeadLoss:
    """Minus the information, in nats, that one patch gives about the cue's cell in the lattice."""

    def __init__(self, network: DescriptorNetwork, search: PoseSearch, head: RegionHead) -> None:
        self.network, self.search, self.head = network, search, head
        cells = LATTICE_SIZE * voting.build_grid(LATTICE_SIZE, search.log_prior.device).flatten()
        x, y = torch.view_as_real(cells - cells[:, None]).round().long().unbind(-1)
        adjacent = torch.maximum(x.abs(), y.abs()) <= 1
        self.regions = torch.where(adjacent, 3 * y + x + 4, REGION_COUNT)  # [patch, cell]

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        losses = []
        with torch.autocast(batch.images.device.type, enabled=False):
            for lattice in batch.images:
                with torch.no_grad():
                    cues, patches = (describe_images(self.network, images) for images in lattice)
                logits = pad(self.head(extract_pair_features(self.search, cues, patches)), (0, 1))
                cell_logits = logits.gather(2, self.regions.expand(CELL_COUNT, -1, -1))
                losses.append(-cell_logits.log_softmax(2).diagonal(0, 0, 2).mean())
        return {"region": torch.stack(losses).mean() - math.log(CELL_COUNT)}
