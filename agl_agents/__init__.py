"""Agents: the baselines, the DynCur-Geo family and the belief planner."""

from typing import TYPE_CHECKING

from agl_env.utils.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from agl_agents.agent import Agent, Learner
    from agl_agents.belief.agent import Belief
    from agl_agents.common.rollout import run_episodes
    from agl_agents.dyncur import DynCur
    from agl_agents.history.sequence_model import SequenceModel
    from agl_agents.ppo.learner import PPOLearner
    from agl_env.core.simulator import TaskSpec

__all__ = [
    "Agent",
    "Belief",
    "DynCur",
    "Learner",
    "PPOLearner",
    "SequenceModel",
    "TaskSpec",
    "run_episodes",
]

__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        "Agent": "agl_agents.agent",
        "Belief": "agl_agents.belief.agent",
        "DynCur": "agl_agents.dyncur",
        "Learner": "agl_agents.agent",
        "PPOLearner": "agl_agents.ppo.learner",
        "SequenceModel": "agl_agents.history.sequence_model",
        "TaskSpec": "agl_env.core.simulator",
        "run_episodes": "agl_agents.common.rollout",
    },
)
