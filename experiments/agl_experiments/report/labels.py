"""Name the variants of a results table, so that different configs never share a label."""

import re
from collections.abc import Sequence
from itertools import product

import pandas as pd

from agl_experiments.artifacts.result_schema import CONDITION_COLUMNS, ResultRow

MAX_LABEL_KEYS = 3  # a label names every config key that differs, up to this many


def format_value(value: object) -> str:
    """Format a config value for a label; the items of a list are joined by "+"."""
    return "+".join(map(format_value, value)) if isinstance(value, list | tuple) else str(value)


def find_swept_conditions(rows: Sequence[ResultRow]) -> list[str]:
    """Return the swept keys, such as `budget`, that map one to one to a condition column."""
    keys = []
    for column, prefix in product(CONDITION_COLUMNS, ("", "eval.")):
        key = prefix + column
        swept_rows = (row for row in rows if key in row.get("params", {}))
        pairs = {(format_value(row["params"][key]), row[column]) for row in swept_rows}
        if 1 < len(pairs) == len(dict(pairs)) == len({value for _, value in pairs}):
            keys.append(key)
    return keys


def label_variants(
    frame: pd.DataFrame, configs: pd.DataFrame, swept_conditions: Sequence[str]
) -> pd.Series:
    """Return a label for the config of each row.

    Args:
        frame: Result rows, with the sweep's label (or "") as `variant` and the dataset's spec as
            `source`.
        configs: The flattened config of each row, as text.
        swept_conditions: Keys to remove from the sweep's labels, since the setting shows them.
    """
    labels = frame["variant"]
    for key in swept_conditions:
        assignment = rf"(^|, ){re.escape(key)}=.*?(?=, [\w.]+=|$)"
        labels = labels.str.replace(assignment, "", regex=True).str.removeprefix(", ")
    config_ids = pd.util.hash_pandas_object(configs, index=False)
    # A sweep's label also names the same config outside the sweep. The fallback is the agent.
    sweep_labels = labels.mask(labels == "")
    sweep_labels = sweep_labels.fillna(sweep_labels.groupby(config_ids).transform("first"))
    labels = sweep_labels.fillna(frame["agent"])
    matches_training = _compare_with_training(frame, configs)
    is_ambiguous = config_ids.groupby(labels).transform("nunique") > 1
    for _, group in labels[is_ambiguous].groupby(labels):
        shown_keys = [key for key, same in matches_training.items() if same[group.index].all()]
        labels[group.index] = _append_differing_keys(group, configs.drop(columns=shown_keys))
    return labels


def _compare_with_training(frame: pd.DataFrame, configs: pd.DataFrame) -> dict[str, pd.Series]:
    """For each condition that is also a config key: whether a row was evaluated as trained."""
    evaluated = frame.assign(data=frame["source"])
    keys = (key for key in CONDITION_COLUMNS if key in configs)
    return {key: configs[key] == evaluated[key].astype(str) for key in keys}


def _append_differing_keys(labels: pd.Series, configs: pd.DataFrame) -> pd.Series:
    """Extend `labels`, which are all equal, by the config keys that differ among their rows."""
    configs = configs.loc[labels.index]
    distinct = configs.drop_duplicates()
    if len(distinct) < 2:
        return labels
    keys = named_keys = list(configs.columns[distinct.nunique(dropna=False) > 1])
    if len(keys) > MAX_LABEL_KEYS:  # keep only the keys that split the rows further
        counts = [1] + [len(distinct.drop_duplicates(keys[: i + 1])) for i in range(len(keys))]
        named_keys = [key for i, key in enumerate(keys) if counts[i + 1] > counts[i]]
    for key in named_keys:
        labels = labels + (f", {key}=" + configs[key]).fillna("")
    return labels + f" and {len(keys) - len(named_keys)} more" * (named_keys != keys)
