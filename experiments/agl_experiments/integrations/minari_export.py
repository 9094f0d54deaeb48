"""`agl export`: record an agent's episodes as a Minari dataset, for offline RL."""

import os
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch

from agl_agents.agent import Agent
from agl_agents.common.rollout import iterate_steps
from agl_encoders.versions import PREPROCESSING_VERSION
from agl_env.core.simulator import SearchSimulator, State
from agl_env.data.datasets.catalog import make_spec_absolute
from agl_env.envs.search_env import SearchEnv
from agl_env.errors import AGLError, import_extra
from agl_env.rewards import Reward, Transition
from agl_env.training.stage import TrainingStage
from agl_env.utils.arrays import convert_to_numpy
from agl_env.utils.object_specs import is_object_spec
from agl_env.utils.progress import track_progress
from agl_experiments.artifacts import agent_loading
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.config import EvaluationSettings, plugin_specs, validate_settings
from agl_experiments.evaluation_plan import open_run_dataset, plan_evaluation
from agl_experiments.integrations.export_settings import ExportSettings

if TYPE_CHECKING:
    from minari import MinariDataset

EXPORT_STAGE = "export"  # seeds the tasks and a stochastic agent
CHUNK_STEPS = 5000  # episodes x budget in memory at once
ROOT_VARIABLE = "MINARI_DATASETS_PATH"
GENERIC_ENV_ID = "AGL/Raster-v0"  # its `dataset` argument accepts any dataset


def export_episodes(
    source: str | Path | Agent | LoadedAgent,
    dataset_id: str,
    *,
    device: str = "auto",
    settings: dict[str, Any] | None = None,
    trust_code: bool = False,
    **options: Any,
) -> MinariDataset:
    """Run an agent, and store its episodes under `$MINARI_DATASETS_PATH`.

    Args:
        source: An argument or a result of `load_agent`.
        dataset_id: A new Minari ID, such as "agl/masa/dyncur-v0".
        device: auto, cpu, cuda or cuda:N.
        settings: `Config` keys, such as encoder and matcher, as in `load_agent`.
        trust_code: Import any `module:attribute` plugin that the run's config names.
        **options: The fields of `ExportSettings`.

    Returns:
        The dataset, as `minari.load_dataset(dataset_id)` returns it.

    Raises:
        AGLError: An argument is invalid, the ID is taken, or the run names untrusted code.
    """
    if isinstance(options.get("data"), Path):
        options["data"] = str(options["data"])
    requested = validate_settings(ExportSettings, options)
    minari = import_extra("minari", "minari")
    import_extra("h5py", "minari")
    if root := os.environ.get(ROOT_VARIABLE):  # Minari 0.6 fails to write under a relative path
        os.environ[ROOT_VARIABLE] = str(Path(root).absolute())
    directory = _get_unused_directory(dataset_id)
    if not isinstance(source, LoadedAgent):
        source = agent_loading.load_agent(source, device, trust_code=trust_code, **settings or {})
    agent, env = source, _build_env(source, requested)
    try:
        with warnings.catch_warnings():  # about optional metadata, such as the author's address
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
            return minari.create_dataset_from_buffers(
                dataset_id,
                _iterate_buffers(agent, env, requested),
                env,
                algorithm_name=agent.name,
                description=f"Episodes of {agent.name} on {requested.split} scenes, with the "
                f"reward {requested.reward} and the seed {requested.seed}, from AGL Suite.",
                requirements=["agl-suite"],
                jpeg_encoding=False,
            )
    except BaseException:  # a partial dataset would load, and would block its ID
        shutil.rmtree(directory, ignore_errors=True)
        raise


def _get_unused_directory(dataset_id: str) -> Path:
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except ValueError, TypeError:  # TypeError: no version
        raise AGLError(
            "dataset_id must have the form [NAMESPACE/]NAME-vN, such as agl/dyncur-v0, with 2 or "
            f"more characters in NAMESPACE; got {dataset_id!r}"
        ) from None
    if (directory := get_dataset_path(dataset_id)).exists():
        raise AGLError(f"{directory} already exists; raise the version in dataset_id, or delete it")
    return directory


