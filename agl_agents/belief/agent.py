"""Maintain a posterior over the goal cell, and take the first move of the best route under it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from agl_agents.agent import Learner, Observations, Training
from agl_agents.belief import calibrate, declaration, exact
from agl_agents.belief.beam import get_beam_planner
from agl_agents.belief.model import Likelihood, VisitStatistics
from agl_agents.common.rollout import validate_agent
from agl_agents.settings import AgentSettings, list_setting_keys
from agl_env.core.blind_optimum import get_blind_optimum
from agl_env.core.grid import STOP_ACTION, get_device_grid
from agl_env.core.simulator import TaskSpec
from agl_env.errors import AGLError
from agl_env.utils.arrays import is_host_device

# Added to the logit of q: the planner enters the most probable cell even if it is not certain.
DETECTION_LOGIT_BIAS = 0.7
CAN_DECLARE_KEY = "can_declare"  # stored; the first release's weights lack it


class Belief(Learner):
    """A Bayesian agent for any matcher, grid and budget, with or without the stop action.

    Without a matcher it attains the blind optimum. On a GPU, `act` has static shapes and neither
    synchronises with the host nor copies from it, once its tables for the task are cached.

    Attributes:
        posterior: [N, K * K], the goal distribution that the last `act` planned with.
        q: [N], the probability of detecting a goal adjacent to the next cell.
        confidence: [N], the posterior of the cell that the last `act` was in. With the stop action,
            it is the probability that a declaration there is correct; otherwise 0.
    """

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        super().__init__(settings, sizes)
        self.likelihood = Likelihood(sizes["match"]) if "match" in sizes else None
        self.register_buffer(CAN_DECLARE_KEY, torch.tensor(True))
        self._can_declare = True  # a host copy, so that `reset` does not synchronise

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        default = torch.tensor(self.likelihood is None)
        self._can_declare = bool(state_dict.setdefault(prefix + CAN_DECLARE_KEY, default))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @classmethod
    def get_used_settings(cls, settings: AgentSettings) -> frozenset[str]:
        if cls is not Belief:  # a subclass may read any setting
            return super().get_used_settings(settings)
        return list_setting_keys("grid", "stop_action", "belief")

    def fit(self, training: Training) -> None:
        """Train the likelihood model, if there is a matcher."""
        if self.likelihood is not None:
            calibrate.train_likelihood(
                self.likelihood,
                training.train,
                self.settings.belief,
                training.stage.with_name(calibrate.STAGE_NAME),
                lambda: {"sr": validate_agent(self, training.val)["sr"]},
            )

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        """Set the posterior of each episode to the prior given its start.

        Raises:
            AGLError: `game` has the stop action, and the weights predate it.
        """
        if game.stop_action and not self._can_declare:
            raise AGLError(
                "this belief agent was trained by a release without the stop action; train it "
                "again, or set stop_action to false"
            )
        start = game.get_cell(observations["position"])
        self.task_spec, self.cell = game, start
        self.remaining_moves = game.budget + 1  # the first visit costs no move
        self.log_prior = calibrate.get_log_prior(game, start.device)[start]
        self.posterior = self.log_prior.softmax(1)
        self.q = torch.zeros_like(self.posterior[:, 0])
        self.confidence = torch.zeros_like(self.q)
        self.visited = torch.zeros_like(self.posterior, dtype=torch.bool)
        if self.likelihood is not None:
            self.evidence = observations["match"]
            self.statistics = VisitStatistics.create_zeros(len(start), game.grid, start.device)
        if not exact.is_tractable(game.grid, game.budget):
            self.plan = _get_blind_actions(game, start.device)[start]

    @torch.no_grad()
    def act(self, observations: Observations) -> Tensor:
        """Call `observe`, and return actions [N]; 0 for episodes that have ended."""
        rows, active = self._observe_rows(observations)
        action = torch.zeros_like(self.cell)
        if len(rows):
            action.index_copy_(0, rows, self._select_actions(rows, self.cell[rows]) * active)
        return action

    @torch.no_grad()
    def observe(self, observations: Observations) -> None:
        """Update the posterior without planning. Call either this or `act`, once per visit.

        It reads `position`, `steps_left` and `match`. The position may be any cell, whatever the
        last action was; each visit after the first counts as one move.
        """
        self._observe_rows(observations)

    def _observe_rows(self, observations: Observations) -> tuple[Tensor, Tensor]:
        """Return the rows that were computed, and whether each is a running episode."""
        active = observations["steps_left"][:, 0] > 0
        # A CPU saves work by skipping ended episodes; a GPU would stall to find them.
        if is_host_device(active.device):
            rows = active.nonzero()[:, 0]
        else:
            rows = torch.arange(len(active), device=active.device)
        cell = self.task_spec.get_cell(observations["position"])
        if len(rows):
            self._update_posterior(observations, rows, cell[rows], active[rows])
        self.cell, self.remaining_moves = cell, self.remaining_moves - 1
        return rows, active[rows]

    def _update_posterior(
        self, observations: Observations, rows: Tensor, cell: Tensor, active: Tensor
    ) -> None:
        """Condition the `active` episodes among `rows` on `cell`. A revisit adds no evidence."""
        visited = self.visited[rows]
        is_new = ~visited.gather(1, cell[:, None])
        self.visited.index_copy_(0, rows, visited.scatter_(1, cell[:, None], True))
        logits = self.log_prior[rows]
        if self.likelihood is not None:
            evidence = observations["match"]
            action = _infer_action(self.task_spec.grid, self.cell[rows], cell)
            increment = self.likelihood.encode_visit(
                self.evidence[rows], evidence[rows], action, cell, self.task_spec.grid
            )
            for total, values in zip(self.statistics, increment.scale(is_new), strict=True):
                total.index_add_(0, rows, values)
            statistics = VisitStatistics._make(total[rows] for total in self.statistics)
            log_likelihood, q_logit = self.likelihood(statistics)
            logits, self.evidence = logits + log_likelihood, evidence
            q = (q_logit + DETECTION_LOGIT_BIAS).sigmoid()
            self.q = self.q.index_copy(0, rows, q.where(active, self.q[rows]))
        if not self.task_spec.stop_action:  # entering the goal would have ended the episode
            logits = logits.masked_fill(visited, -torch.inf)
        posterior = logits.softmax(1).where(active[:, None], self.posterior[rows])
        self.posterior = self.posterior.index_copy(0, rows, posterior)
        if self.task_spec.stop_action:
            confidence = posterior.gather(1, cell[:, None])[:, 0]
            self.confidence = self.confidence.index_copy(0, rows, confidence)

    def _select_actions(self, rows: Tensor, cell: Tensor) -> Tensor:
        posterior = self.posterior[rows]
        if not self.task_spec.stop_action:
            return self._plan_search(rows, cell, posterior)[1]
        if self.remaining_moves <= 0:
            return torch.full_like(cell, STOP_ACTION)
        search = None  # without a matcher, a visit reveals nothing
        if self.likelihood is not None:
            search = self._plan_search(rows, cell, posterior * ~self.visited[rows])
        size = self.task_spec.grid
        return declaration.select_actions(size, cell, self.remaining_moves, posterior, search)

    def _plan_search(self, rows: Tensor, cell: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value [N] and the first move [N] of the best route over `mass`."""
        size, move_count, q = self.task_spec.grid, self.remaining_moves, self.q[rows]
        if exact.is_tractable(size, move_count):
            return exact.find_best_actions(size, cell, move_count, mass, q)
        planner = get_beam_planner(size, cell.device)
        value, plan = planner.improve_plan(cell, self.plan[rows, -move_count:], mass, q)
        self.plan[rows, -move_count:] = plan
        return value, plan[:, 0]


def _infer_action(size: int, previous: Tensor, cell: Tensor) -> Tensor:
    """Return the move [N] from `previous` to `cell`; -1 if they are not adjacent."""
    grid = get_device_grid(size, False, cell.device)
    action = (grid.moves[previous] == cell[:, None]).byte().argmax(1)
    return action.where(grid.distance[previous, cell] == 1, -1)


@lru_cache(maxsize=2)
def _get_blind_actions(task_spec: TaskSpec, device: torch.device) -> Tensor:
    """Return the blind optimum's actions [start, B], the initial plan of the beam search."""
    optimum = get_blind_optimum(task_spec.grid, task_spec.budget, task_spec.prior)
    return torch.as_tensor(optimum.actions, device=device)
