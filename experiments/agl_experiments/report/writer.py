"""Write the files of a report, replacing only files that a report wrote."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts.output_directory import JOB_FILE, REPORT_FILE
from agl_experiments.artifacts.results import format_csv
from agl_experiments.report import comparison, markup, tables
from agl_experiments.report.loading import load
from agl_experiments.report.summary import summarise

FIGURE_DIRECTORY = "report-figures"
FIGURE_NAME_PATTERN = r"(s[rg]-by-[a-z]+|learning-curve)-\d+\.(pdf|svg)"  # not a renamed copy
SIGNATURE_PREFIX = "AGL Suite report"
SIGNATURE = f"{SIGNATURE_PREFIX}, format {store.FORMAT}"
CSV_SIGNATURE = "variant,data,split,cue,grid,budget,protocol,control,gap,"  # CSV has no comments
SIGNATURE_SEARCH_BYTES = 1024
LATEX_PREAMBLE = f"% {SIGNATURE}. Needs \\usepackage{{booktabs,graphicx}}.\n"


def write_report(
    folders: Sequence[str | Path] | str | Path,
    out: str | Path,
    baseline: str | None = None,
    label: str | None = None,
) -> Path:
    """Write report.html, .csv, .md, .tex and .gif, report-table.tex and report-figures/.

    Args:
        folders: The directories to `load`.
        out: The output directory.
        baseline: The variant that the others are compared with.
        label: The LaTeX label of the table in report-table.tex; by default tab:success-rate.

    Returns:
        The path of the HTML page.

    Raises:
        AGLError: An argument or a result is invalid, or `out` holds a file of one of these names
            that no report wrote.
    """
    from agl_experiments.report.page import render_page  # imports matplotlib

    output_directory, label = Path(out), label or comparison.DEFAULT_LABEL
    directories = [folders] if isinstance(folders, str | Path) else folders
    comparison.check_label(label)
    _check_output_directory(output_directory, directories)
    frame = load(*directories)
    summary = summarise(frame, baseline)
    page = render_page(frame, summary, SIGNATURE, FIGURE_DIRECTORY)

    files = {name: text.encode() for name, text in _format_tables(summary, label).items()}
    for rendered in page.charts:
        for suffix, content in rendered.files.items():
            files[f"{FIGURE_DIRECTORY}/{rendered.chart.name}.{suffix}"] = content
    files["report.gif"] = page.animation
    files[REPORT_FILE] = page.html.encode()  # last, since a resumed run checks for it
    _replace_files(output_directory, files)
    return output_directory / REPORT_FILE


def _format_tables(summary: pd.DataFrame, label: str) -> dict[str, str]:
    """Return the text of each table file, by name."""
    captioned_tables, legend = list(_build_tables(summary)), tables.format_legend(summary)
    markdown = [f"<!-- {SIGNATURE} -->\n", markup.escape_markdown(legend) + "\n"]
    markdown += [markup.format_markdown_table(*each) for each in captioned_tables]
    (caption, score_table), *others = captioned_tables
    latex = markup.format_latex_tables([(f"{caption}. {legend}", score_table), *others])
    records = summary.astype(object).where(summary.notna(), None).to_dict("records")
    return {
        "report.csv": format_csv(records),
        "report.md": "\n".join(markdown),
        "report.tex": LATEX_PREAMBLE + latex,
        "report-table.tex": LATEX_PREAMBLE + comparison.format_comparison_table(summary, label),
    }


def _build_tables(summary: pd.DataFrame) -> Iterator[tuple[str, tables.TextTable]]:
    groups = tables.group_by_setting(summary)
    rows = [row for group in groups for row in group]
    caption = f"Scores: {tables.format_setting(*rows)}".removesuffix(": ")
    yield caption, tables.build_score_table(rows)
    for group in groups:
        notes = sorted({note for row in group for note in tables.list_notes(row)} - {"sampled"})
        setting = "; ".join([tables.format_setting(group[0]), *notes])
        if (tests := tables.build_test_table(group)).body:
            yield f"Tests against the baseline: {setting}", tests
        yield f"SR by distance: {setting}", tables.build_distance_table(group, "sr")
        yield f"SG by distance: {setting}", tables.build_distance_table(group, "sg")
        yield f"Failures: {setting}", tables.build_failure_table(group)


def _check_output_directory(output_directory: Path, sources: Sequence[str | Path]) -> None:
    """The directory of a job may hold only the report of that job."""
    for path in (output_directory, output_directory / FIGURE_DIRECTORY):
        if path.exists() and not path.is_dir():
            raise AGLError(f"{path} is a file, but must be a directory; give another --out")
    root = output_directory.resolve()
    is_own_report = all(Path(source).resolve().is_relative_to(root) for source in sources)
    if (output_directory / JOB_FILE).exists() and not is_own_report:
        raise AGLError(
            f"{output_directory} belongs to one run and holds its own report; give another --out"
        )


def _replace_files(output_directory: Path, files: dict[str, bytes]) -> None:
    """Write `files` in order, and delete outdated figures and the files with empty content."""
    for path in (output_directory / name for name in files):
        if path.exists() and not _has_signature(path):
            raise AGLError(f"{path} is not from agl report; move it or give another --out")
    for path in (output_directory / FIGURE_DIRECTORY).glob("*"):
        if re.fullmatch(FIGURE_NAME_PATTERN, path.name) and _has_signature(path):
            path.unlink()
    for name, content in files.items():
        if content:
            with store.write_atomically(output_directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        else:
            (output_directory / name).unlink(missing_ok=True)


def _has_signature(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # A PDF stores its metadata at the end.
        content = file.read(-1 if path.suffix == ".pdf" else SIGNATURE_SEARCH_BYTES)
    return (CSV_SIGNATURE if path.suffix == ".csv" else SIGNATURE_PREFIX).encode() in content