def _build_env(agent: LoadedAgent, requested: ExportSettings) -> SearchEnv:
    """Build the environment that the agent acts in, with a `spec` if names can rebuild it."""
    config, extractor = agent.config, agent.extractor
    data = requested.data or _get_default_dataset(agent)
    selection = requested.model_dump(
        include={"split", "grid", "budget", "protocol", "cue"}, exclude_none=True
    )
    evaluation = validate_settings(EvaluationSettings, {**selection, "data": data, "episodes": 1})
    (case,) = plan_evaluation(config, evaluation, extractor, extractor, agent.spaces)
    arguments: dict[str, Any] = {
        "dataset": make_spec_absolute(data),
        **{key: getattr(case, key) for key in ("split", "grid", "cue", "gap", "perturbation")},
        **config.model_dump(include={"stop_action", "scene_size", "bands"}),
        "budget": case.budgets[0],
        "protocol": case.protocols[0],
        "reward": requested.reward,
    }
    names = config.model_dump(include={"encoder", "goal_encoder", "matcher"})
    plugins = {key: getattr(extractor, key) for key in names}
    plugins["dataset"] = open_run_dataset(config, data)
    env = SearchEnv(**arguments | plugins)
    is_rebuildable = not (
        agent_loading.has_trainable_matcher(config)
        or plugin_specs.select_options(config, plugin_specs.FEATURE_TYPES)
        or any(is_object_spec(name) for name in (data, *names.values()) if name)
    )
    if is_rebuildable and agent.preprocessing_version == PREPROCESSING_VERSION:
        names["matcher"] = config.matcher if extractor.matcher is not None else None
        env.spec = replace(gym.spec(GENERIC_ENV_ID), kwargs=arguments | names)
    return env


def _get_default_dataset(agent: LoadedAgent) -> str:
    specs = agent.default_data
    if len(specs) > 1:
        raise AGLError(f"the run has {len(specs)} datasets; select one with --data")
    agent.check_default_data()
    return specs[0]


def _iterate_buffers(
    agent: LoadedAgent, env: SearchEnv, requested: ExportSettings
) -> Iterator[Any]:
    """Yield a Minari `EpisodeBuffer` per episode. The agent runs on many episodes at once."""
    from minari.data_collector import EpisodeBuffer

    host, protocol = env.simulator, requested.protocol or agent.config.protocol
    simulator = SearchSimulator(
        host.tables.to(agent.device), protocol, host.budget, host.stop_action
    )
    rng = TrainingStage(EXPORT_STAGE, requested.seed).reseed()
    targets, starts = host.tasks.sample_tasks(rng, requested.episodes)
    chunk_size = max(CHUNK_STEPS // host.max_steps, 1)
    for first in track_progress(range(0, requested.episodes, chunk_size), EXPORT_STAGE):
        chunk = slice(first, first + chunk_size)
        state = simulator.create_state(targets[chunk], starts[chunk])
        steps, observations, infos = _record_chunk(
            agent.agent, simulator, env.backend.reward, state
        )
        for row, length in enumerate((infos.pop("left") > 0).sum(1)):
            yield EpisodeBuffer(
                options={
                    "scene": int(host.tasks.targets.scene[targets[first + row]]),
                    "start": int(starts[first + row]),
                    "goal": int(infos["goal"][row, 0]),
                },
                observations={key: x[row, : length + 1] for key, x in observations.items()},
                actions=steps["actions"][row, :length],
                rewards=steps["rewards"][row, :length],
                terminations=np.arange(length) == length - 1,
                truncations=np.zeros(length, bool),
                infos={key: x[row, : length + 1] for key, x in infos.items()},
            )


def _record_chunk(
    agent: Agent, simulator: SearchSimulator, reward: Reward, state: State
) -> list[dict[str, np.ndarray]]:
    """Return the actions and rewards [N, T], the observations [N, T + 1, ...] and the infos."""

    def describe_state(state: State, is_success: torch.Tensor) -> dict[str, torch.Tensor]:
        fields = {key: getattr(state, key) for key in ("cell", "goal", "distance", "left")}
        return fields | {"is_success": is_success}

    steps: list[dict[str, Any]] = []
    observations = [simulator.get_observation(state)]
    infos = [describe_state(state, torch.zeros_like(state.cell, dtype=torch.bool))]
    for action, after in iterate_steps(agent, simulator, state):
        if (after.left < 0).any():
            raise AGLError(f"{type(agent).__name__}.act returned an action that is out of range")
        observations.append(simulator.get_observation(after))
        transition = Transition(simulator.grid, state, action, after, None, *observations[-2:])
        with torch.no_grad():
            steps.append({"actions": action, "rewards": sum(reward(transition).values())})
        infos.append(describe_state(state := after, transition.success))
    return [
        {key: convert_to_numpy(torch.stack([each[key] for each in rows], 1)) for key in rows[0]}
        for rows in (steps, observations, infos)
    ]
