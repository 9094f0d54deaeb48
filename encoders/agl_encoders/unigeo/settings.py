"""UniGeo settings. This module imports no torch, so `--help` stays fast.

Field names are stored in config.toml, job.json and the weights' metadata.
"""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from agl_encoders.retrieval.datasets.settings import (
    MAX_STEP_COUNT,
    RetrievalDataSettings,
    StepCount,
)
from agl_env.settings import SettingsModel, SupervisedSettings, UnitInterval


class DescriptionSettings(SupervisedSettings):
    """Stage I: instruction tuning of the language model's last layers."""

    steps: StepCount = 120
    """Optimizer steps."""
    batch: PositiveInt = 8
    """Instructions per step."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    layers: PositiveInt = 2
    """The number of final decoder layers to train."""
    examples: PositiveInt = 480
    """The number of instructions. Each costs one pass through the frozen layers."""
    shortcut: bool = True
    """Also give the trained layers the heads' features of the image and the box."""
    crop: bool = False
    """Append the region's crop to a region prompt."""


class AlignmentSettings(SupervisedSettings):
    """Stage I: the contrast, matching, grounding and relation heads."""

    steps: StepCount = 1200
    """Optimizer steps."""
    batch: int = Field(default=64, ge=2)
    """Text-image pairs per step."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimizer."""
    lr: PositiveFloat = 0.03
    """Peak learning rate. The default suits Muon; AdamW needs a tenth of it or less."""
    width: int = Field(default=96, ge=8, multiple_of=8)
    """The heads' hidden size."""
    box_weight: NonNegativeFloat = 0.1
    """The weight of the grounding loss."""


class GenerationSettings(SupervisedSettings):
    """Stage II: the pose-conditioned latent DiT."""

    steps: StepCount = 600
    """Optimizer steps of the whole generator."""
    batch: PositiveInt = 24
    """Image pairs per step."""
    lr: PositiveFloat = 2e-3
    """Peak learning rate."""
    data: str | None = None
    """The drone and satellite images. Default: simulated views of the main data."""
    pairs: PositiveInt = 400
    """The number of image pairs. Each costs two passes through the VAE and the vision tower."""
    vae: str = "stabilityai/sd-vae-ft-mse"
    """A diffusers AutoencoderKL, as a Hub name or a directory."""
    size: int = Field(default=64, ge=16, le=1024, multiple_of=16)
    """The side of a generated view, in pixels."""
    width: int = Field(default=96, ge=32, multiple_of=32)
    """The DiT's hidden size."""
    blocks: PositiveInt = 3
    """The number of DiT blocks."""
    patch: int = Field(default=1, ge=1, le=2)
    """The side of a DiT token, in latent pixels."""
    warp: bool = True
    """Also give the DiT the source features, warped by the pose's ground-plane homography."""
    teacher_steps: StepCount = 300
    """Optimizer steps of the pose estimator."""
    warm_up: int = Field(default=20, ge=0, le=MAX_STEP_COUNT)
    """Optimizer steps of the conditioning alone, before the DiT's blocks are trained."""
    pose_weight: NonNegativeFloat = 0.2
    """The weight of the pose loss, the paper's lambda_p."""
    heading_weight: NonNegativeFloat = 0.1
    """The weight of the auxiliary heading loss, the paper's lambda_h."""


class VerificationSettings(SupervisedSettings):
    """Stage III: the verification head, trained on hard negatives."""

    steps: StepCount = 500
    """Optimizer steps."""
    batch: PositiveInt = 32
    """Queries per step."""
    lr: PositiveFloat = 3e-4
    """Peak learning rate."""
    mined: NonNegativeInt = 2
    """Hard negatives per query from the retriever's candidates."""
    generated: NonNegativeInt = 2
    """Hard negatives per query from the generated views."""
    generated_weight: NonNegativeFloat = 0.3
    """The weight of the generated negatives' loss, the paper's lambda_syn."""
    views: PositiveInt = 96
    """The number of generated views from which all queries take negatives."""

    @model_validator(mode="after")
    def _require_negatives(self) -> Self:
        if not self.mined + self.generated:
            raise ValueError("mined and generated cannot both be 0")
        return self


class UniGeoSettings(RetrievalDataSettings):
    """The data, architecture and schedules of the three training stages."""

    train_scenes: PositiveInt = 200
    """Train on this many scenes of a raster dataset, evenly spaced."""
    backbone: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """A SmolVLM, Idefics3 or InternVL model, as a Hub name or a directory."""
    size: int = Field(default=128, ge=16, le=1024)
    """The side of the vision tower's input, in pixels."""
    vision_layers: PositiveInt = 2
    """The heads read the vision tower's states after this many layers."""
    text_layers: PositiveInt = 2
    """The heads read the language model's states after this many layers, all of them frozen."""
    labeller: str = "clip"
    """The encoder that captions imagery without captions."""
    text_length: PositiveInt = 50
    """Texts are truncated to this many tokens."""
    retriever: str = "clip"
    """The encoder whose candidates are mined and re-ranked."""
    seed: NonNegativeInt = 0
    """The seed of initialization and sampling."""
    describe: DescriptionSettings = DescriptionSettings()
    align: AlignmentSettings = AlignmentSettings()
    generate: GenerationSettings = GenerationSettings()
    verify: VerificationSettings = VerificationSettings()

    @property
    def generation_data(self) -> RetrievalDataSettings:
        """The data settings of stage II."""
        values = self.model_dump(include=set(RetrievalDataSettings.model_fields))
        return RetrievalDataSettings.model_validate(
            values | {"data": self.generate.data or self.data}
        )

    def list_plugin_specs(self) -> list[tuple[str, str]]:
        encoders = [("encoder", self.retriever), ("encoder", self.labeller)]
        return super().list_plugin_specs() + self.generation_data.list_plugin_specs() + encoders


class RerankingSettings(SettingsModel):
    """Inference settings. Each switch corresponds to one of the paper's ablations."""

    pool: PositiveInt = 256
    """The number of the retriever's candidates to re-rank, the paper's K0."""
    refine: bool = True
    """Append a detail of the best candidates to a text query."""
    verify: bool = True
    """Score the candidates with the matching head."""
    hard_negatives: bool = True
    """Correct the shortlist with the verification head of stage III."""
    shortlist: PositiveInt = 16
    """The number of candidates that the verification head corrects, the paper's K."""
    alpha: UnitInterval = 0.1
    """The weight of the verification head in the shortlist."""
    beta: tuple[UnitInterval, UnitInterval] = (0.12, 0.55)
    """The refined query's minimum and maximum weight. Equal values fix it."""
    calibrate: bool | None = None
    """Choose the verifier's weight on val; it is 0 unless val shows a gain. Default: on, except
    for a model that was stored without it."""
    retriever_weight: NonNegativeFloat | None = None
    """Skip calibration, and add the retriever's standardized score to each candidate's logit with
    this weight. 0 is the paper's rule."""
    context: int = Field(default=2, ge=1, le=64)
    """The number of candidate images in the refinement prompt."""
    refiner: str | None = None
    """An untuned backbone that refines queries in place of the trained one."""
