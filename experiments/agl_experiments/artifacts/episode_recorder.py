"""Record example episodes with their imagery during evaluation, so that reports need no data."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from agl_agents.agent import Agent
from agl_agents.common.rollout import Episodes, iterate_states
from agl_env import store
from agl_env.core.simulator import SearchSimulator
from agl_env.core.tasks import TaskList
from agl_env.data.scene import Scene
from agl_env.envs import rendering
from agl_env.utils.arrays import convert_to_numpy
from agl_experiments.artifacts.output_directory import IMAGES_FILE
from agl_experiments.artifacts.results import ResultRow

EXAMPLE_COUNT, FAILURE_EXAMPLE_COUNT = 6, 2
EXAMPLE_COLUMNS = ("data", "cue", "grid", "perturbation")
MAX_CUE_SIZE = (320, 160)  # width and height in pixels
JPEG_QUALITY = 88


class ExampleRenderer:
    """Renders each window and cue once, as JPEG bytes, for all trials of a batch."""

    def __init__(self) -> None:
        self._windows: dict[tuple[Scene, int, int], np.ndarray] = {}
        self._cues: dict[tuple[Scene, str, int], np.ndarray | str | None] = {}

    def render_window(self, scene: Scene, corner: int, grid: int) -> np.ndarray:
        """Return the searched window of `rendering.render_window`."""
        key = scene, corner, grid
        if key not in self._windows:
            self._windows[key] = _encode_jpeg(Image.fromarray(rendering.render_window(*key)))
        return self._windows[key]

    def render_cue(self, scene: Scene, kind: str, index: int) -> np.ndarray | str | None:
        """Return the cue of `rendering.render_cue`: a thumbnail, a caption or None."""
        key = scene, kind, index
        if key not in self._cues:
            cue = rendering.render_cue(*key)
            if isinstance(cue, Image.Image):
                cue.thumbnail(MAX_CUE_SIZE)
            self._cues[key] = _encode_jpeg(cue) if isinstance(cue, Image.Image) else cue
        return self._cues[key]


@dataclass
class EpisodeRecorder:
    """Collects examples of the first `max_row_count` result rows that differ in `EXAMPLE_COLUMNS`.

    The keys of `rows` and `arrays` are the stored format of `IMAGES_FILE`.
    """

    max_row_count: int
    renderer: ExampleRenderer = field(default_factory=ExampleRenderer)
    rows: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def record_row(
        self,
        row: ResultRow,
        agent: Agent,
        simulator: SearchSimulator,
        tasks: TaskList,
        episodes: Episodes,
    ) -> None:
        """Record examples of `episodes`, which `agent` produced on `tasks`, if `row` qualifies."""
        # Under a control, the agent observed another cue or scene than the task's own.
        if row["control"] != "none" or len(self.rows) == self.max_row_count:
            return
        if any(all(old["row"][k] == row[k] for k in EXAMPLE_COLUMNS) for old in self.rows):
            return
        # A plugin agent may use this attribute name for something else.
        posterior_shape = getattr(getattr(agent, "posterior", None), "shape", ())
        has_posterior = posterior_shape[1:] == (row["grid"] ** 2,)
        examples: list[dict[str, Any]] = []
        for index in select_examples(episodes):
            scene, target = simulator.tables.scenes[episodes.scene[index]], tasks.target[index]
            prefix, success = f"{len(self.rows)}/{len(examples)}", bool(episodes.success[index])
            route, goal = episodes.route[index].tolist(), int(episodes.goal[index])
            route = route[: episodes.move_count[index] + 1]
            corner, cue_index = episodes.corner[index], simulator.tables.targets.cue[target]
            self.arrays[f"{prefix}/window"] = self.renderer.render_window(
                scene, int(corner), row["grid"]
            )
            cue = self.renderer.render_cue(scene, row["cue"], int(cue_index))
            if isinstance(cue, np.ndarray):
                self.arrays[f"{prefix}/cue"] = cue
            if has_posterior and all(example["success"] != success for example in examples):
                replayed_route, posteriors = _replay_episode(agent, simulator, target, route[0])
                if (
                    replayed_route[: len(route)] == route
                ):  # a stochastic agent may take another route
                    self.arrays[f"{prefix}/belief"] = posteriors[: max(len(route) - 1, 1)]
            examples.append(
                {
                    "scene": scene.id,
                    "caption": cue if isinstance(cue, str) else None,
                    "goal": goal,
                    "success": success,
                    "route": route,
                    "distance": int(episodes.initial[index]),
                }
            )
        self.rows.append({"row": row, "episodes": examples})

    def write_examples(self, directory: Path) -> None:
        """Write the recorded examples to `IMAGES_FILE` in `directory`."""
        store.write_arrays(directory / IMAGES_FILE, self.arrays, rows=self.rows)


def select_examples(episodes: Episodes) -> list[int]:
    """Return indices of successes, then of failures: the first of each in a weighted shuffle."""
    # Seed 0 draws sampled tasks, and reusing its numbers would favour the first goal cells.
    sort_keys = np.random.default_rng(1).exponential(size=len(episodes.weight))
    order = np.argsort(sort_keys / episodes.weight, kind="stable")
    successes, failures = order[episodes.success[order]], order[~episodes.success[order]]
    successes = successes[: EXAMPLE_COUNT - min(FAILURE_EXAMPLE_COUNT, len(failures))]
    return [*successes, *failures[: EXAMPLE_COUNT - len(successes)]]


def _replay_episode(
    agent: Any, simulator: SearchSimulator, target: int, start: int
) -> tuple[list[int], np.ndarray]:
    """Return the route of one episode, and the posterior [moves, K * K] before each move."""
    route, posteriors = [start], []
    initial_state = simulator.create_state(np.array([target]), np.array([start]))
    for state in iterate_states(agent, simulator, initial_state):
        route.append(int(state.cell[0]))
        posteriors.append(convert_to_numpy(torch.as_tensor(agent.posterior[0]).float().clone()))
        if not state.left[0]:
            break
    return route, np.stack(posteriors)


def _encode_jpeg(image: Image.Image) -> np.ndarray:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=JPEG_QUALITY)
    return np.frombuffer(file.getvalue(), np.uint8)
