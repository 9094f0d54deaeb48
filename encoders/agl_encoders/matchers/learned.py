"""The `learned` matcher: it predicts the goal's offset from the observed cell."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.matchers import crops, texture, towers
from agl_encoders.matchers.cosine import CosineMatcher
from agl_encoders.matchers.network import OffsetNetwork
from agl_encoders.matchers.offsets import arrange_offset_logits
from agl_encoders.matchers.training import compute_integer_digest
from agl_encoders.muon import Muon
from agl_encoders.pretrained.runs import resolve_run_directory
from agl_encoders.pretrained.versioned import VersionedEncoder
from agl_encoders.versions import RELEASE_PREPROCESSING_VERSION
from agl_env import store
from agl_env.data.scene import Scene, require_pixels
from agl_env.errors import AGLError
from agl_env.interfaces import Encoder, Items
from agl_env.settings import SupervisedSettings
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model
from agl_env.training.weights import load_weights

STORED_CUE_KINDS = ("aerial", "ground", "text", "drone")  # a run stores an index into this
PEAK_LEARNING_RATE = 0.02
WARMUP_FRACTION, DECAY_FRACTION = 0.05, 0.6  # of the training steps
STEPS_PER_VAL_BATCH, TOWER_VAL_BATCH_COUNT = 200, 30
EVIDENCE_VERSION = 1  # increment it when the code of `compare` changes its result


class LearnedMatcher(nn.Module):
    """A matcher that `agl run` trains for one kind of cue.

    Args:
        run: The directory of a run whose matcher to reuse; `fit` then does nothing.
        steps: Training steps.
        views: The most augmented views of a scene, for cues that are not aerial.

    Raises:
        AGLError: If `run` contains no matcher.
    """

    self_contained = True
    score_offsets = staticmethod(arrange_offset_logits)
    cue: Tensor  # the index in STORED_CUE_KINDS of the kind it is trained for; -1 before `fit`
    inputs: Tensor  # the digest of the encoders whose vectors the towers were trained on

    def __init__(self, run: str | Path | None = None, steps: int = 2500, views: int = 4) -> None:
        super().__init__()
        self.steps, self.views, self.is_frozen = steps, views, run is not None
        self.network, self.towers = OffsetNetwork(), towers.TwoTowerNetwork()
        self.register_buffer("cue", torch.tensor(-1))
        self.register_buffer("inputs", torch.tensor(0))
        self.eval()
        if run is not None:
            path = resolve_run_directory(run) / "matcher.safetensors"
            if not path.is_file():
                raise AGLError(
                    f"{path} does not exist; give the directory of a run with matcher=learned"
                )
            load_weights(self, path)
            self.trained_on = store.read_json(path.with_name("training.json"))["trained_on"]

    def use(self, encoder: Encoder, goal_encoder: Encoder) -> None:
        """Set the encoders, whose vectors are the descriptions if the cue is not aerial."""
        self.vectors = CosineMatcher()  # not a module, so their weights stay out of `state_dict`
        self.vectors.use(encoder, goal_encoder)
        vars(self).pop("_release_vectors", None)

    @property
    def takes(self) -> Sequence[str]:
        return STORED_CUE_KINDS if self.cue < 0 else [self.cue_kind]

    @property
    def cue_kind(self) -> str:
        if self.cue < 0:
            raise AGLError(
                "the learned matcher has not been fitted; set matcher to learned:RUN, with the "
                "directory of an `agl run --agent belief`, or to texture"
            )
        return STORED_CUE_KINDS[int(self.cue)]

    @cached_property
    def _release_vectors(self) -> CosineMatcher:
        vectors, encoders = CosineMatcher(), (self.vectors.encoder, self.vectors.goal_encoder)
        vectors.use(*map(_copy_with_release_preprocessing, encoders))
        return vectors

    def _get_tower_inputs(self) -> CosineMatcher:
        """Return the encoders with the preprocessing that the towers were trained on."""
        kind, expected = self.cue_kind, int(self.inputs)
        if _compute_input_digest(self.vectors, kind) == expected:
            return self.vectors
        if _compute_input_digest(self._release_vectors, kind) == expected:
            for encoder in (self._release_vectors.encoder, self._release_vectors.goal_encoder):
                if isinstance(encoder, VersionedEncoder):
                    encoder.to(self.cue.device)
            return self._release_vectors
        raise AGLError(
            f"the learned matcher was fitted for {kind} cues with other encoders; "
            "set encoder and goal_encoder to those of its run"
        )

    @property
    def fingerprint(self) -> str:
        if self.cue_kind != "aerial":
            return self._get_tower_inputs().fingerprint
        weights = [value.cpu().numpy().tobytes() for value in self.state_dict().values()]
        return f"learned-1-{store.compute_digest(weights)}"

    def fingerprint_of(self, kind: str) -> str:
        """Return the cache key of `describe` for items of `kind`."""
        if self.cue_kind == "aerial":
            return self.fingerprint
        return self._get_tower_inputs().fingerprint_of(kind)

    def get_evidence_fingerprint(self, kind: str) -> str | None:
        """Return the cache key of `compare`; None for the towers, which are two small networks."""
        return f"{self.fingerprint}-{EVIDENCE_VERSION}" if self.cue_kind == "aerial" else None

    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return [N, D]: packed features if trained for aerial cues, else the encoders' vectors."""
        if self.cue_kind != "aerial":
            return self._get_tower_inputs().describe(items, kind)

        def extract(resized: Tensor, spectra: Tensor) -> list[Tensor]:
            device = self.cue.device
            features, embedding = self.network.describe_patches(
                *texture.convert_colours(resized.to(device), spectra.to(device))
            )
            return [*features, *embedding]

        return texture.pack_features(items, extract)

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        """Return [N, 69] for aerial cues; else 28 offset logits, and 2 cosine features if valid."""
        if kind == "aerial":
            return self.network.compute_evidence(cue, patch)
        logits = self.towers.compute_logits(self.towers.cue(cue), self.towers.patch(patch))
        if kind not in self.vectors.takes:
            return logits
        return torch.cat([logits, self.vectors.compare(cue, patch, kind)], 1)

    def fit(
        self, train: Sequence[Scene], val: Sequence[Scene], kind: str, stage: TrainingStage
    ) -> None:
        """Train the offset network for aerial cues, or the towers for another kind.

        Args:
            train: Unaugmented training scenes.
            val: Validation scenes.
            kind: The kind of cue.
            stage: Seeds, logs and checkpoints the training.

        Raises:
            AGLError: If a scene has no imagery.
        """
        if self.is_frozen:
            return
        require_pixels([*train, *val], "a matcher")
        if kind == "aerial":
            self._fit_network(train, val, stage)
        else:
            self._fit_towers(train, val, kind, stage)
        self.cue.fill_(STORED_CUE_KINDS.index(kind))
        self.inputs.fill_(0 if kind == "aerial" else _compute_input_digest(self.vectors, kind))

    def _fit_network(
        self, train: Sequence[Scene], val: Sequence[Scene], stage: TrainingStage
    ) -> None:
        train_set, val_set = (crops.LatticeDataset(scenes, self.network) for scenes in (train, val))
        val_set.fill_pool(np.random.default_rng(0))

        def validate() -> dict[str, float]:
            generator = torch.Generator(val_set.device).manual_seed(0)
            batches = range(math.ceil(self.steps / STEPS_PER_VAL_BATCH))
            return {"nats": _average_gain(val_set.compute_losses(generator) for _ in batches)}

        train_model(
            self.network,
            lambda rng: train_set.compute_losses(),
            SupervisedSettings(steps=self.steps, batch=crops.BATCH_SIZE, lr=PEAK_LEARNING_RATE),
            stage,
            validate,
            Muon(self.network.parameters(), PEAK_LEARNING_RATE),
            schedule=_compute_lr_factor,
            mixed_precision=False,
            prepare_round=train_set.fill_pool,
            capturable=train_set.static_shapes,
        )

    def _fit_towers(
        self, train: Sequence[Scene], val: Sequence[Scene], kind: str, stage: TrainingStage
    ) -> None:
        train_set, val_set = (
            towers.CuePairDataset(scenes, kind, self.vectors, self.towers, self.views)
            for scenes in (train, val)
        )

        def validate() -> dict[str, float]:
            rng = np.random.default_rng(0)
            gain = _average_gain(val_set.compute_losses(rng) for _ in range(TOWER_VAL_BATCH_COUNT))
            return {"nats": gain, "score": gain}  # the towers overfit early: keep the best round

        steps = min(self.steps, train_set.max_steps)
        train_model(
            self.towers,
            train_set.compute_losses,
            SupervisedSettings(steps=steps, batch=towers.BATCH_SIZE, lr=PEAK_LEARNING_RATE),
            stage,
            validate,
            Muon(self.towers.parameters(), PEAK_LEARNING_RATE),
            schedule=_compute_lr_factor,
            mixed_precision=False,
        )


def _compute_lr_factor(progress: float) -> float:
    return min(progress / WARMUP_FRACTION, 1, (1 - progress) / DECAY_FRACTION)


def _average_gain(losses: Iterable[Mapping[str, Tensor]]) -> float:
    return -float(torch.stack([terms["offset"] for terms in losses]).mean())


def _copy_with_release_preprocessing(encoder: Encoder) -> Encoder:
    if isinstance(encoder, VersionedEncoder):
        encoder = copy.copy(encoder)
        encoder.preprocessing_version = RELEASE_PREPROCESSING_VERSION
    return encoder


def _compute_input_digest(vectors: CosineMatcher, kind: str) -> int:
    """Digest embedding spaces and not fingerprints, which depend on the device's precision."""

    def get_input_name(encoder: Encoder, kind: str) -> str:
        if isinstance(encoder, VersionedEncoder) and encoder.differs_from_release(kind):
            return f"{encoder.space(kind)}-v{encoder.preprocessing_version}"
        return encoder.space(kind)

    names = get_input_name(vectors.encoder, "aerial"), get_input_name(vectors.goal_encoder, kind)
    return compute_integer_digest(names)
