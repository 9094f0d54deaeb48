"""Format text tables as Markdown and LaTeX, with users' names escaped."""

import re
from collections.abc import Iterable, Sequence
from itertools import batched

from agl_experiments.report.tables import TEXT_COLUMNS, TextTable

MAX_LATEX_ROWS = 36  # fits one page
MAX_PENDING_FLOATS = 40  # LaTeX fails when too many floats wait for placement
LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "#$%&_{}"},
        # After a line break, these would be parsed as its arguments.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def collapse_whitespace(text: str) -> str:
    """Return `text` on one line, without control characters."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())


def escape_markdown(text: str) -> str:
    """Escape `text` for a Markdown paragraph or table cell."""
    # Brackets form no link without "(" or a definition, so intervals stay unescaped.
    return re.sub(r"[\\`*_<>|&$~#@]|(?<=\])[(\[:]|:(?=//)", r"\\\g<0>", collapse_whitespace(text))


def format_markdown_table(caption: str, table: TextTable) -> str:
    """Format `table` under a heading."""
    alignments = [":--" if name in TEXT_COLUMNS else "--:" for name in table.header]
    header, *body = ([*map(escape_markdown, cells)] for cells in (table.header, *table.body))
    lines = (f"| {' | '.join(cells)} |\n" for cells in (header, alignments, *body))
    return f"## {escape_markdown(caption)}\n\n" + "".join(lines)


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX, and typeset the sign of negative numbers as a minus."""
    text = collapse_whitespace(text).translate(LATEX_ESCAPES).replace("--", "-{}-")
    return re.sub(r"(?<![\w.=])-(?=\d\.\d)", "$-$", text)


def format_latex_row(cells: Iterable[str]) -> str:
    """Join cells that are already LaTeX."""
    return " & ".join(cells) + r" \\"


def format_latex_float(
    caption: str, alignments: str, header: Sequence[str], body: Sequence[str], label: str = ""
) -> str:
    """Format one booktabs table, which shrinks if it is wider than the line.

    Args:
        caption: The caption, as LaTeX.
        alignments: The column specification of `tabular`.
        header: The lines above the middle rule, as LaTeX.
        body: The lines below it, as LaTeX.
        label: The key for `\\ref`, if any.
    """
    lines = [
        r"\begin{table}[htbp]\centering\small",
        rf"\caption{{{caption}}}" + (rf"\label{{{label}}}" if label else ""),
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignments}}}",
        *(r"\toprule", *header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def join_latex_floats(floats: Sequence[str]) -> str:
    """Concatenate floats, with a page break before too many are pending."""
    return "\\clearpage\n".join(map("\n".join, batched(floats, MAX_PENDING_FLOATS)))


def format_latex_tables(captioned_tables: Iterable[tuple[str, TextTable]]) -> str:
    """Format (caption, table) pairs. A table that is longer than a page is continued."""
    floats = []
    for caption, (header, body) in captioned_tables:
        alignments = "".join("l" if name in TEXT_COLUMNS else "r" for name in header)
        first, *lines = (format_latex_row(map(escape_latex, cells)) for cells in (header, *body))
        for index, part in enumerate(batched(lines, MAX_LATEX_ROWS)):
            text = escape_latex(caption + " (continued)" * bool(index))
            floats.append(format_latex_float(text, alignments, [first], part))
    return join_latex_floats(floats)
