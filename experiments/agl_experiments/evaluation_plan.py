"""Expand evaluation settings into cases, and reject invalid ones before any training."""

import logging
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from agl_agents.common.state_encoder import StatefulPolicyAgent
from agl_encoders.versions import set_preprocessing_version
from agl_env import store
from agl_env.core.feature_tables import load_scenes
from agl_env.core.task_weights import is_weight_file
from agl_env.core.tasks import Targets, TaskDistribution, resolve_budget, resolve_distances
from agl_env.data.datasets.catalog import make_spec_absolute, open_dataset
from agl_env.data.layers import get_layer
from agl_env.data.perturbation import compute_lattice_window
from agl_env.data.raster import Raster
from agl_env.data.scene import CUE_KINDS, Scene, view_as_patches
from agl_env.errors import AGLError
from agl_env.features.extractor import FeatureExtractor
from agl_env.interfaces import Dataset
from agl_experiments.artifacts.agent_loading import build_encoder
from agl_experiments.config import Config, EvaluationSettings
from agl_experiments.config.plugin_specs import get_options

log = logging.getLogger("agl")

DEFAULT_EPISODE_LIMIT = 100_000
# Cells x moves per row by default: DEFAULT_EPISODE_LIMIT episodes of the published 10x10 task.
DEFAULT_COMPUTE_LIMIT = DEFAULT_EPISODE_LIMIT * 10**2 * 32
# A row holds B + 1 cells and about 10 more values per episode; this many fit in about 2 GB.
MAX_ROW_VALUES = 100_000_000


@dataclass(frozen=True)
class EvaluationCase:
    """Scenes that are embedded once, then evaluated under each budget, protocol and control."""

    data: str
    split: str
    cue: str
    grid: int
    gap: float
    perturbation: str
    scenes: Sequence[Scene]
    budgets: Sequence[int]
    protocols: Sequence[str]
    stop_actions: Sequence[bool]

    def get_protocol_label(self, protocol: str) -> str:
        """Return the value of the column `protocol`: for a file its name, if that is unique."""
        names = [Path(each).name for each in self.protocols]
        is_unique = names.count(Path(protocol).name) == 1
        return Path(protocol).name if is_weight_file(protocol) and is_unique else protocol

    @cached_property
    def scene_digest(self) -> str:
        """A digest of the scenes' content and order."""
        return store.compute_digest(compute_content_digests(self.scenes, self.cue))


def compute_content_digests(scenes: Sequence[Scene], cue: str) -> list[str]:
    """Digest all that an agent observes of each scene, with `cue` cues, without decoding images."""

    def compute_layer_digest(scene: Scene, name: str) -> str:
        layer = get_layer(scene, name)
        if scene.has_pixels:
            return layer.compute_cache_key()
        return store.compute_array_digest(layer.get_features(lambda _: np.empty(0)))  # not called

    return [
        store.compute_digest(
            compute_layer_digest(scene, "search"),
            compute_layer_digest(scene, cue),
            [int(cell) for cell in scene.get_cue_cells(cue)],
        )
        for scene in scenes
    ]


