"""The heads on the backbone's frozen tokens: contrast, fusion, grounding and spatial relations.

Images and texts are encoded separately and interact only in `fuse_pairs`, so scoring an indexed
candidate needs no backbone pass. The names of all submodules are stored state_dict keys.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from agl_encoders.unigeo.modules.backbone import TOKEN_GRID_SIZE

DROPOUT, ATTENTION_HEAD_COUNT, LAYOUT_CHANNELS, ROI_SIZE = 0.05, 4, 16, 2
TEXT_KERNEL_SIZE = 9  # tokens: enough to span an object and its position in a caption
IMAGE_TOKEN_COUNT = TOKEN_GRID_SIZE**2


class EncodedBatch(NamedTuple):
    """The heads' representations of N images or N texts."""

    vector: Tensor  # [N, width], of unit length
    tokens: Tensor  # [N, T, width]; texts are padded with zeros

    def select_rows(self, rows: Tensor | np.ndarray | Sequence[int]) -> Self:
        """Return the items at the indices `rows`."""
        index = torch.as_tensor(rows, device=self.vector.device)
        return type(self)(*(values.index_select(0, index) for values in self))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches`, padding their tokens to the longest."""
        length = max(batch.tokens.shape[1] for batch in batches)
        tokens = [
            nn.functional.pad(batch.tokens, (0, 0, 0, length - batch.tokens.shape[1]))
            for batch in batches
        ]
        return cls(torch.cat([batch.vector for batch in batches]), torch.cat(tokens))


def build_mlp(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    """Build two linear layers with a GELU between them."""
    return nn.Sequential(
        nn.Linear(input_dim, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, output_dim)
    )


def pool_regions(images: EncodedBatch, boxes: Tensor) -> Tensor:
    """Apply RoIAlign to K `boxes` [N, K, 4] per image. Returns [N * K, width, R, R]."""
    from torchvision.ops import box_convert, roi_align

    maps = images.tokens.float().mT.unflatten(2, (TOKEN_GRID_SIZE, TOKEN_GRID_SIZE))
    corners = list(box_convert(boxes, "cxcywh", "xyxy"))
    return roi_align(maps, corners, ROI_SIZE, TOKEN_GRID_SIZE, sampling_ratio=2, aligned=True)


def _compute_masked_mean(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class ConvMixerBlock(nn.Module):
    """A residual block on tokens [N, ..., width]: a depthwise `convolution`, then an MLP.

    With a few thousand training pairs, it retrieves better than self-attention.
    """

    def __init__(self, convolution: nn.Conv1d | nn.Conv2d, hidden_dim: int) -> None:
        super().__init__()
        width = convolution.in_channels
        self.around = convolution
        self.mix = nn.Sequential(nn.LayerNorm(width), build_mlp(width, hidden_dim, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.mix(tokens + self.around(tokens.movedim(-1, 1)).movedim(1, -1))


class MatchClassifier(nn.Module):
    """Maps fused features [..., 2 * width] to match logits [...]: a linear term plus an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rest = build_mlp(2 * width, width, 1)
        # The first half of the features sums to a multiple of the cosine, a good initial score.
        self.direct = nn.Linear(2 * width, 1)
        with torch.no_grad():
            self.direct.weight[0] = (torch.arange(2 * width) < width) * 8 / width**0.5
            self.direct.bias.fill_(-4)

    def forward(self, fused: Tensor) -> Tensor:
        return (self.direct(fused) + self.rest(fused))[..., 0].float()


class AlignmentHeads(nn.Module):
    """The networks that stage I's `align` phase trains.

    Args:
        image_width: The vision tower's hidden size.
        text_width: The language model's hidden size.
        width: The heads' hidden size.
    """

    def __init__(self, image_width: int, text_width: int, width: int) -> None:
        super().__init__()
        self.image_in = nn.Linear(image_width, width)
        self.position = nn.Parameter(0.1 * torch.randn(IMAGE_TOKEN_COUNT, width))
        convolution = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.image_block = ConvMixerBlock(convolution, width)
        # `spots` reduces each token to a few channels, and `layout` reads them by position.
        self.spots = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, LAYOUT_CHANNELS), nn.GELU()
        )
        self.layout = nn.Sequential(
            nn.Dropout(DROPOUT), build_mlp(IMAGE_TOKEN_COUNT * LAYOUT_CHANNELS, 2 * width, width)
        )
        self.image_out = nn.Linear(2 * width, width)

        self.text_in = nn.Linear(text_width, width)
        self.text_blocks = nn.ModuleList(
            ConvMixerBlock(
                nn.Conv1d(width, width, TEXT_KERNEL_SIZE, padding="same", groups=width), 2 * width
            )
            for _ in range(2)
        )
        self.text_out = nn.Linear(2 * width, width)
        self.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())
        self.norm = nn.LayerNorm(width, elementwise_affine=False)

        self.attention = nn.MultiheadAttention(width, ATTENTION_HEAD_COUNT, batch_first=True)
        self.agreement = build_mlp(2 * width, width, width)
        self.matching = MatchClassifier(width)

        self.pointer = nn.Linear(width, ATTENTION_HEAD_COUNT * width)  # the grounding queries
        self.box = build_mlp(ATTENTION_HEAD_COUNT * IMAGE_TOKEN_COUNT, 2 * width, 4)
        self.roi = nn.Linear(ROI_SIZE**2 * width, width)
        self.relation = build_mlp(2 * width + 8, width, 6)

    def encode_images(self, maps: Tensor) -> EncodedBatch:
        """Encode the backbone's image features [N, IMAGE_TOKEN_COUNT, image_width]."""
        tokens = self.image_in(maps) + self.position
        tokens = nn.functional.dropout(tokens, DROPOUT, self.training)
        tokens = self.image_block(tokens.unflatten(1, (TOKEN_GRID_SIZE, TOKEN_GRID_SIZE)))
        tokens = self.norm(tokens.flatten(1, 2))
        vector = self.image_out(torch.cat([tokens.mean(1), tokens.amax(1)], 1))
        vector = vector + self.layout(self.spots(tokens).flatten(1))
        return EncodedBatch(nn.functional.normalize(vector.float()), tokens)

    def encode_texts(self, states: Sequence[np.ndarray]) -> EncodedBatch:
        """Encode the backbone's states [T, text_width] of each text."""
        padded = pad_sequence([torch.from_numpy(array) for array in states], batch_first=True)
        padded = padded.to(self.position.device).float()
        mask = padded.any(-1)
        tokens = nn.functional.dropout(self.text_in(padded), DROPOUT, self.training)
        for block in self.text_blocks:
            tokens = block(tokens * mask[..., None])  # makes the result independent of the padding
        tokens = self.norm(tokens)
        maxima = tokens.masked_fill(~mask[..., None], -torch.inf).amax(1)
        vector = self.text_out(torch.cat([_compute_masked_mean(tokens, mask), maxima], 1))
        return EncodedBatch(nn.functional.normalize(vector.float()), tokens * mask[..., None])

    def fuse_pairs(self, texts: EncodedBatch, images: EncodedBatch) -> Tensor:
        """Compute Phi(q, I) [N, 2 * width] by cross-attention from text to image tokens."""
        mask = texts.tokens.any(-1)
        length = int(mask.sum(1).max())
        tokens, mask = texts.tokens[:, :length], mask[:, :length]
        attended = self.attention(tokens, images.tokens, images.tokens, need_weights=False)[0]
        agreement = self.agreement(torch.cat([tokens * attended, attended], -1))
        product = texts.vector * images.vector * texts.vector.shape[1] ** 0.5
        return torch.cat([product, _compute_masked_mean(agreement, mask)], 1)

    def predict_boxes(self, texts: EncodedBatch, images: EncodedBatch) -> Tensor:
        """Predict the box [N, 4] of each text in its image, as (cx, cy, w, h) in [0, 1]."""
        queries = self.pointer(texts.vector).unflatten(1, (ATTENTION_HEAD_COUNT, -1))
        heatmaps = (queries @ images.tokens.mT).tanh()
        return self.box(heatmaps.flatten(1)).float().sigmoid()

    def predict_relations(
        self, images: EncodedBatch, boxes: Tensor, use_geometry: Tensor
    ) -> Tensor:
        """Classify the position of one box relative to another.

        Args:
            images: N encoded images.
            boxes: Two boxes per image, [N, 2, 4].
            use_geometry: [N]; where 0, the head gets the RoIAlign features but no coordinates.

        Returns:
            Logits [N, 2, 3] of left, centre or right, and of upper, middle or lower.
        """
        regions = self.roi(pool_regions(images, boxes).flatten(1)).view(len(boxes), -1)
        coordinates = 4 * (boxes.flatten(1) - 0.5) * use_geometry[:, None]
        return self.relation(torch.cat([regions, coordinates], 1)).float().view(-1, 2, 3)
