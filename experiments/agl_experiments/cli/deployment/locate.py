"""`agl locate`."""

from collections.abc import Sequence
from pathlib import Path

from agl_env.data.scene import CueKind
from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments


class LocateFlags(SettingsModel):
    """Find where CUE, a photo or a quoted text, lies in an orthophoto.

    The agent flies over the image, sees only the cells that it visits, and declares. The photo may
    have any size, aspect ratio and heading, and cover 0.7 to 4 cells.
    """

    data: Path
    """The orthophoto: a TIFF, PNG, JPEG, JPEG 2000, WebP or BMP file."""
    out: Path
    """Write result.json, route.png and route.geojson to this directory."""
    model: str = "pretrained"
    """pretrained, a run directory, or hf://OWNER/REPO."""
    start: tuple[float, float] | None = None
    """The start as LAT LON, in degrees. By default the central cell."""
    start_cell: int | None = None
    """The start as a cell: row * columns + column, from 0 at the top left."""
    grid: int | None = None
    """Cells along the image's longer side. By default the model's, or what --cue-width needs."""
    budget: int | None = None
    """The number of moves. By default the published one for the grid."""
    exhaustive: bool = False
    """Examine every cell instead of flying a route."""
    cue_width: float | None = None
    """The width of the ground that the photo shows, in metres, to within a quarter."""
    cue_kind: CueKind | None = None
    """By default aerial (straight down), or text if CUE names no image. drone is 30 to 45 degrees
    off nadir."""
    pixel_size: float | None = None
    """Metres per pixel, for --cue-width on an orthophoto that is not georeferenced."""
    bands: tuple[int, ...] | None = None
    """The orthophoto's band numbers, from 1, to read as RGB, or one for grey."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    trust_code: bool = False
    """Import any module:attribute plugin that the run's config names."""


def main(arguments: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    cues, arguments = split_positional_arguments(arguments)
    flags = parse_flags(LocateFlags, "locate CUE", arguments)
    if len(cues) != 1:
        raise AGLError(
            f"agl locate takes one CUE before any flag, got {len(cues)}; put a text in quotes"
        )

    from agl_experiments.locate.result import format_location
    from agl_experiments.locate.search import locate_cue

    print(f"{format_location(locate_cue(cues[0], **flags.model_dump()))}; see {flags.out}")
