"""Planned contrasts between groups of variants, such as the main effects of a factorial sweep."""

from collections.abc import Mapping, Sequence

import pandas as pd

from agl_env.errors import AGLError
from agl_experiments.artifacts.result_schema import SETTING_COLUMNS
from agl_experiments.report import paired, summary

type Variants = str | Sequence[str]


def compute_contrasts(
    frame: pd.DataFrame, contrasts: Mapping[str, tuple[Variants, Variants]]
) -> pd.DataFrame:
    """Compare groups of variants, paired by seed and scene, with Holm's correction.

    Args:
        frame: The result of `load`, or a selection of its rows.
        contrasts: By name, the treatment variants and the control variants. The contrast is the
            mean of the former minus the mean of the latter.

    Returns:
        One row per setting, `metric` ("sr", and "val_auc" if any run has it) and `contrast`, with
        `difference` over the `pairs` seeds that all its variants have; its uncorrected 95%
        interval, `low` and `high`; `p`; `p_holm`, corrected over the contrasts of that setting and
        metric; `significant`; and `detectable`, the smallest effect with 80% power.

    Raises:
        AGLError: A variant is unknown, or a contrast has an empty side or repeats a variant.
    """
    resolved = {name: _resolve_sides(frame, name, sides) for name, sides in contrasts.items()}
    records = []
    for setting, variants in summary.group_seed_rows(summary.prepare_table(frame)).items():
        for metric in summary.list_compared_metrics(frame):
            differences = [
                paired.estimate_difference(
                    [variants.get(name, {}) for name in treatments],
                    [variants.get(name, {}) for name in controls],
                    metric,
                )
                for treatments, controls in resolved.values()
            ]
            tests = paired.compute_test_results(differences)
            records += [
                dict(zip(SETTING_COLUMNS, setting, strict=True))
                | {"metric": metric, "contrast": name, "pairs": each.pair_count}
                | {"difference": each.mean, **test}
                for name, each, test in zip(resolved, differences, tests, strict=True)
            ]
    return pd.DataFrame(records)


def _resolve_sides(frame: pd.DataFrame, name: str, sides: Sequence[Variants]) -> list[list[str]]:
    groups = ([side] if isinstance(side, str) else side for side in sides)
    resolved = [[summary.resolve_variant(frame, each) for each in group] for group in groups]
    variants = [variant for side in resolved for variant in side]
    if len(resolved) != 2 or not all(resolved) or len(set(variants)) < len(variants):
        raise AGLError(
            f"contrast {name!r} must be (treatments, controls), two non-empty lists of distinct "
            f"variants; got {sides!r}"
        )
    return resolved
