"""Benchmarks of UniGeo, on its pretrained backbone with untrained heads."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np
import torch

from agl_encoders.pretrained.bfloat16 import BFloat16WeightCache
from agl_encoders.retrieval.corpora import open_corpus
from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.datasets.cross_view import read_images
from agl_encoders.unigeo.model import UniGeo
from agl_encoders.unigeo.modules import prompting
from agl_encoders.unigeo.rerank import GalleryIndex, ScoreWeights
from agl_encoders.unigeo.settings import RerankingSettings, UniGeoSettings
from agl_encoders.unigeo.training.alignment import AlignmentDataset
from agl_env.settings import SupervisedSettings
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model
from agl_experiments.bench.case import Case, Setup

QUERY = "Mostly forest, with a lake in the north. A road leads east."


class RandomRetriever:
    """Returns random scores for one query, so that only the re-ranking is timed."""

    name, fingerprint, weight = "random", "random", 0.0

    def __init__(self, gallery_size: int) -> None:
        self.gallery_size = gallery_size

    def compute_scores(self, texts: object, rows: object = None) -> np.ndarray:
        return np.random.default_rng(0).random((1, self.gallery_size))


class Float32Weights(BFloat16WeightCache):
    """Keeps a baseline's backbone in float32."""

    @contextmanager
    def autocast(self, device: torch.device) -> Generator[None]:
        yield


def _build_model(setup: Setup) -> tuple[UniGeo, Corpus]:
    model = UniGeo(UniGeoSettings(backbone=setup.backbone, train_scenes=11), setup.device)
    model.initialize_stage(1)
    model.verifier = model.heads.matching  # as at the start of stage III
    return model, open_corpus(model.settings, "train")


def _run_query(gallery: GalleryIndex, text: str, settings: RerankingSettings) -> np.ndarray:
    retriever = RandomRetriever(len(gallery.corpus.records))
    (candidates,) = gallery.find_images([text], retriever, settings)
    return gallery.compute_scores(candidates, ScoreWeights(1, 0), settings)


def build_step_case(setup: Setup) -> Case:
    """Time training steps of the heads. The baseline runs the frozen vision layers in each."""
    model, corpus = _build_model(setup)
    dataset, rng = AlignmentDataset(model, corpus), np.random.default_rng(0)
    batch_size, optimizer = model.settings.align.batch, torch.optim.AdamW(model.heads.parameters())
    images = read_images(record.image for record in corpus.records[:batch_size])

    def train_steps() -> int:
        schedule, stage = SupervisedSettings(steps=8), TrainingStage(device=setup.device)
        train_model(model.heads, dataset.compute_losses, schedule, stage, dict, rounds=1)
        return schedule.steps * batch_size

    def train_uncached() -> int:
        model.backbone.compute_feature_maps(images, model.settings.vision_layers)
        optimizer.zero_grad()
        torch.stack(list(dataset.compute_losses(rng).values())).sum().backward()
        optimizer.step()
        return batch_size

    return Case("pairs/s", train_steps, "eager fp32, no cache", train_uncached)


def build_index_case(setup: Setup) -> Case:
    """Time the encoding of gallery images into the cache."""
    (model, corpus), offsets = _build_model(setup), count(1)
    images = read_images(record.image for record in corpus.records[:64])

    def index_images() -> int:
        uncached = np.stack(images) + np.uint8(next(offsets) % 256)
        return len(model.encode_images(uncached).vector)

    @torch.no_grad()
    def index_eagerly() -> int:
        depth = model.settings.vision_layers
        for start in range(0, len(images), 16):
            maps = model.backbone.compute_feature_maps(images[start : start + 16], depth)
            model.heads.encode_images(maps)
        return len(images)

    return Case("images/s", index_images, "plain eager fp32", index_eagerly)


def build_query_case(setup: Setup) -> Case:
    """Time a whole text query, with refinement and verification."""
    (model, corpus), numbers = _build_model(setup), count()
    gallery, retriever = GalleryIndex(model, corpus), RandomRetriever(len(corpus.records))
    weights, float32_weights = model.backbone.bfloat16_cache, Float32Weights(model.backbone.model)

    def run_query() -> int:
        model.backbone.bfloat16_cache = weights
        _run_query(gallery, f"{QUERY} {next(numbers)}", RerankingSettings())
        return 1

    @torch.no_grad()
    def score_singly() -> int:
        model.backbone.bfloat16_cache, query = float32_weights, f"{QUERY} {next(numbers)}"
        (candidates,) = gallery.find_images([query], retriever, RerankingSettings(verify=False))
        for text in (query, candidates.refined_query or query):
            encoded = model.encode_texts([text])
            for row in range(RerankingSettings().pool):
                fused = model.heads.fuse_pairs(encoded, gallery.images.select_rows([row]))
                float(model.heads.matching(fused))
        return 1

    return Case("queries/s", run_query, "eager fp32, one candidate at a time", score_singly)


def build_verify_case(setup: Setup) -> Case:
    """Time the verification of 256 indexed candidates for an uncached text."""
    (model, corpus), numbers = _build_model(setup), count()
    corpus = replace(corpus, records=corpus.records[:256])
    gallery, image = GalleryIndex(model, corpus), corpus.records[0].image.read()

    def verify_pool() -> int:
        return len(_run_query(gallery, f"{QUERY} {next(numbers)}", RerankingSettings(refine=False)))

    def run_backbone() -> int:
        images = [image + np.uint8(next(numbers) % 256) for _ in range(8)]
        prompts = [prompting.Prompt([uncached], QUERY) for uncached in images]
        return len(prompting.generate_answers(model.backbone, prompts, 1))

    return Case("candidates/s", verify_pool, "a full backbone pass for each, batched", run_backbone)
