"""An agent that is ready to be evaluated, or to drive a Gymnasium environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from agl_agents.agent import Agent
from agl_encoders.versions import PREPROCESSING_VERSION
from agl_env import interfaces
from agl_env.core.simulator import TaskSpec
from agl_env.core.tasks import Targets, TaskDistribution
from agl_env.data.datasets.catalog import open_dataset
from agl_env.envs.search_env import SearchEnv
from agl_env.envs.vector_env import SearchVectorEnv
from agl_env.errors import AGLError
from agl_env.features.extractor import FeatureExtractor
from agl_env.interfaces import Dataset
from agl_env.utils.object_specs import get_display_name
from agl_experiments.artifacts import run_job, trust
from agl_experiments.artifacts.predictor import Predictor
from agl_experiments.config import Config, plugin_specs
from agl_experiments.config.env_ids import IMAGE_KEYS, MODEL_KEYS, TASK_KEYS, resolve_env_ids


@dataclass
class LoadedAgent:
    """An agent on a device, with all that evaluating it requires.

    Attributes:
        agent: The policy.
        config: The settings that it was trained or built with.
        extractor: The encoders and the matcher that compute its observations.
        device: The device of `agent` and `extractor`.
        spaces: The embedding spaces of the patches and cues that it was trained on, if it was.
        trained_on: Records of the imagery that it or a plugin of `extractor` was trained on.
        preprocessing_version: The preprocessing version of its encoders.
        directory: The run that it was loaded from, if any.
        name: Its name in result rows. Default: `config.agent`.
        is_training_known: Whether `trained_on` is complete.
        is_trusted: Whether the datasets of its stored config may import code.
    """

    agent: Agent = field(repr=False)
    config: Config = field(repr=False)
    extractor: FeatureExtractor = field(repr=False)
    device: torch.device
    spaces: tuple[str, ...] | None = None
    trained_on: frozenset[str] = field(default=frozenset(), repr=False)
    preprocessing_version: int = PREPROCESSING_VERSION
    directory: Path | None = None
    name: str = ""
    is_training_known: bool = True
    is_trusted: bool = False
    _predictor: Predictor | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.name = self.name or get_display_name(self.config.agent)
        self.extractor.to(self.device)
        if isinstance(self.agent, nn.Module):
            self.agent.to(self.device)

    @property
    def default_data(self) -> tuple[str, ...]:
        """The datasets to use if none is given. Those of a packaged run are only names."""
        job = (run_job.read_job(self.directory) if self.directory else None) or {}
        is_packaged = job.get(run_job.COMMAND_KEY) == run_job.PACKAGE_COMMAND
        return Config().data if is_packaged else self.config.data

    def check_default_data(self) -> None:
        """Raise `AGLError` if opening `default_data` would import untrusted code."""
        if self.directory is not None and not self.is_trusted:
            specs = plugin_specs.list_dataset_specs(self.default_data)
            trust.check_stored_plugins(self.directory, specs)

    def make_env(
        self,
        data: str | Path | Dataset | None = None,
        num_envs: int | None = None,
        **arguments: Any,
    ) -> Any:
        """Create an environment with this agent's observations and task, and call `set_env`.

        Args:
            data: A dataset or an environment ID. Default: the run's first dataset.
            num_envs: The size of a vector environment. None creates a single one.
            **arguments: Any other argument of `SearchEnv` or `SearchVectorEnv`, such as `split`.

        Raises:
            AGLError: An argument is invalid, or the run names untrusted code.
        """
        config, extractor = self.config, self.extractor
        if data is None:
            spec: Any = self.default_data[0]
            self.check_default_data()
        else:
            (spec,), registered = resolve_env_ids([data])
            arguments = registered | arguments
        if arguments.get("grid", config.grid) != config.grid:
            arguments.setdefault("budget", None)
        arguments = {key: getattr(config, key) for key in (*TASK_KEYS, *IMAGE_KEYS)} | arguments
        options = plugin_specs.get_options(config, "dataset", spec) if isinstance(spec, str) else {}
        images = {key: arguments.pop(key) for key in IMAGE_KEYS}
        arguments["dataset"] = open_dataset(spec, **images, options=options)
        arguments |= {key: getattr(extractor, key) for key in MODEL_KEYS}
        env = SearchEnv(**arguments) if num_envs is None else SearchVectorEnv(num_envs, **arguments)
        self.set_env(env)
        return env

    def set_env(self, env: Any) -> None:
        """Make `predict` use the grid and the task distribution of `env`, and forget all episodes.

        Raises:
            AGLError: `env` is not an AGL environment.
        """
        simulator = getattr(getattr(env, "unwrapped", None), "simulator", None)
        if simulator is None:
            raise AGLError(f"env must be an AGL environment, got {type(env).__name__}")
        self._predictor = self._create_predictor(simulator.grid.size, simulator.tasks.prior)

    def predict(self, observation: Mapping[str, Any]) -> Any:
        """Return the action for an observation of a single or vector environment.

        The agent remembers each running episode, and recognises a new one by `steps_left`, in any
        autoreset mode. So call this once per step, and apply its result. Without `set_env` or
        `make_env`, it assumes the grid and the protocol of its config.

        Returns:
            An `int`; or actions [N], as a tensor if the observations are tensors, else as an array.

        Raises:
            AGLError: `observation` is not what the agent was trained on, or is repeated.
        """
        if self._predictor is None:
            size, protocol = self.config.grid, self.config.protocol
            cells = np.arange(size**2)
            targets = Targets(size, cells * 0, cells * 0, cells, cells)  # one plain scene
            self._predictor = self._create_predictor(
                size, TaskDistribution(targets, protocol).prior
            )
        return self._predictor.predict(observation)

    def _create_predictor(self, size: int, prior: np.ndarray) -> Predictor:
        if interfaces.is_goal_observer(self.agent):
            raise AGLError(f"agent {self.name} observes the goal, which an environment hides")

        @cache  # agents cache their tables by the identity of a TaskSpec
        def get_task_spec(budget: int, stop_action: bool) -> TaskSpec:
            return TaskSpec(size, budget, prior, stop_action)

        return Predictor(self.agent, self.device, get_task_spec)
