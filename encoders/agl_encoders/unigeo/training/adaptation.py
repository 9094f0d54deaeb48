"""Stage III, second phase: adapt the frozen retriever to UniGeo's training data."""

import numpy as np
import torch
from torch import Tensor

from agl_encoders.muon import Muon
from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.losses import compute_info_nce_loss
from agl_encoders.unigeo.retrievers import IMAGE_SIDE, TEXT_SIDE, CosineRetriever, RetrieverAdapter
from agl_env.data.splits import subsample_items
from agl_env.interfaces import Encoder
from agl_env.settings import SupervisedSettings
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model

STAGE_NAME = "adapter"  # stored: it names the checkpoint and seeds the random generators
ADAPTER_SCHEDULE = SupervisedSettings(steps=400, batch=256, lr=0.02)
MAX_VAL_QUERIES = 500


def train_adapter(
    adapter: RetrieverAdapter, encoder: Encoder, train: Corpus, val: Corpus, stage: TrainingStage
) -> None:
    """Train `adapter` by InfoNCE on the vectors of `encoder`, keeping the best AP on `val`."""
    schedule, frozen = ADAPTER_SCHEDULE, CosineRetriever("train", encoder, train)
    rows, captions = zip(*train.captions, strict=True)
    images, texts = torch.tensor(frozen.image_vectors), torch.tensor(frozen.encode_texts(captions))
    caption_ids = np.unique(captions, return_inverse=True)[1]
    place_ids = np.unique([train.records[row].place for row in rows], return_inverse=True)[1]

    def compute_losses(rng: np.random.Generator) -> dict[str, Tensor]:
        batch = rng.choice(len(rows), min(schedule.batch, len(rows)), replace=False)
        is_positive = np.any(
            [ids[batch, None] == ids[batch] for ids in (caption_ids, place_ids)], 0
        )
        text_vectors = adapter(texts[batch], TEXT_SIDE)
        cosines = text_vectors @ adapter(images[np.take(rows, batch)], IMAGE_SIDE).T
        mask = torch.tensor(is_positive, dtype=torch.float32, device=cosines.device)
        logits = adapter.log_scale.exp() * cosines
        return {"contrast": compute_info_nce_loss(logits, positive_mask=mask)}

    def compute_val_metrics() -> dict[str, float]:
        val_rows, queries = zip(*subsample_items(val.captions, MAX_VAL_QUERIES), strict=True)
        scores = CosineRetriever("val", encoder, val, adapter).compute_scores(queries)
        matches = [val.get_matching_rows(row) for row in val_rows]
        metrics = ranking.compute_retrieval_metrics(scores, matches, trapezoid=False)
        return {"score": metrics["ap"], "recall@10": metrics["recall@10"]}

    stage, optimizer = stage.with_name(STAGE_NAME), Muon(adapter.parameters(), schedule.lr)
    train_model(adapter, compute_losses, schedule, stage, compute_val_metrics, optimizer)
