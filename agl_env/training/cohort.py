"""Trials that run the same stage in lockstep, each with its own checkpoint and random stream."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from agl_env import store
from agl_env.errors import AGLError
from agl_env.training.checkpoint import ROUNDS_KEY, AuxiliaryState, OptimizerState, StageCheckpoint
from agl_env.training.stage import Round, TrainingStage
from agl_env.utils.progress import track_progress

# The rounding of a CPU kernel depends on the shape of its batch. Trials are not stacked there, so
# that a trial's result is independent of its batch, its executor and any interruption.
UNSTACKED_DEVICES = ("cpu",)


@dataclass
class Cohort:
    """Trials that have completed equally many rounds.

    Attributes:
        indices: The index of each member in the caller's batch.
        stages: The stage of each member.
        errors: By member. A member that is entered here gets no further round or checkpoint.
    """

    indices: list[int]
    stages: list[TrainingStage]
    errors: dict[int, Exception] = field(default_factory=dict)

    def select_members[T](self, items: Sequence[T]) -> list[T]:
        """Return the members' entries of a sequence over the caller's batch."""
        return [items[index] for index in self.indices]

    def iterate_rounds(
        self,
        count: int,
        models: Sequence[nn.Module],
        optimizers: Sequence[OptimizerState],
        auxiliary: AuxiliaryState | None = None,
    ) -> Iterator[dict[int, Round]]:
        """Yield each remaining round by member, as `TrainingStage.rounds` does for one trial.

        Only a cohort of one can have `auxiliary` state.
        """
        checkpoints: dict[int, StageCheckpoint] = {}
        for member, stage in enumerate(self.stages):
            try:
                checkpoints[member] = StageCheckpoint(
                    stage.checkpoint_path, models[member], optimizers[member], auxiliary
                )
            except AGLError as error:
                self.errors[member] = error
        first = min((len(each.completed_rounds) for each in checkpoints.values()), default=count)
        for _ in track_progress(range(first, count), self.stages[0].name):
            rounds = {m: self.stages[m].begin_round(each) for m, each in checkpoints.items()}
            yield rounds
            checkpoints = {m: each for m, each in checkpoints.items() if m not in self.errors}
            if not checkpoints:
                return
            for member, checkpoint in checkpoints.items():
                is_writer = self.stages[member].process_group.is_main_process
                checkpoint.record_round(rounds[member].metadata, is_writer)
        for checkpoint in checkpoints.values():
            checkpoint.load_best_weights()


def _count_completed_rounds(stage: TrainingStage) -> int | None:
    path = stage.checkpoint_path
    try:
        return len(store.read_metadata(path)[ROUNDS_KEY]) if path and path.exists() else 0
    except AGLError:
        return None  # `iterate_rounds` reports it


def split_by_device[T](items: Sequence[T], device: torch.device) -> list[Sequence[T]]:
    """Split `items` into the groups that `device` processes as one stack."""
    return [[item] for item in items] if device.type in UNSTACKED_DEVICES else [items]


@contextmanager
def _lock_checkpoints(stages: Sequence[TrainingStage]) -> Iterator[None]:
    with ExitStack() as locks:
        # Every process locks in the same order, which rules out a deadlock.
        for stage in sorted(stages, key=lambda stage: str(stage.checkpoint_path)):
            locks.enter_context(stage.lock_checkpoint())
        yield


def iterate_cohorts(
    stages: Sequence[TrainingStage], errors: list[Exception | None]
) -> Iterator[Cohort]:
    """Group trials by their progress, and hold their checkpoints' locks while each group trains.

    Args:
        stages: One per trial, on one device and with distinct checkpoints.
        errors: One per trial. A trial with an error is skipped; a new error is entered here.
    """
    pending = [index for index, error in enumerate(errors) if error is None]
    for group in split_by_device(pending, stages[0].device):
        with _lock_checkpoints([stages[index] for index in group]):
            by_progress = defaultdict(list)
            for index in group:
                by_progress[_count_completed_rounds(stages[index])].append(index)
            for indices in by_progress.values():
                cohort = Cohort(indices, [stages[index] for index in indices])
                yield cohort
                for member, error in cohort.errors.items():
                    errors[indices[member]] = error
