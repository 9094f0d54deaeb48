"""Which results count as seeds of one variant, and how variants and datasets are named."""

import shutil

import pytest

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments import report
from result_fixtures import load_summary, make_row, write_run, write_seeds, write_sweep


def test_a_trial_counts_once_however_it_is_reached(tmp_path):
    write_sweep(tmp_path / "sweep", [("full", {}, make_row(0.6 + i / 10, i)) for i in range(2)])
    shutil.copytree(tmp_path / "sweep" / "trials" / "0", tmp_path / "copy")
    (tmp_path / "loop").symlink_to(tmp_path)
    frame = report.load(tmp_path, tmp_path / "sweep", tmp_path / "sweep" / "trials")
    assert sorted(frame[["variant", "seed"]].values.tolist()) == [["full", 0], ["full", 1]]


@pytest.mark.parametrize(
    ("change", "suffixes"),
    [
        ({"ppo": {"epochs": 1}}, ["ppo.epochs=9", "ppo.epochs=1"]),
        ({"cue": "ground"}, ["cue=aerial", "cue=ground"]),
        ({"job_fields": {"imagery": "b"}}, ["imagery=a", "imagery=b"]),
        ({"job_fields": {"preprocessing_version": 2}}, ["preprocessing=1", "preprocessing=2"]),
    ],
)
def test_other_configs_are_not_further_seeds(tmp_path, change, suffixes):
    write_run(tmp_path / "a", make_row(0.6, 0), ppo={"epochs": 9})
    write_run(tmp_path / "b", make_row(0.7, 1), **{"ppo": {"epochs": 9}} | change)
    assert load_summary(tmp_path)["seeds"].to_dict() == {f"dyncur, {text}": 1 for text in suffixes}


def test_input_digests_split_a_variant_only_where_they_differ(tmp_path):
    write_run(tmp_path / "release", make_row(0.6, 0))
    write_run(tmp_path / "first", make_row(0.7, 1), job_fields={"inputs": {"val": "a"}})
    assert list(load_summary(tmp_path)["seeds"]) == [2]
    write_run(tmp_path / "second", make_row(0.8, 2), job_fields={"inputs": {"val": "b"}})
    assert list(load_summary(tmp_path)["seeds"]) == [1, 1, 1]


def test_seeds_on_different_test_scenes_are_not_averaged(tmp_path):
    for seed, digest in enumerate(["aaaaaaaa", "aaaaaaaa", "bbbbbbbb"]):
        directory = write_run(tmp_path / str(seed), make_row(0.6, seed))
        store.write_json(directory / "evaluation.json", {"scenes": [digest]})
    summary = load_summary(tmp_path).set_index("data")
    assert summary["seeds"].to_dict() == {"city #aaaaaa": 2, "city #bbbbbb": 1}


def test_results_without_their_config_are_not_pooled(tmp_path):
    write_seeds(tmp_path, "dyncur", [0.5, 0.6, 0.7])
    for seed in range(2):
        (tmp_path / f"dyncur-{seed}" / "job.json").unlink()
    assert list(load_summary(tmp_path)["seeds"]) == [1, 1, 1]


def test_a_damaged_job_file_is_named(tmp_path):
    store.write_json(write_run(tmp_path, make_row(0.6)) / "job.json", {"command": "eval"})
    with pytest.raises(AGLError, match=r"job\.json is damaged"):
        report.load(tmp_path)


def test_superseded_results_of_an_unfinished_run_are_ignored(tmp_path):
    write_run(tmp_path / "superseded" / "1", make_row(0.6))
    store.write_json(tmp_path / "job.json", {"command": "run"})
    with pytest.raises(AGLError, match="no finished search results"):
        report.load(tmp_path)


def test_two_sweeps_with_one_label_stay_apart(tmp_path):
    for seed, views in enumerate((2, 4)):
        write_sweep(tmp_path / str(views), [("full", {"views": views}, make_row(0.6, seed))])
    assert list(load_summary(tmp_path).index) == ["full, views=2", "full, views=4"]


def test_two_datasets_with_one_name_stay_apart(tmp_path):
    for seed, data in enumerate(("/north/city", "/south/city")):
        write_run(tmp_path / str(seed), make_row(0.6, seed), eval={"data": [data]})
    assert list(load_summary(tmp_path)["data"]) == ["/north/city", "/south/city"]


def test_two_scores_of_one_seed_stay_apart(tmp_path):
    write_run(tmp_path / "a", make_row(0.6))
    write_run(tmp_path / "b", make_row(0.7))
    assert load_summary(tmp_path)["sr"].to_dict() == {"dyncur": 0.6, "dyncur, repeat 1": 0.7}


def test_a_row_without_an_optional_condition_has_its_default(tmp_path):
    write_run(tmp_path / "old", make_row(0.6, 0))
    write_run(
        tmp_path / "new", make_row(0.7, 1, stop_action=False), make_row(0.3, 1, stop_action=True)
    )
    assert load_summary(tmp_path).set_index("stop_action")["seeds"].to_dict() == {False: 2, True: 1}
