"""One run in W&B or in MLflow. Neither uses its library's global run, since a batch has many."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from agl_env import store
from agl_env.errors import import_extra

MLFLOW_FLUSH_INTERVAL_SECONDS = 5
MLFLOW_MAX_BATCH_SIZE = 1000  # metrics per request


@dataclass(frozen=True)
class RunDescription:
    """What a tracker records about a run when it opens.

    Attributes:
        project: The W&B project, or the MLflow experiment.
        directory: The run's directory, whose name is the run's display name.
        group: The name of a set of runs, such as a sweep.
        settings: The run's settings, by dotted key.
        run_id: The tracker's ID of this run, if it has logged before.
    """

    project: str
    directory: Path
    group: str | None
    settings: Mapping[str, Any]
    run_id: str | None


class Tracker(Protocol):
    """An open run of a tracker, whose `run_id` resumes it."""

    run_id: str

    def __init__(self, run: RunDescription) -> None: ...

    @staticmethod
    def prepare_project(project: str) -> object:
        """Import the library, and create what concurrent runs would race to create."""

    def log_scalars(self, stage_name: str, step: int, scalars: Mapping[str, float]) -> None:
        """Add one point to each learning curve of a stage."""

    def close(self, results: Mapping[str, float] | None) -> None:
        """Record the final scores and end the run; None marks it as failed."""


class WandbTracker:
    """A W&B run. Its local files are in `wandb/`, under `$WANDB_DIR` or the run's directory."""

    def __init__(self, run: RunDescription) -> None:
        wandb = self.prepare_project(run.project)
        self._stage_names: set[str] = set()
        self._run = wandb.init(
            project=run.project,
            name=run.directory.resolve().name,
            group=run.group,
            id=run.run_id,
            resume="allow" if run.run_id else None,
            dir=os.environ.get("WANDB_DIR", run.directory),
            config=dict(run.settings),
            allow_val_change=True,  # the evaluation settings of a resumed run
            reinit="create_new",
            # The console and the system statistics belong to the process, and not to one trial.
            settings=wandb.Settings(
                console="off",
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                symlink=False,
                quiet=True,
            ),
        )
        self.run_id: str = self._run.id

    @staticmethod
    def prepare_project(project: str) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        return import_extra("wandb", "wandb")

    def log_scalars(self, stage_name: str, step: int, scalars: Mapping[str, float]) -> None:
        # W&B's own step must increase, but each stage counts from 0.
        if stage_name not in self._stage_names:
            self._stage_names.add(stage_name)
            self._run.define_metric(f"{stage_name}/*", step_metric=f"{stage_name}/step")
        values = {**scalars, "step": step}
        self._run.log({f"{stage_name}/{name}": value for name, value in values.items()})

    def close(self, results: Mapping[str, float] | None) -> None:
        self._run.summary.update(dict(results or {}))
        self._run.finish(exit_code=int(results is None))


class MlflowTracker:
    """An MLflow run, in the store at `$MLFLOW_TRACKING_URI`; by default ./mlflow.db."""

    def __init__(self, run: RunDescription) -> None:
        self._client, experiment_id = self.prepare_project(run.project)
        self._metrics: list[Any] = []
        self._flush_time = time.monotonic()
        query = f"attributes.run_id = '{run.run_id}'"
        if run.run_id and self._client.search_runs([experiment_id], query):
            self.run_id: str = run.run_id
            self._client.update_run(self.run_id, "RUNNING")
            return
        from mlflow.entities import Param

        tags = {"group": run.group} if run.group else {}
        name = run.directory.resolve().name
        self.run_id = self._client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        params = [Param(key, str(value)) for key, value in run.settings.items()]
        self._client.log_batch(self.run_id, params=params)

    @staticmethod
    def prepare_project(project: str) -> tuple[Any, str]:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow = import_extra("mlflow", "mlflow")
        store.get_cache_directory().mkdir(parents=True, exist_ok=True)
        with FileLock(store.get_cache_directory() / ".mlflow.lock"):
            client = mlflow.MlflowClient()
            experiment = client.get_experiment_by_name(project)
            if experiment is None:
                return client, client.create_experiment(project)
        return client, experiment.experiment_id

    def log_scalars(self, stage_name: str, step: int, scalars: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        timestamp = time.time_ns() // 10**6
        self._metrics += [
            Metric(f"{stage_name}/{name}", float(value), timestamp, step)
            for name, value in scalars.items()
        ]
        if time.monotonic() - self._flush_time > MLFLOW_FLUSH_INTERVAL_SECONDS:
            self._flush_metrics()

    def close(self, results: Mapping[str, float] | None) -> None:
        for key, value in (results or {}).items():
            prefix, _, name = key.partition("/")
            self.log_scalars(prefix, 0, {name: value})
        self._flush_metrics()
        self._client.set_terminated(self.run_id, "FAILED" if results is None else "FINISHED")

    def _flush_metrics(self) -> None:
        for metrics in batched(self._metrics, MLFLOW_MAX_BATCH_SIZE):
            self._client.log_batch(self.run_id, metrics=metrics)
        self._metrics, self._flush_time = [], time.monotonic()


TRACKERS: dict[str, type[Tracker]] = {"wandb": WandbTracker, "mlflow": MlflowTracker}
