import json

import pytest

from agl_encoders.versions import PREPROCESSING_VERSION
from agl_env.errors import AGLError
from agl_experiments.cli import sweep as sweep_command
from agl_experiments.cli.main import main
from agl_experiments.config import list_presets
from agl_experiments.sweep import SweepResult, sweep
from agl_experiments.sweep.executor import SweepJob, SweepResources, TrialRequest, split_jobs
from agl_experiments.sweep.executors.local import build_worker_environments
from agl_experiments.sweep.spec import SWEEP_PRESET_DIRECTORY, SweepSpec
from agl_experiments.sweep.trials import assign_trials, group_trials, load_variant_inputs
from sweep_toys import BASE, SWEEP, write_dataset

SWEEP_FILE = """
seeds = 2
baseline = "plain, ppo.lr=0.1"
[base]
grid = 4
ppo.steps = 100
[grid]
ppo.lr = [0.1, 0.2]
[variants.plain]
[variants.old]
agent = "gomaa"
"ppo.steps" = 50
"""


def plan_trials(source, directory, **overrides):
    spec = SweepSpec.load(source).apply_overrides(overrides)
    pairs = load_variant_inputs(spec.expand_variants(), PREPROCESSING_VERSION)
    return assign_trials(pairs, spec.seeds, directory)


def plan_jobs(source, directory, **overrides):
    return group_trials(plan_trials(source, directory, **overrides), "cpu", PREPROCESSING_VERSION)


def get_seeds(job):
    return [json.loads(trial.config_json)["seed"] for trial in job.trials]


@pytest.mark.parametrize("text", [SWEEP_FILE, "\ufeff" + SWEEP_FILE.replace("\n", "\r\n")])
def test_each_variant_is_combined_with_each_grid_point(tmp_path, text):
    (tmp_path / "s.toml").write_bytes(text.encode())
    variants = SweepSpec.load(tmp_path / "s.toml").expand_variants()
    assert {variant.label: variant.params for variant in variants} == {
        "plain, ppo.lr=0.1": {"ppo.lr": 0.1, "agent": "dyncur", "ppo.steps": 100},
        "plain, ppo.lr=0.2": {"ppo.lr": 0.2, "agent": "dyncur", "ppo.steps": 100},
        "old, ppo.lr=0.1": {"ppo.lr": 0.1, "agent": "gomaa", "ppo.steps": 50},
        "old, ppo.lr=0.2": {"ppo.lr": 0.2, "agent": "gomaa", "ppo.steps": 50},
    }
    assert [(v.config.grid, v.config.pretrain.alpha) for v in variants[1:3]] == [(4, 1), (4, 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"reward.betta": [1]}}, "did you mean 'reward.beta'"),
        ({"grid": {"reward.beta": [1, -1]}}, "'reward.beta=-1': reward.beta cannot be -1"),
        ({"grid": {"reward.beta": 1}}, "needs a list"),
        ({"grid": {"reward.beta": []}}, "needs a list"),
        ({"grid": {"ppo": [{"lr": 0.1}]}}, "name each of its keys"),
        ({"grid": {"seed": [1, 2]}}, "seed cannot be swept"),
        ({"grid": {"agent": ["dyncur", "gommaa"]}}, "did you mean 'gomaa'"),
        ({"grid": {"protocol": ["2-4", "hard"]}}, "'protocol=hard'"),
        ({"grid": {"reward.terms": ["progress", "luck"]}}, "unknown reward 'luck'"),
        ({"grid": {"history.inputs": ["features", "match"]}}, "matcher"),
        ({"grid": {"device": ["cpu", "gpu"]}}, "'gpu'"),
        ({"grid": dict.fromkeys("abcdefghij", [0] * 10)}, "the maximum is 10,000"),
        ({"variants": {"a": {"reward": {"beta": 1}}}}, "in the grid and in variant 'a'"),
        ({"variants": {"a": {"data": "missing/directory"}}}, "missing/directory"),
        ({"baseline": "beta=0.0"}, "did you mean 'reward.beta=0.0'"),
        ({"agent": "gomaa"}, r"goes under \[base\]"),
        ({"variant": {}}, "did you mean 'variants'"),
        ({"seeds": 0}, "seeds cannot be 0"),
    ],
)
def test_an_invalid_trial_is_rejected_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(AGLError, match=message):
        sweep(SWEEP | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("agent", "key", "values"),
    [
        ("belief", "reward.beta", [0, 1]),
        ("gomaa", "reward.beta", [0, 1]),
        ("dit", "ppo.lr", [0.1, 0.2]),
        ("dyncur", "belief.steps", [1, 2]),
        ("dyncur", "matcher_steps", [1, 2]),
        ("random", "views", [1, 2]),
    ],
)
def test_a_sweep_over_a_key_that_its_agent_does_not_read_is_rejected(tmp_path, agent, key, values):
    with pytest.raises(AGLError, match=f"agent {agent} does not read {key}"):
        sweep({"base": BASE, "grid": {key: values}}, tmp_path / "out", agent=agent)
    assert not (tmp_path / "out").exists()


