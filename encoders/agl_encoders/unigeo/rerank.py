"""Re-ranking (eq. 11 and 12): refine the query, verify the pool, correct the shortlist."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.datasets.cross_view import read_images, stream_images
from agl_encoders.retrieval.ranking import Matches, select_top_k
from agl_encoders.unigeo.metrics import split_words
from agl_encoders.unigeo.model import CHUNK_SIZE, UniGeo
from agl_encoders.unigeo.modules import prompting
from agl_encoders.unigeo.modules.heads import EncodedBatch, MatchClassifier
from agl_encoders.unigeo.retrievers import Retriever
from agl_encoders.unigeo.settings import RerankingSettings
from agl_env.data.splits import subsample_items
from agl_env.errors import AGLError

MAX_REFINEMENT_TOKENS = 16
TEXT_TO_IMAGE, IMAGE_TO_TEXT = "text-to-image", "image-to-text"  # stored in results


class Candidates(NamedTuple):
    """One query's retriever scores, and the fused features of its candidate pool."""

    retriever_scores: np.ndarray  # [G]
    pool: np.ndarray  # [P] gallery indices
    fused: Sequence[Tensor] = ()  # Phi [P, F] with the query, then any refined one; () unverified
    refined_query: str | None = None
    beta: float = 0.0  # the refined query's weight


class ScoreWeights(NamedTuple):
    """A candidate's logit is verifier * a head's logit + retriever * its standardized score."""

    verifier: float
    retriever: float


class QuerySet(NamedTuple):
    """Evaluation queries of one direction, and their true matches."""

    direction: str
    rows: Sequence[int]  # the record of each query
    captions: Sequence[str]
    matches: Matches
    gallery_size: int


def compute_reliability(
    cosine: float, pool: np.ndarray, refined_pool: np.ndarray, query: str, refined_query: str
) -> float:
    """Estimate a refinement's reliability, in [0, 1].

    It is the mean of the two queries' `cosine`, their pools' overlap, and the fraction of the
    refined query's words that the original query contains.
    """
    words = set(split_words(refined_query))
    word_overlap = len(words & set(split_words(query))) / max(1, len(words))
    return (max(0.0, min(1.0, cosine)) + np.isin(refined_pool, pool).mean() + word_overlap) / 3


@torch.no_grad()
def _compute_logits(classifier: MatchClassifier, fused: Tensor) -> np.ndarray:
    """Use float64, so that the probabilities of confident candidates do not tie at 1."""
    return classifier(fused).cpu().double().numpy()


