"""Conversion of the `.npy` feature files of GOMAA-Geo, GeoExplorer and DynCur-Geo."""

import re
from collections.abc import Mapping
from math import isqrt
from pathlib import Path
from typing import Literal

import numpy as np

from agl_env.data.io.npy import read_npy
from agl_env.errors import AGLError

GoalLayout = Literal["any", "centre", "cycle"]


def convert_feature_files(
    aerial_path: Path,
    cue_paths: Mapping[str, Path],
    goals: GoalLayout | None = None,
    text_order: bool = False,
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Read the files of one split.

    Args:
        aerial_path: The features of the search images.
        cue_paths: Optional files under the keys "before", "ground" and "text".
        goals: Any cell, the centre cell, or cell `i mod K*K` in scene i. Defaults to "centre" for
            11 x 11 scenes and to "any" otherwise.
        text_order: Whether the aerial files number their scenes in lexicographic order.

    Returns:
        The scene IDs and the arrays, as `save_features` takes them.

    Raises:
        AGLError: If a file is malformed or does not match `aerial_path`.
    """
    scene_numbers, search = _read_lattices(aerial_path, text_order)
    scene_count, side, _, feature_size = search.shape
    arrays = {"search": search}
    goals = goals or ("centre" if side == 11 else "any")
    if goals == "centre":
        if side % 2 == 0:
            raise AGLError(f"--goals centre needs an odd grid, but {aerial_path} is {side}x{side}")
        arrays["goals"] = np.full(scene_count, side * side // 2)
    elif goals == "cycle":
        arrays["goals"] = np.array(scene_numbers) % (side * side)

    for kind, path in cue_paths.items():
        if kind == "before":
            cue_numbers, rows = _read_lattices(path, text_order)
        elif goals == "any":
            raise AGLError(
                f"--{kind} needs a fixed goal cell per scene; use --goals cycle "
                "(SwissViewMonuments) or --goals centre (MM-GAG)"
            )
        else:
            cue_numbers, rows = _read_numbered_arrays(path)
            rows = rows.reshape(len(rows), -1)
            if goals == "cycle" and len(rows) * side * side == scene_count:  # one cue per site
                cue_numbers, rows = list(range(scene_count)), rows.repeat(side * side, 0)
        expected_shape = search.shape if kind == "before" else (scene_count, feature_size)
        if cue_numbers != scene_numbers or rows.shape != expected_shape:
            raise AGLError(
                f"{path} must have the scene numbers of {aerial_path} and shape {expected_shape}, "
                f"got shape {rows.shape}"
            )
        arrays[kind] = rows
    return [f"img_{number}" for number in scene_numbers], arrays


def _read_lattices(path: Path, text_order: bool) -> tuple[list[int], np.ndarray]:
    """Return the scene numbers and the features [N, K, K, D]."""
    scene_numbers, rows = _read_numbered_arrays(path)
    side = isqrt(int(np.prod(rows.shape[1:-1])))
    if side < 2 or rows.shape[1:-1] not in ((side * side,), (side, side)):
        raise AGLError(
            f"{path}: aerial features must have shape (K*K, D) or (K, K, D) per scene, got "
            f"{rows.shape[1:]}; pass cue features with --ground or --text"
        )
    if text_order:  # img_0, img_1, img_10, ... were renumbered as 0, 1, 2, ...
        rows = rows[np.argsort(sorted(scene_numbers, key=str))]
    return scene_numbers, rows.reshape(len(rows), side, side, -1)


def _read_numbered_arrays(path: Path) -> tuple[list[int], np.ndarray]:
    """Return the numbers N of the keys `img_N`, ascending, and the arrays stacked in that order."""
    content = read_npy(path)
    if isinstance(content, dict):
        if not all(re.fullmatch(r"img_(0|[1-9]\d{0,8})", key) for key in content):
            raise AGLError(f"{path} has keys other than img_0, img_1, ...; rename them")
        if len({array.shape for array in content.values()}) != 1:
            raise AGLError(f"{path} is empty or mixes shapes; use one grid and encoder per file")
        numbers = sorted(int(key.removeprefix("img_")) for key in content)
        rows = np.stack([content[f"img_{number}"] for number in numbers])
    else:
        rows = content
    if rows.ndim < 2 or not rows.size or rows.dtype.kind != "f" or not np.isfinite(rows).all():
        raise AGLError(f"{path} must hold one row of finite floats per scene; encode it again")
    return numbers if isinstance(content, dict) else list(range(len(rows))), np.array(rows, "f4")
