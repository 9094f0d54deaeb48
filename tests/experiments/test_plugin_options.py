"""Plugin hyperparameters, custom task distributions and environment IDs in a config."""

import sys

import gymnasium as gym
import numpy as np
import pytest

import agl_env
import toys
from agl_agents.baselines.memoryless import Memoryless
from agl_env import AGLError, plugins
from agl_experiments import evaluate_agent, load_agent, read_results, run_sweep
from agl_experiments.cli.config_flags import split_option_flags
from agl_experiments.cli.main import main
from agl_experiments.run import run
from agl_experiments.sweep.spec import SweepSpec
from sweep_toys import BASE, make_config


class ScaledEncoder(toys.ColourEncoder):
    """Its fingerprint omits `scale`."""

    def __init__(self, scale: float = 1.0):
        self.scale = scale

    def encode(self, items, kind):
        return super().encode(items, kind) * self.scale


class ScaledMatcher(toys.OffsetMatcher):
    def __init__(self, scale: float = 1.0):
        self.scale = scale

    def describe(self, items, kind):
        return super().describe(items, kind) * self.scale


class ShortDataset(toys.LabelledDataset):
    def __init__(self, limit: int = 9):
        self.limit = limit

    def scenes(self, split, grid):
        return super().scenes(split, grid)[: self.limit]


class WideAgent(Memoryless):
    def __init__(self, settings, sizes, width: int = 1):
        super().__init__(settings, sizes)
        self.width = width


class FixedAgent:
    def __init__(self, action: int = 0):
        self.action = action

    def reset(self, observations, game):
        pass

    def act(self, observations):
        return observations["action_mask"][:, 0].long() * 0 + self.action


def one_step_right(grid):
    return (grid.distance == 1) & (grid.column[:, None] < grid.column)


def write_config(tmp_path, **overrides):
    (tmp_path / "base.toml").write_text(make_config(**overrides).to_toml())
    return str(tmp_path / "base.toml")


def test_option_flags_are_parsed_as_toml_values():
    flags = (
        "a --options.rnd.weight -1e-2 --grid 3 --options.xbd-pre.max-size=4 5 --options.m.name x"
    )
    options, remaining = split_option_flags([*flags.split(), "--options.m.on"])
    assert remaining == ["a", "--grid", "3"]
    assert options == {
        "rnd": {"weight": -0.01},
        "xbd-pre": {"max_size": [4, 5]},
        "m": {"name": "x", "on": True},
    }


def test_flags_and_files_reach_the_agent_and_the_dataset_and_are_stored(tmp_path, monkeypatch):
    monkeypatch.setattr("agl_experiments.run._write_missing_report", lambda _: None)
    options = {"wideagent": {"width": 2}, "shortdataset": {"limit": 2}}
    path = write_config(tmp_path, data=f"{__name__}:ShortDataset", options=options)
    flags = f"--agent {__name__}:WideAgent --options.wideagent.width 7 --out {tmp_path / 'run'}"
    assert main(["run", path, *flags.split()]) == 0
    assert load_agent(tmp_path / "run").agent.width == 7
    assert read_results(tmp_path / "run")[0]["scenes"] == 2


@pytest.mark.parametrize(
    ("key", "plugin", "observation"),
    [("encoder", ScaledEncoder, "cue"), ("matcher", ScaledMatcher, "match")],
)
def test_cached_features_depend_on_the_options(key, plugin, observation):
    def observe(scale):
        options = {plugin.__name__.lower(): {"scale": scale}}
        agent = load_agent("random", grid=3, options=options, **{key: plugin})
        env = agent.make_env(toys.LabelledDataset())
        tables = env.simulator.tables
        return tables.cues if observation == "cue" else tables.patch_descriptions

    np.testing.assert_allclose(observe(3.0), 3 * observe(1.0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--options.rnd.weight 1", "options.rnd names no plugin in use"),
        ("--reward.terms rnd --options.rnd.wieght 1", "reward 'rnd'.*'wieght'.*'weight'"),
        ("--reward.terms rnd --options.rnd.weight high", "reward 'rnd'.*weight.*'high'"),
        ("--reward.terms count --options.count.bits 99", "reward 'count'.*from 1 to 24"),
        ("--options.dyncur.depth 1", "agent 'dyncur'.*'depth'"),
        ("--options.transformer.depth 1", "sequence_model 'transformer'.*'depth'"),
        ("--options.texture.depth 1", "encoder 'texture'.*'depth'"),
        ("--options.synthetic.depth 1", "dataset 'synthetic'.*'depth'"),
        ("--reward.terms rnd --options.rnd.weight nan", "finite numbers"),
        ("--options.rnd 1", r"--options\.PLUGIN\.ARGUMENT"),
    ],
)
def test_a_wrong_option_is_named_before_any_output(tmp_path, flags, message):
    from agl_experiments.cli.run import main

    with pytest.raises(AGLError, match=message) as error:
        main([*flags.split(), "--out", str(tmp_path / "run")])
    assert "\n" not in str(error.value) and not (tmp_path / "run").exists()


