"""Protocols of datasets, encoders and matchers, and of the optional capabilities of plugins.

Plugins satisfy these structurally. Each optional capability has one function here that detects it.
Reward terms are defined in `agl_env.rewards` and agents in `agl_agents.agent`.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import numpy as np

from agl_env.errors import AGLError
from agl_env.store import compute_digest

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from agl_env.data.scene import Scene
    from agl_env.training.stage import TrainingStage
    from agl_env.utils.arrays import Array

CACHE_SALT_ATTRIBUTE = "_agl_cache_salt"

# uint8 RGB images [h, w, 3], or strings for the kind "text". Aerial patches and drone views
# are one array [N, h, w, 3]; ground photos are a list, since their sizes may differ.
type Items = Sequence[Any] | np.ndarray


class Dataset(Protocol):
    """A source of scenes. `name` labels its rows in results."""

    name: str

    def scenes(self, split: str, grid: int) -> Sequence[Scene]:
        """List scenes in a stable order, without decoding images.

        Args:
            split: "train", "val", "test" or "all".
            grid: The grid size K.

        Returns:
            The scenes; empty if the dataset lacks the split.
        """


class Encoder(Protocol):
    """Maps patches, photos or texts to feature vectors."""

    @property
    def takes(self) -> Collection[str]:
        """The supported input kinds, of "aerial", "ground", "text" and "drone"."""

    @property
    def fingerprint(self) -> str:
        """The cache key. It must change with the weights and the preprocessing."""

    def space(self, kind: str) -> str:
        """Name the embedding space of `kind`. Vectors are comparable only within one space."""

    def encode(self, items: Items, kind: str) -> np.ndarray:
        """Encode N items of one `kind` as float32 [N, D]."""


class Matcher(Protocol):
    """Compares the cue with the current patch. `takes` lists the supported cue kinds."""

    takes: Collection[str]

    @property
    def fingerprint(self) -> str:
        """The cache key of `describe`."""

    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Compute the descriptors [N, ...] that `compare` reads, for N patches or cues."""

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        """Map the descriptors of N cues of one `kind` and N patches to float32 evidence [N, E]."""


class DeviceMovable(Protocol):
    """An encoder or matcher that computes on a torch device."""

    def to(self, device: torch.device) -> Any:
        """Move the plugin to `device` in place."""


class EncoderConsumer(Protocol):
    """A matcher that is built on the encoders."""

    def use(self, encoder: Encoder, goal_encoder: Encoder) -> None:
        """Receive the encoders, before any other method is called."""


class KindFingerprinted(Protocol):
    """An encoder or matcher with one cache key per input kind. Equal keys share cache entries."""

    def fingerprint_of(self, kind: str) -> str:
        """Return the cache key of `encode` or `describe` for `kind`."""


class Trainable(Protocol):
    """A matcher that learns. It must be a torch module, since a run stores its `state_dict`."""

    def fit(
        self, train: Sequence[Scene], val: Sequence[Scene], kind: str, stage: TrainingStage
    ) -> None:
        """Train on unaugmented scenes, for cues of this `kind`."""


class SelfContained(Protocol):
    """A trainable matcher that its `state_dict` restores without its `name:argument`."""

    self_contained: bool


class Freezable(Protocol):
    """A trainable matcher that sets `is_frozen` if it was built with trained weights.

    Its `fit` must then do nothing, so that trials with different seeds can share its evidence.
    """

    is_frozen: bool


class EvidenceFingerprinted(Protocol):
    """A matcher whose `compare` is slow enough that its evidence is cached on disk."""

    def get_evidence_fingerprint(self, kind: str) -> str | None:
        """Return the cache key of `compare` for cues of this `kind`, or None to cache nothing.

        It must change with all that `compare` reads besides its arguments, such as the weights.
        """


class OffsetScorer(Protocol):
    """A matcher whose evidence locates the goal, for the `goal_map` of `agl_env.wrappers`."""

    def score_offsets(self, evidence: Array, radius: int) -> Array:
        """Map evidence [N, E] to log likelihoods [N, 2 * radius + 1, 2 * radius + 1].

        Each is that of the goal at one row and column offset, with the observed cell at the
        centre. The result is an array or a tensor, as `evidence` is.
        """


