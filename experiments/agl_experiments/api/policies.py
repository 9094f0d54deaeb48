"""External policies: Stable-Baselines3 models and callables, and their adapter to `Agent`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from agl_agents.agent import Observations
from agl_env.core.feature_tables import FeatureTables
from agl_env.core.simulator import SearchSimulator, TaskSpec
from agl_env.core.tasks import TaskList
from agl_env.errors import AGLError
from agl_env.utils.arguments import get_signature
from agl_env.utils.arrays import convert_to_numpy
from agl_env.wrappers import EpisodeMemory

type Shapes = dict[str, tuple[int, ...]] | tuple[int, ...] | None  # of one observation


def load_sb3_policy(path: Path, device: torch.device) -> Any:
    """Load the policy network of a model that any Stable-Baselines3 algorithm saved. It unpickles.

    Raises:
        AGLError: The file is no such model, or its observations were normalised.
    """
    from stable_baselines3.common.save_util import load_from_zip_file

    try:
        data, parameters, _ = load_from_zip_file(path, device=device)
        assert data is not None
        spaces = data["observation_space"], data["action_space"]
        policy = data["policy_class"](*spaces, lambda _: 0.0, **data["policy_kwargs"])
        policy.load_state_dict(parameters["policy"])
    except Exception as error:  # unpickling can raise any type
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise AGLError(f"cannot load {path} as a Stable-Baselines3 model ({cause})") from error
    policy._last_original_obs = data.get("_last_original_obs")  # as on the model
    return policy.to(device)


def is_sb3_policy(policy: object) -> bool:
    """Return whether `policy` has `predict(observation, state, episode_start, deterministic)`."""
    predict = getattr(policy, "predict", None)
    return callable(predict) and "episode_start" in get_signature(predict).parameters


class ExternalPolicy:
    """Gives an SB3 model, an object with `predict`, or a callable one batched interface.

    Args:
        policy: Maps observations to actions.
        name: Its name in error messages.
        is_batched: Whether it takes N observations at once. Otherwise N must be 1.

    Raises:
        AGLError: `policy` is none of those.
    """

    def __init__(self, policy: Any, name: str, is_batched: bool) -> None:
        self.policy, self.name, self.is_batched = policy, name, is_batched
        self.is_sb3 = is_sb3_policy(policy)
        self._function = getattr(policy, "predict", policy)
        if not callable(self._function):
            raise AGLError(
                f"{name} is not a policy; give a run, an agent, an SB3 model or a callable"
            )
        self._takes_masks = (
            self.is_sb3 and "action_masks" in get_signature(policy.predict).parameters
        )
        self._state: Any = None

    @property
    def observation_shapes(self) -> Shapes:
        """The shapes in the policy's `observation_space`; None if it has none."""
        return get_space_shapes(getattr(self.policy, "observation_space", None))

    def check_spaces(self, shapes: Shapes, action_count: int | None) -> None:
        """Raise `AGLError` if the policy declares other observations or actions than these."""
        expected, remedy = self.observation_shapes, "give the env that it was trained on"
        if isinstance(expected, dict) and isinstance(shapes, dict):
            for key in sorted(expected.keys() | shapes.keys()):
                if not _are_shapes_compatible(expected.get(key), shapes.get(key)):
                    raise AGLError(
                        f"policy {self.name} expects {_format_entry(key, expected)}, but the "
                        f"environment gives {_format_entry(key, shapes)}; {remedy}"
                    )
        elif None not in (expected, shapes) and not _are_shapes_compatible(expected, shapes):
            raise AGLError(
                f"policy {self.name} expects observations of shape {expected}, but the environment "
                f"gives {shapes}; {remedy}, with its wrappers"
            )
        count = getattr(getattr(self.policy, "action_space", None), "n", action_count)
        if action_count is not None and count != action_count:
            raise AGLError(
                f"policy {self.name} has {count} actions, but the environment has {action_count}; "
                "check stop_action"
            )

    def check_actions(self, actions: np.ndarray, action_count: int) -> None:
        """Raise `AGLError` unless all `actions` are in [0, `action_count`)."""
        for action in actions[(actions < 0) | (actions >= action_count)][:1]:
            raise AGLError(
                f"policy {self.name} must return actions from 0 to {action_count - 1}, got {action}"
            )

    def reset(self) -> None:
        """Start new episodes, and call the policy's own `reset()` if it has one."""
        self._state = None
        if not self.is_sb3 and callable(reset := getattr(self.policy, "reset", None)):
            reset()

    def predict(self, observations: Any, count: int, get_masks: Callable[[], Any]) -> np.ndarray:
        """Return the actions [`count`] for a batch of observations.

        Raises:
            AGLError: The policy returned another shape.
        """
        if not self.is_batched:
            observations = map_arrays(lambda x: x[0], observations)
        if self.is_sb3:
            masks = {"action_masks": convert_to_numpy(get_masks())} if self._takes_masks else {}
            actions, self._state = self._function(
                map_arrays(convert_to_numpy, observations),
                state=self._state,
                episode_start=np.full(count, self._state is None),
                deterministic=True,
                **masks,
            )
        else:
            with torch.no_grad():
                actions = self._function(self._convert_observations(observations))
        actions = actions[0] if isinstance(actions, tuple) else actions
        actions = convert_to_numpy(actions) if isinstance(actions, Tensor) else np.asarray(actions)
        expected = (count,) if self.is_batched else ()
        if actions.shape != expected or actions.dtype.kind not in "iu":
            raise AGLError(
                f"policy {self.name} must return integer actions of shape {expected} with "
                f"batched={self.is_batched}, got {actions.dtype} of shape {actions.shape}"
            )
        return actions.reshape(count)

    def _convert_observations(self, observations: Any) -> Any:
        if not isinstance(self.policy, nn.Module):
            return observations
        device = next((tensor.device for tensor in self.policy.state_dict().values()), None)
        return map_arrays(lambda x: torch.as_tensor(x, device=device), observations)


