"""The preprocessing version, by which a stored run keeps the vectors that it was trained on."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from agl_env.errors import AGLError

# Every image is stretched to the model's input size. A run that records no version has this one.
RELEASE_PREPROCESSING_VERSION = 1
# Ground photos are framed as the model's own library frames them, and an open_clip weight file gets
# the activation and the normalisation that it was trained with.
PREPROCESSING_VERSION = 2


@runtime_checkable
class VersionedPreprocessing(Protocol):
    """An encoder or matcher whose output depends on the preprocessing version."""

    preprocessing_version: int


def set_preprocessing_version(plugins: Iterable[object], version: int) -> None:
    """Select the preprocessing of every plugin that has versions, and ignore the others.

    Args:
        plugins: Encoders and matchers; `None` is allowed.
        version: The version that a run recorded.

    Raises:
        AGLError: If `version` is unknown.
    """
    if version not in range(RELEASE_PREPROCESSING_VERSION, PREPROCESSING_VERSION + 1):
        raise AGLError(
            f"preprocessing version must be in [{RELEASE_PREPROCESSING_VERSION}, "
            f"{PREPROCESSING_VERSION}], got {version!r}; upgrade AGL Suite to open a newer run"
        )
    for plugin in plugins:
        if isinstance(plugin, VersionedPreprocessing):
            plugin.preprocessing_version = version
