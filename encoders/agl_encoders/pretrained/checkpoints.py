"""Locate a model's files in a directory or on the Hugging Face Hub, and digest their content."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl_env import store
from agl_env.data.io.files import compute_file_digest, get_file_signature
from agl_env.errors import AGLError

# Seconds. A more recently modified file could change again without a change in its timestamps.
MIN_CACHED_FILE_AGE = 2.0
MAX_ERROR_LENGTH = 200


@dataclass(frozen=True)
class Checkpoint:
    """The files and settings that determine a model.

    Attributes:
        weights: The weight file.
        config: The config file, if the model has one.
        settings: Any other value that determines the model. Its `repr` is digested.
        overrides: Keyword arguments of the model's constructor that correct the files' own
            settings. Their `repr` is digested if there are any.
    """

    weights: Path
    config: Path | None = None
    settings: Any = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def compute_digest(self) -> str:
        """Return a digest of the files' content and the settings, independent of the paths."""
        config_digest = self.config and compute_file_digest(self.config)
        parts = [compute_content_digest(self.weights), config_digest, self.settings]
        return store.compute_digest(*parts, *([self.overrides] if self.overrides else []))


def memoize_for_file[T](
    path: Path, name: str, compute: Callable[[Path], T], *dependencies: object
) -> T:
    """Return `compute(path)`, cached on disk while the file is unmodified.

    Args:
        path: The file.
        name: The name under which the value is stored.
        compute: Returns a JSON value.
        dependencies: Other inputs of `compute`, whose `repr` is part of the cache key.
    """
    status = path.stat()
    key = store.compute_digest(get_file_signature(path), status.st_ino, *dependencies)
    cache_path = store.get_cache_directory() / "weights" / f"{key}.json"
    with suppress(OSError, AGLError, KeyError):
        return store.read_json(cache_path)[name]
    is_cacheable = time.time() - status.st_ctime > MIN_CACHED_FILE_AGE
    value = compute(path)
    if is_cacheable:
        with suppress(OSError):  # a read-only cache only costs reading the file again
            store.write_json(cache_path, {name: value})
    return value


def compute_content_digest(path: Path) -> str:
    """Return the digest of a file's content, which is read only if the file is new or modified."""
    return memoize_for_file(path, "digest", compute_file_digest)


def find_local_checkpoint(
    directory: str, config_name: str, weight_names: Sequence[str]
) -> Checkpoint:
    """Locate a model in a directory.

    Args:
        directory: The model's directory.
        config_name: The name of its config file.
        weight_names: Names of weight files, in order of preference.

    Returns:
        The config and the first weight file that exists.

    Raises:
        AGLError: If the directory, the config or every weight file is missing.
    """
    root = Path(directory).expanduser()
    required = f"{config_name} and {weight_names[0]}"
    if not root.is_dir():
        raise AGLError(f"directory {directory} does not exist; give one that contains {required}")
    weight_paths = [root / name for name in weight_names if (root / name).is_file()]
    if not weight_paths or not (root / config_name).is_file():
        raise AGLError(
            f"{directory} has no {config_name if weight_paths else weight_names[0]}; "
            f"it must contain the model's {required}"
        )
    return Checkpoint(weight_paths[0], root / config_name)


def find_hub_checkpoint(repo: str, config_name: str, weight_names: Sequence[str]) -> Checkpoint:
    """Like `find_local_checkpoint`, for a Hub repository. Both files are of one revision."""
    config_path = download_hub_file(repo, [config_name])
    weight_path = download_hub_file(repo, weight_names, revision=config_path.parent.name)
    return Checkpoint(weight_path, config_path)


def download_hub_file(repo: str, names: Sequence[str], revision: str | None = None) -> Path:
    """Download a file from the Hub. A file that is already cached causes no request.

    Args:
        repo: OWNER/NAME of the repository.
        names: File names, in order of preference.
        revision: A commit; by default the main branch.

    Returns:
        The local path of the first file that the repository has.

    Raises:
        AGLError: If the repository has none of the files, or cannot be reached.
    """
    import huggingface_hub as hub

    try:
        for name in names:
            if isinstance(path := hub.try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(path)
        for name in names[:-1]:
            try:
                return Path(hub.hf_hub_download(repo, name, revision=revision))
            except hub.errors.LocalEntryNotFoundError:  # a connection error, not a missing file
                raise
            except hub.errors.EntryNotFoundError:
                continue
        return Path(hub.hf_hub_download(repo, names[-1], revision=revision))
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        raise AGLError(
            f"cannot download {names[0]} of {repo} from the Hugging Face Hub "
            f"({summarize_error(error)}); check the name and the connection, "
            "or give a directory that contains the model"
        ) from error


def find_trained_weights(
    directory: str | Path, name: str, family: str
) -> tuple[Path, dict[str, Any]]:
    """Locate a weight file in the output directory of `agl piis train` or `agl unigeo train`.

    Args:
        directory: The output directory.
        name: The file's name without its suffix.
        family: "piis" or "unigeo".

    Returns:
        The file's path and its metadata.

    Raises:
        AGLError: If the file is missing or belongs to another family.
    """
    path = Path(directory).expanduser() / f"{name}.safetensors"
    remedy = f"give the --out of `agl {family} train`"
    if not str(directory) or not path.parent.is_dir():
        raise AGLError(f"directory {str(directory)!r} does not exist; {remedy}")
    if not path.is_file():
        raise AGLError(f"{directory} has no {path.name}; {remedy}, and let that finish")
    metadata = store.read_metadata(path)
    if metadata.get("family") != family:
        raise AGLError(f"{path} holds another architecture; {remedy}")
    return path, metadata


def summarize_error(error: Exception) -> str:
    """Return the first sentence of a library's error message, on one line."""
    summary = " ".join(str(error).split()).split(". ")[0].rstrip(".") or type(error).__name__
    return summary if len(summary) <= MAX_ERROR_LENGTH else f"{summary[:MAX_ERROR_LENGTH]}..."
