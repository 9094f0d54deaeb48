"""The checkpoint of one training stage: weights, best weights, optimizer and round metadata."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from agl_env import store
from agl_env.training.weights import convert_to_arrays, convert_to_tensors

# Stored names. Changing one requires a migration.
MODEL_PREFIX, BEST_PREFIX, OPTIMIZER_PREFIX = "model/", "best/", "optimizer/"
AUXILIARY_PREFIX = "auxiliary/"
ROUNDS_KEY, SCORE_KEY = "rounds", "score"


class OptimizerState(Protocol):
    """The part of `torch.optim.Optimizer` that a checkpoint uses."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None: ...


type AuxiliaryState = Mapping[str, nn.Module | torch.optim.Optimizer]


def _dump_state(owner: nn.Module | OptimizerState, prefix: str) -> dict[str, np.ndarray]:
    if isinstance(owner, nn.Module):
        return convert_to_arrays(owner.state_dict(), prefix)
    tensors = {
        f"{index}/{name}": value
        for index, moments in owner.state_dict()["state"].items()
        for name, value in moments.items()
    }
    return convert_to_arrays(tensors, prefix)


def _load_state(owner: nn.Module | OptimizerState, tensors: dict[str, torch.Tensor]) -> None:
    if isinstance(owner, nn.Module):
        owner.load_state_dict(tensors)
        return
    state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        index, _, name = key.partition("/")
        state[int(index)][name] = value
    owner.load_state_dict({**owner.state_dict(), "state": dict(sorted(state.items()))})
    if isinstance(owner, torch.optim.Optimizer):
        # A fused optimizer needs the moments in the memory format of their weight.
        for weight, moments in owner.state.items():
            for name, value in moments.items():
                if value.shape == weight.shape:
                    moments[name] = torch.empty_like(weight).copy_(value)


class StageCheckpoint:
    """Loads its arguments from `path` if that exists, and records each further round.

    Args:
        path: None keeps no file.
        model: The trained module.
        optimizer: Its optimizer.
        auxiliary: Further modules and optimizers by name, of which no best version is kept.
    """

    def __init__(
        self,
        path: Path | None,
        model: nn.Module,
        optimizer: OptimizerState,
        auxiliary: AuxiliaryState | None = None,
    ) -> None:
        self.path, self.model = path, model
        self.owners: dict[str, nn.Module | OptimizerState] = {
            MODEL_PREFIX: model,
            OPTIMIZER_PREFIX: optimizer,
            **{f"{AUXILIARY_PREFIX}{name}/": each for name, each in (auxiliary or {}).items()},
        }
        self.best_weights: dict[str, np.ndarray] = {}
        self.completed_rounds: list[dict[str, Any]] = []
        if path and path.exists():
            arrays, metadata = store.read_arrays(path)
            self.completed_rounds = metadata[ROUNDS_KEY]
            self.best_weights = {k: v for k, v in arrays.items() if k.startswith(BEST_PREFIX)}
            for prefix, owner in self.owners.items():
                if tensors := convert_to_tensors(arrays, prefix):
                    _load_state(owner, tensors)

    def record_round(self, metadata: dict[str, Any], write: bool = True) -> None:
        """Append a finished round, and with `write` store the checkpoint."""
        score = metadata.get(SCORE_KEY)
        if score is not None and all(
            score >= past.get(SCORE_KEY, score) for past in self.completed_rounds
        ):
            self.best_weights = convert_to_arrays(self.model.state_dict(), BEST_PREFIX)
        self.completed_rounds.append(metadata)
        if self.path and write:
            arrays = dict(self.best_weights)
            for prefix, owner in self.owners.items():
                arrays |= _dump_state(owner, prefix)
            store.write_arrays(self.path, arrays, **{ROUNDS_KEY: self.completed_rounds})

    def load_best_weights(self) -> None:
        """Load the weights of the round with the highest score, if any round had a score."""
        if self.best_weights:
            self.model.load_state_dict(convert_to_tensors(self.best_weights, BEST_PREFIX))