def get_episode_limit(settings: EvaluationSettings, grid: int, budget: int) -> int:
    """Return the task count above which a row is evaluated on a sample."""
    default = min(DEFAULT_EPISODE_LIMIT, DEFAULT_COMPUTE_LIMIT // (grid**2 * budget))
    return settings.episodes or default


def build_cue_extractor(
    config: Config,
    settings: EvaluationSettings,
    extractor: FeatureExtractor,
    preprocessing_version: int,
) -> FeatureExtractor:
    """Return the extractor for cues that are not aerial, with `settings.goal_encoder` applied."""
    if not settings.goal_encoder:
        return extractor
    goal_encoder = build_encoder(config, settings.goal_encoder)
    set_preprocessing_version([goal_encoder], preprocessing_version)
    # The matcher is copied because it may keep references to the encoders.
    return FeatureExtractor.build_feature_extractor(
        extractor.encoder, goal_encoder, copy(extractor.matcher)
    )


def check_stop_actions(agent_class: type, config: Config, settings: EvaluationSettings) -> None:
    """Raise `AGLError` if `settings` changes the number of actions of a policy network."""
    if issubclass(agent_class, StatefulPolicyAgent) and set(settings.stop_action) - {
        config.stop_action
    }:
        raise AGLError(
            f"agent {config.agent} trains with stop_action={config.stop_action}, so it cannot be "
            f"evaluated with stop_action={not config.stop_action}; train one with that setting"
        )


def plan_evaluation(
    config: Config,
    settings: EvaluationSettings,
    extractor: FeatureExtractor,
    cue_extractor: FeatureExtractor,
    trained_spaces: Sequence[str] | None = None,
) -> list[EvaluationCase]:
    """List and validate the cases to evaluate, without embedding them.

    Args:
        config: The agent's settings, which fill the empty lists of `settings`.
        settings: What to evaluate.
        extractor: The agent's extractor, for aerial cues.
        cue_extractor: The result of `build_cue_extractor`, for other cues.
        trained_spaces: The embedding spaces that the agent was trained on, if it was.

    Raises:
        AGLError: A case cannot be evaluated.
    """
    requested_cues = settings.cue or [config.cue]
    selects_all = "all" in requested_cues
    cues = CUE_KINDS if selects_all else requested_cues
    protocols = settings.protocol or [config.protocol]
    stop_actions = settings.stop_action or [config.stop_action]
    distortions = list(
        product(settings.gap or [config.gap], settings.perturbation or [config.perturbation])
    )
    datasets = _open_datasets(settings.data or config.data, config)
    cases: list[EvaluationCase] = []
    for (name, dataset), grid in product(datasets.items(), settings.grid or [config.grid]):
        for protocol in protocols:
            resolve_distances(protocol, grid)
        default_budget = config.budget if grid == config.grid else None
        budgets = [resolve_budget(grid, budget) for budget in settings.budget or [default_budget]]
        split = settings.split or _select_default_split(dataset, grid)
        errors: dict[str, AGLError] = {}
        checked_distortions = set()
        for cue, distortion in product(cues, distortions):
            case_extractor, scenes = extractor if cue == "aerial" else cue_extractor, []
            try:
                scenes = load_scenes(dataset, split, grid, cue, *distortion)
                if not scenes:
                    raise AGLError(f"{name} has no {split} scenes; use --split all")
                case_extractor.check_cue_kind(cue)
                if trained_spaces is not None:
                    spaces = case_extractor.get_embedding_spaces(scenes[0], cue)
                    _check_spaces(spaces, trained_spaces, cue)
            except AGLError as error:
                errors[cue] = error
                if not selects_all or len(errors) == len(CUE_KINDS):
                    raise errors.get(config.cue, error) from None
                if scenes:
                    log.info("skipping %s cues: %s", cue, error)
                continue
            case = EvaluationCase(
                name, split, cue, grid, *distortion, scenes, budgets, protocols, stop_actions
            )
            _check_tasks(case, settings)
            if distortion not in checked_distortions:
                _check_patch_size(case)
                checked_distortions.add(distortion)
            cases.append(case)
    return cases


def open_run_dataset(config: Config, spec: str) -> Dataset:
    """Open the dataset `spec` with the image settings and the options of `config`."""
    options = get_options(config, "dataset", spec)
    return open_dataset(spec, scene_size=config.scene_size, bands=config.bands, options=options)


def _open_datasets(specs: Sequence[str], config: Config) -> dict[str, Dataset]:
    """Key each dataset by its name, or by its path if the name is not unique."""
    datasets = {make_spec_absolute(spec): open_run_dataset(config, spec) for spec in specs}
    name_counts = Counter(dataset.name for dataset in datasets.values())
    return {
        dataset.name if name_counts[dataset.name] == 1 else spec: dataset
        for spec, dataset in datasets.items()
    }


def _select_default_split(dataset: Dataset, grid: int) -> str:
    return next((split for split in ("test", "val") if dataset.scenes(split, grid)), "all")


def _check_spaces(spaces: Sequence[str], trained_spaces: Sequence[str], cue: str) -> None:
    if spaces[0] != trained_spaces[0]:
        raise AGLError(
            f"the agent was trained on {trained_spaces[0]} features, but these are {spaces[0]}; "
            "train it with the encoder that made them"
        )
    if spaces[1] != trained_spaces[1]:
        raise AGLError(
            f"the agent was trained on cues in the space {trained_spaces[1]}, but {cue} cues would "
            f"be in {spaces[1]}; train with --cue {cue}, or with an encoder that aligns them, such "
            "as clip"
        )


def _check_tasks(case: EvaluationCase, settings: EvaluationSettings) -> None:
    """Check that each row of `case` has tasks, and few enough to fit in memory."""
    targets = Targets.from_scenes(case.scenes, case.grid, case.cue)
    for control in settings.control:
        if control != "none" and len(case.scenes) < 2:
            raise AGLError(
                f"control {control} needs two scenes or more, but the {case.split} split of "
                f"{case.data} has one; use a larger split"
            )
    for protocol in case.protocols:
        tasks = TaskDistribution(targets, protocol)
        for budget in case.budgets:
            if settings.trials:
                key, episode_count = "trials", settings.trials * len(case.scenes)
                episode_count *= len(tasks.distances)
            else:
                task_count = int(tasks.start_counts.sum(0)[targets.goal].sum())
                key = "episodes"
                episode_count = min(task_count, get_episode_limit(settings, case.grid, budget))
            if episode_count > (max_count := MAX_ROW_VALUES // (budget + 10)):
                raise AGLError(
                    f"{key}={getattr(settings, key)} gives {episode_count:,} episodes on "
                    f"{case.data}, but at budget {budget} the maximum is {max_count:,}; lower {key}"
                )


def _check_patch_size(case: EvaluationCase) -> None:
    """Cut the scene with the smallest cells into patches, which fails if they are too small."""

    def get_cell_side(scene: Scene) -> float:
        if not isinstance(scene.search, Raster):
            return float("inf")  # unknown without decoding
        *_, height, width = scene.search.get_bounds()
        return min(height / scene.shape[0], width / scene.shape[1])

    scene = min(case.scenes, key=get_cell_side)
    if scene.has_pixels:
        image = scene.search.read()
        if scene.perturbation:
            image = image[compute_lattice_window(image.shape, scene.shape, scene.perturbation)]
        try:
            view_as_patches(image, scene.shape, case.gap)
        except AGLError as error:
            suffix = f" and perturbation {case.perturbation}" if scene.perturbation else ""
            raise AGLError(
                f"cannot evaluate {case.data} at gap {case.gap}{suffix}: {error}"
            ) from None
