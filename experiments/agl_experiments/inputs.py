"""The inputs of a run: its scenes, its evaluation cases, and digests that detect changes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from agl_agents.settings import AgentSettings
from agl_env import interfaces, plugins, store
from agl_env.core.feature_tables import load_scenes
from agl_env.core.task_weights import compute_protocol_digest
from agl_env.core.tasks import resolve_budget, resolve_distances
from agl_env.data.augmentation import check_view_kinds
from agl_env.data.leakage.provenance import compute_source_digests
from agl_env.data.scene import Scene
from agl_env.data.splits import select_train_and_val
from agl_env.errors import AGLError
from agl_env.features.extractor import FeatureExtractor
from agl_env.utils.arguments import validate_arguments
from agl_experiments.artifacts import run_job
from agl_experiments.artifacts.agent_loading import (
    build_run_extractor,
    get_learner_class,
    has_trainable_matcher,
)
from agl_experiments.config import (
    NO_MATCHER,
    Config,
    EvaluationSettings,
    plugin_specs,
    resolve_paths,
)
from agl_experiments.evaluation_plan import (
    EvaluationCase,
    build_cue_extractor,
    check_stop_actions,
    compute_content_digests,
    open_run_dataset,
    plan_evaluation,
)

TASK_KEYS = {"grid", "stop_action", "train_budgets", "train_grids"}
# The keys in which runs with equal inputs may differ.
PER_TRIAL_KEYS = {*AgentSettings.model_fields, "agent", "seed"} - TASK_KEYS
PRECISION_SUFFIX = re.compile("-(bf16|fp32)")


@dataclass(frozen=True)
class RunInputs:
    """Validated inputs, which all runs with one `compute_input_key` share.

    Attributes:
        train: The pooled training scenes; empty if the run trains nothing.
        val: The pooled validation scenes; empty likewise.
        cases: The evaluation cases.
        preprocessing_version: The preprocessing version of the encoders.
        imagery_digest: A digest of the source images of `train`.
        training_digests: Digests of `train`, `val` and the frozen models, under their stored keys.
        evaluation_digest: The result of `compute_evaluation_digest`.
    """

    train: Sequence[Scene]
    val: Sequence[Scene]
    cases: Sequence[EvaluationCase]
    preprocessing_version: int
    imagery_digest: str
    training_digests: dict[str, str]
    evaluation_digest: str

    def build_job(self, config: Config) -> dict[str, Any]:
        """Return the content of the job file for a run of `config` on these inputs."""
        sources = _compute_source_digests(config) if self.train else {}
        return {
            run_job.COMMAND_KEY: "run",
            **run_job.dump_settings(config),
            run_job.IMAGERY_KEY: self.imagery_digest,
            run_job.VERSION_KEY: self.preprocessing_version,
            run_job.INPUTS_KEY: {**self.training_digests, run_job.SOURCES_KEY: sources},
        }

    def compute_result_digest(self, config: Config) -> str:
        """Digest all that the results of a run of `config` depend on, besides its weights."""
        agent_source = plugins.compute_plugin_digest("agent", config.agent)
        return store.compute_digest(self.evaluation_digest, agent_source)


def compute_input_key(config: Config) -> str:
    """Return a key that is equal for configs with equal `load_inputs` results."""
    is_learner = get_learner_class(config.agent) is not None
    options = plugin_specs.select_options(config, plugin_specs.FEATURE_TYPES)
    return store.compute_digest(config.model_dump(exclude=PER_TRIAL_KEYS), options, is_learner)


def resolve_config(config: Config) -> Config:
    """Return the config that a run stores, and check what `compute_input_key` does not cover.

    It has absolute paths, and none of the defaults that its agent cannot use.

    Raises:
        AGLError: The agent is unknown or cannot train with these settings, or an option is invalid.
    """
    config = resolve_paths(config)
    learner_class = get_learner_class(config.agent)
    if learner_class and config.agent not in plugins.BUILT_IN["agent"]:  # those have agents.toml
        config = learner_class.resolve_defaults(config)
    plugin_specs.check_option_names(config)
    if learner_class:
        learner_class.check_settings(config, config.matcher != NO_MATCHER)
        _check_task_variants(config, learner_class.get_used_settings(config))
        check_stop_actions(learner_class, config, config.eval)
        _check_options(config, "sequence_model", config.history.model, 1)
    _check_options(config, "agent", config.agent, 2 if learner_class else 0)
    return config


def _check_task_variants(config: Config, used_keys: Collection[str]) -> None:
    for key in ("train_budgets", "train_grids"):
        if getattr(config, key) and key not in used_keys:
            raise AGLError(f"{key} applies to PPO agents, not to {config.agent}; remove it")
    for budget in config.train_budgets:
        resolve_budget(config.grid, budget)
    for grid in config.train_grids:
        resolve_distances(config.train_protocol, grid)


def _check_options(config: Config, plugin_type: str, spec: str, positional_count: int) -> None:
    """Check the options of a plugin that is built only after the features are extracted."""
    if options := plugin_specs.get_options(config, plugin_type, spec):
        plugin, spec_arguments = plugins.resolve_plugin(plugin_type, spec)
        try:
            if not isinstance(plugin, type):
                raise TypeError("it is an object, so it takes no options")
            validate_arguments(plugin, len(spec_arguments) + positional_count, options)
        except TypeError as error:
            raise AGLError(f"cannot build {plugin_type} {spec!r}: {error}") from None


def load_inputs(config: Config, preprocessing_version: int) -> RunInputs:
    """Open and validate the datasets and models of a run. Nothing is embedded or written.

    Args:
        config: The run's settings, with absolute paths.
        preprocessing_version: The version that the run started with.

    Raises:
        AGLError: A dataset or a model is unavailable, or the settings do not suit it.
    """
    resolve_distances(config.train_protocol, config.grid)
    resolve_distances(config.protocol, config.grid)
    resolve_budget(config.grid, config.budget)
    extractor = build_run_extractor(config, preprocessing_version)
    check_view_kinds(config.cue, config.view_cues)
    for cue in (config.cue, *config.view_cues):
        extractor.check_cue_kind(cue)
    is_learner = get_learner_class(config.agent) is not None
    train, val = split_scenes(config) if is_learner or has_trainable_matcher(config) else ([], [])
    spaces = extractor.get_embedding_spaces(train[0], config.cue) if is_learner else None
    for cue in config.view_cues if spaces else ():
        if extractor.get_embedding_spaces(train[0], cue) != spaces:
            raise AGLError(
                f"view_cues has {cue}, which the goal encoder embeds in another space than "
                f"{config.cue} cues; remove it, or use an encoder that aligns them"
            )
    cue_extractor = build_cue_extractor(config, config.eval, extractor, preprocessing_version)
    cases = plan_evaluation(config, config.eval, extractor, cue_extractor, spaces)
    # Sorted, so that renaming a file does not change them.
    training_digests = {
        run_job.TRAIN_KEY: store.compute_digest(sorted(compute_content_digests(train, config.cue))),
        run_job.VAL_KEY: store.compute_digest(sorted(compute_content_digests(val, config.cue))),
        run_job.MODELS_KEY: _compute_model_digest(extractor, train),
    }
    return RunInputs(
        train,
        val,
        cases,
        preprocessing_version,
        store.compute_digest(compute_scene_digests(train)),
        training_digests,
        compute_evaluation_digest(cases, config.eval, extractor, cue_extractor),
    )


def split_scenes(config: Config) -> tuple[list[Scene], list[Scene]]:
    """Return the training scenes and the validation scenes of all datasets of `config`.

    Raises:
        AGLError: No dataset has training scenes.
    """
    pooled_train: list[Scene] = []
    pooled_val: list[Scene] = []
    for spec in config.data:
        dataset = open_run_dataset(config, spec)
        train, val = (
            load_scenes(dataset, split, config.grid, config.cue, config.gap, config.perturbation)
            for split in ("train", "val")
        )
        train, val = select_train_and_val(train, val, config.train_scenes)
        pooled_train += train
        pooled_val += val
    if not pooled_train:
        raise AGLError(f"{', '.join(config.data)} has no training scenes; add a dataset that has")
    return pooled_train, pooled_val or pooled_train


def compute_scene_digests(scenes: Sequence[Scene]) -> list[str]:
    """Return the sorted digests of the source images of `scenes`."""
    return sorted({digest for scene in scenes for digest in compute_source_digests(scene)})


def compute_evaluation_digest(
    cases: Sequence[EvaluationCase],
    settings: EvaluationSettings,
    extractor: FeatureExtractor,
    cue_extractor: FeatureExtractor,
) -> str:
    """Digest the settings, scenes, frozen models and plugin code that an evaluation uses."""
    return store.compute_digest(
        settings.model_dump(exclude={"data", "goal_encoder"}),  # paths; their content follows
        [(case.data, case.split, case.scene_digest) for case in cases],
        [
            _compute_model_digest(extractor if case.cue == "aerial" else cue_extractor, case.scenes)
            for case in cases
        ],
        [compute_protocol_digest(each, case.grid) for case in cases for each in case.protocols],
        # The digest of a plugin object depends on its module alone, and not on its type.
        [
            plugins.compute_plugin_digest("encoder", plugin)
            for plugin in (*extractor.plugins, cue_extractor.goal_encoder)
        ],
    )


def _compute_model_digest(extractor: FeatureExtractor, scenes: Sequence[Scene]) -> str:
    """Digest the frozen weights that encode `scenes`, independently of the machine's precision.

    A fingerprint requires the model's files, so an unavailable model raises here. Imported features
    require no model.
    """
    if not any(scene.has_pixels for scene in scenes):
        return store.compute_digest()
    fingerprints = [
        PRECISION_SUFFIX.sub("", plugin.fingerprint)
        for plugin in extractor.plugins
        if plugin is not extractor.matcher or not interfaces.is_trainable(plugin)
    ]
    trained_on = sorted(interfaces.get_training_digests(*extractor.plugins))
    return store.compute_digest(fingerprints, trained_on)


def _compute_source_digests(config: Config) -> dict[str, str]:
    """Digest the source code of the user plugins that training runs, by config key."""
    specs = {"encoder": ("encoder", config.encoder)}
    if config.goal_encoder:
        specs["goal_encoder"] = "encoder", config.goal_encoder
    if config.matcher != NO_MATCHER:
        specs["matcher"] = "matcher", config.matcher
    if get_learner_class(config.agent):
        specs["agent"] = "agent", config.agent
        specs["sequence model"] = "sequence_model", config.history.model
        specs |= {f"reward {spec[1]}": spec for spec in plugin_specs.list_reward_specs(config)}
    digests = {key: plugins.compute_plugin_digest(*spec) for key, spec in specs.items()}
    if get_learner_class(config.agent):  # a digest of the weights, which covers files too
        for key in ("protocol", "train_protocol"):
            digests[key] = compute_protocol_digest(getattr(config, key), config.grid)
    return {key: digest for key, digest in digests.items() if digest}
