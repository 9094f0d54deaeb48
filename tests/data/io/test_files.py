"""Classification of the files in an image directory."""

import pytest
from numpy.testing import assert_array_equal

from agl_env.data.io import files
from agl_env.data.raster import Raster
from layouts import make_noise_image, write_image

RGB = make_noise_image(0)


@pytest.mark.parametrize(
    ("suffix", "usual_suffix"), [("jfif", "jpg"), ("JPE", "jpg"), ("j2k", "jp2")]
)
def test_alternative_suffix_is_an_image_with_the_same_pixels(tmp_path, suffix, usual_suffix):
    path = write_image(tmp_path / f"a.{suffix}", RGB)
    assert files.is_image(path)
    expected = Raster(write_image(tmp_path / f"b.{usual_suffix}", RGB)).read()
    assert_array_equal(Raster(path).read(), expected)


def test_unsupported_images_are_recognized_by_suffix_or_content(tmp_path):
    for name in ("a.tif", "a.tif.bak", "a.tif.ovr", "no_suffix"):
        write_image(tmp_path / name, RGB, format="TIFF")
    for name in ("b.AVIF", "notes.txt", "README"):
        (tmp_path / name).write_text("BMW parking lot, surveyed in May")
    (tmp_path / "broken_link").symlink_to(tmp_path / "missing")
    unsupported = filter(files.is_unsupported_image, files.iter_files(tmp_path))
    assert [path.name for path in unsupported] == ["a.tif.bak", "b.AVIF", "no_suffix"]
