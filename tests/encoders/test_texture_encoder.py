import io
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from agl_encoders.texture import Texture
from agl_env.data.scene import extract_patches
from agl_env.data.synthetic import Synthetic
from agl_env.errors import AGLError

encode = Texture().encode


@pytest.fixture(scope="module")
def patches():
    scenes = Synthetic(train=8).scenes("train", 5)
    return np.concatenate([extract_patches(scene.search.read(), scene.shape) for scene in scenes])


def resize_images(patches, width, height):
    return np.stack([Image.fromarray(p).resize((width, height), Image.LANCZOS) for p in patches])


def test_every_feature_has_about_unit_scale(patches):
    vectors = encode(patches, "aerial")
    assert vectors.shape == (200, 64) and vectors.dtype == np.float32
    assert vectors.std(0).min() > 0.3 and vectors.std(0).max() < 2.5
    assert abs(vectors.mean(0)).max() < 2.5


def test_a_vector_does_not_depend_on_its_batch(patches):
    batched = encode(patches, "aerial")
    for index in (0, 63, 64, 199):
        assert np.array_equal(encode(patches[index : index + 1], "aerial")[0], batched[index])


@pytest.mark.parametrize("size", [(48, 48), (200, 200), (100, 60)])
def test_vectors_are_nearly_independent_of_cell_size(patches, size):
    before, after = encode(patches, "aerial"), encode(resize_images(patches, *size), "aerial")
    assert np.sqrt(np.mean((before - after) ** 2)) < 0.1


@pytest.mark.parametrize("shape", [(4, 4), (4, 301), (33, 5)])
def test_tiny_blank_and_extreme_patches_stay_bounded(shape):
    noise = np.random.default_rng(0).integers(2, size=(*shape, 3)) * 255
    batch = np.stack([noise, noise * 0, noise * 0 + 255, noise * 0 + (255, 0, 0)]).astype(np.uint8)
    assert abs(encode(batch, "aerial")).max() < 9


def test_vectors_are_independent_of_the_phase_of_jpeg_blocks(patches):
    """With 100 px cells, the 8 px blocks start at 0 and at 4 in alternate cells."""

    def compress_patch(patch, phase):
        file = io.BytesIO()
        padded = np.pad(patch, ((16 + phase, 16), (16 + phase, 16), (0, 0)), "reflect")
        Image.fromarray(padded).save(file, "JPEG", quality=60)
        return np.asarray(Image.open(file))[16 + phase : -16, 16 + phase : -16]

    large = resize_images(patches, 100, 100)
    even, odd = (encode([compress_patch(p, phase) for p in large], "aerial") for phase in (0, 4))
    assert (abs((even - odd).mean(0)) / even.std(0)).max() < 0.05


def test_vectors_depend_on_orientation_and_layout():
    stripes = np.zeros((64, 64, 3), np.uint8)
    stripes[np.arange(64) % 16 < 8] = 200
    horizontal, vertical, flipped = encode(
        [stripes, stripes.swapaxes(0, 1), stripes[::-1]], "aerial"
    )
    assert np.allclose(horizontal[:11], vertical[:11], atol=1e-3)  # same colour and contrast
    assert abs(horizontal - vertical).max() > 3
    half = np.zeros((64, 64, 3), np.uint8)
    half[:32] = 200
    top, bottom = encode([half, half[::-1]], "aerial")
    assert abs(top - bottom).max() > 3
    assert np.allclose(horizontal[:11], flipped[:11], atol=1e-3)


def test_photos_of_any_size_share_the_aerial_space(patches):
    photos = [patches[0], patches[1][:40], patches[2][:, :9]]
    assert np.array_equal(encode(photos, "ground")[0], encode(patches[:1], "aerial")[0])
    assert Texture().space("ground") == Texture().space("aerial") != Texture().space("text")


def test_text_is_a_bag_of_words():
    texts = ["A river runs north", "a RIVER runs north!", "A river runs east", "Mostly forest", ""]
    river, uppercase, east, forest, empty = encode(texts, "text")
    assert np.array_equal(river, uppercase)
    assert river @ east > river @ forest + 16
    assert np.mean(river**2) == pytest.approx(1)
    assert not empty.any()


def test_another_process_agrees_and_needs_no_torch():
    code = (
        "import sys; from agl_encoders import Texture\n"
        "print(Texture().encode(['Forêt au nord'], 'text').tolist(), 'torch' in sys.modules)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONUTF8": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == f"{encode(['Forêt au nord'], 'text').tolist()} False"


def test_an_empty_batch_has_64_columns():
    assert encode([], "ground").shape == (0, 64)


def test_an_unknown_kind_is_rejected():
    with pytest.raises(AGLError, match="did you mean 'aerial'"):
        encode([], "arial")
