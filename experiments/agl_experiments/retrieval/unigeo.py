"""`agl unigeo train`, `eval` and `search` as Python functions."""

import shutil
from pathlib import Path
from typing import Any

from agl_encoders.pretrained.checkpoints import compute_content_digest
from agl_encoders.pretrained.timm_encoder import Timm
from agl_encoders.retrieval import ranking
from agl_encoders.retrieval.corpora import open_corpus
from agl_encoders.retrieval.datasets.provenance import is_held_out
from agl_encoders.retrieval.datasets.sampling import open_cross_view_split
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_encoders.unigeo.evaluate import evaluate_boxes, evaluate_descriptions, evaluate_generation
from agl_encoders.unigeo.model import STAGE_COMPONENTS, UniGeo, list_stage_files
from agl_encoders.unigeo.settings import UniGeoSettings
from agl_encoders.unigeo.training.stages import (
    compute_input_digests,
    open_labelled_corpus,
    train_stage,
)
from agl_encoders.versions import PREPROCESSING_VERSION
from agl_env import plugins, store
from agl_env.data.splits import subsample_items
from agl_env.errors import AGLError
from agl_env.interfaces import get_fingerprint
from agl_env.training.devices import select_device
from agl_experiments.artifacts.output_directory import Job
from agl_experiments.artifacts.results import ResultRow
from agl_experiments.artifacts.training_log import write_training_summary
from agl_experiments.config import validate_settings
from agl_experiments.retrieval import jobs, sheets
from agl_experiments.retrieval.limits import check_unigeo_memory
from agl_experiments.retrieval.reranking import Reranker
from agl_experiments.retrieval.settings import (
    InferenceSettings,
    UniGeoEvaluationSettings,
    UniGeoQuerySettings,
)
from agl_experiments.retrieval.sheets import SheetTile

VIEWS_FILE, VIEW_EXAMPLE_COUNT = "views.png", 8
MEMORY_KEYS = ("size", "align.batch", "describe.batch", "generate.batch")


def train(
    settings: UniGeoSettings,
    out: str | Path | None = None,
    device: str = "auto",
    stage: int = 3,
    start: str | Path | None = None,
) -> Path:
    """Train the stages that the output directory lacks.

    Args:
        settings: The data, architecture and schedules.
        out: The output directory. Defaults to one under runs/.
        device: "auto", "cpu", "cuda" or "cuda:N".
        stage: The last stage to train, from 1 to 3.
        start: A model directory from which to copy the stages before `stage`.

    Returns:
        The model's directory.

    Raises:
        AGLError: The data or a pretrained model cannot be read, the settings cannot fit in
            memory, or `out` or `start` holds a job with other settings or inputs.
    """
    settings = _resolve_paths(settings)
    check_unigeo_memory(settings, select_device(device))
    job = {"command": "unigeo train", **settings.model_dump(mode="json")}
    directory = jobs.resolve_output_directory(out, job)
    job["inputs"] = compute_input_digests(settings, stage, device)
    # Stages that exist already determine the preprocessing of the others.
    version = (jobs.read_stored_job(directory) or {}).get(
        "preprocessing_version", PREPROCESSING_VERSION
    )
    reused_files = []
    if start:
        start_model = UniGeo.load(start, device, trust_code=True)  # only its files are used
        reused_files = _find_reusable_files(start_model, job, stage)
        version = start_model.preprocessing_version
    job["preprocessing_version"] = version
    with jobs.open_training_job(directory, job, settings, device, MEMORY_KEYS) as training_stage:
        process_group = training_stage.process_group
        for path in reused_files:
            if process_group.is_main_process and not (directory / path.name).exists():
                with store.write_atomically(directory / path.name) as temporary_path:
                    shutil.copyfile(path, temporary_path)
        for number in range(1, stage + 1):
            if not process_group.broadcast_value(list_stage_files(directory, number)[-1].exists()):
                jobs.log.info("training stage %d on %s", number, training_stage.device)
                train_stage(settings, number, training_stage, version)
                if process_group.is_main_process:
                    write_training_summary(directory)
    return directory


