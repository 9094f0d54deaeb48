"""A CSV reader that tolerates any common delimiter, letter case, title rows and empty rows."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agl_env.data.io.files import build_read_error, get_file_signature
from agl_env.errors import AGLError

MAX_BYTES = 64 << 20
MAX_HEADER_LINE = 50  # the header must be within this many lines of the start
MAX_HEADER_LENGTH = 10_000
DELIMITERS = ",;\t|"
COLUMN_ALIASES = {
    "latitude": "lat",
    "longitude": "lon",
    "lng": "lon",
    "long": "lon",
    "col": "column",
}
_NUMBER_PATTERN = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class CsvRow:
    """One record. Indexing by a missing column returns "".

    Attributes:
        location: The prefix of error messages, such as "cues.csv, line 3".
        values: Cell text by normalized column name.
    """

    location: str
    values: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        return self.values.get(column, "")

    def build_error(self, message: str) -> AGLError:
        """Return an error that starts with the row's location."""
        return AGLError(f"{self.location}: {message}")

    def parse_float(self, column: str, low: float, high: float) -> float:
        """Parse a number with a decimal point or a decimal comma.

        Raises:
            AGLError: If the cell is not a number in [low, high].
        """
        # Every numeric column holds small values, so a comma is never a thousands separator.
        text = self[column].replace(",", ".").replace("\N{MINUS SIGN}", "-")
        if not _NUMBER_PATTERN.fullmatch(text) or not low <= float(text) <= high:
            raise self.build_error(
                f"{column} must be a number in [{low}, {high}], got {self[column]!r}"
            )
        return float(text)

    def parse_int(self, column: str, low: int, high: int) -> int:
        """Parse an integer, which may be written as "3.0".

        Raises:
            AGLError: If the cell is not an integer in [low, high].
        """
        if not (value := self.parse_float(column, low, high)).is_integer():
            raise self.build_error(f"{column} must be an integer, got {self[column]!r}")
        return int(value)

    def parse_lat_lon(self) -> tuple[float, float]:
        """Parse the columns `lat` and `lon` as decimal degrees.

        Raises:
            AGLError: If either is not a number within its range.
        """
        return self.parse_float("lat", -90, 90), self.parse_float("lon", -180, 180)


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark.

    Raises:
        AGLError: If the file is unreadable, is not UTF-8, or exceeds `MAX_BYTES`.
    """
    if get_file_signature(path).size > MAX_BYTES:
        raise AGLError(f"{path} is over the limit of {MAX_BYTES >> 20} MB; reduce its size")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise AGLError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise build_read_error(path, error) from error


def normalize_column_name(text: str) -> str:
    """Map spellings such as `Image ID`, `image_id` and `imageId` to one name."""
    name = re.sub(r"[\W_]", "", text).lower()
    return COLUMN_ALIASES.get(name, name)


def read_rows(path: Path, *required_columns: Sequence[str]) -> list[CsvRow]:
    """Read the non-empty rows below the header.

    Args:
        path: A UTF-8 CSV file.
        *required_columns: Groups of alternative column names. The header is the first line that
            has a column from every group.

    Raises:
        AGLError: If there is no such header, a column is repeated, or a row is malformed.
    """
    text = read_text(path)
    groups = [{normalize_column_name(name) for name in group} for group in required_columns]
    for header_index, line in enumerate(text.split("\n", MAX_HEADER_LINE)[:MAX_HEADER_LINE]):
        for delimiter in DELIMITERS:
            reader = csv.reader(
                [line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True
            )
            columns = [normalize_column_name(cell) for cell in next(reader)]
            if all(group.intersection(columns) for group in groups):
                return list(_iter_rows(path, text, header_index, delimiter, columns))
    expected = ", and ".join(" or ".join(group) for group in required_columns)
    raise AGLError(f"{path} has no header row that names {expected}; add one")


def _iter_rows(
    path: Path, text: str, header_index: int, delimiter: str, columns: list[str]
) -> Iterator[CsvRow]:
    if duplicates := [name for name in columns if name and columns.count(name) > 1]:
        raise AGLError(f"{path} has two columns named {duplicates[0]}; remove one")
    lines = io.StringIO(text).readlines()[header_index + 1 :]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    column_count = max(number for number, name in enumerate(columns, 1) if name)
    line_number = header_index + 2
    try:
        for raw_cells in reader:
            cells = [" ".join(cell.replace("\0", "").split()) for cell in raw_cells]
            row = CsvRow(f"{path}, line {line_number}", dict(zip(columns, cells, strict=False)))
            if any(cells[column_count:]):
                raise row.build_error(
                    f"more values than columns; quote text that contains {delimiter!r}"
                )
            if any(cells) and [normalize_column_name(cell) for cell in cells] != columns:
                yield row
            line_number = header_index + 2 + reader.line_num
    except csv.Error as error:
        raise AGLError(f"{path}, line {line_number}: {error}; check the quotes") from error
