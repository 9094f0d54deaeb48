"""`Navigator`: search for a cue from a drone's own camera images, with no map."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from agl_agents.belief.agent import Belief
from agl_env.core.grid import ACTION_OFFSETS, MAX_GRID_SIZE, STOP_ACTION, Action, get_grid
from agl_env.core.tasks import resolve_budget
from agl_env.errors import AGLError, check_integer
from agl_env.utils.progress import track_progress
from agl_experiments.artifacts.agent_loading import load_agent
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.locate import cues, estimation
from agl_experiments.locate.calibration import Calibration
from agl_experiments.locate.cues import ImageInput
from agl_experiments.locate.estimation import Estimate
from agl_experiments.locate.policy import Policy

DEFAULT_MODEL = "pretrained"
APPROACH_CONFIDENCE = 0.2  # from here, a pose's cell is visited before the agent's own choice
DECLARE_CONFIDENCE = 0.95  # below it, the remaining moves are spent on more evidence


@dataclass(frozen=True)
class Decision(Estimate):
    """The current `Estimate`, and what to do next.

    Attributes:
        action: The next move; None if the search has ended, which makes the estimate final.
        cell: The cell whose image the next `step` takes; the last cell if the search has ended.
    """

    action: Action | None
    cell: int

    @property
    def done(self) -> bool:
        """Whether the search has ended."""
        return self.action is None


class Navigator:
    """Chooses moves over a grid of cells, and declares where a cue lies.

    Cells are numbered row * columns + column, with row 0 in the north. With the `dense` matcher,
    the agent explores, and a search over the cue's heading and size verifies and declares. With
    any other model, the agent declares by its stop action.

    Args:
        model: "pretrained", a run directory, "hf://OWNER/REPO", or the result of `load_agent`.
        grid: The grid size K, or (rows, columns). Default: the model's.
        budget: The number of moves. Default: the published one for the grid.
        device: auto, cpu, cuda or cuda:N.
        trust_code: Import any `module:attribute` plugin that the run's config names.

    Attributes:
        shape: Rows and columns.
        budget: The number of moves.
        route: The cells of the current search, from its start.

    Raises:
        AGLError: An argument is invalid, or the model cannot declare a goal.
    """

    def __init__(
        self,
        model: str | Path | LoadedAgent = DEFAULT_MODEL,
        grid: int | tuple[int, int] | None = None,
        budget: int | None = None,
        device: str = "auto",
        *,
        trust_code: bool = False,
    ) -> None:
        if not isinstance(model, LoadedAgent):
            model = load_agent(model, device, trust_code=trust_code)
        self.model, self.calibration = model, estimation.load_calibration(model)
        self.shape = _resolve_shape(model.config.grid if grid is None else grid)
        self.budget = resolve_budget(max(self.shape), budget)
        self.route: list[int] = []
        has_tracker = estimation.get_dense_matcher(model) is not None
        is_belief = isinstance(model.agent, Belief)
        self._stop_action = not has_tracker if is_belief else model.config.stop_action
        if not (has_tracker or self._stop_action):
            raise AGLError(
                f"{model.config.agent} cannot declare a goal; use a belief run, a run with the "
                "dense matcher, or one trained with the stop action"
            )
        self._policy: Policy | None = None

    @torch.no_grad()
    def reset(
        self, cue: ImageInput, start: int, *, kind: str = "aerial", cue_width: float | None = None
    ) -> None:
        """Start a search.

        Args:
            cue: An image file, a Pillow image or uint8 [h, w, 3], of any size, aspect ratio and
                heading, that covers 0.7 to 4 cells. For the kind "text", the text.
            start: The drone's cell.
            kind: "aerial" (nadir), "drone" (30 to 45 degrees off nadir), "ground" or "text".
            cue_width: The width of the cue's footprint in cells, if known to within 25%.

        Raises:
            AGLError: The cue is blank, unreadable or of a kind that the model does not take, or
                `start` or `cue_width` is out of range.
        """
        self._policy = None
        self._visited = np.zeros(self.shape, bool)
        self.route = [check_integer("start", start, 0, self._visited.size - 1)]
        self.model.extractor.check_cue_kind(kind)
        content = cues.read_cue(cue, kind)
        self._tracker = estimation.build_tracker(
            self.model, content, kind, cue_width, self.shape, self.calibration
        )
        content = cues.convert_for_agent(content, kind, cue_width)
        self._policy = Policy(self.model, content, kind, self.shape, self.budget, self._stop_action)

    @torch.no_grad()
    def step(self, image: ImageInput) -> Decision:
        """Take the image of the current cell, and return the next move or the declaration.

        Args:
            image: The cell from above, north up, at any resolution.

        Raises:
            AGLError: `image` is invalid, or no search is in progress.
        """
        if self._policy is None:
            raise AGLError("no search is in progress; call reset(cue, start) before step(image)")
        pixels, cell = cues.read_image(image, "image"), self.route[-1]
        row, column = divmod(cell, self.shape[1])
        if self._tracker and not self._visited[row, column]:
            self._tracker.add_patch(row, column, pixels)
        self._visited[row, column] = True
        has_moves = len(self.route) <= self.budget
        action = STOP_ACTION
        if has_moves or self._stop_action:
            action = self._policy.select_action(row, column, pixels)
        elif isinstance(self.model.agent, Belief):  # the last image still changes the posterior
            self._policy.observe_patch(row, column, pixels)
        posterior = self._policy.get_posterior()
        if self._tracker:
            estimate = estimation.estimate_from_poses(self._tracker, self._visited, posterior)
            action = self._override_action(action, estimate)
        else:
            if posterior is None:  # the agent's declaration is all that is known
                posterior = np.full(self.shape, 1 / self._visited.size)
            declared = cell if action == STOP_ACTION else None
            estimate = estimation.estimate_from_posterior(posterior, self.calibration, declared)
            if action != STOP_ACTION and self._find_destination(action) is None:
                action = self._move_towards(estimate.posterior)
        if action == STOP_ACTION or not has_moves:
            self._policy = None
            return Decision(**vars(estimate), action=None, cell=cell)
        destination = self._find_destination(action)
        assert destination is not None
        self.route.append(destination)
        return Decision(**vars(estimate), action=Action(action), cell=destination)

    def follow_route(self, read_patch: Callable[[int], ImageInput]) -> Iterator[Decision]:
        """Call `step` with `read_patch(cell)` until the search ends, and yield each decision."""
        while not (decision := self.step(read_patch(self.route[-1]))).done:
            yield decision
        yield decision

    def _override_action(self, action: int, estimate: Estimate) -> int:
        """Approach and declare a likely pose. Otherwise keep the agent's move, if it is one."""
        is_certain = estimate.confidence >= DECLARE_CONFIDENCE or self._visited.all()
        if is_certain and (estimate.goal_cell == self.route[-1] or not estimate.found):
            return STOP_ACTION
        is_untested = not self._visited.flat[estimate.goal_cell]
        if is_certain or (is_untested and estimate.confidence >= APPROACH_CONFIDENCE):
            is_goal = np.arange(self._visited.size) == estimate.goal_cell
            return self._move_towards(is_goal.reshape(self.shape))
        if action == STOP_ACTION or self._find_destination(action) is None:
            return self._move_towards(estimate.posterior * ~self._visited)
        return action

    def _find_destination(self, action: int) -> int | None:
        """Return the cell that a move leads to, or None if it leaves the grid."""
        row, column = (divmod(self.route[-1], self.shape[1]) + ACTION_OFFSETS[action]).tolist()
        is_inside = 0 <= row < self.shape[0] and 0 <= column < self.shape[1]
        return row * self.shape[1] + column if is_inside else None

    def _move_towards(self, mass: np.ndarray) -> int:
        """Return the move that comes nearest to `mass` [rows, columns], into a new cell if tied."""
        rows, columns = np.indices(self.shape)
        scores = {}
        for action in Action:
            if (cell := self._find_destination(action)) is not None:
                row, column = divmod(cell, self.shape[1])
                distance = np.abs(rows - row) + np.abs(columns - column)
                scores[action] = (mass * 0.5**distance).sum(), not self._visited[row, column]
        return max(scores, key=scores.__getitem__)


