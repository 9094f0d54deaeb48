"""`train_agent`, `run_sweep`, `load_agent` and `predict`, with plugins as classes and objects."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import toys
from agl_agents.baselines.memoryless import Memoryless
from agl_env import AGLError, store
from agl_env.utils import object_specs
from agl_experiments import evaluate_agent, load_agent, read_results, run_sweep, train_agent
from sweep_toys import BASE, read_outputs

SETTINGS = BASE | {"report": False}


class Bonus:
    def __init__(self, weight: float = 1.0):
        self.weight = weight

    def __call__(self, transition):
        return self.weight * (transition.action == 1)


class LearnedBonus(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("update_count", torch.zeros(()))

    def forward(self, transition):
        return self.update_count * (transition.action == 1)

    def update(self, transitions):
        self.update_count += 1


class CustomPPO(Memoryless):
    pass


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_agent(out=tmp_path_factory.mktemp("run"), **SETTINGS)


@pytest.fixture(scope="module")
def belief(tmp_path_factory):
    settings = {"agent": "belief", "matcher": toys.OffsetMatcher, "belief": {"steps": 20}}
    return train_agent(out=tmp_path_factory.mktemp("run"), view_gaps=[], **SETTINGS | settings)


def test_a_trained_agent_has_the_stored_results(trained):
    assert trained.results == read_results(trained.directory) == evaluate_agent(trained)
    frame = trained.results.to_dataframe()
    assert frame["by_distance.4.sr"].tolist() == [trained.results[0]["by_distance"]["4"]["sr"]]


def test_the_notebook_table_shows_the_conditions_that_differ_and_escapes_names():
    results = evaluate_agent("blind", data=toys.LabelledDataset(), grid=3, budget=[2, 4])
    results[0]["agent"] = "<b>"
    html = results._repr_html_()
    assert "<th>budget</th>" in html and "<th>grid</th>" not in html
    assert "&lt;b&gt;" in html and f"<td>{results[1]['sr']:.3f}</td>" in html


def test_a_class_an_instance_and_a_closure_train_the_same_weights(tmp_path):
    weight = 3.0
    variants = {
        "class": {"reward": {"terms": [Bonus]}, "options": {"bonus": {"weight": weight}}},
        "instance": {"reward": {"terms": [Bonus(weight)]}},
        "closure": {"reward.terms": [lambda transition: weight * (transition.action == 1)]},
        "other": {"reward": {"terms": [Bonus(-weight)]}},
    }
    for name, settings in variants.items():
        train_agent(out=tmp_path / name, **SETTINGS | settings)
    first, *same, other = (read_outputs(tmp_path / name)[1] for name in variants)
    assert same == [first, first] and other != first


def test_an_instance_with_other_values_is_another_run(tmp_path):
    train_agent(out=tmp_path, reward={"terms": [Bonus(1.0)]}, **SETTINGS)
    train_agent(out=tmp_path, reward={"terms": [Bonus(1.0)]}, **SETTINGS)
    with pytest.raises(AGLError, match=r"its reward\.terms differs"):
        train_agent(out=tmp_path, reward={"terms": [Bonus(2.0)]}, **SETTINGS)


def test_a_function_that_is_edited_in_a_notebook_is_another_run(tmp_path):
    def train(action):
        cell = {"__name__": "__main__"}
        exec(f"def term(transition): return 1.0 * (transition.action == {action})", cell)
        train_agent(out=tmp_path, reward={"terms": [cell["term"]]}, **SETTINGS)

    train(1)
    train(1)
    with pytest.raises(AGLError, match="source code differs"):
        train(2)


def test_a_run_that_a_callback_stops_resumes_to_the_same_weights(tmp_path):
    term, steps = LearnedBonus(), []

    def stop(stage, step, scalars):
        if stage == "ppo" and step > 64:
            raise KeyboardInterrupt

    settings = SETTINGS | {"reward": {"terms": [term]}}
    with pytest.raises(KeyboardInterrupt):
        train_agent(out=tmp_path / "stopped", callbacks=stop, **settings)
    train_agent(
        out=tmp_path / "stopped", callbacks=[lambda *entry: steps.append(entry)], **settings
    )
    train_agent(out=tmp_path / "whole", **settings)
    assert [(stage, step) for stage, step, _ in steps] == [("ppo", 128), ("ppo", 192)]
    assert read_outputs(tmp_path / "stopped") == read_outputs(tmp_path / "whole")
    assert term.update_count == 0


def test_a_run_with_an_object_loads_only_when_it_is_given_again(tmp_path, monkeypatch):
    trained = train_agent(out=tmp_path, **SETTINGS | {"encoder": toys.ColourEncoder()})
    monkeypatch.setattr(object_specs, "_objects", {})
    with pytest.raises(AGLError, match="encoder ColourEncoder was given as a Python object"):
        load_agent(tmp_path)
    assert evaluate_agent(tmp_path, encoder=toys.ColourEncoder()) == trained.results


def test_a_custom_ppo_agent_drops_the_default_curiosity_and_stores_that(tmp_path):
    train_agent(agent=CustomPPO, out=tmp_path, **SETTINGS)
    assert load_agent(tmp_path).config.reward.terms == ("progress", "pbrs")
    assert store.read_json(tmp_path / "job.json")["reward"]["terms"] == ["progress", "pbrs"]


def test_a_sweep_of_objects_runs_in_this_process_with_the_results_of_single_runs(tmp_path):
    variants = {name: {"reward": {"terms": [Bonus(w)]}} for name, w in (("a", 1), ("b", -1))}
    result = run_sweep({"seeds": 1, "base": BASE, "variants": variants}, tmp_path / "sweep")
    train_agent(out=tmp_path / "b", **variants["b"], **SETTINGS)
    assert read_outputs(tmp_path / "b") == read_outputs(tmp_path / "sweep/trials/b-seed0")
    summary = result.rows.summarise(baseline="a").set_index("variant")
    assert summary.loc["b", "difference"] == pytest.approx(
        result.rows[1]["sr"] - result.rows[0]["sr"]
    )


def test_a_cluster_refuses_an_object(tmp_path):
    with pytest.raises(AGLError, match="executor slurm cannot import Bonus"):
        run_sweep({"base": BASE, "grid": {"reward.terms": [[Bonus()]]}}, tmp_path, executor="slurm")


def run_single_episode(agent, env, **options):
    observation, done = env.reset(options=options)[0], False
    while not done:
        observation, _, done, _, _ = env.step(agent.predict(observation))
    return env.unwrapped.route


@pytest.mark.parametrize("name", ["trained", "belief"])
def test_predict_takes_the_routes_of_the_evaluation(name, request):
    agent = load_agent(request.getfixturevalue(name).directory)
    routes = store.read_arrays(agent.directory / "routes.safetensors")[0]
    env = gym.make("AGL/Raster-v0", dataset=BASE["data"], split="test", **get_env_arguments(agent))
    for index in range(0, len(routes["0/goal"]), 7):
        route = routes["0/route"][index, : routes["0/move_count"][index] + 1].tolist()
        task = {"scene": routes["0/scene"][index], "goal": routes["0/goal"][index]}
        assert run_single_episode(agent, env, start=route[0], **task) == route


def get_env_arguments(agent):
    config = agent.config.model_dump(include={"grid", "budget", "protocol", "encoder"})
    return config | {"matcher": agent.extractor.matcher}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_predict_follows_each_episode_of_a_vector_environment(belief, mode, device):
    envs = belief.make_env(num_envs=5, split="test", autoreset_mode=mode, device=device)
    observations, running, finished = envs.reset(seed=0)[0], {}, []
    for _ in range(12):
        actions, state = belief.predict(observations), envs.state
        assert type(actions) is type(observations["position"])
        for row in np.flatnonzero(np.asarray(state.left)):
            if state.left[row] == 4:
                scene = envs.simulator.tasks.targets.scene[state.target[row]]
                running[row] = {"scene": scene, "goal": int(state.goal[row])}, []
            running[row][1].append(int(state.cell[row]))
        observations, _, terminated, _, _ = envs.step(actions)
        finished += [running[row] for row in np.flatnonzero(np.asarray(terminated))]
    assert len({len(route) for _, route in finished}) > 1  # so the episodes were out of step
    env = belief.make_env(split="test")
    for task, route in finished:
        assert run_single_episode(belief, env, start=route[0], **task)[:-1] == route


def test_predict_names_an_observation_that_the_agent_was_not_trained_on(belief):
    env = gym.make("AGL/Raster-v0", dataset=BASE["data"], grid=3, encoder=BASE["encoder"])
    with pytest.raises(AGLError, match=r"Belief expects the observation match .* got None"):
        belief.predict(env.reset(seed=0)[0])


def test_predict_refuses_a_repeated_observation(trained):
    env = trained.make_env()
    observation = env.step(trained.predict(env.reset(options={"start": 0, "goal": 8})[0]))[0]
    trained.predict(observation)
    with pytest.raises(AGLError, match="observation twice"):
        trained.predict(observation)
