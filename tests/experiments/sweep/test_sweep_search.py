import csv
import shutil
import sys
from functools import partial
from statistics import fmean

import pytest
import tomli_w

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments import Config, read_results, run_sweep
from agl_experiments.cli.main import main
from agl_experiments.run import run
from agl_experiments.sweep.sampling import draw_proposals
from agl_experiments.sweep.search_settings import SearchSettings
from sweep_toys import BASE, read_outputs, start_agl, wait_until, write_dataset

pytest.importorskip("optuna")

SPACE = {"ppo": {"lr": {"low": 1e-3, "high": 0.1, "log": True}}, "reward.beta": [0.0, 0.5]}
SEARCH = {"proposals": 10, "round_size": 8, "space": SPACE}
CONTENT = {"seeds": 2, "base": BASE, "search": SEARCH}


sweep = partial(run_sweep, executor="inline")  # starting workers for each round would dominate


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return sweep(CONTENT, tmp_path_factory.mktemp("search"), batch_size=8)


def read_table(directory):
    return list(csv.DictReader((directory / "search.csv").read_text().splitlines()))


def test_only_the_best_proposal_on_val_is_scored_on_test(result):
    table = read_table(result.out)
    scores = [float(row["val_sr"]) for row in table]
    assert len(scores) == 10 and len(set(scores)) > 1 and not result.failures
    index = scores.index(max(scores))
    splits = {path.name: read_results(path)[0]["split"] for path in result.out.glob("trials/*")}
    assert splits == {
        **{f"dyncur_proposal_{each}-seed0": "val" for each in range(10)},
        **{f"dyncur-best{index}-seed{seed}": "test" for seed in (0, 1)},
    }
    (row,) = read_results(result.out / f"trials/dyncur_proposal_{index}-seed0")
    assert row["sr"] == scores[index]
    best = {key: float(table[index][key]) for key in ("ppo.lr", "reward.beta")}
    assert [(row["variant"], row["params"]) for row in result.rows] == [("dyncur", best)] * 2


def test_the_proposals_of_a_round_train_as_one_batch(result):
    assert "8 trials as one batch" in (result.out / "logs/dyncur_proposal_3-seed0.log").read_text()


def test_the_best_config_runs_to_the_reported_result(result, tmp_path):
    config = Config.load(result.out / "best/dyncur.toml")
    assert config == result.best["dyncur"]
    run(config, tmp_path, report=False)
    assert read_outputs(tmp_path) == read_outputs(result.out / result.rows[0]["trial"])


def test_a_finished_search_draws_and_runs_nothing(result, monkeypatch):
    monkeypatch.delattr("agl_experiments.sweep.search.draw_proposals")
    monkeypatch.delattr("agl_experiments.sweep.runner.TrialRunner._execute_jobs")
    assert sweep(CONTENT, result.out).rows == result.rows


def test_a_killed_search_resumes_to_the_same_proposals_and_results(result, tmp_path, monkeypatch):
    gate, directory = tmp_path / "gate", tmp_path / "out"
    monkeypatch.setenv("SWEEP_GATE", str(gate))
    gate.touch()
    terms = ["progress", "curiosity", "pbrs", "sweep_toys:wait_at_gate"]  # the last is 0
    content = CONTENT | {"base": BASE | {"reward": {"terms": terms}}}
    (path := tmp_path / "s.toml").write_text(tomli_w.dumps(content))
    with start_agl("sweep", path, "--out", directory, "--workers", 1) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("pid-*")) or process.poll() is not None)
            assert process.poll() is None
        finally:
            process.kill()
    gate.unlink()
    assert sweep(content, directory).rows == result.rows
    assert read_table(directory) == read_table(result.out)


def test_a_round_that_follows_an_interruption_has_the_same_proposals(result, tmp_path):
    directory = shutil.copytree(result.out, tmp_path / "out")
    stored = store.read_json(directory / "search.json")
    del stored["proposals"]["dyncur"][8:]
    store.write_json(directory / "search.json", stored)
    for index in (7, 8, 9):  # the first round lacks one result, and the second was not drawn
        shutil.rmtree(directory / f"trials/dyncur_proposal_{index}-seed0")
    assert sweep(CONTENT, directory).rows == result.rows
    assert read_table(directory) == read_table(result.out)


def test_other_search_or_training_settings_are_rejected(result):
    stored = (result.out / "search.json").read_text()
    with pytest.raises(AGLError, match=r"different search\.seed"):
        sweep(CONTENT | {"search": SEARCH | {"seed": 1}}, result.out)
    with pytest.raises(AGLError, match=r"different ppo\.steps"):
        sweep(CONTENT, result.out, proposals=12, ppo={"steps": 64})
    assert (result.out / "search.json").read_text() == stored


def test_each_variant_is_searched_over_the_keys_that_it_reads(tmp_path):
    search = {"proposals": 2, "seeds": 2, "metric": "sg", "space": {"reward.beta": [0.0, 9.0]}}
    content = {"seeds": 1, "base": BASE, "grid": {"agent": ["random", "dyncur"]}, "search": search}
    result = sweep(content, tmp_path)
    table = read_table(tmp_path)
    assert [row["variant"] for row in table] == ["dyncur"] * 2
    trials = tmp_path.glob("trials/dyncur_proposal_0-*")
    assert float(table[0]["val_sg"]) == fmean(read_results(each)[0]["sg"] for each in trials)
    best_row = min(table, key=lambda row: float(row["val_sg"]))
    assert [row["params"] for row in result.rows] == [
        {"agent": "random"},
        {"agent": "dyncur", "reward.beta": float(best_row["reward.beta"])},
    ]


