"""Hyperparameter search: rounds of proposals that are scored on the val scenes alone."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts import results
from agl_experiments.artifacts.output_directory import find_changed_key
from agl_experiments.artifacts.result_schema import MACRO_AVERAGE
from agl_experiments.config import Config, EvaluationSettings
from agl_experiments.evaluation_plan import open_run_dataset
from agl_experiments.inputs import RunInputs, resolve_config
from agl_experiments.sweep.runner import TrialRunner
from agl_experiments.sweep.sampling import draw_proposals
from agl_experiments.sweep.search_settings import Domain, Range, SearchSettings
from agl_experiments.sweep.spec import DottedValues, Variant, prefix_variant_label
from agl_experiments.sweep.trials import (
    VariantInputs,
    assign_trials,
    convert_label_to_stem,
    list_unused_keys,
    load_variant_inputs,
)

log = logging.getLogger("agl")

SEARCH_FILE, SEARCH_TABLE_FILE, BEST_DIRECTORY = "search.json", "search.csv", "best"
SETTINGS_KEY, PROPOSALS_KEY = "settings", "proposals"  # stored in SEARCH_FILE
MAX_INITIAL_FAILURES = 8


@dataclass
class Proposal:
    """Values of the searched keys. Once it has run, it has either a score or an error."""

    values: DottedValues
    score: float | None = None
    error: str | None = None


@dataclass
class Study:
    """The search of one variant.

    Attributes:
        variant: The variant, as the sweep file gives it.
        space: The domains of the keys that it reads. If there are none, it is not searched.
        evaluation: How a proposal is evaluated: on the val scenes, under the variant's own task.
        proposals: Its proposals, in the order in which they were drawn.
    """

    variant: Variant
    space: dict[str, Domain]
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    proposals: list[Proposal] = field(default_factory=list)

    def can_continue(self, total: int) -> bool:
        """A study whose first proposals all fail stops, since the cause is likely not theirs."""
        has_score = any(proposal.score is not None for proposal in self.proposals)
        return len(self.proposals) < (total if has_score else min(total, MAX_INITIAL_FAILURES))

    def build_val_variant(self, index: int) -> Variant:
        """Return the variant that scores a proposal."""
        variant = self.variant.apply_values(self.proposals[index].values)
        config = variant.config.model_copy(update={"eval": self.evaluation})
        return replace(variant, label=f"{variant.label}, proposal {index}", config=config)


def plan_studies(settings: SearchSettings, variants: Sequence[Variant]) -> list[Study]:
    """Validate the search space for each variant, before any work.

    Raises:
        AGLError: A bound or a choice is invalid, a key has no effect, or there are no val scenes.
    """
    studies = []
    for variant in variants:
        try:
            study = Study(variant, _select_space(settings, variant))
            if study.space:
                study.evaluation = _build_val_evaluation(variant.config)
        except AGLError as error:
            raise prefix_variant_label(variant.label, error) from None
        studies.append(study)
    for key in settings.space:
        if not any(key in study.space for study in studies):
            raise AGLError(f"search.space has {key}, which no variant reads; remove it")
    return studies


def _select_space(settings: SearchSettings, variant: Variant) -> dict[str, Domain]:
    """Try each bound and choice, and return the domains of the keys that have an effect."""
    extremes: dict[str, list[Any]] = {
        key: [domain.low, domain.high] if isinstance(domain, Range) else domain
        for key, domain in settings.space.items()
    }
    # A value may be valid only beside other values, as a width is beside a number of heads.
    contexts = [{}, *({key: each[end] for key, each in extremes.items()} for end in (0, -1))]
    used_keys: set[str] = set()
    for key, values in extremes.items():
        for value in values:
            errors = []
            for context in contexts:
                try:
                    probe = variant.apply_values(context | {key: value})
                    resolve_config(probe.config)
                except AGLError as error:
                    errors.append(error)
                    continue
                used_keys |= ({key} & probe.values.keys()) - list_unused_keys(probe.config)
            if len(errors) == len(contexts):
                raise AGLError(f"search.space has {key} = {value!r}: {errors[0]}")
    return {key: domain for key, domain in settings.space.items() if key in used_keys}


def _build_val_evaluation(config: Config) -> EvaluationSettings:
    data = tuple(
        spec for spec in config.data if open_run_dataset(config, spec).scenes("val", config.grid)
    )
    if not data:
        raise AGLError(
            f"a search scores val scenes, but {', '.join(config.data)} has none; add a val split"
        )
    return EvaluationSettings(data=data, split="val", episodes=config.eval.episodes)


class Search:
    """Runs the studies of a sweep side by side, so that their proposals share the workers.

    Proposals are stored before they run, and scores are read from their trials. So a rerun resumes
    the stored proposals, and then draws those that an uninterrupted search would.

    Raises:
        AGLError: The sweep's directory holds a search with other settings.
    """

    def __init__(
        self, settings: SearchSettings, studies: Sequence[Study], runner: TrialRunner
    ) -> None:
        self.settings, self.studies, self.runner = settings, studies, runner
        self._inputs_by_key: dict[str, RunInputs] = {}
        self._stored: dict[str, list[DottedValues]] = {}  # by label; also of unselected variants
        if (path := runner.directory / SEARCH_FILE).exists():
            content, current = store.read_json(path), settings.dump_identity()
            stored = content[SETTINGS_KEY]
            if key := find_changed_key(stored, current) or find_changed_key(current, stored):
                raise AGLError(
                    f"{runner.directory} holds a search with different search.{key}; "
                    "give another --out"
                )
            self._stored = content[PROPOSALS_KEY]

    def run_rounds(self) -> None:
        """Score `settings.proposals` proposals for each variant that reads a searched key."""
        total, active = self.settings.proposals, [study for study in self.studies if study.space]
        for study in active:
            stored = self._stored.get(study.variant.label, [])[:total]
            if any(values.keys() != study.space.keys() for values in stored):
                raise AGLError(
                    f"{self.runner.directory} holds {study.variant.label!r} with different "
                    "searched keys; give another --out"
                )
            study.proposals = [Proposal(values) for values in stored]
        if any(study.proposals for study in active):
            self._score_proposals()
        while active := [study for study in active if study.can_continue(total)]:
            for study in active:
                history = [(each.values, each.score) for each in study.proposals]
                count = min(self.settings.round_size, total - len(history))
                drawn = draw_proposals(self.settings, study.space, history, count)
                study.proposals += map(Proposal, drawn)
                self._stored[study.variant.label] = [each.values for each in study.proposals]
            self._score_proposals()

    def _score_proposals(self) -> None:
        """Run the proposals that have neither a score nor an error, and write the files."""
        pending: dict[str, Proposal] = {}
        pairs: list[VariantInputs] = []
        for study in self.studies:
            for index, proposal in enumerate(study.proposals):
                if proposal.score is not None or proposal.error:
                    continue
                try:
                    variant = study.build_val_variant(index)
                    pairs += self._load_inputs(variant)
                except AGLError as error:
                    proposal.error = str(error)
                    log.warning("%s, proposal %d is invalid: %s", study.variant.label, index, error)
                else:
                    pending[variant.label] = proposal
        directory, failures = self.runner.directory, self.runner.failures
        assign_trials(pairs, self.settings.seeds, directory)  # a conflict must precede any write
        content = {SETTINGS_KEY: self.settings.dump_identity(), PROPOSALS_KEY: self._stored}
        store.write_json(directory / SEARCH_FILE, content)
        scores: dict[str, list[float]] = {label: [] for label in pending}
        for trial in self.runner.run_variants(pairs, self.settings.seeds):
            if trial.name in failures:
                pending[trial.variant.label].error = failures[trial.name]
                continue
            rows = results.read_results(trial.directory)
            scores[trial.variant.label] += [
                row[self.settings.metric] for row in rows if row["data"] != MACRO_AVERAGE
            ]
        for label, proposal in pending.items():
            proposal.score = None if proposal.error else fmean(scores[label])
        self._write_table()

    def _load_inputs(self, variant: Variant) -> list[VariantInputs]:
        version = self.runner.preprocessing_version
        return load_variant_inputs([variant], version, self._inputs_by_key)

    def _write_table(self) -> None:
        rows = (
            {"variant": study.variant.label, "proposal": index}
            | {f"val_{self.settings.metric}": proposal.score, "error": proposal.error}
            | proposal.values
            for study in self.studies
            for index, proposal in enumerate(study.proposals)
        )
        store.write_text(self.runner.directory / SEARCH_TABLE_FILE, results.format_csv(rows))

    def select_best_variants(self) -> list[VariantInputs]:
        """Return each variant at its best proposal, the earliest of equals, and write its config.

        A variant that is not searched is returned unchanged, and one without a score is omitted.
        """
        pairs: list[VariantInputs] = []
        sign = 1 if self.settings.metric == "sr" else -1
        for study in self.studies:
            label, variant = study.variant.label, study.variant
            scores = {i: p.score for i, p in enumerate(study.proposals) if p.score is not None}
            if scores:
                index = max(scores, key=lambda i: sign * scores[i])
                values = study.proposals[index].values
                variant = replace(variant.apply_values(values), suffix=f"-best{index}")
                text = ", ".join(f"{key}={value}" for key, value in values.items())
                metric = f"val {self.settings.metric} {scores[index]:.3f}"
                log.info("%s: proposal %d is the best, with %s: %s", label, index, metric, text)
            elif study.space:
                self.runner.failures[label] = f"no proposal has a score: {study.proposals[0].error}"
                continue
            pairs += self._load_inputs(variant)
        stems = [convert_label_to_stem(variant.label).casefold() for variant, _ in pairs]
        for variant, _ in pairs:
            stem = convert_label_to_stem(variant.label)
            if stems.count(stem.casefold()) > 1:
                stem += f"-{store.compute_digest(variant.label)[:6]}"
            path = self.runner.directory / BEST_DIRECTORY / f"{stem}.toml"
            store.write_text(path, variant.config.to_toml())
            log.info("the config of %s is in %s", variant.label, path)
        return pairs
