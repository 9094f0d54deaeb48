"""A learned reward term: the disagreement of an ensemble of forward models (Pathak et al., 2019).

PYTHONPATH=examples agl sweep examples/disagreement.toml --out runs/disagreement
"""

import torch
from torch import nn


class Disagreement(nn.Module):
    """`weight` times the ensemble's variance about the next patch, divided by its batch mean."""

    def __init__(self, sizes, weight: float = 0.05, members: int = 3, lr: float = 1e-3):
        super().__init__()
        self.weight, self.action_count = weight, sizes["action"]
        width = sizes["history"] + sizes["action"]
        self.models = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, sizes["patch"]))
            for _ in range(members)
        )
        self.optimizer = torch.optim.Adam(self.parameters(), lr)  # checkpoints keep it

    def predict_patches(self, transition):
        action = nn.functional.one_hot(transition.action, self.action_count)
        inputs = torch.cat([transition.history, action], 1)
        return torch.stack([model(inputs) for model in self.models])  # [members, N, D]

    def forward(self, transition):  # at every step, without gradients
        variance = self.predict_patches(transition).var(0).mean(1)
        self.logged = {"variance": variance}
        return self.weight * variance / variance.mean()

    def update(self, transitions):  # once per rollout, with all of its transitions
        errors = self.predict_patches(transitions) - transitions.next_observation["patch"]
        self.optimizer.zero_grad()
        errors.square().mean().backward()
        self.optimizer.step()