def test_a_swept_option_applies_only_to_the_variants_that_use_its_plugin():
    content = {
        "base": {"options": {"rnd": {"width": 8}}},
        "grid": {"options.rnd.weight": [0.1, 0.2]},
        "variants": {"dyncur": {}, "rnd": {"reward": {"terms": ["progress", "rnd"]}}},
        "baseline": "dyncur",
    }
    assert {v.label: v.config.options for v in SweepSpec.load(content).expand_variants()} == {
        "dyncur": {},
        "rnd, options.rnd.weight=0.1": {"rnd": {"weight": 0.1, "width": 8}},
        "rnd, options.rnd.weight=0.2": {"rnd": {"weight": 0.2, "width": 8}},
    }


def test_a_swept_option_that_no_variant_uses_is_refused(tmp_path):
    with pytest.raises(AGLError, match=r"options\.rnd names no plugin in use"):
        run_sweep({"base": BASE, "grid": {"options.rnd.weight": [0.1, 0.2]}}, tmp_path)


@pytest.mark.parametrize(
    ("key", "stage_count"), [("options.rnd.weight", 1), ("options.scaledencoder.scale", 2)]
)
def test_only_feature_options_split_the_shared_pretraining(tmp_path, key, stage_count, monkeypatch):
    monkeypatch.setattr("agl_experiments.report.write_report", lambda *_: None)
    base = BASE | {"encoder": ScaledEncoder, "reward": {"terms": ["progress", "rnd"]}}
    result = run_sweep(
        {"seeds": 1, "base": base, "grid": {key: [1, 2]}}, tmp_path, executor="inline"
    )
    assert [row["params"] for row in result.rows] == [{key: 1}, {key: 2}]
    assert len(list(tmp_path.glob("shared/*/pretrain.*"))) == stage_count


@pytest.mark.parametrize("form", ["function", "matrix", "lists", "file"])
def test_a_custom_distribution_has_its_own_tasks_and_blind_optimum(form, tmp_path):
    matrix = one_step_right(agl_env.core.grid.get_grid(3)) * 1.0
    np.save(tmp_path / "right.npy", matrix)
    forms = {"function": one_step_right, "matrix": matrix, "lists": matrix.tolist()}
    protocol = forms.get(form, tmp_path / "right.npy")
    options = {"fixedagent": {"action": 1}}
    (row,) = evaluate_agent(
        FixedAgent,
        data=toys.LabelledDataset(),
        grid=3,
        budget=1,
        protocol=protocol,
        options=options,
    )
    assert (row["sr"], row["blind_sr"], row["episodes"]) == (1, 1, 3 * 6)
    assert form != "file" or row["protocol"] == "right.npy"


def test_edited_training_weights_are_another_run(tmp_path):
    path = tmp_path / "weights.npy"
    np.save(path, np.ones((9, 9)))
    config = make_config(train_protocol=str(path))
    run(config, tmp_path / "run", report=False)
    np.save(path, np.tri(9))
    with pytest.raises(AGLError, match="train_protocol"):
        run(config, tmp_path / "run", report=False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('protocol = "2-4"', 'protocol = "theirs:weights"'),
        ('model = "transformer"', 'model = "theirs:Model"'),
        ('"toys:LabelledDataset"', '"theirs:Their/City-v0"'),
    ],
)
def test_a_stored_protocol_model_or_id_is_not_imported_without_trust(
    tmp_path, old, new, monkeypatch, capsys
):
    (tmp_path / "theirs.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_resolved_specs", set())
    run(make_config(), tmp_path / "run", report=False)
    path = tmp_path / "run/config.toml"
    path.write_text(path.read_text().replace(old, new))
    assert main(["eval", str(path.parent)]) == main(["run", str(path)]) == 2
    assert capsys.readouterr().err.count("would import and run 'theirs:") == 2
    with pytest.raises(AGLError, match="would import and run 'theirs:"):
        load_agent(path.parent).make_env()
    assert "theirs" not in sys.modules


@pytest.mark.parametrize(("flags", "budget"), [("", 3), ("--budget 2", 2)])
def test_an_id_gives_a_run_its_dataset_and_the_defaults_that_no_flag_sets(
    tmp_path, monkeypatch, flags, budget
):
    monkeypatch.setattr("agl_experiments.run._write_missing_report", lambda _: None)
    monkeypatch.setattr(gym.envs.registration, "registry", dict(gym.registry))
    monkeypatch.setattr(gym, "registry", gym.envs.registration.registry)
    agl_env.register("Test/Small-v0", "toys:LabelledDataset", grid=3, budget=3, protocol=[1, 2])
    assert main(f"run --agent blind --data Test/Small-v0 --out {tmp_path} {flags}".split()) == 0
    (row,) = read_results(tmp_path)
    assert [row[k] for k in ("data", "grid", "budget", "protocol")] == [
        "labelled",
        3,
        budget,
        "1,2",
    ]
    assert load_agent(tmp_path).config.data == ("toys:LabelledDataset",)


def test_an_unknown_id_gets_a_suggestion():
    with pytest.raises(AGLError, match="did you mean 'AGL/MASA-v0'"):
        evaluate_agent("blind", "AGL/MASA-v1")