class SceneTrained(Protocol):
    """An encoder or matcher that lists the content digests of its training scenes."""

    trained_on: Collection[str]


class GoalObserver(Protocol):
    """A privileged agent whose observations include `goal`, the goal's position [N, 2]."""

    told_goal: bool


# These use hasattr, since isinstance on a runtime protocol ignores a wrapper's __getattr__.
def is_device_movable(plugin: object) -> TypeGuard[DeviceMovable]:
    """Return whether `plugin` implements `DeviceMovable`."""
    return hasattr(plugin, "to")


def is_encoder_consumer(matcher: object) -> TypeGuard[EncoderConsumer]:
    """Return whether `matcher` implements `EncoderConsumer`."""
    return hasattr(matcher, "use")


def is_kind_fingerprinted(plugin: object) -> TypeGuard[KindFingerprinted]:
    """Return whether `plugin` implements `KindFingerprinted`."""
    return hasattr(plugin, "fingerprint_of")


def is_trainable(matcher: object) -> TypeGuard[Trainable]:
    """Return whether `matcher`, an instance or a class, implements `Trainable`."""
    return hasattr(matcher, "fit")


def is_self_contained(matcher: object) -> TypeGuard[SelfContained]:
    """Return whether `matcher`, an instance or a class, sets `self_contained`."""
    return bool(getattr(matcher, "self_contained", False))


def is_frozen(matcher: object) -> bool:
    """Return whether `matcher` sets `is_frozen`."""
    return bool(getattr(matcher, "is_frozen", False))


def is_evidence_fingerprinted(matcher: object) -> TypeGuard[EvidenceFingerprinted]:
    """Return whether `matcher` implements `EvidenceFingerprinted`."""
    return hasattr(matcher, "get_evidence_fingerprint")


def is_offset_scorer(matcher: object) -> TypeGuard[OffsetScorer]:
    """Return whether `matcher` implements `OffsetScorer`."""
    return hasattr(matcher, "score_offsets")


def is_scene_trained(plugin: object) -> TypeGuard[SceneTrained]:
    """Return whether `plugin` implements `SceneTrained`."""
    return hasattr(plugin, "trained_on")


def is_goal_observer(agent: object) -> TypeGuard[GoalObserver]:
    """Return whether `agent` sets `told_goal`."""
    return bool(getattr(agent, "told_goal", False))


def get_fingerprint(plugin: Encoder | Matcher, kind: str) -> str:
    """Return the cache key of the features that `plugin` computes for inputs of this `kind`."""
    key = plugin.fingerprint_of(kind) if is_kind_fingerprinted(plugin) else plugin.fingerprint
    return key + getattr(plugin, CACHE_SALT_ATTRIBUTE, "")


def get_evidence_fingerprint(matcher: Matcher, kind: str) -> str | None:
    """Return the cache key of `matcher.compare` for this `kind`, or None if it declares none."""
    key = matcher.get_evidence_fingerprint(kind) if is_evidence_fingerprinted(matcher) else None
    return key and key + getattr(matcher, CACHE_SALT_ATTRIBUTE, "")


def set_cache_salt(plugin: Encoder | Matcher, options: Sequence[object]) -> None:
    """Make `get_fingerprint(plugin, ...)` depend on `options`, which its own may omit.

    Raises:
        AGLError: `plugin` cannot hold attributes.
    """
    if options and not hasattr(plugin, "__dict__"):
        raise AGLError(f"{type(plugin).__name__} cannot take options, since it has __slots__")
    if options:
        vars(plugin)[CACHE_SALT_ATTRIBUTE] = f"-options-{compute_digest(*options)}"


def get_training_digests(*plugins: object) -> frozenset[str]:
    """Return the content digests of all scenes that any of `plugins` was trained on."""
    return frozenset().union(*(each.trained_on for each in plugins if is_scene_trained(each)))
