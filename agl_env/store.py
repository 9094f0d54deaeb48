"""Stored files: written atomically, tagged with a format version, and free of pickles."""

import hashlib
import json
import os
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from agl_env.errors import AGLError

FORMAT = 1
FORMAT_KEY, CHECKSUM_KEY, METADATA_KEY = "format", "sha256", "notes"  # stored names
MAX_NESTING_DEPTH = 64


def get_cache_directory() -> Path:
    """Return `$AGL_CACHE`, or the platform's cache directory for this suite."""
    return Path(os.environ.get("AGL_CACHE") or user_cache_path("agl-suite"))


def compute_digest(*values: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of `repr(values)`, which must be stable."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def compute_array_digest(array: np.ndarray) -> str:
    """Return a digest of the shape, dtype and elements of `array`."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data  # a view, not a copy
    return compute_digest(array.shape, array.dtype.str, hashlib.sha256(content).digest())


@contextmanager
def write_atomically(path: Path) -> Generator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{token_hex(4)}.partial{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)  # a failed write names no file, or only the temporary one
        raise
    finally:
        if temporary_path.exists():  # on a read-only file system, unlink fails even if it does not
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def check_format(path: Path, version: object) -> None:
    """Check the format `version` that was read from `path`.

    Raises:
        AGLError: `version` is not an integer, or is newer than `FORMAT`.
    """
    if not isinstance(version, int):
        raise AGLError(
            f"{path} has no format version (expected an integer, got {version!r:.20}); "
            "check that it is a file that AGL Suite wrote"
        )
    if version > FORMAT:
        raise AGLError(f"{path} has format {version}, newer than {FORMAT}; upgrade AGL Suite")


def parse_json(text: str | bytes) -> Any:
    """Parse JSON whose nesting is shallow enough for recursive code to process.

    Raises:
        ValueError: `text` is not JSON, or is nested more than `MAX_NESTING_DEPTH` levels deep.
    """
    too_deep = ValueError(f"JSON is nested more than {MAX_NESTING_DEPTH} levels deep")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [content]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return content
        level = [v for each in containers for v in (each.values() if type(each) is dict else each)]
    raise too_deep


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` and the format version to `path` atomically."""
    text = json.dumps({FORMAT_KEY: FORMAT, **content}, indent=1, ensure_ascii=False)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the content that `write_json` stored at `path`.

    Raises:
        AGLError: The file is damaged, or has no supported format version.
    """
    try:
        content = parse_json(path.read_bytes())
    except ValueError as error:
        raise AGLError(f"{path} is damaged ({error}); restore it or delete it") from error
    check_format(path, content.pop(FORMAT_KEY, None) if isinstance(content, dict) else None)
    return content


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        checksum.update(arrays[name].reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], **metadata: Any) -> None:
    """Write `arrays` and JSON-serializable `metadata` to a safetensors file, atomically."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {
        FORMAT_KEY: str(FORMAT),
        CHECKSUM_KEY: _compute_checksum(arrays),
        METADATA_KEY: json.dumps(metadata),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(arrays, header))


@contextmanager
def _open_arrays(path: Path) -> Generator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            check_format(path, int(header[FORMAT_KEY]))
            metadata = parse_json(header[METADATA_KEY])
            if not isinstance(metadata, dict):
                raise ValueError("the metadata is not a JSON object")
            yield file, metadata
    except AGLError:
        raise
    except (SafetensorError, KeyError, ValueError) as error:
        raise AGLError(f"{path} is damaged; restore it, or delete it and run again") from error


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata that `write_arrays` stored at `path`, without reading the arrays.

    Raises:
        AGLError: The header is damaged, or the format version is unsupported.
    """
    with _open_arrays(path) as (_, metadata):
        return metadata


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and the metadata that `write_arrays` stored at `path`.

    Raises:
        AGLError: The file is damaged, or the format version is unsupported.
    """
    with _open_arrays(path) as (file, metadata):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if file.metadata()[CHECKSUM_KEY] != _compute_checksum(arrays):
            raise ValueError("the checksum differs")
        return arrays, metadata
