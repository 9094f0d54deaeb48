"""The run config, which defines the TOML schema, the flags and their help text.

Precedence, lowest first: these defaults, the agent's (agents.toml), presets or files, flags.
"""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from agl_agents.settings import AgentSettings
from agl_env import plugins
from agl_env.data.perturbation import Perturbation
from agl_env.data.scene import CueKind
from agl_env.settings import SettingsModel
from agl_experiments.config.toml_files import (
    format_toml,
    merge_tables,
    read_toml,
    validate_settings,
)

AGENT_DEFAULTS = tomllib.loads((Path(__file__).parents[1] / "agents.toml").read_text("utf-8"))
# A run may resume with other values of these.
EXECUTION_KEYS = frozenset({"device", "cuda_graphs", "tracking"})

NO_MATCHER = "none"

Gap = Annotated[float, Field(ge=0, lt=1)]
# In canonical form, so that equal perturbations share their runs and their result rows.
PerturbationText = Annotated[str, AfterValidator(lambda text: str(Perturbation.parse(text)))]


class EvaluationSettings(SettingsModel):
    """Evaluate every combination of these lists. An empty list selects the run's own value."""

    data: tuple[str, ...] = ()
    """Datasets or environment IDs. Two or more also give their macro-average."""
    split: Literal["train", "val", "test", "all"] | None = None
    """Default: the first of test, val and all that has scenes."""
    grid: tuple[int, ...] = ()
    """Grid sizes K."""
    budget: tuple[int, ...] = ()
    """Move budgets B. Default: the run's on its own grid, and the published one on another."""
    protocol: tuple[str, ...] = ()
    """Task distributions: standard, train, short, uniform, distances such as 4-8, or start-by-goal
    weights as FILE.npy, FILE.csv or module:attribute."""
    cue: tuple[Literal[CueKind, "all"], ...] = ()
    """Cue kinds. all selects each kind that both the data and the agent support."""
    control: tuple[Literal["none", "wrong-cue", "wrong-scene"], ...] = ("none",)
    """Controls that take the cue, or the searched image, from another scene."""
    gap: tuple[Gap, ...] = ()
    """Fractions of a cell's side that its patch omits."""
    perturbation: tuple[PerturbationText, ...] = ()
    """Distortions of the cue and patches: none, field, or terms such as shift=0.1,rotation=30."""
    stop_action: tuple[bool, ...] = ()
    """Whether the agent must declare the goal. The flag without a value means True."""
    goal_encoder: str | None = None
    """Replaces the run's goal encoder for cues that are not aerial."""
    trials: PositiveInt | None = None
    """Sample this many tasks per scene and distance; the papers use 5."""
    episodes: PositiveInt | None = None
    """Evaluate every task up to this count, and a fixed sample of about this size beyond it.
    Default: 100,000, and fewer on grids above 10x10."""
    geojson: bool = False
    """Also export the routes on georeferenced scenes."""

    @field_validator(
        "grid", "budget", "protocol", "cue", "control", "gap", "perturbation", "stop_action"
    )
    @classmethod
    def _remove_duplicates(cls, values: tuple) -> tuple:
        """The macro-average would count a duplicate row as another dataset."""
        return tuple(dict.fromkeys(values))


class TrackingSettings(SettingsModel):
    """Experiment trackers, which receive the settings, the learning curves and the results."""

    wandb: Annotated[str, Field(min_length=1)] | None = None
    """Log to this W&B project."""
    mlflow: Annotated[str, Field(min_length=1)] | None = None
    """Log to this MLflow experiment."""
    group: str | None = None
    """The W&B group, and the MLflow tag group. Default: none, or a sweep's directory name."""


