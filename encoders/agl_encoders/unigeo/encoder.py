"""The encoder `unigeo:DIR`, and the matchers `unigeo:DIR` and `unigeo-score:DIR`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.matchers.head import OffsetHead
from agl_encoders.pretrained.checkpoints import compute_content_digest
from agl_encoders.unigeo.model import FAMILY, UniGeo, list_stage_files
from agl_encoders.unigeo.modules.heads import EncodedBatch
from agl_env import store
from agl_env.data.scene import CUE_KINDS
from agl_env.interfaces import Items


class UniGeoEncoder:
    """Encodes images and texts in one space, as the contrastive vectors of stage I.

    Args:
        directory: The output directory of `agl unigeo train`.
    """

    takes: Sequence[str] = CUE_KINDS

    def __init__(self, directory: str | Path = "") -> None:
        self.name, self.directory = f"{FAMILY}:{directory}", Path(directory).expanduser()
        # Encoding opens neither the stored data nor the retriever, so it imports no plugin.
        self.model = UniGeo.load(directory, "cpu", trust_code=True)
        self.trained_on = self.model.trained_on

    def to(self, device: torch.device) -> Self:
        if device != self.model.device:
            self.model = UniGeo.load(self.directory, device, trust_code=True)
        return self

    @cached_property
    def content(self) -> str:
        """The digest of the weights that the output depends on."""
        return compute_content_digest(list_stage_files(self.directory, 1)[0])

    @property
    def fingerprint(self) -> str:
        return self.model.backbone.compute_fingerprint(FAMILY, self.content)

    def space(self, kind: str) -> str:
        return f"{FAMILY}-{self.content[:12]}"

    def encode(self, items: Items, kind: str) -> np.ndarray:
        return self._encode_with_tokens(items, kind).vector.cpu().numpy()

    def _encode_with_tokens(self, items: Items, kind: str) -> EncodedBatch:
        if kind == "text":
            return self.model.encode_texts(list(items))
        return self.model.encode_images(items)


class VerifierScore(UniGeoEncoder):
    """A matcher whose evidence is stage III's logit that the text describes the patch."""

    takes = ("text",)

    @cached_property
    def content(self) -> str:
        self.model.require_stage(3)
        paths = (list_stage_files(self.directory, stage)[0] for stage in (1, 3))
        return store.compute_digest(*map(compute_content_digest, paths))

    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return float16 [N, 1 + T, width]: each item's vector, then its tokens."""
        vector, tokens = self._encode_with_tokens(items, kind)
        if kind == "text":
            padding = self.model.settings.text_length - tokens.shape[1]
            tokens = nn.functional.pad(tokens, (0, 0, 0, padding))
        return torch.cat([vector[:, None], tokens], 1).half().cpu().numpy()

    def compute_pair_features(self, cue: Tensor, patch: Tensor) -> Tensor:
        """Return [N, 1 + 4 * width] for N descriptor pairs: the logit, Phi and both vectors."""
        descriptors = (rows.to(self.model.device).float() for rows in (cue, patch))
        text, image = (EncodedBatch(rows[:, 0], rows[:, 1:]) for rows in descriptors)
        fused = self.model.heads.fuse_pairs(text, image)
        return torch.cat([self.model.verifier(fused)[:, None], fused, text.vector, image.vector], 1)

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        return self.compute_pair_features(cue, patch)[:, :1]


class UniGeoMatcher(OffsetHead):
    """Predicts the goal's offset from the frozen pair features of `VerifierScore`.

    Args:
        directory: The output directory of `agl unigeo train`.
        steps: Optimizer steps of the offset head.
    """

    takes = ("text",)

    def __init__(self, directory: str = "", steps: int = 2500) -> None:
        verifier = VerifierScore(directory)
        super().__init__(verifier, 1 + 4 * verifier.model.settings.align.width, steps)

    def describe(self, items: Items, kind: str) -> np.ndarray:
        return self.frozen_encoder.describe(items, kind)

    def compute_pair_features(self, cue: Tensor, patch: Tensor) -> Tensor:
        return self.frozen_encoder.compute_pair_features(cue, patch)
