"""Stage I, first phase: train the heads on frozen tokens (eq. 4 without the answer loss).

The heads read states from below the layers that the second phase trains. The phases therefore
share no trained weight, and running them in turn minimizes the paper's joint loss.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.muon import Muon
from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.corpus import Corpus, CorpusRecord
from agl_encoders.retrieval.datasets.cross_view import stream_images
from agl_encoders.retrieval.losses import compute_info_nce_loss
from agl_encoders.unigeo.model import UniGeo
from agl_encoders.unigeo.modules.heads import EncodedBatch
from agl_encoders.unigeo.training.losses import compute_box_loss, compute_relation_loss
from agl_env.data.splits import subsample_items
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model

STAGE_NAME = "align"  # stored: it names the checkpoint and seeds the random generators
MAX_VAL_QUERIES = 500
# This fraction of captions is repeated with a region's sentence appended, like a refined query.
EXTENDED_CAPTION_FRACTION = 0.15


class AlignmentDataset:
    """The frozen backbone features of `corpus`, and the heads' losses on them."""

    def __init__(self, model: UniGeo, corpus: Corpus) -> None:
        self.model, self.corpus, records = model, corpus, corpus.records
        images = stream_images([record.image for record in records])
        self.image_features = model.extract_image_features(images, len(records))
        with_regions = [(row, text) for row, text in corpus.captions if records[row].regions]
        extended_count = max(1, round(EXTENDED_CAPTION_FRACTION * len(with_regions)))
        self.pairs = corpus.captions + [
            (row, f"{text} {records[row].regions[row % len(records[row].regions)].text}")
            for row, text in subsample_items(with_regions, extended_count)
        ]
        texts = [text for _, text in self.pairs]
        texts += [region.text for record in records for region in record.regions]
        self.text_indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        self.text_features = model.extract_text_features(list(self.text_indices))

    def _encode_texts(self, texts: Sequence[str]) -> EncodedBatch:
        states = self.text_features.read_rows(self.text_indices[text] for text in texts)
        return self.model.heads.encode_texts(states)

    def compute_losses(self, rng: np.random.Generator) -> dict[str, Tensor]:
        """Sample a batch, and compute the contrast, matching, box and relation losses."""
        heads, device, corpus = self.model.heads, self.model.device, self.corpus
        batch_size = min(self.model.settings.align.batch, len(self.pairs))
        indices = rng.choice(len(self.pairs), batch_size, replace=False)
        rows, captions = zip(*(self.pairs[index] for index in indices), strict=True)
        images = heads.encode_images(self.image_features.read_tensor(rows, device))
        texts = self._encode_texts(captions)

        # Another image of the place, or one with an identical caption, is not a negative.
        matches = (set(corpus.get_matching_rows(row)) for row in rows)
        is_positive = torch.tensor(
            [
                [row in matching or caption in corpus.records[row].captions for row in rows]
                for matching, caption in zip(matches, captions, strict=True)
            ],
            device=device,
        )
        logits = heads.log_scale.exp() * texts.vector @ images.vector.T
        return {
            "contrast": compute_info_nce_loss(logits, positive_mask=is_positive.float()),
            "matching": self._compute_matching_loss(texts, images, logits.detach(), is_positive),
            **self._compute_region_losses([corpus.records[row] for row in rows], images, rng),
        }

    def _compute_matching_loss(
        self, texts: EncodedBatch, images: EncodedBatch, logits: Tensor, is_positive: Tensor
    ) -> Tensor:
        """Classify each positive pair, and one hard negative per text and per image."""
        heads, diagonal = self.model.heads, torch.arange(len(logits), device=logits.device)
        # With Gumbel noise, argmax samples a negative from the softmax of the logits.
        noise = -torch.empty(logits.shape, device=logits.device).exponential_().log()
        noisy = (logits + noise).masked_fill(is_positive, -torch.inf)
        text_rows = torch.cat([diagonal, diagonal, noisy.argmax(0)])
        image_rows = torch.cat([diagonal, noisy.argmax(1), diagonal])
        fused = heads.fuse_pairs(texts.select_rows(text_rows), images.select_rows(image_rows))
        targets = is_positive[text_rows, image_rows].float()
        return nn.functional.binary_cross_entropy_with_logits(heads.matching(fused), targets)

    def _compute_region_losses(
        self, records: Sequence[CorpusRecord], images: EncodedBatch, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        heads, device = self.model.heads, self.model.device
        regions = [[r.regions[i] for i in rng.permutation(len(r.regions))[:2]] for r in records]
        losses = dict.fromkeys(("box", "relation"), torch.zeros((), device=device))
        if rows := [row for row, sampled in enumerate(regions) if sampled]:
            boxes = torch.tensor([regions[row][0].box for row in rows], device=device)
            texts = self._encode_texts([regions[row][0].text for row in rows])
            predicted = heads.predict_boxes(texts, images.select_rows(rows))
            losses["box"] = self.model.settings.align.box_weight * compute_box_loss(
                predicted, boxes
            )
        if rows := [row for row, sampled in enumerate(regions) if len(sampled) == 2]:
            boxes = torch.tensor([[r.box for r in regions[row]] for row in rows], device=device)
            use_geometry = torch.rand(len(rows), device=device) < 0.5
            logits = heads.predict_relations(images.select_rows(rows), boxes, use_geometry)
            losses["relation"] = compute_relation_loss(logits, boxes)
        return losses

    def compute_val_metrics(self) -> dict[str, float]:
        """Return the contrastive vectors' text-to-image AP, as "score", and "recall@10"."""
        rows, captions = zip(*subsample_items(self.corpus.captions, MAX_VAL_QUERIES), strict=True)
        gallery = self.model.encode_image_features(self.image_features).vector.cpu().numpy()
        queries = self._encode_texts(captions).vector.cpu().numpy()
        scores = ranking.iterate_cosine_scores(queries, gallery)
        matches = [self.corpus.get_matching_rows(row) for row in rows]
        metrics = ranking.compute_retrieval_metrics(scores, matches, trapezoid=False)
        return {"score": metrics["ap"], "recall@10": metrics["recall@10"]}


def train_alignment(model: UniGeo, train: Corpus, val: Corpus, stage: TrainingStage) -> None:
    """Train `model.heads`, ending with the weights that have the highest AP on `val`."""
    train_set, val_set = AlignmentDataset(model, train), AlignmentDataset(model, val)
    settings, parameters = model.settings.align, model.heads.parameters()
    optimizer = (
        Muon(parameters, settings.lr)
        if settings.optimizer == "muon"
        else torch.optim.AdamW(parameters, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    )
    train_model(
        model.heads,
        train_set.compute_losses,
        settings,
        stage.with_name(STAGE_NAME),
        val_set.compute_val_metrics,
        optimizer,
    )
