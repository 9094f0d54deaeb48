"""Turn result directories into a DataFrame, summaries over seeds, tables and figures."""

from agl_experiments.report.contrasts import compute_contrasts
from agl_experiments.report.loading import load
from agl_experiments.report.summary import summarise
from agl_experiments.report.writer import write_report

__all__ = ["compute_contrasts", "load", "summarise", "write_report"]
