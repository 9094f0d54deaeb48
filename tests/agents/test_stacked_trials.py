"""A trial in a stack behaves as it does alone, and no loop synchronises with the host."""

import shutil
from collections import defaultdict
from contextlib import suppress

import pytest
import torch

import toys
from agl_agents.agent import Training
from agl_agents.baselines.memoryless import Memoryless
from agl_agents.common.rollout import run_chunk, run_episodes, run_episodes_batch
from agl_agents.dyncur import DynCur
from agl_agents.history.pretraining import create_pretraining_loop
from agl_agents.settings import AgentSettings
from agl_env.training import cohort
from agl_env.training.stacking import stack_modules
from agl_env.training.stage import TrainingStage
from meta_device import ForbidHostData, requires_cuda

SIZES = {"patch": 3, "cue": 3}
PPO = {"steps": 480, "envs": 8, "minibatch": 48, "rounds": 3}
TRIALS = [
    (0, {}, {}),
    (0, {"lr": 1e-3, "gamma": 0.8, "target_kl": 1e-4}, {"gate": "sine", "beta": 0.5}),
    (1, {"clip": 0.05, "grad_clip": 5.0, "anneal": False}, {"terms": ["sparse", "progress"]}),
    (2, {"entropy": 0.2, "value": 0.1}, {"gate": "ungated", "psi_offset": 0.5, "lambda_min": 0.1}),
]


@pytest.fixture(autouse=True)
def stack_on_cpu(monkeypatch):
    monkeypatch.setattr("agl_agents.history.pretraining.VALIDATION_TRAJECTORIES", 1)
    monkeypatch.setattr(cohort, "UNSTACKED_DEVICES", ())


def create_agent(seed, ppo, reward, agent_class=DynCur, model="transformer"):
    torch.manual_seed(seed)
    settings = AgentSettings(
        history={"layers": 1, "width": 16, "heads": 2, "mlp": 32, "model": model},
        pretrain={"steps": 6, "batch": 128},
        ppo=PPO | ppo,
        reward=reward,
    )
    return agent_class(settings, SIZES)


def train(trials, directory=None, device=toys.CPU, interrupt=None, cuda_graphs=False, **options):
    """Return the agents, their errors, and their logs."""
    simulator = toys.make_simulator(2, 3, "train", device=device)
    agents = [create_agent(*trial, **options).to(device) for trial in trials]
    logs, trainings = [defaultdict(list) for _ in trials], []
    for index, (seed, *_) in enumerate(trials):

        def record(stage, step, scalars, log=logs[index]):
            if interrupt and interrupt(stage, step):
                raise KeyboardInterrupt
            for name, value in scalars.items():
                log[f"{stage}/{name}"].append(value)

        path = directory and directory / str(index)
        stage = TrainingStage("train", seed, device, path, record, cuda_graphs=cuda_graphs)
        trainings.append(Training(simulator, simulator, stage, stage))
    return agents, type(agents[0]).fit_batch(agents, trainings), logs


def assert_same_weights(actual, expected, tolerance=2e-4):
    for name, weights in expected.state_dict().items():
        if "qkv.bias" not in name:  # the key bias has no gradient, so Adam amplifies its rounding
            torch.testing.assert_close(actual.state_dict()[name], weights, atol=tolerance, rtol=0)


def test_each_trial_of_a_stack_trains_as_it_does_alone(tmp_path):
    agents, errors, logs = train(TRIALS, tmp_path)
    assert errors == [None] * 4
    for trial, agent, log in zip(TRIALS, agents, logs, strict=True):
        (alone,), _, (expected_log,) = train([trial])
        assert_same_weights(agent, alone)
        assert log.keys() == expected_log.keys()
        for name in (name for name in log if "per_second" not in name):
            assert log[name] == pytest.approx(expected_log[name], abs=1e-3), name


