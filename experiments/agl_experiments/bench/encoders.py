"""Benchmarks of CLIP, PIIS and gallery ranking, on real architectures with random weights."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from secrets import token_hex
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from agl_encoders.piis import train
from agl_encoders.piis.batches import BatchLoader
from agl_encoders.piis.model import SiameseNetwork
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.pretrained.base import BATCH_SIZES, LoadedModel, PretrainedEncoder
from agl_encoders.pretrained.checkpoints import Checkpoint
from agl_encoders.pretrained.preprocessing import Preprocessing
from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.cross_view import read_images
from agl_encoders.retrieval.datasets.sampling import PairSampler, open_cross_view_split
from agl_encoders.retrieval.vectors import encode_cached
from agl_env.data.scene import IMAGE_CUE_KINDS, ImageSource, extract_patches
from agl_env.data.synthetic import Synthetic
from agl_env.settings import SupervisedSettings
from agl_env.training.devices import autocast
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model
from agl_experiments.bench.case import Case, Setup, Work, create_counted_work
from agl_experiments.embed import embed_datasets

EAGER_BASELINE = "plain eager fp32"
MEAN = STD = (0.5, 0.5, 0.5)
UNIVERSITY_PLACE_COUNT = 951

type EncodeFunction = Callable[[list[np.ndarray]], np.ndarray]


class UntrainedEncoder(PretrainedEncoder):
    """Runs a given network through the encoding path of pretrained encoders."""

    takes, fingerprint = IMAGE_CUE_KINDS, ""

    def __init__(self, network: LoadedModel, device: torch.device) -> None:
        super().__init__("untrained")
        network.module.requires_grad_(False)
        self.network = network
        self.to(device)

    def invalidate_cache(self) -> Self:
        """Take a new fingerprint, so that every cache look-up misses."""
        self.fingerprint = token_hex()
        return self

    def locate_checkpoint(self) -> Checkpoint:
        return Checkpoint(Path())

    def load_model(self, checkpoint: Checkpoint) -> LoadedModel:
        return self.network


def build_clip_case(setup: Setup) -> Case:
    """Time `agl embed` with ViT-B/32, from JPEG files into the cache."""
    import open_clip

    model = open_clip.CLIP(**open_clip.get_model_config("ViT-B-32-quickgelu")).eval()
    transform, device = open_clip.image_transform(224, is_train=False), setup.device
    network = LoadedModel(model, Preprocessing((224, 224), MEAN, STD), model.encode_image)
    encoder = UntrainedEncoder(network, device)
    for scene in Synthetic(train=200 if device.type == "cuda" else 2).scenes("train", 5):
        image = Image.fromarray(scene.search.read()).resize((500, 500))
        image.save(setup.scratch / f"{scene.id}.jpg")

    def embed_directory() -> int:
        data = [f"folder={setup.scratch}"]
        return embed_datasets(data, encoder=encoder.invalidate_cache(), device=str(device))

    @torch.no_grad()
    def encode_singly() -> int:
        patches = extract_patches(np.array(Image.open(next(setup.scratch.glob("*.jpg")))), (5, 5))
        for patch in patches:
            model.encode_image(transform(Image.fromarray(patch))[None].to(device)).cpu()
        return len(patches)

    return Case("patches/s", embed_directory, "fp32, one patch at a time", encode_singly)


def _build_network(setup: Setup, **overrides: Any) -> SiameseNetwork:
    import timm

    settings = PiisSettings(train_scenes=8, **overrides)
    recipe = {"preprocessing": {"size": (settings.size,) * 2, "mean": MEAN, "std": STD}}
    model = SiameseNetwork(timm.create_model(settings.backbone), settings, recipe)
    return model.to(setup.device).eval()


def build_piis_step_case(setup: Setup) -> Case:
    """Time training steps of PIIS-N, including the rendering of their views."""
    model, rng = _build_network(setup), np.random.default_rng(0)
    sampler = PairSampler(open_cross_view_split(model.settings, "train"))
    step_count, batch_size = 20 if setup.device.type == "cuda" else 2, model.settings.batch
    optimizer, eager_model = train.build_optimizer(model), deepcopy(model).train()
    eager_optimizer = torch.optim.AdamW(eager_model.parameters())

    loader = BatchLoader(sampler, batch_size, train.PREFETCH_COUNTS[setup.device.type])
    eager_loader = BatchLoader(sampler, batch_size)

    def train_steps() -> None:
        train_model(
            model,
            lambda round_rng: train.compute_pair_losses(model, loader.load_batch(round_rng)),
            SupervisedSettings(steps=step_count, lr=1e-4),
            TrainingStage(device=setup.device),
            dict,
            optimizer,
            rounds=1,
        )

    def train_eagerly() -> None:
        for _ in range(step_count):
            eager_optimizer.zero_grad()
            images = eager_loader.load_batch(rng)
            train.compute_pair_losses(eager_model, images)["info_nce"].backward()
            torch.nn.utils.clip_grad_norm_(eager_model.parameters(), 1.0)
            eager_optimizer.step()

    count = step_count * batch_size
    return Case(
        "pairs/s",
        create_counted_work(train_steps, count),
        EAGER_BASELINE,
        create_counted_work(train_eagerly, count),
    )


def _prepare_indexing(setup: Setup) -> tuple[UntrainedEncoder, EncodeFunction, list[ImageSource]]:
    """Return an encoder, a direct call of the same network, and a gallery."""
    model = _build_network(setup)

    @torch.no_grad()
    def encode_eagerly(images: list[np.ndarray]) -> np.ndarray:
        return model(model.preprocessing(images, setup.device)).cpu().numpy()

    samples = open_cross_view_split(model.settings, "train").satellites
    encoder = UntrainedEncoder(LoadedModel(model, model.preprocessing, model), setup.device)
    return encoder, encode_eagerly, [sample.image for sample in samples]


def build_piis_index_case(setup: Setup) -> Case:
    """Time the encoding of a gallery into the cache."""
    encoder, encode_eagerly, gallery = _prepare_indexing(setup)
    size = BATCH_SIZES[setup.device.type]

    def index_gallery() -> int:
        return len(encode_cached(encoder.invalidate_cache(), gallery, "aerial"))

    def index_eagerly() -> int:
        batches = (gallery[start : start + size] for start in range(0, len(gallery), size))
        return sum(len(encode_eagerly([image.read() for image in batch])) for batch in batches)

    return Case("images/s", index_gallery, EAGER_BASELINE, index_eagerly)


def build_piis_query_case(setup: Setup) -> Case:
    """Time single image queries against a gallery of University-1652's size."""
    encoder, encode_eagerly, gallery = _prepare_indexing(setup)
    images = read_images(gallery[:10])
    shape = UNIVERSITY_PLACE_COUNT, encode_eagerly(images[:1]).shape[1]
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32)

    def build_work(encode: EncodeFunction) -> Work:
        def run_queries() -> int:
            for image in images:
                (scores,) = ranking.iterate_cosine_scores(encode([image]), vectors)
                ranking.select_top_k(scores, 5)
            return len(images)

        return run_queries

    work = build_work(lambda batch: encoder.encode(batch, "drone"))
    return Case("queries/s", work, EAGER_BASELINE, build_work(encode_eagerly))


