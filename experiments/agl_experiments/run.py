"""`agl run`: from images to a trained agent and its report. A single run is a batch of one."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from glob import escape
from pathlib import Path

from agl_encoders.versions import PREPROCESSING_VERSION
from agl_env import store
from agl_env.errors import AGLError
from agl_env.training.devices import select_device
from agl_env.training.stage import ScalarLogger
from agl_experiments.artifacts import agent_loading, run_job, training_log
from agl_experiments.artifacts.evaluation_files import has_current_results, write_evaluation
from agl_experiments.artifacts.output_directory import (
    AGENT_FILE,
    CONFIG_FILE,
    EVALUATION_FILE,
    JOB_FILE,
    MATCHER_FILE,
    REPORT_FILE,
    TRAINING_FILE,
    lock_output_directory,
)
from agl_experiments.artifacts.results import ResultRow, read_results
from agl_experiments.config import Config
from agl_experiments.evaluate import EXAMPLE_ROW_COUNT, evaluate_batch
from agl_experiments.evaluation_plan import build_cue_extractor
from agl_experiments.inputs import RunInputs, compute_input_key, load_inputs, resolve_config
from agl_experiments.integrations.tracking import RunTracking, is_tracked, prepare_trackers
from agl_experiments.memory import check_trial_memory
from agl_experiments.train import Trial, train_batch

log = logging.getLogger("agl")

RUNS_DIRECTORY = Path("runs")


def run(
    config: Config, out: str | Path | None = None, shared: Path | None = None, report: bool = True
) -> list[ResultRow]:
    """Train, evaluate and report, skipping each step whose stored output is current.

    Args:
        config: The run's settings.
        out: The output directory. Default: the one under runs/ that holds this run, or a new one.
        shared: A directory through which runs share their matcher and their pretraining.
        report: Write the report. If False, examples are recorded for the first row only.

    Returns:
        The result rows.

    Raises:
        AGLError: The settings or inputs are invalid, or `out` holds a different run.
    """
    return read_results(complete_run(config, out, shared, report))


def complete_run(
    config: Config,
    out: str | Path | None = None,
    shared: Path | None = None,
    report: bool = True,
    loggers: Sequence[ScalarLogger] = (),
) -> Path:
    """Do the work of `run`, with further `loggers` of training, and return the output directory."""
    config = resolve_config(config)
    check_trial_memory(config, select_device(config.device))
    prepare_trackers(config.tracking)
    get_inputs = cache(partial(load_inputs, config))
    directory = _find_default_directory(config, get_inputs) if out is None else Path(out)
    inputs = get_inputs(run_job.read_preprocessing_version(directory))
    (error,) = run_batch([Trial(config, directory, loggers=tuple(loggers))], inputs, shared, report)
    if error is not None:
        raise error
    log.info("results and report are in %s", directory)
    return directory


def _find_default_directory(config: Config, get_inputs: Callable[[int], RunInputs]) -> Path:
    """Prefer a stored run that can continue as `config`, as after its data has moved."""
    prefix = config.agent.rpartition(":")[2]
    settings = {run_job.COMMAND_KEY: "run", **run_job.dump_settings(config)}
    for directory in sorted(RUNS_DIRECTORY.glob(f"{escape(prefix)}-{'[0-9a-f]' * 6}")):
        try:
            stored = run_job.read_job(directory)
        except AGLError:  # another run's damaged file must not block this one
            continue
        if stored is None or run_job.find_changed_setting(stored, settings):
            continue
        inputs = get_inputs(run_job.read_preprocessing_version(directory))
        has_same_data = bool(inputs.train) or stored.get("data") == settings["data"]
        job = inputs.build_job(config)
        if has_same_data and not run_job.find_run_conflict(directory, stored, job):
            return directory
    job = get_inputs(PREPROCESSING_VERSION).build_job(config)
    return RUNS_DIRECTORY / f"{prefix}-{store.compute_digest(job)[:6]}"


def compute_batch_key(config: Config) -> str | None:
    """Return a key that is equal for trials that can run as one batch; None if it runs alone."""
    learner_class = agent_loading.get_learner_class(config.agent)
    agent_key = learner_class.get_batch_key(config) if learner_class else None
    if agent_key is None:
        return None
    # A matcher that the run fits, and so the feature tables of a batch, depend on the seed.
    seed = config.seed if agent_loading.has_seeded_matcher(config) else None
    return store.compute_digest(learner_class, agent_key, compute_input_key(config), seed)


def is_up_to_date(trial: Trial, inputs: RunInputs) -> bool:
    """Return whether `run_batch` would leave the job and the results of `trial` unchanged."""
    return (
        _is_trained(trial)
        and run_job.read_job(trial.directory) == inputs.build_job(trial.config)
        and has_current_results(trial.directory, inputs.compute_result_digest(trial.config))
        and is_tracked(trial.config.tracking, trial.directory)
    )


def run_batch(
    trials: Sequence[Trial],
    inputs: RunInputs,
    shared_directory: Path | None = None,
    report: bool = False,
) -> list[Exception | None]:
    """Run or resume trials together.

    Args:
        trials: One trial, or several with equal `compute_batch_key`.
        inputs: The `load_inputs` of any of them.
        shared_directory: As in `train_batch`.
        report: Write a report in each trial's directory.

    Returns:
        For each trial, the exception that stopped it, or None. The other trials are unaffected.
    """
    errors: dict[Path, Exception] = {}

    def apply_step(
        step: Callable[[list[Trial]], Sequence[Exception | None] | None], selected: Sequence[Trial]
    ) -> None:
        """Call `step` on the selected trials that have not failed, and record their errors."""
        if not (live := [trial for trial in selected if trial.directory not in errors]):
            return
        try:
            step_errors = step(live) or [None] * len(live)
        except Exception as error:
            step_errors = [error] * len(live)
        errors.update({t.directory: e for t, e in zip(live, step_errors, strict=True) if e})

    with ExitStack() as locks:
        trackings = {
            trial.directory: RunTracking(trial.config, trial.directory) for trial in trials
        }
        for trial in trials:
            apply_step(lambda live: _open_trial(live[0], inputs, locks), [trial])
            apply_step(lambda live: _open_tracking(live[0], inputs, trackings, locks), [trial])
        untrained = [
            replace(trial, loggers=(*trial.loggers, trackings[trial.directory].log_scalars))
            for trial in trials
            if not _is_trained(trial)
        ]
        apply_step(lambda live: train_batch(live, inputs, shared_directory), untrained)
        groups: dict[bytes, list[Trial]] = {}
        for trial in trials:
            apply_step(lambda live: _queue_evaluation(live[0], inputs, groups), [trial])
        for group in groups.values():
            apply_step(lambda live: _evaluate_trials(live, inputs, report), group)
        for trial in trials:
            apply_step(lambda live: trackings[live[0].directory].close(has_finished=True), [trial])
        for trial in trials if report else ():
            apply_step(lambda live: _write_missing_report(live[0].directory), [trial])
    return [errors.get(trial.directory) for trial in trials]


def _is_trained(trial: Trial) -> bool:
    """Weights that were deleted, as damaged ones must be, are trained again."""
    names = [TRAINING_FILE]
    if agent_loading.get_learner_class(trial.config.agent):
        names.append(AGENT_FILE)
    if agent_loading.has_trainable_matcher(trial.config):
        names.append(MATCHER_FILE)
    return all((trial.directory / name).exists() for name in names)


def _open_trial(trial: Trial, inputs: RunInputs, locks: ExitStack) -> None:
    """Lock the trial's directory, and delete what does not apply to the coming training."""
    directory, job = trial.directory, inputs.build_job(trial.config)
    find_conflict = partial(run_job.find_run_conflict, directory)
    locks.enter_context(lock_output_directory(directory, job, find_conflict))
    if not (directory / CONFIG_FILE).exists():
        store.write_text(directory / CONFIG_FILE, trial.config.to_toml())
    if _is_trained(trial):
        return
    for name in (EVALUATION_FILE, TRAINING_FILE):  # they describe earlier weights
        (directory / name).unlink(missing_ok=True)
    if key := run_job.find_changed_source(store.read_json(directory / JOB_FILE), job):
        log.info("the %s source code has changed, so training in %s restarts", key, directory)
        for checkpoint in training_log.list_checkpoints(directory):
            checkpoint.unlink()
        _update_job(trial, inputs)


