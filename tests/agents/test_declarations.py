"""Every built-in agent under the stop action."""

from copy import deepcopy

import numpy as np
import pytest
import torch

import toys
from agl_agents.agent import Training
from agl_agents.belief import calibrate
from agl_agents.belief.agent import CAN_DECLARE_KEY, Belief
from agl_agents.belief.declaration import select_actions
from agl_agents.common.rollout import Episodes, run_chunk, run_episodes, run_episodes_batch
from agl_agents.settings import AgentSettings
from agl_env import STOP_ACTION, Action, AGLError, plugins
from agl_env.core.blind_optimum import compute_random_hit_probability, get_blind_optimum
from agl_env.training.stage import TrainingStage
from agl_experiments.config import Config
from meta_device import GUARDED_DEVICES

BELIEF_SETTINGS = AgentSettings(belief={"steps": 200, "batch": 64, "lr": 2e-2})
LEARNER_SETTINGS = {
    "grid": 3,
    "stop_action": True,
    "history": {"layers": 1, "width": 32, "mlp": 64, "inputs": "match"},
    "pretrain": {"steps": 150, "batch": 32, "lr": 1e-2},
    "ppo": {"steps": 20_000, "envs": 64, "minibatch": 160, "rounds": 2, "lr": 5e-3},
}


class NeighbourhoodMatcher(toys.OffsetMatcher):
    """A perfect sensor of the current cell and of the four adjacent ones."""

    def compare(self, cue, patch, kind):
        offsets = cue.new_tensor([[0, 0], [-1, 0], [0, 1], [1, 0], [0, -1]])
        return ((cue - patch)[:, None, 1:] == offsets).all(-1).float()


def make_simulator(size=5, protocol="uniform", budget=None, stop_action=True, **options):
    options = {"matcher": NeighbourhoodMatcher(), "device": toys.CPU} | options
    scenes = options.pop("scenes", 1)
    return toys.make_simulator(scenes, size, protocol, budget, stop_action=stop_action, **options)


def run_all_tasks(agent, simulator):
    return run_episodes(agent, simulator, simulator.tasks.enumerate_tasks())


def fit_agent(agent, train, val):
    agent.fit(Training(train, val, TrainingStage(), TrainingStage()))
    return agent.eval()


def train_belief(stop_action):
    torch.manual_seed(0)
    train = make_simulator(5, "train", stop_action=stop_action)
    val = make_simulator(5, "short", 2, stop_action=stop_action)
    return fit_agent(Belief(BELIEF_SETTINGS, {"match": 5}), train, val)


@pytest.fixture(scope="module", params=[False, True], ids=["trained-without", "trained-with"])
def belief(request):
    return train_belief(request.param)


@pytest.mark.parametrize(("size", "protocol", "budget"), [(5, "standard", 6), (7, "train", 13)])
def test_blind_and_belief_without_a_matcher_attain_the_blind_optimum(size, protocol, budget):
    simulator = make_simulator(size, protocol, budget, matcher=None)
    expected = get_blind_optimum(size, budget, simulator.tasks.prior, True).sr
    for agent in (plugins.build_plugin("agent", "blind"), Belief(BELIEF_SETTINGS, {})):
        assert run_all_tasks(agent, simulator).sr == pytest.approx(expected)


def test_random_agent_attains_the_random_reference():
    simulator = make_simulator(2, budget=3, scenes=200, matcher=None)
    torch.manual_seed(0)
    expected = (simulator.tasks.prior * compute_random_hit_probability(2, 3, True)).sum()
    episodes = run_all_tasks(plugins.build_plugin("agent", "random"), simulator)
    assert episodes.sr == pytest.approx(expected, abs=0.025)


def test_oracle_declares_after_a_shortest_path_that_may_take_the_whole_budget():
    episodes = run_all_tasks(plugins.build_plugin("agent", "oracle"), make_simulator(budget=4))
    assert (episodes.success == (episodes.initial <= 4)).all()
    assert (episodes.move_count == episodes.initial.clip(max=4)).all()
    assert episodes.route.shape[1] == 5 and np.isnan(episodes.confidence).all()


def test_ending_at_the_goal_without_a_declaration_fails():
    class AlwaysRight:
        def reset(self, observations, game):
            pass

        def act(self, observations):
            return np.full(len(observations["patch"]), Action.RIGHT)

    episodes = run_all_tasks(AlwaysRight(), make_simulator(3))
    assert (episodes.final == 0).any() and episodes.sr == 0


def test_stored_routes_without_a_success_field_are_complete():
    route, goal, zeros = np.array([[0, 1, 1], [0, 3, 6]]), np.array([1, 8]), np.zeros(2, int)
    episodes = Episodes(zeros, zeros, goal, route, np.array([1, 4]), np.array([0, 2]), zeros + 0.5)
    assert (episodes.success.tolist(), episodes.move_count.tolist()) == ([True, False], [1, 2])


