"""A sweep from start to end: validate all trials, run the pending ones, and report."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from agl_env.errors import AGLError, build_name_error, import_extra
from agl_experiments.artifacts import results, run_job
from agl_experiments.artifacts.output_directory import lock_output_directory
from agl_experiments.config import Config
from agl_experiments.sweep.executor import (
    EXECUTORS,
    TRIALS_DIRECTORY,
    SweepResources,
)
from agl_experiments.sweep.spec import SweepSpec, Variant

if TYPE_CHECKING:
    from agl_experiments.sweep.trials import SweepTrial

log = logging.getLogger("agl")


@dataclass(frozen=True)
class SweepResult:
    """The outcome of `sweep`.

    Attributes:
        out: The sweep's directory.
        rows: The result rows of the trials that finished.
        failures: The error message of each trial that failed, by trial name.
        baseline: The label that the other variants are compared with, if it has rows.
        best: After a search, the config that it chose for each variant, by label.
    """

    out: Path
    rows: list[results.ResultRow]
    failures: dict[str, str]
    baseline: str | None
    best: dict[str, Config] = field(default_factory=dict)


def sweep(
    source: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    seeds: int | None = None,
    proposals: int | None = None,
    variants: Sequence[str] = (),
    executor: str = "local",
    workers: int | None = None,
    gpus: float | None = None,
    batch_size: int | None = None,
    sbatch: Mapping[str, str] | None = None,
    **overrides: Any,
) -> SweepResult:
    """Run the trials that `out` lacks current results of, then write the results and the report.

    Args:
        source: A preset name, the path of a sweep file, or its content.
        out: The output directory. Default: one under runs/, named after the base config.
        seeds: The number of seeds. Default: the file's.
        proposals: The number of proposals of a search. Default: the file's.
        variants: The names or labels of the variants to run. Default: all.
        executor: local, inline, ray or slurm.
        workers: Batches that run at once. Default: one per core, or one per GPU.
        gpus: GPUs per batch, in [0, 1].
        batch_size: The maximum number of trials that train as one batch.
        sbatch: Options for Slurm.
        **overrides: Config keys, with dicts for tables, that override the base config.

    Returns:
        The rows and the failures. A trial that fails does not stop the others.

    Raises:
        AGLError: An argument or a variant is invalid, or `out` holds different trials.
    """
    if executor not in EXECUTORS:
        raise build_name_error("executor", executor, EXECUTORS)
    if sbatch and executor != "slurm":
        raise AGLError(f"--sbatch requires --executor slurm, got {executor}")
    for name, value in {"workers": workers, "batch_size": batch_size}.items():
        if value is not None and value < 1:
            raise AGLError(f"{name} must be at least 1, got {value}")
    spec = SweepSpec.load(source)
    if seeds is not None:
        spec = SweepSpec.load(dict(spec) | {"seeds": seeds})
    if proposals is not None:
        if spec.search is None:
            raise AGLError("--proposals requires a [search] table in the sweep file")
        spec = SweepSpec.load(dict(spec) | {"search": dict(spec.search) | {"proposals": proposals}})
    spec = spec.apply_overrides(overrides)
    selected = spec.expand_variants([variants] if isinstance(variants, str) else variants)
    if spec.search:
        import_extra("optuna", "optuna")

    # These import torch, so a misspelt key is rejected without that delay.
    from agl_experiments.integrations.tracking import prepare_trackers
    from agl_experiments.sweep import default_directory
    from agl_experiments.sweep.runner import TrialRunner
    from agl_experiments.sweep.search import Search, plan_studies
    from agl_experiments.sweep.trials import load_variant_inputs

    gpus = _resolve_gpus(selected, gpus, executor)
    resources = SweepResources(workers, gpus, sbatch or {}, batch_size)
    name = "sweep" if isinstance(source, Mapping) else Path(source).stem
    directory = default_directory.get_default_directory(name, spec) if out is None else Path(out)
    version = run_job.read_preprocessing_version(directory)  # added trials follow the first ones
    pairs = load_variant_inputs(selected, version)
    studies = plan_studies(spec.search, selected) if spec.search else []
    content_keys = default_directory.compute_content_keys(spec, pairs)
    if out is None and not directory.exists():
        directory = default_directory.find_moved_sweep(name, content_keys) or directory
    for tracking in {variant.config.tracking for variant in selected}:
        prepare_trackers(tracking)
    job = {run_job.COMMAND_KEY: "sweep", run_job.VERSION_KEY: version}
    with lock_output_directory(directory, job, run_job.find_changed_command):
        if out is None:
            default_directory.record_content_keys(directory, content_keys)
        runner = TrialRunner(directory, version, resolve_name(EXECUTORS[executor]), resources)
        best = {}
        if spec.search:
            search = Search(spec.search, studies, runner)
            search.run_rounds()
            pairs = search.select_best_variants()
            best = {variant.label: variant.config for variant, _ in pairs}
        trials = runner.run_variants(pairs, spec.seeds)
        rows = _collect_rows(trial for trial in trials if trial.name not in runner.failures)
        baseline = spec.baseline if any(row["variant"] == spec.baseline for row in rows) else None
        if rows:
            from agl_experiments.report import write_report

            results.write_results(directory, rows)
            write_report([directory], directory, baseline)
            log.info("results and report are in %s", directory)
    return SweepResult(directory, rows, runner.failures, baseline, best)


def _collect_rows(trials: Iterable[SweepTrial]) -> list[results.ResultRow]:
    return [
        {
            "variant": trial.variant.label,
            **row,
            "params": trial.variant.params,
            "trial": f"{TRIALS_DIRECTORY}/{trial.name}",
        }
        for trial in trials
        for row in results.read_results(trial.directory)
    ]


def _resolve_gpus(variants: Sequence[Variant], requested: float | None, executor: str) -> float:
    """Return the GPUs per batch. A cluster's GPUs are used only on request."""
    from agl_env.training.devices import select_device

    if requested is not None and not 0 <= requested <= 1:
        raise AGLError(f"gpus must be in [0, 1], since a batch runs on one GPU; got {requested}")
    devices = {variant.config.device for variant in variants}
    if requested == 0 and devices - {"auto", "cpu"}:
        raise AGLError("--gpus 0 leaves no GPU for the device; use --device cpu")
    if requested is not None and "auto" in devices:
        devices = devices - {"auto"} | {"cuda" if requested else "cpu"}
    if executor in ("local", "inline"):
        devices = {select_device(device).type for device in devices}
    for device in devices - {"auto", "cpu", "cuda"}:
        raise AGLError(f"{executor} chooses the GPU, so device cannot be {device!r}; use cuda")
    return (requested or 1) if "cuda" in devices else 0
