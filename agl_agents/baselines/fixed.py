"""The agents that need no training and use no imagery."""

import torch
from torch import Tensor

from agl_agents.agent import Observations
from agl_env.core.blind_optimum import get_blind_optimum
from agl_env.core.grid import ACTION_OFFSETS, STOP_ACTION
from agl_env.core.simulator import TaskSpec


class Random:
    """Uniform over the legal actions."""

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        pass

    def act(self, observations: Observations) -> Tensor:
        return torch.multinomial(observations["action_mask"].float(), 1)[:, 0]


class Blind:
    """The best fixed route for each start cell, given the protocol and the budget."""

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        start = game.get_cell(observations["position"])
        actions = get_blind_optimum(game.grid, game.budget, game.prior, game.stop_action).actions
        self.plan = iter(torch.as_tensor(actions, device=start.device)[start].T)

    def act(self, observations: Observations) -> Tensor:
        return next(self.plan)


class Oracle:
    """A shortest path. It is the only agent that observes the goal."""

    told_goal = True

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        self.stop_action = game.stop_action
        self.offsets = torch.as_tensor(ACTION_OFFSETS).to(observations["position"])

    def act(self, observations: Observations) -> Tensor:
        offset = observations["goal"] - observations["position"]
        move = (offset @ self.offsets.T).argmax(-1)
        if not self.stop_action:
            return move
        must_stop = (offset == 0).all(-1) | (observations["steps_left"][:, 0] <= 1)
        return move.masked_fill(must_stop, STOP_ACTION)
