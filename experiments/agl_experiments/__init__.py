"""Runs, evaluations, sweeps and reports, as commands and as Python calls.

Exports are imported on first access, so importing this package does not import torch.
"""

from typing import TYPE_CHECKING

from agl_env.utils.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from agl_experiments.api.evaluation import evaluate_agent
    from agl_experiments.api.results import Results, read_results
    from agl_experiments.api.training import TrainedAgent, run_sweep, train_agent
    from agl_experiments.artifacts.agent_loading import load_agent
    from agl_experiments.artifacts.loaded_agent import LoadedAgent
    from agl_experiments.config import Config
    from agl_experiments.integrations.minari_export import export_episodes
    from agl_experiments.locate.navigator import Navigator
    from agl_experiments.locate.search import locate_cue
    from agl_experiments.sweep.driver import SweepResult

__all__ = [
    "Config",
    "LoadedAgent",
    "Navigator",
    "Results",
    "SweepResult",
    "TrainedAgent",
    "evaluate_agent",
    "export_episodes",
    "load_agent",
    "locate_cue",
    "read_results",
    "run_sweep",
    "train_agent",
]

__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        "Config": "agl_experiments.config",
        "LoadedAgent": "agl_experiments.artifacts.loaded_agent",
        "Navigator": "agl_experiments.locate.navigator",
        "Results": "agl_experiments.api.results",
        "SweepResult": "agl_experiments.sweep.driver",
        "TrainedAgent": "agl_experiments.api.training",
        "evaluate_agent": "agl_experiments.api.evaluation",
        "export_episodes": "agl_experiments.integrations.minari_export",
        "load_agent": "agl_experiments.artifacts.agent_loading",
        "locate_cue": "agl_experiments.locate.search",
        "read_results": "agl_experiments.api.results",
        "run_sweep": "agl_experiments.api.training",
        "train_agent": "agl_experiments.api.training",
    },
)
