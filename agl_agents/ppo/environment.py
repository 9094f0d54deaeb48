"""The environments that PPO trains in: their observation is a frozen encoder's state."""

import torch
from torch import Tensor

from agl_agents.common.rewards import TrainingReward, has_stackable_terms
from agl_agents.common.state_encoder import RestartableEncoder
from agl_env.core.simulator import SearchSimulator, State
from agl_env.rewards import Transition


class TrainingEnvironment:
    """T * N episodes, trial by trial. A terminated episode is replaced within the same step.

    The number of terminations varies, so replacements come from a pool of fixed size that
    `prepare_episodes` encodes in one pass. A trial that exhausts its pool cycles through it.

    Attributes:
        state: The simulator's state.
        features: [T * N, W], the policy's input.
    """

    def __init__(
        self, simulator: SearchSimulator, encoder: RestartableEncoder, reward: TrainingReward
    ) -> None:
        self.simulator, self.encoder, self.reward = simulator, encoder, reward
        self.trial_count = len(reward.trials)
        self._carried: list[Tensor] = []
        self._has_stackable_terms = has_stackable_terms(reward.trials[0])

    def _create_episodes(self, uniform: Tensor) -> State:
        return self.simulator.create_random_state(uniform.reshape(-1, 2))

    def start_episodes(self, uniform: Tensor) -> None:
        """Start all episodes from `uniform` [T, 2 * N]."""
        self.state = self._create_episodes(uniform)
        self.features = self.encoder.start_episodes(self.simulator.get_observation(self.state))
        self.store_episodes()

    def store_episodes(self) -> None:
        """Copy what the next rollout reads into fixed tensors, as a CUDA graph requires."""
        current = [self.features, *self.state]
        if not self._carried:
            self._carried = [torch.empty_like(tensor) for tensor in current]
        for carried, tensor in zip(self._carried, current, strict=True):
            carried.copy_(tensor)
        self.features, self.state = self._carried[0], State._make(self._carried[1:])

    def prepare_episodes(self, uniform: Tensor) -> None:
        """Draw a pool of M replacement episodes per trial from `uniform` [T, 2 * M]."""
        self._pool = pool = self._create_episodes(uniform)
        self._pool_features = self.encoder.prepare_starts(self.simulator.get_observation(pool))
        self._pool_size = uniform.shape[1] // 2
        trials = torch.arange(self.trial_count, device=uniform.device)[:, None]
        self._pool_offset, self._used_count = trials * self._pool_size, torch.zeros_like(trials)

    def get_action_mask(self) -> Tensor:
        """Return bool [T * N, actions]: the legal actions."""
        return self.simulator.get_action_mask(self.state)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, dict[tuple[str, str], Tensor]]:
        """Apply `action` [T * N].

        Returns:
            The rewards, whether each episode terminated, and the values to log by (term, name),
            all [T * N]. The term is "" for a value that belongs to no reward term.
        """
        simulator, before = self.simulator, self.state
        after = simulator.step(before, action)
        next_observation = simulator.get_observation(after)
        features, error = self.encoder.advance_episodes(action, next_observation)
        # The built-in terms that stack read no observation, so theirs is not looked up again.
        observation = None if self._has_stackable_terms else simulator.get_observation(before)
        context = (observation, next_observation, self.features, features)
        transition = Transition(simulator.grid, before, action, after, error, *context)
        terms = self.reward(transition)
        terminated = after.left == 0

        rank = self._used_count + terminated.view(self.trial_count, -1).cumsum(1)
        self._used_count = rank[:, -1:]
        index = (rank % self._pool_size + self._pool_offset).flatten()
        self.state = State._make(field[index] for field in self._pool).where(terminated, after)
        self.features = self._pool_features[index].where(terminated[:, None], features)
        self.encoder.restart_episodes(terminated, index)

        logged = {("", "terminated"): terminated, ("", "success"): transition.success}
        for name, value in terms.items():
            logged[name, f"reward_{name}"] = value
            for key, extra in getattr(self.reward.terms[name], "logged", {}).items():
                logged[name, f"{name}_{key}"] = extra
        return torch.stack(list(terms.values())).sum(0), terminated, logged
