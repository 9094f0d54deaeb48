"""`agl report`: compare finished runs, evaluations and sweeps."""

from collections.abc import Sequence
from pathlib import Path

from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments


class ReportFlags(SettingsModel):
    """Write HTML, CSV, Markdown, LaTeX and figures for the results in or below each DIR."""

    out: Path | None = None
    """The output directory. By default DIR itself, or report/ if there are several."""
    baseline: str | None = None
    """The variant that the others are compared with, paired by seed and scene."""
    label: str | None = None
    """The LaTeX label of the table in report-table.tex. By default tab:success-rate."""


def main(arguments: Sequence[str]) -> None:
    """Write the report, and print the path of its HTML page."""
    directories, arguments = split_positional_arguments(arguments)
    flags = parse_flags(ReportFlags, "report DIR ...", arguments)
    if not directories:
        raise AGLError("no directory was given; use agl report DIR ..., with DIR before any flag")

    from agl_experiments.report import write_report

    output_directory = flags.out or (directories[0] if len(directories) == 1 else "report")
    print(write_report(directories, output_directory, flags.baseline, flags.label))
