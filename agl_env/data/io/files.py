"""Discovery, classification and content hashing of image files."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from stat import S_ISREG
from typing import NamedTuple

from agl_env.errors import AGLError

log = logging.getLogger("agl")

IMAGE_SUFFIXES = {
    *(".tif", ".tiff", ".btf", ".tf8", ".gtif", ".gtiff", ".geotif", ".geotiff", ".cog"),
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    *(".png", ".webp", ".bmp"),
}
UNSUPPORTED_IMAGE_SUFFIXES = {
    *(".avif", ".dds", ".dib", ".exr", ".gif", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".pam"),
    *(".pbm", ".pcx", ".pgm", ".pnm", ".ppm", ".psb", ".psd", ".qoi", ".tga", ".xcf"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    *(".bil", ".bip", ".bsq", ".ecw", ".ers", ".gpkg", ".h5", ".hdf", ".hdr", ".he5", ".img"),
    *(".kea", ".mbtiles", ".mrf", ".nc", ".nitf", ".ntf", ".pix", ".sid", ".vrt"),
}
SPLIT_DIRECTORY_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_DIRECTORY_NAMES = {"image", "images", "sat"}
INCOMPLETE_MARKER_PREFIX = ".agl-unfinished-"  # followed by the name of the dataset being fetched
CONTACT_SHEET_SUFFIX = "-contact-sheet.png"  # written by `agl data check`; never a scene
_SIDECAR_SUFFIXES = {".ovr", ".msk", ".thm", ".csv", ".json", ".txt", ".xml"}
_LABEL_PATTERN = re.compile(r"(.*[-_. ])?(labels?|masks?|targets?|annotations?|gt)", re.IGNORECASE)
_MAGIC_PATTERN = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<tiff>II[*+]\0|MM\0[*+])|(?P<webp>RIFF....WEBP)"
    rb"|(?P<jpeg2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<bmp>BM....\0\0\0\0)|(?P<gif>GIF8[79]a)"
    rb"|(?P<heif>....ftyp(?:avif|hei[cx]|mif1))",
    re.DOTALL,
)


class FileSignature(NamedTuple):
    """A cache key that changes whenever the file does."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int


def iter_files(root: Path) -> Iterator[Path]:
    """Yield every non-hidden file under `root` in sorted order, following each symlink once.

    Raises:
        AGLError: If a directory cannot be listed.
    """

    def raise_error(error: OSError) -> None:
        raise AGLError(f"cannot list {error.filename}: {error.strerror}; check the path")

    visited = set()
    for directory, subdirectories, names in os.walk(root, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name != "__MACOSX"
        )
        yield from (Path(directory, name) for name in sorted(names) if not name.startswith("."))


def is_image(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.endswith(CONTACT_SHEET_SUFFIX)


def is_unsupported_image(path: Path) -> bool:
    """Return whether `path` is an image, by suffix or by content, that `is_image` rejects."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES or suffix in _SIDECAR_SUFFIXES:
        return False
    try:
        return suffix in UNSUPPORTED_IMAGE_SUFFIXES or detect_image_format(path) is not None
    except AGLError:  # an unreadable file of unknown type, such as a broken symlink
        return False


def detect_image_format(path: Path) -> str | None:
    """Return the format that the file's magic bytes indicate, such as "jpeg", or None.

    Raises:
        AGLError: If `path` is not a readable regular file.
    """
    match = _MAGIC_PATTERN.match(_read_leading_bytes(path))
    return match.lastgroup if match else None


def is_8_bit_png(path: Path) -> bool:
    """Return whether the file is a PNG of at most 8 bits per sample."""
    leading_bytes = _read_leading_bytes(path)
    return leading_bytes.startswith(b"\x89PNG") and leading_bytes[24:25] != b"\x10"


def _read_leading_bytes(path: Path) -> bytes:
    get_file_signature(path)  # rejects a FIFO, which would block
    try:
        with path.open("rb", buffering=0) as stream:
            return stream.read(32)
    except OSError as error:
        raise build_read_error(path, error) from error


def build_read_error(path: Path | str, error: OSError) -> AGLError:
    """Return the error to raise when an existing file cannot be read."""
    return AGLError(f"cannot read {path}: {error.strerror}; check its permissions")


def get_directory_names(root: Path, path: Path) -> list[str]:
    """Return the lower-case names of the directories between `root` and the file `path`."""
    return [part.lower() for part in path.parts[len(root.parts) : -1]]


def is_label(root: Path, path: Path) -> bool:
    """Return whether the name of `path`, or of a directory below `root`, marks a label mask."""
    if _LABEL_PATTERN.fullmatch(path.stem):
        return True
    for name in reversed(get_directory_names(root, path)):
        if name in IMAGE_DIRECTORY_NAMES:  # xBD unpacks to train_images_labels_targets/train/images
            return False
        if _LABEL_PATTERN.fullmatch(name):
            return True
    return path.parent.name == "map" and path.parent.with_name("sat").is_dir()  # MASA's layout


def normalize_stem(name: str) -> str:
    """Return a file name in lower case, without its directories and without an image suffix."""
    path = PureWindowsPath(name.lower())
    return path.stem if path.suffix in IMAGE_SUFFIXES or path.suffix == ".heic" else path.name


def infer_split(
    root: Path, path: Path, names: Mapping[str, str] = SPLIT_DIRECTORY_NAMES
) -> str | None:
    """Return the split that `names` maps a directory between `root` and `path` to, or None."""
    return next((names[name] for name in get_directory_names(root, path) if name in names), None)


def get_file_signature(path: Path) -> FileSignature:
    """Return the path, size and timestamps of a file.

    Raises:
        AGLError: If `path` is not a regular local file.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise AGLError(f"cannot read {path}: {error.strerror}; expected a local file") from error
    if not S_ISREG(status.st_mode):
        raise AGLError(f"{path} is not a regular file; expected a local file")
    absolute_path = str(path.absolute())
    return FileSignature(absolute_path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def compute_file_digest(path: Path) -> str:
    """Return the first 32 hex digits of the file's SHA-256, cached until the file changes.

    Raises:
        AGLError: If `path` is not a readable regular file.
    """
    return _hash_file(get_file_signature(path))


@lru_cache(maxsize=1 << 18)
def _hash_file(signature: FileSignature) -> str:
    try:
        with Path(signature.path).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:32]
    except OSError as error:
        raise build_read_error(signature.path, error) from error


def format_names(names: Iterable[object]) -> str:
    """Join the first three names and count the others, for a one-line message."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:3]) + (f" and {len(texts) - 3} more" if len(texts) > 3 else "")


def warn_skipped(source: object, reason: str, names: Iterable[object]) -> None:
    """Log the count and the first names of the items skipped in `source`, if there are any."""
    if skipped := list(names):
        log.warning("%s: skipped %d %s: %s", source, len(skipped), reason, format_names(skipped))