class GalleryIndex:
    """The encoded images of `corpus`. A query runs no gallery image through the heads again."""

    def __init__(self, model: UniGeo, corpus: Corpus) -> None:
        self.model, self.corpus = model, corpus
        images = [record.image for record in corpus.records]
        self.images = model.encode_images(stream_images(images), len(images))
        self._details: dict[tuple, str] = {}  # ablations repeat the same refinements

    @cached_property
    def captions(self) -> list[str]:
        """The distinct captions, which are the gallery of an image query."""
        return list(dict.fromkeys(text for _, text in self.corpus.captions))

    @cached_property
    def _encoded_captions(self) -> EncodedBatch:
        return self.model.encode_texts(self.captions)

    def select_queries(self, direction: str, max_count: int) -> QuerySet:
        """Select up to `max_count` evenly spaced captions, or their images, as queries."""
        records = self.corpus.records
        rows, captions = zip(*subsample_items(self.corpus.captions, max_count), strict=True)
        matches = [self.corpus.get_matching_rows(row) for row in rows]
        if direction == TEXT_TO_IMAGE:
            return QuerySet(direction, rows, captions, matches, len(records))
        indices = {text: index for index, text in enumerate(self.captions)}
        matches = [np.unique([indices[t] for i in m for t in records[i].captions]) for m in matches]
        return QuerySet(direction, rows, captions, matches, len(self.captions))

    def find_candidates(
        self, queries: QuerySet, retriever: Retriever, settings: RerankingSettings
    ) -> Iterator[Candidates]:
        """Yield the candidates of each of `queries`, in their direction."""
        if queries.direction == TEXT_TO_IMAGE:
            return self.find_images(queries.captions, retriever, settings)
        return self.find_captions(queries.rows, retriever, settings)

    def find_images(
        self, queries: Sequence[str], retriever: Retriever, settings: RerankingSettings
    ) -> Iterator[Candidates]:
        """Yield the candidate images of each text query.

        Raises:
            AGLError: A query is empty, or `retriever` has no finite scores for it.
        """
        for start in range(0, len(queries), CHUNK_SIZE):
            chunk, candidates = queries[start : start + CHUNK_SIZE], []
            texts = self.model.encode_texts(chunk)
            for i, scores in enumerate(_compute_retriever_scores(retriever, chunk)):
                pool = select_top_k(scores, settings.pool)
                fused = (
                    [self.model.fuse_pairs(texts, i, self.images, pool)] if settings.verify else []
                )
                candidates.append(Candidates(scores, pool, fused))
            if settings.refine:
                yield from self._add_refinements(chunk, texts, candidates, retriever, settings)
            else:
                yield from candidates

    def find_captions(
        self, rows: Sequence[int], retriever: Retriever, settings: RerankingSettings
    ) -> Iterator[Candidates]:
        """Yield the candidate `captions` of the images at `rows`. These are never refined."""
        for start in range(0, len(rows), CHUNK_SIZE):
            chunk = np.array(rows[start : start + CHUNK_SIZE])
            chunk_scores = _compute_retriever_scores(retriever, self.captions, chunk).T
            for row, scores in zip(chunk, chunk_scores, strict=True):
                pool, fused = select_top_k(scores, settings.pool), []
                if settings.verify:
                    fused = [self.model.fuse_pairs(self._encoded_captions, pool, self.images, row)]
                yield Candidates(scores, pool, fused)

    def compute_scores(
        self, candidates: Candidates, weights: ScoreWeights, settings: RerankingSettings
    ) -> np.ndarray:
        """Return one query's final gallery scores [G].

        A verified candidate's score is a probability. The rest of the gallery scores below 0, in
        the retriever's order. Without verification, or with a verifier weight of 0, the scores
        are the retriever's.
        """
        scores, pool, fused, _, beta = candidates
        if not fused or not weights.verifier:
            return scores
        prior = (weights.retriever * (scores - scores.max()) / (scores.std() or 1))[pool]
        matching = [
            expit(weights.verifier * _compute_logits(self.model.heads.matching, features) + prior)
            for features in fused
        ]
        probabilities = (1 - beta) * matching[0] + beta * matching[-1]
        if settings.hard_negatives:
            top, alpha = select_top_k(probabilities, settings.shortlist), settings.alpha
            logits = weights.verifier * _compute_logits(self.model.verifier, fused[0][top])
            probabilities[top] = (1 - alpha) * probabilities[top] + alpha * expit(
                logits + prior[top]
            )
        scores = scores.astype(np.float64) - scores.max() - 1
        scores[pool] = probabilities
        return scores

    def _add_refinements(
        self,
        queries: Sequence[str],
        texts: EncodedBatch,
        candidates: Sequence[Candidates],
        retriever: Retriever,
        settings: RerankingSettings,
    ) -> Iterator[Candidates]:
        """Refine each query, extend its pool with the refined query's, and fuse both with it."""
        model = self.model
        contexts = [self._select_context(each, settings.context) for each in candidates]
        refined_queries = self._refine_queries(queries, contexts, settings.refiner)
        refined_texts = model.encode_texts(refined_queries)
        refined_scores = retriever.compute_scores(refined_queries)
        if refined_scores is None:  # a score matrix has no row for a new text
            refined_scores = (refined_texts.vector @ self.images.vector.T).cpu().numpy()
        for i, (scores, pool, fused, *_) in enumerate(candidates):
            refined_pool = select_top_k(refined_scores[i], settings.pool)
            if not fused:
                yield Candidates(refined_scores[i], refined_pool, (), refined_queries[i], 1.0)
                continue
            cosine = float(texts.vector[i] @ refined_texts.vector[i])
            reliability = compute_reliability(
                cosine, pool, refined_pool, queries[i], refined_queries[i]
            )
            beta = float(np.interp(reliability, (0, 1), settings.beta))
            if len(added := np.setdiff1d(refined_pool, pool)):
                pool = np.concatenate([pool, added])
                fused = [torch.cat([fused[0], model.fuse_pairs(texts, i, self.images, added)])]
            fused = [fused[0], model.fuse_pairs(refined_texts, i, self.images, pool)]
            yield Candidates(scores, pool, fused, refined_queries[i], beta)

    def _select_context(self, candidates: Candidates, count: int) -> np.ndarray:
        if not candidates.fused:
            return candidates.pool[:count]
        logits = _compute_logits(self.model.heads.matching, candidates.fused[0])
        return candidates.pool[select_top_k(logits, count)]

    def _refine_queries(
        self, queries: Sequence[str], contexts: Sequence[np.ndarray], refiner: str | None
    ) -> list[str]:
        model, records = self.model, self.corpus.records
        keys = [
            (query, tuple(rows), refiner) for query, rows in zip(queries, contexts, strict=True)
        ]
        if missing := [key for key in dict.fromkeys(keys) if key not in self._details]:
            backbone = model.build_backbone(refiner) if refiner else model.backbone
            prompts = [
                prompting.build_refinement_prompt(
                    backbone,
                    read_images(records[row].image for row in rows),
                    query,
                    model.settings.text_length,
                )
                for query, rows, _ in missing
            ]
            details = (
                prompting.generate_answers(backbone, prompts, MAX_REFINEMENT_TOKENS)
                if refiner
                else model.generate_answers(prompts, MAX_REFINEMENT_TOKENS)
            )
            self._details |= zip(missing, details, strict=True)
        return [f"{key[0].rstrip('. ')}. {self._details[key]}".strip() for key in keys]


def _compute_retriever_scores(
    retriever: Retriever, texts: Sequence[str], rows: np.ndarray | None = None
) -> np.ndarray:
    scores = retriever.compute_scores(texts, rows)
    if scores is None or not np.isfinite(scores).all():
        raise AGLError(f"retriever {retriever.name} must have finite scores for every query")
    return scores
