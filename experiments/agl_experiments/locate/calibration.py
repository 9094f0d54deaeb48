"""Map the evidence for candidate locations to probabilities, by a multinomial logistic model.

The classes are the candidates and "none of them". A run stores its fitted weights in
`CALIBRATION_FILE`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts.output_directory import CALIBRATION_FILE

WEIGHTS_KEY = "weights"  # a stored name
ABSENT_SHARE = 1 / 3  # the prior probability that the cue shows another location than the grid
RIDGE = 0.01
BIN_COUNT = 10


class Example(NamedTuple):
    """The candidates of one step of a search whose answer is known."""

    features: Sequence[Mapping[str, float]]
    none_logit: float
    is_correct: Sequence[bool]


@dataclass(frozen=True)
class Calibration:
    """A weight for each named feature, and whether the weights were fitted to this run."""

    weights: Mapping[str, float]
    is_fitted: bool = False

    def compute_logit(self, features: Mapping[str, float]) -> float:
        """Return the unnormalized log probability of one candidate."""
        return sum(self.weights.get(name, 0.0) * value for name, value in features.items())

    def compute_probabilities(
        self, features: Sequence[Mapping[str, float]], none_logit: float
    ) -> np.ndarray:
        """Return each candidate's probability. The remainder to 1 is that none is correct."""
        logits = np.array([*map(self.compute_logit, features), none_logit])
        return np.exp(logits - np.logaddexp.reduce(logits))[:-1]


# For a run with no calibration of its own. A pose is judged by the correlation of pixels alone,
# which means the same whichever weights proposed it. Fitted on the samples' val scenes.
PIXEL_CALIBRATION = Calibration(
    {"bias": -0.4, "significance": 17.4, "extent": -1.8, "agreement": -2.6}
)
POSTERIOR_CALIBRATION = Calibration({"posterior_logit": 1.0})  # the agent's own posterior


def compute_none_logit(cell_count: int, visited_count: int) -> float:
    """Return the log prior odds, against one pose, that the cue is absent or still unseen."""
    return math.log(cell_count * ABSENT_SHARE / (1 - ABSENT_SHARE) + cell_count - visited_count)


def read_calibration(directory: Path | None, default: Calibration) -> Calibration:
    """Return the calibration that a run stores, or `default` if it has none.

    Raises:
        AGLError: The file is damaged.
    """
    if directory is None or not (path := directory / CALIBRATION_FILE).exists():
        return default
    weights = store.read_json(path).get(WEIGHTS_KEY)
    if not (
        isinstance(weights, dict)
        and weights.keys() >= default.weights.keys()
        and all(type(value) in (int, float) and abs(value) < 1e6 for value in weights.values())
    ):
        raise AGLError(f"{path} has no valid {WEIGHTS_KEY}; delete it and run agl calibrate again")
    return Calibration(weights, is_fitted=True)


def write_calibration(directory: Path, calibration: Calibration, **provenance: Any) -> None:
    """Store `calibration` in a run's directory, with JSON values that say how it was fitted."""
    store.write_json(directory / CALIBRATION_FILE, {WEIGHTS_KEY: calibration.weights, **provenance})


def fit_calibration(examples: Sequence[Example], default: Calibration) -> Calibration:
    """Maximize the likelihood of the examples, with a Gaussian prior around `default`."""
    from scipy.optimize import minimize
    from scipy.special import logsumexp

    names = list(dict.fromkeys(name for each in examples for row in each.features for name in row))
    class_count = 1 + max(len(each.features) for each in examples)  # the last is "none"
    features = np.zeros((len(examples), class_count, len(names)))
    offsets = np.full(features.shape[:2], -np.inf)
    labels = np.zeros(offsets.shape, bool)
    for index, (rows, none_logit, is_correct) in enumerate(examples):
        for column, row in enumerate(rows):
            features[index, column] = [row[name] for name in names]
        offsets[index, : len(rows)], offsets[index, -1] = 0, none_logit
        labels[index, : len(rows)], labels[index, -1] = is_correct, not any(is_correct)
    prior = np.array([default.weights.get(name, 0.0) for name in names])

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ weights + offsets
        both = np.stack([logits, np.where(labels, logits, -np.inf)])
        totals = logsumexp(both, 2, keepdims=True)
        residual = np.subtract(*np.exp(both - totals))
        loss = np.subtract(*totals).sum() + RIDGE * np.square(weights - prior).sum()
        return loss, np.tensordot(residual, features) + 2 * RIDGE * (weights - prior)

    weights = minimize(compute_loss, prior, jac=True).x
    return Calibration(dict(zip(names, weights.round(4).tolist(), strict=True)), is_fitted=True)


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error, over `BIN_COUNT` bins of equal width."""
    bins = np.minimum(confidences * BIN_COUNT, BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(confidences))
