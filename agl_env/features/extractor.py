"""The plugins that turn images and texts into observations: two encoders and a matcher."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from agl_env.data.scene import CUE_KINDS, IMAGE_CUE_KINDS, Scene
from agl_env.errors import AGLError, build_name_error, check_integer
from agl_env.interfaces import Encoder, Items, Matcher, is_device_movable, is_encoder_consumer
from agl_env.plugins import build_plugin

if TYPE_CHECKING:
    import torch

MAX_PATCH_SIZE = 1024


class PixelEncoder:
    """The encoder that `encoder=None` selects: resized uint8 pixels [N, side, side, 3]."""

    takes: Collection[str] = IMAGE_CUE_KINDS

    def __init__(self, side: int) -> None:
        self.side = check_integer("patch_size", side, 1, MAX_PATCH_SIZE)
        self.fingerprint = f"pixels-{self.side}"

    def space(self, kind: str) -> str:
        return self.fingerprint

    def encode(self, items: Items, kind: str) -> np.ndarray:
        size = (self.side, self.side)
        return np.stack([np.asarray(Image.fromarray(item).resize(size)) for item in items])


@dataclass(frozen=True)
class FeatureExtractor:
    """The plugins that compute the `patch`, `cue` and `match` observations, in that order."""

    encoder: Encoder
    goal_encoder: Encoder
    matcher: Matcher | None = None

    @classmethod
    def build_feature_extractor(
        cls,
        encoder: Any = "texture",
        goal_encoder: Any = None,
        matcher: Any = None,
        patch_size: int = 64,
    ) -> Self:
        """Build each plugin from an object, a name or "module:attribute".

        Args:
            encoder: Encodes patches. None selects pixel observations.
            goal_encoder: Encodes cues. None selects `encoder`.
            matcher: Compares cues with patches. None omits the `match` observation.
            patch_size: The side of pixel observations.

        Raises:
            AGLError: A plugin cannot be built.
        """
        shares_encoder = goal_encoder in (None, encoder)
        encoder = PixelEncoder(patch_size) if encoder is None else build_plugin("encoder", encoder)
        goal_encoder = encoder if shares_encoder else build_plugin("encoder", goal_encoder)
        matcher = None if matcher is None else build_plugin("matcher", matcher)
        if is_encoder_consumer(matcher):
            matcher.use(encoder, goal_encoder)
        return cls(encoder, goal_encoder, matcher)

    @property
    def plugins(self) -> tuple[Encoder | Matcher, ...]:
        """The encoder, the goal encoder, and the matcher if there is one."""
        encoders = (self.encoder, self.goal_encoder)
        return encoders if self.matcher is None else (*encoders, self.matcher)

    def to(self, device: torch.device) -> Self:
        """Move each plugin that implements `DeviceMovable` to `device`, in place."""
        for plugin in filter(is_device_movable, self.plugins):
            plugin.to(device)
        return self

    def get_embedding_spaces(self, scene: Scene, kind: str) -> tuple[str, str]:
        """Return the embedding spaces of the patches of `scene` and of its cues of this `kind`."""
        if scene.feature_space:
            return scene.feature_space, scene.feature_space
        return self.encoder.space("aerial"), self.goal_encoder.space(kind)

    def check_cue_kind(self, kind: str) -> None:
        """Check that every plugin supports its input when cues are of this `kind`.

        Raises:
            AGLError: `kind` is unknown, or a plugin's `takes` lacks its input kind.
        """
        if kind not in CUE_KINDS:
            raise build_name_error("cue", kind, CUE_KINDS)
        inputs = {"encoder": "aerial", "goal_encoder": kind, "matcher": kind}
        for (role, input_kind), plugin in zip(inputs.items(), self.plugins, strict=False):
            if input_kind not in plugin.takes:
                raise AGLError(
                    f"the {role} ({type(plugin).__name__}) takes {', '.join(sorted(plugin.takes))} "
                    f"but not {input_kind} input; set {role} to one that does"
                )
