"""The training reward of one trial, or of a stack of trials, from their settings."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from agl_agents.settings import AgentSettings
from agl_env import plugins
from agl_env.core.simulator import State
from agl_env.rewards import Reward, Transition, get_plugin_name
from agl_env.training.checkpoint import AuxiliaryState
from agl_env.training.devices import CPU

# For each built-in term, its constructor arguments and the settings that they come from.
TERM_SETTINGS = {
    "sparse": {},
    "progress": {"test": "reward.progress"},
    "pbrs": {
        "beta": "reward.beta",
        "gamma": "ppo.gamma",
        "keep_at_timeout": "reward.keep_potential",
    },
    "curiosity": {
        "gate": "reward.gate",
        "lambda_min": "reward.lambda_min",
        "gate_at": "reward.gate_at",
        "psi": "reward.psi",
        "offset": "reward.psi_offset",
        "weight": "reward.curiosity_weight",
    },
}
# The settings that may differ between the trials of a stack.
PER_TRIAL_REWARD_SETTINGS = {
    "terms",
    "gate",
    "lambda_min",
    "psi_offset",
    "curiosity_weight",
    "beta",
}


def has_stackable_terms(settings: AgentSettings) -> bool:
    """Return whether every term is built in and distinct, and so can be stacked and captured."""
    terms = settings.reward.terms
    return len(TERM_SETTINGS.keys() & terms) == len(terms)


def list_reward_settings(settings: AgentSettings) -> frozenset[str]:
    """Return the dotted keys that the chosen terms read."""
    tables = [TERM_SETTINGS.get(term, {}) for term in settings.reward.terms]
    return frozenset(["reward.terms", *(key for table in tables for key in table.values())])


def _concatenate_transitions(transitions: Sequence[Transition]) -> Transition:
    """Join the rows of running episodes."""
    active = torch.cat([transition.before.left for transition in transitions]) > 0

    def concatenate(values: Sequence[Any]) -> Any:
        match values[0]:
            case Tensor():
                return torch.cat(list(values))[active]
            case State() | Transition() as first:
                return type(first)(*map(concatenate, zip(*values, strict=True)))
            case dict() as first:
                return {key: concatenate([value[key] for value in values]) for key in first}
        return values[0]

    return concatenate(transitions)


class TrainingReward(Reward):
    """The rewards of T trials, whose episodes are consecutive blocks of `env_count` rows.

    Args:
        trials: The settings of each trial. Several must all satisfy `has_stackable_terms`.
        sizes: The widths for each term whose constructor has a parameter `sizes`.
        device: The device of the transitions.
        env_count: The rows of each trial in a transition. Only a stack needs it.
    """

    def __init__(
        self,
        trials: Sequence[AgentSettings],
        sizes: Mapping[str, int],
        device: torch.device = CPU,
        env_count: int = 1,
    ) -> None:
        self.trials, self.device, self.env_count = trials, device, env_count
        options = {
            term: {argument: self._merge_setting(key) for argument, key in table.items()}
            for term, table in TERM_SETTINGS.items()
        }
        terms: Sequence[str] = trials[0].reward.terms
        self.term_masks: dict[str, Tensor] = {}
        if len(trials) > 1:
            options["curiosity"]["trial_count"] = len(trials)
            used = {term: [term in each.reward.terms for each in trials] for term in TERM_SETTINGS}
            terms = [term for term, flags in used.items() if any(flags)]
            self.term_masks = {t: self._repeat_per_row(used[t]) for t in terms if not all(used[t])}
        for spec in terms:
            name, term = get_plugin_name(spec), plugins.resolve_plugin("reward", spec)[0]
            built_in = options.get(spec, {})  # not for a user's term with a built-in's name
            options[name] = built_in | trials[0].options.get(name, {})
            if isinstance(term, type) and "sizes" in signature(term).parameters:
                options[name]["sizes"] = sizes
        super().__init__(terms, options)
        for term in self.terms.values():
            if isinstance(term, nn.Module):
                term.to(device)
        self._update_hooks = [
            term.update for term in self.terms.values() if hasattr(term, "update")
        ]
        self._transitions: list[Transition] = []

    def list_learned_state(self) -> AuxiliaryState:
        """Return the terms that are modules, and the terms' optimizers, for a checkpoint."""
        state: dict[str, nn.Module | torch.optim.Optimizer] = {}
        for name, term in self.terms.items():
            if isinstance(term, nn.Module):
                state[f"{name}/model"] = term
            if isinstance(optimizer := getattr(term, "optimizer", None), torch.optim.Optimizer):
                state[f"{name}/optimizer"] = optimizer
        return state

    def update_terms(self) -> None:
        """Call each term's `update` with all transitions since the last call."""
        if self._transitions:
            transitions, self._transitions = _concatenate_transitions(self._transitions), []
            for update in self._update_hooks:
                update(transitions)

    def _repeat_per_row(self, values: Sequence[float]) -> Tensor:
        rows = torch.tensor(values, dtype=torch.float32).repeat_interleave(self.env_count)
        return rows.to(self.device)

    def _merge_setting(self, key: str) -> Any:
        """The common value of a setting; else a value per row, or a mask per name."""
        table, name = key.split(".")
        values = [getattr(getattr(trial, table), name) for trial in self.trials]
        if len(distinct := dict.fromkeys(values)) == 1:
            return values[0]
        if isinstance(values[0], str):
            return {
                each: self._repeat_per_row([value == each for value in values]) for each in distinct
            }
        return self._repeat_per_row(values)

    def has_term(self, trial: int, name: str) -> bool:
        """Return whether `trial` uses the term `name`."""
        return name not in self.term_masks or name in self.trials[trial].reward.terms

    def get_state(self, trial: int = 0) -> dict[str, dict[str, Any]]:
        states = super().get_state(trial)
        return {name: state for name, state in states.items() if self.has_term(trial, name)}

    def __call__(self, transition: Transition) -> dict[str, Tensor]:
        """Return float32 [T * N] for each term; 0 in the rows of trials that do not use it."""
        values = {}
        if self._update_hooks:
            self._transitions.append(transition)
        for name, value in super().__call__(transition).items():
            mask = self.term_masks.get(name)
            values[name] = value.float() if mask is None else value * mask
        return values
