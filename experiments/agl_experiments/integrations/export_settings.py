"""The settings of `agl export`. This module imports no torch, so `--help` is fast."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from agl_env.data.scene import CueKind
from agl_env.settings import SettingsModel

MAX_EPISODE_COUNT = 1_000_000


class ExportSettings(SettingsModel):
    """Which episodes to record."""

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODE_COUNT)] = 1000
    """The number of episodes. Their tasks are drawn as in the environment."""
    data: str | None = None
    """A path, a dataset name or name=path. Default: the run's dataset."""
    split: Literal["train", "val", "test", "all"] = "train"
    """The scenes to search."""
    grid: int | None = None
    """The grid size K. Default: the run's."""
    budget: int | None = None
    """The move budget B. Default: the run's on its own grid, and the published one on another."""
    protocol: str | None = None
    """The task distribution, such as standard, train or 4-8. Default: the run's."""
    cue: CueKind | None = None
    """The cue kind. Default: the run's."""
    reward: str = "progress"
    """The reward terms to record, joined by +, as in the environment."""
    seed: NonNegativeInt = 0
    """Seed of the tasks, and of a stochastic agent's actions."""
