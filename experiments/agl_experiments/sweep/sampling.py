"""Draw proposals with Optuna. No sampler state is kept: each round depends on its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agl_env.errors import import_extra
from agl_experiments.sweep.search_settings import Domain, Range, SearchSettings
from agl_experiments.sweep.spec import DottedValues

RANDOM_PROPOSAL_COUNT = 8  # before the Parzen estimator is fitted
SIGNIFICANT_DIGITS = 6


def draw_proposals(
    settings: SearchSettings,
    space: Mapping[str, Domain],
    history: Sequence[tuple[DottedValues, float | None]],
    count: int,
) -> list[DottedValues]:
    """Tell a new study all earlier scores, then ask it for `count` proposals.

    Args:
        settings: The sampler, its seed and the metric.
        space: The domain of each key.
        history: The earlier proposals in order, each with its score, or None if it has none.
        count: The number of proposals, which will run together.
    """
    optuna = import_extra("optuna", "optuna")
    seed = int(np.random.SeedSequence([settings.seed, len(history)]).generate_state(1)[0])
    sampler = optuna.samplers.RandomSampler(seed)
    if settings.sampler == "tpe":
        # The constant liar keeps the proposals of one round apart.
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=RANDOM_PROPOSAL_COUNT, constant_liar=True
        )
    distributions = {key: _build_distribution(optuna, space[key]) for key in sorted(space)}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each new study
    try:
        direction = "maximize" if settings.metric == "sr" else "minimize"
        study = optuna.create_study(sampler=sampler, direction=direction)
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(
        optuna.trial.create_trial(
            params={key: _encode_value(space[key], values[key]) for key in space},
            distributions=distributions,
            value=score,
        )
        for values, score in history
        if score is not None
    )
    drawn = [study.ask(distributions).params for _ in range(count)]
    return [{key: _decode_value(space[key], params[key]) for key in space} for params in drawn]


def _build_distribution(optuna: Any, domain: Domain) -> Any:
    if not isinstance(domain, Range):  # indices, since Optuna's choices cannot be lists
        return optuna.distributions.CategoricalDistribution(range(len(domain)))
    if domain.is_integer:
        return optuna.distributions.IntDistribution(domain.low, domain.high, domain.log)
    return optuna.distributions.FloatDistribution(domain.low, domain.high, domain.log)


def _encode_value(domain: Domain, value: Any) -> Any:
    return value if isinstance(domain, Range) else domain.index(value)


def _decode_value(domain: Domain, value: Any) -> Any:
    if not isinstance(domain, Range):
        return domain[value]
    if domain.is_integer:
        return int(value)
    return float(min(max(float(f"{value:.{SIGNIFICANT_DIGITS}g}"), domain.low), domain.high))