def _open_tracking(
    trial: Trial, inputs: RunInputs, trackings: dict[Path, RunTracking], stack: ExitStack
) -> None:
    """Open the trial's trackers if it has anything to log. `stack` ends them as failed."""
    tracking = trackings[trial.directory]
    if tracking.is_enabled and not is_up_to_date(trial, inputs):
        stack.callback(tracking.close)
        tracking.open()


def _update_job(trial: Trial, inputs: RunInputs) -> None:
    """Record the current paths and evaluation settings."""
    stored, job = store.read_json(trial.directory / JOB_FILE), inputs.build_job(trial.config)
    if run_job.get_settings(stored) != run_job.get_settings(job):
        store.write_text(trial.directory / CONFIG_FILE, trial.config.to_toml())
    if stored != job:
        store.write_json(trial.directory / JOB_FILE, job)


def _queue_evaluation(trial: Trial, inputs: RunInputs, groups: dict[bytes, list[Trial]]) -> None:
    """Add a trained trial with stale results to the group that has its matcher's weights."""
    _update_job(trial, inputs)
    if not has_current_results(trial.directory, inputs.compute_result_digest(trial.config)):
        matcher_path = trial.directory / MATCHER_FILE
        weights = store.read_arrays(matcher_path)[0] if matcher_path.exists() else {}
        key = b"".join(weights[name].tobytes() for name in sorted(weights))
        groups.setdefault(key, []).append(trial)


def _evaluate_trials(
    trials: Sequence[Trial], inputs: RunInputs, report: bool
) -> list[Exception | None]:
    """Evaluate the stored weights, so that the results equal those of `agl eval`."""
    config = trials[0].config
    device, settings = select_device(config.device), config.eval
    extractor = agent_loading.load_run_extractor(trials[0].directory, config)
    agents, errors = {}, dict[int, Exception]()
    for index, trial in enumerate(trials):
        try:
            agents[index] = agent_loading.load_trained_agent(
                trial.directory, trial.config, extractor, device
            )
        except AGLError as error:
            errors[index] = error
    if agents:
        cue_extractor = build_cue_extractor(
            config, settings, extractor, inputs.preprocessing_version
        )
        row_count = EXAMPLE_ROW_COUNT if report else 1
        evaluations = evaluate_batch(
            list(agents.values()), inputs.cases, settings, cue_extractor, row_count
        )
        for index, evaluation in zip(agents, evaluations, strict=True):
            digest = inputs.compute_result_digest(trials[index].config)
            write_evaluation(trials[index].directory, evaluation, digest, settings.geojson)
    return [errors.get(index) for index in range(len(trials))]


def _write_missing_report(directory: Path) -> None:
    if not (directory / REPORT_FILE).exists():
        from agl_experiments.report import write_report  # imports pandas

        write_report([directory], directory)
