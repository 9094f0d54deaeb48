import pytest

import toys
from agl_env.errors import AGLError
from agl_experiments import read_results, report
from agl_experiments.evaluate import evaluate
from agl_experiments.run import run
from sweep_toys import make_config, write_dataset, write_images

PHOTO_DATA = "test_evaluate:PhotoDataset"


class PhotoDataset:
    name = "photos"

    def scenes(self, split, grid):
        return [toys.make_photo_scene(20), toys.make_photo_scene(21)]


class AerialOnlyEncoder(toys.ColourEncoder):
    takes = ("aerial",)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    run(make_config(), directory, report=False)
    return directory


def test_every_combination_of_the_lists_is_evaluated(run_directory):
    lists = {"grid": [4, 8], "control": ["none", "wrong-cue"], "protocol": ["standard", "1-2"]}
    rows = evaluate(run_directory, trials=2, **lists)
    assert len(rows) == 8
    assert {(row["grid"], row["budget"]) for row in rows} == {(4, 8), (8, 24)}
    assert {row["episodes"] for row in rows} == {3 * 5 * 2, 3 * 2 * 2}


def test_other_cues_work_zero_shot_in_a_shared_space(run_directory):
    """The toy encoder gives the three cues of a location one vector, so the scores must agree."""
    rows = evaluate(run_directory, data=PHOTO_DATA, cue="all")
    assert [row["cue"] for row in rows] == ["aerial", "ground", "text"]
    assert rows[0]["sg"] == rows[1]["sg"] == rows[2]["sg"]


def test_cues_from_another_space_are_rejected_unless_trained_with(run_directory, tmp_path):
    options = {"data": PHOTO_DATA, "cue": "text", "goal_encoder": "texture"}
    with pytest.raises(AGLError, match="trained on cues in the space toy-colour"):
        evaluate(run_directory, **options)
    (row,) = run(make_config(**options), tmp_path, report=False)
    assert (row["cue"], row["episodes"]) == ("text", 2 * 48)


def test_the_evaluation_goal_encoder_reaches_the_matcher():
    settings = {"encoder": "test_evaluate:AerialOnlyEncoder", "matcher": "cosine"}
    options = {"data": PHOTO_DATA, "goal_encoder": "toys:ColourEncoder", "cue": "all"}
    rows = evaluate("blind", settings=settings, **options)
    assert [row["cue"] for row in rows] == ["aerial", "ground", "text"]


def test_all_selects_the_supported_cues_regardless_of_the_configured_one(caplog):
    caplog.set_level("INFO", "agl")
    settings, data = {"encoder": "toys:ColourEncoder", "cue": "text"}, "toys:LabelledDataset"
    (row,) = evaluate("blind", settings=settings, data=data, cue="all")
    assert row["cue"] == "aerial"
    assert "skipping drone cues" in caplog.text and "text cues" not in caplog.text
    with pytest.raises(AGLError, match="no text cues"):
        evaluate("blind", settings=settings, data=data, cue=["aerial", "text"])


def test_datasets_with_one_name_are_labelled_by_path_and_duplicates_are_dropped(tmp_path):
    data = [write_images(tmp_path / name / "city", ["1.png"], i) for i, name in enumerate("ab")]
    rows = evaluate("blind", tmp_path / "out", data=[*data, data[0]], budget=[8, 8])
    assert [row["data"] for row in rows] == [*data, "macro-average"]
    table = report.load(tmp_path / "out")
    assert list(table["data"]) == [*data, "macro-average"] and set(table["variant"]) == {"blind"}


@pytest.mark.parametrize(
    ("splits", "expected"),
    [(("train", "val", "test"), "test"), (("train", "val"), "val"), (("train",), "all")],
)
def test_the_default_split_is_the_first_held_out_one(tmp_path, splits, expected):
    (row,) = evaluate("blind", data=write_dataset(tmp_path, splits))
    assert (row["split"], row["scenes"]) == (expected, 2)


def test_evaluating_changed_data_into_the_same_directory_keeps_the_earlier_results(tmp_path):
    data, directory = write_images(tmp_path / "data/test", ["1.png"]), tmp_path / "out"
    earlier_rows = evaluate("blind", directory, data=data)
    write_images(tmp_path / "data/test", ["2.png"], seed=1)
    rows = evaluate("blind", directory, data=data)
    assert read_results(directory) == rows != earlier_rows
    assert read_results(directory / "superseded/1") == earlier_rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 10**9}, "trials=1000000000 gives 6,000,000,000 episodes .* lower trials"),
        ({"gap": 0.99}, "cannot evaluate data at gap 0.99"),
        ({"grid": 25}, "too small for a 25x25 grid"),
        ({"protocol": "9"}, "distance"),
    ],
)
def test_invalid_evaluation_settings_are_rejected_before_training(tmp_path, options, message):
    config = make_config(data=write_dataset(tmp_path / "data"), eval=options)
    with pytest.raises(AGLError, match=message):
        run(config, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_control_on_one_scene_is_rejected_before_training(tmp_path):
    data = write_images(tmp_path / "data", ["1.png"])
    with pytest.raises(AGLError, match="control wrong-cue needs two scenes"):
        run(make_config(data=data, eval={"control": "wrong-cue"}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_episode_limit_above_the_task_count_evaluates_every_task(run_directory):
    (row,) = evaluate(run_directory, episodes=10**9)
    assert (row["episodes"], row["sampled"]) == (3 * 48, False)
