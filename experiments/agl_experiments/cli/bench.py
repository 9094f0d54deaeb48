"""`agl bench`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from agl_env import store
from agl_env.settings import SettingsModel
from agl_experiments.artifacts import output_directory, results
from agl_experiments.bench.runner import DEFAULT_BACKBONE, run_benchmarks, select_cases
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments
from agl_experiments.config import Config


class BenchFlags(SettingsModel):
    """Time the suite beside its baselines. Presets or files set the sizes of the agent."""

    only: tuple[str, ...] = ()
    """Row names, or prefixes such as piis, 10x or cuda. By default all but the cuda rows."""
    repeats: PositiveInt = 5
    """Timed calls of each row, after one warm-up call."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    data: tuple[str, ...] = ()
    """The datasets of the rows that run whole commands. By default the config's."""
    backbone: str = DEFAULT_BACKBONE
    """UniGeo's backbone, the only download."""
    out: Path | None = None
    """Write results.json and results.csv here."""


def format_row(row: dict[str, Any]) -> str:
    """Return a result row as one line."""
    if "seconds" in row:
        line = f"{row['what']:<18}{row['seconds']:>15,.2f} {'s':<13}"
    else:
        line = f"{row['what']:<18}{row['rate']:>15,.1f} {row['unit']:<13}"
    if "ratio" in row:
        line += f"{row['ratio']:>8,.2f}x {row['beside']} ({row['baseline_rate']:,.1f})"
    details = (f"; {key} {row[key]:.3f}" for key in ("capture_seconds", "mean_sr") if key in row)
    return line + "".join(details)


def main(arguments: Sequence[str]) -> None:
    sources, arguments = split_positional_arguments(arguments)
    flags, rows = parse_flags(BenchFlags, "bench [PRESET|FILE.toml ...]", arguments), []
    config = Config.load(*sources, **{"data": flags.data} if flags.data else {})
    names = select_cases(flags.only)
    job = {"command": "bench", "config": store.compute_digest(config), "rows": names}
    with output_directory.lock_output_directory(flags.out, job) if flags.out else nullcontext():
        for row in run_benchmarks(config, **flags.model_dump(exclude={"out", "data"})):
            print(format_row(row), flush=True)
            rows.append(row)
            if flags.out:
                results.write_results(flags.out, rows)