@pytest.mark.parametrize(
    "options", [{"agent_class": Memoryless}, {"model": "gru"}], ids=["memoryless", "gru"]
)
def test_other_state_encoders_stack(options):
    trials = [(seed, {}, {"terms": ["progress"]}) for seed in (0, 1)]
    stacked, alone = (train(each, **options)[0] for each in (trials, trials[1:]))
    assert_same_weights(stacked[1], alone[0])


def test_a_diverging_trial_fails_alone():
    agents, errors, _ = train([TRIALS[0], (1, {"lr": 1e37}, {}), TRIALS[3]])
    assert [error and "ppo.lr" in str(error) for error in errors] == [None, True, None]
    assert_same_weights(agents[2], train([TRIALS[3]])[0][0])


def test_a_damaged_checkpoint_fails_its_trial_alone(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/ppo.checkpoint.safetensors").write_text("damaged")
    errors = train(TRIALS[:3], tmp_path)[1]
    assert [error and "damaged" in str(error) for error in errors] == [None, True, None]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("position", [("pretrain", 4), ("ppo", 400)])
def test_a_stack_resumes_with_trials_at_different_rounds(position, device, tmp_path):
    options = {"device": torch.device(device), "cuda_graphs": True}
    expected = train(TRIALS, tmp_path / "whole", **options)[0]
    with suppress(KeyboardInterrupt):
        train(TRIALS, tmp_path / "resumed", interrupt=lambda *at: at == position, **options)
    shutil.rmtree(tmp_path / "resumed/1")
    for actual, whole in zip(
        train(TRIALS, tmp_path / "resumed", **options)[0], expected, strict=True
    ):
        assert_same_weights(actual, whole, 2e-4 if device == "cpu" else 0.1)


@requires_cuda
@pytest.mark.parametrize("count", [1, 4])
def test_cuda_graphs_train_as_eager_mode_does(count):
    captured, eager = (
        train(TRIALS[:count], device=torch.device("cuda"), cuda_graphs=flag)[0]
        for flag in (True, False)
    )
    for actual, expected in zip(captured, eager, strict=True):
        assert_same_weights(actual, expected, 5e-3)


def test_stacked_evaluation_gives_each_agents_own_routes():
    agents, simulator = train(TRIALS)[0], toys.make_simulator(device=toys.CPU)
    tasks = simulator.tasks.enumerate_tasks()
    stacked = run_episodes_batch(agents, simulator, tasks)
    assert (stacked[0].route != stacked[3].route).any()
    for agent, episodes in zip(agents, stacked, strict=True):
        assert (episodes.route == run_episodes(agent, simulator, tasks).route).mean() > 0.995


def test_only_built_in_classes_and_terms_have_a_batch_key():
    keys = [DynCur.get_batch_key(create_agent(*trial).settings) for trial in TRIALS]
    assert len(set(keys)) == 1 and keys[0]
    assert DynCur.get_batch_key(AgentSettings(ppo={"envs": 4})) != keys[0]
    assert DynCur.get_batch_key(AgentSettings(reward={"terms": ["mine:Term"]})) is None
    assert type("Mine", (DynCur,), {}).get_batch_key(AgentSettings()) is None


@pytest.mark.parametrize("count", [1, 4])
def test_no_loop_synchronises_with_the_host(count):
    """Meta tensors have no values, so any read of one on the host raises."""
    device = torch.device("meta")
    simulator = toys.make_simulator(2, 3, "train", 3, device=device)
    ppo = {"rollout": 2, "epochs": 1}
    agents = [create_agent(s, p | ppo, reward).to(device) for s, p, reward in TRIALS[:count]]
    loop = create_pretraining_loop(
        [agent.history for agent in agents], [simulator], simulator, agents[0].settings.pretrain
    )
    algorithm = DynCur.create_algorithm(agents, simulator)
    algorithm.start_episodes()
    algorithm.run_iteration()  # moves the reward statistics to the device
    with ForbidHostData():
        assert loop.losses(None)["action_loss"].shape == (count,)
        assert len(algorithm.run_iteration()) == count
        routes, *_ = run_chunk(stack_modules(agents), simulator, algorithm.environments[0].state)
        assert routes.shape == (8 * count, 4)
