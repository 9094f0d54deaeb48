"""Build an agent, with its feature extractor, from a run directory or from its name."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agl_agents.agent import Agent, Learner
from agl_encoders.pretrained import runs
from agl_encoders.pretrained.runs import (
    PRETRAINED,
    get_pretrained_directory,
    is_hub_source,
    resolve_run_directory,
)
from agl_encoders.versions import PREPROCESSING_VERSION, set_preprocessing_version
from agl_env import interfaces, plugins, store
from agl_env.errors import AGLError
from agl_env.features.extractor import FeatureExtractor
from agl_env.interfaces import Encoder, Matcher
from agl_env.training.devices import select_device
from agl_env.training.weights import load_weights
from agl_env.utils.object_specs import get_display_name
from agl_experiments.artifacts import trust
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.artifacts.output_directory import (
    AGENT_FILE,
    CONFIG_FILE,
    MATCHER_FILE,
    TRAINING_FILE,
)
from agl_experiments.artifacts.run_job import (
    read_preprocessing_version,
)
from agl_experiments.artifacts.training_log import TRAINED_ON_KEY
from agl_experiments.config import NO_MATCHER, Config, flatten_tables, plugin_specs
from agl_experiments.config.env_ids import IMAGE_KEYS
from agl_experiments.config.plugin_specs import get_options

SIZES_KEY, SPACES_KEY = "sizes", "spaces"  # stored in the metadata of AGENT_FILE

_frozen_flags: dict[str, bool] = {}  # by spec and options, so that a sweep builds a matcher once


def get_learner_class(agent: str) -> type[Learner] | None:
    """Return the class that the spec `agent` names, or None if that agent does not train."""
    plugin = plugins.resolve_plugin("agent", agent)[0]
    return plugin if isinstance(plugin, type) and issubclass(plugin, Learner) else None


def has_trainable_matcher(config: Config) -> bool:
    """Return whether a run of `config` calls its matcher's `fit`, and stores its weights."""
    if config.matcher == NO_MATCHER:
        return False
    return interfaces.is_trainable(plugins.resolve_plugin("matcher", config.matcher)[0])


def has_seeded_matcher(config: Config) -> bool:
    """Return whether the matcher's weights depend on the seed: it is trainable and not frozen."""
    if not has_trainable_matcher(config):
        return False
    key = store.compute_digest(config.matcher, get_options(config, "matcher", config.matcher))
    if key not in _frozen_flags:
        _frozen_flags[key] = interfaces.is_frozen(_build_matcher(config, is_stored=False))
    return not _frozen_flags[key]


def build_run_extractor(
    config: Config, preprocessing_version: int = PREPROCESSING_VERSION, *, is_stored: bool = False
) -> FeatureExtractor:
    """Build the encoders and the matcher of `config`.

    Args:
        config: The run's settings.
        preprocessing_version: The version that the run started with.
        is_stored: Whether the matcher's weights will be loaded from the run's directory.
    """
    encoder = build_encoder(config, config.encoder)
    has_goal_encoder = config.goal_encoder not in (None, config.encoder)
    goal_encoder = build_encoder(config, str(config.goal_encoder)) if has_goal_encoder else encoder
    matcher = None if config.matcher == NO_MATCHER else _build_matcher(config, is_stored)
    extractor = FeatureExtractor.build_feature_extractor(encoder, goal_encoder, matcher)
    set_preprocessing_version(extractor.plugins, preprocessing_version)
    return extractor


def build_encoder(config: Config, spec: str) -> Encoder:
    """Build the encoder `spec` with its options in `config`, which then enter its cache keys."""
    options = get_options(config, "encoder", spec)
    encoder = plugins.build_plugin("encoder", spec, **options)
    interfaces.set_cache_salt(encoder, sorted(options.items()))
    return encoder


def _build_matcher(config: Config, is_stored: bool) -> Matcher:
    spec: Any = config.matcher
    matcher_class, arguments = plugins.resolve_plugin("matcher", spec)[0], {}
    if isinstance(matcher_class, type):
        if is_stored and interfaces.is_self_contained(matcher_class):
            spec = matcher_class  # drops the spec's argument, a path that may no longer exist
        parameters = plugins.get_signature(matcher_class).parameters
        offered = {"steps": config.matcher_steps, "views": config.views}
        arguments = {name: value for name, value in offered.items() if name in parameters}
    arguments |= get_options(config, "matcher", config.matcher)
    matcher = plugins.build_plugin("matcher", spec, **arguments)
    inputs = ("matcher", "encoder") if interfaces.is_encoder_consumer(matcher) else ("matcher",)
    interfaces.set_cache_salt(matcher, plugin_specs.select_options(config, inputs))
    return matcher


def build_learner(config: Config, sizes: Mapping[str, int]) -> Learner:
    """Build the untrained agent of `config`, with its options, for these observation widths."""
    options = get_options(config, "agent", config.agent)
    return plugins.build_plugin("agent", config.agent, config, sizes, **options)


def find_run_directory(source: object) -> Path | None:
    """Return the directory of the run that `source` names, or None if it names none.

    Raises:
        AGLError: `source` is a Hub repository that cannot be downloaded or holds no run.
    """
    if not isinstance(source, str | Path):
        return None
    directory = resolve_run_directory(source)
    if (directory / CONFIG_FILE).is_file():
        return directory
    if is_hub_source(source):
        raise AGLError(f"{source} has no {CONFIG_FILE}; upload the output of `agl package`")
    return get_pretrained_directory() if source == PRETRAINED else None


