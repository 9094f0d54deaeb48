"""Print retrieval results as terminal tables."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table

from agl_experiments.artifacts.results import ResultRow, sanitize_text

# These identify what was evaluated, and form a table's title.
TITLE_COLUMNS = (
    *("task", "direction", "data", "split", "labels", "height"),
    *("queries", "gallery", "query", "refined"),
)
HIDDEN_COLUMNS = (*TITLE_COLUMNS, "seed", "held_out")


def print_results(rows: Sequence[ResultRow]) -> None:
    """Print one table for each run of `rows` with equal `TITLE_COLUMNS`."""
    console = Console(highlight=False)
    for title_items, group in groupby(rows, lambda row: [(k, row.get(k)) for k in TITLE_COLUMNS]):
        table_rows = list(group)
        title = ", ".join(f"{key}: {value}" for key, value in title_items if value is not None)
        console.print(sanitize_text(title, "bold"), soft_wrap=True)
        columns = dict.fromkeys(k for row in table_rows for k in row if k not in HIDDEN_COLUMNS)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in table_rows:
            table.add_row(*(sanitize_text(_format_value(row.get(key))) for key in columns))
        console.print(table)
        if not table_rows[0].get("held_out", True):
            console.print("NOT HELD OUT: the model was trained on some of this data", style="red")
        console.print()


def _format_value(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)
