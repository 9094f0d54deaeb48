"""Load result directories as one table, in which rows of a variant and setting differ by seed."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from agl_env import store
from agl_env.core.tasks import resolve_budget
from agl_env.errors import AGLError
from agl_experiments.artifacts import run_job
from agl_experiments.artifacts.output_directory import EVALUATION_FILE, JOB_FILE, RESULTS_FILE
from agl_experiments.artifacts.result_schema import (
    CONDITION_COLUMNS,
    CONDITION_DEFAULTS,
    MACRO_AVERAGE,
    SETTING_COLUMNS,
    ResultRow,
    is_search_row,
    upgrade_rows,
)
from agl_experiments.artifacts.results import flatten_row, read_results
from agl_experiments.report.curves import AUC_COLUMN, read_validation_auc
from agl_experiments.report.labels import find_swept_conditions, format_value, label_variants

log = logging.getLogger("agl")

DIRECTORY_COLUMN = "folder"  # a documented column of `load`
SYNTHETIC_DATASETS = ("synthetic", "synthetic-disaster")
SEARCH_COMMANDS = ("run", "eval", "sweep")
DIGEST_LENGTH = 6  # in labels
USAGE_HINT = "give the --out directory of agl run, eval or sweep"


@dataclass(frozen=True)
class Provenance:
    """What a directory records about the origin of its results.

    Attributes:
        config: The flattened config without its seed, with values as text.
        dataset_specs: The evaluated datasets.
        training_digests: Digests of the training inputs, by name. An absent one matches any.
        scene_digests: The content digest of the evaluated scenes, by the row's condition values.
    """

    config: dict[str, str]
    dataset_specs: Sequence[str] = ()
    training_digests: dict[str, str] = field(default_factory=dict)
    scene_digests: dict[tuple, str] = field(default_factory=dict)


def load(*folders: str | Path) -> pd.DataFrame:
    """Load the results of runs, evaluations and sweeps.

    Args:
        *folders: Output directories, or directories that are searched for them recursively.

    Returns:
        One row per variant, setting and seed, with the flattened fields of results.json as
        columns. A result that is found twice is listed once. `variant` is the agent or the sweep's
        label, followed by the config keys that distinguish it from others of that name. If any run
        has a val SR curve, `val_auc` is the normalised area under it.

    Raises:
        AGLError: A path is not a directory, a file is damaged, or no search result was found.
    """
    rows: list[ResultRow] = []
    directories = (found for root in folders for found in _find_result_directories(Path(root)))
    for directory in dict.fromkeys(directories):
        search_rows = upgrade_rows(list(filter(is_search_row, read_results(directory))))
        rows += add_directories(search_rows, directory)
    if not rows:
        searched = ", ".join(map(str, folders)) or "no directory"
        raise AGLError(f"no finished search results in {searched}; {USAGE_HINT}")
    return build_table(rows)


def add_directories(rows: Sequence[ResultRow], output_directory: Path) -> list[ResultRow]:
    """Add to each row the directory of its run: `output_directory`, or that of its trial."""
    return [row | {DIRECTORY_COLUMN: str(output_directory / row.get("trial", ""))} for row in rows]


def build_table(rows: Sequence[ResultRow]) -> pd.DataFrame:
    """Build the table of `load` from upgraded rows. Those with a directory get its config."""
    swept_conditions, read_provenance = find_swept_conditions(rows), cache(_read_provenance)
    records, configs, digests = [], [], []
    for row in rows:
        directory = row.get(DIRECTORY_COLUMN, "")
        provenance = read_provenance(directory) if directory else None
        provenance = provenance or _infer_provenance(row, swept_conditions)
        source = _find_dataset_source(row["data"], provenance.dataset_specs)
        records.append(
            {"variant": "", DIRECTORY_COLUMN: ""}
            | flatten_row(row)
            | {
                "source": source,
                "synthetic": not {row["data"], *source.split("+")}.isdisjoint(SYNTHETIC_DATASETS),
                "scene_digest": provenance.scene_digests.get(_get_condition_values(row)),
            }
        )
        configs.append(provenance.config | {"agent": row["agent"]})
        digests.append(provenance.training_digests)
    frame, config_frame = pd.DataFrame(records), pd.DataFrame(configs)
    aucs = frame[DIRECTORY_COLUMN].map(cache(read_validation_auc))
    if aucs.notna().any():
        frame[AUC_COLUMN] = aucs
    frame["label"] = frame["variant"]  # the sweep's own label
    frame["variant"] = label_variants(frame, config_frame, swept_conditions)
    _distinguish_datasets(frame)
    _distinguish_training_inputs(frame, pd.DataFrame(digests, index=frame.index))

    varying_config = config_frame.loc[:, config_frame.nunique() > 1].add_prefix("config.")
    frame = pd.concat([frame.drop(columns=["source", "scene_digest"]), varying_config], axis=1)
    frame = frame.drop_duplicates(["variant", *SETTING_COLUMNS, "seed", "sr"])
    # The same seed with another score is neither a further seed nor a duplicate.
    repeat_index = frame.groupby(["variant", *SETTING_COLUMNS, "seed"]).cumcount()
    frame.loc[repeat_index > 0, "variant"] += ", repeat " + repeat_index.astype(str)
    leading = ["variant", "agent", *SETTING_COLUMNS, "seed"]
    return frame[leading + [name for name in frame if name not in leading]].reset_index(drop=True)


def _find_result_directories(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        raise AGLError(f"{root} is not a directory; {USAGE_HINT}")
    visited = set()
    for path, subdirectories, files in os.walk(root, followlinks=True):
        subdirectories.sort()
        directory = Path(path).resolve()
        if directory in visited:
            subdirectories.clear()
        elif RESULTS_FILE in files:
            subdirectories.clear()  # a sweep's results include those of its trials
            yield directory
        elif JOB_FILE in files:
            if store.read_json(directory / JOB_FILE).get(run_job.COMMAND_KEY) in SEARCH_COMMANDS:
                log.warning("%s has not finished", path)
            subdirectories[:] = [name for name in subdirectories if name != "superseded"]
        visited.add(directory)


def _read_provenance(directory: str) -> Provenance | None:
    job = run_job.read_job(Path(directory))
    if job is None or job.get(run_job.COMMAND_KEY) == "sweep":
        return None
    try:
        return _parse_job(job, _read_scene_digests(Path(directory)))
    except (KeyError, TypeError, AttributeError) as error:
        raise AGLError(
            f"{Path(directory, JOB_FILE)} is damaged ({error!r}); restore it or delete it"
        ) from None


def _parse_job(job: dict[str, Any], scene_digests: dict[tuple, str]) -> Provenance:
    is_evaluation = job[run_job.COMMAND_KEY] == "eval"
    settings = run_job.get_settings(job["agent"] if is_evaluation else job)
    evaluation = job if is_evaluation else settings["eval"]
    config = {key: value for key, value in settings.items() if key not in ("seed", "eval", "agent")}
    config["budget"] = resolve_budget(settings["grid"], settings["budget"])
    config["eval.goal_encoder"] = evaluation["goal_encoder"]
    digests = {}
    if run_job.IMAGERY_KEY in job:
        digests["imagery"] = str(job[run_job.IMAGERY_KEY])
        digests["preprocessing"] = str(job.get(run_job.VERSION_KEY, 1))
    if run_job.INPUTS_KEY in job:
        digests["inputs"] = store.compute_digest(job[run_job.INPUTS_KEY])
    flat_config = {key: format_value(value) for key, value in flatten_row(config).items()}
    return Provenance(flat_config, evaluation["data"] or settings["data"], digests, scene_digests)


def _read_scene_digests(directory: Path) -> dict[tuple, str]:
    if not ((directory / EVALUATION_FILE).is_file() and (directory / RESULTS_FILE).is_file()):
        return {}
    digests = store.read_json(directory / EVALUATION_FILE).get("scenes", [])
    rows = read_results(directory)
    by_condition = dict(zip(map(_get_condition_values, rows), digests, strict=False))
    combined_digest = store.compute_digest(sorted(set(digests)))
    averages = (row for row in rows if row["data"] == MACRO_AVERAGE)
    return by_condition | dict.fromkeys(map(_get_condition_values, averages), combined_digest)


def _get_condition_values(row: Mapping[str, Any]) -> tuple:
    return tuple(row.get(column, CONDITION_DEFAULTS.get(column)) for column in CONDITION_COLUMNS)


def _infer_provenance(row: ResultRow, swept_conditions: Sequence[str]) -> Provenance:
    """Without a job file, a directory's config is not known to equal that of any other."""
    params = row.get("params", {})
    config = {key: format_value(params[key]) for key in params if key not in swept_conditions}
    if directory := row.get(DIRECTORY_COLUMN):
        config["directory"] = directory.removesuffix(str(Path(row.get("trial", ""))))
    return Provenance(config)


