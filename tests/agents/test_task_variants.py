"""Training over several budgets and grid sizes, and the agents that are built for it."""

import numpy as np
import pytest
import torch

import toys
from agl_agents import DynCur, run_episodes
from agl_agents.agent import Training
from agl_agents.belief.model import Likelihood
from agl_agents.belief_ppo import MAP_SIDE, BeliefMapEncoder, BeliefPPO
from agl_agents.common.trajectories import count_trajectory_draws, sample_trajectories
from agl_agents.settings import AgentSettings
from agl_env.core.blind_optimum import get_blind_optimum
from agl_env.errors import AGLError
from agl_env.training.stage import TrainingStage
from agl_experiments import Config, load_agent, train_agent
from agl_experiments.config import format_toml
from meta_device import META, ForbidHostData

SIZES = {"patch": 3, "cue": 3, "match": 2}


def make_simulator(size, budget=None, protocol="uniform", device=toys.CPU):
    return toys.make_simulator(
        1, size, protocol, budget, matcher=toys.OffsetMatcher(), device=device
    )


def create_mixed_agent(seed=0):
    torch.manual_seed(seed)
    settings = AgentSettings(
        train_budgets=[2],
        train_grids=[4],
        history={"inputs": "match", "layers": 1, "width": 16},
        pretrain={"goal_weight": 1.0, "trajectories": "coverage"},
        ppo={"envs": 12, "rollout": 4, "epochs": 1},
    )
    return DynCur(settings, SIZES)


def test_each_variant_has_its_share_of_a_rollout_and_its_own_context():
    simulators = [make_simulator(3, 4), make_simulator(3, 2), make_simulator(4, 4)]
    algorithm = DynCur.create_algorithm([create_mixed_agent()], *simulators)
    algorithm.start_episodes()
    contexts = [tuple(each.features[0, 16:].tolist()) for each in algorithm.environments]
    assert len(set(contexts)) == 3
    assert [len(each.features) for each in algorithm.environments] == [4] * 3
    assert algorithm.sample_count == 48


def test_a_stack_with_variants_does_not_synchronise_with_the_host():
    simulators = [
        toys.make_simulator(1, size, "uniform", 3, matcher=toys.OffsetMatcher(), device=META)
        for size in (3, 4)
    ]
    agents = [create_mixed_agent(seed).to(META) for seed in (0, 1)]
    algorithm = DynCur.create_algorithm(agents, *simulators)
    algorithm.start_episodes()
    algorithm.run_iteration()
    with ForbidHostData():
        assert len(algorithm.run_iteration()) == 2


def test_coverage_trajectories_visit_more_cells_than_random_ones():
    simulator = make_simulator(9, 10, [16])
    uniform = torch.as_tensor(
        np.random.default_rng(0).random((200, count_trajectory_draws(simulator)))
    )
    random, coverage = (
        sample_trajectories(simulator, uniform, policy).state.visited[:, -1].sum(1).float().mean()
        for policy in ("random", "coverage")
    )
    assert coverage > 10 > 8 > random


def test_the_belief_map_is_centred_and_keeps_distant_mass_on_its_border():
    simulator, likelihood = make_simulator(12), Likelihood(2).requires_grad_(False)
    for parameter in likelihood.parameters():
        parameter.zero_()
    state = simulator.create_state(np.array([143]), np.array([1]))
    encoder = BeliefMapEncoder(likelihood, simulator.task_spec)
    encoded = encoder.start_episodes(simulator.get_observation(state))
    posterior, on_grid, visited = encoded[0, : 3 * MAP_SIDE**2].view(3, MAP_SIDE, MAP_SIDE)
    assert visited.nonzero().tolist() == [[4, 4]]
    assert on_grid.sum() == on_grid[4:, 3:].sum() == 30
    # The last entry holds rows 4 to 11 of columns 5 to 11.
    cell_counts = posterior**2 * 56
    assert cell_counts[4, 4:].tolist() == pytest.approx([0, 1, 1, 1, 7], abs=1e-3)
    assert cell_counts.sum() == pytest.approx(143)


def test_belief_ppo_beats_the_blind_optimum_on_a_grid_that_it_did_not_train_on():
    torch.manual_seed(0)
    settings = AgentSettings(
        belief={"steps": 60, "batch": 64, "lr": 2e-2},
        ppo={"steps": 10_000, "envs": 64, "minibatch": 160, "rounds": 1},
        reward={"terms": ["progress"]},
    )
    agent, simulator = BeliefPPO(settings, SIZES), make_simulator(4, 5)
    agent.fit(Training(simulator, simulator, TrainingStage(), TrainingStage()))
    larger = make_simulator(5, 6)
    episodes = run_episodes(agent, larger, larger.tasks.enumerate_tasks())
    assert episodes.sr > get_blind_optimum(5, 6, larger.tasks.prior).sr + 0.3


@pytest.mark.parametrize("name", ["dit", "airloc", "belief"])
def test_agents_without_ppo_refuse_variants(name, tmp_path):
    with pytest.raises(AGLError, match=f"train_grids applies to PPO agents, not to {name}"):
        train_agent(agent=name, train_grids=[4], out=tmp_path)


def test_a_first_release_config_keeps_its_architecture(tmp_path):
    config = Config.load(agent="dyncur-match")
    text = format_toml(config).replace("goal_weight", "# ").replace("trajectories", "# ")
    (tmp_path / "config.toml").write_text(text)
    assert (
        config.pretrain.goal_weight
        > 0
        == Config.load(tmp_path / "config.toml").pretrain.goal_weight
    )


@pytest.mark.parametrize("name", ["ppo", "dyncur-match", "belief-ppo"])
def test_a_run_with_variants_stores_an_agent_that_takes_the_context(name, tmp_path):
    train_agent(
        agent=name,
        matcher="texture",
        data="toys:LabelledDataset",
        grid=3,
        train_budgets=[3],
        train_grids=[4],
        views=1,
        pretrain={"steps": 2},
        belief={"steps": 2},
        ppo={"steps": 100, "envs": 6, "minibatch": 30},
        out=tmp_path,
    )
    assert load_agent(tmp_path).agent.uses_context
