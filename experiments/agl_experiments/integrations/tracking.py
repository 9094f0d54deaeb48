"""Send a run's settings, learning curves and results to the trackers that its config names."""

import logging
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts import run_job, training_log
from agl_experiments.artifacts.output_directory import RESULTS_FILE
from agl_experiments.artifacts.result_schema import CONDITION_COLUMNS
from agl_experiments.artifacts.results import ResultRow, read_results
from agl_experiments.config import Config, TrackingSettings, flatten_tables
from agl_experiments.integrations.trackers import TRACKERS, RunDescription, Tracker

log = logging.getLogger("agl")

TRACKING_FILE = "tracking.json"
# Stored in TRACKING_FILE under "TRACKER:PROJECT": the run's ID, and a digest of the logged rows.
RUN_ID_KEY, RESULTS_KEY = "run_id", "results"
SCORE_COLUMNS = ("sr", "sg", "lift", "blind_sr", "revisit_rate", "excess_steps")


def prepare_trackers(settings: TrackingSettings) -> None:
    """Check the trackers before any work, and create their projects.

    Raises:
        AGLError: A library is not installed, or its store is unavailable.
    """
    for name, project in _list_projects(settings):
        with _convert_tracker_error(name):
            TRACKERS[name].prepare_project(project)


def is_tracked(settings: TrackingSettings, directory: Path) -> bool:
    """Return whether each tracker has received the results that `directory` holds."""
    if not (projects := _list_projects(settings)):
        return True
    if not (directory / RESULTS_FILE).exists():
        return False
    state, digest = _read_state(directory), store.compute_digest(read_results(directory))
    return all(state.get(":".join(each), {}).get(RESULTS_KEY) == digest for each in projects)


class RunTracking:
    """The open trackers of one run. One that fails after it has opened does not stop the run.

    Args:
        config: The run's settings.
        directory: The run's locked directory.
    """

    def __init__(self, config: Config, directory: Path) -> None:
        self._config, self._directory = config, directory
        self._trackers: dict[str, Tracker] = {}  # by "TRACKER:PROJECT"

    @property
    def is_enabled(self) -> bool:
        return bool(_list_projects(self._config.tracking))

    def open(self) -> None:
        """Start or resume the trackers' runs. A new one first receives the curves so far.

        Raises:
            AGLError: A library is not installed, or its store is unavailable.
        """
        settings = flatten_tables(run_job.dump_settings(self._config))
        group = self._config.tracking.group
        for name, project in _list_projects(self._config.tracking):
            key = f"{name}:{project}"
            run_id = _read_state(self._directory).get(key, {}).get(RUN_ID_KEY)
            run = RunDescription(project, self._directory, group, settings, run_id)
            with _convert_tracker_error(name):
                tracker = self._trackers[key] = TRACKERS[name](run)
                if tracker.run_id != run_id:
                    for point in training_log.read_event_log(self._directory):
                        tracker.log_scalars(*point)
            self._write_state(key, tracker, None)

    def log_scalars(self, stage_name: str, step: int, scalars: Mapping[str, float]) -> None:
        """A `ScalarLogger`."""
        for key, tracker in list(self._trackers.items()):
            with self._disable_on_error(key):
                tracker.log_scalars(stage_name, step, scalars)

    def close(self, has_finished: bool = False) -> None:
        """End the trackers' runs, with the directory's results or as failed. Idempotent."""
        for key, tracker in list(self._trackers.items()):
            rows = read_results(self._directory) if has_finished else None
            with self._disable_on_error(key):
                tracker.close(None if rows is None else dict(_name_scores(rows)))
                self._write_state(key, tracker, rows and store.compute_digest(rows))
        self._trackers.clear()

    @contextmanager
    def _disable_on_error(self, key: str) -> Generator[None]:
        try:
            yield
        except Exception as error:
            del self._trackers[key]
            log.warning("tracking to %s stopped: %s; a rerun sends the results", key, error)

    def _write_state(self, key: str, tracker: Tracker, digest: Any) -> None:
        entry = {RUN_ID_KEY: tracker.run_id, RESULTS_KEY: digest}
        store.write_json(
            self._directory / TRACKING_FILE, _read_state(self._directory) | {key: entry}
        )


def _list_projects(settings: TrackingSettings) -> list[tuple[str, str]]:
    return [(name, project) for name in TRACKERS if (project := getattr(settings, name))]


def _read_state(directory: Path) -> dict[str, Any]:
    path = directory / TRACKING_FILE
    return store.read_json(path) if path.exists() else {}


@contextmanager
def _convert_tracker_error(name: str) -> Generator[None]:
    try:
        yield
    except AGLError:
        raise
    except Exception as error:  # the libraries raise their own types, and those of their stores
        reason = " ".join(str(error).split())
        raise AGLError(
            f"cannot log to {name}: {reason}; correct its setup, or omit tracking.{name}"
        ) from error


def _name_scores(rows: Sequence[ResultRow]) -> Iterator[tuple[str, float]]:
    """Yield names such as "test/sr", or "test/budget_8/sr" if the rows differ in their budget."""
    columns = [key for key in CONDITION_COLUMNS if key != "split"]
    varying = [key for key in columns if len({row[key] for row in rows}) > 1]
    for row in rows:
        # MLflow accepts few other characters in a name.
        parts = [re.sub(r"[^\w.-]+", "_", f"{key}_{row[key]}") for key in varying]
        prefix = "/".join([re.sub(r"\W+", "_", row["split"]), *parts])
        yield from ((f"{prefix}/{k}", row[k]) for k in SCORE_COLUMNS if row.get(k) is not None)
