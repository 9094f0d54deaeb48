"""The base class of pretrained encoders whose preprocessing depends on the run's version."""

from agl_encoders.pretrained.base import PretrainedEncoder
from agl_encoders.pretrained.preprocessing import PhotoFraming
from agl_encoders.versions import PREPROCESSING_VERSION, RELEASE_PREPROCESSING_VERSION


class VersionedEncoder(PretrainedEncoder):
    """From preprocessing version 2 on, it frames ground photos as its model's library does.

    Patches and drone views are resized whole in every version, and keep their cache keys.
    """

    _preprocessing_version = PREPROCESSING_VERSION

    @property
    def preprocessing_version(self) -> int:
        return self._preprocessing_version

    @preprocessing_version.setter
    def preprocessing_version(self, version: int) -> None:
        if version != self._preprocessing_version:
            self._preprocessing_version = version
            for name in ("checkpoint", "content", "network", "weight_cache"):  # cached properties
                vars(self).pop(name, None)

    @property
    def uses_release_preprocessing(self) -> bool:
        return self.preprocessing_version == RELEASE_PREPROCESSING_VERSION

    def _is_framed(self, kind: str) -> bool:
        return kind == "ground" and not self.uses_release_preprocessing

    def differs_from_release(self, kind: str) -> bool:
        """Return whether items of `kind` get other vectors than in preprocessing version 1."""
        return self._is_framed(kind) or bool(self.checkpoint.overrides)

    def _get_framing(self, kind: str) -> PhotoFraming | None:
        return self.network.photo_framing if self._is_framed(kind) else None

    def fingerprint_of(self, kind: str) -> str:
        """Return the cache key of the vectors of one kind."""
        return super().fingerprint + ("-framed" if self._is_framed(kind) else "")

    @property
    def fingerprint(self) -> str:
        return self.fingerprint_of("ground")  # the only key that covers all of the preprocessing
