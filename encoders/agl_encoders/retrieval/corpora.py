"""Open the `data` setting as a corpus of captioned images."""

from collections.abc import Callable, Sequence

from agl_encoders.retrieval.datasets import text_benchmarks
from agl_encoders.retrieval.datasets.corpus import (
    BoundingBox,
    CaptionedRegion,
    Corpus,
    CorpusRecord,
)
from agl_encoders.retrieval.datasets.cross_view import CellImage
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_env.data.leakage.provenance import compute_source_digests
from agl_env.data.scene import Cue, ImageSource, Scene
from agl_env.data.synthetic.dataset import SyntheticCaption
from agl_env.errors import AGLError

CORPUS_LOADERS = {
    "geotext1652": text_benchmarks.load_geotext1652,
    "uavreason": text_benchmarks.load_uavreason,
}

type Labeller = Callable[[Sequence[ImageSource]], Sequence[str]]


def open_corpus(
    source: RetrievalDataSettings, split: str, labeller: Labeller | None = None
) -> Corpus:
    """Open one split of a text benchmark, or the cells of a raster dataset.

    Args:
        source: The data settings, such as `UniGeo.settings`.
        split: "train", "val" or "test"; for a raster dataset also "all".
        labeller: Captions the cells of a raster split that has no captions.

    Raises:
        AGLError: The data cannot be read, or `labeller` is given and fewer than 2 images have a
            caption.
    """
    name, root = source.resolve_benchmark(CORPUS_LOADERS)
    if root:
        corpus = CORPUS_LOADERS[name](root, split)
    else:
        corpus = _build_cell_corpus(*source.load_scenes(split), labeller)
    if not corpus.records:
        raise AGLError(f"the {split} split of {source.data} has no annotated image")
    if labeller and (captioned_count := len({row for row, _ in corpus.captions})) < 2:
        raise AGLError(
            f"the {split} split of {source.data} has {captioned_count} captioned images; "
            "it needs at least 2"
        )
    return corpus


def _get_regions(cues: Sequence[Cue]) -> list[CaptionedRegion]:
    regions = cues[0].regions if cues and isinstance(cues[0], SyntheticCaption) else ()
    return [CaptionedRegion(BoundingBox.from_corners(*corners), text) for corners, text in regions]


def _build_cell_corpus(name: str, scenes: Sequence[Scene], labeller: Labeller | None) -> Corpus:
    records, label_source = [], "dataset"
    for scene in scenes:
        cues_by_cell: list[list[Cue]] = [[] for _ in range(scene.shape[0] * scene.shape[1])]
        for cue in scene.cues.get("text", ()):
            cues_by_cell[cue.cell].append(cue)
            if isinstance(cue, SyntheticCaption):
                label_source = "synthetic"
        for cell, cues in enumerate(cues_by_cell):
            place, image = f"{scene.id}:{cell}", CellImage(scene.search, scene.shape, cell)
            captions = [str(cue.content) for cue in cues if str(cue.content).strip()]
            records.append(CorpusRecord(image, place, place, captions, _get_regions(cues)))
    if labeller and not any(record.captions for record in records):
        label_source = "model-labelled"
        labels = labeller([record.image for record in records])
        records = [
            record._replace(captions=[label] if label else [])
            for record, label in zip(records, labels, strict=True)
        ]
    digests = frozenset(digest for scene in scenes for digest in compute_source_digests(scene))
    return Corpus(name, records, digests, label_source, scenes)
