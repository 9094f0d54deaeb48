"""The weighted task distribution that sampling, scoring and the blind solver share.

A target is a scene, a window on it, a goal in that window and the goal's cue. A task is a target
and a start cell. A protocol draws a distance C, then a scene that has tasks at C, then one of those
tasks, each uniformly. This yields uniform pairs on plain scenes, a sliding window where a photo
belongs to one cell, and uniform starts where the goal is fixed. A custom protocol instead draws a
(start, goal) pair by its weight, then a scene that has that goal, then one of its targets.
"""

import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from agl_env.core.grid import Grid, get_grid
from agl_env.core.task_weights import is_custom_protocol, load_task_weights
from agl_env.data.scene import Scene
from agl_env.errors import AGLError, build_name_error, check_integer
from agl_env.utils.arrays import Array, get_namespace

PROTOCOLS = ("standard", "train", "short", "uniform")
STANDARD_DISTANCES = {25: range(12, 49, 4)}
STANDARD_BUDGETS = {8: 24, 10: 32}
MAX_BUDGET = 1000

type TaskProtocol = str | int | Sequence[int] | np.ndarray | Path | Callable[[Grid], Array]


def resolve_budget(size: int, budget: int | None = None) -> int:
    """Return `budget`, or the published default: 10, 24, 32, 60 for `size` 5, 8, 10, 25.

    Raises:
        AGLError: `budget` is not an integer in [1, 1000].
    """
    if budget is None:
        return STANDARD_BUDGETS.get(size, -(-5 * (size - 1) // 2))
    return check_integer("budget", budget, 1, MAX_BUDGET)


def resolve_distances(protocol: TaskProtocol, size: int) -> list[int]:
    """Return the sorted start-goal distances C of a protocol.

    Args:
        protocol: A name in `PROTOCOLS`; distances: 4, [4, 6], a 1-D array, "4,6" or "4-8"; or
            weights, as in `load_task_weights`.
        size: The grid size K.

    Raises:
        AGLError: The name is unknown, a distance is not an integer in [1, 2 (K - 1)], or the
            weights are invalid.
    """
    if is_custom_protocol(protocol):
        return np.unique(get_grid(size).distance[load_task_weights(protocol, size) > 0]).tolist()
    valid = range(1, get_grid(size).diameter + 1)
    distances: list[Any]
    if not isinstance(protocol, str):
        protocol = protocol.tolist() if hasattr(protocol, "tolist") else protocol
        distances = list(protocol) if isinstance(protocol, Iterable) else [protocol]
    elif protocol == "standard":
        return list(STANDARD_DISTANCES.get(size, valid[-5:]))
    elif protocol in ("train", "uniform"):
        return list(valid)
    elif protocol == "short":
        return list(valid[:3])
    elif span := re.fullmatch(r"(\d{1,4})-(\d{1,4})", protocol):
        distances = list(range(int(span[1]), int(span[2]) + 1))
    elif re.fullmatch(r"\d{1,4}(,\d{1,4})*", protocol):
        distances = [int(text) for text in protocol.split(",")]
    else:
        raise build_name_error(
            "protocol",
            protocol,
            [*PROTOCOLS, "distances such as 4-8", "weights as a .npy or .csv file"],
        )
    if not distances or not all(_is_valid_distance(c, valid) for c in distances):
        raise AGLError(
            f"protocol {' '.join(reprlib.repr(protocol).split())} is impossible on a {size}x{size} "
            f"grid; give a name, or a flat list of integer distances from 1 to {valid[-1]}"
        )
    return sorted({int(c) for c in distances})


def _is_valid_distance(value: object, valid: range) -> bool:
    return isinstance(value, Real) and type(value) is not bool and value in valid


@dataclass(frozen=True)
class Targets:
    """All T targets of a sequence of scenes, ordered by scene.

    Attributes:
        size: The grid size K.
        scene: [T], the scene index.
        corner: [T], the lattice cell at the window's top left.
        goal: [T], the goal's grid cell.
        cue: [T], the index among the scene's cues.
    """

    size: int
    scene: np.ndarray
    corner: np.ndarray
    goal: np.ndarray
    cue: np.ndarray

    @classmethod
    def from_scenes(cls, scenes: Sequence[Scene], size: int, kind: str = "aerial") -> Self:
        """Enumerate every `size` x `size` window that contains a cue of this `kind`.

        Raises:
            AGLError: A scene's lattice is smaller than the grid.
        """
        for scene in scenes:
            if min(scene.shape) < size:
                raise AGLError(
                    f"scene {scene.id!r} has {scene.shape[0]}x{scene.shape[1]} cells, too few for "
                    f"a {size}x{size} grid; use --grid {min(scene.shape)} or less"
                )
        windows = [_find_windows(s.shape, tuple(s.get_cue_cells(kind)), size) for s in scenes]
        scene_index = np.repeat(np.arange(len(windows)), [each.shape[1] for each in windows])
        return cls(size, scene_index, *np.concatenate(windows, axis=1))


@lru_cache(maxsize=64)
def _find_windows(shape: tuple[int, int], cue_cells: tuple[int, ...], size: int) -> np.ndarray:
    """Return [3, T]: the corner, goal and cue index of every window that contains a cue cell."""
    grid = get_grid(size)
    row, column = np.divmod(np.array(cue_cells, dtype=np.int64)[:, None], shape[1])
    top, left = row - grid.row, column - grid.column
    inside = (top >= 0) & (top <= shape[0] - size) & (left >= 0) & (left <= shape[1] - size)
    cue, goal = np.nonzero(inside)
    return np.stack([(top * shape[1] + left)[inside], goal, cue])


@dataclass(frozen=True)
class TaskList:
    """N weighted tasks. A score is the weighted mean over them.

    Attributes:
        target: [N], the index into `Targets`.
        start: [N], the start cell.
        weight: [N], sums to 1.
        sampled: Whether the list is a sample of the distribution, not all of it.
    """

    target: np.ndarray
    start: np.ndarray
    weight: np.ndarray
    sampled: bool = False


class TaskDistribution:
    """The distribution over tasks that a protocol defines.

    Attributes:
        distances: [C], the protocol's distances.
        weight: [C, T], the joint probability of a distance and a target.
        start_counts: [C, cells], the number of starts at each distance from each goal.

    Raises:
        AGLError: No target has a start at any of the protocol's distances.
    """

    def __init__(self, targets: Targets, protocol: TaskProtocol = "standard") -> None:
        self.targets, self.protocol, self.grid = targets, protocol, get_grid(targets.size)
        distance, pair_weights = self.grid.distance, None
        if is_custom_protocol(protocol):
            pair_weights = load_task_weights(protocol, targets.size)
            self.distances = np.unique(distance[pair_weights > 0])
            # [goal, start]; a pair without weight is beyond every distance.
            distance = np.where(pair_weights.T > 0, distance, self.grid.diameter + 1)
        else:
            self.distances = np.array(resolve_distances(protocol, targets.size))
        self.start_counts = np.stack([(distance == c).sum(1) for c in self.distances])
        # The starts at distance C from goal g are _sorted_starts[g, _start_offsets[C, g]:].
        self._start_offsets = np.stack([(distance < c).sum(1) for c in self.distances])
        self._sorted_starts = np.argsort(distance, axis=1, kind="stable")
        self._goals = targets.goal  # an attribute, so that `copy_to_device` converts it
        self._start_shares: Array = None  # [goal, start], within their distance; None: uniform

        task_counts = self.start_counts[:, targets.goal]  # [C, T]
        if not task_counts.any():
            raise AGLError(
                f"no goal in these scenes has a start at distances {self.distances.tolist()}; "
                "use a protocol with shorter distances"
                if pair_weights is None
                else "no goal in these scenes has a positive weight in the protocol's matrix"
            )
        scene_totals = np.stack([np.bincount(targets.scene, row) for row in task_counts])
        if pair_weights is not None:
            weight = self._index_pair_weights(pair_weights.T, distance)
        elif isinstance(protocol, str) and protocol == "uniform":
            weight = task_counts / scene_totals.sum(0)[targets.scene]
        else:
            weight = task_counts / np.maximum(scene_totals, 1)[:, targets.scene]
            weight /= np.maximum(weight.sum(1, keepdims=True), 1)
        self.weight = weight / weight.sum()
        self._cumulative_weight = np.cumsum(self.weight)

    def _index_pair_weights(self, weights: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """Build the tables that select a start by `weights` [goal, start]. Returns [C, T]."""
        cells, goal = self.grid.cells, self.targets.goal
        totals = np.stack([(weights * (distance == c)).sum(1) for c in self.distances])
        row = self.distances.searchsorted(distance).clip(max=len(totals) - 1)
        total = totals[row, np.arange(cells)[:, None]]
        self._start_shares = weights / np.where(total > 0, total, 1)
        # One cumulative sum over all entries: each (goal, distance) spans an interval of length 1.
        cumulative = np.take_along_axis(self._start_shares, self._sorted_starts, 1).cumsum()
        self._cumulative_shares = np.r_[0, cumulative]

        keys = self.targets.scene * cells + goal
        pairs, pair_index, target_counts = np.unique(keys, return_inverse=True, return_counts=True)
        scene_counts = np.bincount(pairs % cells, minlength=cells)
        return totals[:, goal] / (target_counts[pair_index] * scene_counts[goal])

    def compute_start_probability(self, start: Array, goal: Array) -> np.ndarray:
        """Return [C, ...]: the probability of `start` given each distance and `goal` [...]."""
        distance = self.grid.distance[start, goal]
        at_distance = np.equal.outer(self.distances, distance)
        if self._start_shares is not None:
            return at_distance * self._start_shares[goal, start]
        return at_distance / np.maximum(self.start_counts[:, goal], 1)

    @cached_property
    def prior(self) -> np.ndarray:
        """[start, goal]: the probability of each pair of cells."""
        prior = np.zeros((self.grid.cells, self.grid.cells))
        for c, weight, counts in zip(self.distances, self.weight, self.start_counts, strict=True):
            goal_weight = np.bincount(self.targets.goal, weight, self.grid.cells)
            if self._start_shares is None:
                prior += (self.grid.distance == c) * (goal_weight / np.maximum(counts, 1))
            else:
                prior += (self.grid.distance == c) * goal_weight * self._start_shares.T
        return prior

    def decode_task(self, flat_index: Array, start_quantile: Array) -> tuple[Array, Array]:
        """Select a task within one (distance, target) entry.

        Args:
            flat_index: [...], an index into the flattened `weight`.
            start_quantile: [...] in [0, 1), which selects among the entry's start cells.

        Returns:
            The target indices [...] and the start cells [...].
        """
        xp, target_count = get_namespace(self._goals), self.weight.shape[1]
        c, target = flat_index // target_count, flat_index % target_count
        goal = self._goals[target]
        offset, count = self._start_offsets[c, goal], self.start_counts[c, goal]
        if self._start_shares is None:
            rank = xp.asarray(start_quantile * count, dtype=xp.int64)
        else:
            first, cumulative = goal * self.grid.cells + offset, self._cumulative_shares
            found = xp.searchsorted(cumulative, cumulative[first] + start_quantile, side="right")
            rank = xp.minimum(found - 1 - first, count - 1)  # rounding may pass the entry's end
        return target, self._sorted_starts[goal, offset + rank]

    def select_tasks(self, uniform: Array) -> tuple[Array, Array]:
        """Map float64 `uniform` [..., 2] in [0, 1) to targets and starts [...] by inverse CDF."""
        cumulative = self._cumulative_weight
        threshold = uniform[..., 0] * cumulative[-1]
        flat_index = get_namespace(cumulative).searchsorted(cumulative, threshold, side="right")
        return self.decode_task(flat_index, uniform[..., 1])

    def sample_tasks(
        self, rng: np.random.Generator, count: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets and starts of `count` random tasks; scalars if `count` is None."""
        return self.select_tasks(rng.random(2 if count is None else (count, 2)))

    def enumerate_tasks(self, limit: int = 100_000, trials: int | None = None) -> TaskList:
        """List every task, or a fixed sample that is stratified by scene and distance.

        Args:
            limit: The task count above which the list is a sample of about this size.
            trials: If given, sample this many tasks for each scene and distance.
        """
        flat_index = np.flatnonzero(self.weight)
        weight = self.weight.ravel()[flat_index]
        counts = self.start_counts[:, self._goals].ravel()[flat_index]
        if trials is None and counts.sum() <= limit:
            entry = np.repeat(np.arange(len(flat_index)), counts)
            rank = np.arange(len(entry)) - (np.cumsum(counts) - counts)[entry]
            c, target = np.divmod(flat_index[entry], self.weight.shape[1])
            goal = self._goals[target]
            start = self._sorted_starts[goal, self._start_offsets[c, goal] + rank]
            if self._start_shares is None:
                return TaskList(target, start, (weight / counts)[entry])
            return TaskList(target, start, weight[entry] * self._start_shares[goal, start])

        c, target = np.divmod(flat_index, self.weight.shape[1])
        stratum_keys = c * self.weight.shape[1] + self.targets.scene[target]
        _, first, length = np.unique(stratum_keys, return_index=True, return_counts=True)
        trials = trials or max(1, limit // len(first))
        mass = np.add.reduceat(weight, first)
        stratum = np.repeat(np.arange(len(first)), trials)
        uniform = np.random.default_rng(0).random((2, len(stratum)))  # one list for every agent
        threshold = (np.cumsum(mass) - mass)[stratum] + uniform[0] * mass[stratum]
        entry = np.cumsum(weight).searchsorted(threshold)
        entry = entry.clip(first[stratum], (first + length - 1)[stratum])
        target, start = self.decode_task(flat_index[entry], uniform[1])
        return TaskList(target, start, mass[stratum] / trials, sampled=True)
