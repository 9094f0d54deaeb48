"""Render recorded example episodes: routes, posterior heat maps and an animation."""

import io
from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageOps

from agl_env import store
from agl_env.envs.rendering import draw_route
from agl_experiments.artifacts.output_directory import IMAGES_FILE
from agl_experiments.artifacts.result_schema import ResultRow

MAX_ANIMATION_FRAMES, MAX_BELIEF_FRAMES = 40, 12
FRAME_MILLISECONDS, LAST_FRAME_MILLISECONDS = 500, 2000
PANEL_MARGIN = 8  # pixels


@dataclass(frozen=True)
class RecordedEpisode:
    """One example episode. The first six fields are stored under these names.

    Attributes:
        scene: The scene's ID.
        caption: The text cue, if any.
        goal: The goal cell.
        success: Whether the goal was reached.
        route: The visited cells, from the start.
        distance: The initial distance C.
        grid: The grid size K.
        window: uint8 [H, W, 3], the searched area.
        cue: The image cue, if any.
        belief: [moves, K * K], the agent's posterior before each move, if it has one.
    """

    scene: str
    caption: str | None
    goal: int
    success: bool
    route: list[int]
    distance: int
    grid: int
    window: np.ndarray
    cue: Image.Image | None
    belief: np.ndarray | None

    def render_route(self, move_count: int | None = None) -> Image.Image:
        """Draw the first `move_count` moves, or all, on the window."""
        route = self.route if move_count is None else self.route[: move_count + 1]
        return Image.fromarray(draw_route(self.window, self.grid, route, self.goal))

    def render_belief(self, move_count: int) -> Image.Image:
        """Draw the posterior after `move_count` moves, on a square-root scale."""
        assert self.belief is not None
        intensity = np.sqrt(self.belief[move_count].clip(0, 1)).reshape(self.grid, self.grid)
        colours = Image.fromarray(colormaps["viridis"](intensity, bytes=True)[..., :3])
        heat_map = np.asarray(colours.resize(self.window.shape[:2], Image.Resampling.NEAREST))
        route = self.route[: move_count + 1]
        return Image.fromarray(draw_route(heat_map, self.grid, route, self.goal, dim=False))

    def render_beliefs(self) -> list[tuple[int, float, Image.Image]]:
        """Return the move count, the probability of the goal and the heat map of several moves."""
        if self.belief is None:
            return []
        indices = _select_frames(len(self.belief), MAX_BELIEF_FRAMES)
        return [(i, float(self.belief[i, self.goal]), self.render_belief(i)) for i in indices]

    def render_animation(self, comment: str) -> bytes:
        """Return a GIF of the cue, the route and the posterior, with `comment` in its header."""
        frames = list(
            map(self._render_frame, _select_frames(len(self.route), MAX_ANIMATION_FRAMES))
        )
        # With one palette for all frames, each stores only the pixels that changed.
        sample = np.concatenate([np.asarray(frame)[::2, ::2] for frame in frames[::-2]])
        palette = Image.fromarray(sample).quantize(255, Image.Quantize.FASTOCTREE)
        first, *others = (f.quantize(palette=palette, dither=Image.Dither.NONE) for f in frames)
        durations: int | list[int] = LAST_FRAME_MILLISECONDS  # Pillow takes no list for one frame
        if others:
            durations = [FRAME_MILLISECONDS] * len(others) + [LAST_FRAME_MILLISECONDS]
        file = io.BytesIO()
        first.save(file, "GIF", append_images=others, duration=durations, loop=0, comment=comment)
        return file.getvalue()

    def _render_frame(self, move_count: int) -> Image.Image:
        side = len(self.window)
        left = side // 2 + PANEL_MARGIN if self.cue else 0
        width = left + side + (side + PANEL_MARGIN) * (self.belief is not None)
        frame = Image.new("RGB", (width, side), "white")
        frame.paste(self.render_route(move_count), (left, 0))
        if self.cue:
            frame.paste(ImageOps.contain(self.cue, (side // 2, side // 2)), (0, 24))
            ImageDraw.Draw(frame).text((0, 2), f"cue; move {move_count}", "black", font_size=15)
        if self.belief is not None:
            heat_map = self.render_belief(min(move_count, len(self.belief) - 1))
            frame.paste(heat_map, (width - side, 0))
        return frame


def read_recorded_episodes(directory: Path) -> list[tuple[ResultRow, list[RecordedEpisode]]]:
    """Return the result rows of `directory` that have example episodes, each with its episodes."""
    if not (directory / IMAGES_FILE).is_file():
        return []
    arrays, metadata = store.read_arrays(directory / IMAGES_FILE)

    def decode_image(key: str) -> Image.Image | None:
        return Image.open(io.BytesIO(arrays[key].data), formats=["JPEG"]) if key in arrays else None

    def build_episode(prefix: str, grid: int, fields: dict[str, Any]) -> RecordedEpisode:
        window, cue = np.asarray(decode_image(f"{prefix}/window")), decode_image(f"{prefix}/cue")
        belief = arrays.get(f"{prefix}/belief")
        return RecordedEpisode(**fields, grid=grid, window=window, cue=cue, belief=belief)

    recorded = []
    for row_index, entry in enumerate(metadata["rows"]):
        episodes = [
            build_episode(f"{row_index}/{index}", entry["row"]["grid"], fields)
            for index, fields in enumerate(entry["episodes"])
        ]
        recorded.append((entry["row"], episodes))
    return recorded


def encode_data_url(image: Image.Image | bytes, max_side: int = 400) -> str:
    """Return a data: URL of a GIF's bytes, or of an image as a JPEG within `max_side` pixels."""
    if isinstance(image, bytes):
        return "data:image/gif;base64," + b64encode(image).decode()
    file, thumbnail = io.BytesIO(), image.copy()
    thumbnail.thumbnail((max_side, max_side))
    thumbnail.save(file, "JPEG", quality=82, subsampling=0)
    return "data:image/jpeg;base64," + b64encode(file.getvalue()).decode()


def _select_frames(frame_count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices, including the first and the last."""
    return np.linspace(0, frame_count - 1, min(frame_count, max_count)).round().astype(int).tolist()
