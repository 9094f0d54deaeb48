"""Loaders of GeoText-1652 (Chu et al., 2024) and UAVReason."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from agl_encoders.retrieval.datasets.corpus import (
    BoundingBox,
    CaptionedRegion,
    Corpus,
    CorpusRecord,
)
from agl_encoders.retrieval.datasets.file_index import BenchmarkFileIndex, select_split_places
from agl_env.data import splits
from agl_env.data.io import files
from agl_env.data.raster import open_photo
from agl_env.data.scene import ImageSource
from agl_env.errors import AGLError
from agl_env.store import parse_json

IS_CAPTION_BY_ROLE = {"human": False, "gpt": True}
UAVREASON_FILE = "llava_vqa_scene_caption{}.jsonl"  # with "_train", "_test" or no suffix


def load_geotext1652(root: Path, split: str) -> Corpus:
    """Load the split "train", "val" or "test". Entries with one `image_id` form one record.

    Raises:
        AGLError: The annotation file is missing or malformed.
    """
    index = BenchmarkFileIndex("geotext1652", root)
    path = index.find_file("test_951_version.json" if split == "test" else "train.json")
    images = {_get_path_suffix(image, n): image for image in index.images.values() for n in (2, 3)}
    records_by_id: dict[str, CorpusRecord] = {}
    missing, entries = [], _parse_json(path, path.read_bytes())
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        try:
            image_id, captions = entry["image_id"], _normalize_texts(entry["caption"])
            image = images.get(_get_path_suffix(entry["image"], 3))
            image = image or images.get(_get_path_suffix(image_id, 2))
            pairs = zip(entry.get("bboxes") or (), entry.get("sentences") or (), strict=False)
            regions = [region for pair in pairs if (region := _parse_region(*pair))]
            if record := records_by_id.get(image_id):
                records_by_id[image_id] = record._replace(
                    captions=list(dict.fromkeys([*record.captions, *captions])),
                    regions=list(dict.fromkeys([*record.regions, *regions])),
                )
            elif image:
                record = CorpusRecord(open_photo(image), image_id[:4], image_id, captions, regions)
                records_by_id[image_id] = record
            else:
                missing.append(image_id)
        except (KeyError, TypeError, ValueError) as error:
            raise AGLError(
                f"record {number} of {path} is malformed ({error!r}); GeoText-1652 records have "
                "image_id, image, caption, and optionally bboxes as [cx, cy, w, h]"
            ) from error
    records = list(records_by_id.values())
    if split != "test":
        records = _select_training_records(index.name, records, split)
    return _build_corpus(index.name, records, missing)


def load_uavreason(root: Path, split: str) -> Corpus:
    """Load one split. Frames are numbered by their timestamps.

    The release's train and test files define those splits. With a single annotation file, scenes
    are assigned to splits by name.

    Raises:
        AGLError: The annotation file is missing or malformed.
    """
    index = BenchmarkFileIndex("uavreason", root)
    has_splits = any(index.has_file(UAVREASON_FILE.format(x)) for x in ("_train", "_test"))
    suffix = ("_test" if split == "test" else "_train") if has_splits else ""
    path = index.find_file(UAVREASON_FILE.format(suffix))
    flights = defaultdict(list)
    for image in sorted(index.images.values(), key=_get_timestamp_key):
        flights[image.parent].append(image)
    frames = {
        _get_path_suffix(image, 3): (image, frame)
        for flight in flights.values()
        for frame, image in enumerate(flight)
    }
    captions_by_frame: dict[tuple[Path, int], list[str]] = defaultdict(list)
    missing = []
    for name, captions in _read_conversations(path):
        if key := frames.get(_get_path_suffix(name, 3)):
            captions_by_frame[key] += captions
        else:
            missing.append(name)
    records, first_frames = [], {}
    for (image, frame), captions in captions_by_frame.items():
        scene = image.parts[-3]
        first_frames[scene], name = flights[image.parent][0], f"{scene}/{image.name}"
        records.append(CorpusRecord(open_photo(image), scene, name, captions, frame=frame))
    if not has_splits:
        split_by_scene = splits.assign_splits_by_key(first_frames)
        records = splits.select_split([(split_by_scene[r.place], r) for r in records], split)
    elif split != "test":
        records = _select_training_records(index.name, records, split)
    # The first frame identifies a flight, so other frames of a training flight are not held out.
    flight_images = [open_photo(first_frames[scene]) for scene in {r.place for r in records}]
    return _build_corpus(index.name, records, missing, flight_images)


def _select_training_records(
    name: str, records: Sequence[CorpusRecord], split: str
) -> list[CorpusRecord]:
    places = select_split_places(name, {record.place for record in records}, split)
    return [record for record in records if record.place in places]


def _read_conversations(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the image path and the captions of each line of a UAVReason annotation file."""
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        entry = _parse_json(path, line, f" on line {number}")
        try:
            name, turns = _normalize_texts(entry["image"])[0], entry["conversations"]
            answers = [t["value"] for t in turns if IS_CAPTION_BY_ROLE[t["from"].strip().lower()]]
        except (AttributeError, KeyError, TypeError, IndexError) as error:
            raise AGLError(
                f"line {number} of {path} is malformed ({error!r}); UAVReason lines have image, "
                "and conversations with turns from human or gpt"
            ) from error
        yield name, _normalize_texts(answers)


def _parse_json(path: Path, content: bytes, location: str = "") -> Any:
    try:
        return parse_json(content)
    except ValueError as error:
        raise AGLError(
            f"{path} is not valid JSON{location} ({error}); download it again"
        ) from error


def _get_path_suffix(path: str | Path, part_count: int) -> tuple[str, ...]:
    """Annotations hold paths from another machine, so only their last parts are comparable."""
    return PureWindowsPath(str(path).lower()).parts[-part_count:]


def _get_timestamp_key(image: Path) -> tuple[int, str]:
    """Sort timestamps numerically, also if their integer parts differ in length."""
    return len(image.stem.partition(".")[0]), image.stem


def _normalize_texts(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    return [" ".join(text.split()) for text in texts if isinstance(text, str) and text.strip()]


def _parse_region(values: Any, sentence: Any) -> CaptionedRegion | None:
    """Return None if the box or the sentence is null, or the box has no area in the image."""
    if not values or None in values or not (texts := _normalize_texts(sentence)):
        return None
    box = BoundingBox(*map(float, values))
    if not all(math.isfinite(value) and abs(value) <= 2 for value in box):
        raise ValueError(f"the box {list(box)} is not in fractions of the image size")
    left, top, right, bottom = box.corners
    if right <= left or bottom <= top:
        return None
    return CaptionedRegion(BoundingBox.from_corners(left, top, right, bottom), texts[0])


def _build_corpus(
    name: str,
    records: Sequence[CorpusRecord],
    missing: Sequence[str],
    place_images: Sequence[ImageSource] = (),
) -> Corpus:
    """Each place is identified by its first record's image, and by any of `place_images`."""
    files.warn_skipped(name, "records whose image is missing", list(dict.fromkeys(missing)))
    first_images = {record.place: record.image for record in reversed(records)}
    digests = frozenset(image.digest() for image in (*first_images.values(), *place_images))
    return Corpus(name, records, digests, "dataset")
