"""Searches with known answers on a dataset's scenes, to fit and to measure `confidence`."""

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from agl_env.data import perturbation
from agl_env.data.perturbation import FIELD
from agl_env.data.scene import Scene, extract_patches
from agl_env.utils.progress import track_progress
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.locate import cues
from agl_experiments.locate.calibration import (
    ABSENT_SHARE,
    Calibration,
    Example,
    compute_calibration_error,
)
from agl_experiments.locate.estimation import Estimate
from agl_experiments.locate.navigator import Navigator, scan_grid
from agl_experiments.locate.tracker import TOLERANCE

ASPECT_RATIOS = (1, 4 / 3, 3 / 4, 16 / 9)
CUE_SIDE = 192  # pixels along a rendered cue's longer side
KNOWN_WIDTH_SHARE, WIDTH_ERROR = 0.25, 1.15
ABSENT_PERIOD, EXHAUSTIVE_PERIOD = round(1 / ABSENT_SHARE), 8  # in trials; coprime


@dataclass(frozen=True)
class Trial:
    """One search.

    Attributes:
        cue: An image, or a text.
        kind: The cue's kind.
        cue_width: The width in cells that the search is told, or None.
        patches: uint8 [cells, h, w, 3].
        shape: Rows and columns.
        start: The start cell, or None for an exhaustive search.
        centre: The cue's centre as x + iy in cells, or None if it shows another scene.
    """

    cue: np.ndarray | str
    kind: str
    cue_width: float | None
    patches: np.ndarray
    shape: tuple[int, int]
    start: int | None
    centre: complex | None

    def is_correct(self, centre: complex) -> bool:
        """Return whether `centre` is within half a cell of the cue's."""
        return self.centre is not None and abs(centre - self.centre) <= TOLERANCE


class Outcome(NamedTuple):
    """A finished search. `error` is in cells, and NaN for a cue of another scene."""

    is_exhaustive: bool
    confidence: float
    found: bool
    is_correct: bool
    error: float
    examples: list[Example]  # one for each step


def _draw_colour(rng: np.random.Generator) -> np.ndarray:
    return 1 + FIELD.photometric * rng.uniform(-1, 1, 4)


def _render_view(
    image: np.ndarray, size: tuple[int, int], centre: complex, similarity: complex
) -> np.ndarray:
    """Render `size` (height, width) around a pixel position. The ground beyond is mirrored."""
    radius = math.ceil(abs(similarity) * math.hypot(*size) / 2)
    padded = Image.fromarray(np.pad(image, [(radius,) * 2, (radius,) * 2, (0, 0)], "symmetric"))
    position = np.array([centre.real, centre.imag]) + radius
    heading = math.degrees(cmath.phase(similarity))
    return perturbation.render_footprint(padded, size, position, heading, abs(similarity))


def _draw_aerial_cue(scene: Scene, rng: np.random.Generator) -> tuple[np.ndarray, complex, float]:
    """Return a nadir view at any position, heading and size; its centre; and its width in cells."""
    image, aspect_ratio = scene.aerial_image.read(), rng.choice(ASPECT_RATIOS)
    size = np.array([1, aspect_ratio]) / max(1, aspect_ratio)
    long_side = cues.MIN_CELLS * (cues.MAX_CELLS / cues.MIN_CELLS) ** rng.random()
    cell_height, cell_width = np.array(image.shape[:2]) // scene.shape
    y, x = rng.uniform(0, scene.shape)
    similarity = cmath.rect(long_side * cell_width / CUE_SIDE, rng.uniform(0, 2 * math.pi))
    height, width = (CUE_SIDE * size).round().astype(int)
    view = _render_view(
        image, (height, width), complex(x * cell_width, y * cell_height), similarity
    )
    return perturbation.recolour_image(view, _draw_colour(rng)), complex(x, y), long_side * size[1]


def _draw_cue(
    scene: Scene, kind: str, rng: np.random.Generator
) -> tuple[np.ndarray | str, complex, float | None]:
    if kind == "aerial":
        view, centre, width = _draw_aerial_cue(scene, rng)
        stated_width = width * WIDTH_ERROR ** rng.uniform(-1, 1)
        return view, centre, stated_width if rng.random() < KNOWN_WIDTH_SHARE else None
    cells = scene.get_cue_cells(kind)
    index = rng.integers(len(cells))
    row, column = divmod(cells[index], scene.shape[1])
    content = (
        scene.render_drone_views()[index] if kind == "drone" else scene.cues[kind][index].content
    )
    cue = content if isinstance(content, str | np.ndarray) else content.read()
    return cue, complex(column + 0.5, row + 0.5), None


