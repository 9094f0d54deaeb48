"""`locate_cue`: search one image file for a cue, and write the result."""

import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agl_env import store
from agl_env.core.grid import MAX_GRID_SIZE
from agl_env.data.io import files
from agl_env.data.io.header import read_header
from agl_env.errors import AGLError, check_integer
from agl_experiments.artifacts import output_directory
from agl_experiments.artifacts.agent_loading import load_agent
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.locate import cues, estimation, result
from agl_experiments.locate.cues import ImageInput
from agl_experiments.locate.estimation import Estimate
from agl_experiments.locate.navigator import DEFAULT_MODEL, Navigator, scan_grid
from agl_experiments.locate.orthophoto import Orthophoto, measure_pixel_size

log = logging.getLogger("agl")

MAX_EXHAUSTIVE_GRID_SIZE = 1000
PREFERRED_CUE_CELLS = 2.0  # the cue's longer side on a grid that is chosen for it
MODEL_FILES = (
    output_directory.CONFIG_FILE,
    output_directory.AGENT_FILE,
    output_directory.MATCHER_FILE,
    output_directory.CALIBRATION_FILE,
)


def locate_cue(
    cue: ImageInput,
    data: str | Path,
    out: str | Path | None = None,
    *,
    model: str | Path | LoadedAgent = DEFAULT_MODEL,
    start: tuple[float, float] | None = None,
    start_cell: int | None = None,
    grid: int | None = None,
    budget: int | None = None,
    exhaustive: bool = False,
    cue_kind: str | None = None,
    cue_width: float | None = None,
    pixel_size: float | None = None,
    bands: Sequence[int] | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> dict[str, Any]:
    """Find where a photo or a text lies in an orthophoto.

    Args:
        cue: An image file, a Pillow image, uint8 [h, w, 3], or a text.
        data: The orthophoto's file.
        out: The directory for result.json, route.png and route.geojson. None writes nothing.
        model: "pretrained", a run directory, "hf://OWNER/REPO", or the result of `load_agent`.
        start: The start's latitude and longitude. Default: the central cell.
        start_cell: The start's cell, as row * columns + column.
        grid: Cells along the image's longer side. Default: the model's, or what `cue_width` needs.
        budget: The number of moves. Default: the published one for the grid.
        exhaustive: Examine every cell instead of flying a route.
        cue_kind: "aerial", "drone", "ground" or "text". Default: "text" for a string that names no
            image file; otherwise "ground" for a model that was trained on those, or "aerial".
        cue_width: The width of the ground that the photo shows, in metres, to within 25%.
        pixel_size: Metres per pixel, in place of the orthophoto's georeferencing.
        bands: The orthophoto's red, green and blue band numbers, or one for grey.
        device: auto, cpu, cuda or cuda:N.
        trust_code: Import any `module:attribute` plugin that the run's config names.

    Returns:
        The content of result.json.

    Raises:
        AGLError: An argument is invalid, or `out` holds another result.
    """
    path = Path(data).expanduser()
    if path.is_dir():
        raise AGLError(f"--data must be one image file, got the directory {path}")
    if start is not None and start_cell is not None:
        raise AGLError("give --start or --start-cell, not both")
    if exhaustive and (start, start_cell, budget) != (None, None, None):
        raise AGLError("--exhaustive examines every cell; omit --start, --start-cell and --budget")
    is_text = cue_kind == "text" or (cue_kind is None and _is_text(cue))
    content = cues.read_cue(cue, "text" if is_text else "aerial")
    ground = _resolve_pixel_size(path, pixel_size, cue_width)
    if not isinstance(model, LoadedAgent):
        model = load_agent(model, device, trust_code=trust_code)
    kind = _resolve_kind(model, content, cue_kind)

    size = model.config.grid if grid is None else grid
    if cue_width is not None:
        size = _fit_grid_to_cue(path, ground, content, cue_width, size, is_fixed=grid is not None)
    has_limit = not (exhaustive and estimation.get_dense_matcher(model))
    if has_limit and size > MAX_GRID_SIZE:
        raise AGLError(
            f"a grid of {size} is over the agent's limit of {MAX_GRID_SIZE}; crop the image, or "
            "use --exhaustive with the dense matcher"
        )
    size = check_integer("grid", size, 2, MAX_EXHAUSTIVE_GRID_SIZE)
    orthophoto = Orthophoto(path, size, ground, None if bands is None else tuple(bands))
    rows, columns = orthophoto.shape
    width = cue_width and orthophoto.cell_metres and cue_width / orthophoto.cell_metres
    navigator = None
    if not exhaustive:
        if start is not None:
            start_cell = orthophoto.find_cell(*start)
        elif start_cell is None:
            start_cell = rows // 2 * columns + columns // 2
        elif not 0 <= start_cell < rows * columns:
            raise AGLError(
                f"--start-cell {start_cell} is outside the image, whose {rows}x{columns} cells are "
                f"numbered 0 to {rows * columns - 1}"
            )
        navigator = Navigator(model, orthophoto.shape, budget)
        navigator.reset(content, start_cell, kind=kind, cue_width=width)
    is_calibrated = estimation.load_calibration(model).is_fitted
    if not is_calibrated:
        log.info("confidence is not calibrated for this run; agl calibrate RUN fits it")

    def search() -> tuple[Estimate, dict[str, Any]]:
        if navigator:
            *_, estimate = navigator.follow_route(orthophoto.read_patch)
        else:
            estimate = scan_grid(
                model, content, (rows, columns), orthophoto.read_patch, kind, width
            )
        if not (estimate.found or is_text or cue_width):
            log.info(
                "if the photo covers under %.0f px of the image, give --cue-width or --grid",
                cues.MIN_CELLS * orthophoto.cell_size[0],
            )
        route = navigator.route if navigator else list(range(rows * columns))
        details = {"calibrated": is_calibrated, "exhaustive": exhaustive}
        return estimate, result.build_result(orthophoto, estimate, route, **details)

    if out is None:
        return search()[1]
    job = {
        "command": "locate",
        "cue": content if isinstance(content, str) else store.compute_array_digest(content),
        "data": files.compute_file_digest(path),
        "model": _compute_model_digest(model),
        "exhaustive": exhaustive,
        "grid": size,
        "start": start_cell,
        "budget": navigator and navigator.budget,
        "cue_kind": kind,
        "cue_width": cue_width,
        "pixel_size": pixel_size,
        "bands": bands and list(bands),
    }
    directory = Path(out).expanduser()
    with output_directory.lock_output_directory(directory, job):
        if (result_path := directory / result.RESULT_FILE).exists():
            log.info("%s already holds this search", directory)
            return store.read_json(result_path)
        estimate, summary = search()
        _write_files(directory, orthophoto, content, estimate, summary)
    return summary


def _write_files(
    directory: Path,
    orthophoto: Orthophoto,
    cue: np.ndarray | str,
    estimate: Estimate,
    summary: dict[str, Any],
) -> None:
    from agl_experiments.locate.figure import draw_search  # matplotlib is slow to import

    draw_search(directory / result.IMAGE_FILE, orthophoto, cue, estimate, summary)
    if geojson := result.build_geojson(orthophoto, estimate, summary["route"]):
        store.write_text(directory / result.GEOJSON_FILE, json.dumps(geojson) + "\n")
    else:
        log.info("%s is not georeferenced, so there is no GeoJSON", orthophoto.path)
    store.write_json(directory / result.RESULT_FILE, summary)  # last: it marks a finished search


def _is_text(cue: ImageInput) -> bool:
    """A mistyped file name must be reported as one, not be searched for as a text."""
    if not isinstance(cue, str):
        return False
    path = Path(cue)
    return not (files.is_image(path) or files.is_unsupported_image(path) or os.path.exists(cue))  # noqa: PTH110


def _resolve_kind(model: LoadedAgent, cue: np.ndarray | str, kind: str | None) -> str:
    if kind is not None:
        return kind
    if not isinstance(cue, str):
        return "ground" if model.config.cue == "ground" else "aerial"
    try:
        model.extractor.check_cue_kind("text")
    except AGLError:
        raise AGLError(
            f"there is no image file {cue!r:.80}, and the model takes no text; give a photo, or a "
            "--model that was trained with --cue text"
        ) from None
    return "text"


def _resolve_pixel_size(
    path: Path, pixel_size: float | None, cue_width: float | None
) -> np.ndarray | None:
    for flag, value in (("--pixel-size", pixel_size), ("--cue-width", cue_width)):
        if value is not None and not 1e-6 <= value <= 1e8:
            raise AGLError(f"{flag} must be a positive number of metres, got {value!r}")
    ground = measure_pixel_size(path)
    if pixel_size is not None:
        return np.full(2, float(pixel_size))
    if ground is None and cue_width is not None:
        raise AGLError(
            f"{path} is not georeferenced, so --cue-width also needs --pixel-size METRES"
        )
    return ground


def _fit_grid_to_cue(
    path: Path,
    pixel_size: np.ndarray | None,
    cue: np.ndarray | str,
    cue_width: float,
    size: int,
    is_fixed: bool,
) -> int:
    """Return `size` if the cue covers a valid number of its cells, or else a suitable size."""
    if isinstance(cue, str):
        raise AGLError("--cue-width applies to a photo; omit it for a text cue")
    header = read_header(path)
    extent = float((np.array([header.width, header.height]) * pixel_size).max())
    low, high = cues.compute_width_limits(cue)
    if low <= (cell_count := cue_width * size / extent) <= high:
        return size
    long_side = cue_width * max(1, cue.shape[0] / cue.shape[1])
    suitable = max(round(PREFERRED_CUE_CELLS * extent / long_side), 2)
    if cue_width * suitable / extent > high:
        raise AGLError(f"--cue-width {cue_width:g} m is too wide for an image of {extent:.0f} m")
    if is_fixed:
        raise AGLError(
            f"--cue-width {cue_width:g} m is {cell_count:.2g} cells at --grid {size}, outside "
            f"{low:.2g} to {high:.2g}; use --grid {suitable}, or omit --grid"
        )
    # The agent's limit takes precedence while the cue still covers enough of a cell.
    if suitable > MAX_GRID_SIZE >= math.ceil(low * extent / cue_width):
        return MAX_GRID_SIZE
    return suitable


def _compute_model_digest(model: LoadedAgent) -> str:
    paths = [model.directory / name for name in MODEL_FILES] if model.directory else []
    digests = [files.compute_file_digest(path) for path in paths if path.exists()]
    return store.compute_digest(digests or model.config.to_toml())