def load_agent(
    source: str | Path | Agent | type,
    device: str = "auto",
    *,
    trust_code: bool = False,
    **settings: Any,
) -> LoadedAgent:
    """Load a trained agent, or build one that needs no training.

    Args:
        source: A run directory, "pretrained" or "hf://OWNER/REPO"; or an agent that needs no
            training, as a spec, a class or an object.
        device: auto, cpu, cuda or cuda:N.
        trust_code: Import any `module:attribute` plugin that the run's config names.
        **settings: `Config` keys for an agent that needs no training. For a run, all but
            `scene_size` and `bands` must equal its own, and the plugins that they name are trusted.
            A plugin may be a class or an object.

    Raises:
        AGLError: `source` is neither a finished run nor such an agent, or the run names untrusted
            code.
    """
    torch_device, settings = select_device(device), plugin_specs.convert_plugins(settings)
    if directory := find_run_directory(source):
        data_settings = {key: settings.pop(key) for key in settings.keys() & IMAGE_KEYS}
        config = Config.load(directory / CONFIG_FILE, **data_settings)
        requested = Config.load(directory / CONFIG_FILE, **data_settings, **settings)
        if keys := [key for key in settings if getattr(config, key) != getattr(requested, key)]:
            raise AGLError(f"{source} is a run, which has its own {', '.join(keys)}; omit that")
        named_specs = list(flatten_tables(settings).values())
        restriction: AbstractContextManager[None] = nullcontext()
        if not trust_code:
            specs = plugin_specs.list_model_specs(config)
            restriction = trust.restrict_stored_plugins(directory, specs, named_specs)
        with restriction:
            extractor = load_run_extractor(directory, config)
            agent = load_trained_agent(directory, config, extractor, torch_device)
        agent.is_trusted = trust_code
        if is_hub_source(source) or directory == runs.PRETRAINED_DIRECTORY:
            agent.name = str(source) if is_hub_source(source) else PRETRAINED
        return agent
    if isinstance(source, Path) or (isinstance(source, str) and "/" in source):
        raise AGLError(f"{source} has no {CONFIG_FILE}; give the --out directory of `agl run`")
    if isinstance(source, type):
        source = plugin_specs.convert_plugin("agent", source)
    if isinstance(source, str) and get_learner_class(source):
        raise AGLError(
            f"{get_display_name(source)} has to be trained; run `agl run --agent "
            f"{source}` and give its directory"
        )
    config = Config.load(
        agent=source if isinstance(source, str) else type(source).__name__, **settings
    )
    plugin_specs.check_option_names(config)
    agent = _build_agent(source, config, build_run_extractor(config), torch_device)
    agent.trained_on |= interfaces.get_training_digests(*agent.extractor.plugins)
    return agent


def load_run_extractor(directory: Path, config: Config) -> FeatureExtractor:
    """Build the feature extractor of a run, with its trained matcher.

    Raises:
        AGLError: The run has not finished training, or its weights are damaged.
    """
    if not (directory / TRAINING_FILE).exists():  # the last file that training writes
        raise AGLError(
            f"{directory} has not finished training; resume it: "
            f"agl run {directory / CONFIG_FILE} --out {directory}"
        )
    extractor = build_run_extractor(config, read_preprocessing_version(directory), is_stored=True)
    if isinstance(extractor.matcher, nn.Module) and has_trainable_matcher(config):
        load_weights(extractor.matcher.eval(), directory / MATCHER_FILE)
    return extractor


def load_trained_agent(
    directory: Path, config: Config, extractor: FeatureExtractor, device: torch.device
) -> LoadedAgent:
    """Load the agent of a run whose `extractor` is already loaded, as trials of a batch share it.

    Raises:
        AGLError: A stored file is damaged or of a newer format.
    """
    trained_on = frozenset(store.read_json(directory / TRAINING_FILE)[TRAINED_ON_KEY])
    version = read_preprocessing_version(directory)
    if get_learner_class(config.agent) is None:
        agent = _build_agent(config.agent, config, extractor, device)
    else:
        metadata = store.read_metadata(directory / AGENT_FILE)
        learner = build_learner(config, metadata[SIZES_KEY])
        load_weights(learner, directory / AGENT_FILE)
        agent = LoadedAgent(learner.eval(), config, extractor, device, tuple(metadata[SPACES_KEY]))
    agent.trained_on |= trained_on
    agent.preprocessing_version, agent.directory = version, directory
    return agent


def _build_agent(
    spec: Any, config: Config, extractor: FeatureExtractor, device: torch.device
) -> LoadedAgent:
    """Build an agent that this suite does not train. A user's may have been trained elsewhere."""
    agent = plugins.build_plugin("agent", spec, **get_options(config, "agent", config.agent))
    if not isinstance(agent, Agent):
        raise AGLError(
            f"{get_display_name(config.agent)} is not an agent; it needs reset(observations, game) "
            "and act(observations)"
        )
    is_built_in = type(agent).__module__.partition(".")[0] == "agl_agents"
    is_untrained = is_built_in and not isinstance(agent, Learner)
    return LoadedAgent(
        agent,
        config,
        extractor,
        device,
        trained_on=interfaces.get_training_digests(agent),
        is_training_known=is_untrained or interfaces.is_scene_trained(agent),
    )
