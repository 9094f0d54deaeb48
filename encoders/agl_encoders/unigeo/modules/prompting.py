"""Prompts about images, and greedy decoding of their answers."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle

from agl_encoders.retrieval.datasets.corpus import BoundingBox
from agl_encoders.unigeo.modules.backbone import MultimodalBackbone
from agl_env.errors import AGLError
from agl_env.utils.progress import track_progress

BATCH_SIZE = 32
COORDINATE_BINS = 100
CAPTION_PROMPT = "Describe this aerial image."


class Prompt(NamedTuple):
    """An instruction about one or more images."""

    images: Sequence[np.ndarray]  # each uint8 [h, w, 3]
    text: str
    box: BoundingBox | None = None  # drawn in red; there must be exactly one image
    crop: bool = False  # whether the box's crop follows the image

    def render_images(self) -> Sequence[np.ndarray]:
        """Return the model's input images, with the box drawn and its crop appended."""
        if self.box is None:
            return self.images
        (image,) = self.images
        size, corners = np.array(image.shape[1::-1]), np.array(self.box.corners)
        start = np.minimum(corners[:2] * size, size - 1).astype(int)
        stop = np.maximum(np.ceil(corners[2:] * size), start + 1).astype(int)
        marked, line_width = Image.fromarray(image), max(1, round(size.max() / 64))
        ImageDraw.Draw(marked).rectangle([*start, *stop - 1], outline="red", width=line_width)
        crop = image[start[1] : stop[1], start[0] : stop[0]]
        return [np.array(marked), crop] if self.crop else [np.array(marked)]


def build_region_prompt(image: np.ndarray, box: Sequence[float], crop: bool) -> Prompt:
    """Build the prompt that asks for a description of `box`, which is (cx, cy, w, h).

    Raises:
        AGLError: `box` is not four numbers in [0, 1].
    """
    if box is None or len(box) != 4 or not all(0 <= value <= 1 for value in box):
        raise AGLError(f"box must be (cx, cy, w, h) with each value in [0, 1], got {box!r}")
    box = BoundingBox(*box)
    bins = (min(COORDINATE_BINS - 1, int(COORDINATE_BINS * edge)) for edge in box.corners)
    coordinates = ",".join(f"{value:02}" for value in bins)
    return Prompt([image], f"Describe the red box [{coordinates}].", box, crop)


def build_refinement_prompt(
    backbone: MultimodalBackbone, candidates: Sequence[np.ndarray], query: str, max_tokens: int
) -> Prompt:
    """Build the prompt that asks for a detail of `candidates` to append to `query`."""
    truncated = backbone.tokenizer.decode(backbone.tokenize(query)[:max_tokens])
    return Prompt(candidates, f"Add a detail to: {truncated}")


class DecoderTail(nn.Module):
    """The language model's last `layer_count` layers, and a shortcut from the heads into them.

    The layers are shared with `backbone`, so loading or training them changes its answers.
    """

    def __init__(self, backbone: MultimodalBackbone, layer_count: int, feature_dim: int) -> None:
        super().__init__()
        # `layers` and `shortcut` are stored state_dict keys.
        self.layers = backbone.slice_decoder(-layer_count).layers
        self.shortcut = nn.Linear(feature_dim, backbone.text_width, bias=False)
        nn.init.zeros_(self.shortcut.weight)

    def inject_features(self, features: Tensor) -> RemovableHandle:
        """Return a context that adds `features` [N, feature_dim] to the first layer's input.

        The projected features are scaled by the RMS of each state.
        """
        projected = self.shortcut(features)[:, None]

        def add_features(_: nn.Module, arguments: tuple) -> tuple:
            states, *others = arguments
            return states + projected * states.square().mean(-1, keepdim=True).sqrt(), *others

        return self.layers[0].register_forward_pre_hook(add_features)


def embed_prompts(backbone: MultimodalBackbone, prompts: Sequence[Prompt]) -> list[Tensor]:
    """Return each prompt's input embeddings [T, text_width], in the backbone's chat template."""
    family, rendered = backbone.family, [prompt.render_images() for prompt in prompts]
    image_tokens = iter(backbone.extract_image_tokens(x for images in rendered for x in images))
    user, before_image, after_image, assistant = (
        backbone.embed_tokens(backbone.tokenize(text, allow_special_tokens=True))
        for text in (family.user, family.before_image, family.after_image, family.assistant)
    )
    sequences = []
    for prompt, images in zip(prompts, rendered, strict=True):
        segments = [user]
        for _ in images:
            segments += before_image, user.new_tensor(next(image_tokens)), after_image
        text = backbone.embed_tokens(backbone.tokenize(prompt.text))
        sequences.append(torch.cat([*segments, text, assistant]))
    return sequences


@torch.no_grad()
def generate_answers(
    backbone: MultimodalBackbone,
    prompts: Sequence[Prompt],
    max_tokens: int,
    tail: DecoderTail | None = None,
    shortcut_features: Tensor | None = None,
) -> list[str]:
    """Decode an answer to each prompt greedily.

    Args:
        backbone: The model.
        prompts: N prompts.
        max_tokens: The maximum length of an answer.
        tail: The trained layers of `backbone`, if any.
        shortcut_features: The input [N, feature_dim] of the tail's shortcut.
    """
    (stop_id,) = backbone.tokenize(backbone.family.stop, allow_special_tokens=True)
    answers = []
    for start in track_progress(range(0, len(prompts), BATCH_SIZE), "answer"):
        batch = slice(start, start + BATCH_SIZE)
        sequences = embed_prompts(backbone, prompts[batch])
        masks = [sequence.new_ones(len(sequence), dtype=torch.long) for sequence in sequences]
        injection = (
            tail.inject_features(shortcut_features[batch])
            if tail and shortcut_features is not None
            else nullcontext()
        )
        with backbone.bfloat16_cache.autocast(backbone.device), injection:
            token_ids = backbone.model.generate(
                inputs_embeds=pad_sequence(sequences, batch_first=True, padding_side="left"),
                attention_mask=pad_sequence(masks, batch_first=True, padding_side="left"),
                max_new_tokens=max_tokens,
                max_length=None,  # otherwise transformers warns that both limits are set
                do_sample=False,
                eos_token_id=stop_id,
                pad_token_id=stop_id,
            )
        answers += backbone.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
    return [" ".join(answer.split()) for answer in answers]
