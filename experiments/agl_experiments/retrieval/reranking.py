"""UniGeo's retrievers, their calibrated weights, and the retrieval task of `agl unigeo eval`."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_encoders.unigeo import calibration
from agl_encoders.unigeo.model import UniGeo
from agl_encoders.unigeo.rerank import IMAGE_TO_TEXT, TEXT_TO_IMAGE, GalleryIndex, ScoreWeights
from agl_encoders.unigeo.retrievers import (
    CosineRetriever,
    MatrixRetriever,
    Retriever,
    build_aligned_encoder,
)
from agl_encoders.unigeo.settings import RerankingSettings
from agl_encoders.unigeo.training.stages import open_labelled_corpus
from agl_encoders.unigeo.training.verification import mine_hard_negatives
from agl_env.data.splits import subsample_items
from agl_env.errors import AGLError
from agl_env.features.cache import FeatureCache
from agl_env.store import compute_digest
from agl_experiments.artifacts.results import ResultRow
from agl_experiments.retrieval import sheets
from agl_experiments.retrieval.sheets import Sheet, SheetTile

RETRIEVER_ONLY = {"refine": False, "verify": False, "hard_negatives": False}
ABLATIONS = {  # the paper's table V
    "refinement only": {"refine": True, "verify": False, "hard_negatives": False},
    "verifier only": {"refine": False, "verify": True, "hard_negatives": False},
    "no refinement": {"refine": False, "verify": True, "hard_negatives": True},
    "no hard negatives": {"refine": True, "verify": True, "hard_negatives": False},
}

log = logging.getLogger("agl")


class Reranker:
    """Re-ranks the results of one or two retrievers on `corpus`.

    Args:
        model: A trained model.
        corpus: The gallery.
        source: The data of `corpus`. Its val split calibrates the verifier's weight.
        settings: The inference settings; fields of a subclass are ignored.
        retriever_spec: An encoder or a .npy score matrix. Defaults to the model's retriever.
        val_scores: The score matrix of the val split, if `retriever_spec` is a matrix.

    Attributes:
        retrievers: That retriever and, if it is the model's own after stage III, its adaptation.
    """

    def __init__(
        self,
        model: UniGeo,
        corpus: Corpus,
        source: RetrievalDataSettings,
        settings: RerankingSettings,
        retriever_spec: str | None = None,
        val_scores: Path | None = None,
    ) -> None:
        values = settings.model_dump(include=set(RerankingSettings.model_fields))
        values["hard_negatives"] &= model.has_stage(3)
        values["calibrate"] = model.calibrate if settings.calibrate is None else settings.calibrate
        values["calibrate"] &= settings.retriever_weight is None
        self.model, self.corpus, self.settings = model, corpus, RerankingSettings(**values)
        self._source, self._spec = source, retriever_spec or model.settings.retriever
        is_matrix = self._spec.lower().endswith(".npy")
        if val_scores and not is_matrix:
            raise AGLError(f"val_scores needs a .npy file as retriever, got {self._spec!r}")
        self.retrievers = self._build_retrievers(corpus, Path(self._spec) if is_matrix else None)
        self._val: Corpus | None = None
        self._val_retrievers: list[Retriever] = []
        if self.settings.calibrate and is_matrix and not val_scores:
            log.warning("not re-ranking: give --val-scores to calibrate, or --retriever-weight")
        elif self.settings.calibrate and (val := self._open_val()):
            self._val, self._val_retrievers = val, self._build_retrievers(val, val_scores)

    def _open_val(self) -> Corpus | None:
        try:
            return open_labelled_corpus(self.model, self._source, "val")
        except AGLError as error:
            log.warning("not re-ranking without --retriever-weight or a val split: %s", error)
            return None

    def _build_retrievers(self, corpus: Corpus, matrix_path: Path | None) -> list[Retriever]:
        model, name = self.model, self._spec
        if matrix_path:
            return [MatrixRetriever(matrix_path.expanduser(), corpus)]
        if name != model.settings.retriever:
            return [CosineRetriever(name, build_aligned_encoder(name, model.device), corpus)]
        frozen = CosineRetriever(name, model.retriever, corpus)
        if not model.has_stage(3):
            return [frozen]
        return [frozen, CosineRetriever(f"{name}, adapted", model.retriever, corpus, model.adapter)]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that the scores depend on, apart from the gallery."""
        refiner = self.settings.refiner and self.model.build_backbone(self.settings.refiner)
        return compute_digest(
            self.model.compute_fingerprint(),
            self.settings.model_dump(),
            refiner and refiner.content_digest,
            self._val and self._val.content_digest,
            [retriever.fingerprint for retriever in self.retrievers + self._val_retrievers],
        )

    @cached_property
    def gallery(self) -> GalleryIndex:
        """The index of `corpus`."""
        return GalleryIndex(self.model, self.corpus)

    @cached_property
    def _val_gallery(self) -> GalleryIndex:
        assert self._val is not None
        return GalleryIndex(self.model, self._val)

    def resolve_weights(self, retriever: Retriever, direction: str) -> ScoreWeights:
        """Return the score weights of one of `retrievers`. Calibrated weights are cached."""
        if not self.settings.calibrate:
            weight = self.settings.retriever_weight
            return ScoreWeights(1.0, retriever.weight if weight is None else weight)
        if not self._val_retrievers:
            return calibration.build_convex_weights(0.0)
        index = self.retrievers.index(retriever)
        cache = FeatureCache(f"calibration-{calibration.CALIBRATION_VERSION}")
        key = compute_digest(self.fingerprint, index, direction)
        if (entry := cache.read(key)) is None:
            log.info("calibrating %s re-ranking of %s on val", direction, retriever.name)
            settings = self.settings.model_copy(update={"verify": True})
            arguments = self._val_gallery, self._val_retrievers[index], direction, settings
            entry = np.array([calibration.calibrate_verifier_weight(*arguments)])
            cache.write(key, entry)
        return calibration.build_convex_weights(float(entry[0]))

    def _configure_method(
        self, retriever: Retriever, direction: str, switches: dict[str, bool]
    ) -> tuple[RerankingSettings, ScoreWeights]:
        settings = self.settings.model_copy(update=switches)
        if not settings.verify:
            return settings, calibration.build_convex_weights(0.0)
        weights = self.resolve_weights(retriever, direction)
        return settings if weights.verifier else settings.model_copy(update=RETRIEVER_ONLY), weights

    def search_images(
        self, queries: Sequence[str], retriever: Retriever
    ) -> Iterator[tuple[np.ndarray, str | None, float]]:
        """Yield each query's gallery scores [G], its refinement if any, and the verifier weight."""
        settings, weights = self._configure_method(retriever, TEXT_TO_IMAGE, {})
        for candidates in self.gallery.find_images(queries, retriever, settings):
            scores = self.gallery.compute_scores(candidates, weights, settings)
            yield scores, candidates.refined_query, weights.verifier

    def evaluate_retrieval(self, query_count: int, ablation: bool) -> Iterator[ResultRow]:
        """Yield a row per direction, retriever and method. Ablations use the first retriever."""
        for direction in (TEXT_TO_IMAGE, IMAGE_TO_TEXT):
            queries = self.gallery.select_queries(direction, query_count)
            sizes = {"queries": len(queries.rows), "gallery": queries.gallery_size}
            for retriever in self.retrievers:
                columns = {"direction": direction, **sizes, "retriever": retriever.name}
                methods = {"retriever": RETRIEVER_ONLY}
                if ablation and retriever is self.retrievers[0]:
                    methods |= self._select_ablations(direction)
                methods["unigeo"] = {}
                for method, switches in methods.items():
                    settings, weights = self._configure_method(retriever, direction, switches)
                    scores = (
                        self.gallery.compute_scores(candidates, weights, settings)
                        for candidates in self.gallery.find_candidates(queries, retriever, settings)
                    )
                    metrics = ranking.compute_retrieval_metrics(
                        scores, queries.matches, trapezoid=False
                    )
                    yield columns | {
                        "method": method,
                        **metrics,
                        "verifier_weight": weights.verifier,
                    }

    def _select_ablations(self, direction: str) -> dict[str, dict[str, bool]]:
        if direction == IMAGE_TO_TEXT:  # image queries are not refined
            return {"verifier only": ABLATIONS["verifier only"]}
        has_verifier = self.model.has_stage(3)
        return {k: v for k, v in ABLATIONS.items() if has_verifier or not v["hard_negatives"]}

    def evaluate_pair_accuracy(self, query_count: int, view_count: int) -> Iterator[ResultRow]:
        """Yield how often the heads of stages I and III rank the true image above a negative."""
        model, retriever = self.model, self.retrievers[0]
        groups = mine_hard_negatives(model, self.corpus, retriever, query_count, 2, 2, view_count)
        columns = {"task": "pair accuracy", "queries": len(groups.positive)}
        for method, head in (("matching head", model.heads.matching), ("unigeo", model.verifier)):
            yield columns | {"method": method} | groups.compute_accuracy(head)

    def build_match_sheet(self, query_count: int) -> Sheet:
        """Show some of the evaluated text queries, each with its true match and top results."""
        queries = self.gallery.select_queries(TEXT_TO_IMAGE, query_count)
        indices = subsample_items(range(len(queries.rows)), sheets.EXAMPLE_COUNT)
        results = self.search_images([queries.captions[i] for i in indices], self.retrievers[0])
        images = [record.image for record in self.corpus.records]
        return [
            sheets.build_example_row(
                SheetTile(None, refined or queries.captions[i]), images, scores, queries.matches[i]
            )
            for i, (scores, refined, _) in zip(indices, results, strict=True)
        ]
