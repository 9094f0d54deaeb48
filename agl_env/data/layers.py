"""Layers: the encoder inputs of a scene, with their cache keys.

A scene has the layer "search" (one item per cell) and one layer per cue kind (one item per cue).
Cache keys name stored files, so their inputs must not change.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from agl_env.data import oblique, perturbation
from agl_env.data.scene import Cue, Scene, extract_patches
from agl_env.errors import AGLError
from agl_env.store import compute_digest

type LayerItems = np.ndarray | Sequence[np.ndarray] | Sequence[str]


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    """A batch of images or texts that is encoded, and cached, as a unit.

    Attributes:
        label: The origin of the items, such as a scene ID, for error messages.
        kind: The `kind` argument for `Encoder.encode` and `Matcher.describe`.
    """

    label: str
    kind: str

    @abstractmethod
    def compute_cache_key(self) -> str:
        """Return a hash of all that `read_items` depends on, without decoding any image."""

    @abstractmethod
    def read_items(self) -> LayerItems:
        """Return the encoder inputs: uint8 [h, w, 3] images, or strings."""

    def read_item(self, index: int) -> np.ndarray | str | None:
        """Return the input behind row `index` of `get_features`; None for imported features."""
        return self.read_items()[index]

    def get_features(self, encode: Callable[[Layer], np.ndarray]) -> np.ndarray:
        """Return one row per cell (the search layer) or per cue (other layers).

        Args:
            encode: Maps this layer to one row per item of `read_items`, usually through the
                feature cache. It is not called for imported features.
        """
        return encode(self)


@dataclass(frozen=True, eq=False)
class PatchLayer(Layer):
    """The patches of a scene's search image or, if `is_cue`, of its aerial cue image.

    All cells are encoded even if few can be goals, so both layers share a cache entry.
    """

    scene: Scene
    is_cue: bool

    def compute_cache_key(self) -> str:
        image = self.scene.aerial_image if self.is_cue else self.scene.search
        return compute_digest(image.digest(), self.scene.shape, float(self.scene.gap))

    def read_items(self) -> np.ndarray:
        image = self.scene.aerial_image if self.is_cue else self.scene.search
        return extract_patches(image.read(), self.scene.shape, self.scene.gap)

    def read_item(self, index: int) -> np.ndarray:
        cell = self.scene.get_cue_cells("aerial")[index] if self.is_cue else index
        return self.read_items()[cell]

    def get_features(self, encode: Callable[[Layer], np.ndarray]) -> np.ndarray:
        goals = self.scene.goals if self.is_cue else None
        return encode(self) if goals is None else encode(self)[list(goals)]


@dataclass(frozen=True, eq=False)
class DroneLayer(Layer):
    """A simulated oblique view of each possible goal."""

    scene: Scene

    def compute_cache_key(self) -> str:
        scene = self.scene
        return compute_digest(
            "drone", oblique.RENDERER_VERSION, scene.aerial_image.digest(), scene.shape, scene.goals
        )

    def read_items(self) -> np.ndarray:
        return self.scene.render_drone_views()


@dataclass(frozen=True, eq=False)
class CueLayer(Layer):
    """Whole images or, if `kind` is "text", captions. They need not belong to a scene."""

    cues: Sequence[Cue]

    def compute_cache_key(self) -> str:
        prefix = "text" if self.kind == "text" else "ground"
        return compute_digest(prefix, [cue.digest() for cue in self.cues])

    def read_items(self) -> list:
        return [self.read_item(index) for index in range(len(self.cues))]

    def read_item(self, index: int) -> np.ndarray | str:
        content = self.cues[index].content
        return content if isinstance(content, str) else content.read()


@dataclass(frozen=True, eq=False)
class PerturbedLayer(Layer):
    """The images of `source`, which is the layer `name` of `scene`, under `scene.perturbation`."""

    scene: Scene
    name: str
    source: Layer

    def compute_cache_key(self) -> str:
        scene = self.scene
        # The image seeds the draws. The name separates patches from cues of the same image.
        image = scene.search if self.name == "search" else scene.aerial_image
        return compute_digest(
            "perturbed",
            perturbation.RENDERER_VERSION,
            str(scene.perturbation),
            self.name,
            image.digest(),
            self.source.compute_cache_key(),
        )

    def read_items(self) -> LayerItems:
        assert self.scene.perturbation is not None
        return perturbation.render_layer(self.scene, self.name, self.scene.perturbation)

    def read_item(self, index: int) -> np.ndarray | str:
        is_aerial_cue = self.name == "aerial"
        return self.read_items()[
            self.scene.get_cue_cells("aerial")[index] if is_aerial_cue else index
        ]

    def get_features(self, encode: Callable[[Layer], np.ndarray]) -> np.ndarray:
        return self.source.get_features(lambda _: encode(self))


@dataclass(frozen=True, eq=False)
class ImportedLayer(Layer):
    """Features [N, D] that were computed elsewhere. There is nothing to encode or to cache."""

    features: np.ndarray

    def compute_cache_key(self) -> str:
        raise self._build_error()

    def read_items(self) -> LayerItems:
        raise self._build_error()

    def read_item(self, index: int) -> None:
        return None

    def get_features(self, encode: Callable[[Layer], np.ndarray]) -> np.ndarray:
        return self.features

    def _build_error(self) -> AGLError:
        return AGLError(
            f"scene {self.label!r} holds imported features and no pixels to encode; "
            "set data to the original imagery"
        )


def get_layer(scene: Scene, name: str) -> Layer:
    """Return one layer of a scene, without decoding any image.

    Args:
        scene: A scene of pixels or of imported features.
        name: "search", or a cue kind of which the scene has at least one cue.
    """
    kind = "aerial" if name == "search" else name
    if scene.features is not None:
        return ImportedLayer(scene.id, kind, scene.features(name))
    layer: Layer
    if kind == "aerial":
        layer = PatchLayer(scene.id, kind, scene, is_cue=name == "aerial")
    elif kind == "drone":
        layer = DroneLayer(scene.id, kind, scene)
    else:
        layer = CueLayer(scene.id, kind, scene.cues[kind])
    if scene.perturbation and kind != "text":
        return PerturbedLayer(scene.id, kind, scene, name, layer)
    return layer
