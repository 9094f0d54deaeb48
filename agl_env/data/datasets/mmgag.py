"""MM-GAG: an 11 x 11 mosaic per location, with a ground photo and a caption of its centre."""

from collections.abc import Collection, Mapping

import numpy as np

from agl_env.data.datasets.base import BenchmarkDataset
from agl_env.data.io import files
from agl_env.data.io.csv_reader import CsvRow, read_rows
from agl_env.data.raster import Raster, open_photo
from agl_env.data.scene import Cue, Scene
from agl_env.data.splits import assign_splits_by_key

MOSAIC_SHAPE, CENTRE_CELL = (11, 11), 60
MIN_SPLIT_DISTANCE_KM = 2.0  # the mosaics of closer locations may overlap
EARTH_RADIUS_KM = 6371.0


class MMGag(BenchmarkDataset):
    """The cues show the centre tile, so each task positions its window to put the goal there.

    Locations that have tiles but no stitched mosaic are skipped, as in the reference code.
    """

    name = "mmgag"
    expected_content = (
        "complete MM-GAG location (coordinates.csv, ground_images_jpg and "
        "sat_images_patches/NAME/stitched_image.jpg)"
    )

    def find_scenes(self) -> list[tuple[str, Scene]]:
        mosaics, tiled, photos = {}, set(), {}
        for path in self.image_paths:
            directory_key = files.normalize_stem(path.parent.name)
            if path.stem.lower() == "stitched_image":
                mosaics[directory_key] = path
            elif path.parent.name.lower() == "ground_images_jpg":
                photos[files.normalize_stem(path.name)] = path
            elif path.stem.lower().startswith("sat_"):
                tiled.add(directory_key)
        coordinates = self._read_table("coordinates.csv", "lat", "lon")
        captions = self._read_table("coords_captions.csv", "caption")
        requirements: dict[str, Collection[str]] = {
            "without aerial imagery": tiled | mosaics.keys(),
            "with tiles but no stitched_image.jpg": mosaics,
            "without a photo": photos,
            "without coordinates": coordinates,
        }
        if captions:  # one of the two published copies has none
            requirements["without a caption"] = captions

        keys = set().union(*requirements.values())
        total_count = len(keys)
        for reason, available in requirements.items():
            skipped = sorted(keys.difference(available))
            files.warn_skipped(self.name, f"of {total_count} locations {reason}", skipped)
            keys.intersection_update(available)
        splits = _assign_splits({key: coordinates[key].parse_lat_lon() for key in sorted(keys)})
        split_scenes = []
        for key, split in splits.items():
            cues = {"ground": [Cue(CENTRE_CELL, open_photo(photos[key]))]}
            if captions:
                cues["text"] = [Cue(CENTRE_CELL, captions[key]["caption"])]
            mosaic = Raster(mosaics[key])
            scene = Scene(photos[key].stem, MOSAIC_SHAPE, mosaic, goals=(CENTRE_CELL,), cues=cues)
            split_scenes.append((split, scene))
        return split_scenes

    def _read_table(self, name: str, *columns: str) -> dict[str, CsvRow]:
        """Return the complete rows by stem: the tables say IMG_1.HEIC for the photo IMG_1.jpg."""
        if not (path := self.find_file(name)):
            return {}
        rows: dict[str, CsvRow] = {}
        for row in read_rows(path, *([column] for column in ("filename", *columns))):
            if all(row[column] for column in columns):
                first = rows.setdefault(files.normalize_stem(row["filename"]), row)
                if any(first[column] != row[column] for column in columns):
                    raise row.build_error(
                        f"filename {row['filename']!r} has two conflicting rows; keep one"
                    )
        return rows


def _assign_splits(coordinates: Mapping[str, tuple[float, float]]) -> dict[str, str]:
    """Split locations, given as (lat, lon), so that nearby ones share a split."""
    from scipy.sparse.csgraph import connected_components

    if not coordinates:
        return {}
    keys = list(coordinates)
    lat, lon = np.radians(list(coordinates.values())).T
    points = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], 1)
    is_near = points @ points.T > np.cos(MIN_SPLIT_DISTANCE_KM / EARTH_RADIUS_KM)
    _, labels = connected_components(is_near)
    group_keys = [keys[first] for first in np.unique(labels, return_index=True)[1][labels]]
    splits = assign_splits_by_key(group_keys)
    return {key: splits[group_key] for key, group_key in zip(keys, group_keys, strict=True)}
