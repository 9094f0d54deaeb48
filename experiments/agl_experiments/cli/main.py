"""The `agl` entry point. Subcommands are imported on demand, so that `agl --help` is fast."""

import errno
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

DISTRIBUTION = "agl-suite"
# Subcommand -> its module in this package, and its summary.
COMMANDS = {
    "run": ("run", "embed, pretrain, train, evaluate and report; resumes"),
    "eval": ("evaluate", "score a run or an agent beside the blind optimum"),
    "sweep": ("sweep", "compare variants of a config over seeds; resumes"),
    "report": ("report", "turn result directories into an HTML page, tables and figures"),
    "locate": ("deployment.locate", "find where a photo or a text lies in your own orthophoto"),
    "calibrate": ("deployment.calibrate", "fit or measure the confidence that locate reports"),
    "play": ("play", "search a scene yourself, in the terminal"),
    "package": ("deployment.package", "copy a trained run without local paths, for sharing"),
    "export": ("deployment.export", "record an agent's episodes as a Minari dataset"),
    "embed": ("embed", "encode a dataset into the feature cache"),
    "data": ("data", "fetch, check or import a dataset"),
    "piis": ("retrieval.piis", "train, score or query a drone-to-satellite encoder"),
    "unigeo": ("retrieval.unigeo", "train, score or query a text-to-image re-ranker"),
    "bench": ("bench", "time the suite beside its baselines"),
    "list": ("listing", "list the plugins, presets and environment IDs"),
}
OS_ERROR_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT), "; free some space, and the same command resumes"
    ),
    **dict.fromkeys((errno.EACCES, errno.EROFS), "; --out and $AGL_CACHE must be writable"),
}


class DuplicateFilter(logging.Filter):
    """Drops repeated messages: a run opens a dataset several times, with the same notices."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in self._messages
        self._messages.add(message)
        return is_new


def main(argv: Sequence[str] | None = None) -> int:
    """Run one `agl` command.

    Args:
        argv: The arguments after the program name. By default those of this process.

    Returns:
        The exit status: 2 for invalid input or an OS error, 130 for an interrupt.
    """
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(_format_usage())
        return 0
    if name in ("-V", "--version"):
        from importlib.metadata import version

        print(f"agl {version(DISTRIBUTION)}")
        return 0

    from agl_env.errors import AGLError, build_name_error

    log, handler = logging.getLogger("agl"), logging.StreamHandler()
    handler.addFilter(DuplicateFilter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        if name not in COMMANDS:
            raise build_name_error("command", name, COMMANDS)
        return import_module(f"agl_experiments.cli.{COMMANDS[name][0]}").main(arguments) or 0
    except AGLError as error:
        print(f"agl: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        location = f" at {error.filename}" if error.filename else ""
        remedy = OS_ERROR_REMEDIES.get(error.errno, "")
        print(f"agl: {error.strerror or error}{location}{remedy}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("agl: interrupted; the same command resumes", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)


def _format_usage() -> str:
    lines = [
        "usage: agl COMMAND [--help]",
        "       agl --version",
        "",
        "Active geo-localization: train, evaluate, compare.",
        "",
        *(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items()),
    ]
    return "\n".join(lines)
