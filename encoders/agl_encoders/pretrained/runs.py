"""Locate a trained run: a directory, the one that ships with the package, or one on the Hub."""

from pathlib import Path

from agl_encoders.pretrained.checkpoints import summarize_error
from agl_env.errors import AGLError

PRETRAINED = "pretrained"
PRETRAINED_DIRECTORY = Path(__file__).with_name("run")  # written by `agl package`
HUB_PREFIX = "hf://"
# Nothing else is downloaded: a repository may also hold large results, or code.
HUB_FILES = [
    "config.toml",
    "job.json",
    "training.json",
    "calibration.json",
    "agent.safetensors",
    "matcher.safetensors",
]


def get_pretrained_directory() -> Path:
    """Return the directory of the run that ships with the package.

    Raises:
        AGLError: The installation lacks it.
    """
    if not (PRETRAINED_DIRECTORY / "config.toml").is_file():
        raise AGLError(f"the pretrained run is not in {PRETRAINED_DIRECTORY}; reinstall AGL Suite")
    return PRETRAINED_DIRECTORY


def is_hub_source(source: object) -> bool:
    """Return whether `source` names a repository on the Hugging Face Hub."""
    return isinstance(source, str) and source.startswith(HUB_PREFIX)


def resolve_run_directory(source: str | Path) -> Path:
    """Return the local directory of a run. A Hub repository is downloaded, or read from its cache.

    Args:
        source: A path, or "hf://OWNER/REPO" with an optional "@REVISION".

    Raises:
        AGLError: The repository cannot be downloaded and is not cached.
    """
    if not is_hub_source(source):
        return Path(source).expanduser()

    from huggingface_hub import snapshot_download

    repo, _, revision = str(source).removeprefix(HUB_PREFIX).partition("@")
    try:
        return Path(snapshot_download(repo, revision=revision or None, allow_patterns=HUB_FILES))
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        raise AGLError(
            f"cannot download {source} ({summarize_error(error)}); check the connection and the "
            f"name, which has the form {HUB_PREFIX}OWNER/REPO"
        ) from error
