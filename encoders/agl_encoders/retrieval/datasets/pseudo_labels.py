"""Model-labelled captions for uncaptioned imagery, by zero-shot classification of quadrants."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from agl_encoders.retrieval.datasets.cross_view import CellImage
from agl_encoders.retrieval.ranking import normalize_vectors
from agl_encoders.retrieval.vectors import encode_cached
from agl_env.data.scene import ImageSource
from agl_env.interfaces import Encoder

QUADRANTS = ("north-west", "north-east", "south-west", "south-east")
CLASS_NAMES = (
    "houses",
    "large buildings",
    "a road",
    "a highway",
    "a parking lot",
    "a railway",
    "forest",
    "grass",
    "farmland",
    "bare ground",
    "water",
    "a sports field",
)


def generate_captions(encoder: Encoder, images: Sequence[ImageSource]) -> list[str]:
    """Caption each image with the class of each quadrant, as a text-aligned `encoder` predicts."""
    quadrants = [CellImage(image, (2, 2), cell) for image in images for cell in range(4)]
    prompts = [f"a satellite photo of {name}" for name in CLASS_NAMES]
    image_vectors = normalize_vectors(encode_cached(encoder, quadrants, "aerial"))
    text_vectors = normalize_vectors(encode_cached(encoder, prompts, "text"))
    class_indices = (image_vectors @ text_vectors.T).argmax(1).reshape(-1, 4)
    return [_format_caption(indices) for indices in class_indices]


def _format_caption(class_indices: np.ndarray) -> str:
    quadrants_by_class = defaultdict(list)
    for quadrant, index in zip(QUADRANTS, class_indices, strict=True):
        quadrants_by_class[CLASS_NAMES[index]].append(quadrant)
    return " ".join(
        f"{name.capitalize()} in the {' and '.join(quadrants)}."
        for name, quadrants in quadrants_by_class.items()
    )
