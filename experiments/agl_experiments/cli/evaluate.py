"""`agl eval`."""

from collections.abc import Sequence
from pathlib import Path

from agl_env.errors import AGLError
from agl_experiments.artifacts import results
from agl_experiments.cli.config_flags import AgentFlags, expand_stop_action, split_option_flags
from agl_experiments.cli.parsing import parse_flags, split_positional_arguments
from agl_experiments.config import EvaluationSettings


class EvalFlags(AgentFlags, EvaluationSettings):
    """Evaluate a run, or an agent that needs no training, on every combination of the lists.

    A run is a directory, pretrained, or hf://OWNER/REPO. MODEL.zip is a Stable-Baselines3 model.
    --options.PLUGIN.ARGUMENT VALUE sets a constructor argument of a plugin.
    """

    out: Path | None = None
    """Write results, routes and a report to this directory. By default results are only printed."""
    trust_code: bool = False
    """Import any module:attribute plugin that the run's config names, or unpickle MODEL.zip."""
    seed: int | None = None
    """Seed for an agent given by name."""


def main(arguments: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    plugin_options, arguments = split_option_flags(arguments)
    sources, arguments = split_positional_arguments(arguments)
    flags = parse_flags(
        EvalFlags, "eval RUN_DIR|AGENT", expand_stop_action(arguments, "--stop-action")
    )
    if len(sources) != 1:
        raise AGLError(
            f"agl eval takes one RUN_DIR or AGENT before any flag, got {len(sources)} of them"
        )

    from agl_experiments.api.evaluation import evaluate_agent

    values = flags.model_dump(exclude_defaults=True)
    values |= {"options": plugin_options} if plugin_options else {}
    results.print_results(evaluate_agent(sources[0], **values))
