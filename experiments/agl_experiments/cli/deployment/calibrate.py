"""`agl calibrate`."""

from collections.abc import Sequence
from typing import Literal

from agl_env.data.scene import CueKind
from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments


class CalibrateFlags(SettingsModel):
    """Fit the confidence of `agl locate` on val scenes and store it in the run, or measure it."""

    measure: Literal["val", "test", "all"] | None = None
    """Fit nothing: print the success rate and the calibration error on this split."""
    data: tuple[str, ...] = ()
    """Datasets. By default the run's."""
    trials: int = 200
    """Searches on each dataset. A third of them have a cue of another scene."""
    cue: CueKind | None = None
    """The kind of cue. By default the run's."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    trust_code: bool = False
    """Import any module:attribute plugin that the run's config names."""


def main(arguments: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    sources, arguments = split_positional_arguments(arguments)
    flags = parse_flags(CalibrateFlags, "calibrate RUN_DIR", arguments)
    if len(sources) != 1:
        raise AGLError(f"agl calibrate takes one RUN_DIR before any flag, got {len(sources)}")

    from agl_experiments.locate.calibrate import calibrate_run, measure_calibration

    options = flags.model_dump(exclude={"measure", "trials"}) | {"trial_count": flags.trials}
    if flags.measure is None:
        weights = calibrate_run(sources[0], **options)
        print(f"stored {len(weights)} calibration weights in {sources[0]}")
        return
    for row in measure_calibration(sources[0], flags.measure, **options):
        values = (f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
        print(", ".join(values))
