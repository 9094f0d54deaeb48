"""The data settings of retrieval jobs: a retrieval benchmark or a raster dataset."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from agl_env.data.datasets import catalog
from agl_env.data.scene import Scene, require_pixels
from agl_env.data.splits import select_train_and_val
from agl_env.data.synthetic import Synthetic
from agl_env.errors import AGLError
from agl_env.interfaces import Dataset
from agl_env.settings import SettingsModel

# A path that ends in one of these, at most three levels below `data`, identifies the benchmark.
BENCHMARK_MARKERS = {
    "sues200": ("drone_view_512", "training/150", "testing/150"),
    "geotext1652": ("test_951_version.json",),
    "uavreason": tuple(f"llava_vqa_scene_caption{x}.jsonl" for x in ("", "_train", "_test")),
    "university1652": ("train/drone", "test/query_drone"),
}
SYNTHETIC_TEST_SCENES = 40  # a gallery of 1,000 cells at the default grid
MAX_PLACE_COUNT = 2_000_000  # in one split; each takes about 1 kB before any image is read
MAX_STEP_COUNT = 10**8


StepCount = Annotated[int, Field(gt=0, le=MAX_STEP_COUNT)]


class RetrievalDataSettings(SettingsModel):
    """Selects the data of a retrieval job."""

    data: str = "synthetic"
    """A path, a dataset name or name=path."""
    grid: int = Field(default=5, ge=2, le=1000)
    """Divide each scene of a raster dataset into grid x grid places."""
    scene_size: PositiveInt | None = None
    """Tile large images into scenes with this side, in pixels."""
    image_bands: tuple[PositiveInt, ...] | None = None
    """Band numbers, from 1, to read as red, green and blue, or one number for grey."""
    train_scenes: PositiveInt | None = None
    """Train on this many scenes of a raster dataset, evenly spaced."""

    @property
    def default_gallery_split(self) -> str:
        """The split that a query searches by default."""
        return "test" if self._locate_benchmark()[1] else "all"

    def select_evaluation_split(self) -> str:
        """Return "test", or "val" for a raster dataset that has no test scenes."""
        has_test = self._locate_benchmark()[1] or self._open_dataset().scenes("test", self.grid)
        return "test" if has_test else "val"

    def list_plugin_specs(self) -> list[tuple[str, str]]:
        """Return the (plugin type, spec) pairs that using these settings may import."""
        name = self.data.partition("=")[0]
        return [("dataset", name)] if catalog.IMPORT_SPEC_PATTERN.fullmatch(name) else []

    def resolve_benchmark(self, supported: Collection[str]) -> tuple[str, Path | None]:
        """Return the benchmark's name and directory, or ("", None) for a raster dataset.

        Raises:
            AGLError: The benchmark is not one of `supported`.
        """
        name, root = self._locate_benchmark()
        if root and name not in supported:
            raise AGLError(
                f"data must be {', '.join(supported)} or a raster dataset for this job, got {name}"
            )
        return name, root

    def get_absolute_data(self) -> str:
        """Return `data` in a form that does not depend on the working directory."""
        name, root = self._locate_benchmark()
        return f"{name}={root}" if root else catalog.make_spec_absolute(self.data)

    def load_scenes(self, split: str) -> tuple[str, list[Scene]]:
        """Return the name of the raster dataset and the scenes of `split`.

        Raises:
            AGLError: The split is empty or too large, or the dataset has no imagery.
        """
        dataset = self._open_dataset()
        if split in ("train", "val"):
            train, val = (dataset.scenes(name, self.grid) for name in ("train", "val"))
            train, val = select_train_and_val(train, val, self.train_scenes)
            scenes = train if split == "train" else val
        else:
            scenes = list(dataset.scenes(split, self.grid))
        if not scenes:
            raise AGLError(
                f"{dataset.name} has no {split} scenes; add images, lower --scene-size, "
                "or evaluate with --split all"
            )
        require_pixels(scenes, "retrieval")
        if (count := sum(scene.shape[0] * scene.shape[1] for scene in scenes)) > MAX_PLACE_COUNT:
            raise AGLError(
                f"grid {self.grid} gives {count:,} {split} places; at most {MAX_PLACE_COUNT:,} "
                "are supported"
            )
        return dataset.name, scenes

    def _open_dataset(self) -> Dataset:
        if self.data == "synthetic":
            return Synthetic(test=SYNTHETIC_TEST_SCENES)
        return catalog.open_dataset(
            self.data, None, self.scene_size, prefer="xbd-disaster", bands=self.image_bands
        )

    def _locate_benchmark(self) -> tuple[str, Path | None]:
        name, separator, path = self.data.partition("=")
        if name in BENCHMARK_MARKERS:
            default = Path(name) if Path(name).is_dir() else catalog.get_data_directory() / name
            return name, catalog.resolve_existing_path(path if separator else default)
        root = Path(self.data).expanduser()
        if self.data and root.is_dir():
            paths = [p.as_posix().lower() for n in (1, 2, 3) for p in _list_at_depth(root, n)]
            for name, markers in BENCHMARK_MARKERS.items():
                if any(path.endswith(f"/{marker}") for path in paths for marker in markers):
                    return name, root.absolute()
        return "", None


def _list_at_depth(root: Path, depth: int) -> list[Path]:
    """Skip numbered directories, since a benchmark has one for each of its many places."""
    return list(root.glob("[!0-9]*/" * (depth - 1) + "*"))
