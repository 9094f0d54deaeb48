"""Small retrieval benchmarks in the directory layouts of the real downloads."""

import json
import zlib

from layouts import make_noise_image, write_image


def write_unique_image(root, name):
    """Write an image whose pixels depend on `name` alone."""
    write_image(root / name, make_noise_image(zlib.crc32(name.encode()), 16))


def write_university1652(root):
    """12 training places, 3 query places and 5 gallery places, with 2 drone frames each."""
    splits = {"train/": range(1, 13), "test/query_": range(20, 23), "test/gallery_": range(20, 25)}
    for prefix, places in splits.items():
        for place in places:
            write_unique_image(root, f"{prefix}satellite/{place:04}/{place:04}.jpg")
            for frame in (1, 2):
                write_unique_image(root, f"{prefix}drone/{place:04}/image-{frame:02}.jpeg")
    (root / "train/drone/0099").mkdir()
    write_unique_image(root, "train/street/0001/1.jpg")
    return root


def write_geotext1652(root):
    """GeoText-1652 annotates the images of University-1652."""
    write_university1652(root)
    for name, split in (
        ("train.json", "train/drone"),
        ("test_951_version.json", "test/query_drone"),
    ):
        records = [
            {
                "image_id": f"{path.parent.name}/{path.name}",
                "image": path.relative_to(root).as_posix(),
                "caption": f"A hall numbered {path.parent.name}. It has a roof.",
                "sentences": ["a roof", "a lawn"],
                "bboxes": [[0.3, 0.3, 0.2, 0.2], None],
            }
            for path in sorted(root.glob(f"{split}/*/*.jpeg"))
        ]
        (root / name).write_text(json.dumps(records))
    return root