@torch.no_grad()
def scan_grid(
    model: LoadedAgent,
    cue: ImageInput,
    shape: tuple[int, int],
    read_patch: Callable[[int], np.ndarray],
    kind: str = "aerial",
    cue_width: float | None = None,
    calibration: Calibration | None = None,
) -> Estimate:
    """Examine every cell, row by row. With the `dense` matcher the time is linear in their number.

    Args:
        model: A model with the `dense` matcher, or a `belief` agent.
        cue: As in `Navigator.reset`.
        shape: Rows and columns.
        read_patch: Returns the image of a cell.
        kind: As in `Navigator.reset`.
        cue_width: As in `Navigator.reset`.
        calibration: Default: the model's.

    Raises:
        AGLError: The cue is invalid, or the model cannot combine the evidence of all cells.
    """
    calibration = calibration or estimation.load_calibration(model)
    model.extractor.check_cue_kind(kind)
    content = cues.read_cue(cue, kind)
    cells = track_progress(range(shape[0] * shape[1]), "searching")
    if tracker := estimation.build_tracker(model, content, kind, cue_width, shape, calibration):
        for cell in cells:
            row, column = divmod(cell, shape[1])
            if column == 0:
                tracker.release_rows(row)
            tracker.add_patch(row, column, read_patch(cell))
        return estimation.estimate_from_poses(tracker, np.ones(shape, bool))
    if not isinstance(model.agent, Belief):
        raise AGLError(
            f"--exhaustive needs the dense matcher or a belief run, got {model.config.agent}"
        )
    content = cues.convert_for_agent(content, kind, cue_width)
    policy = Policy(model, content, kind, shape, budget=1, stop_action=True)
    for cell in cells:
        row, column = divmod(cell, shape[1])
        column = shape[1] - 1 - column if row % 2 else column  # successive cells are adjacent
        policy.observe_patch(row, column, read_patch(row * shape[1] + column))
    posterior = policy.get_posterior()
    assert posterior is not None
    return estimation.estimate_from_posterior(posterior, calibration)


def _resolve_shape(grid: int | tuple[int, int]) -> tuple[int, int]:
    if not isinstance(grid, tuple | list) or len(grid) != 2:
        size = get_grid(grid).size
        return size, size
    rows, columns = (check_integer("grid", count, 1, MAX_GRID_SIZE) for count in grid)
    get_grid(max(rows, columns))  # rejects a single cell
    return rows, columns
