"""Turn the candidates of a search into its current answer."""

import math
from dataclasses import dataclass

import numpy as np

from agl_encoders.dense.matcher import DenseMatcher
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.locate import calibration as calibrations
from agl_experiments.locate import cues
from agl_experiments.locate.calibration import Calibration
from agl_experiments.locate.pose_search import PoseSearch
from agl_experiments.locate.tracker import Candidate, CuePose, PoseTracker

FOUND_CONFIDENCE = 0.5
POSTERIOR_LIMIT = 1e-6  # keeps the logit finite


@dataclass(frozen=True)
class Estimate:
    """The answer to "where is the cue?" after the patches seen so far.

    Attributes:
        confidence: The probability that `centre` is within half a cell of the cue's centre. It
            allows for a cue that shows another location altogether.
        goal_cell: The cell of `centre`, as row * columns + column.
        centre: The best guess as (x, y), in cells from the grid's top left corner.
        pose: The cue's heading and footprint there. Only the `dense` matcher estimates them.
        posterior: [rows, columns], the probability of each cell if the cue lies on the grid.
        candidates: The evidence for the best guess and its alternatives.
        none_logit: The logit of "no candidate is correct".
    """

    confidence: float
    goal_cell: int
    centre: tuple[float, float]
    pose: CuePose | None
    posterior: np.ndarray
    candidates: list[Candidate]
    none_logit: float

    @property
    def found(self) -> bool:
        """Whether the best guess is more likely right than wrong."""
        return self.confidence >= FOUND_CONFIDENCE


def get_dense_matcher(model: LoadedAgent) -> DenseMatcher | None:
    """Return the model's matcher if it can estimate a pose."""
    matcher = model.extractor.matcher
    return matcher if isinstance(matcher, DenseMatcher) else None


def get_default_calibration(model: LoadedAgent) -> Calibration:
    """Return the calibration that applies until `agl calibrate` has fitted one to the model."""
    if get_dense_matcher(model):
        return calibrations.PIXEL_CALIBRATION
    return calibrations.POSTERIOR_CALIBRATION


def load_calibration(model: LoadedAgent) -> Calibration:
    """Return the calibration that is stored with the model, or the default one."""
    return calibrations.read_calibration(model.directory, get_default_calibration(model))


def build_tracker(
    model: LoadedAgent,
    cue: np.ndarray | str,
    kind: str,
    cue_width: float | None,
    shape: tuple[int, int],
    calibration: Calibration,
) -> PoseTracker | None:
    """Return a tracker of the cue's pose, or None if the model has no `dense` matcher.

    Raises:
        AGLError: `cue_width` is out of range.
    """
    if isinstance(cue, str):
        return None
    widths = cues.resolve_widths(cue, cue_width)
    if (matcher := get_dense_matcher(model)) is None:
        return None
    return PoseTracker(PoseSearch(matcher.descriptors, cue, widths, kind), shape, calibration)


def estimate_from_poses(
    tracker: PoseTracker, visited: np.ndarray, agent_posterior: np.ndarray | None = None
) -> Estimate:
    """Weigh the tracked poses against the cells that are not `visited` [rows, columns].

    The probability that no pose takes is spread over the cells by `agent_posterior`, or evenly.
    """
    candidates, shape = tracker.list_candidates(), visited.shape
    none_logit = calibrations.compute_none_logit(visited.size, int(visited.sum()))
    features = [each.features for each in candidates]
    probabilities = tracker.calibration.compute_probabilities(features, none_logit)
    background = np.ones(shape) if agent_posterior is None else agent_posterior
    unseen_share = ((~visited).sum() + 0.5) / (math.exp(none_logit) + 0.5)
    posterior = background / background.sum() * unseen_share * max(1 - probabilities.sum(), 0)
    for candidate, probability in zip(candidates, probabilities, strict=True):
        posterior.flat[_find_cell(candidate.centre, shape)] += probability
    posterior /= posterior.sum()
    if not candidates:
        row, column = divmod(int(posterior.argmax()), shape[1])
        best, confidence = Candidate(complex(column + 0.5, row + 0.5), {}), 0.0
    else:
        best, confidence = candidates[0], float(probabilities[0])
    cell, centre = _find_cell(best.centre, shape), (best.centre.real, best.centre.imag)
    return Estimate(confidence, cell, centre, best.pose, posterior, candidates, none_logit)


def estimate_from_posterior(
    posterior: np.ndarray, calibration: Calibration, cell: int | None = None
) -> Estimate:
    """Answer with the declared `cell`, or else the mode of an agent's `posterior`."""
    cell = int(posterior.argmax()) if cell is None else cell
    row, column = divmod(cell, posterior.shape[1])
    probability = np.clip(posterior[row, column], POSTERIOR_LIMIT, 1 - POSTERIOR_LIMIT)
    features = {"bias": 1.0, "posterior_logit": math.log(probability / (1 - probability))}
    confidence = float(calibration.compute_probabilities([features], 0.0)[0])
    candidate = Candidate(complex(column + 0.5, row + 0.5), features)
    return Estimate(confidence, cell, (column + 0.5, row + 0.5), None, posterior, [candidate], 0.0)


def _find_cell(point: complex, shape: tuple[int, ...]) -> int:
    indices = math.floor(point.imag), math.floor(point.real)
    return int(np.ravel_multi_index(indices, shape, mode="clip"))
