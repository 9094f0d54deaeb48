"""Run sets of variants in one sweep directory, on one executor."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from agl_experiments.run import is_up_to_date
from agl_experiments.sweep.executor import Executor, SweepJob, SweepResources, get_log_path
from agl_experiments.sweep.trials import SweepTrial, VariantInputs, assign_trials, group_trials

log = logging.getLogger("agl")


@dataclass
class TrialRunner:
    """Runs the trials of a sweep whose `directory` is locked.

    Attributes:
        directory: The sweep's directory.
        preprocessing_version: The version that the sweep started with.
        executor: Runs the jobs.
        resources: The executor's resources.
        failures: The error message of each trial that has failed so far, by trial name.
    """

    directory: Path
    preprocessing_version: int
    executor: Executor
    resources: SweepResources
    failures: dict[str, str] = field(default_factory=dict)

    def run_variants(self, pairs: Sequence[VariantInputs], seed_count: int) -> list[SweepTrial]:
        """Run the trials that lack current results and have not failed, and return all trials.

        Raises:
            AGLError: The directory holds different trials, or the executor is unavailable.
        """
        trials = assign_trials(pairs, seed_count, self.directory)
        distinct = {trial.name: trial for trial in trials}.values()
        pending = [
            self._set_tracking_group(trial)
            for trial in distinct
            if trial.name not in self.failures and not is_up_to_date(trial, trial.inputs)
        ]
        log.info("%d of %d trials to run, in %s", len(pending), len(distinct), self.directory)
        device = "cuda" if self.resources.gpus else "cpu"
        if jobs := group_trials(pending, device, self.preprocessing_version):
            self._execute_jobs(jobs)
        return trials

    def _set_tracking_group(self, trial: SweepTrial) -> SweepTrial:
        tracking = trial.config.tracking
        if tracking.group or not (tracking.wandb or tracking.mlflow):
            return trial
        tracking = tracking.model_copy(update={"group": self.directory.resolve().name})
        return replace(trial, config=trial.config.model_copy(update={"tracking": tracking}))

    def _execute_jobs(self, jobs: Sequence[SweepJob]) -> None:
        start_time, trial_count = time.monotonic(), sum(len(job.trials) for job in jobs)
        with closing(self.executor(jobs, self.directory.absolute(), self.resources)) as completions:
            for count, (name, error) in enumerate(completions, 1):
                prefix = f"[{count}/{trial_count}, {time.monotonic() - start_time:.0f} s] {name}"
                if error is None:
                    log.info("%s finished", prefix)
                else:
                    self.failures[name] = error
                    log_path = get_log_path(self.directory, name)
                    log.error("%s failed: %s (see %s)", prefix, error, log_path)
