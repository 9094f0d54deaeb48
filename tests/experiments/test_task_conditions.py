"""Perturbations and the stop action as config keys, evaluation axes and result columns."""

import pytest

from agl_agents.agent import Learner
from agl_env import store
from agl_env.errors import AGLError
from agl_experiments import read_results
from agl_experiments.cli.main import main
from agl_experiments.evaluate import evaluate
from agl_experiments.run import run
from sweep_toys import make_config, write_dataset

TOYS = {"data": "toys:LabelledDataset", "grid": 3, "budget": 4}
TOY_SETTINGS = {"encoder": "toys:ColourEncoder"}


class ViewRecorder(Learner):
    def fit(self, training):
        for name in ("train", "val"):
            scenes = getattr(training, name).tables.scenes
            views = [(str(scene.perturbation), scene.cue_kind) for scene in scenes]
            setattr(ViewRecorder, name + "_views", views)

    def act(self, observations):
        return observations["action_mask"].argmax(1)


class StopAtOnce:
    def reset(self, observations, game):
        pass

    def act(self, observations):
        return observations["action_mask"][:, 0].long() * 0 + 4


def test_training_views_cycle_through_perturbations_and_cue_kinds(tmp_path):
    config = make_config(
        agent=f"{__name__}:ViewRecorder",
        data=write_dataset(tmp_path / "data"),
        encoder="texture",
        views=4,
        view_perturbations=["none", "field"],
        view_cues=["aerial", "aerial", "drone", "drone"],
    )
    (row,) = run(config, tmp_path / "run", report=False)
    cycle = [("None", None), ("field", None), ("None", "drone"), ("field", "drone")]
    assert ViewRecorder.train_views == cycle * 2
    assert sorted(ViewRecorder.val_views, key=str) == sorted(cycle * 2, key=str)
    assert row["perturbation"] == "none"


def test_each_distinct_perturbation_is_one_row_in_canonical_form(tmp_path):
    data = write_dataset(tmp_path / "data")
    terms = ["none", "rotation=30, shift=0.10", "shift=0.1,rotation=30"]
    rows = evaluate("blind", tmp_path / "out", data=data, grid=3, perturbation=terms)
    assert [row["perturbation"] for row in rows] == ["none", "shift=0.1,rotation=30"]
    assert len(set(store.read_json(tmp_path / "out/evaluation.json")["scenes"])) == 2


def test_an_invalid_perturbation_is_named_in_one_line(capsys):
    assert main(["run", "--perturbation", "shift=2"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "shift must be in [0, 0.5], got 2.0" in line


def test_the_blind_agent_attains_the_optimum_of_each_stop_setting():
    rows = evaluate("blind", settings=TOY_SETTINGS, stop_action=[False, True], **TOYS)
    assert [row["stop_action"] for row in rows] == [False, True]
    for row in rows:
        assert (row["sr"], row["sg"]) == pytest.approx((row["blind_sr"], row["blind_sg"]))
    assert rows[1]["sr"] < rows[0]["sr"]


def test_an_agent_that_never_moves_fails_without_revisits(tmp_path):
    (row,) = evaluate(StopAtOnce(), tmp_path, settings=TOY_SETTINGS, stop_action=True, **TOYS)
    assert (row["sr"], row["revisit_rate"], row["excess_steps"]) == (0, 0, None)


@pytest.mark.parametrize(("values", "expected"), [("", [True]), ("false true", [False, True])])
def test_the_stop_action_flag_takes_no_value_or_a_list(tmp_path, values, expected):
    flags = f"--stop-action {values} --data toys:LabelledDataset --grid 3 --out {tmp_path}"
    assert main(["eval", "oracle", "--encoder", "toys:ColourEncoder", *flags.split()]) == 0
    assert [(r["stop_action"], r["sr"]) for r in read_results(tmp_path)] == [
        (value, 1) for value in expected
    ]


def test_a_policy_network_trains_and_is_scored_with_the_stop_action(tmp_path):
    (row,) = run(make_config(stop_action=True), tmp_path, report=False)
    routes = store.read_arrays(tmp_path / "routes.safetensors")[0]
    assert row["stop_action"] and row["sr"] == pytest.approx(
        routes["0/weight"] @ routes["0/success"]
    )
    assert store.read_json(tmp_path / "training.json")["val"]["blind_sr"] == pytest.approx(
        row["blind_sr"]
    )


def test_another_stop_setting_for_a_policy_network_is_refused_before_training(tmp_path):
    with pytest.raises(AGLError, match="trains with stop_action=False"):
        run(make_config(eval={"stop_action": [True]}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