def test_an_empty_sweep_file_is_rejected(tmp_path):
    (tmp_path / "s.toml").touch()
    with pytest.raises(AGLError, match="is empty"):
        SweepSpec.load(tmp_path / "s.toml")


def test_an_override_removes_its_key_from_the_grid():
    [variant] = SweepSpec.load("budgets").apply_overrides({"agent": "belief"}).expand_variants()
    assert (variant.label, variant.config.matcher) == ("belief", "learned")


def test_an_override_of_a_key_that_a_variant_sets_is_rejected():
    with pytest.raises(AGLError, match=r"sets reward\.gate itself"):
        SweepSpec.load("reward-ablation").apply_overrides({"reward": {"gate": "sine"}})


def test_only_explicit_flags_override(monkeypatch, tmp_path):
    received = {}

    def record_options(source, **options):
        received.update(options)
        return SweepResult(tmp_path, [], {}, None)

    monkeypatch.setattr(sweep_command, "sweep", record_options)
    flags = "--agent dyncur --ppo.no-anneal --eval.goal-encoder=clip --data a b --sbatch mem=8G"
    assert main(["sweep", "methods", *flags.split(), "--batch-size", "2"]) == 0
    assert received == {
        "agent": "dyncur",
        "ppo.anneal": False,
        "eval.goal_encoder": "clip",
        "data": ("a", "b"),
        "sbatch": {"mem": "8G"},
        "batch_size": 2,
    }


@pytest.mark.parametrize("name", list_presets(SWEEP_PRESET_DIRECTORY))
def test_every_preset_accepts_any_dataset(name, tmp_path):
    data = write_dataset(tmp_path / "data", size=100)
    trials = plan_trials(name, tmp_path, data=data)
    assert len({trial.name for trial in trials}) == len(trials) >= 5
    assert {t.config.data + t.config.eval.data for t in trials} == {(data,)}


def test_the_ablation_varies_only_the_reward_of_the_default_agent():
    spec = SweepSpec.load("reward-ablation")
    configs = {variant.label: variant.config for variant in spec.expand_variants()}
    assert configs[spec.baseline].reward == type(configs[spec.baseline])().reward
    assert len({config.model_dump_json(exclude={"reward"}) for config in configs.values()}) == 1
    for label, config in configs.items():
        assert ("pbrs" in label) == ("pbrs" in config.reward.terms)


def test_only_equal_configs_share_a_directory(tmp_path):
    labels = ["../a b", "../a/b", "../A b", "$(x) 名"]
    variants = {label: {"reward.beta": index} for index, label in enumerate(labels)}
    content = {"seeds": 1, "base": BASE, "variants": variants | {"0": variants["../a b"]}}
    names = [trial.name for trial in plan_trials(content, tmp_path)]
    assert names[0] == names[-1] == "a_b-seed0"
    assert len({name.casefold() for name in names}) == 4
    assert names[3] == "x-seed0"


@pytest.mark.parametrize(
    ("gpu_count", "batch_size", "expected"),
    [(1, None, [75]), (2, None, [37, 38]), (1, 30, [25, 25, 25])],
)
def test_the_ablation_is_one_batch_per_gpu(tmp_path, gpu_count, batch_size, expected):
    jobs = plan_jobs("reward-ablation", tmp_path, data="toys:LabelledDataset")
    batches = split_jobs(jobs, gpu_count, SweepResources(gpus=1, batch_size=batch_size))
    assert [len(batch.trials) for batch in batches] == expected


def test_cpu_batches_are_small_and_those_that_share_pretraining_are_far_apart(tmp_path):
    jobs = plan_jobs("reward-ablation", tmp_path, data="toys:LabelledDataset")
    batches = split_jobs(jobs, 2, SweepResources())
    assert [get_seeds(batch) for batch in batches] == [[seed] * 5 for seed in range(5)] * 3


@pytest.mark.parametrize(
    ("grid", "overrides", "expected"),
    [
        ({"reward.beta": [0, 1]}, {}, [[0, 0, 1, 1]]),
        ({"reward.beta": [0, 1]}, {"agent": "dyncur-match"}, [[0, 0], [1, 1]]),
        ({"history.width": [8, 16]}, {}, [[0, 1], [0, 1]]),
        ({"gap": [0, 0.1]}, {}, [[0, 1], [0, 1]]),
        ({}, {"agent": "random"}, [[0], [1]]),
    ],
)
def test_only_trials_with_equal_shapes_and_tables_are_batched(tmp_path, grid, overrides, expected):
    jobs = plan_jobs({"seeds": 2, "base": BASE, "grid": grid}, tmp_path, **overrides)
    assert [get_seeds(job) for job in jobs] == expected


@pytest.mark.parametrize(("workers", "expected"), [(None, "57"), (5, "57575")])
def test_local_workers_get_the_visible_gpus_round_robin(monkeypatch, workers, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    job = SweepJob((TrialRequest("a", json.dumps({"device": "cuda"})),) * 9, PREPROCESSING_VERSION)
    environments = build_worker_environments([job], SweepResources(workers, gpus=1))
    assert "".join(each["CUDA_VISIBLE_DEVICES"] for each in environments) == expected
    assert {each["OMP_NUM_THREADS"] for each in environments} == {"1"}
