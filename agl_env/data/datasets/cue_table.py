"""The CSV file that assigns a user's ground photos and captions to cells."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from agl_env.data import georeferencing
from agl_env.data.io import files
from agl_env.data.io.csv_reader import CsvRow, read_rows
from agl_env.data.io.exif import read_gps_position
from agl_env.data.io.header import read_header
from agl_env.data.raster import Raster, open_photo
from agl_env.data.scene import Cue
from agl_env.errors import AGLError

DEFAULT_GRID_SIZE, MAX_GRID_SIZE = 5, 1000

type SceneCues = dict[str, list[Cue]]  # by cue kind
type Location = tuple[int, Raster, np.ndarray]  # row index, tile, and (y, x) in the file's pixels


class CueTable:
    """A table with the columns `photo` or `caption` or both, and a position for each row.

    The position is the first of these that the row has: `cell`, or `row` and `column`, counted from
    0 in `scene` on a grid of size `grid`; `lat` and `lon`; the photo's EXIF GPS position.

    Args:
        path: The CSV file.
        image_paths: All images under its directory, both aerial images and photos.

    Raises:
        AGLError: If the table is malformed, or a row names a photo that does not exist.
    """

    def __init__(self, path: Path, image_paths: Sequence[Path]) -> None:
        self.path = path
        self.rows = read_rows(path, ["photo", "caption"], ["cell", "row", "lat", "photo"])
        self._images_by_name = _build_name_index(
            {image: image.relative_to(path.parent).as_posix() for image in image_paths}
        )
        self.photo_paths = {
            index: self._resolve_name(self._images_by_name, row, "photo")
            for index, row in enumerate(self.rows)
            if row["photo"]
        }
        for row in self.rows:
            if not row["photo"] and not row["caption"]:
                raise row.build_error("photo and caption are both empty; set one or delete the row")

    def exclude_photos(self, image_paths: Sequence[Path]) -> list[Path]:
        """Return the aerial images: all but the listed photos and others in their directories."""
        photos = set(self.photo_paths.values())
        scene_directories = {
            path.parent
            for row in self.rows
            for path in self._images_by_name.get(
                _normalize_name(row["scene"].partition("@y")[0]), ()
            )
        }
        photo_directories = {path.parent for path in photos} - scene_directories
        unlisted = [
            path
            for path in image_paths
            if path.parent in photo_directories
            and path.parent != self.path.parent
            and path not in photos
            and path.parent.name.lower() not in files.SPLIT_DIRECTORY_NAMES
            and not georeferencing.is_georeferenced(path)
        ]
        files.warn_skipped(self.path, "photos that no row lists", (path.name for path in unlisted))
        photos.update(unlisted)
        return [path for path in image_paths if path not in photos]

    def assign_cues(
        self, scene_ids: Mapping[Raster, str], cropped_tiles: Mapping[Raster, Raster], grid: int
    ) -> dict[Raster, SceneCues]:
        """Assign each row to a cell, and log the rows that have none.

        Args:
            scene_ids: Every tile and its scene ID. A row's `cell` refers to the whole tile.
            cropped_tiles: The part of each usable tile that its scene shows. The cue goes to the
                cell of this part that contains the row's position.
            grid: Cells per side.

        Returns:
            The cues of each tile that has any.

        Raises:
            AGLError: If a row's position is missing or invalid.
        """
        cues: dict[Raster, SceneCues] = defaultdict(dict)
        skip_reasons = {
            index: f"cues whose cell is not on the {grid}x{grid} grid"
            if _has_cell(row)
            else "cues whose lat and lon lie in no georeferenced scene"
            for index, row in enumerate(self.rows)
        }
        locations = [*self._locate_cells(scene_ids, grid), *self._locate_coordinates(scene_ids)]
        for index, tile, point in locations:
            cell = _find_cell(cropped_tiles[tile], point, grid) if tile in cropped_tiles else None
            if cell is None:
                if index in skip_reasons:
                    skip_reasons[index] = "cues in a blank scene or in the cropped edge of a scene"
                continue
            skip_reasons.pop(index, None)
            if photo_path := self.photo_paths.get(index):
                cues[tile].setdefault("ground", []).append(Cue(cell, open_photo(photo_path)))
            if caption := self.rows[index]["caption"]:
                cues[tile].setdefault("text", []).append(Cue(cell, caption))
        lines_by_reason = defaultdict(list)
        for index, reason in skip_reasons.items():
            lines_by_reason[reason].append(self.rows[index].location.rpartition(", ")[2])
        for reason, lines in lines_by_reason.items():
            files.warn_skipped(self.path, reason, lines)
        return cues

    def _locate_cells(self, scene_ids: Mapping[Raster, str], grid: int) -> Iterator[Location]:
        tiles_by_name = _build_name_index(scene_ids)
        for tile in scene_ids:
            for name in _list_spellings(tile.path.relative_to(self.path.parent).as_posix()):
                tiles_by_name[name].add(tile)
        for index, row in enumerate(self.rows):
            if not _has_cell(row):
                continue
            if len(scene_ids) == 1 and not row["scene"]:
                (tile,) = scene_ids
            else:
                tile = self._resolve_name(tiles_by_name, row, "scene")
            size = row.parse_int("grid", 2, MAX_GRID_SIZE) if row["grid"] else DEFAULT_GRID_SIZE
            cell = _parse_cell(row, size)
            if size == grid:  # a cell of another grid spans several cells, or part of one
                cell_size = georeferencing.compute_cell_size(tile, (grid, grid))
                centre = (np.array(divmod(cell, grid)) + 0.5) * cell_size
                yield index, tile, centre + tile.get_bounds()[:2]

    def _locate_coordinates(self, scene_ids: Mapping[Raster, str]) -> Iterator[Location]:
        indices = np.flatnonzero([not _has_cell(row) for row in self.rows])
        if not len(indices):
            return
        lon_lat = np.array([self._read_lat_lon(index)[::-1] for index in indices]).T
        tiles_by_path: dict[Path, dict[tuple[int, ...], Raster]] = defaultdict(dict)
        for tile in scene_ids:
            tiles_by_path[tile.path][tile.get_bounds()[:2]] = tile
        is_any_inside = False
        for path, pixels in georeferencing.project_to_pixels(tiles_by_path, lon_lat):
            header, points, tiles_by_origin = read_header(path), pixels.T, tiles_by_path[path]
            is_inside = ((points >= 0) & (points < (header.height, header.width))).all(1)
            is_any_inside |= bool(is_inside.any())
            tile_size = tiles_by_origin[0, 0].get_bounds()[2:]
            for index, point in zip(indices[is_inside].tolist(), points[is_inside], strict=True):
                origin = tuple((point // tile_size * tile_size).astype(int).tolist())
                if origin in tiles_by_origin:
                    yield index, tiles_by_origin[origin], point
        if not is_any_inside:
            raise AGLError(
                f"{self.path}: no lat and lon lies in a georeferenced image; check that they are "
                "not swapped and that the images are GeoTIFFs, or use the columns scene and cell"
            )

    def _read_lat_lon(self, index: int) -> tuple[float, float]:
        row, photo_path = self.rows[index], self.photo_paths.get(index)
        if row["lat"] or row["lon"]:
            return row.parse_lat_lon()
        if photo_path and (position := read_gps_position(photo_path)):
            return position
        cause = f", and {photo_path.name} has no EXIF GPS position" if photo_path else ""
        raise row.build_error(f"the row has no position{cause}; set cell, or lat and lon")

    def _resolve_name[T](self, name_index: Mapping[str, set[T]], row: CsvRow, column: str) -> T:
        matches = name_index.get(_normalize_name(row[column]), set())
        if len(matches) == 1:
            return next(iter(matches))
        if matches:
            raise row.build_error(
                f"{column} {row[column]!r} matches {len(matches)} images; use its path or, in a "
                "tiled image, a tile ID (NAME@y0x500) or lat and lon"
            )
        raise row.build_error(
            f"there is no {column} {row[column]!r}; it must be an image under {self.path.parent}"
        )


def _has_cell(row: CsvRow) -> bool:
    return bool(row["cell"] or row["row"] or row["column"])


def _parse_cell(row: CsvRow, size: int) -> int:
    if not (row["row"] or row["column"]):
        return row.parse_int("cell", 0, size * size - 1)
    cell = row.parse_int("row", 0, size - 1) * size + row.parse_int("column", 0, size - 1)
    if row["cell"] and row.parse_int("cell", 0, size * size - 1) != cell:
        raise row.build_error(
            f"cell is {row['cell']}, but row and column give {cell}; correct or remove one"
        )
    return cell


def _find_cell(raster: Raster, point: np.ndarray, grid: int) -> int | None:
    """Return the cell that contains `point`, (y, x) in the file's pixels; None if outside."""
    cell_size = georeferencing.compute_cell_size(raster, (grid, grid)).clip(1)
    row, column = ((point - raster.get_bounds()[:2]) // cell_size).astype(int).tolist()
    return row * grid + column if 0 <= row < grid and 0 <= column < grid else None


def _normalize_name(name: str) -> str:
    """Remove what differs between Windows and macOS: separators, case and Unicode form."""
    return normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()


def _list_spellings(name: str) -> set[str]:
    """A row may name a file by its relative path, its base name or its stem."""
    base_name = _normalize_name(name.rpartition("/")[2])
    return {_normalize_name(name), base_name, files.normalize_stem(base_name)}


def _build_name_index[T](names: Mapping[T, str]) -> dict[str, set[T]]:
    name_index = defaultdict(set)
    for item, name in names.items():
        for spelling in _list_spellings(name):
            name_index[spelling].add(item)
    return name_index
