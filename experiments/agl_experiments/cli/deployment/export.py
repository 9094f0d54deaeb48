"""`agl export`."""

from collections.abc import Sequence

from agl_env.errors import AGLError
from agl_experiments.cli.config_flags import AgentFlags
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments
from agl_experiments.integrations.export_settings import ExportSettings

AGENT_KEYS = {"encoder", "matcher", "scene_size", "bands"}


class ExportFlags(AgentFlags, ExportSettings):
    """Record the episodes of a run, or of an agent that needs no training, as a Minari dataset.

    DATASET_ID has the form [NAMESPACE/]NAME-vN. Minari stores it under $MINARI_DATASETS_PATH, by
    default ~/.minari/datasets.
    """


def main(arguments: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    positional, arguments = split_positional_arguments(arguments)
    flags = parse_flags(ExportFlags, "export RUN_DIR|AGENT DATASET_ID", arguments)
    if len(positional) != 2:
        raise AGLError(
            "agl export takes RUN_DIR or AGENT, then DATASET_ID, before any flag; "
            f"got {len(positional)} arguments"
        )

    from agl_experiments.integrations.minari_export import export_episodes

    settings = flags.model_dump(include=AGENT_KEYS, exclude_none=True)
    dataset = export_episodes(
        *positional, settings=settings, **flags.model_dump(exclude=AGENT_KEYS)
    )
    print(
        f"{dataset.id} has {dataset.total_episodes:,} episodes and {dataset.total_steps:,} steps, "
        f"in {dataset.storage.data_path.parent}"
    )
