"""The `dense` matcher: one model for aligned, misaligned, oblique and after-disaster cues."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from agl_encoders.dense.descriptors import DescriptorNetwork
from agl_encoders.dense.head import POOLED_SIZE, RegionHead, extract_pair_features
from agl_encoders.dense.losses import DescriptorLoss, HeadLoss
from agl_encoders.dense.sampling import Batch, LatticeSampler
from agl_encoders.dense.search import REGION_COUNT, PoseSearch
from agl_encoders.dense.views import Description, describe_views, get_description_shapes
from agl_encoders.matchers import learned
from agl_encoders.matchers.learned import LearnedMatcher
from agl_encoders.matchers.texture import unpack_features
from agl_encoders.muon import Muon
from agl_encoders.pretrained.runs import resolve_run_directory
from agl_env import store
from agl_env.data.scene import Scene, require_pixels
from agl_env.errors import AGLError
from agl_env.interfaces import Items
from agl_env.settings import SupervisedSettings
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model
from agl_env.training.weights import load_weights
from agl_env.utils.arrays import Array, get_namespace

LEARNING_RATE = 0.02
EDGE_STEP_SHARE, HEAD_STEP_SHARE = 0.4, 0.125  # of the descriptors' steps
STEPS_PER_ROUND = 200  # between two checkpoints
VALIDATION_SHARE = 0.05  # validation batches for each training batch
DESCRIBE_BATCH_SIZE = 64
BLOCK_SIZE = 32  # cues or patches that are compared at once
POSE_EVIDENCE_SIZE = 3 * REGION_COUNT
EVIDENCE_VERSION = 1  # increment it when the code of `compare` changes its result


class DenseMatcher(nn.Module):
    """Finds the part of a cue that overlaps the patch, at any heading, or that continues its edge.

    Args:
        run: The directory of a run that fitted this matcher. Its weights are used as they are.
        steps: Training steps of the descriptors. The edge network and the head add 40% and 12.5%.
        batch_size: Lattices of 16 cues and 16 patches in each step of the descriptors and the head.

    Raises:
        AGLError: If `run` holds no weights of this matcher.
    """

    self_contained = True
    takes = ("aerial", "drone")
    is_fitted: Tensor

    def __init__(
        self, run: str | Path | None = None, steps: int = 4000, batch_size: int = 1
    ) -> None:
        super().__init__()
        self.steps, self.batch_size, self.is_frozen = steps, batch_size, run is not None
        self.descriptors, self.search, self.head = DescriptorNetwork(), PoseSearch(), RegionHead()
        self.edges = LearnedMatcher(steps=math.ceil(EDGE_STEP_SHARE * steps))
        self.register_buffer("is_fitted", torch.tensor(False))
        self.eval()
        if run is not None:
            path = resolve_run_directory(run) / "matcher.safetensors"
            if not path.is_file():
                raise AGLError(f"{path} does not exist; give a run that fitted the dense matcher")
            load_weights(self, path)
            self.trained_on = store.read_json(path.with_name("training.json"))["trained_on"]

    def check_fitted(self) -> None:
        """Raise `AGLError` if the weights are still random."""
        if not self.is_fitted:
            raise AGLError(
                "the dense matcher has not been fitted; give dense:RUN with the directory of an "
                "`agl run --agent belief --matcher dense`"
            )

    @property
    def fingerprint(self) -> str:
        """The cache key of `describe`."""
        self.check_fitted()
        weights = [value.cpu().numpy().tobytes() for value in self.state_dict().values()]
        return f"dense-1-{store.compute_digest(weights)}"

    def get_evidence_fingerprint(self, kind: str) -> str:
        """Return the cache key of `compare`: `EvidenceFingerprinted`."""
        return f"{self.fingerprint}-{EVIDENCE_VERSION}-{learned.EVIDENCE_VERSION}"

    @torch.no_grad()
    def describe(self, items: Items, kind: str) -> np.ndarray:
        """Return float16 [N, D]: each image's packed `Description`, then its edge features."""
        self.check_fitted()
        rows = []
        for first in range(0, len(items), DESCRIBE_BATCH_SIZE):
            pixels = np.asarray(items[first : first + DESCRIBE_BATCH_SIZE])
            parts = describe_views(self.descriptors, pixels, kind)
            rows.append(torch.cat([part.flatten(1) for part in parts], 1).half().cpu().numpy())
        return np.hstack([np.concatenate(rows), self.edges.describe(items, "aerial")])

    def compare(self, cue: Tensor, patch: Tensor, kind: str) -> Tensor:
        """Compute the evidence of N pairs. Work on a cue or a patch that repeats is shared.

        Args:
            cue: Descriptions [N, D] of cues of this kind.
            patch: Descriptions [N, D] of aerial patches.
            kind: "aerial" or "drone".

        Returns:
            [N, 96]. The first 27 columns are three maps of the 3 x 3 cells around the patch, row by
            row: the head's log likelihood ratio for the cue's cell, through asinh; the pooled
            votes; and the strength of the pixel verification. The other 69 are the evidence of
            the `learned` matcher, which finds a cue that touches the patch without overlapping it.
        """
        cue_shapes, patch_shapes = get_description_shapes(kind), get_description_shapes("aerial")
        cue_size, patch_size = (sum(map(math.prod, each)) for each in (cue_shapes, patch_shapes))
        evidence = torch.empty(len(cue), POSE_EVIDENCE_SIZE, device=cue.device)
        for block in _find_blocks(_identify_rows(cue), _identify_rows(patch)):
            rows = torch.tensor(block, device=cue.device)
            features = extract_pair_features(
                self.search,
                Description(*unpack_features(cue[rows[:, 0], :cue_size], cue_shapes)),
                Description(*unpack_features(patch[rows[0], :patch_size], patch_shapes)),
            )
            votes, strength = features.regions[..., 0], features.regions[..., POOLED_SIZE]
            evidence[rows] = torch.cat([(self.head(features) / 2).asinh(), votes, strength], -1)
        edges = self.edges.compare(cue[:, cue_size:], patch[:, patch_size:], "aerial")
        return torch.cat([evidence, edges], 1)

    def score_offsets(self, evidence: Array, radius: int) -> Array:
        """Return each goal offset's log likelihood, the edges' plus the head's: `OffsetScorer`."""
        scores = self.edges.score_offsets(evidence[:, POSE_EVIDENCE_SIZE:], radius)
        logits = 2 * get_namespace(evidence).sinh(evidence[:, :REGION_COUNT])
        near = slice(radius - 1, radius + 2)
        scores[:, near, near] += logits.reshape(-1, 3, 3)
        return scores

    def fit(
        self, train: Sequence[Scene], val: Sequence[Scene], kind: str, stage: TrainingStage
    ) -> None:
        """Train the descriptors, the head and the edge network, each in a resumable stage.

        Only imagery is used, so the result serves both kinds of cue, whatever `kind` is.

        Raises:
            AGLError: If a scene has imported features in place of imagery.
        """
        if self.is_frozen:
            return
        require_pixels([*train, *val], "a matcher")
        rng = stage.reseed()
        sampler, val_sampler = (LatticeSampler(each, rng, stage.device) for each in (train, val))

        def train_part(name: str, loss: Callable[[Batch], dict[str, Tensor]], steps: int) -> None:
            def validate() -> dict[str, float]:
                rng = np.random.default_rng(0)
                count = math.ceil(VALIDATION_SHARE * min(steps, STEPS_PER_ROUND))
                terms = [loss(val_sampler.sample_batch(rng, self.batch_size)) for _ in range(count)]
                return {key: sum(float(each[key]) for each in terms) / count for key in terms[0]}

            part = self.get_submodule(name)
            train_model(
                part,
                lambda rng: loss(sampler.sample_batch(rng, self.batch_size)),
                SupervisedSettings(steps=steps, batch=self.batch_size, lr=LEARNING_RATE),
                stage.with_name(f"{stage.name}-{name}"),
                validate,
                Muon(part.parameters(), LEARNING_RATE),
                math.ceil(steps / STEPS_PER_ROUND),
            )

        train_part("descriptors", DescriptorLoss(self.descriptors, stage.device), self.steps)
        head_loss = HeadLoss(self.descriptors, self.search, self.head)
        train_part("head", head_loss, math.ceil(HEAD_STEP_SHARE * self.steps))
        self.edges.fit(train, val, "aerial", stage.with_name(f"{stage.name}-edges"))
        self.is_fitted.fill_(True)


def _identify_rows(descriptions: Tensor) -> list[int]:
    """Return an ID for each row, which is equal for equal rows."""
    ids: dict[bytes, int] = {}
    return [ids.setdefault(row.tobytes(), len(ids)) for row in descriptions.cpu().numpy()]


def _find_blocks(cue_ids: list[int], patch_ids: list[int]) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Partition the pairs' indices into matrices with one cue a row and one patch a column."""
    pairs_by_cue = defaultdict(list)
    for pair, cue_id in enumerate(cue_ids):
        pairs_by_cue[cue_id].append(pair)
    rows_by_patches = defaultdict(list)
    for pairs in pairs_by_cue.values():
        for row in batched(pairs, BLOCK_SIZE):
            rows_by_patches[tuple(patch_ids[pair] for pair in row)].append(row)
    for rows in rows_by_patches.values():
        yield from batched(rows, BLOCK_SIZE)
