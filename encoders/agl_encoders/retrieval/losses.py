"""Metric-learning losses on a batch in which row i of one view matches row i of the other."""

import torch
from torch import Tensor
from torch.nn import functional as F

SOFTMIN_TEMPERATURE = 0.03  # in Euclidean distance between unit vectors


def compute_info_nce_loss(
    logits: Tensor, label_smoothing: float = 0.0, positive_mask: Tensor | None = None
) -> Tensor:
    """Compute the mean of the row-wise and column-wise cross-entropies.

    Args:
        logits: Similarities [N, N].
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        positive_mask: float [N, N], 1 for each matching pair. Defaults to the identity.
    """
    if positive_mask is None:
        positive_mask = torch.eye(len(logits), device=logits.device)
    row_loss, column_loss = (
        F.cross_entropy(scores.float(), mask / mask.sum(1, True), label_smoothing=label_smoothing)
        for scores, mask in ((logits, positive_mask), (logits.T, positive_mask.T))
    )
    return (row_loss + column_loss) / 2


def compute_triplet_loss(first: Tensor, second: Tensor, margin: float) -> Tensor:
    """Compute the triplet loss with each unit vector of two views [N, D] as an anchor.

    The negative distance is a soft minimum over the other view. Unlike the hardest negative
    alone, it does not collapse the embedding.
    """
    with torch.autocast(first.device.type, enabled=False):
        distances = (2 - 2 * first @ second.T).clamp(min=1e-8).sqrt()
    diagonal = torch.eye(len(first), dtype=torch.bool, device=first.device)
    negatives = torch.stack([distances, distances.T]).masked_fill(diagonal, torch.inf)
    nearest = -SOFTMIN_TEMPERATURE * (-negatives / SOFTMIN_TEMPERATURE).logsumexp(2)
    return (distances.diagonal() - nearest + margin).relu().mean()
