"""The run config: its schema, its TOML files, and the plugins that it names."""

from agl_experiments.config.schema import (
    AGENT_DEFAULTS,
    EXECUTION_KEYS,
    NO_MATCHER,
    Config,
    EvaluationSettings,
    Gap,
    PerturbationText,
    TrackingSettings,
    resolve_paths,
)
from agl_experiments.config.toml_files import (
    PRESET_DIRECTORY,
    convert_validation_error,
    flatten_tables,
    format_toml,
    list_presets,
    merge_tables,
    read_toml,
    validate_settings,
)

__all__ = [
    "AGENT_DEFAULTS",
    "EXECUTION_KEYS",
    "NO_MATCHER",
    "PRESET_DIRECTORY",
    "Config",
    "EvaluationSettings",
    "Gap",
    "PerturbationText",
    "TrackingSettings",
    "convert_validation_error",
    "flatten_tables",
    "format_toml",
    "list_presets",
    "merge_tables",
    "read_toml",
    "resolve_paths",
    "validate_settings",
]
