"""`agl calibrate`: fit a run's `confidence` on val scenes, and measure it on any split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl_env.core.feature_tables import load_scenes
from agl_env.data.scene import Scene, require_pixels
from agl_env.errors import AGLError, check_integer
from agl_experiments.artifacts.agent_loading import load_agent
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.artifacts.output_directory import CONFIG_FILE
from agl_experiments.evaluation_plan import open_run_dataset
from agl_experiments.locate import estimation
from agl_experiments.locate.calibration import fit_calibration, write_calibration
from agl_experiments.locate.trials import Outcome, run_trials, summarize_outcomes

FIT_SEED, MEASURE_SEED = 0, 1  # a measurement on val draws other searches than the fit did
MIN_TRIAL_COUNT, MAX_TRIAL_COUNT = 8, 100_000
POOLED_NAME = "all"


def calibrate_run(
    run: str | Path,
    data: Sequence[str] = (),
    *,
    trial_count: int = 200,
    cue: str | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> dict[str, float]:
    """Fit the run's calibration on searches of val scenes, store it in the run, and return it.

    Args:
        run: A run directory.
        data: Datasets. Default: the run's.
        trial_count: Searches on each dataset.
        cue: The kind of cue. Default: the run's.
        device: auto, cpu, cuda or cuda:N.
        trust_code: Import any `module:attribute` plugin that the run's config names.

    Raises:
        AGLError: `run` is not a run that can locate, or a dataset has under two val scenes.
    """
    if not Path(run, CONFIG_FILE).is_file():
        raise AGLError(f"{run} is not a run directory to store a calibration in; use --measure")
    model = load_agent(run, device, trust_code=trust_code)
    kind, default = cue or model.config.cue, estimation.get_default_calibration(model)
    datasets = _load_datasets(model, data, "val", kind, trial_count)
    examples = [
        example
        for _, scenes in datasets
        for outcome in run_trials(model, scenes, kind, trial_count, FIT_SEED, default)
        for example in outcome.examples
    ]
    calibration = fit_calibration(examples, default)
    names = [name for name, _ in datasets]
    write_calibration(Path(run), calibration, data=names, cue=kind, trials=trial_count)
    return dict(calibration.weights)


def measure_calibration(
    source: str | Path,
    split: str,
    data: Sequence[str] = (),
    *,
    trial_count: int = 200,
    cue: str | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Return a row of `summarize_outcomes` for each dataset, and for several also a pooled one.

    `source` is anything that `load_agent` takes. The other arguments are `calibrate_run`'s.
    """
    model = load_agent(source, device, trust_code=trust_code)
    kind, calibration = cue or model.config.cue, estimation.load_calibration(model)
    groups: list[tuple[str, list[Outcome]]] = [
        (name, run_trials(model, scenes, kind, trial_count, MEASURE_SEED, calibration))
        for name, scenes in _load_datasets(model, data, split, kind, trial_count)
    ]
    if len(groups) > 1:
        groups.append((POOLED_NAME, [each for _, outcomes in groups for each in outcomes]))
    return [{"data": name, **summarize_outcomes(outcomes)} for name, outcomes in groups]


def _load_datasets(
    model: LoadedAgent, data: Sequence[str], split: str, kind: str, count: int
) -> list[tuple[str, list[Scene]]]:
    check_integer("trials", count, MIN_TRIAL_COUNT, MAX_TRIAL_COUNT)
    if not data:
        model.check_default_data()
    datasets = []
    for spec in data or model.default_data:
        dataset = open_run_dataset(model.config, spec)
        scenes = load_scenes(dataset, split, model.config.grid, kind)
        if len(scenes) < 2:
            raise AGLError(
                f"{dataset.name} has {len(scenes)} {split} scenes, but a cue of another scene "
                "needs two or more; give other --data"
            )
        require_pixels(scenes, "agl calibrate")
        datasets.append((dataset.name, scenes))
    return datasets
