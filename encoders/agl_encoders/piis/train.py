"""Fine-tune the siamese network on drone-satellite pairs."""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from agl_encoders.piis.batches import BatchLoader
from agl_encoders.piis.model import SiameseNetwork
from agl_encoders.pretrained.base import BATCH_SIZES
from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.cross_view import CrossViewSplit, RetrievalSample, read_images
from agl_encoders.retrieval.datasets.sampling import PairSampler
from agl_encoders.retrieval.losses import compute_info_nce_loss, compute_triplet_loss
from agl_env.data.splits import subsample_items
from agl_env.interfaces import Items
from agl_env.training.devices import autocast
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model

STAGE_NAME = "piis"  # stored: it names the checkpoint and seeds the random generators
MAX_VAL_QUERIES = 2000
NEW_PARAMETER_LR_SCALE = 10  # for the parameters that are not pretrained

# Batches prepared in advance, by device type. On a CPU, rendering would compete with the model.
PREFETCH_COUNTS = {"cpu": 0, "cuda": 4}


def compute_pair_losses(model: SiameseNetwork, images: Items) -> dict[str, Tensor]:
    """Compute the variant's loss on B drone `images` followed by their B satellite images."""
    settings = model.settings
    drones, satellites = model(model.preprocessing(images, model.device)).chunk(2)
    if settings.variant == "c":
        return {"triplet": compute_triplet_loss(drones, satellites, settings.margin)}
    logits = model.log_scale.exp() * drones @ satellites.T
    return {"info_nce": compute_info_nce_loss(logits, settings.label_smoothing)}


@torch.no_grad()
def validate_model(model: SiameseNetwork, val: CrossViewSplit) -> dict[str, float]:
    """Return the drone-to-satellite AP, as "score", and "recall@1"."""

    def encode_samples(samples: Sequence[RetrievalSample]) -> np.ndarray:
        batch_size, vectors = BATCH_SIZES[model.device.type], []
        for start in range(0, len(samples), batch_size):
            images = read_images(sample.image for sample in samples[start : start + batch_size])
            with autocast(model.device):
                vectors.append(model(model.preprocessing(images, model.device)).cpu().numpy())
        return np.concatenate(vectors)

    queries = subsample_items(val.drone_queries, MAX_VAL_QUERIES)
    matches = ranking.find_matches([s.place for s in queries], [s.place for s in val.satellites])
    scores = ranking.iterate_cosine_scores(encode_samples(queries), encode_samples(val.satellites))
    metrics = ranking.compute_retrieval_metrics(scores, matches, trapezoid=True)
    return {"score": metrics["ap"], "recall@1": metrics["recall@1"]}


def build_optimizer(model: SiameseNetwork) -> torch.optim.Optimizer:
    """Build the optimizer, with a higher learning rate outside the backbone."""
    new_parameters = [p for name, p in model.named_parameters() if not name.startswith("backbone.")]
    groups: list[dict] = [
        {"params": model.backbone.parameters()},
        {"params": new_parameters, "boost": NEW_PARAMETER_LR_SCALE},
    ]
    if model.settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4, fused=True)
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)


def train_piis(
    model: SiameseNetwork, train: CrossViewSplit, val: CrossViewSplit, stage: TrainingStage
) -> None:
    """Train `model` in place, ending with the weights of the round with the highest AP on `val`."""
    settings, sampler = model.settings, PairSampler(train)
    if settings.epochs:
        steps = settings.epochs * len(train.drones) / (settings.batch * stage.process_group.size)
        settings = settings.model_copy(update={"steps": math.ceil(steps)})
    model.to(stage.device)
    loader = BatchLoader(sampler, settings.batch, PREFETCH_COUNTS[stage.device.type])
    with closing(loader):
        train_model(
            model,
            lambda rng: compute_pair_losses(model, loader.load_batch(rng)),
            settings,
            stage.with_name(STAGE_NAME),
            lambda: validate_model(model, val),
            build_optimizer(model),
            settings.rounds,
        )
