"""Massachusetts Buildings (Mnih, 2013) in its original, Kaggle and AiRLoc layouts."""

from pathlib import Path

from agl_env.data.datasets.base import ANY_SHAPE, BenchmarkDataset
from agl_env.data.io import files
from agl_env.data.io.csv_reader import read_rows
from agl_env.data.raster import Raster
from agl_env.data.scene import SPLITS, Scene


class Masa(BenchmarkDataset):
    """One scene per aerial image, with the published splits."""

    name = "masa"
    expected_content = "MASA images in train, valid and test, or listed in list_eval_partition.csv"

    def find_scenes(self) -> list[tuple[str, Scene]]:
        partition_path = self.find_file("list_eval_partition.csv")
        images = self._read_partition(partition_path) if partition_path else self._find_images()
        return [(split, Scene(path.stem, ANY_SHAPE, Raster(path))) for split, path in images]

    def _find_images(self) -> list[tuple[str, Path]]:
        """Return (split, path) for the images in split directories."""
        # A mirror of the original site also contains Massachusetts Roads.
        paths = [path for path in self.image_paths if "mass_buildings" in path.parts]
        paths = paths or self.image_paths
        selected: dict[tuple[str, str], Path] = {}
        # Kaggle has each scene as PNG and as TIFF, and only the TIFF is georeferenced.
        for path in sorted(paths, key=lambda path: not path.suffix.lower().startswith(".tif")):
            if split := self.infer_split(path):
                selected.setdefault((split, path.stem), path)
        return [(split, path) for (split, _), path in selected.items()]

    def _read_partition(self, partition_path: Path) -> list[tuple[str, Path]]:
        """Return (split, path) for the images in AiRLoc's partition table."""
        splits: dict[str, str] = {}
        for row in read_rows(partition_path, ["image_id"], ["partition"]):
            split = SPLITS[row.parse_int("partition", 0, 2)]
            if splits.setdefault(_normalize_image_id(row["imageid"]), split) != split:
                raise row.build_error(f"image_id {row['imageid']} is in two partitions; keep one")
        paths = [path for path in self.image_paths if path.parent.name.lower() == "image"]
        images = {_normalize_image_id(path.name): path for path in paths or self.image_paths}
        files.warn_skipped(self.name, "rows without an image", sorted(splits.keys() - images))
        files.warn_skipped(self.name, "images without a row", sorted(images.keys() - splits))
        return [(splits[key], path) for key, path in images.items() if key in splits]


def _normalize_image_id(name: str) -> str:
    """Map "0007.jpg", "0007" and a spreadsheet's "7" to one key."""
    return files.normalize_stem(name).lstrip("0") or "0"
