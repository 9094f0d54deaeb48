"""The drone benchmarks, on generated files, and simulated views."""

import numpy as np
import pytest

from agl_encoders.retrieval.datasets.drone_benchmarks import get_sues_train_places
from agl_encoders.retrieval.datasets.kml import select_pose_index
from agl_encoders.retrieval.datasets.sampling import PairSampler, open_cross_view_split
from agl_encoders.retrieval.datasets.settings import RetrievalDataSettings
from agl_env.data.scene import extract_patches
from agl_env.data.synthetic import Synthetic
from agl_env.errors import AGLError
from retrieval_layouts import write_unique_image, write_university1652

KML_HEADER = (
    '<kml xmlns="http://www.opengis.net/kml/2.2" xmlns:gx="http://www.google.com/kml/ext/2.2">'
)


@pytest.fixture
def university(tmp_path):
    return write_university1652(tmp_path / "University-Release")


def open_split(data, split, **settings):
    return open_cross_view_split(RetrievalDataSettings(data=str(data), **settings), split)


def get_task_sizes(split):
    tasks = split.iterate_tasks()
    return [(t.direction.split("-")[0], t.height, len(t.queries), len(t.gallery)) for t in tasks]


def format_tour(*poses):
    """Each pose is (heading, range)."""
    template = "<LookAt><heading>{}</heading><tilt>60</tilt><range>{}</range></LookAt>"
    steps = "".join(f"<gx:FlyTo>{template.format(*pose)}</gx:FlyTo>" for pose in poses)
    return f"{KML_HEADER}{steps}</kml>"


def test_university1652_opens_by_path_parent_or_name(university):
    for data in (university, university.parent, f"university1652={university}"):
        expected = [("drone", None, 6, 5), ("satellite", None, 3, 10)]
        assert get_task_sizes(open_split(data, "test")) == expected


def test_every_tenth_training_place_is_val(university):
    train, val = open_split(university, "train"), open_split(university, "val")
    assert [sample.place for sample in val.satellites] == ["0001", "0011"]
    assert len(train.satellites) == 10 and train.source_digests.isdisjoint(val.source_digests)


def test_true_matches_are_the_images_of_the_query_place(university):
    for task in open_split(university, "test").iterate_tasks():
        for query, indices in zip(task.queries, task.matches, strict=True):
            assert {task.gallery[index].place for index in indices} == {query.place}


def test_a_batch_never_repeats_a_place(university):
    sampler, rng = PairSampler(open_split(university, "train")), np.random.default_rng(0)
    for count in (4, 10, 50):
        pairs = sampler.sample_pairs(rng, count)
        assert len({drone.place for drone, _ in pairs}) == len(pairs) == min(count, 10)
        assert all(drone.place == satellite.place for drone, satellite in pairs)


def test_a_query_without_a_match_is_named(university):
    (university / "test/gallery_satellite/0021/0021.jpg").unlink()
    with pytest.raises(AGLError, match="place 0021 have no true match"):
        list(open_split(university, "test").iterate_tasks())


def test_a_missing_directory_is_named(university):
    (university / "test/query_satellite").rename(university / "moved")
    with pytest.raises(AGLError, match="no images in test/query_satellite/<place>"):
        open_split(university, "test")
    with pytest.raises(AGLError, match="no such file or directory"):
        open_split(f"sues200={university}/missing", "test")


def test_a_tour_gives_each_frame_a_scaled_pose(university):
    (university / "0002.kml").write_text(format_tour((0, 300), (-20, 100)))
    drones = open_split(university, "train").drones
    assert drones[0].pose == pytest.approx((0, 60, 1.4625, 2.925))
    assert drones[1].pose == pytest.approx((340, 60, 0.4875, 0.975))
    assert drones[2].pose is None


def test_a_released_tour_is_used_and_its_placemark_ignored(university):
    placemark = f"{KML_HEADER}<Placemark><LookAt><range>5</range></LookAt></Placemark></kml>"
    (university / "first-key").mkdir()
    for name in ("first-key/0002.kml", "first-key/0003.kml", "0004.kml"):
        (university / name).write_text(placemark)
    (university / "tour_0002.kml").write_text(format_tour(*((n, 100) for n in range(11))))
    poses = [sample.pose for sample in open_split(university, "train").drones]
    assert [pose.heading for pose in poses[:2]] == [0, 5] and not any(poses[2:])


@pytest.mark.parametrize(
    ("pose_count", "expected"),
    [
        (54, [0, 1, 53]),
        (270, [0, 5, 265]),
        (271, [0, 5, 265]),
        (275, [0, 5, 265]),
        (100, [0, 1, 98]),
    ],
)
def test_54_frames_are_spread_over_a_tour(pose_count, expected):
    assert [select_pose_index(frame, 54, pose_count) for frame in (1, 2, 54)] == expected


@pytest.mark.parametrize(
    ("content", "message"), [(format_tour((0, 1)), "has 1 poses"), (KML_HEADER, "not a KML tour")]
)
def test_an_invalid_tour_is_named(university, content, message):
    (university / "0002.kml").write_text(content)
    with pytest.raises(AGLError, match=message):
        open_split(university, "train")


def test_both_sues200_layouts_give_the_official_split(tmp_path):
    train_places = get_sues_train_places()
    assert len(train_places) == 120
    for place in ("0001", "0002", "0003", "0008", "0012"):
        write_unique_image(tmp_path, f"raw/satellite-view/{place}/0.png")
        for height in (150, 300):
            write_unique_image(tmp_path, f"raw/drone_view_512/{place}/{height}/1.jpg")
            first = f"Training/{height}/" if place in train_places else f"Testing/{height}/query_"
            for prefix in (first, f"Testing/{height}/gallery_"):
                for view in ("drone", "satellite"):
                    write_unique_image(tmp_path, f"split/{prefix}{view}/{place}/1.jpg")
    expected = [(view, height, 2, 5) for height in (150, 300) for view in ("drone", "satellite")]
    for root in (tmp_path / "raw", tmp_path / "split"):
        assert get_task_sizes(open_split(root, "test")) == expected
        assert [s.place for s in open_split(root, "train").satellites] == ["0002", "0003"]


def test_simulated_drone_views_show_the_later_image_and_satellites_the_earlier():
    scene = Synthetic(disaster=True).scenes("val", 3)[0]
    split = open_split("synthetic-disaster", "val", grid=3)
    expected = extract_patches(scene.before.read(), (3, 3))[4]
    assert np.array_equal(split.satellites[4].image.read(), expected)
    assert split.drones[4].image.source == scene.search
