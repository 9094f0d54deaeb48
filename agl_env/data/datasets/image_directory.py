"""A user's own imagery: one image, or a directory with or without split subdirectories."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from agl_env.data.auto_split import assign_splits
from agl_env.data.datasets.cue_table import CueTable, SceneCues
from agl_env.data.datasets.tiles import DEFAULT_SCENE_SIZE, tile_image
from agl_env.data.io import files
from agl_env.data.io.bands import validate_bands
from agl_env.data.leakage.no_data import CroppedRaster, crop_raster
from agl_env.data.leakage.scan import MAX_BLANK_FRACTION, scan_rasters
from agl_env.data.raster import MAX_SCENE_SIDE, Raster
from agl_env.data.scene import MIN_PATCH_SIZE, Scene
from agl_env.data.splits import select_split
from agl_env.errors import AGLError

MIN_SCENE_SIZE, MAX_SCENE_SIZE = 16, 16_384
MIN_CROPPED_FRACTION = 0.25  # of each side; a scene with less inside its border counts as blank


class ImageDirectoryDataset:
    """The dataset `folder`: each image is a scene, or is tiled into scenes.

    Mostly blank scenes are skipped, and no-data borders are cropped. Without split directories the
    scenes are split by `agl_env.data.auto_split`.

    Args:
        root: An image, or a directory that is searched recursively.
        scene_size: Tile side in px. By default only images over 4096 px are tiled, at 500 px.
        bands: 1-based band numbers: red, green and blue, or one grey band.

    Raises:
        AGLError: If `scene_size` or `bands` is invalid.
    """

    def __init__(
        self, root: str | Path, scene_size: int | None = None, bands: Sequence[int] | None = None
    ) -> None:
        if scene_size is not None and not MIN_SCENE_SIZE <= scene_size <= MAX_SCENE_SIZE:
            raise AGLError(
                f"scene_size must be in [{MIN_SCENE_SIZE}, {MAX_SCENE_SIZE}] px, got {scene_size}"
            )
        self.root, self.scene_size = Path(root).absolute(), scene_size
        self.bands = validate_bands(bands)
        self.directory = self.root if self.root.is_dir() else self.root.parent
        self.name = self.root.name if self.root.is_dir() else self.root.stem
        self._cues_by_grid: dict[int, dict[Raster, SceneCues]] = {}

    def scenes(self, split: str, grid: int) -> list[Scene]:
        """Return the scenes of `split`, each of `grid` x `grid` cells."""
        tiles = select_split(self._split_tiles, split)
        for tile in tiles:
            _check_scene_size(self._cropped_tiles[tile], grid)
        if self._cue_table and grid not in self._cues_by_grid:
            self._cues_by_grid[grid] = self._cue_table.assign_cues(
                self._scene_ids, self._cropped_tiles, grid
            )
        cues = self._cues_by_grid.get(grid, {})
        return [
            Scene(
                self._scene_ids[tile],
                (grid, grid),
                self._cropped_tiles[tile],
                cues=cues.get(tile, {}),
            )
            for tile in tiles
        ]

    @cached_property
    def image_paths(self) -> list[Path]:
        """The files that scenes are read from."""
        if not self.root.is_dir():
            return [self.root]
        paths = list(filter(files.is_image, self._file_paths))
        paths = self._cue_table.exclude_photos(paths) if self._cue_table else paths
        self._exclude_paths(
            self._file_paths,
            files.is_unsupported_image,
            "files in unsupported formats (convert them to TIFF, PNG or JPEG)",
        )
        paths = self._exclude_paths(
            paths, lambda path: files.is_label(self.root, path), "images named as label masks"
        )
        if any(files.infer_split(self.root, path) for path in paths):
            paths = self._exclude_paths(
                paths,
                lambda path: not files.infer_split(self.root, path),
                "images outside train, val and test",
            )
        if not paths:
            raise AGLError(
                f"{self.root} contains no images; set data to an image, or to a directory of "
                "TIFF, PNG or JPEG files"
            )
        return paths

    def _exclude_paths(
        self, paths: list[Path], is_excluded: Callable[[Path], bool], description: str
    ) -> list[Path]:
        excluded = dict.fromkeys(filter(is_excluded, paths))
        names = (path.relative_to(self.directory) for path in excluded)
        files.warn_skipped(self.name, description, names)
        return [path for path in paths if path not in excluded]

    @cached_property
    def _file_paths(self) -> list[Path]:
        return list(files.iter_files(self.directory))

    @cached_property
    def _cue_table(self) -> CueTable | None:
        """cues.csv in a directory, or NAME.cues.csv next to a single image."""
        if self.root.is_dir():
            paths = [path for path in self.root.iterdir() if path.name.lower() == "cues.csv"]
        else:
            paths = list(filter(Path.exists, [self.root.with_suffix(".cues.csv")]))
        return CueTable(paths[0], list(filter(files.is_image, self._file_paths))) if paths else None

    @cached_property
    def _scene_ids(self) -> dict[Raster, str]:
        """Every tile and its ID: the path, without suffix if that is unique, and the origin."""
        stem_counts = Counter(path.with_suffix("") for path in self.image_paths)
        scene_ids, tiled_by_default = {}, []
        for path in self.image_paths:
            stem = path.with_suffix("")
            name = (stem if stem_counts[stem] == 1 else path).relative_to(self.directory).as_posix()
            tiles = tile_image(path, self.scene_size, self.bands)
            if self.scene_size is None and tiles[0].window:
                tiled_by_default.append(path.name)
            for tile in tiles:
                scene_ids[tile] = name + ("@y{}x{}".format(*tile.window) if tile.window else "")
        if tiled_by_default:
            files.log.warning(
                "%s: over %d px per side, so cut into scenes of %d px; scene_size changes this",
                *(files.format_names(tiled_by_default), MAX_SCENE_SIDE, DEFAULT_SCENE_SIZE),
            )
        return scene_ids

    @cached_property
    def _cropped_tiles(self) -> dict[Raster, Raster]:
        """Maps each tile that is not mostly blank to its part inside any no-data border."""
        scans = scan_rasters(self._scene_ids)
        cropped = {
            tile: crop_raster(tile, scan.valid_window)
            for tile, scan in scans.items()
            if scan.blank_fraction <= MAX_BLANK_FRACTION
            and all(
                valid >= MIN_CROPPED_FRACTION * full
                for valid, full in zip(scan.valid_window[2:], tile.get_size(), strict=True)
            )
        }
        if not cropped:
            _check_scene_size(max(scans, key=lambda tile: min(tile.get_size())), grid=2)
            fraction = min(max(s.blank_fraction, s.border_fraction) for s in scans.values())
            remedy = "a smaller scene_size keeps the parts with imagery"
            raise AGLError(
                f"{self.root} has no usable scene: the best is {fraction:.0%} blank (no data, "
                f"black or white); {remedy if fraction < 1 else 'check the export'}"
            )
        blank_ids = [self._scene_ids[tile] for tile in scans if tile not in cropped]
        files.warn_skipped(self.name, f"of {len(scans)} scenes as mostly blank", blank_ids)
        if tiles := [tile for tile in cropped if isinstance(cropped[tile], CroppedRaster)]:
            files.log.warning(
                "%s: cropped the no-data border of %d scenes: %s",
                *(self.name, len(tiles), files.format_names(map(self._scene_ids.get, tiles))),
            )
        return cropped

    @cached_property
    def _split_tiles(self) -> list[tuple[str, Raster]]:
        """(split, tile), from the split directories if there are any."""
        tiles = list(self._cropped_tiles)
        splits = [files.infer_split(self.directory, tile.path) for tile in tiles]
        if not all(splits):
            splits = assign_splits(list(self._cropped_tiles.values()))
            if len({tile.path for tile in tiles}) > 1 and set(splits) == {"train"}:
                files.log.warning(
                    "%s: all %d scenes overlap or are copies, so none can be held out; add other "
                    "imagery, or check that the files do not share one geotransform by mistake",
                    *(self.name, len(tiles)),
                )
        pairs = list(zip(splits, tiles, strict=True))
        dropped_ids = [self._scene_ids[tile] for split, tile in pairs if not split]
        files.warn_skipped(self.name, "scenes that overlap another split", dropped_ids)
        return [(split, tile) for split, tile in pairs if split]


def _check_scene_size(raster: Raster, grid: int) -> None:
    if (side := min(raster.get_size())) < grid * MIN_PATCH_SIZE:
        raise AGLError(
            f"{raster.path} gives a scene with a side of {side} px, too small for a {grid}x{grid} "
            "grid; remove it, or use a smaller grid or a larger scene_size"
        )
