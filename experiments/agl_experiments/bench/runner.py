"""Time each benchmark beside its baseline: warm, as a median of repeats, in one run."""

import logging
import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch

from agl_encoders.unigeo.settings import UniGeoSettings
from agl_env.errors import AGLError, build_name_error
from agl_env.training.devices import has_fast_bf16, select_device
from agl_experiments.bench.case import Case, Setup, Work
from agl_experiments.config import Config

log = logging.getLogger("agl")
DEFAULT_BACKBONE = UniGeoSettings().backbone
CUDA_PREFIX = "cuda-"  # these rows are sized for a GPU, and run only on request

# name -> the function that builds the case, and its arguments
CASES: dict[str, tuple[Any, ...]] = {
    "env": ("envs:build_env_case",),
    "vector-env": ("envs:build_vector_env_case",),
    "pixels": ("envs:build_pixels_case",),
    "render": ("envs:build_render_case",),
    "make": ("envs:build_make_case",),
    "ppo": ("agents:build_ppo_case",),
    "ppo-paper": ("agents:build_paper_ppo_case",),
    "evaluation": ("agents:build_evaluation_case",),
    "external-policy": ("external:build_external_policy_case",),
    "pretraining": ("agents:build_pretraining_case",),
    "belief-10": ("agents:build_belief_case", 10),
    "belief-25": ("agents:build_belief_case", 25),
    "blind-10": ("commands:build_solver_case", 10),
    "blind-25": ("commands:build_solver_case", 25),
    "10x-envs": ("envs:build_env_scaling_case",),
    "10x-episodes": ("agents:build_episode_scaling_case",),
    "10x-scenes": ("agents:build_scene_scaling_case",),
    "clip": ("encoders:build_clip_case",),
    "piis-step": ("encoders:build_piis_step_case",),
    "piis-index": ("encoders:build_piis_index_case",),
    "piis-query": ("encoders:build_piis_query_case",),
    **{
        f"piis-module-{v}{px}": ("encoders:build_piis_module_case", v, px)
        for v in "cn"
        for px in (64, 384)
    },
    "ranking-drone": ("encoders:build_ranking_case", 37_855, 951),
    "ranking-satellite": ("encoders:build_ranking_case", 701, 51_355),
    **{
        f"unigeo-{name}": (f"unigeo:build_{name}_case",)
        for name in ("step", "index", "query", "verify")
    },
    "import": ("commands:build_startup_case", "-c", "import agl_env"),
    "help": ("commands:build_startup_case", "-m", "agl_experiments", "--help"),
    "navigator-step": ("locate:build_navigator_case",),
    "locate-start": ("locate:build_cold_start_case",),
    "locate-exhaustive": ("locate:build_exhaustive_case",),
    "dense-pairs": ("locate:build_pairs_case",),
    "sweep": ("commands:build_sweep_case",),
    "report": ("commands:build_report_case",),
    "cuda-ppo": ("agents:build_stacked_ppo_case", 1),
    "cuda-ppo-batch": ("agents:build_stacked_ppo_case", 75),
    "cuda-ppo-paper": ("agents:build_paper_ppo_case",),
    "cuda-evaluation": ("agents:build_evaluation_case",),
    "cuda-vector-env": ("envs:build_torch_env_case", 1 << 21),
    "cuda-run": ("commands:build_command_case", False, "run", "--agent", "dyncur"),
    "cuda-belief-run": ("commands:build_command_case", False, "run", "--agent", "belief"),
    "cuda-ablation": ("commands:build_command_case", True, "sweep", "reward-ablation"),
    "cuda-paper-run": ("commands:build_paper_run_case",),
}


def measure_rate(work: Work, device: torch.device) -> float:
    """Return the size of one call of `work` per second."""
    start_time = time.perf_counter()
    count = work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return count / (time.perf_counter() - start_time)


def measure_case(case: Case, repeats: int, device: torch.device) -> dict[str, Any]:
    """Return the result columns of `case`."""
    workloads = [work for work in (case.ours, case.baseline) if work]
    # Alternating exposes both to the same machine load. The first repeat is a warm-up.
    repeat_count = 1 if case.is_cold else 1 + repeats
    rates = [[measure_rate(work, device) for work in workloads] for _ in range(repeat_count)]
    ours, *baseline = map(median, zip(*rates[1:] or rates, strict=True))
    row = {"seconds": 1 / ours} if case.unit == "s" else {"unit": case.unit, "rate": ours}
    for rate in baseline:
        row |= {"beside": case.beside, "baseline_rate": rate, "ratio": ours / rate}
    return row | case.get_details()


def select_cases(prefixes: Sequence[str]) -> list[str]:
    """Return the rows with these names or prefixes; by default all but the `cuda` rows."""
    selected = [] if prefixes else [name for name in CASES if not name.startswith(CUDA_PREFIX)]
    for prefix in prefixes:
        names = [prefix] if prefix in CASES else [n for n in CASES if n.startswith(f"{prefix}-")]
        if not names:
            raise build_name_error("benchmark", prefix, CASES)
        selected += names
    return selected


@contextmanager
def _isolate_benchmark(cache_directory: Path) -> Iterator[None]:
    """Use a temporary feature cache, and silence the per-trial messages of a sweep."""
    user_cache = os.environ.get("AGL_CACHE")
    os.environ["AGL_CACHE"], log.disabled = str(cache_directory), True
    try:
        yield
    finally:
        log.disabled = False
        del os.environ["AGL_CACHE"]
        if user_cache is not None:
            os.environ["AGL_CACHE"] = user_cache


def run_benchmarks(
    config: Config,
    only: Sequence[str] = (),
    repeats: int = 5,
    device: str = "auto",
    backbone: str = DEFAULT_BACKBONE,
) -> Iterator[dict[str, Any]]:
    """Yield one result row per benchmark. The arguments are the flags of `agl bench`.

    Without `only`, a benchmark that lacks an extra or a model is skipped with a warning.
    """
    target, names = select_device(device), select_cases(only)
    hardware = torch.cuda.get_device_name(target) if target.type == "cuda" else platform.machine()
    machine = {
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "bf16": has_fast_bf16(target),
    }
    with TemporaryDirectory() as scratch:
        for name in names:
            setup = Setup(config, target, Path(mkdtemp(dir=scratch)), backbone)
            builder, *arguments = CASES[name]
            try:
                with _isolate_benchmark(Path(scratch, "cache")):
                    build_case = resolve_name(f"{__package__}.{builder}")
                    row = measure_case(build_case(setup, *arguments), repeats, target)
            except AGLError as error:
                if only:
                    raise
                log.warning("skipped %s: %s", name, error)
                continue
            torch.cuda.empty_cache()  # a later row may start a process of its own
            yield {"what": name} | row | machine
