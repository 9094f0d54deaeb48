"""The `cosine` matcher: the similarity of the encoders' vectors for the cue and the patch."""

import numpy as np
import torch
from torch import Tensor

from agl_env.interfaces import Encoder, Items, get_fingerprint


class CosineMatcher:
    """Accepts any encoder, and each kind of cue that shares the embedding space of its patches."""

    def use(self, encoder: Encoder, goal_encoder: Encoder) -> None:
        """Set the encoders of aerial patches and of the other kinds of cue."""
        self.encoder, self.goal_encoder = encoder, goal_encoder

    @property
    def takes(self) -> set[str]:
        space, goal_encoder = self.encoder.space("aerial"), self.goal_encoder
        return {"aerial"} | {k for k in goal_encoder.takes if goal_encoder.space(k) == space}

    def _get_encoder(self, kind: str) -> Encoder:
        return self.encoder if kind == "aerial" else self.goal_encoder

    @property
    def fingerprint(self) -> str:
        return "+".join(dict.fromkeys([self.encoder.fingerprint, self.goal_encoder.fingerprint]))

    def fingerprint_of(self, kind: str) -> str:
        """Return the encoder's cache key, since the descriptions are its vectors."""
        return get_fingerprint(self._get_encoder(kind), kind)

    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return the encoder's vectors [N, D]."""
        return self._get_encoder(kind).encode(items, kind)

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        """Return [N, 2]: the cosine, and log(1 - cosine), which separates close matches."""
        cosine = torch.cosine_similarity(cue.flatten(1).float(), patch.flatten(1).float())
        return torch.stack([cosine, (1.001 - cosine).log()], 1)
