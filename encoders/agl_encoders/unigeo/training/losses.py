"""UniGeo's losses, numbered by the paper's equations."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agl_encoders.unigeo.modules.geometry import normalize_ranges

IGNORE_INDEX = -100
ALIGNMENT_TOLERANCE = 0.1  # box centres closer than this fraction of the image count as aligned


def compute_answer_loss(states: Tensor, targets: Tensor, output_head: nn.Module) -> Tensor:
    """Compute eq. 1, the mean cross-entropy of the answer tokens.

    Args:
        states: The decoder's output [N, T, text_width].
        targets: The next token IDs [N, T], `IGNORE_INDEX` outside the answer.
        output_head: Maps states to vocabulary logits.
    """
    mask = targets != IGNORE_INDEX
    return F.cross_entropy(output_head(states[mask]).float(), targets[mask])


def compute_box_loss(predicted: Tensor, targets: Tensor) -> Tensor:
    """Compute eq. 2, L1 plus generalized IoU loss, on boxes [N, 4] of (cx, cy, w, h)."""
    from torchvision.ops import box_convert, generalized_box_iou_loss

    corners = (box_convert(boxes, "cxcywh", "xyxy") for boxes in (predicted, targets))
    return ((predicted - targets).abs().sum(1) + generalized_box_iou_loss(*corners)).mean()


def compute_relation_labels(boxes: Tensor) -> Tensor:
    """Label the first of each pair of `boxes` [N, 2, 4] relative to the second.

    Returns:
        Classes [N, 2]: left, centre or right, and upper, middle or lower.
    """
    offsets = boxes[:, 0, :2] - boxes[:, 1, :2]
    return 1 + (offsets > ALIGNMENT_TOLERANCE).long() - (offsets < -ALIGNMENT_TOLERANCE).long()


def compute_relation_loss(logits: Tensor, boxes: Tensor) -> Tensor:
    """Compute eq. 3, the sum of both axes' cross-entropies, from `logits` [N, 2, 3]."""
    labels = compute_relation_labels(boxes)
    return F.cross_entropy(logits.mT, labels, reduction="none").sum(1).mean()


def compute_heading_loss(predicted: Tensor, headings: Tensor, has_pose: Tensor) -> Tensor:
    """Compute eq. 7 between (cos, sin) [N, 2] and `headings` [N] in degrees, where `has_pose`."""
    angles = headings.deg2rad()
    errors = predicted.float() - torch.stack([angles.cos(), angles.sin()], 1)
    return _compute_masked_mean(errors.square().sum(1), has_pose)


def compute_pose_loss(predicted: Tensor, poses: Tensor, has_pose: Tensor) -> Tensor:
    """Compute eq. 6 between the pose estimator's output [N, 3] and `poses` [N, 4]."""
    ranges = normalize_ranges(poses[:, 3])
    range_losses = F.smooth_l1_loss(predicted[:, 2].float(), ranges, reduction="none")
    heading_loss = compute_heading_loss(predicted[:, :2], poses[:, 0], has_pose)
    return heading_loss + _compute_masked_mean(range_losses, has_pose)


def compute_verification_losses(
    positive: Tensor, mined: Tensor, generated: Tensor, generated_weight: float
) -> dict[str, Tensor]:
    """Compute eq. 8 to 10 from the logits of positives [N] and negatives [N, M] and [N, G]."""
    real = F.softplus(-positive) + F.softplus(mined).sum(1)
    return {
        "real": real.mean(),
        "generated": generated_weight * F.softplus(generated).sum(1).mean(),
    }


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
