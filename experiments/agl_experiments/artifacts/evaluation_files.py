"""Store an evaluation: rows, routes, examples, and the digest of what they were computed from."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np

from agl_agents.common.rollout import Episodes
from agl_env import store
from agl_env.data.scene import Scene
from agl_experiments.artifacts.episode_recorder import EpisodeRecorder
from agl_experiments.artifacts.output_directory import (
    EVALUATION_FILE,
    IMAGES_FILE,
    RESULTS_FILE,
    ROUTES_FILE,
)
from agl_experiments.artifacts.results import ResultRow, compute_macro_averages, write_results

log = logging.getLogger("agl")

SUPERSEDED_DIRECTORY = "superseded"
DIGEST_KEY, SCENES_KEY = "digest", "scenes"  # stored in EVALUATION_FILE
RESULT_FILE_PATTERNS = (
    RESULTS_FILE,
    EVALUATION_FILE,
    ROUTES_FILE,
    IMAGES_FILE,
    "results.csv",
    "routes-*.geojson",
    "report-table.tex",
    *(f"report.{suffix}" for suffix in ("html", "csv", "md", "tex", "gif")),
)


@dataclass(frozen=True)
class EvaluatedRow:
    """A result row, with the episodes and scenes behind it and the scenes' content digest."""

    row: ResultRow
    episodes: Episodes
    scenes: Sequence[Scene]
    scene_digest: str


@dataclass
class Evaluation:
    """The outcome of evaluating one agent."""

    recorder: EpisodeRecorder
    evaluated_rows: list[EvaluatedRow] = field(default_factory=list)

    def collect_rows(self) -> list[ResultRow]:
        """Return the result rows, followed by their macro-averages."""
        rows = [each.row for each in self.evaluated_rows]
        return rows + compute_macro_averages(rows)


def has_current_results(directory: Path, digest: str) -> bool:
    """Return whether `directory` holds results whose inputs had this `digest`."""
    path = directory / EVALUATION_FILE
    if not (path.exists() and (directory / RESULTS_FILE).exists()):
        return False
    return store.read_json(path).get(DIGEST_KEY) == digest


def write_evaluation(directory: Path, evaluation: Evaluation, digest: str, geojson: bool) -> None:
    """Write an evaluation. Earlier results with other values are kept in `superseded/N`.

    Args:
        directory: A locked output directory.
        evaluation: The outcome to write.
        digest: Identifies all inputs of the evaluation, for `has_current_results`.
        geojson: Also export the routes on georeferenced scenes.
    """
    rows, evaluated_rows = evaluation.collect_rows(), evaluation.evaluated_rows
    _clear_results(directory, rows)
    routes = {
        f"{index}/{name}": array
        for index, each in enumerate(evaluated_rows)
        for name, array in _get_route_arrays(each.episodes).items()
    }
    scene_ids = [[scene.id for scene in each.scenes] for each in evaluated_rows]
    store.write_arrays(directory / ROUTES_FILE, routes, scenes=scene_ids)
    for index, each in enumerate(evaluated_rows if geojson else ()):
        _write_geojson(each, directory / f"routes-{index}.geojson")
    evaluation.recorder.write_examples(directory)
    scene_digests = [each.scene_digest for each in evaluated_rows]
    store.write_json(directory / EVALUATION_FILE, {DIGEST_KEY: digest, SCENES_KEY: scene_digests})
    write_results(directory, rows)  # last, since RESULTS_FILE marks the evaluation as complete


def _get_route_arrays(episodes: Episodes) -> dict[str, np.ndarray]:
    """The keys are the stored format of `ROUTES_FILE`."""
    return {
        "scene": episodes.scene,
        "corner": episodes.corner,
        "goal": episodes.goal,
        "route": episodes.route,
        "initial": episodes.initial,
        "final": episodes.final,
        "weight": episodes.weight,
        "success": episodes.success,
        "move_count": episodes.move_count,
        **({} if episodes.confidence is None else {"confidence": episodes.confidence}),
    }


def _clear_results(directory: Path, new_rows: Sequence[ResultRow]) -> None:
    """Delete the result files of `directory`, after copying them if their rows differ."""
    paths = [path for pattern in RESULT_FILE_PATTERNS for path in directory.glob(pattern)]
    results_path = directory / RESULTS_FILE
    if results_path.exists() and store.read_json(results_path).get("rows") != new_rows:
        candidates = (directory / SUPERSEDED_DIRECTORY / str(number) for number in count(1))
        archive = next(path for path in candidates if not (path / RESULTS_FILE).exists())
        for path in reversed(paths):  # RESULTS_FILE last, so that a partial copy is redone
            with store.write_atomically(archive / path.name) as temporary_path:
                shutil.copyfile(path, temporary_path)
        log.info("the earlier results differ, and are kept in %s", archive)
    for path in paths:
        path.unlink()


def _write_geojson(evaluated: EvaluatedRow, path: Path) -> None:
    from agl_env.data.georeferencing import build_route_feature

    episodes, grid = evaluated.episodes, evaluated.row["grid"]
    features = []
    for index, route in enumerate(episodes.route.astype(np.int64)):
        scene = evaluated.scenes[episodes.scene[index]]
        cells = episodes.corner[index] + route // grid * scene.shape[1] + route % grid
        cells = cells[np.diff(cells, prepend=-1) != 0].tolist()
        properties = {
            "scene": scene.id,
            "goal": int(episodes.goal[index]),
            "success": bool(episodes.success[index]),
        }
        if feature := build_route_feature(scene, cells, properties):
            features.append(feature)
    if features:
        store.write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))
