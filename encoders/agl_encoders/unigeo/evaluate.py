"""Evaluate stages I and II, each metric beside baselines and controls.

The values of "task" and "method" are stored in results files.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations
from statistics import fmean
from typing import Any

import numpy as np
import torch

from agl_encoders.retrieval.datasets.corpus import Corpus, CorpusRecord
from agl_encoders.retrieval.datasets.cross_view import CrossViewSplit, read_images, stream_images
from agl_encoders.unigeo import metrics
from agl_encoders.unigeo.model import UniGeo
from agl_encoders.unigeo.modules import prompting
from agl_encoders.unigeo.modules.heads import EncodedBatch
from agl_encoders.unigeo.modules.prompting import Prompt
from agl_encoders.unigeo.training.losses import compute_relation_labels
from agl_env.data.splits import subsample_items
from agl_env.interfaces import Encoder

MAX_IMAGES, MAX_BOX_PAIRS = 2000, 4000
WRONG_IMAGE_METHOD = "wrong picture"  # the control that pairs each input with another's image

type MetricRow = dict[str, Any]


@torch.no_grad()
def evaluate_boxes(model: UniGeo, corpus: Corpus) -> list[MetricRow]:
    """Return the "grounding" and "relations" rows; none if `corpus` has no regions."""
    records = subsample_items([record for record in corpus.records if record.regions], MAX_IMAGES)
    if not records:
        return []
    images = model.encode_images(stream_images([record.image for record in records]))
    return [
        *_evaluate_grounding(model, records, images),
        *_evaluate_relations(model, records, images),
    ]


def _evaluate_grounding(
    model: UniGeo, records: Sequence[CorpusRecord], images: EncodedBatch
) -> Iterator[MetricRow]:
    from torchvision.ops import box_convert, box_iou

    rows = [row for row, record in enumerate(records) for _ in record.regions]
    regions = [region for record in records for region in record.regions]
    targets = torch.tensor([region.box for region in regions], device=model.device)
    texts = model.encode_texts([region.text for region in regions])
    wrong_images = images.select_rows(np.roll(rows, len(rows) // 2))
    for method, predicted in (
        ("unigeo", model.heads.predict_boxes(texts, images.select_rows(rows))),
        (WRONG_IMAGE_METHOD, model.heads.predict_boxes(texts, wrong_images)),
        ("mean box", targets.mean(0).expand_as(targets)),
    ):
        # In chunks, since box_iou compares all pairs.
        chunks = (box_convert(boxes, "cxcywh", "xyxy").split(256) for boxes in (predicted, targets))
        iou = torch.cat([box_iou(*pair).diagonal() for pair in zip(*chunks, strict=True)]).mean()
        yield {"task": "grounding", "queries": len(targets), "method": method, "iou": float(iou)}


def _evaluate_relations(
    model: UniGeo, records: Sequence[CorpusRecord], images: EncodedBatch
) -> Iterator[MetricRow]:
    pairs = [
        (row, (first.box, second.box))
        for row, record in enumerate(records)
        for first, second in permutations(record.regions, 2)
    ]
    if not pairs:
        return
    rows, box_pairs = zip(*subsample_items(pairs, MAX_BOX_PAIRS), strict=True)
    boxes, images = torch.tensor(box_pairs, device=model.device), images.select_rows(rows)
    labels, ones = compute_relation_labels(boxes), boxes.new_ones(len(rows))
    for method, predicted in (
        ("unigeo", model.heads.predict_relations(images, boxes, ones).argmax(2)),
        ("no geometry", model.heads.predict_relations(images, boxes, 0 * ones).argmax(2)),
        ("majority class", labels.mode(0).values),
    ):
        accuracy = float((predicted == labels).float().mean())
        yield {"task": "relations", "queries": len(rows), "method": method, "accuracy": accuracy}


def evaluate_descriptions(model: UniGeo, corpus: Corpus, sample_count: int) -> Iterator[MetricRow]:
    """Yield the "captions" and "regions" rows, each on up to `sample_count` generated texts."""
    settings = model.settings
    untuned = model.build_backbone(settings.backbone)

    def generate_by_method(prompts: Sequence[Prompt], max_tokens: int) -> dict[str, list[str]]:
        shift = len(prompts) // 2
        shuffled = [p._replace(images=prompts[i - shift].images) for i, p in enumerate(prompts)]
        return {
            "unigeo": model.generate_answers(prompts, max_tokens),
            WRONG_IMAGE_METHOD: model.generate_answers(shuffled, max_tokens),
            "untuned": prompting.generate_answers(untuned, prompts, max_tokens),
        }

    records = subsample_items([r for r in corpus.records if r.captions], sample_count)
    images = read_images(record.image for record in records)
    prompts = [Prompt([image], prompting.CAPTION_PROMPT) for image in images]
    for method, answers in generate_by_method(prompts, settings.text_length).items():
        scores = metrics.compute_text_metrics(answers, [record.captions for record in records])
        yield {"task": "captions", "queries": len(records), "method": method, **scores}

    # In an image with one region, every description would count as a region match.
    regions = [(r, region) for r in corpus.records if len(r.regions) > 1 for region in r.regions]
    if not (regions := subsample_items(regions, sample_count)):
        return
    prompts = [
        prompting.build_region_prompt(record.image.read(), region.box, settings.describe.crop)
        for record, region in regions
    ]
    for method, answers in generate_by_method(prompts, settings.text_length // 2).items():
        scores = metrics.compute_text_metrics(answers, [[region.text] for _, region in regions])
        scores["region_match"] = fmean(
            metrics.is_region_match(answer, region.text, [other.text for other in record.regions])
            for answer, (record, region) in zip(answers, regions, strict=True)
        )
        yield {"task": "regions", "queries": len(regions), "method": method, **scores}


def evaluate_generation(
    model: UniGeo, split: CrossViewSplit, sample_count: int, inception: Encoder
) -> tuple[list[MetricRow], dict[str, Sequence[np.ndarray]]]:
    """Generate up to `sample_count` views in each direction, with FID features from `inception`.

    Returns:
        The "generate drone" and "generate satellite" rows, and the scored images by label.
    """
    satellites_by_place = {sample.place: sample for sample in split.satellites}
    samples = [sample for sample in split.drone_queries if sample.place in satellites_by_place]
    samples = subsample_items(samples, sample_count)
    drones = read_images(sample.image for sample in samples)
    satellites = read_images(satellites_by_place[sample.place].image for sample in samples)
    poses = [sample.pose for sample in samples]
    shuffled_poses = [poses[i - len(poses) // 2] for i in range(len(poses))]
    images: dict[str, Any] = {
        "satellite": satellites,
        "drone": drones,
        "generated drone": model.generate(satellites, poses),
        "shuffled poses": model.generate(satellites, shuffled_poses),
        "generated satellite": model.generate(drones, poses, to="satellite"),
    }
    pixels = {label: model.vae.preprocess_images(values) for label, values in images.items()}
    posed_indices, rows = [index for index, pose in enumerate(poses) if pose], []
    for target, method, label in (
        ("drone", "real views", "drone"),
        ("drone", "unigeo", "generated drone"),
        ("drone", "shuffled poses", "shuffled poses"),
        ("satellite", "unigeo", "generated satellite"),
    ):
        row: MetricRow = {"task": f"generate {target}", "queries": len(samples), "method": method}
        if label != target:
            row |= metrics.compute_image_metrics(pixels[label], pixels[target])
        if method == "unigeo":
            features = (inception.encode(images[name], "aerial") for name in (label, target))
            row["fid"] = metrics.compute_frechet_distance(*features)
        if target == "drone" and posed_indices:
            errors = metrics.compute_heading_errors(
                pixels["satellite"][posed_indices],
                pixels[label][posed_indices],
                [pose for pose in poses if pose],
            )
            row["heading_error"] = float(errors.mean())
        rows.append(row)
    return rows, images
