"""The flags of `agl piis` and `agl unigeo`. Field names are stored in job.json."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from agl_encoders.piis.settings import PiisSettings
from agl_encoders.unigeo.settings import RerankingSettings, UniGeoSettings
from agl_env.settings import SettingsModel

Split = Literal["train", "val", "test", "all"]


class JobSettings(SettingsModel):
    """The flags of every job."""

    out: Path | None = None
    """The output directory. Default: one under runs/, named after the job."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    trust_code: bool = False
    """Import any module:attribute plugin that a stored model's settings or config.toml name."""


class PiisTrainingFlags(JobSettings, PiisSettings):
    """Train a cross-view encoder. Repeating the command resumes it."""


class UniGeoTrainingFlags(JobSettings, UniGeoSettings):
    """Train UniGeo's stages. Repeating the command resumes it."""

    stage: int = Field(default=3, ge=1, le=3)
    """Stop after this stage. Stages that the output directory holds are kept."""
    start: Path | None = None
    """Copy the stages before --stage from this model directory."""


class InferenceSettings(JobSettings):
    """The data to which a trained model is applied."""

    data: str | None = None
    """A path, a dataset name or name=path. Default: the training data."""
    grid: int | None = None
    """Divide each scene into grid x grid places. Default: as in training."""
    scene_size: PositiveInt | None = None
    """Tile large images into scenes with this side, in pixels. Default: as in training."""
    image_bands: tuple[PositiveInt, ...] | None = None
    """Band numbers, from 1, to read as red, green and blue, or one number for grey. Default: as in
    training."""


class PiisEvaluationSettings(InferenceSettings):
    """Compute recall and AP in both directions and at each flight height."""

    split: Split | None = None
    """The split to evaluate. Default: test, or val if the data has no test split."""
    frozen: bool = True
    """Also evaluate the pretrained backbone, at the same input size."""


class QuerySettings(InferenceSettings):
    """Rank a gallery for one query."""

    split: Split | None = None
    """The gallery. Default: all of a raster dataset, or a benchmark's test split."""
    top: int = Field(default=5, ge=1, le=100)
    """The number of results."""


class UniGeoQuerySettings(QuerySettings, RerankingSettings):
    """Rank a gallery for a description."""


class UniGeoEvaluationSettings(InferenceSettings, RerankingSettings):
    """Evaluate retrieval, understanding and generation."""

    split: Split | None = None
    """The split to evaluate. Default: test, or val if the data has no test split."""
    tasks: tuple[Literal["retrieval", "understanding", "generation"], ...] = ()
    """The tasks to evaluate. Default: all that the trained stages support."""
    queries: PositiveInt = 200
    """The number of retrieval queries, evenly spaced. The gallery is never subsampled."""
    samples: int = Field(default=64, ge=2)
    """The number of descriptions and views to generate."""
    retriever: str | None = None
    """An encoder, or FILE.npy with scores [captions, images]. Default: the model's retriever."""
    val_scores: Path | None = None
    """With a .npy retriever, the same matrix for the val split, to calibrate re-ranking."""
    ablation: bool = False
    """Also evaluate refinement, verification and hard negatives separately."""
    inception: str = "inception_v3.tv_in1k"
    """The timm model whose features FID compares."""
