"""SwissView: two test sets, one of regions and one of monuments."""

import json
import re
from functools import cached_property
from pathlib import Path, PureWindowsPath

from agl_env.data.datasets.base import ANY_SHAPE, BenchmarkDataset
from agl_env.data.io.csv_reader import CsvRow, normalize_column_name, read_text
from agl_env.data.raster import Raster, open_photo
from agl_env.data.scene import Cue, Scene
from agl_env.errors import AGLError

MAX_ENTRY_ID = 999_999
# The JSON and the file names spell some sites differently. Pattern -> canonical spelling.
SITE_SPELLINGS = {
    r"(cilion|chillon)(castle)?": "chillon",
    "geneve": "geneva",
    "lacbleu": "lacblue",
    "rhineglacier": "rhoneglacier",
}


class SwissView100(BenchmarkDataset):
    """One test scene per entry of the JSON index `expected_content`."""

    name = "swissview100"
    expected_content = "SwissView100.json"
    required_fields: tuple[str, ...] = ("id", "aerial_view")

    def find_scenes(self) -> list[tuple[str, Scene]]:
        return [("test", self._build_scene(entry)) for entry in self._read_entries()]

    def _build_scene(self, entry: CsvRow) -> Scene:
        return Scene(entry["id"], ANY_SHAPE, Raster(self._find_image(entry, "aerial_view")))

    def _find_image(self, entry: CsvRow, field: str) -> Path:
        listed_path = PureWindowsPath(entry[normalize_column_name(field)])
        key = _build_image_key(listed_path.parent.name, listed_path.stem)
        matches = self._images_by_key.get(key)
        if not matches:
            raise entry.build_error(
                f"{field} {listed_path.as_posix()} does not exist; "
                f"run agl data fetch --data {self.name}"
            )
        return next((path for path in matches if path.name == listed_path.name), matches[0])

    @cached_property
    def _images_by_key(self) -> dict[str, list[Path]]:
        images: dict[str, list[Path]] = {}
        for path in self.image_paths:
            images.setdefault(_build_image_key(path.parent.name, path.stem), []).append(path)
        return images

    def _read_entries(self) -> list[CsvRow]:
        if not (path := self.find_file(self.expected_content)):
            return []
        text = read_text(path)
        try:
            items = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise AGLError(f"{path} is not valid JSON ({error}); download it again") from error
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise AGLError(f"{path} is not a list of JSON objects; download it again")
        entries: dict[int, CsvRow] = {}
        for position, item in enumerate(items, 1):
            values = {
                normalize_column_name(field): str(value).strip()
                for field, value in item.items()
                if value is not None
            }
            entry = CsvRow(f"{path}, entry {position}", values)
            for field in self.required_fields:
                if not entry[normalize_column_name(field)]:
                    raise entry.build_error(f"{field} is missing; download the file again")
            if entries.setdefault(entry.parse_int("id", 0, MAX_ENTRY_ID), entry) is not entry:
                raise entry.build_error(f"id {entry['id']} is listed twice; keep one")
        return list(entries.values())


class SwissViewMonuments(SwissView100):
    """Each site has 25 shifted crops: in entry i the monument is in cell i mod 25."""

    name = "swissview-monuments"
    expected_content = "SwissViewMonuments.json"
    required_fields = ("id", "aerial_view", "ground_view")

    def _build_scene(self, entry: CsvRow) -> Scene:
        goal = entry.parse_int("id", 0, MAX_ENTRY_ID) % 25
        cues = {"ground": [Cue(goal, open_photo(self._find_image(entry, "ground_view")))]}
        aerial = Raster(self._find_image(entry, "aerial_view"))
        return Scene(entry["id"], (5, 5), aerial, goals=(goal,), cues=cues)


def _build_image_key(directory_name: str, stem: str) -> str:
    stem = stem.lower()
    for pattern, canonical in SITE_SPELLINGS.items():
        stem = re.sub(pattern, canonical, stem)
    return f"{directory_name.lower()}/{stem}"
