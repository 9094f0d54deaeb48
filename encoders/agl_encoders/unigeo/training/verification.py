"""Stage III: train the verification head on hard negatives (eq. 8), with all else frozen."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.datasets.cross_view import read_images, stream_images
from agl_encoders.unigeo.model import CHUNK_SIZE, UniGeo
from agl_encoders.unigeo.modules.heads import EncodedBatch, MatchClassifier
from agl_encoders.unigeo.retrievers import CosineRetriever, Retriever
from agl_encoders.unigeo.settings import RerankingSettings
from agl_encoders.unigeo.training.adaptation import train_adapter
from agl_encoders.unigeo.training.losses import compute_verification_losses
from agl_env.data.oblique import Pose
from agl_env.data.splits import subsample_items
from agl_env.errors import AGLError
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model

STAGE_NAME = "verify"  # stored: it names the checkpoint and seeds the random generators
MAX_TRAIN_QUERIES, MAX_VAL_QUERIES = 200_000, 500
MINING_POOL_SIZE = RerankingSettings().pool


class HardNegativeGroups(NamedTuple):
    """The fused features Phi of N queries with their own images and with hard negatives."""

    positive: Tensor  # [N, F]
    mined: Tensor  # [N, mined_count, F]
    generated: Tensor  # [N, generated_count, F]

    def compute_accuracy(self, classifier: MatchClassifier) -> dict[str, float]:
        """Return, by kind of negative, the fraction that score below their query's own image."""
        positive_logits = classifier(self.positive)[:, None]
        return {
            kind: float((positive_logits > classifier(negatives)).float().mean())
            for kind, negatives in (("mined", self.mined), ("generated", self.generated))
            if negatives.numel()
        }


def mine_hard_negatives(
    model: UniGeo,
    corpus: Corpus,
    retriever: Retriever,
    max_queries: int,
    mined_count: int,
    generated_count: int = 0,
    view_count: int = 1,
) -> HardNegativeGroups:
    """Select the negatives that the contrastive vectors score highest.

    Args:
        model: A model with stage I, and with stage II if `generated_count` is positive.
        corpus: The queries and images.
        retriever: Supplies the candidates for mined negatives.
        max_queries: The maximum number of captions to use.
        mined_count: Real negatives per query.
        generated_count: Generated negatives per query.
        view_count: The size of the pool of generated views that all queries share.

    Raises:
        AGLError: A caption has no image of another place.
    """
    records, rng = corpus.records, np.random.default_rng(0)
    images = model.encode_images(stream_images([record.image for record in records]))
    view_rows = subsample_items(range(len(records)), view_count)
    if generated_count:
        sources = read_images(records[row].image for row in view_rows)
        views = model.encode_images(model.generate(sources, [Pose.sample(rng) for _ in view_rows]))
    rows_by_caption = defaultdict(list)
    for row, caption in corpus.captions:
        rows_by_caption[caption].append(row)

    queries, chunks = subsample_items(corpus.captions, max_queries), []
    for start in range(0, len(queries), CHUNK_SIZE):
        rows, captions = zip(*queries[start : start + CHUNK_SIZE], strict=True)
        texts, scores = model.encode_texts(captions), retriever.compute_scores(captions)
        assert scores is not None
        is_negative, in_pool = np.ones(scores.shape, bool), np.zeros(scores.shape, bool)
        for i, (row, caption) in enumerate(zip(rows, captions, strict=True)):
            is_negative[i, [*corpus.get_matching_rows(row), *rows_by_caption[caption]]] = False
            negative_scores = np.where(is_negative[i], scores[i], -np.inf)
            in_pool[i, ranking.select_top_k(negative_scores, MINING_POOL_SIZE)] = True
        positive = model.fuse_pairs(texts, np.arange(len(rows)), images, np.array(rows))
        mined = generated = positive[:, None][:, :0]
        if mined_count:
            mined = _fuse_hardest(model, texts, images, in_pool & is_negative, mined_count)
        if generated_count:
            is_allowed = is_negative[:, view_rows]
            generated = _fuse_hardest(model, texts, views, is_allowed, generated_count)
        chunks.append((positive, mined, generated))
    return HardNegativeGroups(*map(torch.cat, zip(*chunks, strict=True)))


def _fuse_hardest(
    model: UniGeo, texts: EncodedBatch, images: EncodedBatch, is_allowed: np.ndarray, count: int
) -> Tensor:
    """Return Phi [N, count, F] of each text with its most similar allowed images."""
    allowed_counts = is_allowed.sum(1)
    if not allowed_counts.all():
        raise AGLError("a caption has no image of another place as a negative; add more places")
    cosines = np.where(is_allowed, (texts.vector @ images.vector.T).cpu().numpy(), -np.inf)
    image_rows = np.stack(
        [  # `resize` repeats the hardest images if fewer than `count` are allowed
            np.resize(ranking.select_top_k(scores, min(count, allowed_count)), count)
            for scores, allowed_count in zip(cosines, allowed_counts, strict=True)
        ]
    )
    text_rows = np.arange(len(image_rows))[:, None]
    return model.fuse_pairs(texts, text_rows, images, image_rows).view(len(image_rows), count, -1)


def train_verification(model: UniGeo, train: Corpus, val: Corpus, stage: TrainingStage) -> None:
    """Train `model.verifier`, starting from the matching head, and then `model.adapter`."""
    settings, verifier, encoder = model.settings.verify, model.verifier, model.retriever
    counts = settings.mined, settings.generated, settings.views
    train_groups = mine_hard_negatives(
        model, train, CosineRetriever("train", encoder, train), MAX_TRAIN_QUERIES, *counts
    )
    val_groups = mine_hard_negatives(
        model, val, CosineRetriever("val", encoder, val), MAX_VAL_QUERIES, mined_count=2
    )
    verifier.load_state_dict(model.heads.matching.state_dict())

    def compute_losses(rng: np.random.Generator) -> dict[str, Tensor]:
        indices = rng.integers(len(train_groups.positive), size=settings.batch)
        positive, mined, generated = (verifier(fused[indices]) for fused in train_groups)
        return compute_verification_losses(positive, mined, generated, settings.generated_weight)

    def compute_val_metrics() -> dict[str, float]:
        return {"score": val_groups.compute_accuracy(verifier)["mined"]}

    train_model(
        verifier, compute_losses, settings, stage.with_name(STAGE_NAME), compute_val_metrics
    )
    train_adapter(model.adapter, encoder, train, val, stage)