def _render_patches(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Return the cells as a drone would see them: `field`'s position and colour errors."""
    image = scene.search.read()
    height, width = np.array(image.shape[:2]) // scene.shape
    rows, columns = np.indices(scene.shape).reshape(2, -1) + 0.5
    centres = np.c_[columns, rows] + FIELD.position * rng.uniform(-1, 1, (len(rows), 2)) + 1
    source = Image.fromarray(np.pad(image, [(height,) * 2, (width,) * 2, (0, 0)], "symmetric"))
    views = (
        perturbation.render_footprint(source, (height, width), centre, 0, 1)
        for centre in centres * (width, height)
    )
    return np.stack([perturbation.recolour_image(view, _draw_colour(rng)) for view in views])


def generate_trials(scenes: Sequence[Scene], kind: str, count: int, seed: int) -> Iterator[Trial]:
    """Yield searches on two or more scenes. A third have a cue of another scene."""
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        scene, other = (scenes[each] for each in rng.choice(len(scenes), 2, replace=False))
        is_absent = index % ABSENT_PERIOD == ABSENT_PERIOD - 1
        cue, centre, cue_width = _draw_cue(other if is_absent else scene, kind, rng)
        if isinstance(cue, np.ndarray) and cues.is_blank(cue):
            continue
        if index % EXHAUSTIVE_PERIOD == EXHAUSTIVE_PERIOD - 1:
            patches, start = extract_patches(scene.search.read(), scene.shape), None
        else:
            patches, start = _render_patches(scene, rng), int(rng.integers(math.prod(scene.shape)))
        yield Trial(
            cue, kind, cue_width, patches, scene.shape, start, None if is_absent else centre
        )


def run_trial(model: LoadedAgent, trial: Trial, calibration: Calibration) -> Outcome:
    """Search with `calibration` in place of the model's own."""
    read_patch: Callable[[int], np.ndarray] = trial.patches.__getitem__
    estimates: list[Estimate]
    if trial.start is None:
        options = trial.kind, trial.cue_width, calibration
        estimates = [scan_grid(model, trial.cue, trial.shape, read_patch, *options)]
    else:
        navigator = Navigator(model, trial.shape)
        navigator.calibration = calibration
        navigator.reset(trial.cue, trial.start, kind=trial.kind, cue_width=trial.cue_width)
        estimates = list(navigator.follow_route(read_patch))
    examples = [
        Example(
            [each.features for each in estimate.candidates],
            estimate.none_logit,
            [trial.is_correct(each.centre) for each in estimate.candidates],
        )
        for estimate in estimates
    ]
    final, centre = estimates[-1], complex(*estimates[-1].centre)
    error = math.nan if trial.centre is None else abs(centre - trial.centre)
    is_correct = trial.is_correct(centre)
    return Outcome(trial.start is None, final.confidence, final.found, is_correct, error, examples)


def run_trials(
    model: LoadedAgent,
    scenes: Sequence[Scene],
    kind: str,
    count: int,
    seed: int,
    calibration: Calibration,
) -> list[Outcome]:
    """Return the outcomes of `generate_trials`."""
    trials = track_progress(generate_trials(scenes, kind, count, seed), "trials", count)
    return [run_trial(model, trial, calibration) for trial in trials]


def summarize_outcomes(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return the columns that `agl calibrate` prints. A share of no trials is None."""
    is_exhaustive, confidence, found, is_correct, error = (
        np.array(column) for column in list(zip(*outcomes, strict=True))[:5]
    )
    is_present, is_located = ~np.isnan(error), found & is_correct

    def compute_share(values: np.ndarray) -> float | None:
        return float(values.mean()) if len(values) else None

    return {
        "trials": len(outcomes),
        "located": compute_share(is_located[is_present & ~is_exhaustive]),
        "located_exhaustive": compute_share(is_located[is_present & is_exhaustive]),
        "precision": compute_share(is_correct[found]),
        "absent_rejected": compute_share(~found[~is_present]),
        "ece": compute_calibration_error(confidence, is_correct),
        "median_error": float(np.median(error[is_located])) if is_located.any() else None,
    }
