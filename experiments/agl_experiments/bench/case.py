"""One row of `agl bench`: a workload, and the baseline that it is timed beside."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agl_experiments.config import Config

type Work = Callable[[], int]  # runs a workload, and returns its size in the case's unit


@dataclass(frozen=True)
class Setup:
    """What every benchmark is built from.

    Attributes:
        config: The agent's settings, and the data of the rows that run whole commands.
        device: The device under test.
        scratch: An empty directory. The feature cache is temporary too.
        backbone: UniGeo's backbone.
    """

    config: Config
    device: torch.device
    scratch: Path
    backbone: str


class Case(NamedTuple):
    """A benchmark.

    Attributes:
        unit: The unit of the rate, or "s" to report the duration of one call.
        ours: The workload.
        beside: The name of the baseline.
        baseline: The baseline's workload.
        get_details: Returns further columns after the timing.
        is_cold: Time a single call, with no warm-up.
    """

    unit: str
    ours: Work
    beside: str | None = None
    baseline: Work | None = None
    get_details: Callable[[], dict[str, Any]] = dict
    is_cold: bool = False


def create_counted_work(function: Callable[[], object], count: int = 1) -> Work:
    """Return a workload that calls `function` and has the size `count`."""

    def work() -> int:
        function()
        return count

    return work
