"""`agl eval`: evaluate agents over datasets, cues, grids, budgets, protocols and controls."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, runtime_checkable

from agl_agents.agent import Agent
from agl_agents.common.rollout import run_episodes_batch
from agl_env.core.feature_tables import FeatureTables
from agl_env.core.simulator import SearchSimulator
from agl_env.core.tasks import TaskList
from agl_env.data.datasets.catalog import make_spec_absolute
from agl_env.data.leakage.provenance import find_seen_scenes
from agl_env.data.leakage.scan import measure_border_fractions
from agl_env.errors import AGLError
from agl_env.features.extractor import FeatureExtractor
from agl_env.training.stage import TrainingStage
from agl_env.utils.progress import track_progress
from agl_experiments import memory, metrics
from agl_experiments.artifacts import run_job, trust
from agl_experiments.artifacts.agent_loading import find_run_directory, load_agent
from agl_experiments.artifacts.episode_recorder import EpisodeRecorder, ExampleRenderer
from agl_experiments.artifacts.evaluation_files import EvaluatedRow, Evaluation, write_evaluation
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.artifacts.output_directory import CONFIG_FILE, lock_output_directory
from agl_experiments.artifacts.results import ResultRow
from agl_experiments.config import (
    Config,
    EvaluationSettings,
    flatten_tables,
    plugin_specs,
    validate_settings,
)
from agl_experiments.config.env_ids import IMAGE_KEYS, expand_evaluation_ids
from agl_experiments.evaluation_plan import (
    EvaluationCase,
    build_cue_extractor,
    check_stop_actions,
    get_episode_limit,
    plan_evaluation,
)
from agl_experiments.inputs import compute_evaluation_digest

log = logging.getLogger("agl")

EVALUATION_STAGE = "evaluate"  # stored: it seeds the generator of stochastic agents
EXAMPLE_ROW_COUNT = 4  # result rows whose example episodes a report shows


@runtime_checkable
class TaskPreparer(Protocol):
    """The adapter of an external policy, which needs the simulator. It is evaluated alone."""

    def prepare_tasks(
        self, tables: FeatureTables, simulator: SearchSimulator, tasks: TaskList
    ) -> None:
        """Prepare to act on `tasks`, in order. `tables` are those of `simulator`, in NumPy."""


def evaluate(
    source: str | Path | Agent | LoadedAgent,
    out: str | Path | None = None,
    *,
    device: str = "auto",
    settings: dict[str, Any] | None = None,
    trust_code: bool = False,
    **options: Any,
) -> list[ResultRow]:
    """Evaluate a trained run, or an agent that needs no training.

    Args:
        source: An argument or a result of `load_agent`.
        out: A directory for the results, the routes and a report. None writes nothing.
        device: auto, cpu, cuda or cuda:N.
        settings: `Config` keys, such as encoder, matcher and seed, as in `load_agent`.
        trust_code: Import any `module:attribute` plugin that the run's config names.
        **options: The fields of `EvaluationSettings`.

    Returns:
        One row per combination of the lists in `options`, then their macro-averages.

    Raises:
        AGLError: An argument is invalid, the run names untrusted code, or `out` holds another job.
    """
    options, registered = expand_evaluation_ids(options)
    requested = validate_settings(EvaluationSettings, options)
    agent = _load_source(source, device, trust_code, settings or {}, registered, requested)
    check_stop_actions(type(agent.agent), agent.config, requested)
    if not requested.data and agent.default_data != agent.config.data:
        requested = requested.model_copy(update={"data": agent.default_data})
    cue_extractor = build_cue_extractor(
        agent.config, requested, agent.extractor, agent.preprocessing_version
    )
    cases = plan_evaluation(agent.config, requested, agent.extractor, cue_extractor, agent.spaces)
    if out is None:
        return evaluate_batch([agent], cases, requested, cue_extractor, 0)[0].collect_rows()

    from agl_experiments.report import write_report

    job = {
        run_job.COMMAND_KEY: "eval",
        "agent": run_job.dump_settings(agent.config),
        **requested.model_dump(mode="json"),
        "data": list(map(make_spec_absolute, requested.data)),
    }
    with lock_output_directory(Path(out), job):
        (evaluation,) = evaluate_batch([agent], cases, requested, cue_extractor, EXAMPLE_ROW_COUNT)
        digest = compute_evaluation_digest(cases, requested, agent.extractor, cue_extractor)
        write_evaluation(Path(out), evaluation, digest, requested.geojson)
        write_report([out], out)
    return evaluation.collect_rows()


def _load_source(
    source: str | Path | Agent | LoadedAgent,
    device: str,
    trust_code: bool,
    settings: dict[str, Any],
    registered: dict[str, Any],
    requested: EvaluationSettings,
) -> LoadedAgent:
    """Load the agent, and check that the stored inputs that `requested` selects are trusted.

    `registered` holds the arguments of environment IDs. A run keeps its own models.
    """
    image_settings = {key: x for key, x in (registered | settings).items() if key in IMAGE_KEYS}
    if isinstance(source, LoadedAgent):
        if keys := sorted(settings.keys() - IMAGE_KEYS):
            raise AGLError(f"{source.name} is loaded with its own {', '.join(keys)}; omit that")
        config = Config.load(**source.config.model_dump() | image_settings)
        agent = replace(source, config=config, is_trusted=source.is_trusted or trust_code)
        if not requested.data:
            agent.check_default_data()
        return agent
    if (directory := find_run_directory(source)) is None:
        return load_agent(source, device, **registered | settings)
    restriction: AbstractContextManager[None] = nullcontext()
    if not trust_code:  # all at once, so that one error lists every import
        config = Config.load(directory / CONFIG_FILE)
        specs = plugin_specs.list_model_specs(config)
        specs += plugin_specs.list_dataset_specs(() if requested.data else config.data)
        named_specs = [*flatten_tables(settings).values(), *requested.protocol]
        restriction = trust.restrict_stored_plugins(directory, specs, named_specs)
    with restriction:
        return load_agent(source, device, trust_code=True, **image_settings | settings)


def evaluate_batch(
    agents: Sequence[LoadedAgent],
    cases: Sequence[EvaluationCase],
    settings: EvaluationSettings,
    cue_extractor: FeatureExtractor,
    example_row_count: int,
) -> list[Evaluation]:
    """Evaluate agents together, building each feature table and task list once.

    Args:
        agents: One agent, or several with equal batch keys and one extractor.
        cases: The result of `plan_evaluation`.
        settings: The settings that `cases` were planned with.
        cue_extractor: The result of `build_cue_extractor`.
        example_row_count: The number of rows to record example episodes for.

    Returns:
        One evaluation per agent.
    """
    renderer, first = ExampleRenderer(), agents[0]
    evaluations = [Evaluation(EpisodeRecorder(example_row_count, renderer)) for _ in agents]
    for case in {case.data: case for case in cases}.values():
        if border_fraction := fmean(measure_border_fractions(case.scenes)):
            log.info("no-data borders cover %.1f%% of %s", 100 * border_fraction, case.data)
    with memory.explain_out_of_memory(first.config, "evaluation", memory.EVALUATION_KEYS):
        for case in cases:
            extractor = first.extractor if case.cue == "aerial" else cue_extractor
            tables = FeatureTables(case.scenes, case.grid, case.cue, extractor.to(first.device))
            _evaluate_case(agents, case, tables, settings, evaluations)
    return evaluations


def _evaluate_case(
    agents: Sequence[LoadedAgent],
    case: EvaluationCase,
    tables: FeatureTables,
    settings: EvaluationSettings,
    evaluations: Sequence[Evaluation],
) -> None:
    """Append the rows of `case` to each agent's evaluation."""
    seen_counts = {
        trained_on: len(find_seen_scenes(case.scenes, trained_on))
        for trained_on in {agent.trained_on for agent in agents}
    }
    for control in settings.control:
        host_tables = tables.apply_control(control)
        device_tables = host_tables.to(agents[0].device)
        combinations = list(product(case.protocols, case.budgets, case.stop_actions))
        for protocol, budget, stop_action in track_progress(combinations, f"evaluate {case.data}"):
            simulator = SearchSimulator(device_tables, protocol, budget, stop_action)
            episode_limit = get_episode_limit(settings, case.grid, budget)
            tasks = simulator.tasks.enumerate_tasks(episode_limit, settings.trials)
            TrainingStage(EVALUATION_STAGE, agents[0].config.seed).reseed()
            if isinstance(agents[0].agent, TaskPreparer):
                agents[0].agent.prepare_tasks(host_tables, simulator, tasks)
            batch = run_episodes_batch([agent.agent for agent in agents], simulator, tasks)
            for agent, episodes, evaluation in zip(agents, batch, evaluations, strict=True):
                row = {
                    "agent": agent.name,
                    "data": case.data,
                    "split": case.split,
                    "cue": case.cue,
                    "grid": case.grid,
                    "budget": budget,
                    "protocol": case.get_protocol_label(protocol),
                    "control": control,
                    "gap": case.gap,
                    "perturbation": case.perturbation,
                    "stop_action": stop_action,
                    "seed": agent.config.seed,
                    "scenes": len(case.scenes),
                    "seen_scenes": seen_counts[agent.trained_on]
                    or (0 if agent.is_training_known else None),
                    "sampled": tasks.sampled,
                    **metrics.compute_metrics(episodes, simulator.task_spec),
                }
                evaluated_row = EvaluatedRow(row, episodes, case.scenes, case.scene_digest)
                evaluation.evaluated_rows.append(evaluated_row)
                evaluation.recorder.record_row(row, agent.agent, simulator, tasks, episodes)
