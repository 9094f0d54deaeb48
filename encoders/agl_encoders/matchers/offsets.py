"""Classes of the goal's offset from the observed cell, and the objective that trains them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from agl_env.data.scene import Scene
from agl_env.utils.arrays import Array

# Each action owns one quadrant of the plane. An offset is (cells ahead, cells to the right).
NEAR_OFFSETS = ((1, 0), (1, 1), (2, 0), (2, 1), (1, 2))
CLASSES_PER_ACTION = len(NEAR_OFFSETS) + 2  # all farther offsets: mostly ahead, or mostly right
CLASS_COUNT = 4 * CLASSES_PER_ACTION
NEIGHBOUR_RADIUS = 3  # a cue is trained against the cells within this many rows and columns


def classify_offset(down: int, right: int) -> int:
    """Return the class of an offset in cells; -1 for (0, 0), where the episode has ended."""
    ahead = -down
    for action in range(4):
        if ahead > 0 and right >= 0:
            if (ahead, right) in NEAR_OFFSETS:
                return action * CLASSES_PER_ACTION + NEAR_OFFSETS.index((ahead, right))
            return action * CLASSES_PER_ACTION + len(NEAR_OFFSETS) + (right >= ahead)
        ahead, right = right, -ahead
    return -1


def build_class_table(size: int) -> Tensor:
    """Return the offset classes [goal, cell] of a `size` x `size` lattice."""
    positions = [divmod(cell, size) for cell in range(size * size)]
    return torch.tensor(
        [
            [classify_offset(goal_row - row, goal_column - column) for row, column in positions]
            for goal_row, goal_column in positions
        ]
    )


def arrange_offset_logits(evidence: Array, radius: int) -> Array:
    """`OffsetScorer.score_offsets` for evidence that starts with the logits of the classes."""
    classes = _get_window_classes(radius, evidence.device)
    return evidence[:, classes.clip(min=0)] * (classes >= 0)


@lru_cache(maxsize=8)
def _get_window_classes(radius: int, device: str | torch.device) -> Array:
    """Return the class of each offset; a NumPy array's device is the string "cpu"."""
    span = range(-radius, radius + 1)
    classes = np.array([[classify_offset(down, right) for right in span] for down in span])
    return classes if isinstance(device, str) else torch.as_tensor(classes, device=device)


def find_neighbours(scenes: Sequence[Scene], kind: str) -> tuple[Tensor, Tensor]:
    """List the cells within `NEIGHBOUR_RADIUS` of each cue's cell.

    Args:
        scenes: The scenes, whose cells and cues are numbered consecutively.
        kind: The kind of cue.

    Returns:
        Cell indices [cues, offsets], with -1 outside the scene, and classes [offsets].
    """
    span = slice(-NEIGHBOUR_RADIUS, NEIGHBOUR_RADIUS + 1)
    offsets = np.mgrid[span, span].reshape(2, -1).T
    offsets = offsets[offsets.any(1)]
    neighbours, first_cell = [], 0
    for scene in scenes:
        cue_positions = np.stack(np.divmod(scene.get_cue_cells(kind), scene.shape[1]), 1)
        positions = cue_positions[:, None] - offsets
        is_inside = ((positions >= 0) & (positions < scene.shape)).all(-1)
        neighbours.append(np.where(is_inside, first_cell + positions @ (scene.shape[1], 1), -1))
        first_cell += scene.shape[0] * scene.shape[1]
    classes = [classify_offset(*offset) for offset in offsets.tolist()]
    return torch.as_tensor(np.concatenate(neighbours)), torch.tensor(classes)


def compute_information_gain(logits: Tensor, classes: Tensor) -> Tensor:
    """Compute the mean information about the goal's position in one observation.

    The softmax runs over the cells that the goal could be in, so training turns the logits into
    log likelihood ratios.

    Args:
        logits: [..., goal, cell, CLASS_COUNT].
        classes: [..., goal, cell]; pairs of class -1 are ignored.

    Returns:
        A scalar in nats; 0 is chance level.
    """
    one_hot = classes[..., None] == torch.arange(CLASS_COUNT, device=logits.device)
    counts = one_hot.sum(-3, keepdim=True)
    prior = (counts / counts.sum(-1, keepdim=True)).clamp(min=1e-12)
    gain = logits - (logits + prior.log()).logsumexp(-1, keepdim=True)
    return (gain * one_hot).sum() / one_hot.expand_as(gain).sum()