def evaluate(directory: str | Path, **flags: Any) -> list[ResultRow]:
    """Evaluate retrieval, understanding and generation, and write the results and contact sheets.

    Args:
        directory: The model's directory.
        **flags: The fields of `UniGeoEvaluationSettings`.

    Returns:
        The result rows. Those of retrieval have a "direction", the others a "task".

    Raises:
        AGLError: The model or the data cannot be read, or `out` holds another job.
    """
    settings = validate_settings(UniGeoEvaluationSettings, flags)
    model, source = _load_model(directory, settings)
    split = settings.split or source.select_evaluation_split()
    tasks = settings.tasks or ["retrieval", "understanding", *["generation"] * model.has_stage(2)]
    corpus = open_labelled_corpus(model, source, split)
    columns: ResultRow = {
        "data": corpus.name,
        "split": split,
        "labels": corpus.label_source,
        "seed": model.settings.seed,
        "held_out": is_held_out(corpus, model.trained_on),
    }
    # Open every input first, so that a missing one fails before the output directory is created.
    inputs = {"data": corpus.content_digest, "model": model.compute_fingerprint()}
    if "retrieval" in tasks:
        reranker = Reranker(
            model, corpus, source, settings, settings.retriever, settings.val_scores
        )
        inputs["reranking"] = reranker.fingerprint
    if "generation" in tasks:
        model.require_stage(2)
        view_source = model.settings.generation_data if model.settings.generate.data else source
        views = open_cross_view_split(view_source, split)
        inception = Timm(settings.inception).to(model.device)
        inputs["generation_data"], inputs["vae"] = (
            views.content_digest,
            model.vae.checkpoint.compute_digest(),
        )
        inputs["inception"] = get_fingerprint(inception, "aerial")
    identity = {"split": split, "model": _compute_weight_digests(model)}
    with jobs.open_inference_job("unigeo eval", settings, source, inputs, **identity) as output:
        rows: list[ResultRow] = []
        if "retrieval" in tasks:
            rows += reranker.evaluate_retrieval(settings.queries, settings.ablation)
            output.sheets[sheets.MATCHES_FILE] = reranker.build_match_sheet(settings.queries)
            if model.has_stage(3):
                rows += reranker.evaluate_pair_accuracy(settings.queries, settings.samples)
        if "understanding" in tasks:
            rows += evaluate_boxes(model, corpus)
            rows += evaluate_descriptions(model, corpus, settings.samples)
        output.rows += [columns | row for row in rows]
        if "generation" in tasks:
            rows, images = evaluate_generation(model, views, settings.samples, inception)
            held_out = is_held_out(views, model.trained_on)
            columns |= {"data": views.label, "labels": None, "held_out": held_out}
            output.rows += [columns | row for row in rows]
            output.sheets[VIEWS_FILE] = [
                [SheetTile(image, label) for image in subsample_items(values, VIEW_EXAMPLE_COUNT)]
                for label, values in images.items()
            ]
    return output.rows


def search(directory: str | Path, text: str, **flags: Any) -> list[ResultRow]:
    """Find the images that best match a description.

    Args:
        directory: The model's directory.
        text: The query.
        **flags: The fields of `UniGeoQuerySettings`.

    Returns:
        The `top` results, best first.

    Raises:
        AGLError: `text` is empty, the model or the data cannot be read, or `out` holds another job.
    """
    settings = validate_settings(UniGeoQuerySettings, flags)
    model, source = _load_model(directory, settings)
    model.encode_texts([text])  # rejects an empty query before the gallery is indexed
    corpus = open_corpus(source, settings.split or source.default_gallery_split)
    reranker = Reranker(model, corpus, source, settings)
    identity = {"model": _compute_weight_digests(model), "query": text}
    inputs = {"data": corpus.content_digest, "reranking": reranker.fingerprint}
    with jobs.open_inference_job("unigeo search", settings, source, inputs, **identity) as output:
        ((scores, refined, weight),) = reranker.search_images([text], reranker.retrievers[-1])
        columns = {
            "query": text,
            "refined": refined,
            "gallery": len(scores),
            "verifier_weight": weight,
        }
        tiles = [SheetTile(None, refined or text)]
        for rank, index in enumerate(ranking.select_top_k(scores, settings.top), 1):
            record, score = corpus.records[index], float(scores[index])
            output.rows.append(columns | {"rank": rank, "place": record.name, "score": score})
            tiles.append(SheetTile(record.image.read(), record.name))
        output.sheets[sheets.MATCHES_FILE] = sheets.wrap_tiles(tiles)
    return output.rows


def _load_model(
    directory: str | Path, settings: InferenceSettings
) -> tuple[UniGeo, RetrievalDataSettings]:
    # Loading imports no plugin. `resolve_data_settings` checks them all, with the flags in view.
    model = UniGeo.load(directory, settings.device, trust_code=True)
    return model, jobs.resolve_data_settings(directory, model.settings, settings)


def _resolve_paths(settings: UniGeoSettings) -> UniGeoSettings:
    """Make all paths absolute, so that the stored model opens from any working directory."""
    generation_paths = {
        "data": settings.generate.data and settings.generation_data.get_absolute_data(),
        "vae": jobs.resolve_model_name(settings.generate.vae),
    }
    return settings.model_copy(
        update={
            "data": settings.get_absolute_data(),
            "backbone": jobs.resolve_model_name(settings.backbone),
            "retriever": plugins.make_spec_absolute(settings.retriever),
            "labeller": plugins.make_spec_absolute(settings.labeller),
            "generate": settings.generate.model_copy(update=generation_paths),
        }
    )


def _find_reusable_files(start: UniGeo, job: Job, stage: int) -> list[Path]:
    """Return the files of the stages before `stage`, which `job` must produce identically."""
    assert start.directory is not None
    later_keys = {"verify", "retriever", *(("generate", "generation_data", "vae") * (stage < 3))}
    stored = start.settings.model_dump(mode="json", exclude=later_keys)
    if inputs := (jobs.read_stored_job(start.directory) or {}).get("inputs"):
        stored["inputs"] = {key: value for key, value in inputs.items() if key not in later_keys}
    if key := jobs.find_job_conflict(stored, {k: job[k] for k in stored}):
        raise AGLError(
            f"--start {start.directory} was trained with another {key}; "
            "train from its config.toml, on the same data"
        )
    if stage == 1 or not start.has_stage(stage - 1):
        raise AGLError(f"{start.directory} holds no stage before stage {stage}; omit --start")
    return [
        path for number in range(1, stage) for path in list_stage_files(start.directory, number)
    ]


def _compute_weight_digests(model: UniGeo) -> list[str]:
    """Digest the first file of each trained stage. The list is stored in job.json."""
    assert model.directory is not None
    return [
        compute_content_digest(list_stage_files(model.directory, stage)[0])
        for stage in STAGE_COMPONENTS
        if model.has_stage(stage)
    ]