def test_a_plugin_option_is_searched_only_where_the_plugin_is_used(tmp_path):
    variants = {"plain": {"reward.terms": ["progress"]}, "bonus": {"reward.terms": ["count"]}}
    search = {"proposals": 2, "space": {"options.count.weight": {"low": 0.5, "high": 1.0}}}
    result = sweep({"seeds": 1, "base": BASE, "variants": variants, "search": search}, tmp_path)
    table = read_table(tmp_path)
    assert [row["variant"] for row in table] == ["bonus"] * 2 and not result.failures
    weight = float(max(table, key=lambda row: float(row["val_sr"]))["options.count.weight"])
    assert [each.options for each in result.best.values()] == [{}, {"count": {"weight": weight}}]


def test_a_choice_may_be_a_plugin_object(tmp_path):
    def penalise_steps(transition):
        return -1.0 + 0 * transition.action

    search = {"proposals": 1, "space": {"reward.terms": [[penalise_steps]]}}
    result = run_sweep({"seeds": 1, "base": BASE, "search": search}, tmp_path)
    assert "penalise_steps" in result.best["dyncur"].reward.terms[0] and not result.failures


def test_invalid_and_failed_proposals_are_recorded_and_never_chosen(tmp_path):
    space = {
        "history.heads": [2, 3],
        "history.width": [8, 6],
        "reward.terms": [["progress"], ["sweep_toys:raise_error"]],
    }
    result = sweep(CONTENT | {"seeds": 1, "search": {"proposals": 8, "space": space}}, tmp_path)
    table = read_table(tmp_path)
    errors = {row["error"] for row in table if not row["val_sr"]}
    assert errors == {
        "history: width 8 must be a multiple of heads 3",
        "RuntimeError: the reward term failed",
    }
    assert result.best["dyncur"].reward.terms == ("progress",)
    assert set(result.failures.values()) == {"RuntimeError: the reward term failed"}


def test_a_search_whose_first_proposals_all_fail_stops(tmp_path):
    search = {"proposals": 50, "space": {"ppo.lr": [0.1]}}
    result = sweep(
        CONTENT | {"search": search}, tmp_path, **{"reward.terms": "sweep_toys:raise_error"}
    )
    assert (len(read_table(tmp_path)), result.rows) == (8, [])
    assert "no proposal has a score" in result.failures["dyncur"]


@pytest.mark.parametrize(("metric", "sign"), [("sr", -1), ("sg", 1)])
def test_the_sampler_concentrates_near_the_optimum(metric, sign):
    space = {"ppo.clip": {"low": 0.0, "high": 1.0}, "ppo.epochs": {"low": 1, "high": 4}}
    settings, history = SearchSettings(space=space, metric=metric), []
    for _ in range(5):
        drawn = draw_proposals(settings, settings.space, history, 8)
        assert drawn == draw_proposals(settings, settings.space, history, 8)
        history += [(values, sign * abs(values["ppo.clip"] - 0.8)) for values in drawn]
    # Uniform draws would be 0.34 away on average.
    assert fmean(abs(score) for _, score in history[-16:]) < 0.17
    assert {values["ppo.epochs"] for values, _ in history} == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "must be a table"),
        ({"ppo.lr": 0.1}, "ppo.lr must be a list of choices, or a range"),
        ({"ppo.lr": {"low": 0.1}}, "the range of ppo.lr needs high"),
        ({"ppo.lr": {"low": 2, "high": 1}}, "low must be less than high"),
        ({"ppo.lr": {"low": 0, "high": 1, "log": True}}, "low must be positive"),
        ({"ppo.lr": {"low": 0.1, "high": 1, "logs": True}}, "did you mean 'log'"),
        ({"ppo.gamma": {"low": 0.5, "high": 1.5}}, "ppo.gamma = 1.5"),
        ({"ppo.rl": [1]}, "unknown key 'ppo.rl'"),
        ({"belief.lr": [0.1]}, "no variant reads"),
        ({"budget": [4, 9]}, "budget is not a hyperparameter"),
        ({"eval.split": ["test"]}, "eval.split is not a hyperparameter"),
        ({"ppo.clip": [0.1]}, "in search.space and in the grid"),
    ],
)
def test_an_invalid_space_is_rejected_before_any_work(space, message, tmp_path, capsys):
    content = {"base": BASE, "grid": {"ppo.clip": [0.2]}, "search": {"space": space}}
    (path := tmp_path / "s.toml").write_text(tomli_w.dumps(content))
    assert main(["sweep", str(path), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_data_without_val_scenes_is_rejected(tmp_path):
    data = write_dataset(tmp_path / "data", ("train", "test"))
    with pytest.raises(AGLError, match="a search scores val scenes"):
        sweep(CONTENT, tmp_path / "out", data=data)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(AGLError, match=r"\[optuna\]"):
        sweep(CONTENT, tmp_path)
