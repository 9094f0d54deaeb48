"""`agl embed`."""

import time
from collections.abc import Sequence
from typing import Literal

from agl_env.data.scene import CueKind
from agl_env.settings import SettingsModel
from agl_experiments.cli.parsing import parse_flags


class EmbedFlags(SettingsModel):
    """Encode datasets into the feature cache, whose directory $AGL_CACHE sets."""

    data: tuple[str, ...] = ("synthetic",)
    """Paths, dataset names or name=path."""
    split: Literal["train", "val", "test", "all"] = "all"
    """The scenes to encode."""
    grid: int = 5
    """K: cells along a side."""
    cue: CueKind = "aerial"
    """The kind of cue to encode besides the patches."""
    gap: float = 0.0
    """Fraction of a cell's side that its patch omits."""
    perturbation: str = "none"
    """Distortion of the cue and patches: none, field, or terms such as shift=0.1,rotation=30."""
    encoder: str = "texture"
    """Encoder of patches: a name from `agl list encoders`, or module:attribute."""
    goal_encoder: str | None = None
    """Encoder of cues. Default: `encoder`."""
    scene_size: int | None = None
    """Tile your own large images into scenes with this side in pixels."""
    bands: tuple[int, ...] | None = None
    """Band numbers, from 1, to read as red, green and blue, or one number for grey."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""


def main(arguments: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    flags = parse_flags(EmbedFlags, "embed", arguments)

    from agl_experiments.embed import embed_datasets

    start_time = time.perf_counter()
    count = embed_datasets(**flags.model_dump())
    seconds = time.perf_counter() - start_time
    print(f"{count:,} patches are cached ({seconds:.1f} s, {count / seconds:,.0f} a second)")
