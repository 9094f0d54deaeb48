"""EXIF orientation and GPS position in every format that stores them."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

from agl_env.data.io.exif import read_gps_position
from agl_env.data.raster import Raster
from layouts import make_noise_image, write_image

RGB = make_noise_image(0, 40, 60)
SUFFIXES = ["jpg", "png", "tif", "webp"]
# An IFD of two entries, of which the first is orientation 6. Each test case appends the second.
ROTATED_IFD = struct.pack("<4sIH HHII", b"II*\0", 8, 2, 0x0112, 3, 1, 6)
GPS_TAGS = {
    GPS.GPSLatitudeRef: "S",
    GPS.GPSLatitude: (33.0, 51.0, 36.0),
    GPS.GPSLongitudeRef: "W",
    GPS.GPSLongitude: (70.0, 30.0, 0.0),
}


def encode_exif(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_orientation_is_applied_as_pillow_applies_it(tmp_path, suffix, orientation):
    exif = encode_exif({Base.Orientation: orientation})
    path = write_image(tmp_path / f"a.{suffix}", RGB, exif=exif, lossless=True)
    reference = path if suffix == "jpg" else write_image(tmp_path / "b.png", RGB, exif=exif)
    with Image.open(reference) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert_array_equal(Raster(path).read(), expected)
    assert_array_equal(Raster(path, (5, 10, 20, 24)).read(), expected[5:25, 10:34])
    assert Raster(path, max_side=30).read().shape == expected[::2, ::2].shape


def test_png_orientation_after_the_pixel_data_is_applied(tmp_path):
    path = write_image(tmp_path / "a.png", RGB)
    body = b"eXIf" + encode_exif({Base.Orientation: 6}).removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    content = path.read_bytes()
    path.write_bytes(content[:-12] + chunk + content[-12:])  # before IEND
    assert_array_equal(Raster(path).read(), np.rot90(RGB, -1))


def test_bigtiff_orientation_is_applied(tmp_path):
    path = write_image(tmp_path / "a.tif", RGB, tiffinfo={Base.Orientation: 8}, big_tiff=True)
    assert_array_equal(Raster(path).read(), np.rot90(RGB))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "rotation_count"),
    [
        (b"not a TIFF block", 0),
        (b"II*\0", 0),
        (ROTATED_IFD + struct.pack("<HHI4sI", 0x011A, 2, 3, b"72", 0), -1),  # text for a rational
        (ROTATED_IFD + struct.pack("<HHI4sI", 0x0128, 2, 2, b"2", 0), -1),  # text for an integer
    ],
)
def test_malformed_exif_does_not_prevent_decoding(tmp_path, suffix, exif, rotation_count):
    path = write_image(tmp_path / f"a.{suffix}", RGB, exif=b"Exif\0\0" + exif, dpi=(72, 72))
    plain = Raster(write_image(tmp_path / f"plain.{suffix}", RGB)).read()
    assert_array_equal(Raster(path).read(), np.rot90(plain, rotation_count))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_gps_position_is_read_in_signed_degrees(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", RGB, exif=encode_exif({IFD.GPSInfo: GPS_TAGS}))
    assert read_gps_position(path) == pytest.approx((-33.86, -70.5))


@pytest.mark.parametrize(
    "tags",
    [
        {},
        GPS_TAGS | {GPS.GPSStatus: "V"},
        GPS_TAGS | {GPS.GPSLatitudeRef: ""},
        GPS_TAGS | {GPS.GPSLatitude: (91.0, 0.0, 0.0)},
        GPS_TAGS | {GPS.GPSLatitude: (IFDRational(0, 0),) * 3},
        GPS_TAGS | {GPS.GPSLatitude: (0.0,) * 3, GPS.GPSLongitude: (0.0,) * 3},
    ],
)
def test_photo_without_a_valid_fix_has_no_position(tmp_path, tags):
    path = write_image(tmp_path / "a.jpg", RGB, exif=encode_exif({IFD.GPSInfo: tags}))
    assert read_gps_position(path) is None
