"""Result rows that convert to a DataFrame and display as a table in a notebook."""

from pathlib import Path
from typing import TYPE_CHECKING

from agl_experiments.artifacts import results
from agl_experiments.artifacts.result_schema import (
    CONDITION_COLUMNS,
    RESIDUALS_COLUMN,
    ResultRow,
    is_search_row,
    upgrade_rows,
)

if TYPE_CHECKING:
    import pandas as pd

SCORE_COLUMNS = ("sr", "sr_ci.low", "sr_ci.high", "sg", "blind_sr", "lift", "seen_scenes")
MAX_DISPLAYED_ROWS = 60


class Results(list[ResultRow]):
    """A list of result rows, which are dicts."""

    def to_dataframe(self) -> pd.DataFrame:
        """Return one row per result, with nested fields as columns such as `by_distance.4.sr`."""
        import pandas as pd

        frame = pd.DataFrame(map(results.flatten_row, self))
        return frame.drop(columns=RESIDUALS_COLUMN, errors="ignore")

    def summarise(self, baseline: str | None = None) -> pd.DataFrame:
        """Return the means over seeds, with their intervals, as `report.summarise` does.

        Args:
            baseline: The variant that the others are compared with.

        Raises:
            AGLError: The rows are not search results, or no variant is named `baseline`.
        """
        from agl_experiments.report.loading import build_table
        from agl_experiments.report.summary import summarise

        return summarise(build_table(upgrade_rows(self)), baseline)

    def _repr_html_(self) -> str:
        """The scores, with the name, the dataset, and the conditions that differ between rows."""
        frame = self.to_dataframe()
        if any(map(is_search_row, self)):
            frame = Results(upgrade_rows(self)).to_dataframe()
            varying = [key for key in (*CONDITION_COLUMNS, "seed") if frame[key].nunique() > 1]
            name = "variant" if "variant" in frame else "agent"
            frame = frame[list(dict.fromkeys([name, "data", "split", *varying, *SCORE_COLUMNS]))]
            frame["seen_scenes"] = [
                "unknown" if row["seen_scenes"] is None else row["seen_scenes"] for row in self
            ]
        return frame.to_html(index=False, float_format="{:.3f}".format, max_rows=MAX_DISPLAYED_ROWS)


def read_results(output_directory: str | Path) -> Results:
    """Read the result rows of a finished job, as they were stored.

    Args:
        output_directory: The `--out` directory of a run, evaluation, sweep or retrieval job.

    Raises:
        AGLError: The file is damaged.
        FileNotFoundError: The job has not finished.
    """
    return Results(results.read_results(output_directory))
