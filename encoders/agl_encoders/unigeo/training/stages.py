"""Run one of the three stages. Each trains its own components, with the earlier ones frozen."""

import logging
from collections.abc import Sequence

from agl_encoders.retrieval.corpora import CORPUS_LOADERS, open_corpus
from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.retrieval.datasets.provenance import record_training_split
from agl_encoders.retrieval.datasets.pseudo_labels import generate_captions
from agl_encoders.retrieval.datasets.sampling import open_cross_view_split
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_encoders.unigeo.model import UniGeo
from agl_encoders.unigeo.settings import UniGeoSettings
from agl_encoders.unigeo.training.alignment import train_alignment
from agl_encoders.unigeo.training.description import train_description
from agl_encoders.unigeo.training.generation import train_generation
from agl_encoders.unigeo.training.verification import train_verification
from agl_encoders.versions import PREPROCESSING_VERSION
from agl_env.data.scene import ImageSource
from agl_env.errors import AGLError
from agl_env.interfaces import Encoder
from agl_env.plugins import compute_plugin_digest
from agl_env.store import compute_digest
from agl_env.training.stage import TrainingStage

INITIALIZATION_STAGE_NAME = "stage {}"  # seeds the initial weights of a stage's components

log = logging.getLogger("agl")


def open_labelled_corpus(model: UniGeo, source: RetrievalDataSettings, split: str) -> Corpus:
    """Open a corpus, with model-labelled captions if its imagery has none."""

    def label_images(images: Sequence[ImageSource]) -> list[str]:
        return generate_captions(model.labeller, images)

    return open_corpus(source, split, label_images)


def compute_input_digests(settings: UniGeoSettings, last_stage: int, device: str) -> dict[str, str]:
    """Open and digest the data and the pretrained models of the stages up to `last_stage`.

    Returns:
        Digests by input name. They are stored, and depend on neither paths nor the device.

    Raises:
        AGLError: Data or a model is missing or unsuitable.
    """
    model = UniGeo(settings, device)
    digests = {"backbone": model.backbone.content_digest}
    for split in ("train", "val"):
        corpus = open_corpus(settings, split)
        digests[f"{split}_data"] = corpus.content_digest
        if not corpus.captions:
            log.info(
                "%s has no %s captions; %s will label it", corpus.name, split, settings.labeller
            )
            digests["labeller"] = _compute_encoder_digest(model.labeller)
    if last_stage >= 2:
        if not settings.generate.data and settings.resolve_benchmark(CORPUS_LOADERS)[1]:
            raise AGLError(
                "stage 2 needs drone and satellite images; give --generate.data "
                "university1652=PATH, or a raster dataset"
            )
        views = (open_cross_view_split(settings.generation_data, name) for name in ("train", "val"))
        digests["generation_data"] = compute_digest(*(split.content_digest for split in views))
        digests["vae"] = model.vae.checkpoint.compute_digest()
    if last_stage == 3:
        digests["retriever"] = _compute_encoder_digest(model.retriever)
    return digests


def _compute_encoder_digest(encoder: Encoder) -> str:
    """Use the embedding space, since a fingerprint also depends on the device's precision."""
    return compute_digest(encoder.space("text"), compute_plugin_digest("encoder", encoder))


def train_stage(
    settings: UniGeoSettings,
    number: int,
    stage: TrainingStage,
    preprocessing_version: int = PREPROCESSING_VERSION,
) -> None:
    """Train stage `number` into `stage.checkpoint_directory`, which holds the earlier stages."""
    model = UniGeo(settings, stage.device, preprocessing_version)
    model.directory = stage.checkpoint_directory
    stage.with_name(INITIALIZATION_STAGE_NAME.format(number)).reseed()
    model.initialize_stage(number)
    if number == 2:
        source = settings.generation_data
        train_split, val_split = (open_cross_view_split(source, name) for name in ("train", "val"))
        model.trained_on = record_training_split(train_split)
        train_generation(model, train_split, val_split, stage)
    else:
        train, val = (open_labelled_corpus(model, settings, name) for name in ("train", "val"))
        model.trained_on = record_training_split(train)
        if number == 1:
            train_alignment(model, train, val, stage)
            train_description(model, train, val, stage)
        else:
            train_verification(model, train, val, stage)
    if stage.process_group.is_main_process:
        model.save_stage(number)
    stage.process_group.broadcast_value(None)  # a barrier: the next stage reads those files
