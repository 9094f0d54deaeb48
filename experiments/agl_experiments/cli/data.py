"""`agl data fetch`, `agl data check` and `agl data import`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from agl_env import store
from agl_env.core.grid import get_grid
from agl_env.data.contact_sheet import draw_contact_sheet
from agl_env.data.datasets import feature_import, precomputed
from agl_env.data.datasets.catalog import BENCHMARK_DIRECTORIES, get_data_directory, open_dataset
from agl_env.data.datasets.download import download_dataset
from agl_env.data.inspection import inspect_dataset
from agl_env.data.io.files import CONTACT_SHEET_SUFFIX, SPLIT_DIRECTORY_NAMES
from agl_env.errors import AGLError, build_name_error
from agl_experiments.cli.parsing import call_with_flags, select_subcommand

XBD_INSTRUCTIONS = """\
xBD requires a login, so nothing was downloaded. Its licence is CC BY-NC-SA 4.0.
  1. Register at https://xview2.org/dataset and download the train, hold and test archives.
  2. Unpack them into {root}, without renaming anything.
  3. Run: agl data check --data {spec}"""
BENCHMARK_GROUPS = {"xbd": ("xbd-disaster",), "swissview": ("swissview100", "swissview-monuments")}


def fetch_datasets(data: tuple[str, ...], mirror: str | None = None) -> None:
    """Download benchmarks. Run it again to resume after an interruption.

    Args:
        data: masa, mmgag, swissview, swissview100 or swissview-monuments; xbd prints download
            instructions. Each is stored under $AGL_DATA (default: data), or at PATH with NAME=PATH.
        mirror: URL of a server that replaces MASA's site or Hugging Face.
    """
    known_names = BENCHMARK_DIRECTORIES | BENCHMARK_GROUPS
    requested = []
    for spec in _list_specs(data):
        group, _, path = spec.partition("=")
        if group not in known_names:
            raise build_name_error("benchmark", group, known_names)
        requested += [(name, path) for name in BENCHMARK_GROUPS.get(group, (group,))]
    for name, path in requested:
        default_root = get_data_directory() / BENCHMARK_DIRECTORIES[name]
        root, spec = (Path(path).expanduser(), f"{name}={path}") if path else (default_root, name)
        if name.startswith("xbd"):
            print(XBD_INSTRUCTIONS.format(root=root, spec=spec))
            continue
        download_dataset(name, root, mirror)
        scene_count = len(open_dataset(name, root).scenes("all", 5))
        print(f"{name}: {scene_count} scenes in {root}; use them with --data {spec}")


def check_datasets(
    data: tuple[str, ...],
    scene_size: int | None = None,
    grid: int = 5,
    out: Path | None = None,
    bands: tuple[int, ...] | None = None,
) -> None:
    """Decode every image, report statistics and problems, and draw a contact sheet.

    Args:
        data: Paths, dataset names, or NAME=PATH.
        scene_size: Tile your own images into scenes of this many pixels per side.
        grid: Number of cells per side.
        out: Output directory for contact sheets. Default: sheets, in the cache directory.
        bands: Band numbers, from 1, to read as red, green and blue, or one number for grey.
            Default: from the band names or colour tags.
    """
    output_directory = out or store.get_cache_directory() / "sheets"
    problem_count = 0
    for spec in _list_specs(data):
        dataset = open_dataset(spec, scene_size=scene_size, bands=bands)
        report = inspect_dataset(dataset, get_grid(grid).size)
        lines = [*report.facts, *(f"problem: {problem}" for problem in report.problems)]
        if report.readable_scenes:
            sheet_path = output_directory / f"{dataset.name}{CONTACT_SHEET_SUFFIX}"
            try:
                with store.write_atomically(sheet_path) as temporary_path:
                    draw_contact_sheet(report.readable_scenes).save(temporary_path)
                lines.append(f"contact sheet: {sheet_path}")
            except OSError as error:
                if out:
                    raise
                reason = f"{output_directory}: {error.strerror}"  # the cache may be read-only
                lines.append(f"contact sheet: not written ({reason}); pass --out")
        print(f"{dataset.name} (read as {type(dataset).__name__})", *lines, sep="\n  ")
        problem_count += len(report.problems)
    if problem_count:
        raise AGLError(f"found {problem_count} problem{'s' * (problem_count > 1)}, listed above")


def import_features(
    data: tuple[Path, ...],
    out: Path | None = None,
    split: Literal["train", "val", "test"] | None = None,
    before: Path | None = None,
    ground: Path | None = None,
    text: Path | None = None,
    goals: feature_import.GoalLayout | None = None,
    text_order: bool = False,
    space: str = "clip-vit-b-32",
) -> None:
    """Convert the .npy features of GOMAA-Geo or GeoExplorer to a directory that --data accepts.

    No pickled code is executed.

    Args:
        data: Aerial features, one file per split.
        out: Output directory to create or extend. Default: the first file's stem, under $AGL_DATA.
        split: The split to import into. Default: the one in the file name, else test.
        before: Aerial features that the cues come from (xBD before the disaster).
        ground: Features of each scene's ground photo.
        text: Features of each scene's caption.
        goals: Goal cells: any; centre (MM-GAG); or cycle, which is cell i mod K*K in scene i
            (SwissViewMonuments). Default: centre for 11x11 scenes, else any.
        text_order: Undo the numbering of a script that sorted its directories lexicographically,
            where img_2 holds scene 10. Required if such scenes pair with cues or goals.
        space: Name of the embedding space. Sat2Cap shares that of CLIP ViT-B/32.
    """
    paths = [Path(path) for path in _list_specs(data)]
    cue_arguments = {"before": before, "ground": ground, "text": text}
    cue_paths = {kind: Path(path) for kind, path in cue_arguments.items() if path}
    if cue_paths and len(paths) > 1:
        raise AGLError(
            f"--{min(cue_paths)} pairs with one aerial file, got {len(paths)}; import each split "
            "separately"
        )
    splits = {}
    for path in paths:
        split_name = split or _infer_split_from_name(path)
        if split_name in splits:
            raise AGLError(
                f"two files map to the {split_name} split; import each with its own --split"
            )
        splits[split_name] = feature_import.convert_feature_files(
            path, cue_paths, goals, text_order
        )
    output_directory = Path(out or get_data_directory() / paths[0].stem)
    precomputed.save_features(output_directory, space, splits)
    counts = ", ".join(f"{len(scene_ids)} {name}" for name, (scene_ids, _) in splits.items())
    print(f"imported scenes ({counts}); use them with --data {output_directory}")


def _infer_split_from_name(path: Path) -> str:
    words = re.split(r"[^a-z]+", path.stem.lower())
    return next(filter(None, map(SPLIT_DIRECTORY_NAMES.get, words)), "test")


def _list_specs(data: tuple[str | Path, ...] | str | Path) -> list[str]:
    """Normalize `data`, which a Python caller may pass as a single item."""
    if not data:
        raise AGLError("--data requires at least one value")
    return [str(item) for item in ([data] if isinstance(data, str | Path) else data)]


def main(arguments: Sequence[str]) -> None:
    """Run the `agl data` subcommand that `arguments` names."""
    subcommands: dict[str, Callable] = {
        "fetch": fetch_datasets,
        "check": check_datasets,
        "import": import_features,
    }
    name, flags = select_subcommand("data", subcommands, arguments)
    call_with_flags(subcommands[name], f"data {name}", flags)
