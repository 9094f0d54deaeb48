"""Prompts, heads and the backbone, which is compared with transformers' own forward pass."""

import numpy as np
import pytest
import torch

import tiny
from agl_encoders.pretrained.preprocessing import Preprocessing
from agl_encoders.unigeo.modules.backbone import MultimodalBackbone
from agl_encoders.unigeo.modules.heads import AlignmentHeads
from agl_encoders.unigeo.modules.prompting import Prompt, build_region_prompt, generate_answers
from agl_encoders.unigeo.training.description import InstructionDataset
from agl_env.errors import AGLError
from agl_env.training.devices import CPU

IMAGE_TOKEN_ID = 2


@pytest.fixture(scope="module", params=["idefics3", "internvl"])
def backbone(request, tmp_path_factory):
    directory = tiny.write_language_model(tmp_path_factory.mktemp("backbone"), request.param)
    return MultimodalBackbone(directory, 32, CPU)


@torch.no_grad()
def test_a_text_encoding_does_not_depend_on_padding():
    heads, rng = AlignmentHeads(8, 8, 16).eval(), np.random.default_rng(0)
    short, long = (rng.standard_normal((length, 8), np.float32) for length in (3, 20))
    single, batched = heads.encode_texts([short]), heads.encode_texts([short, long])
    assert torch.allclose(single.vector, batched.vector[:1], atol=1e-5)
    assert torch.allclose(single.tokens, batched.tokens[:1, :3], atol=1e-5)
    assert not batched.tokens[0, 3:].any()


def test_a_region_prompt_has_coordinates_a_red_box_and_a_crop():
    prompt = build_region_prompt(np.zeros((64, 64, 3), np.uint8), (0.75, 0.25, 0.5, 0.25), True)
    marked, crop = prompt.render_images()
    assert prompt.text == "Describe the red box [50,12,99,37]." and crop.shape == (16, 32, 3)
    assert marked[8, 32].tolist() == marked[23, 63].tolist() == [255, 0, 0]
    assert marked.any(2).sum() == 2 * (16 + 32) - 4 and not crop.any()


def test_the_loss_on_cached_states_equals_the_full_models_loss(backbone):
    family, images, dataset = (
        backbone.family,
        tiny.make_noise_images(1),
        InstructionDataset(backbone, 1),
    )
    examples = [(Prompt(images, "What is it?"), "A lake."), (Prompt(images, "So?"), "No")]
    dataset.add_examples(examples, 20)
    placeholders = "<image>" * len(backbone.extract_image_tokens(images)[0])
    text = f"{family.user}{family.before_image}{placeholders}{family.after_image}What is it?"
    prompt_ids = backbone.tokenize(text + family.assistant, allow_special_tokens=True)
    answer_ids = dataset.answer_ids[0]
    pixels = torch.tensor((images / 255 - family.mean) / family.std).float().permute(0, 3, 1, 2)
    logits = backbone.model(
        input_ids=torch.tensor([prompt_ids + answer_ids]),
        pixel_values=pixels[None] if family.has_tile_axis else pixels,
    ).logits[0, len(prompt_ids) - 1 : -1]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(answer_ids))
    assert float(dataset.compute_loss([0])) == pytest.approx(float(expected), abs=2e-2)


def test_an_answer_does_not_depend_on_its_batch(backbone):
    images = tiny.make_noise_images(2)
    prompts = [Prompt(images[:1], "Short?"), Prompt(images, "A much longer question?")]
    answers = generate_answers(backbone, prompts, 4)
    assert all(answers) and answers == [generate_answers(backbone, [p], 4)[0] for p in prompts]


def test_text_that_spells_a_special_token_stays_text(backbone):
    assert IMAGE_TOKEN_ID not in backbone.tokenize("a <image> here")
    assert IMAGE_TOKEN_ID in backbone.tokenize("<image>", allow_special_tokens=True)


def test_a_long_text_is_truncated(backbone):
    short, long = backbone.extract_text_features(
        ["A lake.", "A lake. " * 10_000], 12, 1
    ).read_rows()
    assert len(long) == 12 and np.allclose(short, long[: len(short)], atol=0.05)


def test_an_empty_text_is_rejected(backbone):
    with pytest.raises(AGLError, match="is empty"):
        backbone.extract_text_features([" \n"], 12, 1)


def test_a_size_that_is_no_multiple_of_the_token_stride_is_rejected(backbone):
    with pytest.raises(AGLError, match=r"size must be a multiple of \d+ for .*, got 36"):
        MultimodalBackbone(backbone.name, 36, CPU)


def test_images_are_resampled_as_the_models_processor_does(backbone):
    import transformers

    images, family = list(tiny.make_noise_images(2, 75)), backbone.family
    options = {"image_mean": family.mean, "image_std": family.std}
    if family.has_tile_axis:
        size = {"longest_edge": 32}
        processor = transformers.Idefics3ImageProcessorPil(
            do_resize=False, do_image_splitting=False, max_image_size=size, **options
        )
    else:
        processor = transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, **options)
    expected = processor(images, return_tensors="pt").pixel_values.reshape(2, 3, 32, 32)
    assert torch.allclose(backbone.preprocess_images(images), expected, atol=1e-5)


def test_preprocessing_version_1_is_bicubic_and_has_its_own_cache_entries(backbone):
    images, family = list(tiny.make_noise_images(2, 75)), backbone.family
    stored = MultimodalBackbone(backbone.name, 32, CPU, preprocessing_version=1)
    expected = Preprocessing((32, 32), family.mean, family.std, "bicubic")(images, CPU)
    assert stored.preprocess_images(images).equal(expected)
    old, new = (each.extract_image_features(images, 1).read_rows() for each in (stored, backbone))
    assert np.array_equal(old, new) != family.uses_lanczos
