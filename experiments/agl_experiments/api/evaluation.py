"""`evaluate_agent`: runs, agents and external policies, on datasets or on an environment."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from agl_agents.agent import Agent
from agl_env import interfaces
from agl_env.data.leakage.provenance import record_training_scenes
from agl_env.envs.registration import ENTRY_POINT
from agl_env.errors import AGLError, build_name_error
from agl_env.training.devices import select_device
from agl_env.utils.object_specs import register_object
from agl_experiments.api import wrapped_env
from agl_experiments.api.policies import ExternalPolicy, PolicyAgent, is_sb3_policy, load_sb3_policy
from agl_experiments.api.results import Results
from agl_experiments.artifacts.agent_loading import build_run_extractor
from agl_experiments.artifacts.loaded_agent import LoadedAgent
from agl_experiments.config import Config, EvaluationSettings, plugin_specs, validate_settings
from agl_experiments.config.env_ids import (
    IMAGE_KEYS,
    MODEL_KEYS,
    convert_env_arguments,
    expand_evaluation_ids,
    find_env_spec,
    format_protocol,
)
from agl_experiments.evaluate import evaluate

AGENT_KEYS = frozenset({"encoder", "matcher", "patch_size", "seed", "options", *IMAGE_KEYS})
STORED_PLUGIN_KEYS = frozenset({"agent", "history"})  # to give a run's Python objects again
FIXED_BY_WRAPPERS = ("grid", "budget", "stop_action")


def evaluate_agent(
    policy: Any,
    env: Any = None,
    *,
    out: str | Path | None = None,
    name: str | None = None,
    batched: bool | None = None,
    training_env: Any = None,
    device: str = "auto",
    trust_code: bool = False,
    **settings: Any,
) -> Results:
    """Score a policy on every task of the held-out scenes, beside the blind optimum.

    Args:
        policy: An argument or a result of `load_agent`; an SB3 model, or the path of its zip file;
            or a callable, or an object with `predict`, from observations to actions.
        env: An ID, or an environment with any wrappers: Gymnasium's, single or vector, or an SB3
            `VecEnv`. It supplies the dataset, the task and the observations. Unless its split
            is val, test or all, the dataset's held-out scenes replace its own; `data` replaces
            the dataset. Default: an SB3 model's own, unless `encoder` or `matcher` is given.
        out: A directory for the results, the routes and a report. None writes nothing.
        name: The name of an external policy in the results.
        batched: Whether a callable takes N observations and returns N actions, which is much
            faster. Default: only with a vector environment.
        training_env: The environment that an external policy was trained on, for `seen_scenes`.
        device: auto, cpu, cuda or cuda:N.
        trust_code: Import any `module:attribute` plugin that a run names, or unpickle a zip file.
        **settings: The flags of `agl eval`, with a value or a list for each axis. Plugins may be
            classes or objects. `encoder=None` selects pixels of `patch_size`.

    Returns:
        One row per combination of the axes, then their macro-averages.

    Raises:
        AGLError: An argument is invalid, or the policy does not fit the environment.
    """
    valid_keys = {*EvaluationSettings.model_fields, *AGENT_KEYS, *STORED_PLUGIN_KEYS}
    for key in sorted(settings.keys() - valid_keys):
        raise build_name_error("key", key, valid_keys)
    axes = {key: settings.pop(key) for key in settings.keys() & EvaluationSettings.model_fields}
    axes, settings = plugin_specs.convert_plugins(axes), convert_env_arguments(settings)
    if env is None and not settings.keys() & MODEL_KEYS:
        env = _find_own_env(policy, is_required=not axes.get("data"))
    if isinstance(env, str):
        env_spec = find_env_spec(env.partition("=")[0])
        if env_spec and (env_spec.additional_wrappers or env_spec.entry_point != ENTRY_POINT):
            env = gym.make(env)
        elif axes.get("data"):
            raise AGLError(f"env {env} names a dataset; omit it or data")
        else:
            axes["data"], env = env, None
    if isinstance(policy, str | Path) and Path(policy).suffix == ".zip":
        name, policy = name or Path(policy).name, _load_zip(Path(policy), device, trust_code)
    if not isinstance(policy, str | Path | type | Agent | LoadedAgent):
        name = name or getattr(policy, "__name__", type(policy).__name__)
        policy, axes = _wrap_policy(
            policy, env, name, batched, training_env, device, settings, axes
        )
        settings = {}
    elif any(value is not None for value in (name, batched, training_env)):
        raise AGLError("name, batched and training_env apply only to an SB3 model or a callable")
    elif env is not None:
        if wrappers := wrapped_env.list_effective_wrappers(env):
            raise AGLError(
                f"an AGL agent takes no wrappers, but env has {type(wrappers[0]).__name__}"
            )
        axes = _read_task(env) | axes
    return Results(
        evaluate(policy, out, device=device, settings=settings, trust_code=trust_code, **axes)
    )


def _load_zip(path: Path, device: str, trust_code: bool) -> Any:
    if not path.is_file():
        raise AGLError(f"there is no file {path}; give a model that Stable-Baselines3 saved")
    if not trust_code:
        raise AGLError(
            f"{path} holds pickles, which can run code; if you trust it, pass --trust-code "
            "(trust_code=True in Python)"
        )
    return load_sb3_policy(path, select_device(device))


def _find_own_env(policy: Any, is_required: bool) -> Any:
    """Return the environment of an SB3 model, or None; an unusable one only if `is_required`."""
    env = getattr(policy, "env", None) if is_sb3_policy(policy) else None
    try:
        return env if env is None or is_required or wrapped_env.list_layers(env) else None
    except AGLError:
        return None


def _list_wrappers(env: Any, is_sb3: bool) -> list[Any]:
    wrappers = [] if env is None else wrapped_env.list_effective_wrappers(env)
    # SB3's predict transposes images itself.
    return [each for each in wrappers if not is_sb3 or type(each).__name__ != "VecTransposeImage"]


def _has_only_features(wrappers: list[Any]) -> bool:
    return len(wrappers) == 1 and wrapped_env.is_feature_wrapper(wrappers[0])


def _read_task(env: Any) -> dict[str, Any]:
    """Return the `EvaluationSettings` values of the task of `env`."""
    backend = wrapped_env.list_base_envs(env)[0].backend
    simulator, scene = backend.simulator, backend.simulator.tables.scenes[0]
    return {
        "data": register_object(backend.dataset, identity=backend.dataset.name),
        "split": None if backend.split == "train" else backend.split,
        "grid": simulator.grid.size,
        "budget": simulator.budget,
        "protocol": format_protocol(simulator.tasks.protocol, simulator.grid.size),
        "stop_action": [simulator.stop_action],
        "cue": simulator.tables.kind,
        "gap": scene.gap,
        "perturbation": str(scene.perturbation or "none"),
    }


def _wrap_policy(
    model: Any,
    env: Any,
    name: str,
    batched: bool | None,
    training_env: Any,
    device: str,
    settings: dict[str, Any],
    axes: dict[str, Any],
) -> tuple[LoadedAgent, dict[str, Any]]:
    """Return an external policy as an agent, and the evaluation settings with those of `env`."""
    is_sb3 = is_sb3_policy(model)
    is_vector = env is not None and not isinstance(env, gym.Env)
    if is_vector and batched is False:
        raise AGLError("batched=False needs a single environment, got a vector environment")
    policy = ExternalPolicy(model, name, is_sb3 or is_vector or bool(batched))
    wrappers = _list_wrappers(env, is_sb3)
    is_normalised = getattr(model, "_last_original_obs", None) is not None
    if is_normalised and not any(hasattr(each, "normalize_obs") for each in wrappers):
        raise AGLError(
            f"policy {name} was trained under VecNormalize; pass that wrapper, with its "
            "statistics, as env to evaluate_agent"
        )

    if env is None:
        wrappers = _list_wrappers(_find_own_env(model, is_required=False), is_sb3)
        if wrappers and not _has_only_features(wrappers):
            raise AGLError(
                f"policy {name} was trained under {type(wrappers[0]).__name__}; pass an "
                "environment with that wrapper as env"
            )
        axes, registered = expand_evaluation_ids(axes)
        settings = registered | settings
        shapes = policy.observation_shapes
        if (
            "encoder" not in settings
            and isinstance(shapes, dict)
            and len(shapes.get("patch", ())) == 3
        ):
            settings |= convert_env_arguments({"encoder": None, "patch_size": shapes["patch"][1]})
        config = Config.load(agent="external", **settings)
        plugin_specs.check_option_names(config)
        extractor = build_run_extractor(config)
    else:
        for key in sorted(
            settings.keys() & {*MODEL_KEYS, *(() if axes.get("data") else IMAGE_KEYS), "options"}
        ):
            raise AGLError(f"env has its own {key}; omit that")
        config = Config.load(agent="external", **settings)
        extractor = wrapped_env.list_base_envs(env)[0].simulator.tables.extractor
        task = _read_task(env)
        if "grid" in axes:  # its budget then defaults to that grid's
            config = config.model_copy(update={"grid": task["grid"], "budget": task.pop("budget")})
        axes = task | axes

    agent = _create_agent(policy, env, wrappers, axes)
    trained_on = interfaces.get_training_digests(*extractor.plugins)
    if training_env is not None:
        bases = wrapped_env.list_base_envs(training_env)
        trained_on |= record_training_scenes(s for b in bases for s in b.simulator.tables.scenes)
    return LoadedAgent(
        agent,
        config.model_copy(update={"agent": name}),
        extractor,
        select_device(device),
        trained_on=trained_on,
        is_training_known=training_env is not None,
    ), axes


def _create_agent(
    policy: ExternalPolicy, env: Any, wrappers: list[Any], axes: dict[str, Any]
) -> Agent:
    """Bypass the environment wherever that gives the same observations."""
    if env is None and not policy.is_batched:
        return wrapped_env.SequentialAgent(policy)
    if policy.is_batched and not wrappers:
        # A model file does not name its wrappers. A flat input is checked against SearchFeatures.
        return PolicyAgent(policy, env is None and isinstance(policy.observation_shapes, tuple))
    if policy.is_batched and _has_only_features(wrappers):
        return PolicyAgent(policy, True, wrappers[0].memory.keys)
    if wrappers:
        requested, own = (validate_settings(EvaluationSettings, x) for x in (axes, _read_task(env)))
        for key in FIXED_BY_WRAPPERS:
            if getattr(requested, key) not in ((), getattr(own, key)):
                raise AGLError(
                    f"{key} cannot change under the wrapper {type(wrappers[0]).__name__}, which "
                    f"was built for {key}={getattr(own, key)[0]}; create another environment"
                )
    return wrapped_env.WrappedEnvAgent(policy, env)
