"""The features of a set of scenes as tables, so that an observation is a look-up."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from agl_env import store
from agl_env.core.grid import get_device_grid, get_grid
from agl_env.core.tasks import Targets
from agl_env.data.augmentation import perturb_scene
from agl_env.data.layers import get_layer
from agl_env.data.perturbation import Perturbation
from agl_env.data.scene import Scene, require_pixels
from agl_env.errors import AGLError, build_name_error
from agl_env.features.cache import FeatureFunction, embed_layers
from agl_env.features.evidence_cache import compute_matcher_key, load_evidence_table
from agl_env.features.extractor import FeatureExtractor
from agl_env.interfaces import Dataset
from agl_env.utils.arrays import (
    Array,
    Device,
    convert_to_numpy,
    copy_to_device,
    get_namespace,
    match_array_backend,
)

if TYPE_CHECKING:
    import torch

CONTROLS = ("none", "wrong-cue", "wrong-scene")
MAX_EVIDENCE_TABLE_SIZE = 100_000_000  # elements; above it, `compare` runs at every step
COMPARE_BATCH_SIZE = 2048


def load_scenes(
    dataset: Dataset,
    split: str,
    size: int,
    kind: str,
    gap: float = 0.0,
    perturbation: str | Perturbation = "none",
) -> list[Scene]:
    """List the scenes of a split that have cues of one kind.

    Args:
        dataset: The source of the scenes.
        split: "train", "val", "test" or "all".
        size: The grid size K.
        kind: The cue kind.
        gap: The fraction of a cell's side that its patch omits.
        perturbation: "none", "field", or terms such as "shift=0.1,rotation=30".

    Returns:
        The scenes, with `gap` and `perturbation` applied; empty if the dataset lacks the split.

    Raises:
        AGLError: `gap` or `perturbation` is invalid, or no scene of the split has such cues.
    """
    if not isinstance(gap, int | float | np.number) or not 0 <= gap < 1:
        raise AGLError(f"gap must be in [0, 1), got {gap!r}")
    perturbation = Perturbation.parse(perturbation)
    scenes = dataset.scenes(split, get_grid(size).size)
    usable = [replace(scene, gap=gap) for scene in scenes if len(scene.get_cue_cells(kind))]
    if scenes and not usable:
        raise AGLError(f"{dataset.name} has no {kind} cues in its {split} scenes; use another cue")
    return [perturb_scene(scene, perturbation, kind) for scene in usable]


def _build_layer_tables(
    scenes: Sequence[Scene], name: str, extractor: FeatureExtractor
) -> list[np.ndarray]:
    """Return the encoder's table of one layer of all scenes, then the matcher's if there is one."""
    if extractor.matcher is not None:
        require_pixels(scenes, "a matcher")
    layers = [get_layer(scene, name) for scene in scenes]
    pixel_layers = [layer for layer, s in zip(layers, scenes, strict=True) if s.has_pixels]
    outputs: list[list[np.ndarray]] = [[]]
    if pixel_layers:  # reading a fingerprint may download a model
        encoder = extractor.encoder if name == "search" else extractor.goal_encoder
        functions = [FeatureFunction.from_encoder(encoder, name)]
        if extractor.matcher is not None:
            functions.append(FeatureFunction.from_matcher(extractor.matcher, name))
        outputs = embed_layers(pixel_layers, functions)

    tables = []
    for output in outputs:
        embedded = dict(zip(pixel_layers, output, strict=True))
        blocks = [layer.get_features(embedded.__getitem__) for layer in layers]
        if len(shapes := {block.shape[1:] for block in blocks}) > 1:
            raise AGLError(
                f"the datasets have features of different sizes {sorted(shapes)}; "
                "use one encoder for all"
            )
        table = np.concatenate(blocks)
        tables.append(table if table.dtype != np.float64 else table.astype(np.float32))
    return tables


def _compute_digest(table: Array) -> str:
    return store.compute_array_digest(convert_to_numpy(table))


class FeatureTables:
    """The features of every cell and cue, and the rows that each of the T targets uses.

    Each scene's `gap`, `perturbation` and `cue_kind` apply. No observation names them.

    Attributes:
        patches: [all lattice cells, D], the encoder's features.
        cues: [all cues, D], the goal encoder's features.
        goal: [T], the goal cell.
        corner: [T], the row of `patches` at the window's top left.
        stride: [T], the lattice width.
        cue: [T], the row of `cues`.
        evidence_table: [T, cells, E], the matcher's evidence; None if it is computed on demand.

    Raises:
        AGLError: The extractor does not support the scenes or the cue kind.
    """

    def __init__(
        self, scenes: Sequence[Scene], size: int, kind: str, extractor: FeatureExtractor
    ) -> None:
        scene_kinds = [scene.cue_kind or kind for scene in scenes]
        self._kinds = list(dict.fromkeys(scene_kinds))
        for each in self._kinds:
            extractor.check_cue_kind(each)
        self.scenes, self.kind, self.extractor = scenes, kind, extractor
        self.grid = get_grid(size)
        self.targets = targets = Targets.from_scenes(scenes, size, kind)

        patch_tables = _build_layer_tables(scenes, "search", extractor)
        groups = [[i for i, k in enumerate(scene_kinds) if k == each] for each in self._kinds]
        cue_tables = [
            patch_tables
            if self._are_cues_patches()
            else _build_layer_tables([scenes[index] for index in group], each, extractor)
            for each, group in zip(self._kinds, groups, strict=True)
        ]
        has_matcher, cues = extractor.matcher is not None, [each[0] for each in cue_tables]
        self.patches: Array = patch_tables[0]
        self.cues: Array = cues[0] if len(cues) == 1 else np.concatenate(cues)
        self.patch_descriptions: Array = patch_tables[1] if has_matcher else None
        self._cue_descriptions = [each[1] for each in cue_tables if has_matcher]
        # The rows of `cues` are ordered by kind, then by scene.
        self._first_cues = np.cumsum([0, *map(len, cues)]).tolist()
        self._first_targets = targets.scene.searchsorted([group[0] for group in groups]).tolist()

        heights, widths = np.array([scene.shape for scene in scenes]).T
        cell_counts, order = heights * widths, np.concatenate(groups)
        cue_counts = np.array([len(scenes[index].get_cue_cells(kind)) for index in order])
        first_cue = (np.cumsum(cue_counts) - cue_counts)[order.argsort()]
        self.goal: Array = targets.goal
        self.stride: Array = widths[targets.scene]
        self.corner: Array = (np.cumsum(cell_counts) - cell_counts)[targets.scene] + targets.corner
        self.cue: Array = first_cue[targets.scene] + targets.cue
        self._description_digests: list[str] = []  # filled on first use; copies share the list
        self.evidence_table: Array = self._build_evidence_table()

    def _are_cues_patches(self) -> bool:
        return (
            self._kinds == ["aerial"]
            and self.extractor.goal_encoder is self.extractor.encoder
            and all(
                s.before is None and s.goals is None and not s.perturbation for s in self.scenes
            )
        )

    @property
    def spaces(self) -> tuple[str, str]:
        """The embedding spaces of the patches and of the cues, which all scenes must share."""
        spaces = {self.extractor.get_embedding_spaces(scene, self.kind) for scene in self.scenes}
        if len(spaces) > 1:
            raise AGLError(
                "the datasets have features of different spaces; use one encoder for all"
            )
        return spaces.pop()

    def to(self, device: Device) -> Self:
        """Return a copy whose tables are torch tensors on `device`."""
        tables = copy_to_device(self, device)
        tables.grid = get_device_grid(self.grid.size, False, tables.goal.device)
        tables._cue_descriptions = [
            tables.patch_descriptions
            if table is self.patch_descriptions
            else match_array_backend(table, tables.goal)
            for table in self._cue_descriptions
        ]
        return tables

    def apply_control(self, control: str) -> Self:
        """Return tables for the same tasks under an experimental control.

        Args:
            control: "wrong-cue" takes each target's cue from another scene, "wrong-scene" its
                patches; "none" changes nothing.

        Raises:
            AGLError: `control` is unknown, or there is only one scene.
        """
        if control not in CONTROLS:
            raise build_name_error("control", control, CONTROLS)
        if control == "none":
            return self
        if len(self.scenes) < 2:
            raise AGLError(f"the {control} control needs two scenes or more; use a larger split")
        rng, scene = np.random.default_rng(0), self.targets.scene
        other = (scene + rng.integers(1, len(self.scenes), len(scene))) % len(self.scenes)
        source = rng.integers(scene.searchsorted(other), scene.searchsorted(other, side="right"))
        tables = copy(self)
        if control == "wrong-cue":
            tables.cue = self.cue[source]
        else:
            tables.corner, tables.stride = self.corner[source], self.stride[source]
        tables.evidence_table = tables._build_evidence_table()
        return tables

    def get_patch_index(self, target: Array, cell: Array) -> Array:
        """Return the row of `patches` [...] for each `target` and grid `cell` [...]."""
        return (
            self.corner[target] + self.grid.row[cell] * self.stride[target] + self.grid.column[cell]
        )

    def get_evidence(self, target: Array, cell: Array) -> Array:
        """Return the matcher's evidence [..., E] for each target's cue and the patch at `cell`."""
        if self.evidence_table is not None:
            return self.evidence_table[target, cell]
        targets, cells = target.reshape(-1), cell.reshape(-1)
        batches = [
            self._compare(targets[i : i + COMPARE_BATCH_SIZE], cells[i : i + COMPARE_BATCH_SIZE])
            for i in range(0, len(targets), COMPARE_BATCH_SIZE)
        ]
        return get_namespace(target).concatenate(batches).reshape(*target.shape, -1)

    def _compare(self, target: Array, cell: Array) -> Array:
        cue_index, patch_index = self.cue[target], self.get_patch_index(target, cell)
        if len(self._kinds) == 1:
            return self._compare_rows(0, cue_index, patch_index)
        # Each kind has descriptions of its own shape, so it is a separate call of the matcher.
        xp, parts, positions = get_namespace(target), [], []
        for kind_index, first_cue in enumerate(self._first_cues[:-1]):
            is_kind = (cue_index >= first_cue) & (cue_index < self._first_cues[kind_index + 1])
            if len(rows := xp.where(is_kind)[0]):
                positions.append(rows)
                parts.append(
                    self._compare_rows(kind_index, cue_index[rows] - first_cue, patch_index[rows])
                )
        if len(widths := {part.shape[1] for part in parts}) > 1:
            raise AGLError(
                f"the matcher's evidence has widths {sorted(widths)} for the cue kinds "
                f"{', '.join(self._kinds)}; mix cue kinds only with a matcher of one width"
            )
        return xp.concatenate(parts)[xp.concatenate(positions).argsort()]

    def _get_matcher_device(self) -> torch.device | None:
        import torch

        matcher = self.extractor.matcher
        if not isinstance(matcher, torch.nn.Module):
            return None
        return next((tensor.device for tensor in matcher.state_dict().values()), None)

    def _compare_rows(self, kind_index: int, cue_index: Array, patch_index: Array) -> Array:
        import torch

        matcher = self.extractor.matcher
        assert matcher is not None
        device = self._get_matcher_device()
        cue = torch.as_tensor(self._cue_descriptions[kind_index][cue_index], device=device)
        patch = torch.as_tensor(self.patch_descriptions[patch_index], device=device)
        # Training code may call this under autocast, and must get the same evidence as evaluation.
        with torch.no_grad(), torch.autocast(cue.device.type, enabled=False):
            evidence = matcher.compare(cue, patch, self._kinds[kind_index]).float()
        is_numpy = get_namespace(cue_index) is np
        return convert_to_numpy(evidence) if is_numpy else evidence.to(cue_index.device)

    def _build_evidence_table(self) -> Array:
        """Compare every (target, cell) pair once, since episodes revisit each many times."""
        if self.extractor.matcher is None:
            return None
        probes = match_array_backend(np.array(self._first_targets), self.goal)
        width = self._compare(probes, probes * 0).shape[1]
        if len(self.goal) * self.grid.cells * width > MAX_EVIDENCE_TABLE_SIZE:
            return None
        if (matcher_key := compute_matcher_key(self.extractor.matcher, self._kinds)) is None:
            return self._compare_all_pairs(width)
        key = self._compute_evidence_key(matcher_key)
        table = load_evidence_table(key, lambda: convert_to_numpy(self._compare_all_pairs(width)))
        return match_array_backend(table, self.goal)

    def _compute_evidence_key(self, matcher_key: str) -> str:
        """Digest the arguments of every `compare` call, and the device type, which rounds it."""
        if not self._description_digests:
            cues = [each for each in self._cue_descriptions if each is not self.patch_descriptions]
            self._description_digests += map(_compute_digest, [self.patch_descriptions, *cues])
        indices = [_compute_digest(each) for each in (self.cue, self.corner, self.stride)]
        device_type = getattr(self._get_matcher_device(), "type", None)
        return store.compute_digest(
            matcher_key, device_type, self._description_digests, indices, self.grid.size
        )

    def _compare_all_pairs(self, width: int) -> Array:
        cell_count = self.grid.cells
        pair_count = len(self.goal) * cell_count
        table = match_array_backend(np.empty((pair_count, width), np.float32), self.goal)
        pairs = match_array_backend(np.arange(pair_count), self.goal)
        for first in range(0, pair_count, COMPARE_BATCH_SIZE):
            batch = pairs[first : first + COMPARE_BATCH_SIZE]
            table[batch] = self._compare(batch // cell_count, batch % cell_count)
        if not get_namespace(table).isfinite(table).all():
            raise AGLError("the matcher's compare returned NaN or infinite evidence")
        return table.reshape(len(self.goal), cell_count, width)
