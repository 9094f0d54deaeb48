"""Training records: TensorBoard events, and the summary with each round's metadata."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from agl_env import store
from agl_env.training.stage import CHECKPOINT_SUFFIX, ScalarLogger
from agl_experiments.artifacts.output_directory import TRAINING_FILE

EVENT_DIRECTORY = "tensorboard"
CURVES_KEY, VAL_KEY, TRAINED_ON_KEY = "curves", "val", "trained_on"  # stored in TRAINING_FILE
ROUNDS_KEY = "rounds"  # stored in a checkpoint's metadata


@contextmanager
def open_event_log(directory: Path) -> Generator[ScalarLogger]:
    """Yield a logger that appends to a new TensorBoard event file in `directory`.

    `SummaryWriter` writes from a thread, where a full disk would print a traceback.
    """
    path = directory / EVENT_DIRECTORY / f"events.out.tfevents.{time.time_ns()}"
    path.parent.mkdir(exist_ok=True)
    with path.open("wb", buffering=0) as file:
        writer = RecordWriter(file)

        def log_scalars(stage_name: str, step: int, scalars: Mapping[str, float]) -> None:
            event = Event(wall_time=time.time(), step=step)
            for name, value in scalars.items():
                event.summary.value.add(tag=f"{stage_name}/{name}", simple_value=value)
            writer.write(event.SerializeToString())

        yield log_scalars


def read_event_log(directory: Path) -> Iterator[tuple[str, int, dict[str, float]]]:
    """Yield the arguments of each call of the loggers of `open_event_log`, in order."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for path in sorted((directory / EVENT_DIRECTORY).glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            if values := event.summary.value:
                scalars = {each.tag.partition("/")[2]: each.simple_value for each in values}
                yield values[0].tag.partition("/")[0], event.step, scalars


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint of each training stage in `directory`."""
    return sorted(directory.glob(f"*{CHECKPOINT_SUFFIX}"))


def write_training_summary(directory: Path, **metadata: Any) -> None:
    """Write the checkpoints' learning curves and `metadata` to `training.json`; delete them."""
    path, checkpoints = directory / TRAINING_FILE, list_checkpoints(directory)
    curves = store.read_json(path)[CURVES_KEY] if path.exists() else {}
    for checkpoint in checkpoints:
        stage_name = checkpoint.name.removesuffix(CHECKPOINT_SUFFIX)
        curves[stage_name] = store.read_metadata(checkpoint)[ROUNDS_KEY]
    store.write_json(path, {CURVES_KEY: curves, **metadata})
    for checkpoint in checkpoints:
        checkpoint.unlink()
