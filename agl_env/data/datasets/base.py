"""The base class of the benchmark loaders."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from agl_env.data.io import files
from agl_env.data.scene import Scene
from agl_env.data.splits import select_split
from agl_env.errors import AGLError

ANY_SHAPE = (0, 0)  # placeholder shape of a scene whose lattice is the requested grid


class BenchmarkDataset(ABC):
    """A published dataset in the layout of its download. No scene is dropped or cropped.

    Attributes:
        name: The dataset's plugin name.
        expected_content: What `root` must contain, for error messages.
    """

    name: str
    expected_content: str

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).absolute()

    @abstractmethod
    def find_scenes(self) -> list[tuple[str, Scene]]:
        """Return (split, scene) for every scene under `root`."""

    def scenes(self, split: str, grid: int) -> list[Scene]:
        """Return the scenes of `split`, sorted by ID, for a `grid` x `grid` task."""
        return [
            replace(scene, shape=(grid, grid)) if scene.shape == ANY_SHAPE else scene
            for scene in select_split(self._split_scenes, split)
        ]

    @cached_property
    def _split_scenes(self) -> list[tuple[str, Scene]]:
        if split_scenes := self.find_scenes():
            return sorted(split_scenes, key=lambda pair: pair[1].id)
        raise AGLError(
            f"{self.root} contains no {self.expected_content}; set the path of {self.name} to the "
            "directory that its download unpacks to"
        )

    @cached_property
    def file_paths(self) -> list[Path]:
        """All files under `root`."""
        return list(files.iter_files(self.root)) if self.root.is_dir() else []

    @cached_property
    def image_paths(self) -> list[Path]:
        """The images under `root`, excluding label masks."""
        images = filter(files.is_image, self.file_paths)
        return [path for path in images if not files.is_label(self.root, path)]

    def find_file(self, name: str) -> Path | None:
        """Return the shallowest file under `root` called `name`, ignoring case."""
        matches = [path for path in self.file_paths if path.name.lower() == name.lower()]
        return min(matches, key=lambda path: len(path.parts), default=None)

    def infer_split(
        self, path: Path, names: dict[str, str] = files.SPLIT_DIRECTORY_NAMES
    ) -> str | None:
        """Return the split of `path`, where `names` maps directory names to splits.

        `root` may itself be a split's directory, or the image directory within one.
        """
        is_image_directory = self.root.name.lower() in files.IMAGE_DIRECTORY_NAMES
        directory = self.root.parent if is_image_directory else self.root
        return files.infer_split(self.root, path, names) or names.get(directory.name.lower())