@pytest.mark.parametrize("stop_action", [False, True])
def test_one_belief_agent_is_near_optimal_with_and_without_the_stop_action(belief, stop_action):
    assert run_all_tasks(belief, make_simulator(stop_action=stop_action)).sr > 0.93


def test_belief_confidence_predicts_success_and_declarations_save_moves(belief):
    episodes = run_all_tasks(belief, make_simulator(budget=6))
    assert 0.5 < episodes.sr < 0.9
    assert np.abs(episodes.confidence - episodes.success).mean() < 0.05
    assert episodes.move_count[episodes.success].mean() < 5


def test_belief_declares_on_a_grid_that_needs_beam_search(belief):
    assert run_all_tasks(belief, make_simulator(6, [1, 2], 14)).sr > 0.95


def test_observe_accepts_any_sequence_of_cells(belief):
    simulator = make_simulator()
    state = simulator.create_state(np.array([12]), np.array([0]))
    belief.reset(simulator.get_observation(state), simulator.task_spec)
    for cell in (0, 24, 11, 12):
        belief.observe(simulator.get_observation(state._replace(cell=torch.tensor([cell]))))
    assert belief.confidence.item() == belief.posterior[0, 12].item() > 0.95


def test_adapting_to_the_stop_action_changes_no_result_without_it(monkeypatch):
    monkeypatch.setitem(globals(), "BELIEF_SETTINGS", AgentSettings(belief={"steps": 10}))
    agents = [train_belief(False)]
    monkeypatch.setattr(calibrate, "_train_centre_vote", lambda *args: None)
    agents.append(train_belief(False))
    routes = [run_all_tasks(agent, make_simulator(stop_action=False)).route for agent in agents]
    assert np.array_equal(*routes) and torch.equal(*(agent.posterior for agent in agents))
    assert not torch.equal(*(agent.likelihood.vote.weight for agent in agents))


def test_belief_weights_of_the_first_release_refuse_the_stop_action():
    agent = Belief(BELIEF_SETTINGS, {"match": 5})
    agent.load_state_dict({k: v for k, v in agent.state_dict().items() if k != CAN_DECLARE_KEY})
    with pytest.raises(AGLError, match="trained by a release without the stop action"):
        run_all_tasks(agent, make_simulator())


@pytest.mark.parametrize(
    ("cell", "move_count", "candidate_mass", "search_value", "expected"),
    [
        (0, 3, 0.999, 0.001, STOP_ACTION),  # nothing is left to gain
        (0, 3, 0.7, 0.3, Action.RIGHT),  # it can still return
        (0, 1, 0.7, 0.3, STOP_ACTION),
        (1, 1, 0.7, 0.3, Action.LEFT),
        (1, 1, 0.55, 0.6, Action.RIGHT),  # the search is worth more
    ],
)
def test_search_abandons_the_candidate_only_if_that_is_worth_more(
    cell, move_count, candidate_mass, search_value, expected
):
    posterior = torch.zeros(1, 9)
    posterior[0, 0], posterior[0, cell + 1] = candidate_mass, 1 - candidate_mass
    search = torch.tensor([search_value]), torch.tensor([Action.RIGHT])
    assert select_actions(3, torch.tensor([cell]), move_count, posterior, search) == expected


@pytest.mark.parametrize(("device", "guard"), GUARDED_DEVICES)
@pytest.mark.parametrize("name", ["belief", "dyncur"])
def test_declarations_stay_on_the_device(name, device, guard):
    simulator = make_simulator(3, budget=2, device=device)
    sizes = {"patch": 3, "cue": 3, "match": 5}
    agent = plugins.build_plugin("agent", name, AgentSettings(**LEARNER_SETTINGS), sizes).to(device)
    state = simulator.sample_state(np.random.default_rng(0), 8)
    run_chunk(agent, simulator, state)  # builds the device tables
    with guard():
        assert run_chunk(agent, simulator, state).declarations["success"].shape == (8,)


@pytest.mark.parametrize("name", ["ppo", "dit", "airloc", "dyncur-match"])
def test_learners_learn_to_declare(name):
    ppo = LEARNER_SETTINGS["ppo"] | ({"steps": 80_000, "lr": 1e-2} if name == "airloc" else {})
    reward = Config.load(agent=name).reward
    settings = AgentSettings(**LEARNER_SETTINGS | {"ppo": ppo, "reward": reward})
    simulator = make_simulator(3, budget=4, matcher=toys.OffsetMatcher())
    torch.manual_seed(0)
    agent = plugins.build_plugin("agent", name, settings, {"patch": 3, "cue": 3, "match": 2})
    expected = run_all_tasks(fit_agent(agent, simulator, simulator), simulator)
    assert expected.sr > 0.5  # the blind optimum is 1 / 8
    tasks = simulator.tasks.enumerate_tasks()
    for episodes in run_episodes_batch([agent, deepcopy(agent)], simulator, tasks):
        assert episodes.sr == pytest.approx(expected.sr, abs=0.03)
    with pytest.raises(AGLError, match="trained with stop_action=True"):
        run_all_tasks(agent, make_simulator(3, stop_action=False))