class Config(AgentSettings):
    """All settings of a run."""

    agent: str = "dyncur"
    """A name from `agl list agents`, or module:attribute."""
    data: Annotated[tuple[str, ...], Field(min_length=1)] = ("synthetic",)
    """Paths, dataset names, name=path or environment IDs. Several are pooled for training."""
    seed: NonNegativeInt = 0
    """Seed of the initial weights and of all sampling during training."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    cuda_graphs: bool = False
    """Replay training steps as CUDA graphs."""
    budget: int | None = None
    """B: moves per episode. Default: the published budget for the grid."""
    protocol: str = "standard"
    """Validation and test tasks: standard, train, short, uniform, distances such as 4-8, or
    start-by-goal weights as FILE.npy, FILE.csv or module:attribute."""
    train_protocol: str = "train"
    """Training tasks, with the values of `protocol`."""
    cue: CueKind = "aerial"
    """The kind of cue that specifies the goal."""
    gap: Gap = 0.0
    """Fraction of a cell's side that its patch omits."""
    perturbation: PerturbationText = "none"
    """Distortion of the cue and patches: none, field, or terms such as shift=0.1,rotation=30."""
    encoder: str = "texture"
    """Encoder of patches: a name from `agl list encoders`, or module:attribute."""
    goal_encoder: str | None = None
    """Encoder of cues. Default: `encoder`."""
    matcher: str = NO_MATCHER
    """none, a name from `agl list matchers` (such as learned or piis:DIR), or module:attribute."""
    matcher_steps: PositiveInt = 2500
    """Training steps of a trainable matcher."""
    scene_size: PositiveInt | None = None
    """Tile your own large images into scenes with this side in pixels."""
    bands: tuple[PositiveInt, ...] | None = None
    """Band numbers, from 1, to read as red, green and blue, or one number for grey. Default: from
    the band names or colour tags."""
    train_scenes: PositiveInt | None = None
    """Train on only this many scenes of each dataset, evenly spaced."""
    views: PositiveInt = 16
    """Views per training scene: the scene itself, then rotated, mirrored and cropped copies."""
    view_gaps: tuple[Gap, ...] = ()
    """Gaps that the training views cycle through, instead of `gap`."""
    view_perturbations: tuple[PerturbationText, ...] = ()
    """Perturbations that the training views cycle through, instead of `perturbation`."""
    view_cues: tuple[Literal["aerial", "drone"], ...] = ()
    """Cue kinds that the training views cycle through, instead of `cue`."""
    eval: EvaluationSettings = EvaluationSettings()
    tracking: TrackingSettings = TrackingSettings()

    @model_validator(mode="before")
    @classmethod
    def _apply_agent_defaults(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return merge_tables(AGENT_DEFAULTS.get(str(values.get("agent", "dyncur")), {}), values)

    @field_validator("options")
    @classmethod
    def _normalise_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Return what a stored config gives back, so that the two compare equal."""
        try:
            options = json.loads(json.dumps(options, allow_nan=False, sort_keys=True))
            tomli_w.dumps(options)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"values must be finite numbers, text, booleans or lists of those ({error})"
            ) from None
        return {name: table for name, table in options.items() if table}

    @classmethod
    def load(cls, *sources: str | Path, **overrides: Any) -> Self:
        """Build a config from presets, TOML files and keywords.

        Args:
            *sources: Preset names or paths. Later ones take precedence.
            **overrides: Config keys, with dicts for tables. They take precedence over `sources`.

        Raises:
            AGLError: A source cannot be read, or a key or value is invalid.
        """
        return validate_settings(cls, merge_tables(*map(read_toml, sources), overrides))

    def to_toml(self) -> str:
        """Return all settings as TOML, from which `load` restores this config."""
        return format_toml(self)


def resolve_paths(config: Config) -> Config:
    """Return `config` with absolute paths, so that it does not depend on the working directory.

    Raises:
        AGLError: A dataset does not exist.
    """
    from agl_env.core.task_weights import is_weight_file
    from agl_env.data.datasets.catalog import make_spec_absolute

    def resolve_protocol(protocol: str) -> str:
        return str(Path(protocol).expanduser().absolute()) if is_weight_file(protocol) else protocol

    evaluation = {
        "protocol": tuple(map(resolve_protocol, config.eval.protocol)),
        "data": tuple(map(make_spec_absolute, config.eval.data)),
        "goal_encoder": plugins.make_spec_absolute(config.eval.goal_encoder),
    }
    update = {
        "data": tuple(map(make_spec_absolute, config.data)),
        "encoder": plugins.make_spec_absolute(config.encoder),
        "goal_encoder": plugins.make_spec_absolute(config.goal_encoder),
        "matcher": plugins.make_spec_absolute(config.matcher),
        "protocol": resolve_protocol(config.protocol),
        "train_protocol": resolve_protocol(config.train_protocol),
        "eval": config.eval.model_copy(update=evaluation),
    }
    return config.model_copy(update=update)
