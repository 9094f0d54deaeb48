"""Example episodes are recorded during evaluation by a fixed rule, and shown on the page."""

import numpy as np
import pytest
import torch
from PIL import Image

import toys
from agl_agents.common.rollout import Episodes
from agl_env.data.scene import ArrayImage, Cue, Scene
from agl_experiments import report
from agl_experiments.artifacts import episode_recorder
from agl_experiments.config import Config
from agl_experiments.evaluate import evaluate
from agl_experiments.report import examples
from agl_experiments.run import run

CAPTION = "<img src=x onerror=alert(1)> a barn"
TOY_OPTIONS = {
    "data": ["toys:LabelledDataset"],
    "settings": {"encoder": "toys:ColourEncoder"},
    "device": "cpu",
}


class CaptionedDataset:
    """Mosaics larger than the grid. The centre is white, and so is its photo."""

    name = "captioned"

    def scenes(self, split, grid):
        image = np.zeros((28, 28, 3), np.uint8)
        image[12:16, 12:16] = 255
        cues = {"text": [Cue(24, CAPTION)], "ground": [Cue(24, ArrayImage(image[12:16, 12:16]))]}
        return [
            Scene(f"<b>{i}", (7, 7), ArrayImage(image), goals=(24,), cues=cues) for i in range(2)
        ]


class BlankEncoder(toys.ColourEncoder):
    fingerprint = "toy-blank"

    def encode(self, items, kind):
        return np.zeros((len(items), 2), np.float32)


class HomingAgent:
    """Reads the goal from a labelled cue, and puts its posterior on the current cell."""

    def reset(self, observations, task_spec):
        self.task_spec = task_spec

    def act(self, observations):
        self.posterior = torch.eye(25)[self.task_spec.get_cell(observations["position"])]
        down, right = (observations["cue"] - observations["patch"])[:, 1:].T
        return torch.where(down != 0, 1 + down.sign(), 2 - right.sign()).long()


@pytest.mark.parametrize(
    ("failure_count", "expected"), [(0, 0), (1, 1), (50, 2), (99, 5), (100, 6)]
)
def test_failures_are_selected_however_rare(failure_count, expected):
    final = 1 * (np.arange(100) < failure_count)
    selected = episode_recorder.select_examples(Episodes(*[final] * 6, np.full(100, 0.01)))
    assert (len(set(selected)), final[selected].sum()) == (6, expected)


def test_the_selection_is_independent_of_the_task_sample():
    simulator = toys.make_simulator(scenes=9)
    tasks = simulator.tasks.enumerate_tasks(trials=20)
    goal = simulator.tables.goal[tasks.target]
    selected = episode_recorder.select_examples(Episodes(*[goal * 0] * 6, tasks.weight))
    assert len(set(goal[selected])) > 2


def test_each_kind_of_cue_is_recorded_with_its_window(tmp_path):
    data, cues = [f"{__name__}:CaptionedDataset"], ["aerial", "ground", "text"]
    evaluate(
        "random", tmp_path, settings={"encoder": f"{__name__}:BlankEncoder"}, data=data, cue=cues
    )
    recorded = examples.read_recorded_episodes(tmp_path)
    assert [row["cue"] for row, _ in recorded] == cues
    for row, episodes in recorded:
        for episode in episodes:
            assert episode.window[40::80, 40::80, 0].argmax() == episode.goal
            assert (episode.route[-1] == episode.goal) == episode.success
            if row["cue"] == "text":
                assert episode.caption == CAPTION
            else:
                assert np.asarray(episode.cue).min() > 250
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;img src=x onerror=alert(1)&gt; a barn" in html
    assert "&lt;b&gt;0" in html
    with Image.open(tmp_path / "report.gif") as animation:
        assert animation.n_frames == len(recorded[0][1][0].route)
    report.write_report(tmp_path, tmp_path)  # recognises its own files
    assert (tmp_path / "report.html").read_text("utf-8") == html


def test_four_rows_are_recorded_and_none_under_a_control(tmp_path):
    evaluate(
        "oracle",
        tmp_path,
        grid=[2, 3, 4, 5, 6],
        budget=[2, 3],
        control=["wrong-cue", "none"],
        **TOY_OPTIONS,
    )
    rows = [row for row, _ in examples.read_recorded_episodes(tmp_path)]
    assert [(row["grid"], row["control"]) for row in rows] == [(k, "none") for k in (2, 3, 4, 5)]


def test_the_posterior_is_recorded_before_each_move(tmp_path):
    evaluate(HomingAgent(), tmp_path, budget=[5], **TOY_OPTIONS)
    with_posterior = [
        e for e in examples.read_recorded_episodes(tmp_path)[0][1] if e.belief is not None
    ]
    assert [episode.success for episode in with_posterior] == [True, False]
    for episode in with_posterior:
        assert episode.belief.argmax(1).tolist() == episode.route[:-1]
        green = np.asarray(episode.render_belief(2))[15::80, 15::80, 1]
        assert green.argmax() == episode.route[2]


def test_a_posterior_of_another_shape_is_ignored(tmp_path):
    class OtherShapeAgent(HomingAgent):
        def act(self, observations):
            actions = super().act(observations)
            self.posterior = self.posterior[:, :4]
            return actions

    evaluate(OtherShapeAgent(), tmp_path, **TOY_OPTIONS)
    assert [episode.belief for episode in examples.read_recorded_episodes(tmp_path)[0][1]] == [
        None
    ] * 6


def test_a_resumed_run_writes_its_missing_page(tmp_path):
    config = Config.load(
        agent="blind", data=TOY_OPTIONS["data"], encoder="toys:ColourEncoder", device="cpu"
    )
    rows = run(config, tmp_path, report=False)
    assert not list(tmp_path.glob("report.*"))
    assert run(config, tmp_path) == rows
    assert "scene-" in (tmp_path / "report.html").read_text("utf-8")
