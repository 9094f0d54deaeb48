"""First-pass retrievers, whose candidates UniGeo re-ranks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.vectors import encode_cached
from agl_env import plugins
from agl_env.data.io.files import compute_file_digest
from agl_env.errors import AGLError
from agl_env.interfaces import Encoder, get_fingerprint, is_device_movable
from agl_env.store import compute_array_digest, compute_digest

MAX_ADAPTER_WIDTH = 256
IMAGE_SIDE, TEXT_SIDE = 0, 1  # indices into `RetrieverAdapter.sides`


class Retriever(Protocol):
    """Scores texts against the images of one corpus.

    Attributes:
        name: The value of the `retriever` column in results.
        weight: The weight of its standardized score in a candidate's logit, without calibration.
        fingerprint: Changes whenever the scores of the same texts and images would.
    """

    name: str
    weight: float
    fingerprint: str

    def compute_scores(
        self, texts: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Return scores [texts, images] for the images `rows`, or all. None for unknown texts."""


def build_aligned_encoder(spec: str | Encoder, device: torch.device) -> Encoder:
    """Build the encoder `spec` on `device`.

    Raises:
        AGLError: It does not embed texts and aerial images in one space.
    """
    encoder = plugins.build_plugin("encoder", spec)
    if "text" not in encoder.takes or encoder.space("text") != encoder.space("aerial"):
        raise AGLError(
            f"encoder {spec} does not embed texts and images in one space; give one such as clip"
        )
    if is_device_movable(encoder):
        encoder.to(device)
    return encoder


class RetrieverAdapter(nn.Module):
    """One MLP for each modality, on a frozen retriever's vectors of length `input_dim`."""

    # `sides`, `log_scale` and `weight` are stored state_dict keys.
    weight: Tensor  # `Retriever.weight`; nonzero only in models that predate calibration

    def __init__(self, input_dim: int) -> None:
        super().__init__()
        width = min(MAX_ADAPTER_WIDTH, input_dim // 2)
        self.sides = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm1d(input_dim),
                nn.Dropout(0.2),
                nn.Linear(input_dim, 2 * width),
                nn.GELU(),
                nn.Dropout(0.3),
                nn.Linear(2 * width, width),
            )
            for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())
        self.register_buffer("weight", torch.tensor(0.0))

    def forward(self, vectors: Tensor, side: int) -> Tensor:
        """Map `vectors` [N, input_dim] of `IMAGE_SIDE` or `TEXT_SIDE` to unit vectors."""
        return nn.functional.normalize(self.sides[side](vectors.to(self.log_scale.device)).float())


class CosineRetriever:
    """Scores by the cosine of the vectors of `encoder`, after `adapter` if one is given."""

    def __init__(
        self, name: str, encoder: Encoder, corpus: Corpus, adapter: RetrieverAdapter | None = None
    ) -> None:
        self.name, self.encoder, self.adapter = name, encoder, adapter
        self.weight = float(adapter.weight) if adapter else 0.0
        adapter_weights = adapter.state_dict().values() if adapter else ()
        self.fingerprint = compute_digest(
            [get_fingerprint(encoder, kind) for kind in ("aerial", "text")],
            plugins.compute_plugin_digest("encoder", encoder),
            [compute_array_digest(tensor.cpu().numpy()) for tensor in adapter_weights],
        )
        vectors = encode_cached(encoder, [record.image for record in corpus.records], "aerial")
        self.image_vectors = self._adapt_vectors(vectors, IMAGE_SIDE)
        self._text_vectors: dict[str, np.ndarray] = {}

    def _adapt_vectors(self, vectors: np.ndarray, side: int) -> np.ndarray:
        vectors = ranking.normalize_vectors(vectors)
        if not self.adapter:
            return vectors
        with torch.no_grad():
            return self.adapter(torch.tensor(vectors), side).cpu().numpy()

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the unit vectors [N, D] of `texts`."""
        if missing := [text for text in dict.fromkeys(texts) if text not in self._text_vectors]:
            vectors = self._adapt_vectors(encode_cached(self.encoder, missing, "text"), TEXT_SIDE)
            self._text_vectors |= zip(missing, vectors, strict=True)
        return np.stack([self._text_vectors[text] for text in texts])

    def compute_scores(self, texts: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        images = self.image_vectors if rows is None else self.image_vectors[rows]
        return np.stack(list(ranking.iterate_cosine_scores(self.encode_texts(texts), images)))


class MatrixRetriever:
    """Precomputed scores from a .npy file, with rows `corpus.captions`, columns `corpus.records`.

    Raises:
        AGLError: The file is not a numeric array of that shape.
    """

    weight = 0.0

    def __init__(self, path: Path, corpus: Corpus) -> None:
        self.name, self.fingerprint = path.name, compute_file_digest(path)
        shape = len(corpus.captions), len(corpus.records)
        try:
            self.matrix = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise AGLError(f"{path} is not a numeric array; write it with numpy.save") from error
        if self.matrix.shape != shape or self.matrix.dtype.kind not in "fiu":
            raise AGLError(
                f"{path} must hold numbers of shape {shape}, one row per caption and one column "
                f"per image, got {self.matrix.dtype} {self.matrix.shape}"
            )
        # A repeated caption uses its first row.
        self._rows = {text: row for row, (_, text) in reversed(list(enumerate(corpus.captions)))}

    def compute_scores(
        self, texts: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray | None:
        if any(text not in self._rows for text in texts):
            return None
        text_rows = np.array([self._rows[text] for text in texts])
        index = text_rows if rows is None else np.ix_(text_rows, rows)
        return np.array(self.matrix[index], np.float64)
