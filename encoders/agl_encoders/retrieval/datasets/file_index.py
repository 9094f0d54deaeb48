"""Find a retrieval benchmark's files at any depth and in any letter case."""

import re
from collections.abc import Collection
from pathlib import Path

from agl_encoders.retrieval.datasets.cross_view import RetrievalSample
from agl_env.data.io import files
from agl_env.data.raster import open_photo
from agl_env.errors import AGLError

VAL_PLACE_STRIDE = 10


class BenchmarkFileIndex:
    """The files under `root`, to which the benchmark `name` was unpacked."""

    def __init__(self, name: str, root: Path) -> None:
        self.name, self.root = name, root
        self.files = list(files.iter_files(root))
        self.images = {path.as_posix().lower(): path for path in self.files if files.is_image(path)}

    def _build_missing_error(self, description: str) -> AGLError:
        return AGLError(
            f"{self.root} has no {description}; give the directory that {self.name} unpacks to"
        )

    def has_file(self, name: str) -> bool:
        """Return whether some file has the lower-case name `name`."""
        return any(path.name.lower() == name for path in self.files)

    def find_file(self, name: str) -> Path:
        """Return the file whose lower-case name is `name`.

        Raises:
            AGLError: There is no such file, or more than one.
        """
        paths = [path for path in self.files if path.name.lower() == name]
        if not paths:
            raise self._build_missing_error(name)
        if len(paths) > 1:
            raise AGLError(
                f"found {len(paths)} files named {name}: {files.format_names(paths)}; "
                "give the directory of one of them"
            )
        return paths[0]

    def find_samples(self, template: str) -> list[RetrievalSample]:
        """List the images whose directory ends in `template`, such as "train/drone/{place}".

        The fields {place} and, optionally, {height} match decimal numbers.
        """
        pattern = template.format(place=r"(?P<place>\d+)", height=r"(?P<height>\d+)")
        regex, samples = re.compile(f"/{pattern}/[^/]+$"), []
        for name, path in self.images.items():
            if match := regex.search(name):
                height = int(match["height"]) if "height" in regex.groupindex else None
                samples.append(RetrievalSample(open_photo(path), match["place"], None, height))
        return samples

    def require_samples(self, template: str) -> list[RetrievalSample]:
        """Return `find_samples(template)`, and raise `AGLError` if it is empty."""
        if samples := self.find_samples(template):
            return samples
        directory = template.format(place="<place>", height="<height>")
        raise self._build_missing_error(f"images in {directory}")


def select_split_places(name: str, places: Collection[str], split: str) -> set[str]:
    """Select "train" or "val" from the training `places` of a benchmark that has no val split.

    Raises:
        AGLError: `split` is neither.
    """
    if split not in ("train", "val"):
        raise AGLError(f"split must be train, val or test for {name}, got {split!r}")
    val_places = set(sorted(places)[::VAL_PLACE_STRIDE])
    return val_places if split == "val" else set(places) - val_places
