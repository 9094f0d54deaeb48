"""A run's val SR during training, and its sample efficiency: the area under that curve."""

from math import nan
from pathlib import Path
from typing import Any

import numpy as np

from agl_env import store
from agl_experiments.artifacts.output_directory import TRAINING_FILE

AUC_COLUMN = "val_auc"
PPO_STAGE = "ppo"

type Curve = list[tuple[int, float]]  # (step, val SR) after each round


def read_validation_curves(directory: str) -> tuple[dict[str, Curve], dict[str, Any] | None]:
    """Return the curve of each stage that measured val SR, and the val tasks' blind optimum."""
    path = Path(directory, TRAINING_FILE)
    training = store.read_json(path) if directory and path.is_file() else {}
    curves = {
        stage: [(each["step"], each["sr"]) for each in rounds if "step" in each and "sr" in each]
        for stage, rounds in training.get("curves", {}).items()
    }
    return {stage: curve for stage, curve in curves.items() if curve}, training.get("val")


def read_validation_auc(directory: str) -> float:
    """Return the mean val SR of the final stage's rounds, weighted by their steps; NaN if none.

    A run does not record the order of its stages, so without PPO the longest counts as final.
    """
    curves = read_validation_curves(directory)[0]
    if not curves:
        return nan
    curve = curves.get(PPO_STAGE) or max(curves.values(), key=lambda each: each[-1][0])
    steps, scores = np.transpose(curve)
    return float(np.diff(steps, prepend=0) @ scores / steps[-1]) if steps[-1] > 0 else nan
