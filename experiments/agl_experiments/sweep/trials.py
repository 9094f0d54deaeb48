"""From variants to jobs: validate them, name each trial's directory, and group the trials."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from agl_agents.settings import AgentSettings
from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts import run_job
from agl_experiments.artifacts.agent_loading import get_learner_class, has_trainable_matcher
from agl_experiments.artifacts.output_directory import JOB_FILE
from agl_experiments.config import Config, flatten_tables, plugin_specs
from agl_experiments.inputs import RunInputs, compute_input_key, load_inputs, resolve_config
from agl_experiments.run import compute_batch_key
from agl_experiments.sweep.executor import TRIALS_DIRECTORY, SweepJob, TrialRequest
from agl_experiments.sweep.spec import Variant, prefix_variant_label
from agl_experiments.train import PRETRAINING_KEYS, Trial

MAX_NAME_LENGTH = 100

type VariantInputs = tuple[Variant, RunInputs]


@dataclass(frozen=True)
class SweepTrial(Trial):
    """A variant at one seed. Variants with equal configs have the same `directory`."""

    variant: Variant
    inputs: RunInputs

    @property
    def name(self) -> str:
        return self.directory.name


def load_variant_inputs(
    variants: Sequence[Variant],
    preprocessing_version: int,
    inputs_by_key: dict[str, RunInputs] | None = None,
) -> list[VariantInputs]:
    """Validate each variant as a run would, opening equal inputs only once.

    Args:
        variants: The variants.
        preprocessing_version: The sweep's preprocessing version.
        inputs_by_key: The inputs that earlier calls opened, to which this one adds.

    Returns:
        Each variant, with absolute paths in its config, and its inputs.

    Raises:
        AGLError: A variant is invalid, or two differ only in settings that have no effect.
    """
    inputs_by_key = {} if inputs_by_key is None else inputs_by_key
    pairs = []
    for variant in variants:
        try:
            config = resolve_config(variant.config)
            if (key := compute_input_key(config)) not in inputs_by_key:
                inputs_by_key[key] = load_inputs(config, preprocessing_version)
        except AGLError as error:
            raise prefix_variant_label(variant.label if len(variants) > 1 else "", error) from None
        pairs.append((replace(variant, config=config), inputs_by_key[key]))
    _check_variants_differ([variant for variant, _ in pairs])
    return pairs


def _check_variants_differ(variants: Sequence[Variant]) -> None:
    """Different configs that train the same agent would be reported as a comparison."""
    seen: dict[str, tuple[Variant, dict[str, Any]]] = {}
    for variant in variants:
        settings = flatten_tables(run_job.dump_settings(variant.config))
        unused_keys = list_unused_keys(variant.config)
        effective = json.dumps({key: settings[key] for key in settings if key not in unused_keys})
        other, other_settings = seen.setdefault(effective, (variant, settings))
        all_keys = settings | other_settings
        if keys := [key for key in all_keys if settings.get(key) != other_settings.get(key)]:
            raise AGLError(
                f"variants {other.label!r} and {variant.label!r} would be identical, since agent "
                f"{variant.config.agent} does not read {', '.join(keys)} in them; "
                "sweep keys that it reads, or list the distinct cases under [variants]"
            )


def list_unused_keys(config: Config) -> set[str]:
    """Return the dotted keys that have no effect on a run of `config`."""
    unused = set(flatten_tables(config.model_dump(include=set(AgentSettings.model_fields))))
    unused -= {"grid", "stop_action"}
    always_built = plugin_specs.select_options(config, {"agent", *plugin_specs.FEATURE_TYPES})
    unused -= {f"options.{name}.{key}" for name, key, _ in always_built}
    trains_matcher = has_trainable_matcher(config)
    if not trains_matcher:
        unused.add("matcher_steps")
    if learner_class := get_learner_class(config.agent):
        used = learner_class.get_used_settings(config)  # "options" stands for all keys under it
        return {key for key in unused if used.isdisjoint({key, key.partition(".")[0]})}
    unused |= {"train_protocol", "view_gaps", "view_perturbations", "view_cues"}
    return unused if trains_matcher else unused | {"views", "train_scenes"}


def assign_trials(
    pairs: Sequence[VariantInputs], seed_count: int, directory: Path
) -> list[SweepTrial]:
    """Give each variant and seed a trial directory. Equal configs get the same one, across reruns.

    Args:
        pairs: The result of `load_variant_inputs`.
        seed_count: The number of seeds, counted up from each config's.
        directory: The sweep's directory.

    Raises:
        AGLError: A label's stored trial has other training settings or inputs.
    """
    job_paths = sorted((directory / TRIALS_DIRECTORY).glob(f"[!.]*/{JOB_FILE}"))
    stored_jobs = {path.parent.name: store.read_json(path) for path in job_paths}
    names = {_serialize(run_job.get_settings(job)): name for name, job in stored_jobs.items()}
    requested = [
        (variant, inputs, config, _serialize(run_job.dump_settings(config)))
        for variant, inputs in pairs
        for seed in range(variant.config.seed, variant.config.seed + seed_count)
        for config in [variant.config.model_copy(update={"seed": seed})]
    ]
    taken = {names[identity].casefold() for *_, identity in requested if identity in names}
    trials = []
    for variant, inputs, config, identity in requested:
        if identity not in names:
            stem = convert_label_to_stem(variant.label) + variant.suffix
            if f"{stem}-seed{config.seed}".casefold() in taken:  # another label has this stem
                stem += f"-{store.compute_digest(variant.label)[:6]}"
            names[identity] = f"{stem}-seed{config.seed}"
            taken.add(names[identity].casefold())
        trial = SweepTrial(config, directory / TRIALS_DIRECTORY / names[identity], variant, inputs)
        if stored := stored_jobs.get(trial.name):
            conflict = run_job.find_run_conflict(trial.directory, stored, inputs.build_job(config))
            if conflict:
                raise AGLError(
                    f"{directory} holds {variant.label!r} with different {conflict}; "
                    "give another --out"
                )
        trials.append(trial)
    return trials


def convert_label_to_stem(label: str) -> str:
    """Return a portable file name for `label`. Different labels may give the same one."""
    return re.sub(r"[^A-Za-z0-9.=+-]+", "_", label)[:MAX_NAME_LENGTH].strip("._-") or "variant"


def _serialize(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def group_trials(trials: Iterable[SweepTrial], default_device: str, version: int) -> list[SweepJob]:
    """Group trials by batch key. Within a group, trials that share their pretraining are adjacent.

    Args:
        trials: Trials with distinct names.
        default_device: The device that replaces "auto".
        version: The sweep's preprocessing version.
    """
    groups: dict[str, dict[str, list[TrialRequest]]] = {}  # by batch key, then by stage key
    for trial in sorted(trials, key=lambda trial: trial.config.seed):
        config = trial.config
        if config.device == "auto":
            config = config.model_copy(update={"device": default_device})
        stage_key = store.compute_digest(config.model_dump(include=set(PRETRAINING_KEYS)))
        request = TrialRequest(trial.name, config.model_dump_json(), stage_key)
        group = groups.setdefault(compute_batch_key(config) or trial.name, {})
        group.setdefault(stage_key, []).append(request)
    return [SweepJob(tuple(chain(*group.values())), version) for group in groups.values()]
