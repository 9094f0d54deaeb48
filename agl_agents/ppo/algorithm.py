"""Masked PPO on a stack of T trials. Given the same random draws, each matches SB3's MaskablePPO.

An iteration has static shapes and never synchronises with an accelerator, so it can be replayed
as one CUDA graph.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from agl_agents.ppo.environment import TrainingEnvironment
from agl_agents.ppo.optimizer import StackedAdam
from agl_agents.ppo.policy import ActorCritic
from agl_agents.settings import PPOSettings
from agl_env.training.capture import UniformBuffer

LOSS_NAMES = ("policy_loss", "value_loss", "entropy", "approx_kl")
# The settings that may differ between the trials of a stack.
PER_TRIAL_PPO_SETTINGS = (
    "lr",
    "anneal",
    "gamma",
    "gae_lambda",
    "clip",
    "entropy",
    "value",
    "grad_clip",
    "target_kl",
)
# Sizes the pool of replacement episodes. Optimal episodes of the default protocol take 4.5 moves.
EXPECTED_EPISODE_LENGTH = 4


class Samples(NamedTuple):
    """Tensors [T, n, ...]."""

    features: Tensor
    is_illegal: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


def compute_advantages(
    rewards: Tensor, values: Tensor, terminated: Tensor, gamma: Tensor, gae_lambda: Tensor
) -> Tensor:
    """Generalised advantage estimation. No value is bootstrapped across a termination.

    Args:
        rewards: [T, N, S].
        values: [T, N, S + 1]; the last is that of the state after the rollout.
        terminated: bool [T, N, S].
        gamma: [T, 1].
        gae_lambda: [T, 1].

    Returns:
        [T, N, S].
    """
    discount = gamma[..., None] * ~terminated
    delta = rewards + discount * values[..., 1:] - values[..., :-1]
    decay, advantages = gae_lambda[..., None] * discount, [delta[..., -1]]
    for t in reversed(range(rewards.shape[-1] - 1)):
        advantages.append(delta[..., t].addcmul(decay[..., t], advantages[-1]))
    return torch.stack(advantages[::-1], -1)


class StackedPPO:
    """Trains `policy`, the result of `stack_modules`, with one `PPOSettings` per trial.

    Each iteration collects one rollout in every environment, and updates on all of them.

    Attributes:
        uniform: All random inputs. Draw them before `start_episodes` and `run_iteration`.
        progress: A scalar from 0 to 1, which anneals the learning rates.
        metric_keys: The (term, name) of each column that `run_iteration` returns.
    """

    def __init__(
        self,
        policy: ActorCritic,
        environments: Sequence[TrainingEnvironment],
        trials: Sequence[PPOSettings],
    ) -> None:
        self.policy, self.environments, self.reward = policy, environments, environments[0].reward
        self.settings, self.trial_count = trials[0], len(trials)
        self.device = device = self.reward.device
        self.optimizer = StackedAdam(policy, len(trials))
        self.coefficients = {
            name: torch.tensor([[float(getattr(each, name))] for each in trials], device=device)
            for name in PER_TRIAL_PPO_SETTINGS
        }
        self.progress = torch.zeros((), device=device)
        rollout_size = self.reward.env_count * self.settings.rollout
        self.sample_count = count = len(environments) * rollout_size
        pool_size = max(self.reward.env_count, rollout_size // EXPECTED_EPISODE_LENGTH)
        action_count = environments[0].simulator.grid.action_count
        sizes = [
            2 * pool_size * len(environments),
            count * action_count,
            count * self.settings.epochs,
        ]
        self.uniform = UniformBuffer(len(trials), sum(sizes), device)
        task_draws, action_draws, self.order_draws = self.uniform.values.split(sizes, 1)
        self.task_draws = task_draws.chunk(len(environments), 1)
        self.action_draws = action_draws.chunk(len(environments), 1)

    @torch.no_grad()
    def start_episodes(self) -> None:
        """Start new episodes in all environments."""
        for environment, draws in zip(self.environments, self.task_draws, strict=True):
            environment.start_episodes(draws[:, : 2 * self.reward.env_count])

    def run_iteration(self) -> Tensor:
        """Collect the rollouts and update the policy. Returns the mean metrics [T, columns]."""
        rollouts, means = [], []
        for index, environment in enumerate(self.environments):
            samples, metrics = self.collect_rollout(index)
            self.reward.update_terms()  # while the first transition's tensors are intact
            environment.store_episodes()
            rollouts.append(samples)
            means.append(torch.stack(list(metrics.values()), 1))
        self.metric_keys = [*metrics, *(("", name) for name in LOSS_NAMES)]
        if len(rollouts) > 1:
            samples = Samples._make(torch.cat(field, 1) for field in zip(*rollouts, strict=True))
        return torch.cat([torch.stack(means).mean(0), self.update_policy(samples)], 1)

    @torch.no_grad()
    def collect_rollout(self, index: int = 0) -> tuple[Samples, dict[tuple[str, str], Tensor]]:
        """Return the samples of environment `index`, and the mean [T] of each logged value."""
        environment, shape = self.environments[index], (self.trial_count, self.reward.env_count, -1)
        environment.prepare_episodes(self.task_draws[index])
        draws = self.action_draws[index].reshape(
            len(environment.features), self.settings.rollout, -1
        )
        gumbel = -(-draws.clamp(min=1e-300).log()).log().float()
        steps, logged = [], defaultdict(list)
        for noise in gumbel.unbind(1):
            features, is_illegal = environment.features, ~environment.get_action_mask()
            log_pi = self.policy.compute_log_policy(features, is_illegal)
            action = (log_pi + noise).argmax(-1)
            reward, terminated, values = environment.step(action)
            steps.append((features, is_illegal, action, log_pi, reward, terminated))
            for key, value in values.items():
                logged[key].append(value.reshape(self.trial_count, -1))
        features, is_illegal, actions, log_pi, rewards, terminated = (
            torch.stack(field, 1) for field in zip(*steps, strict=True)
        )
        last_value = self.policy.compute_value(environment.features)[:, None]
        value = torch.cat([self.policy.compute_value(features), last_value], 1).view(shape)
        gamma, gae_lambda = self.coefficients["gamma"], self.coefficients["gae_lambda"]
        advantages = compute_advantages(
            rewards.view(shape), value, terminated.view(shape), gamma, gae_lambda
        )
        actions = actions[..., None]
        fields = [features, is_illegal, actions, log_pi.gather(2, actions).squeeze(2)]
        fields += (advantages.flatten(0, 1), (advantages + value[..., :-1]).flatten(0, 1))
        samples = Samples._make(
            field.view(self.trial_count, -1, *field.shape[2:]) for field in fields
        )
        return samples, {key: torch.cat(each, 1).float().mean(1) for key, each in logged.items()}

    def update_policy(self, samples: Samples) -> Tensor:
        """Take the gradient steps of all epochs. Returns the mean of `LOSS_NAMES`, [T, 4]."""
        c, trial_count = self.coefficients, self.trial_count
        lr, max_kl = c["lr"] * (1 - c["anneal"] * self.progress), 1.5 * c["target_kl"]
        orders = self.order_draws.unflatten(1, (self.settings.epochs, -1)).argsort(-1)
        first_row = self.sample_count * torch.arange(trial_count, device=self.device)[:, None]
        minibatches = (
            Samples._make(minibatch)
            for order in orders.unbind(1)
            for minibatch in zip(
                *(self._split_minibatches(field, order + first_row) for field in samples),
                strict=True,
            )
        )
        active = torch.ones_like(lr, dtype=torch.bool)
        history, weights = [], []
        for minibatch in minibatches:
            policy_loss, value_loss, entropy, kl = losses = self._compute_losses(minibatch)
            history.append(torch.cat(losses, 1).detach())
            weights.append(active)
            active = active & (kl <= max_kl)
            if self.device.type == "cpu" and not active.any():
                break
            loss = policy_loss - c["entropy"] * entropy + c["value"] * value_loss
            self.optimizer.step(loss.sum(), lr, c["grad_clip"], active)
        weight = torch.stack(weights)
        return torch.where(weight, torch.stack(history), 0).sum(0) / weight.sum(0)

    def _split_minibatches(self, field: Tensor, order: Tensor) -> Sequence[Tensor]:
        shuffled = field.flatten(0, 1).index_select(0, order.flatten()).view(field.shape)
        size = self.settings.minibatch
        # The standard deviation of one advantage is NaN, so a last minibatch of one is dropped.
        return shuffled.split(size, 1)[: -1 if self.sample_count % size == 1 else None]

    def _compute_losses(self, batch: Samples) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The values of `LOSS_NAMES`, each [T, 1]."""
        log_pi = self.policy.compute_log_policy(batch.features, batch.is_illegal)
        log_ratio = log_pi.gather(2, batch.actions).squeeze(2) - batch.log_probs
        ratio, clip = log_ratio.exp(), self.coefficients["clip"]
        std, mean = torch.std_mean(batch.advantages, 1, keepdim=True)
        advantage = (batch.advantages - mean) / (std + 1e-8)
        surrogate = torch.min(advantage * ratio, advantage * ratio.clamp(1 - clip, 1 + clip))
        value_error = self.policy.compute_value(batch.features) - batch.returns
        return (
            -surrogate.mean(1, keepdim=True),
            value_error.square().mean(1, keepdim=True),
            -(log_pi.exp() * log_pi).sum(2).mean(1, keepdim=True),
            (ratio.detach() - 1 - log_ratio.detach()).mean(1, keepdim=True),
        )
