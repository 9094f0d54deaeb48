"""A stored run imports `module:attribute` plugins only with the caller's consent."""

import shutil
import sys

import pytest

from agl_env import plugins
from agl_env.errors import AGLError
from agl_experiments import load_agent, read_results
from agl_experiments.cli.main import main
from agl_experiments.evaluate import evaluate
from agl_experiments.run import run
from sweep_toys import make_config

MODULE = "run_author_plugins"


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    run(make_config(), directory, report=False)
    return directory


@pytest.fixture
def shared_run(original_run, tmp_path, monkeypatch):
    """A run whose encoder and dataset are in an importable module that is not imported."""
    (tmp_path / f"{MODULE}.py").write_text("from toys import ColourEncoder, LabelledDataset\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_resolved_specs", set())
    path = shutil.copytree(original_run, tmp_path / "shared") / "config.toml"
    path.write_text(path.read_text().replace("toys:", f"{MODULE}:"))
    yield path.parent
    sys.modules.pop(MODULE, None)


@pytest.mark.parametrize("command", ["eval {run}", "run {run}/config.toml --out {run}-copy"])
def test_the_refusal_lists_every_import_and_performs_none(shared_run, capsys, command):
    assert main(command.format(run=shared_run).split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"'{MODULE}:ColourEncoder', '{MODULE}:LabelledDataset'" in line
    assert "--trust-code" in line and MODULE not in sys.modules


def test_load_agent_requires_trust_too(shared_run):
    with pytest.raises(AGLError, match="trust_code=True"):
        load_agent(shared_run)
    assert load_agent(shared_run, trust_code=True).config.encoder == f"{MODULE}:ColourEncoder"


def test_trust_code_evaluates_the_run(shared_run):
    assert evaluate(shared_run, device="cpu", trust_code=True) == read_results(shared_run)


def test_plugins_that_the_caller_names_are_trusted(shared_run):
    flags = f"--encoder {MODULE}:ColourEncoder --data {MODULE}:LabelledDataset"
    assert main(["eval", str(shared_run), *flags.split()]) == 0


def test_plugins_that_the_caller_has_imported_are_trusted(shared_run):
    __import__(MODULE)
    assert evaluate(shared_run, device="cpu") == read_results(shared_run)


def test_an_imported_class_that_is_no_dataset_is_not_built_on_a_path(original_run, tmp_path):
    path = shutil.copytree(original_run, tmp_path / "shared") / "config.toml"
    spec = f"pathlib:Path={tmp_path.as_posix()}"
    path.write_text(path.read_text().replace("toys:LabelledDataset", spec))
    with pytest.raises(AGLError, match="would import and run 'pathlib:Path'"):
        evaluate(path.parent)
