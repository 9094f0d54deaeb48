"""Custom task distributions: a weight for each (start, goal) pair of cells."""

import csv
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from agl_env import plugins, store
from agl_env.core.grid import get_grid
from agl_env.data.io.csv_reader import DELIMITERS, CsvRow, read_text
from agl_env.data.io.npy import read_npy
from agl_env.errors import AGLError

WEIGHT_FILE_SUFFIXES = (".npy", ".csv")
MAX_WEIGHT = 1e300


def is_weight_file(protocol: object) -> bool:
    """Return whether `protocol` is the path of a weight matrix."""
    if isinstance(protocol, str):
        return protocol.lower().endswith(WEIGHT_FILE_SUFFIXES)
    return isinstance(protocol, PathLike)


def is_custom_protocol(protocol: Any) -> bool:
    """Return whether `protocol` gives weights, not a built-in name or distances. Loads nothing."""
    if isinstance(protocol, str):
        return is_weight_file(protocol) or ":" in protocol
    if isinstance(protocol, Sequence):
        return any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in protocol)
    return is_weight_file(protocol) or callable(protocol) or getattr(protocol, "ndim", 0) > 1


def load_task_weights(protocol: Any, size: int) -> np.ndarray:
    """Return the weights float64 [start, goal] of a custom protocol, which sum to 1.

    Args:
        protocol: A matrix [K * K, K * K]; a callable that maps the `Grid` to one; the path of a
            .npy or .csv file; or the "module:attribute" of a matrix or a callable. The diagonal is
            ignored, since a start is never its own goal.
        size: The grid size K.

    Raises:
        AGLError: The source cannot be loaded or is untrusted, or the matrix is invalid.
    """
    grid, source = get_grid(size), protocol
    is_named = isinstance(protocol, str | PathLike)
    name = str(protocol) if is_named else getattr(protocol, "__name__", "matrix")
    if is_weight_file(protocol):
        path = Path(protocol).expanduser()
        source = _read_csv(path, grid.cells) if path.suffix.lower() == ".csv" else read_npy(path)
    elif callable(source := plugins.build_plugin("protocol", protocol)):
        try:
            plugins.get_signature(source).bind(grid)
        except TypeError as error:
            raise AGLError(f"protocol {name} must take one argument, grid: {error}") from error
        source = source(grid)

    expected = (grid.cells, grid.cells)
    message = f"protocol {name} must give start-by-goal weights of shape {expected} for grid {size}"
    try:
        weights = np.asarray(source)
    except (TypeError, ValueError) as error:
        raise AGLError(f"{message}, got a {type(source).__name__} that is no matrix") from error
    if weights.shape != expected or weights.dtype.kind not in "biuf":
        raise AGLError(f"{message}, got {weights.dtype} of shape {weights.shape}")
    weights = np.where(grid.only, 0, weights.astype(np.float64))
    for start, goal in np.argwhere(~((weights >= 0) & (weights <= MAX_WEIGHT)))[:1]:
        raise AGLError(
            f"protocol {name} has the weight {weights[start, goal]} at start {start}, goal {goal}; "
            "weights must be finite and at least 0"
        )
    if not weights.any():
        raise AGLError(f"protocol {name} has no positive weight outside its diagonal")
    return weights / weights.sum()


def compute_protocol_digest(protocol: Any, size: int) -> str | None:
    """Digest a custom protocol's weights, which covers any edit of its file or source code.

    Returns:
        The digest; None for a built-in name or distances.
    """
    if not is_custom_protocol(protocol):
        return None
    return store.compute_array_digest(load_task_weights(protocol, size))


def _read_csv(path: Path, cell_count: int) -> list[list[float]]:
    """Read one row per start. A header row and an index column of cell numbers are optional."""
    lines = [
        (number, line)
        for number, line in enumerate(read_text(path).splitlines(), 1)
        if line.strip(f'{DELIMITERS} "') and not line.startswith("# ")
    ]
    # Another delimiter takes precedence over the comma, which may then be the decimal separator.
    last_line = lines[-1][1] if lines else ""
    delimiter = next((each for each in ";\t|," if each in last_line.strip()), " ")
    rows: list[tuple[str, list[str]]] = []
    for number, line in lines:
        try:
            cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise AGLError(f"{path}, line {number}: {error}") from error
        values = [cell.strip() for cell in cells]
        if rows or sum(map(bool, values)) > 1:  # a title is a leading row with one value
            rows.append((f"{path}, line {number}", values))
    used = {index for _, cells in rows for index, cell in enumerate(cells) if cell}
    rows = [(location, [c for i, c in enumerate(cells) if i in used]) for location, cells in rows]

    labels = [str(cell) for cell in range(cell_count)]
    if len(rows) == cell_count + 1 and rows[0][1][-cell_count:] == labels:
        rows = rows[1:]
    if [cells[:-cell_count] for _, cells in rows] == [[label] for label in labels]:
        rows = [(location, cells[1:]) for location, cells in rows]
    matrix = []
    for location, cells in rows:
        row = CsvRow(location, {f"goal {goal}": cell for goal, cell in enumerate(cells)})
        if len(cells) != cell_count:
            raise row.build_error(f"expected {cell_count} weights, one per goal, got {len(cells)}")
        matrix.append([row.parse_float(column, 0, MAX_WEIGHT) for column in row.values])
    return matrix