def _find_dataset_source(name: str, specs: Sequence[str]) -> str:
    """Return the spec of the dataset called `name`; all specs for their macro-average."""
    matching = [spec for spec in specs if name in (spec, spec.partition("=")[0], Path(spec).name)]
    return format_value(sorted(matching or specs)) or name


def _distinguish_datasets(frame: pd.DataFrame) -> None:
    """Rename datasets that share a name: by path, and then by the content of their scenes."""
    by_name = frame.groupby("data")
    is_ambiguous = by_name["source"].transform("nunique") > 1
    prefix = (frame["data"] == MACRO_AVERAGE).map({True: f"{MACRO_AVERAGE} of ", False: ""})
    frame["data"] = frame["data"].mask(is_ambiguous, prefix + frame["source"])
    digests = frame["scene_digest"]
    has_changed = frame.groupby(list(SETTING_COLUMNS))["scene_digest"].transform("nunique") > 1
    if has_changed.any():
        frame.loc[has_changed & digests.notna(), "data"] += " #" + digests.str[:DIGEST_LENGTH]


def _distinguish_training_inputs(frame: pd.DataFrame, digests: pd.DataFrame) -> None:
    """Split the variants whose files changed, under the same paths, between their runs."""
    for name, values in digests.items():
        groups = values.groupby([frame[key] for key in ("variant", *SETTING_COLUMNS)])
        has_changed = (groups.transform("nunique") > 1) & values.notna()
        frame.loc[has_changed, "variant"] += f", {name}=" + values.str[:DIGEST_LENGTH]
