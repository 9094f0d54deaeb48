"""`agl piis train`, `eval` and `search` as Python functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps

from agl_encoders.piis.encoder import Piis
from agl_encoders.piis.model import WEIGHTS_FILE, SiameseNetwork
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.piis.train import train_piis
from agl_encoders.pretrained.timm_encoder import Timm
from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.datasets.cross_view import RetrievalSample, RetrievalTask
from agl_encoders.retrieval.datasets.provenance import is_held_out, record_training_split
from agl_encoders.retrieval.datasets.sampling import open_cross_view_split
from agl_encoders.retrieval.vectors import encode_cached
from agl_env import store
from agl_env.data.raster import open_photo
from agl_env.data.splits import subsample_items
from agl_env.interfaces import Encoder, get_fingerprint
from agl_env.training.devices import select_device
from agl_env.training.stage import TrainingStage
from agl_experiments.artifacts.results import ResultRow
from agl_experiments.artifacts.training_log import write_training_summary
from agl_experiments.config import validate_settings
from agl_experiments.retrieval import jobs, sheets
from agl_experiments.retrieval.limits import check_piis_memory
from agl_experiments.retrieval.settings import PiisEvaluationSettings, QuerySettings
from agl_experiments.retrieval.sheets import Sheet, SheetTile

INITIALIZATION_STAGE_NAME = "build"  # seeds the initial weights
BANDS_FILE = "bands.png"


def train(settings: PiisSettings, out: str | Path | None = None, device: str = "auto") -> Path:
    """Train a cross-view encoder, or resume its training.

    Args:
        settings: The data, architecture and schedule.
        out: The output directory. Defaults to one under runs/.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        The model's directory.

    Raises:
        AGLError: The data or the backbone cannot be read, a batch cannot fit in memory, or `out`
            holds a job with other settings or inputs.
    """
    backbone = jobs.resolve_model_name(settings.backbone)
    settings = settings.model_copy(
        update={"data": settings.get_absolute_data(), "backbone": backbone}
    )
    check_piis_memory(settings, select_device(device))
    train_split, val_split = (open_cross_view_split(settings, name) for name in ("train", "val"))
    TrainingStage(INITIALIZATION_STAGE_NAME, settings.seed).reseed()
    model = SiameseNetwork.from_pretrained(settings)
    job = {"command": "piis train", **settings.model_dump(mode="json")}
    job["imagery"] = store.compute_digest(sorted(train_split.source_digests))
    directory = jobs.resolve_output_directory(out, job)
    job["inputs"] = {
        "train_data": train_split.content_digest,
        "val_data": val_split.content_digest,
        "backbone": Timm(settings.backbone, settings.size).content,
    }
    with jobs.open_training_job(directory, job, settings, device, ("batch", "size")) as stage:
        process_group = stage.process_group
        if not process_group.broadcast_value((directory / WEIGHTS_FILE).exists()):
            train_piis(model, train_split, val_split, stage)
            if process_group.is_main_process:
                model.save(directory, record_training_split(train_split))
        if process_group.is_main_process:
            write_training_summary(directory)
    return directory


def evaluate(directory: str | Path, **flags: Any) -> list[ResultRow]:
    """Evaluate retrieval in both directions, and write the results and contact sheets.

    Args:
        directory: The model's directory.
        **flags: The fields of `PiisEvaluationSettings`.

    Returns:
        One row for each direction, flight height and method.

    Raises:
        AGLError: The model or the data cannot be read, or `out` holds another job.
    """
    settings = validate_settings(PiisEvaluationSettings, flags)
    trained = Piis(directory).to(settings.device)
    stored = trained.settings
    source = jobs.resolve_data_settings(directory, stored, settings)
    split_name = settings.split or source.select_evaluation_split()
    split = open_cross_view_split(source, split_name)
    tasks = list(split.iterate_tasks())
    encoders: dict[str, Encoder] = {
        f"piis-{stored.variant}" if stored.module else "fine-tuned": trained
    }
    if settings.frozen:
        encoders["frozen"] = Timm(stored.backbone, stored.size).to(settings.device)
    models = [encoder.space("aerial") for encoder in encoders.values()]
    held_out = is_held_out(split, trained.trained_on)
    inputs = {name: get_fingerprint(encoder, "aerial") for name, encoder in encoders.items()}
    inputs["data"], identity = split.content_digest, {"split": split_name, "models": models}
    with jobs.open_inference_job("piis eval", settings, source, inputs, **identity) as output:
        for task in tasks:
            columns = {
                "data": split.label,
                "split": split_name,
                "direction": task.direction,
                "height": task.height,
                "queries": len(task.queries),
                "gallery": len(task.gallery),
                "seed": stored.seed,
                "held_out": held_out,
            }
            for method, encoder in encoders.items():
                queries = _encode_samples(encoder, task.queries, task.kinds[0])
                gallery = _encode_samples(encoder, task.gallery, task.kinds[1])
                scores = ranking.iterate_cosine_scores(queries, gallery)
                metrics = ranking.compute_retrieval_metrics(scores, task.matches, trapezoid=True)
                output.rows.append(columns | {"method": method} | metrics)
                if encoder is trained and task is tasks[0]:
                    output.sheets[sheets.MATCHES_FILE] = _build_match_sheet(task, queries, gallery)
        if stored.module:
            output.sheets[BANDS_FILE] = _build_attention_sheet(trained.network.module, tasks[0])
    return output.rows


def search(directory: str | Path, image: str | Path, **flags: Any) -> list[ResultRow]:
    """Find the satellite images that best match a drone image.

    Args:
        directory: The model's directory.
        image: The path of the query image.
        **flags: The fields of `QuerySettings`.

    Returns:
        The `top` results, best first.

    Raises:
        AGLError: The model, the image or the data cannot be read, or `out` holds another job.
    """
    settings, query = validate_settings(QuerySettings, flags), open_photo(Path(image))
    encoder = Piis(directory).to(settings.device)
    source = jobs.resolve_data_settings(directory, encoder.settings, settings)
    pixels = query.read()
    split = open_cross_view_split(source, settings.split or source.default_gallery_split)
    gallery, identity = split.satellites, {"model": encoder.content, "query": query.digest()}
    inputs = {"data": split.content_digest, "model": encoder.fingerprint}
    with jobs.open_inference_job("piis search", settings, source, inputs, **identity) as output:
        (scores,) = ranking.iterate_cosine_scores(
            encoder.encode([pixels], "drone"), _encode_samples(encoder, gallery, "aerial")
        )
        columns, tiles = (
            {"query": str(image), "gallery": len(gallery)},
            [SheetTile(pixels, "query")],
        )
        for rank, index in enumerate(ranking.select_top_k(scores, settings.top), 1):
            sample, score = gallery[index], float(scores[index])
            output.rows.append(columns | {"rank": rank, "place": sample.place, "score": score})
            tiles.append(SheetTile(sample.image.read(), sample.place))
        output.sheets[sheets.MATCHES_FILE] = sheets.wrap_tiles(tiles)
    return output.rows


def _encode_samples(encoder: Encoder, samples: Sequence[RetrievalSample], kind: str) -> np.ndarray:
    return encode_cached(encoder, [sample.image for sample in samples], kind)


def _build_match_sheet(task: RetrievalTask, queries: np.ndarray, gallery: np.ndarray) -> Sheet:
    indices = subsample_items(range(len(queries)), sheets.EXAMPLE_COUNT)
    example_scores = ranking.iterate_cosine_scores(queries[indices], gallery)
    images = [sample.image for sample in task.gallery]
    return [
        sheets.build_example_row(
            SheetTile(task.queries[index].image.read(), "query"),
            images,
            scores,
            task.matches[index],
        )
        for index, scores in zip(indices, example_scores, strict=True)
    ]


@torch.no_grad()
def _build_attention_sheet(model: Any, task: RetrievalTask) -> Sheet:
    """Red is amplified and blue is attenuated. Each map's caption gives its own colour range."""
    images = [sample.image.read() for sample in subsample_items(task.queries, sheets.EXAMPLE_COUNT)]
    attention, band_indices = model.compute_attention(model.preprocessing(images, model.device))
    edges, rows = model.settings.bands, []
    for image, maps in zip(images, attention.cpu().numpy(), strict=True):
        row = [SheetTile(image, "query")]
        for band, weights in zip(band_indices, maps, strict=True):
            normalized = 0.5 + (weights - 1) / (2 * np.abs(weights - 1).max() + 1e-9)
            colors = colormaps["coolwarm"](normalized, bytes=True)[..., :3].copy()
            caption = f"from {edges[band]:.3g}: {weights.min():.2f} to {weights.max():.2f}"
            row.append(SheetTile(colors, caption))
        rows.append(row)
    return rows
