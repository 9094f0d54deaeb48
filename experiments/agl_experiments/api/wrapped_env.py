"""Score a policy through the user's own environment, with whatever wrappers it has.

The environments at the bottom of the wrappers are made to start the evaluation's tasks, and record
the actions that reach them. Those actions are then replayed, and scored like any other agent's.
"""

from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from agl_agents.agent import Observations
from agl_env.core.feature_tables import FeatureTables
from agl_env.core.simulator import SearchSimulator, State, TaskSpec
from agl_env.core.tasks import TaskList
from agl_env.envs.search_env import SearchEnv
from agl_env.envs.vector_env import SearchVectorEnv
from agl_env.errors import AGLError
from agl_env.utils.arrays import Array, convert_to_numpy
from agl_env.wrappers import SearchFeatures, VectorSearchFeatures
from agl_experiments.api.policies import ExternalPolicy, get_space_shapes, map_arrays

type BaseEnv = SearchEnv | SearchVectorEnv

# Wrappers of Gymnasium and SB3 that change neither what a policy observes nor its actions.
TRANSPARENT_WRAPPERS = frozenset(
    {"OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "SyncVectorEnv"}
    | {"Monitor", "VecMonitor", "DummyVecEnv"}
)
LIBRARY_PACKAGES = ("gymnasium", "stable_baselines3")
# The attributes that make the normalising wrappers of Gymnasium and SB3 update their statistics.
UPDATE_FLAGS = {"update_running_mean": "update_running_mean", "obs_rms": "training"}
MAX_STEPS_PER_MOVE = 100  # of the outermost wrapper, which may not pass on every step


def list_layers(env: Any) -> list[Any]:
    """Return `env` and every environment inside it, outermost first.

    Raises:
        AGLError: One of the innermost is not an AGL environment in this process.
    """
    if isinstance(env, SearchEnv | SearchVectorEnv):
        return [env]
    attributes = getattr(env, "__dict__", {})  # not getattr, which wrappers forward
    inner = (
        attributes.get("envs") or [attributes[k] for k in ("venv", "env") if k in attributes][:1]
    )
    if not inner:
        raise AGLError(
            f"env must contain AGL environments in this process, got {type(env).__name__}; use "
            "an ID, gym.make, gym.make_vec or DummyVecEnv"
        )
    return [env, *(layer for each in inner for layer in list_layers(each))]


def list_base_envs(env: Any) -> list[BaseEnv]:
    """Return the AGL environments inside `env`, in the order of its rows."""
    return [layer for layer in list_layers(env) if isinstance(layer, SearchEnv | SearchVectorEnv)]


def list_effective_wrappers(env: Any) -> list[Any]:
    """Return the wrappers around the first base environment that may affect a policy."""
    layers = list_layers(env)
    return [
        layer
        for layer in layers[: layers.index(list_base_envs(env)[0])]
        if type(layer).__name__ not in TRANSPARENT_WRAPPERS
        or type(layer).__module__.partition(".")[0] not in LIBRARY_PACKAGES
    ]


def is_feature_wrapper(layer: object) -> bool:
    """Return whether `layer` is `SearchFeatures` or its vector form, and not a subclass."""
    return type(layer) in (SearchFeatures, VectorSearchFeatures)


class TaskRecorder:
    """Makes one base environment start given tasks, and records the actions of those episodes."""

    def __init__(self, env: BaseEnv, simulator: SearchSimulator) -> None:
        self.env, self.simulator = env, simulator
        self.count = getattr(env, "num_envs", 1)
        self.tasks: tuple[np.ndarray, np.ndarray] | None = None  # set while the wrappers reset
        self.actions: list[np.ndarray] = []
        self.finished = np.zeros(self.count, bool)

    def install(self, stack: ExitStack) -> None:
        """Replace the environment's simulator and task sampler until `stack` closes."""
        simulator: Any = copy(self.simulator)
        backend: Any = copy(self.env.backend)
        simulator.step, backend.sample_tasks = self._step, self._sample_tasks
        backend.simulator = simulator
        stack.enter_context(_set_attributes(self.env, simulator=simulator, backend=backend))

    def _sample_tasks(
        self, rng: np.random.Generator, options: Mapping | None, count: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.tasks is None:  # an automatic reset, whose episode is not scored
            return self.simulator.tasks.sample_tasks(rng, count)
        self.actions, self.finished = [], np.zeros(self.count, bool)
        target, start = self.tasks
        return (target[0], start[0]) if count is None else (target.copy(), start.copy())

    def _step(self, state: State, action: Array) -> State:
        after = self.simulator.step(state, action)
        self.actions.append(
            np.array([action]) if np.ndim(action) == 0 else convert_to_numpy(action).copy()
        )
        self.finished |= convert_to_numpy(after.left).reshape(self.count) == 0
        return after


class ReplayAgent:
    """An `Agent` that repeats recorded actions, for the tasks in their order."""

    def clear_actions(self, task_count: int, max_steps: int) -> None:
        """Allocate `actions` [tasks, steps]. Those after an episode's end have no effect."""
        self.actions, self._next_task = np.zeros((task_count, max_steps), np.int64), 0

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        first, self._next_task = self._next_task, self._next_task + len(observations["position"])
        self._steps = iter(torch.as_tensor(self.actions[first : self._next_task]).T)

    def act(self, observations: Observations) -> Tensor:
        return next(self._steps)


class SequentialAgent(ReplayAgent):
    """Runs a policy that takes one observation, one episode after another."""

    def __init__(self, policy: ExternalPolicy) -> None:
        self.policy = policy

    def prepare_tasks(
        self, tables: FeatureTables, simulator: SearchSimulator, tasks: TaskList
    ) -> None:
        """Run the policy on all `tasks`."""
        host = _copy_simulator(simulator, tables)
        self.clear_actions(len(tasks.start), host.max_steps)
        for actions, target, start in zip(self.actions, tasks.target, tasks.start, strict=True):
            state = host.create_state(target, start)
            self.policy.reset()
            while state.left:
                batch = {key: x[None].copy() for key, x in host.get_observation(state).items()}
                action = self.policy.predict(batch, 1, batch["action_mask"].copy)
                self.policy.check_actions(action, host.grid.action_count)
                actions[host.max_steps - state.left] = action[0]
                state = host.step(state, action[0])


class WrappedEnvAgent(ReplayAgent):
    """Runs a policy in `env`.

    Args:
        policy: The policy.
        env: A Gymnasium environment, a Gymnasium vector environment or an SB3 `VecEnv`.
    """

    def __init__(self, policy: ExternalPolicy, env: Any) -> None:
        self.policy, self.env = policy, env
        self.is_single = isinstance(env, gym.Env)
        self.is_gym_vector = isinstance(env, gym.vector.VectorEnv)
        self.count = 1 if self.is_single else env.num_envs
        self.layers = list_layers(env)

    def prepare_tasks(
        self, tables: FeatureTables, simulator: SearchSimulator, tasks: TaskList
    ) -> None:
        """Run the policy on all `tasks`. Normalisation is frozen meanwhile; `env` is left reset.

        Raises:
            AGLError: The spaces differ from the policy's, or a wrapper ends an episode early.
        """
        prefix = "single_" if self.is_gym_vector else ""
        self.policy.check_spaces(
            get_space_shapes(getattr(self.env, f"{prefix}observation_space")),
            getattr(getattr(self.env, f"{prefix}action_space"), "n", None),
        )
        bases = list_base_envs(self.env)
        device = getattr(bases[0], "device", None)
        host = _copy_simulator(simulator, tables if device is None else tables.to(device))
        recorders = [TaskRecorder(base, host) for base in bases]
        task_count = len(tasks.start)
        self.clear_actions(task_count, host.max_steps)
        with ExitStack() as stack:
            for layer in self.layers:
                for marker, flag in UPDATE_FLAGS.items():
                    if (marker in vars(layer) or hasattr(type(layer), marker)) and hasattr(
                        layer, flag
                    ):
                        stack.enter_context(_set_attributes(layer, **{flag: False}))
            stack.callback(self.env.reset)  # with its own simulator
            for recorder in recorders:
                recorder.install(stack)
            for first in range(0, task_count, self.count):
                rows = np.arange(first, first + self.count).clip(max=task_count - 1)
                self._run_episodes(recorders, tasks.target[rows], tasks.start[rows])
                self._store_actions(recorders, first)

    def _run_episodes(
        self, recorders: list[TaskRecorder], targets: np.ndarray, starts: np.ndarray
    ) -> None:
        bounds = np.cumsum([recorder.count for recorder in recorders])[:-1]
        for recorder, *tasks in zip(
            recorders, np.split(targets, bounds), np.split(starts, bounds), strict=True
        ):
            recorder.tasks = tasks[0], tasks[1]
        observations = self.env.reset()
        observations = observations[0] if self.is_single or self.is_gym_vector else observations
        for recorder in recorders:
            recorder.tasks = None
        self.policy.reset()
        done = np.zeros(self.count, bool)
        for _ in range(MAX_STEPS_PER_MOVE * recorders[0].simulator.max_steps):
            finished = np.concatenate([recorder.finished for recorder in recorders])
            if finished.all():
                return
            if (done & ~finished).any():
                break
            if self.is_single:
                observations = map_arrays(lambda x: np.asarray(x)[None], observations)
            actions = self.policy.predict(observations, self.count, self._get_masks)
            observations, done = self._step(actions)
        raise AGLError(
            "a wrapper or max_episode_steps ends episodes before the environment does; remove it, "
            "and limit the moves with budget"
        )

    def _step(self, actions: np.ndarray) -> tuple[Any, np.ndarray]:
        if not (self.is_single or self.is_gym_vector):
            observations, _, done, _ = self.env.step(actions)
            return observations, done
        step = self.env.step(actions[0] if self.is_single else actions)
        observations, done = step[0], step[2] | step[3]
        done = np.array([done]) if self.is_single else convert_to_numpy(done)
        if done.any() and self.env.metadata.get("autoreset_mode") is AutoresetMode.DISABLED:
            observations = self.env.reset(options={"reset_mask": done})[0]
        return observations, done

    def _get_masks(self) -> Array:
        if self.is_single:
            return self.env.get_wrapper_attr("action_masks")()
        for layer in self.layers:  # the outermost that has them, since it may change the actions
            if hasattr(type(layer), "action_masks"):
                return layer.action_masks()
            if "envs" in vars(layer):
                return np.stack([env.get_wrapper_attr("action_masks")() for env in layer.envs])

    def _store_actions(self, recorders: list[TaskRecorder], first: int) -> None:
        for recorder in recorders:
            destination = self.actions[first : first + recorder.count]
            actions = np.stack(recorder.actions[: destination.shape[1]], 1)
            destination[:, : actions.shape[1]] = actions[: len(destination)]
            first += recorder.count


def _copy_simulator(simulator: SearchSimulator, tables: FeatureTables) -> SearchSimulator:
    """Return a simulator of the same task on `tables`, which set its array library."""
    return SearchSimulator(
        tables, simulator.tasks.protocol, simulator.budget, simulator.stop_action
    )


@contextmanager
def _set_attributes(target: object, **values: Any) -> Generator[None]:
    originals = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(target, name, value)
