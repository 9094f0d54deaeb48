"""Resolution of a `data` spec (a path, a name or "module:Class") to a dataset."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agl_env import plugins
from agl_env.data.datasets.image_directory import ImageDirectoryDataset
from agl_env.data.datasets.precomputed import MANIFEST_NAME
from agl_env.data.io import files
from agl_env.errors import AGLError, build_name_error
from agl_env.interfaces import Dataset

# Each benchmark's directory under $AGL_DATA, which is where `agl data fetch` writes it.
BENCHMARK_DIRECTORIES = {
    "masa": "masa",
    "mmgag": "mmgag",
    "xbd-pre": "xbd",
    "xbd-disaster": "xbd",
    "swissview100": "swissview",
    "swissview-monuments": "swissview",
}
# Path suffixes that identify a benchmark. Read as a plain image directory, its masks, photos or
# both images of a pair would become scenes.
_BENCHMARK_PATTERNS = {
    r"[^/]+_\d{8}_(pre|post)_disaster\.(png|tiff?|jpe?g)": ("xbd-pre", "xbd-disaster"),
    r"((train|valid|test)/sat|(png|tiff)/(train|val|test)|train_labels)/\d{8}_15\.\w+"
    r"|list_eval_partition\.csv": ("masa",),
    r"stitched_image\.jpg|sat_images_patches/[^/]+/sat_\d+_\d+\.jpg": ("mmgag",),
    r"swissview100\.json": ("swissview100",),
    r"swissviewmonuments\.json": ("swissview-monuments",),
}
IMPORT_SPEC_PATTERN = re.compile(r"[\w.-]+:[\w.]+")


def get_data_directory() -> Path:
    """Return $AGL_DATA, or `data` if it is not set."""
    return Path(os.environ.get("AGL_DATA") or "data").expanduser()


def open_dataset(
    spec: str | Path | Dataset,
    root: str | Path | None = None,
    scene_size: int | None = None,
    prefer: str | None = None,
    bands: Sequence[int] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a dataset.

    Args:
        spec: A path, a name, "module:Class", either of the last two followed by "=PATH", or a
            dataset, which is returned unchanged.
        root: Equivalent to "=PATH".
        scene_size: Side in px of the tiles that plain images are cut into. Benchmarks ignore it.
        prefer: The loader for a bare path that several loaders can read.
        bands: 1-based band numbers of plain images: red, green and blue, or one grey band.
            Benchmarks ignore it.
        options: Further arguments of the dataset's constructor.

    Raises:
        AGLError: If the name or path does not exist, the path matches several benchmarks, or its
            download is incomplete.
    """
    if not isinstance(spec, str | Path):
        return spec
    (name, path), options = _parse_spec(spec, root), dict(options or {})
    if path is None:
        return plugins.build_plugin("dataset", name, **options)
    loader_name = name or _detect_loader(path, prefer)
    # A partial download may lack the files that identify it, and resemble a plain directory.
    is_unidentified = (name, loader_name) == (None, "folder")
    for candidate in BENCHMARK_DIRECTORIES if is_unidentified else [loader_name]:
        if path.is_dir() and (path / f"{files.INCOMPLETE_MARKER_PREFIX}{candidate}").exists():
            raise AGLError(
                f"{path} is not fully downloaded; run agl data fetch --data {candidate}={path}"
            )
    image_options = {"scene_size": scene_size, "bands": bands}
    image_options = {key: value for key, value in image_options.items() if value is not None}
    loader, _ = plugins.resolve_plugin("dataset", loader_name)
    if isinstance(loader, type) and issubclass(loader, ImageDirectoryDataset):
        return plugins.build_plugin("dataset", loader_name, path, **image_options | options)
    dataset = plugins.build_plugin("dataset", loader_name, path, **options)
    for option in image_options:
        files.log.warning("%s ignores %s; use folder=PATH to apply it", loader_name, option)
    if name is None:
        dataset.name = path.name
    return dataset


def make_spec_absolute(spec: str) -> str:
    """Return an equivalent of `spec` that depends on neither the working directory nor AGL_DATA."""
    name, path = _parse_spec(spec, None)
    return "=".join(str(component) for component in (name, path) if component is not None)


def resolve_existing_path(path: str | Path) -> Path:
    """Return `path` as an absolute path, without resolving symbolic links.

    Raises:
        AGLError: If `path` is empty or does not exist.
    """
    absolute_path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    if not str(path) or not os.path.exists(absolute_path):  # noqa: PTH110
        raise AGLError(f"no such file or directory: {str(path)!r}; data must be a local path")
    return absolute_path


def _parse_spec(spec: str | Path, root: str | Path | None) -> tuple[str | None, Path | None]:
    """Return the dataset's name, if `spec` has one, and its absolute path, if it has one."""
    known_names = plugins.list_plugins("dataset")
    if isinstance(spec, Path):
        return None, resolve_existing_path(spec)
    if spec == "folder" and root is not None:  # AGL/Raster-v0 accepts whatever a bare path may be
        return None, resolve_existing_path(root)
    name, separator, path_text = spec.partition("=")
    if name not in known_names:
        for path in (Path(spec).expanduser(), get_data_directory() / spec):
            if spec and os.path.exists(path):  # noqa: PTH110 (Path.exists fails on long names)
                return None, resolve_existing_path(path)
        if not IMPORT_SPEC_PATTERN.fullmatch(name):
            if re.fullmatch(r"[\w-]*", name):
                suffix = "" if separator else " (and no such file or directory)"
                raise AGLError(f"{build_name_error('dataset', name, known_names)}{suffix}")
            return None, resolve_existing_path(spec)
    if separator or root is not None:
        if name == "synthetic":
            raise AGLError(f"synthetic is generated and takes no path, got {path_text or root!r}")
        return name, resolve_existing_path(path_text if separator else root or "")
    if name in ("folder", "features"):
        raise AGLError(f"the dataset {name} needs a path; use {name}=PATH, or root=PATH in Python")
    if name not in BENCHMARK_DIRECTORIES:
        return name, None
    default_path = get_data_directory() / BENCHMARK_DIRECTORIES[name]
    for path in (default_path, get_data_directory() / name, Path(name)):
        if path.is_dir():
            return name, resolve_existing_path(path)
    raise AGLError(
        f"{name} is not in {default_path}; run agl data fetch --data {name}, set $AGL_DATA, "
        f"or use {name}=PATH"
    )


def _detect_loader(path: Path, prefer: str | None) -> str:
    """Return the name of the loader for a bare path."""
    if not path.is_dir():
        return "folder"
    if (path / MANIFEST_NAME).exists():
        return "features"
    prefix_length = len(path.as_posix().rstrip("/"))
    listing = "\n".join(file.as_posix()[prefix_length:] for file in files.iter_files(path)).lower()
    matches = [
        name
        for pattern, names in _BENCHMARK_PATTERNS.items()
        if re.search(f"/({pattern})$", listing, re.MULTILINE)
        for name in names
    ]
    if prefer and prefer in matches:
        return prefer
    if len(matches) > 1:
        choices = " or ".join(f"{name}={path}" for name in matches)
        raise AGLError(f"{path} matches more than one dataset; use {choices}")
    return matches[0] if matches else "folder"
