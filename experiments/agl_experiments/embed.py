"""`agl embed`: fill the feature cache ahead of time."""

from collections.abc import Sequence
from itertools import batched

from agl_env.core.feature_tables import load_scenes
from agl_env.data.datasets.catalog import open_dataset
from agl_env.errors import AGLError
from agl_env.features.cache import FeatureFunction, embed_scenes
from agl_env.features.extractor import FeatureExtractor
from agl_env.interfaces import Encoder, is_device_movable

CHUNK_SIZE = 256  # scenes whose features are in memory at once


def embed_datasets(
    data: Sequence[str] = ("synthetic",),
    split: str = "all",
    grid: int = 5,
    cue: str = "aerial",
    gap: float = 0.0,
    perturbation: str = "none",
    encoder: str | Encoder = "texture",
    goal_encoder: str | None = None,
    scene_size: int | None = None,
    bands: Sequence[int] | None = None,
    device: str = "auto",
) -> int:
    """Encode the patches and cues of each dataset into the feature cache.

    `split` is train, val, test or all. The other arguments are the `Config` keys of those names.

    Returns:
        The number of patches.

    Raises:
        AGLError: A dataset lacks the split or the cue kind, or an encoder does not support the cue.
    """
    extractor = FeatureExtractor.build_feature_extractor(encoder, goal_encoder)
    extractor.check_cue_kind(cue)
    # An encoder without weights does not need torch, which takes a second to import.
    if device not in ("auto", "cpu") or any(map(is_device_movable, extractor.plugins)):
        from agl_env.training.devices import select_device

        extractor.to(select_device(device))
    patch_count = 0
    for spec in [data] if isinstance(data, str) else data:
        dataset = open_dataset(spec, scene_size=scene_size, bands=bands)
        scenes = load_scenes(dataset, split, grid, cue, gap, perturbation)
        if not scenes:
            raise AGLError(f"{dataset.name} has no {split} scenes; use --split all")
        scenes = [scene for scene in scenes if scene.has_pixels]
        for chunk in batched(scenes, CHUNK_SIZE):
            for layer, plugin in (("search", extractor.encoder), (cue, extractor.goal_encoder)):
                embed_scenes(chunk, layer, [FeatureFunction.from_encoder(plugin, layer)])
        patch_count += sum(scene.shape[0] * scene.shape[1] for scene in scenes)
    return patch_count