class PolicyAgent:
    """Runs a batched policy as an `Agent`, with no environment in between.

    Args:
        policy: The policy.
        is_flat: Apply `SearchFeatures` to the observations.
        keys: The `keys` of that wrapper.
    """

    def __init__(
        self, policy: ExternalPolicy, is_flat: bool = False, keys: Sequence[str] | None = None
    ) -> None:
        self.policy, self.is_flat, self.keys = policy, is_flat, keys

    def prepare_tasks(
        self, tables: FeatureTables, simulator: SearchSimulator, tasks: TaskList
    ) -> None:
        """Check the policy's spaces against the observations of `simulator`."""
        self.simulator = simulator
        example = simulator.get_observation(
            simulator.create_state(tasks.target[:1], tasks.start[:1])
        )
        self.space = gym.spaces.Dict(
            {key: gym.spaces.Box(0, 1, tuple(value.shape[1:])) for key, value in example.items()}
        )
        space = self._create_memory(1).space if self.is_flat else self.space
        self.policy.check_spaces(get_space_shapes(space), simulator.grid.action_count)

    def _create_memory(self, count: int) -> EpisodeMemory:
        return EpisodeMemory(self.simulator, self.space, count, self.keys)

    def reset(self, observations: Observations, game: TaskSpec) -> None:
        self.policy.reset()
        self.memory = self._create_memory(len(observations["position"])) if self.is_flat else None

    def act(self, observations: Observations) -> Tensor:
        inputs = self.memory.encode(observations) if self.memory else dict(observations)
        if not isinstance(self.policy.policy, nn.Module):
            inputs = map_arrays(convert_to_numpy, inputs)
        masks = observations["action_mask"]
        actions = self.policy.predict(inputs, len(masks), masks.bool)
        self.policy.check_actions(actions, masks.shape[1])
        return torch.as_tensor(actions)


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each array of an observation, which may nest dicts and tuples."""
    if isinstance(value, Mapping):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_arrays(function, item) for item in value)
    return function(value)


def get_space_shapes(space: Any) -> Shapes:
    """Return the shape of `space`, or the shape of each of its entries."""
    if isinstance(space, gym.spaces.Dict):
        return {key: subspace.shape or () for key, subspace in space.items()}
    return getattr(space, "shape", None)


def _are_shapes_compatible(expected: Any, shape: Any) -> bool:
    """SB3 stores an image's shape with the channels first, and transposes its input."""
    is_image = isinstance(shape, tuple) and len(shape) == 3
    return expected == shape or (is_image and expected == (shape[2], *shape[:2]))


def _format_entry(key: str, shapes: dict[str, tuple[int, ...]]) -> str:
    return f"{key} of shape {shapes[key]}" if key in shapes else f"no {key}"
