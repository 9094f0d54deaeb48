"""Masked PPO in one file. The environments, the rollout and the update all stay on one device."""

from dataclasses import dataclass

import gymnasium as gym
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical

from agl_env.wrappers import VectorSearchFeatures
from agl_experiments import evaluate_agent

ACTION_COUNT = 4


@dataclass
class Settings:
    data: str = "synthetic"
    """A path or a dataset name."""
    matcher: str = "pretrained"
    """The matcher whose evidence the policy observes."""
    device: str = "cpu"
    """cpu or cuda."""
    split: str = "test"
    """The scenes to score the policy on."""
    seed: int = 0
    steps: int = 400_000
    env_count: int = 256
    rollout_length: int = 16
    epochs: int = 4
    minibatch_size: int = 1024
    learning_rate: float = 3e-3
    gamma: float = 0.9
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    entropy_weight: float = 0.01


def create_mlp(in_features: int, out_features: int) -> nn.Module:
    hidden = [nn.Linear(in_features, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(64, out_features))


class ActorCritic(nn.Module):
    """Its input is `VectorSearchFeatures`: position [2], steps_left [1], action_mask [4], ..."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.actor, self.critic = create_mlp(width, ACTION_COUNT), create_mlp(width, 1)

    def get_distribution(self, observations: Tensor) -> Categorical:
        is_illegal = observations[..., 3 : 3 + ACTION_COUNT] == 0
        logits = self.actor(observations).masked_fill(is_illegal, -1e9)
        return Categorical(logits=logits, validate_args=False)

    def get_value(self, observations: Tensor) -> Tensor:
        return self.critic(observations)[..., 0]

    def forward(self, observations: Tensor) -> Tensor:
        """Return the greedy actions [N], which is what `evaluate_agent` calls."""
        return self.get_distribution(observations).logits.argmax(-1)


@torch.no_grad()
def collect_rollout(
    model: ActorCritic, envs: gym.vector.VectorEnv, observations: Tensor, settings: Settings
) -> tuple[list[Tensor], Tensor]:
    """Return observations, actions, log-probabilities, advantages and returns [T * N, ...].

    The second result is the last observations, from which the next rollout continues.
    """
    steps = []
    for _ in range(settings.rollout_length):
        distribution = model.get_distribution(observations)
        actions = distribution.sample()
        next_observations, rewards, terminated, _, _ = envs.step(actions)
        steps.append((observations, actions, distribution.log_prob(actions), rewards, terminated))
        observations = next_observations
    inputs, actions, log_probs, rewards, terminated = map(torch.stack, zip(*steps, strict=True))

    values = model.get_value(torch.cat([inputs, observations[None]]))
    discounts = settings.gamma * ~terminated  # the budget terminates an episode; none is truncated
    advantages = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(settings.rollout_length - 1)):
        advantages[t] += settings.gae_lambda * discounts[t] * advantages[t + 1]
    batch = [inputs, actions, log_probs, advantages, advantages + values[:-1]]
    return [tensor.flatten(0, 1) for tensor in batch], observations


def update_model(
    model: ActorCritic, optimizer: torch.optim.Optimizer, batch: list[Tensor], settings: Settings
) -> None:
    for _ in range(settings.epochs):
        order = torch.randperm(len(batch[0]), device=settings.device)
        for indices in order.split(settings.minibatch_size):
            inputs, actions, old_log_probs, advantages, returns = (x[indices] for x in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
            distribution = model.get_distribution(inputs)
            ratio = (distribution.log_prob(actions) - old_log_probs).exp()
            clipped_ratio = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
            policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
            value_loss = (model.get_value(inputs) - returns).square().mean()
            entropy = distribution.entropy().mean()
            optimizer.zero_grad()
            (policy_loss + 0.5 * value_loss - settings.entropy_weight * entropy).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


def main(settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    envs = VectorSearchFeatures(
        gym.make_vec(
            "AGL/Raster-v0",
            settings.env_count,
            dataset=settings.data,
            matcher=settings.matcher,
            device=settings.device,
            autoreset_mode="SameStep",
        )
    )
    observations = envs.reset(seed=settings.seed)[0]
    model = ActorCritic(observations.shape[1]).to(settings.device)
    optimizer = torch.optim.Adam(model.parameters(), settings.learning_rate)
    update_count = max(1, settings.steps // (settings.env_count * settings.rollout_length))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, update_count)
    for _ in range(update_count):
        batch, observations = collect_rollout(model, envs, observations, settings)
        update_model(model, optimizer, batch, settings)
        schedule.step()

    (row,) = evaluate_agent(
        model, envs, split=settings.split, training_env=envs, device=settings.device
    )
    print(f"SR {row['sr']:.3f}, blind optimum {row['blind_sr']:.3f}")


if __name__ == "__main__":
    main(tyro.cli(Settings))
