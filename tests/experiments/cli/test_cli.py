import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tyro._parsers import ParserSpecification

from agl_agents.common.state_encoder import build_reward
from agl_env import plugins
from agl_experiments.cli.main import COMMANDS, main
from agl_experiments.config import Config, list_presets

TOY_DATA = ["--data", "toys:LabelledDataset"]
requires_no_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="needs a machine without GPU"
)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --protocol 9", "protocol '9' is impossible on a 5x5 grid"),
        ("run --agent dyncurr", "did you mean 'dyncur'"),
        ("run --encoder nope:Thing", "cannot load encoder 'nope:Thing'"),
        ("run --encoder texture:fine", "cannot build encoder 'texture:fine'"),
        ("run --reward.terms pbr", "did you mean 'pbrs'"),
        ("run --agent ppo --reward.terms curiosity", "curiosity needs an agent"),
        ("run --agent dyncur-match --matcher none", "set --matcher"),
        ("run --data empty", "empty"),
        ("run --data missing/", "missing"),
        ("run papr", "did you mean 'paper'"),
        ("run typo.toml", "unknown key 'reward.lamda_min'; did you mean 'reward.lambda_min'"),
        ("run broken.toml", "broken.toml is not valid TOML"),
        ("run --bugdet 3", "unknown flag '--bugdet'; did you mean --budget? (see agl run --help)"),
        ("run --lambda-min=0.5", "did you mean --reward.lambda-min?"),
        ("run --seed 1 extra", "unexpected argument 'extra'"),
        ("run --seed", "--seed has the wrong number of values"),
        ("run --seed one", "invalid value for --seed"),
        ("run --seed -1", "seed cannot be -1"),
        ("run --ppo.lr -1", "ppo.lr cannot be -1.0"),
        ("run --cue smell", "--cue must be one of aerial, "),
        ("run --grid 1", "from 2 to 50"),
        pytest.param("run --device cuda", "use --device cpu", marks=requires_no_gpu),
        ("eval dyncur", "train"),
        ("eval runs/none", "has no config.toml"),
        ("eval blind --budget 0", "budget must be an integer from 1 to 1000, got 0"),
        ("eval --grid 5", "takes one RUN_DIR or AGENT"),
        ("embed --device tpu", "unknown device"),
        ("data check", "missing "),
        ("list agent", "did you mean 'agents'"),
        ("rnu", "did you mean 'run'"),
    ],
)
def test_invalid_input_gets_one_line_and_writes_nothing(command, message, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "typo.toml").write_text("[reward]\nlamda_min = 0.2")
    (tmp_path / "broken.toml").write_text("seed = = 1")
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_version_prints_the_version_of_the_project(capsys):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"agl {project['project']['version']}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_help_text(command, monkeypatch, capsys):
    parsers, build_parser = [], ParserSpecification.from_callable_or_type

    def record_parser(*args, **kwargs):
        parsers.append(build_parser(*args, **kwargs))
        return parsers[-1]

    monkeypatch.setattr(ParserSpecification, "from_callable_or_type", record_parser)
    with pytest.raises(SystemExit):
        main([command, "--help"])
    for subcommand in [] if parsers else capsys.readouterr().out.split()[3].split("|"):
        with pytest.raises(SystemExit):
            main([command, subcommand, "--help"])
    arguments = [each for parser in parsers for each in parser.args if not each.is_suppressed()]
    assert arguments or command == "list"
    assert sorted({each.display_name() for each in arguments if not get_help_text(each)}) == []


def get_help_text(argument):
    text = argument.field.helptext
    return text() if callable(text) else text


def test_eval_prints_the_blind_optimum_and_the_lift(capsys):
    assert main(["eval", "oracle", *TOY_DATA]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["4", "1.000", "0.00", "0.483", "+0.517"] in table
    assert ["mean", "1.000", "0.00", "0.797", "+0.203"] in table


def test_an_inexact_blind_optimum_is_printed_as_a_lower_bound(capsys):
    assert main(["eval", "oracle", *TOY_DATA, "--grid", "8", "--trials", "1"]) == 0
    assert "at least 0.994" in capsys.readouterr().out


def test_embed_fills_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path))
    assert main(["embed", *TOY_DATA]) == 0
    assert capsys.readouterr().out.startswith("225 patches")
    assert len(list(tmp_path.glob("features/**/*.safetensors"))) == 9


def test_every_listed_plugin_and_preset_loads(capsys):
    assert main(["list"]) == 0
    listing = capsys.readouterr().out
    for plugin_type, names in plugins.BUILT_IN.items():
        for name in names:
            assert name in listing and callable(plugins.resolve_plugin(plugin_type, name)[0])
    assert all(Config.load(name) != Config() for name in list_presets())


def test_list_prints_one_category_as_one_name_per_line(capsys):
    assert main(["list", "agents"]) == 0
    assert capsys.readouterr().out.splitlines() == list(plugins.list_plugins("agent"))


def test_flags_override_files_which_override_the_agents_defaults(tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(
        "agl_experiments.run.run", lambda config, *_, **__: configs.append(config) or []
    )
    text = "seed = 3\r\nbudget = 12\r\n[reward]\r\ngate = 'sine'\r\n"
    (tmp_path / "mine.toml").write_bytes(text.encode("utf-8-sig"))
    assert main(["run", "mine.toml", "--agent", "geoexplorer", "--seed", "4"]) == 0
    (config,) = configs
    assert (config.seed, config.budget, config.reward.gate) == (4, 12, "sine")
    assert config.reward.terms == ("progress", "curiosity")


def test_the_reference_preset_sets_all_four_differences():
    terms = build_reward(Config.load("reference")).terms
    assert (terms["progress"].test, terms["pbrs"].keep_at_timeout) == ("reference", True)
    assert (terms["curiosity"].gate_at, terms["curiosity"].psi) == ("after", "reference")


@given(
    st.sampled_from(sorted(plugins.BUILT_IN["agent"])),
    st.text(),
    st.floats(0, 1),
    st.none() | st.integers(1, 99),
)
def test_a_config_round_trips_through_toml(tmp_path_factory, agent, data, beta, budget):
    config = Config.load(
        agent=agent, data=data, budget=budget, matcher="none", reward={"beta": beta}
    )
    path = tmp_path_factory.mktemp("config") / "config.toml"
    path.write_text(config.to_toml(), "utf-8")
    assert Config.load(path) == config


def test_help_does_not_import_torch():
    code = (
        "import sys; from agl_experiments.cli.main import main\n"
        "try: main(['run', '--help'])\n"
        "except SystemExit: assert 'torch' not in sys.modules"
    )
    assert "--reward.lambda-min" in subprocess.check_output([sys.executable, "-c", code], text=True)
