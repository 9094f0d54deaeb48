"""`agl sweep`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from agl_env.errors import AGLError
from agl_experiments.cli.config_flags import expand_stop_action, list_flag_keys, split_option_flags
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments
from agl_experiments.config import Config, flatten_tables, list_presets, validate_settings
from agl_experiments.sweep.driver import sweep
from agl_experiments.sweep.executor import LOGS_DIRECTORY
from agl_experiments.sweep.spec import SWEEP_PRESET_DIRECTORY, SweepSpec


class SweepFlags(Config):
    """Run variants of a config over several seeds, and compare them. The same command resumes.

    Every config flag of `agl run` overrides the sweep's base config.
    """

    out: Path | None = None
    """The output directory. Default: one under runs/, named after the base config."""
    seeds: int | None = None
    """The number of seeds, counted up from --seed. Default: the file's."""
    proposals: int | None = None
    """The number of settings that a search tries per variant. Default: the file's."""
    variants: tuple[str, ...] = ()
    """Run only the variants with these names or labels."""
    executor: Literal["local", "inline", "ray", "slurm"] = "local"
    """Run batches in local processes, in this one, on a Ray cluster, or as a Slurm job array."""
    workers: int | None = None
    """Batches that run at once. Default: one per core, or one per GPU."""
    gpus: float | None = None
    """GPUs per batch: 1, or a fraction such as 0.25."""
    batch_size: int | None = None
    """The maximum number of trials that train as one batch. Default: 5 on a CPU, 200 on CUDA."""
    sbatch: tuple[str, ...] = ()
    """Options for Slurm, such as partition=gpu time=30 mem=8G."""


def main(arguments: Sequence[str]) -> int:
    """Run the command with the arguments that follow its name. Return 1 if a trial failed."""
    plugin_options, arguments = split_option_flags(
        expand_stop_action(arguments, "--eval.stop-action")
    )
    sources, arguments = split_positional_arguments(arguments)
    # The first variant supplies the defaults, since some flags are valid only with its settings.
    first = SweepSpec.load(sources[0]).expand_variants()[0].config.model_dump() if sources else {}
    defaults = validate_settings(SweepFlags, first)
    flags = parse_flags(SweepFlags, "sweep PRESET|FILE.toml", arguments, default=defaults)
    if len(sources) != 1:
        presets = ", ".join(list_presets(SWEEP_PRESET_DIRECTORY))
        raise AGLError(f"give one sweep file or preset, before any flag: {presets}")
    # Only explicit flags override, since the other values differ between variants.
    explicit_keys = list_flag_keys(arguments)
    values = flatten_tables(flags.model_dump())
    options = {key: value for key, value in values.items() if key in explicit_keys}
    options |= flatten_tables({"options": plugin_options})
    for option in flags.sbatch:
        if "=" not in option:
            raise AGLError(f"--sbatch takes NAME=VALUE, such as partition=gpu, got {option!r}")
    options["sbatch"] = dict(option.split("=", 1) for option in flags.sbatch)
    result = sweep(sources[0], **options)

    from agl_experiments.report.summary import print_summary

    if result.rows:
        print_summary(result.rows, result.baseline, result.out)
    for name, error in result.failures.items():
        print(f"agl: trial {name} failed: {error}", file=sys.stderr)
    if result.failures:
        logs = result.out / LOGS_DIRECTORY
        print(f"agl: see {logs}; the same command retries them", file=sys.stderr)
    return 1 if result.failures else 0
