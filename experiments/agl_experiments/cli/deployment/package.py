"""`agl package`."""

from collections.abc import Sequence
from pathlib import Path

from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments


class PackageFlags(SettingsModel):
    """Copy the weights and settings of a trained run, without local paths, for sharing."""

    out: Path
    """A new or empty directory, or an earlier package, which is replaced."""
    trust_code: bool = False
    """Import any module:attribute plugin that the run's config names."""


def main(arguments: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    sources, arguments = split_positional_arguments(arguments)
    flags = parse_flags(PackageFlags, "package RUN_DIR", arguments)
    if len(sources) != 1:
        raise AGLError(f"agl package takes one RUN_DIR before any flag, got {len(sources)} of them")

    from agl_experiments.artifacts.packaging import package_run

    paths = package_run(sources[0], flags.out, trust_code=flags.trust_code)
    size = sum(path.stat().st_size for path in paths)
    print(f"{flags.out} has {len(paths)} files, {size / 1e6:.2f} MB")
