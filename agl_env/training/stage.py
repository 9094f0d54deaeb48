"""One stage of training: seeded, logged and resumable.

A stage is a series of rounds. Each round starts from its own seed and ends with a checkpoint, so
a stage that is killed and restarted ends exactly as an uninterrupted one.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from filelock import FileLock
from torch import nn

from agl_env.training.checkpoint import AuxiliaryState, OptimizerState, StageCheckpoint
from agl_env.training.devices import CPU
from agl_env.training.distributed import ProcessGroup
from agl_env.utils.progress import track_progress

CHECKPOINT_SUFFIX = ".checkpoint.safetensors"
type ScalarLogger = Callable[[str, int, Mapping[str, float]], None]  # stage name, step, scalars


@dataclass(frozen=True)
class Round:
    """One round of a stage.

    Attributes:
        index: The number of completed rounds.
        rng: The round's own random stream. torch is seeded from it too.
        metadata: JSON values that the checkpoint stores and the next round receives. If rounds
            set "score", the stage ends with the weights of the highest. Rounds that set "step"
            and "sr" make the report's learning curve.
    """

    index: int
    rng: np.random.Generator
    metadata: dict[str, Any]


@dataclass(frozen=True)
class TrainingStage:
    """Where and how one stage trains.

    Attributes:
        name: Names the checkpoint file and seeds the random stream, so it is a stored name.
        seed: The run's seed.
        device: The training device.
        checkpoint_directory: None keeps no checkpoint.
        logger: Receives the scalars of `log_scalars`.
        process_group: The processes that share the work.
        cuda_graphs: Whether a loop on CUDA may replay its step as a CUDA graph.
    """

    name: str = "train"
    seed: int = 0
    device: torch.device = CPU
    checkpoint_directory: Path | None = None
    logger: ScalarLogger | None = None
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    cuda_graphs: bool = False

    @property
    def checkpoint_path(self) -> Path | None:
        directory = self.checkpoint_directory
        return directory and directory / f"{self.name}{CHECKPOINT_SUFFIX}"

    def with_name(self, name: str) -> Self:
        """Return a stage of the same run with its own checkpoint and random stream."""
        return replace(self, name=name)

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        if self.logger:
            self.logger(self.name, step, scalars)

    def reseed(self, index: int = 0) -> np.random.Generator:
        """Seed torch, and return a NumPy generator, on stream `index` of this stage."""
        # Stream 0 builds the model, which must be equal on every rank; the rounds must differ.
        rank = [self.process_group.rank] if index and self.process_group.rank else []
        rng = np.random.default_rng([self.seed, zlib.crc32(self.name.encode()), index, *rank])
        torch.manual_seed(int(rng.integers(2**63)))
        return rng

    def lock_checkpoint(self) -> AbstractContextManager[Any]:
        """Serialize runs that share this stage: the second finds it finished."""
        if self.checkpoint_directory is None or not self.process_group.is_main_process:
            return nullcontext()
        self.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.checkpoint_directory / f".{self.name}.lock")

    def begin_round(self, checkpoint: StageCheckpoint) -> Round:
        """Seed and return the round that follows those in `checkpoint`."""
        completed = checkpoint.completed_rounds
        metadata = deepcopy(completed[-1]) if completed else {}
        return Round(len(completed), self.reseed(len(completed) + 1), metadata)

    def rounds(
        self,
        count: int,
        model: nn.Module,
        optimizer: OptimizerState,
        auxiliary: AuxiliaryState | None = None,
    ) -> Iterator[Round]:
        """Yield the remaining rounds, and write a checkpoint after each.

        Only the arguments and `Round.metadata` outlive a round. Set any learning-rate
        schedule from `Round.index`, and draw from `Round.rng` or from torch.

        Args:
            count: The total number of rounds.
            model: Restored from the checkpoint; ends with the weights that scored highest.
            optimizer: Restored from the checkpoint.
            auxiliary: Further modules and optimizers to restore, by name.
        """
        with self.lock_checkpoint():
            checkpoint = StageCheckpoint(self.checkpoint_path, model, optimizer, auxiliary)
            for _ in track_progress(range(len(checkpoint.completed_rounds), count), self.name):
                current = self.begin_round(checkpoint)
                yield current
                checkpoint.record_round(current.metadata, self.process_group.is_main_process)
            checkpoint.load_best_weights()