def build_piis_module_case(setup: Setup, variant: str, size: int) -> Case:
    """Time inference with and without the module. A ratio of 0.91 is an overhead of 10%."""
    pixels = torch.randn(max(2, 32 * 64**2 // size**2), 3, size, size, device=setup.device)

    def build_work(module: bool) -> Work:
        model = _build_network(setup, variant=variant, size=size, module=module)

        def run_inference() -> int:
            with torch.inference_mode(), autocast(setup.device):
                return sum(len(model(pixels)) for _ in range(10))  # one call is too short to time

        return run_inference

    return Case("images/s", build_work(True), "the backbone alone", build_work(False))


def build_ranking_case(setup: Setup, query_count: int, gallery_size: int) -> Case:
    """Time all retrieval metrics, on vectors of PIIS-C's length."""
    rng, counts = np.random.default_rng(0), (query_count, gallery_size)
    place_count = min(*counts, UNIVERSITY_PLACE_COUNT)
    queries, gallery = (rng.standard_normal((count, 2048), np.float32) for count in counts)

    def compute_metrics() -> int:
        matches = ranking.find_matches(*((np.arange(n) % place_count).tolist() for n in counts))
        scores = ranking.iterate_cosine_scores(queries, gallery)
        ranking.compute_retrieval_metrics(scores, matches, trapezoid=True)
        return query_count

    def sort_singly() -> int:
        return len([np.argsort(gallery @ query) for query in queries[: 1_000_000 // gallery_size]])

    return Case("queries/s", compute_metrics, "a full sort for each query", sort_singly)
