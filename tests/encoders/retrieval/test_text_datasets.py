"""The text benchmarks, on generated files, and the captions of raster datasets."""

import json

import numpy as np
import pytest

import tiny
from agl_encoders.retrieval.corpora import open_corpus
from agl_encoders.retrieval.datasets.pseudo_labels import CLASS_NAMES, generate_captions
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_env.data.scene import ArrayImage
from agl_env.data.synthetic.canvas import LandCover
from agl_env.data.synthetic.captions import find_regions
from agl_env.errors import AGLError
from retrieval_layouts import write_unique_image


def open_split(root, split):
    return open_corpus(RetrievalDataSettings(data=str(root)), split)


def make_geotext_entry(root, directory, place, frame, caption):
    write_unique_image(root, f"{directory}/{place}/image-{frame}.jpeg")
    return {
        "image_id": f"{place}/image-{frame}.jpeg",
        "image": f"{directory}/{place}/image-{frame}.jpeg",
        "caption": caption,
        "sentences": ["a roof", None, "no box", "a lawn", "no area"],
        "bboxes": [[0.5, 0.5, 0.2, 0.4], [0.1] * 4, None, [1, 0.5, 0.5, 1], [0.5, 0.5, 0, 0]],
    }


@pytest.fixture
def geotext(tmp_path):
    train = [make_geotext_entry(tmp_path, "train", f"000{n}", 1, "a hall") for n in range(3)]
    test = [
        make_geotext_entry(tmp_path, "test/query", "0007", 1, ["one", " ", "two"]),
        make_geotext_entry(tmp_path, "test/query", "0007", 2, ["one", " ", "two"]),
        make_geotext_entry(tmp_path, "test/gallery_no_train", "0008", 1, ["three"]),
    ]
    (tmp_path / "train.json").write_text(json.dumps(train), "utf-8-sig")
    (tmp_path / "test_951_version.json").write_text(json.dumps(test))
    return tmp_path


def test_geotext_images_of_one_place_match_each_other(geotext):
    corpus = open_split(geotext, "test")
    assert corpus.captions == [(0, "one"), (0, "two"), (1, "one"), (1, "two"), (2, "three")]
    assert [corpus.get_matching_rows(row).tolist() for row in (0, 2)] == [[0, 1], [2]]
    assert [len(open_split(geotext, split).records) for split in ("train", "val")] == [2, 1]


def test_geotext_boxes_are_clipped_and_null_ones_skipped(geotext):
    roof, lawn = open_split(geotext, "test").records[0].regions
    assert (roof.text, *roof.box) == pytest.approx(("a roof", 0.5, 0.5, 0.2, 0.4))
    assert lawn.box == (0.875, 0.5, 0.25, 1)


def test_geotext_entries_of_one_image_form_one_record(geotext):
    entries = json.loads((geotext / "train.json").read_bytes())
    entries = [entry | {"caption": caption} for caption in "xyz" for entry in entries]
    (geotext / "train.json").write_text(json.dumps(entries))
    records = open_split(geotext, "train").records
    assert [(r.captions, len(r.regions)) for r in records] == [(["x", "y", "z"], 2)] * 2


def test_a_geotext_box_in_pixels_is_rejected(geotext):
    entries = json.loads((geotext / "train.json").read_bytes())
    entries[1]["bboxes"][0] = [100, 100, 20, 40]
    (geotext / "train.json").write_text(json.dumps(entries))
    with pytest.raises(AGLError, match=r"record 2 .* not in fractions"):
        open_split(geotext, "train")


def make_uavreason_lines(root, scenes):
    """13 frames per scene, in reverse order of time. Each caption is the frame's second."""
    lines = []
    for scene in scenes:
        for second in reversed(range(95, 108)):
            name = f"UAVScenes/interval5_CAM_LIDAR/{scene}/interval5_CAM/{second}.25.jpg"
            write_unique_image(root, name)
            turns = [
                {"from": "human", "value": "Describe."},
                {"from": " GPT", "value": str(second)},
            ]
            lines.append(json.dumps({"image": [f"/other/{name}"], "conversations": turns}))
    return lines


def write_uavreason_file(root, lines, suffix=""):
    (root / "annotations").mkdir(exist_ok=True)
    path = root / f"annotations/llava_vqa_scene_caption{suffix}.jsonl"
    path.write_text("\r\n\r\n".join(lines))


def test_uavreason_with_one_annotation_file_is_split_by_scene(tmp_path):
    write_uavreason_file(tmp_path, make_uavreason_lines(tmp_path, "abc"))
    corpora = [open_split(tmp_path, split) for split in ("train", "val", "test")]
    assert sorted(place for c in corpora for place in {r.place for r in c.records}) == list("abc")


def test_uavreason_uses_the_released_train_and_test_files(tmp_path):
    write_uavreason_file(tmp_path, make_uavreason_lines(tmp_path, "bcd"), "_train")
    write_uavreason_file(tmp_path, make_uavreason_lines(tmp_path, "a"), "_test")
    corpora = [open_split(tmp_path, split) for split in ("train", "val", "test")]
    assert [{record.place for record in c.records} for c in corpora] == [{"c", "d"}, {"b"}, {"a"}]
    assert {(c.name, c.label_source) for c in corpora} == {("uavreason", "dataset")}


def test_uavreason_splits_that_share_a_flight_share_a_digest(tmp_path):
    lines = make_uavreason_lines(tmp_path, "ab")
    write_uavreason_file(tmp_path, lines[:20], "_train")
    write_uavreason_file(tmp_path, lines[20:], "_test")
    train, val, test = (open_split(tmp_path, s).source_digests for s in ("train", "val", "test"))
    assert train & test and not val & test


def test_uavreason_frames_match_five_neighbours_on_each_side(tmp_path):
    write_uavreason_file(tmp_path, make_uavreason_lines(tmp_path, "abc"))
    corpus = open_split(tmp_path, "test")
    seconds = sorted(int(corpus.records[row].captions[0]) for row in corpus.get_matching_rows(6))
    assert seconds == list(range(96, 107))


def test_a_malformed_uavreason_line_is_named(tmp_path):
    lines = make_uavreason_lines(tmp_path, "a")
    for invalid_line in ("{", lines[1].replace("GPT", "robot")):
        write_uavreason_file(tmp_path, [lines[0], invalid_line])
        with pytest.raises(AGLError, match="line 3"):
            open_split(tmp_path, "test")


def test_a_synthetic_region_is_the_bounding_box_of_its_land_cover():
    cover = np.full((64, 64), LandCover.FOREST.value)
    cover[16:32, 32:] = LandCover.LAKE.value
    assert find_regions(cover) == [
        ([0, 0, 1, 1], "Forest next to a lake."),
        ([0.5, 0.25, 1, 0.5], "A lake next to forest."),
    ]


def test_a_model_labelled_caption_names_the_class_of_each_quadrant():
    class OneHotEncoder(tiny.Aligned):
        fingerprint = "one-hot"

        def encode(self, items, kind):
            classes = range(len(items)) if kind == "text" else [image[0, 0, 0] for image in items]
            return np.eye(len(CLASS_NAMES), dtype=np.float32)[list(classes)]

    image = np.zeros((16, 16, 3), np.uint8)
    image[:8, 8:] = CLASS_NAMES.index("water")
    assert generate_captions(OneHotEncoder(), [ArrayImage(image)]) == [
        "Houses in the north-west and south-west and south-east. Water in the north-east."
    ]
