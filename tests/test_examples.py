"""The programs in examples/ run, at a tiny size."""

import ast
import json
import runpy
import sys
from pathlib import Path

import pytest

from agl_encoders.pretrained import runs
from agl_experiments import run_sweep
from agl_experiments.artifacts.packaging import package_run
from pretrained_toys import train_dense_run
from sweep_toys import BASE, read_outputs, write_dataset

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two images a split, with a stand-in for the pretrained run."""
    root = tmp_path_factory.mktemp("examples")
    package_run(train_dense_run(root), root / "package")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "PRETRAINED_DIRECTORY", root / "package")
        yield write_dataset(root / "data")


def run_script(name, flags, monkeypatch, capsys):
    """Return the SR and the blind optimum that the script prints."""
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    words = capsys.readouterr().out.replace(",", "").split()
    return float(words[1]), float(words[-1])


def test_the_sb3_example_has_20_lines_and_beats_a_random_walk(data, monkeypatch, capsys):
    assert len((EXAMPLES / "sb3_maskable_ppo.py").read_text().splitlines()) <= 20
    flags = ["--data", data, "--steps", "4096"]
    sr, blind_sr = run_script("sb3_maskable_ppo.py", flags, monkeypatch, capsys)
    assert blind_sr == 0.797 and sr > 0.1  # a random walk scores 0.062


def test_the_torch_ppo_example_learns_the_prior(data, monkeypatch, capsys):
    flags = ["--data", data, "--steps", "60000"]
    sr, blind_sr = run_script("torch_ppo.py", flags, monkeypatch, capsys)
    assert blind_sr == 0.797 and sr > 0.4


def test_each_weight_of_the_learned_reward_trains_another_policy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    result = run_sweep(EXAMPLES / "disagreement.toml", tmp_path, seeds=1, executor="inline", **BASE)
    labels = [f"disagreement, options.disagreement.weight={w}" for w in (0.01, 0.05, 0.25)]
    assert [row["variant"] for row in result.rows] == ["dyncur", *labels]
    assert len({repr(read_outputs(tmp_path / row["trial"])[1]) for row in result.rows}) == 4


def test_the_tutorial_runs_from_top_to_bottom(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads((EXAMPLES / "tutorial.ipynb").read_text())["cells"]
    settings, *sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    namespace = {"__name__": "__main__"}
    exec(settings, namespace)
    training = {key: BASE[key] for key in ("grid", "views", "history", "pretrain", "ppo")}
    namespace |= {"DATA": data, "TRAINING": training, "SEED_COUNT": 1}
    outputs = []
    for source in sources:  # a notebook displays the last expression of each cell
        *statements, last = ast.parse(source).body
        exec(compile(ast.Module(statements, []), "cell", "exec"), namespace)
        outputs.append(eval(compile(ast.Expression(last.value), "cell", "eval"), namespace))
    _, scores, controls, image, trained, summary = outputs
    assert "take_first_legal_move" in scores._repr_html_() and image.mode == "RGB"
    assert [row["control"] for row in controls] == ["none", "wrong-scene"]
    assert f"{trained.results[0]['sr']:.3f}" in trained._repr_html_()
    assert len(summary) == 3
