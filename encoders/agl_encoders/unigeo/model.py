"""The UniGeo model: its stored components and its inference methods."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from agl_encoders.pretrained.checkpoints import compute_content_digest, find_trained_weights
from agl_encoders.retrieval.datasets.corpus import BoundingBox
from agl_encoders.retrieval.vectors import encode_cached
from agl_encoders.unigeo.feature_store import FeatureStore
from agl_encoders.unigeo.modules import prompting
from agl_encoders.unigeo.modules.backbone import MultimodalBackbone
from agl_encoders.unigeo.modules.heads import (
    AlignmentHeads,
    EncodedBatch,
    MatchClassifier,
    pool_regions,
)
from agl_encoders.unigeo.modules.prompting import DecoderTail, Prompt
from agl_encoders.unigeo.modules.vae import FrozenVae
from agl_encoders.unigeo.modules.view_generator import (
    GenerationRequest,
    PoseEstimator,
    ViewGenerator,
)
from agl_encoders.unigeo.retrievers import RetrieverAdapter, build_aligned_encoder
from agl_encoders.unigeo.settings import UniGeoSettings
from agl_encoders.versions import (
    PREPROCESSING_VERSION,
    RELEASE_PREPROCESSING_VERSION,
    set_preprocessing_version,
)
from agl_env import store
from agl_env.data.oblique import Pose
from agl_env.errors import AGLError
from agl_env.interfaces import Encoder
from agl_env.plugins import restrict_plugins
from agl_env.training.devices import autocast, select_device
from agl_env.training.weights import load_weights, save_weights

FAMILY = "unigeo"  # stored in the metadata of each weights file
# Stage -> {property of `UniGeo`: stored file stem}, in the order that the files are written.
STAGE_COMPONENTS = {
    1: {"heads": "heads", "tail": "tail"},
    2: {"pose_estimator": "teacher", "view_generator": "painter"},
    3: {"verifier": "verifier", "adapter": "adapter"},
}
CHUNK_SIZE, GENERATION_BATCH_SIZE = 256, 16

type Images = Sequence[np.ndarray] | np.ndarray  # each uint8 [h, w, 3]


def list_stage_files(directory: Path, stage: int) -> list[Path]:
    """Return the weight files of `stage`. The stage is complete once the last one exists."""
    return [directory / f"{stem}.safetensors" for stem in STAGE_COMPONENTS[stage].values()]


class UniGeo:
    """A backbone and the components that the three stages train. Each loads on first use.

    Open a trained model with `UniGeo.load`.

    Attributes:
        settings: The training settings.
        directory: The directory of the weight files.
        trained_on: The content digests of the training data.
        preprocessing_version: The image preprocessing that the components were trained with.
        calibrate: The default of `RerankingSettings.calibrate`.
    """

    def __init__(
        self,
        settings: UniGeoSettings,
        device: str | torch.device = "auto",
        preprocessing_version: int = PREPROCESSING_VERSION,
    ) -> None:
        set_preprocessing_version((), preprocessing_version)  # rejects an unknown version
        self.settings, self.device = settings, select_device(device)
        self.preprocessing_version = preprocessing_version
        self.backbone = self.build_backbone(settings.backbone)
        if (layer_count := settings.text_layers + settings.describe.layers) > self.backbone.depth:
            raise AGLError(
                f"text_layers + describe.layers must be at most {self.backbone.depth} for "
                f"{settings.backbone}, got {layer_count}"
            )
        self.directory: Path | None = None
        self.trained_on: set[str] = set()
        self.calibrate = True
        self._trust_code = True  # the caller wrote `settings`
        self._untrained_stages: set[int] = set()

    @classmethod
    def load(
        cls, directory: str | Path, device: str | torch.device = "auto", trust_code: bool = False
    ) -> Self:
        """Open a trained model.

        Args:
            directory: The output directory of `agl unigeo train`.
            device: "auto", "cpu", "cuda" or "cuda:N".
            trust_code: Allow the `module:attribute` plugins that the stored settings name. Without
                it, an untrusted dataset is rejected here, and an untrusted encoder on first use.

        Raises:
            AGLError: `directory` holds no UniGeo model, names an untrusted dataset, or has a
                backbone whose files have changed.
        """
        path, first_metadata = find_trained_weights(directory, STAGE_COMPONENTS[1]["heads"], FAMILY)
        last_files = (list_stage_files(path.parent, stage)[-1] for stage in STAGE_COMPONENTS)
        stages = [store.read_metadata(file) for file in last_files if file.exists()]
        metadata = stages[-1] if stages else first_metadata
        version = first_metadata.get("preprocessing_version", RELEASE_PREPROCESSING_VERSION)
        settings = UniGeoSettings(**metadata["settings"])
        datasets = [spec for spec in settings.list_plugin_specs() if spec[0] == "dataset"]
        with nullcontext() if trust_code else restrict_plugins(directory, datasets):
            model = cls(settings, device, version)
        model._trust_code = trust_code
        model.directory, model.calibrate = path.parent, metadata.get("calibrate", False)
        model.trained_on = {digest for stage in stages for digest in stage["trained_on"]}
        if first_metadata["backbone"] != model.backbone.content_digest:
            raise AGLError(
                f"{directory} was trained on other weights than {model.settings.backbone} has "
                "now; restore those weights, or train again"
            )
        return model

    def build_backbone(self, name: str) -> MultimodalBackbone:
        """Build an untuned backbone with this model's input size, device and preprocessing."""
        return MultimodalBackbone(name, self.settings.size, self.device, self.preprocessing_version)

    def has_stage(self, stage: int) -> bool:
        """Return whether `directory` holds the trained weights of `stage`."""
        return self.directory is not None and list_stage_files(self.directory, stage)[-1].exists()

    def initialize_stage(self, stage: int) -> None:
        """Build the components of `stage` with new, trainable weights from torch's generator."""
        self._untrained_stages.add(stage)
        for name in STAGE_COMPONENTS[stage]:
            getattr(self, name)

    def save_stage(self, stage: int) -> None:
        """Write the components of `stage` to `directory`."""
        assert self.directory is not None
        paths = list_stage_files(self.directory, stage)
        for name, path in zip(STAGE_COMPONENTS[stage], paths, strict=True):
            save_weights(
                getattr(self, name),
                path,
                family=FAMILY,
                settings=self.settings.model_dump(mode="json"),
                backbone=self.backbone.content_digest,
                trained_on=sorted(self.trained_on),
                preprocessing_version=self.preprocessing_version,
                calibrate=self.calibrate,
            )

    def compute_fingerprint(self) -> str:
        """Digest all stored weights, the backbone and its numeric precision."""
        assert self.directory is not None
        stages = filter(self.has_stage, STAGE_COMPONENTS)
        paths = [path for stage in stages for path in list_stage_files(self.directory, stage)]
        return self.backbone.compute_fingerprint(FAMILY, *map(compute_content_digest, paths))

    def require_stage(self, stage: int) -> None:
        """Raise `AGLError` unless `directory` holds the trained weights of `stage`."""
        if not self.has_stage(stage):
            raise AGLError(
                f"stage {stage} is not trained in {self.directory}; "
                f"run agl unigeo train --stage {stage} with that directory as --out"
            )

    def _prepare_component[M: nn.Module](self, name: str, module: M) -> M:
        """Load and freeze the stored weights of `module`, unless its stage is being trained."""
        stage = next(stage for stage, names in STAGE_COMPONENTS.items() if name in names)
        if stage not in self._untrained_stages:
            self.require_stage(stage)
            stem = STAGE_COMPONENTS[stage][name]
            load_weights(module, find_trained_weights(self.directory or "", stem, FAMILY)[0])
            module.requires_grad_(False)
        return module.to(self.device).eval()

    @cached_property
    def heads(self) -> AlignmentHeads:
        """The contrast, matching, grounding and relation heads of stage I."""
        widths = self.backbone.image_width, self.backbone.text_width, self.settings.align.width
        return self._prepare_component("heads", AlignmentHeads(*widths))

    @cached_property
    def tail(self) -> DecoderTail:
        """The decoder layers of stage I. The first access loads them into `backbone`."""
        layer_count, feature_dim = self.settings.describe.layers, 2 * self.settings.align.width
        return self._prepare_component("tail", DecoderTail(self.backbone, layer_count, feature_dim))

    @cached_property
    def vae(self) -> FrozenVae:
        """The pretrained VAE of stage II."""
        return FrozenVae(self.settings.generate.vae, self.settings.generate.size, self.device)

    @cached_property
    def pose_estimator(self) -> PoseEstimator:
        """The pose teacher of stage II."""
        return self._prepare_component("pose_estimator", PoseEstimator(self.vae.channels))

    @cached_property
    def view_generator(self) -> ViewGenerator:
        """The DiT of stage II."""
        sizes = self.backbone.image_width, self.vae.channels, self.vae.latent_size
        generator = ViewGenerator(self.settings.generate, *sizes)
        return self._prepare_component("view_generator", generator)

    @cached_property
    def verifier(self) -> MatchClassifier:
        """The verification head of stage III."""
        return self._prepare_component("verifier", MatchClassifier(self.settings.align.width))

    @cached_property
    def adapter(self) -> RetrieverAdapter:
        """The retriever's adapter of stage III."""
        (probe,) = encode_cached(self.retriever, ["a place"], "text")
        return self._prepare_component("adapter", RetrieverAdapter(len(probe)))

    @cached_property
    def retriever(self) -> Encoder:
        """The frozen encoder that `settings.retriever` names."""
        return self._build_encoder(self.settings.retriever)

    @cached_property
    def labeller(self) -> Encoder:
        """The frozen encoder that `settings.labeller` names."""
        if self.settings.labeller == self.settings.retriever:
            return self.retriever
        return self._build_encoder(self.settings.labeller)

    def _build_encoder(self, spec: str) -> Encoder:
        with nullcontext() if self._trust_code else restrict_plugins(str(self.directory)):
            encoder = build_aligned_encoder(spec, self.device)
        set_preprocessing_version([encoder], self.preprocessing_version)
        return encoder

    def extract_image_features(
        self, images: Iterable[np.ndarray], count: int | None = None
    ) -> FeatureStore:
        """Cache the backbone features that the heads read. `count` is for the progress bar."""
        return self.backbone.extract_image_features(images, self.settings.vision_layers, count)

    def extract_text_features(self, texts: Sequence[str]) -> FeatureStore:
        """Cache the backbone states that the heads read."""
        max_tokens, depth = self.settings.text_length, self.settings.text_layers
        return self.backbone.extract_text_features(texts, max_tokens, depth)

    @torch.no_grad()
    def encode_image_features(self, features: FeatureStore) -> EncodedBatch:
        """Run the heads on the result of `extract_image_features`."""
        chunks = (features.read_tensor(c, self.device) for c in features.split_indices(CHUNK_SIZE))
        return EncodedBatch.concatenate([self.heads.encode_images(maps) for maps in chunks])

    def encode_images(self, images: Iterable[np.ndarray], count: int | None = None) -> EncodedBatch:
        """Encode uint8 `images` [h, w, 3]. `count` is for the progress bar."""
        return self.encode_image_features(self.extract_image_features(images, count))

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> EncodedBatch:
        """Encode the first `settings.text_length` tokens of each text."""
        features = self.extract_text_features(texts)
        chunks = (features.read_rows(indices) for indices in features.split_indices(CHUNK_SIZE))
        return EncodedBatch.concatenate([self.heads.encode_texts(states) for states in chunks])

    @torch.no_grad()
    def fuse_pairs(
        self, texts: EncodedBatch, text_rows: ArrayLike, images: EncodedBatch, image_rows: ArrayLike
    ) -> Tensor:
        """Return Phi [P, 2 * width] of the P pairs that the two index arrays broadcast to."""
        text_rows, image_rows = (x.flatten() for x in np.broadcast_arrays(text_rows, image_rows))
        fused = []
        for start in range(0, len(text_rows), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            pairs = texts.select_rows(text_rows[chunk]), images.select_rows(image_rows[chunk])
            with autocast(self.device):
                fused.append(self.heads.fuse_pairs(*pairs).float())
        return torch.cat(fused)

    def compute_shortcut_features(self, prompts: Sequence[Prompt]) -> Tensor:
        """Return [N, 2 * width]: each prompt's first image's vector, and its box's features."""
        images = self.encode_images(prompt.images[0] for prompt in prompts)
        boxes = images.vector.new_tensor([prompt.box or (0.5, 0.5, 1, 1) for prompt in prompts])
        regions = pool_regions(images, boxes[:, None]).mean((2, 3))
        features = torch.cat([images.vector * images.vector.shape[1] ** 0.5, regions], 1)
        return features * self.settings.describe.shortcut

    def generate_answers(self, prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
        """Answer each prompt with the trained decoder, in at most `max_tokens`."""
        tail, features = self.tail, self.compute_shortcut_features(prompts)
        return prompting.generate_answers(self.backbone, prompts, max_tokens, tail, features)

    def caption(self, images: Images) -> list[str]:
        """Return a caption for each of `images`, which are uint8 [h, w, 3]."""
        prompts = [Prompt([image], prompting.CAPTION_PROMPT) for image in images]
        return self.generate_answers(prompts, self.settings.text_length)

    def describe(self, images: Images, boxes: Sequence[Sequence[float]]) -> list[str]:
        """Describe one region of each image.

        Args:
            images: N images, uint8 [h, w, 3].
            boxes: N boxes (cx, cy, w, h), as fractions of the image size.

        Raises:
            AGLError: A box is not four numbers in [0, 1].
        """
        pairs, crop = zip(images, boxes, strict=True), self.settings.describe.crop
        prompts = [prompting.build_region_prompt(image, box, crop) for image, box in pairs]
        return self.generate_answers(prompts, self.settings.text_length // 2)

    @torch.no_grad()
    def ground(self, images: Images, texts: Sequence[str]) -> list[BoundingBox]:
        """Return the box that each of N `texts` describes in its image, uint8 [h, w, 3]."""
        boxes = self.heads.predict_boxes(self.encode_texts(texts), self.encode_images(images))
        return [BoundingBox(*box) for box in boxes.tolist()]

    def generate(
        self, images: Images, poses: Sequence[Pose | None], to: str = "drone", seed: int = 0
    ) -> np.ndarray:
        """Generate drone views from satellite images, or the reverse.

        Args:
            images: N source images, uint8 [h, w, 3].
            poses: The drone's pose for each image; None if it is unknown.
            to: The target view, "drone" or "satellite".
            seed: The seed of the initial noise.

        Returns:
            uint8 [N, S, S, 3], where S is `settings.generate.size`.

        Raises:
            AGLError: An argument is invalid, or stage II is not trained.
        """
        if to not in ("drone", "satellite"):
            raise AGLError(f"to must be 'drone' or 'satellite', got {to!r}")
        if len(images) != len(poses):
            raise AGLError(f"expected one pose per image, got {len(poses)} for {len(images)}")
        features, views = self.extract_image_features(images), []
        generator = torch.Generator().manual_seed(seed)
        for indices in features.split_indices(GENERATION_BATCH_SIZE):
            request = GenerationRequest.from_poses(
                features.read_tensor(indices, self.device),
                (poses[index] for index in indices),
                [to == "drone"] * len(indices),
            )
            latents = self.view_generator.sample_latents(request, generator)
            views.append(self.vae.decode_latents(latents))
        return np.concatenate(views)
