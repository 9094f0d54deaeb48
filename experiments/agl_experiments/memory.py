"""Device memory: the batch size that fits, and the error for running out of it."""

import os
import sys
from collections.abc import Collection, Generator, Sequence
from contextlib import contextmanager

import torch

from agl_env.core.tasks import resolve_budget
from agl_env.errors import AGLError
from agl_experiments.artifacts.agent_loading import get_learner_class
from agl_experiments.config import Config, flatten_tables

USABLE_GPU_FRACTION = 0.7  # of free memory; the rest is for feature tables and fragmentation
CPU_BATCH_BYTES = 1 << 30  # per worker

# The settings that determine the memory of each phase, the most effective first.
FEATURE_KEYS = ("views", "train_scenes")
TRAINING_KEYS = ("ppo.envs", "ppo.minibatch", "pretrain.batch", "belief.batch", "history.width")
EVALUATION_KEYS = ("eval.episodes",)


class DeviceMemoryError(AGLError):
    """CUDA ran out of memory."""


def list_training_keys(config: Config) -> list[str]:
    """Return the `TRAINING_KEYS` that the agent of `config` reads."""
    learner_class = get_learner_class(config.agent)
    used_keys = learner_class.get_used_settings(config) if learner_class else frozenset()
    return [key for key in TRAINING_KEYS if key in used_keys]


def _format_settings(config: Config, keys: Collection[str]) -> str:
    values = flatten_tables(config.model_dump())
    return " or ".join(f"{key} (now {values[key] or 'unset'})" for key in keys)


def build_memory_error(config: Config, phase: str, keys: Collection[str]) -> DeviceMemoryError:
    """Build the error for running out of memory in `phase`, naming the settings `keys`."""
    remedy = f"lower {_format_settings(config, keys)}, or use" if keys else "use"
    return DeviceMemoryError(f"CUDA ran out of memory in {phase}; {remedy} --device cpu")


@contextmanager
def explain_out_of_memory(config: Config, phase: str, keys: Collection[str]) -> Generator[None]:
    """Replace `torch.OutOfMemoryError` in this block by the error of `build_memory_error`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise build_memory_error(config, phase, keys) from error


def check_trial_memory(config: Config, device: torch.device) -> None:
    """Check that training one trial of `config` can fit in the total memory of `device`.

    Raises:
        AGLError: The agent's estimate exceeds that memory.
    """
    if (learner_class := get_learner_class(config.agent)) is None:
        return
    budget = resolve_budget(config.grid, config.budget)
    required, total = learner_class.estimate_trial_bytes(config, budget), get_total_bytes(device)
    if required > total:
        settings = _format_settings(config, list_training_keys(config))
        raise AGLError(
            f"training needs about {required / 2**30:,.1f} GiB, but {device} has "
            f"{total / 2**30:,.1f} GiB; lower {settings}"
        )


def get_total_bytes(device: torch.device) -> float:
    """Return the memory of `device` that this process may use; inf if it is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":  # the standard library has no query there
        return float("inf")
    import resource

    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return physical_bytes if limit == resource.RLIM_INFINITY else min(physical_bytes, limit)


def compute_max_batch_size(configs: Sequence[Config], device: torch.device) -> int:
    """Return how many of these batchable trials fit in the memory of `device`; at least 1."""
    learner_class = get_learner_class(configs[0].agent)
    if learner_class is None or len(configs) == 1:
        return 1
    budget = resolve_budget(configs[0].grid, configs[0].budget)
    trial_bytes = max(learner_class.estimate_trial_bytes(config, budget) for config in configs)
    available_bytes = CPU_BATCH_BYTES
    if device.type == "cuda":
        torch.cuda.empty_cache()
        available_bytes = int(torch.cuda.mem_get_info(device)[0] * USABLE_GPU_FRACTION)
    return max(1, available_bytes // max(trial_bytes, 1))
