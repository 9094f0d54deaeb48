"""Random trajectories through the training scenes, for supervised training."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from agl_env.core.grid import STOP_ACTION
from agl_env.core.simulator import SearchSimulator, State

# The coverage planner's value of an unexplored cell decays by this factor per move of distance.
COVERAGE_DECAY = 0.5
COVERAGE_NOISE = 1.0  # the range of the random value that each action gets


class Trajectories(NamedTuple):
    state: State  # fields [N, S + 1], for S = `max_steps`
    actions: Tensor  # [N, S]
    observations: dict[str, Tensor]  # [N, S + 1, ...]

    @property
    def active(self) -> Tensor:
        """bool [N, S]: the moves that were made before termination."""
        return self.state.left[:, :-1] > 0


def count_trajectory_draws(simulator: SearchSimulator) -> int:
    """Return how many random numbers `sample_trajectories` takes per trajectory."""
    return 2 + simulator.max_steps * simulator.grid.action_count


def sample_trajectories(
    simulator: SearchSimulator,
    uniform: Tensor,
    policy: Literal["random", "coverage", "optimal"] = "random",
) -> Trajectories:
    """Sample episodes without host synchronisation.

    Args:
        simulator: On the device of `uniform`.
        uniform: float64 [N, count_trajectory_draws(simulator)] in [0, 1).
        policy: Random legal moves; a noisy planner that approaches the cells not yet visited or
            passed, without knowing the goal; or random shortest paths. Only the last stops while a
            move is left.
    """
    grid, states, actions = simulator.grid, [simulator.create_random_state(uniform[:, :2])], []
    optimal = policy == "optimal"
    if policy == "coverage":
        proximity, adjacency = COVERAGE_DECAY**grid.distance, (grid.distance <= 1).float()
    for priority in (1 + uniform[:, 2:]).unflatten(1, (simulator.max_steps, -1)).unbind(1):
        now = states[-1]
        if policy == "coverage":
            is_unexplored = now.visited.float() @ adjacency == 0
            value = (is_unexplored.float() @ proximity).gather(1, grid.moves[now.cell])
            priority = COVERAGE_NOISE * priority + value
        allowed = (
            grid.get_approaching_actions(now.cell, now.goal) if optimal else grid.legal[now.cell]
        )
        if simulator.stop_action:
            can_move = now.left > 1
            allowed = allowed & can_move[:, None]
            allowed[:, STOP_ACTION] = ~can_move | ((now.distance == 0) & optimal)
        actions.append((priority * allowed).argmax(-1))
        states.append(simulator.step(now, actions[-1]))
    state = State._make(torch.stack(field, 1) for field in zip(*states, strict=True))
    return Trajectories(state, torch.stack(actions, 1), simulator.get_observation(state))


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true."""
    return (values * mask).sum() / mask.sum()
