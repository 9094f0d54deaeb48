"""Latencies: start-up, the blind solver, sweep overhead, a large report and whole commands."""

import os
import subprocess
import sys
from itertools import count
from statistics import mean

import numpy as np
import tomli_w

from agl_env import store
from agl_env.core import blind_optimum
from agl_env.core.grid import get_grid
from agl_env.core.tasks import Targets, TaskDistribution, resolve_budget
from agl_env.data.synthetic import Synthetic
from agl_experiments.artifacts import output_directory, results
from agl_experiments.bench.case import Case, Setup, create_counted_work
from agl_experiments.config import Config
from agl_experiments.report import write_report
from agl_experiments.run import run
from agl_experiments.sweep import sweep

TRIAL_COUNT = 20


def build_startup_case(setup: Setup, *arguments: str) -> Case:
    return Case(
        "s", create_counted_work(lambda: subprocess.check_output([sys.executable, *arguments]))
    )


def build_solver_case(setup: Setup, size: int) -> Case:
    """With no cached solution."""
    targets = Targets.from_scenes(Synthetic(train=1).scenes("train", size), size, "aerial")
    prior = TaskDistribution(targets, "standard").prior
    return Case(
        "s",
        create_counted_work(
            lambda: blind_optimum.solve_routes(get_grid(size), prior, resolve_budget(size, None))
        ),
    )


def build_sweep_case(setup: Setup) -> Case:
    """Trials that train nothing, so all is overhead: the workers' start, the files, the report."""
    spec, counter = {"base": {"agent": "random"}, "seeds": TRIAL_COUNT}, count()

    def run_in_loop() -> None:
        for seed in range(TRIAL_COUNT):
            run(
                Config.load(agent="random", seed=seed),
                setup.scratch / str(next(counter)),
                report=False,
            )

    ours = create_counted_work(lambda: sweep(spec, setup.scratch / str(next(counter))), TRIAL_COUNT)
    return Case(
        "trials/s", ours, "the same runs in a loop", create_counted_work(run_in_loop, TRIAL_COUNT)
    )


def build_report_case(setup: Setup) -> Case:
    """1,000 trials: 100 variants of 10 seeds."""
    (row,), rng = (
        run(Config.load(agent="random"), setup.scratch / "one", report=False),
        np.random.default_rng(0),
    )
    job = store.read_json(setup.scratch / "one" / output_directory.JOB_FILE)
    for trial in range(1000):
        directory, seed_column = setup.scratch / "trials" / str(trial), {"seed": trial % 10}
        store.write_json(
            directory / output_directory.JOB_FILE, job | seed_column | {"views": 1 + trial // 10}
        )
        results.write_results(directory, [row | seed_column | {"sr": rng.uniform()}])
    return Case(
        "s",
        create_counted_work(
            lambda: write_report(setup.scratch / "trials", setup.scratch / "report")
        ),
    )


def build_command_case(setup: Setup, is_cached: bool, *arguments: str) -> Case:
    """One `agl` command in a new process, from start to report, with its mean test SR."""
    environment = os.environ | {"AGL_CACHE": str(setup.scratch / "cache")}
    common = ["--data", *setup.config.data, "--device", str(setup.device)]
    common += ["--cuda-graphs" if setup.config.cuda_graphs else "--no-cuda-graphs"]

    def run_command(directory: str, *words: str) -> None:
        command = [sys.executable, "-m", "agl_experiments", *words, *common]
        command += ["--out", str(setup.scratch / directory)]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)

    def get_details() -> dict[str, float]:
        return {"mean_sr": mean(row["sr"] for row in results.read_results(setup.scratch / "timed"))}

    if is_cached:
        run_command("warm-up", "run", "--pretrain.steps", "1", "--ppo.steps", "1")
    work = create_counted_work(lambda: run_command("timed", *arguments))
    return Case("s", work, get_details=get_details, is_cold=True)


def build_paper_run_case(setup: Setup) -> Case:
    """The `paper` preset on the config's features and PPO settings, as in `ppo-paper` on CUDA."""
    overrides = setup.config.model_dump(mode="json", include={"encoder", "views", "ppo"})
    (path := setup.scratch / "overrides.toml").write_text(tomli_w.dumps(overrides), "utf-8")
    return build_command_case(setup, False, "run", "paper", str(path))
