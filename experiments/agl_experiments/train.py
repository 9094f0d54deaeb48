"""Train a batch of trials: fit the matcher, embed the scenes, fit the agents, store the weights."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from agl_agents.agent import Learner, Training
from agl_env import interfaces, store
from agl_env.core.blind_optimum import get_blind_optimum
from agl_env.core.feature_tables import FeatureTables
from agl_env.core.simulator import SearchSimulator
from agl_env.data.augmentation import augment_scenes, create_validation_views
from agl_env.data.leakage.provenance import record_training_scenes
from agl_env.data.scene import Scene
from agl_env.data.splits import subsample_items
from agl_env.errors import AGLError
from agl_env.training.devices import select_device
from agl_env.training.stage import ScalarLogger, TrainingStage
from agl_env.training.weights import save_weights
from agl_experiments import memory
from agl_experiments.artifacts import agent_loading, run_job, training_log
from agl_experiments.artifacts.output_directory import AGENT_FILE, JOB_FILE, MATCHER_FILE
from agl_experiments.config import EXECUTION_KEYS, Config, plugin_specs
from agl_experiments.inputs import RunInputs, compute_scene_digests, split_scenes

log = logging.getLogger("agl")

MAX_TRAINING_VIEWS = 16_000  # a pool of this size needs no further augmentation
FEATURE_OBSERVATIONS = ("patch", "cue", "match")
MATCHER_STAGE, AGENT_STAGE = "matcher", "train"  # stored: they seed generators and name checkpoints
# The settings that each stage that trials share may depend on.
MATCHER_KEYS = frozenset(
    {"seed", "data", "gap", "perturbation", "grid", "cue", "views"}
    | {"encoder", "goal_encoder", "matcher", "matcher_steps"}
)
PRETRAINING_KEYS = frozenset(Config.model_fields) - {
    "agent",
    "ppo",
    "reward",
    "options",
    "eval",
    *EXECUTION_KEYS,
}
# The plugin types whose options each of those stages may depend on.
MATCHER_OPTION_TYPES = plugin_specs.FEATURE_TYPES
PRETRAINING_OPTION_TYPES = MATCHER_OPTION_TYPES | {"agent", "sequence_model"}


@dataclass(frozen=True)
class Trial:
    """One run: its settings, with absolute paths, its output directory, and further loggers."""

    config: Config
    directory: Path
    loggers: tuple[ScalarLogger, ...] = field(default=(), kw_only=True)


def train_batch(
    trials: Sequence[Trial], inputs: RunInputs, shared_directory: Path | None
) -> list[Exception | None]:
    """Train trials together, from their checkpoints if any, and store the weights of each.

    Args:
        trials: Trials with equal batch keys, whose directories are locked.
        inputs: Their inputs.
        shared_directory: Holds the checkpoints of stages that are equal across trials, so that each
            runs once. With None, each trial runs its own.

    Returns:
        For each trial, the exception that stopped only that trial, or None.

    Raises:
        AGLError: A step that is common to all trials failed.
    """
    with ExitStack() as stack:
        return _BatchTrainer(trials, inputs, shared_directory, stack).train()


class _BatchTrainer:
    def __init__(
        self,
        trials: Sequence[Trial],
        inputs: RunInputs,
        shared_directory: Path | None,
        stack: ExitStack,
    ) -> None:
        self.trials, self.inputs, self.shared_directory = trials, inputs, shared_directory
        self.config = config = trials[0].config  # for the settings that are equal in a batch
        self.device = select_device(config.device)
        TrainingStage(MATCHER_STAGE, config.seed).reseed()
        self.extractor = agent_loading.build_run_extractor(config, inputs.preprocessing_version)
        self.plugin_digests = interfaces.get_training_digests(*self.extractor.plugins)
        self.stages = [
            TrainingStage(
                AGENT_STAGE,
                trial.config.seed,
                self.device,
                trial.directory,
                _join_loggers(
                    stack.enter_context(training_log.open_event_log(trial.directory)),
                    *trial.loggers,
                ),
                cuda_graphs=config.cuda_graphs,
            )
            for trial in trials
        ]

    def train(self) -> list[Exception | None]:
        with memory.explain_out_of_memory(self.config, "feature extraction", memory.FEATURE_KEYS):
            self.extractor.to(self.device)
            self._fit_matcher()
        errors: list[Exception | None] = [None] * len(self.trials)
        val_reference = None
        if learner_class := agent_loading.get_learner_class(self.config.agent):
            errors, val_reference = self._fit_agents(learner_class)
        summary = {
            training_log.VAL_KEY: val_reference,
            training_log.TRAINED_ON_KEY: sorted(
                self.plugin_digests | record_training_scenes(self.inputs.train)
            ),
        }
        for trial, error in zip(self.trials, errors, strict=True):
            if error is None:
                training_log.write_training_summary(trial.directory, **summary)
        return errors

    def _fit_matcher(self) -> None:
        matcher, train, val = self.extractor.matcher, self.inputs.train, self.inputs.val
        if not interfaces.is_trainable(matcher):
            return
        if not isinstance(matcher, nn.Module):
            raise AGLError("a matcher with fit() must be a torch module, so that runs can store it")
        if not interfaces.is_frozen(matcher):
            log.info("fitting the %s matcher on %d scenes", self.config.matcher, len(train))
        stage = self._get_shared_stages(MATCHER_KEYS, MATCHER_OPTION_TYPES)[0].with_name(
            MATCHER_STAGE
        )
        matcher.fit(train, val, self.config.cue, stage)
        for trial in self.trials:
            save_weights(matcher.eval(), trial.directory / MATCHER_FILE)

    def _fit_agents(
        self, learner_class: type[Learner]
    ) -> tuple[list[Exception | None], dict[str, Any]]:
        """Return each trial's error, and the blind optimum on val for the learning curves."""
        config, trials = self.config, self.trials
        subject = config.agent if len(trials) == 1 else f"{len(trials)} trials as one batch"
        log.info("training %s on %d scenes, on %s", subject, len(self.inputs.train), self.device)
        with memory.explain_out_of_memory(config, "feature extraction", memory.FEATURE_KEYS):
            train, val, *variants = self._build_simulators()
        example = train.get_observation(train.sample_state(np.random.default_rng(0), 1))
        sizes = {key: x.shape[-1] for key, x in example.items() if key in FEATURE_OBSERVATIONS}
        metadata = {agent_loading.SIZES_KEY: sizes, agent_loading.SPACES_KEY: train.tables.spaces}
        shared_stages = self._get_shared_stages(PRETRAINING_KEYS, PRETRAINING_OPTION_TYPES)
        trainings = [
            Training(train, val, stage, shared, variants)
            for stage, shared in zip(self.stages, shared_stages, strict=True)
        ]
        memory_keys = memory.list_training_keys(config)
        with memory.explain_out_of_memory(config, "training", memory_keys):
            agents = []
            for trial, stage in zip(trials, self.stages, strict=True):
                stage.reseed()
                agents.append(agent_loading.build_learner(trial.config, sizes).to(self.device))
            errors = list(learner_class.fit_batch(agents, trainings))
        for index, (trial, agent) in enumerate(zip(trials, agents, strict=True)):
            if errors[index] is None:
                save_weights(agent, trial.directory / AGENT_FILE, **metadata)
            elif isinstance(errors[index], torch.OutOfMemoryError):
                errors[index] = memory.build_memory_error(trial.config, "training", memory_keys)
        optimum = get_blind_optimum(config.grid, val.budget, val.task_spec.prior, val.stop_action)
        return errors, {"blind_sr": optimum.sr, "blind_exact": optimum.exact}

    def _build_simulators(self) -> list[SearchSimulator]:
        """Return the simulators for training, for validation, and of `Training.variants`."""
        config, train, val = self.config, self.inputs.train, self.inputs.val
        cycles = config.view_gaps, config.view_perturbations, config.view_cues

        def build_tables(views: Sequence[Scene], grid: int) -> FeatureTables:
            return FeatureTables(views, grid, config.cue, self.extractor).to(self.device)

        def build_train_simulator(tables: FeatureTables, budget: int | None) -> SearchSimulator:
            return SearchSimulator(tables, config.train_protocol, budget, config.stop_action)

        view_count = max(1, min(config.views, MAX_TRAINING_VIEWS // len(train)))
        tables = build_tables(augment_scenes(train, view_count, config.cue, *cycles), config.grid)
        val_views = create_validation_views(val, config.cue, *cycles, max_count=view_count)
        val_tables = build_tables(val_views, config.grid)
        simulators = [
            build_train_simulator(tables, config.budget),
            SearchSimulator(val_tables, config.protocol, config.budget, config.stop_action),
        ]
        for budget in sorted(set(config.train_budgets) - {simulators[0].budget}):
            simulators.append(build_train_simulator(tables, budget))
        for grid in sorted(set(config.train_grids) - {config.grid}):
            # A view has K^4 pairs of a cue and a patch; each grid gets at most the run's total.
            count = math.ceil(len(tables.scenes) * min(1, config.grid / grid) ** 4)
            scenes = split_scenes(config.model_copy(update={"grid": grid}))[0]
            scenes = subsample_items(scenes, count)
            views = augment_scenes(scenes, max(1, count // len(scenes)), config.cue, *cycles)
            simulators.append(build_train_simulator(build_tables(views, grid), None))
        return simulators

    def _get_shared_stages(
        self, keys: Collection[str], option_types: Collection[str]
    ) -> list[TrainingStage]:
        """Return each trial's stage for work that depends only on these settings and options.

        Trials that agree on those settings get one object, which logs to all of them.
        """
        if self.shared_directory is None:
            return self.stages
        names = [self._compute_stage_key(trial, keys, option_types) for trial in self.trials]
        members: dict[str, list[TrainingStage]] = {}
        for name, stage in zip(names, self.stages, strict=True):
            members.setdefault(name, []).append(stage)
        shared = {
            name: _merge_stages(stages, self.shared_directory / name)
            for name, stages in members.items()
        }
        return [shared[name] for name in names]

    def _compute_stage_key(
        self, trial: Trial, keys: Collection[str], option_types: Collection[str]
    ) -> str:
        job = store.read_json(trial.directory / JOB_FILE)
        settings = {key: value for key, value in job.items() if key in keys}
        if run_job.INPUTS_KEY not in job:
            # The first release started this trial, and its checkpoints rely on that key's weights.
            return store.compute_digest(_convert_lists(settings), *self._release_scene_digests)
        del settings["data"]  # a path; its content follows
        settings["options"] = plugin_specs.select_options(trial.config, option_types)
        inputs = dict(job[run_job.INPUTS_KEY])
        sources = inputs.pop(run_job.SOURCES_KEY).items()
        used_sources = {key: digest for key, digest in sources if not key.startswith("reward")}
        return store.compute_digest(settings, inputs, used_sources, job[run_job.VERSION_KEY])

    @cached_property
    def _release_scene_digests(self) -> tuple[list[str], list[str]]:
        train_digests = sorted(self.plugin_digests.union(compute_scene_digests(self.inputs.train)))
        return train_digests, compute_scene_digests(self.inputs.val)


def _join_loggers(*loggers: ScalarLogger) -> ScalarLogger:
    def log_to_each(name: str, step: int, scalars: Mapping[str, float]) -> None:
        for logger in loggers:
            logger(name, step, scalars)

    return log_to_each


def _merge_stages(stages: Sequence[TrainingStage], directory: Path) -> TrainingStage:
    logger = _join_loggers(*(stage.logger for stage in stages if stage.logger))
    return replace(stages[0], checkpoint_directory=directory, logger=logger)


def _convert_lists(value: Any) -> Any:
    """Convert JSON lists back to the tuples of `Config`, whose `repr` the release digested."""
    if isinstance(value, dict):
        return {key: _convert_lists(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value
