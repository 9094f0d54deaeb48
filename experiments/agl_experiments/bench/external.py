"""The cost of scoring an external policy, beside a built-in agent of the same size."""

import gymnasium as gym
import torch
from sb3_contrib import MaskablePPO

from agl_agents.baselines.memoryless import Memoryless
from agl_experiments.api.evaluation import evaluate_agent
from agl_experiments.artifacts.agent_loading import build_run_extractor
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.bench.case import Case, Setup
from agl_experiments.config import Config

ENV_ID = "AGL/Synthetic-v0"


def build_external_policy_case(setup: Setup) -> Case:
    """Both are 64 x 64 tanh networks on the patch and the cue, with random weights."""
    torch.manual_seed(0)
    env, config = gym.make(ENV_ID, split="test"), Config.load(agent="ppo")
    model = MaskablePPO("MultiInputPolicy", env, device=setup.device)
    observation = env.reset(seed=0)[0]
    learner = Memoryless(config, {key: len(observation[key]) for key in ("patch", "cue")})
    built_in = LoadedAgent(learner.eval(), config, build_run_extractor(config), setup.device)

    def count_episodes(policy: object) -> int:
        return evaluate_agent(policy, ENV_ID, device=str(setup.device))[0]["episodes"]

    return Case(
        "episodes/s",
        lambda: count_episodes(model),
        "the built-in agent ppo",
        lambda: count_episodes(built_in),
    )
