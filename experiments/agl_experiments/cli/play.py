"""`agl play`: search a scene in the terminal, with only the observations of an agent."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

import click
import numpy as np
from PIL import Image, ImageOps
from pydantic import NonNegativeInt, PositiveInt
from rich.color import Color
from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from agl_env.core.blind_optimum import get_blind_optimum
from agl_env.core.feature_tables import load_scenes
from agl_env.core.grid import Action, get_grid
from agl_env.core.simulator import GridSimulator
from agl_env.core.tasks import Targets
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.scene import CueKind, extract_patches, require_pixels
from agl_env.envs import rendering
from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.artifacts.results import sanitize_text
from agl_experiments.cli.parsing import parse_flags
from agl_experiments.config import Gap

# Per action: the arrow key's code in ANSI terminals and on Windows, and the WASD letter.
KEY_ACTIONS = {
    key: action
    for action, ansi, windows, letter in zip(Action, "ACBD", "HMPK", "wdsa", strict=True)
    for key in (f"\x1b[{ansi}", f"\x1bO{ansi}", f"\xe0{windows}", letter, letter.upper())
}
TEXT_LINE_COUNT = 5  # above and below the images


class PlayFlags(SettingsModel):
    """Search a scene yourself: arrow keys or WASD move, Enter starts the next task, q quits."""

    data: str = "synthetic"
    """A path, a dataset name or name=path."""
    split: Literal["train", "val", "test", "all"] | None = None
    """By default the first of test, val and all that has scenes."""
    grid: int = 5
    """K: the grid has K x K cells."""
    budget: int | None = None
    """B: the number of moves. By default the published one for the grid."""
    protocol: str = "standard"
    """The task distribution: standard, train, short, uniform, or distances such as 4-8."""
    cue: CueKind = "aerial"
    """The modality in which the goal is given."""
    gap: Gap = 0.0
    """The fraction of a cell's side that its patch leaves out."""
    scene_size: PositiveInt | None = None
    """Tile large images into scenes with this side, in pixels."""
    bands: tuple[PositiveInt, ...] | None = None
    """Band numbers, from 1, to read as red, green and blue, or one number for grey."""
    seed: NonNegativeInt | None = None
    """Seeds the sequence of tasks."""


class PlaySession:
    """A sequence of episodes that the user controls, and their running score."""

    def __init__(self, flags: PlayFlags) -> None:
        self.grid, self.cue_kind = get_grid(flags.grid), flags.cue
        dataset = open_dataset(flags.data, scene_size=flags.scene_size, bands=flags.bands)
        held_out_splits = (name for name in ("test", "val") if dataset.scenes(name, flags.grid))
        split: str = flags.split or next(held_out_splits, "all")
        self.title = f"{dataset.name} ({split})"
        self.scenes = load_scenes(dataset, split, flags.grid, flags.cue, flags.gap)
        if not self.scenes:
            raise AGLError(f"{dataset.name} has no {split} scenes; use --split all")
        require_pixels(self.scenes, "agl play")
        self.targets = Targets.from_scenes(self.scenes, flags.grid, flags.cue)
        self.simulator = GridSimulator(self.targets, flags.protocol, flags.budget)
        self.blind = get_blind_optimum(
            flags.grid, self.simulator.budget, self.simulator.tasks.prior
        )
        self.rng = np.random.default_rng(flags.seed)
        self.episode_count = self.success_count = self.blind_success_count = 0
        self.start_episode()

    def start_episode(self) -> None:
        """Sample the next task, and load its scene and cue."""
        self.state = self.simulator.sample_state(self.rng)
        self.route, target = [int(self.state.cell)], self.state.target
        self.scene = self.scenes[self.targets.scene[target]]
        self.corner = self.targets.corner[target]
        self.patches = extract_patches(self.scene.search.read(), self.scene.shape, self.scene.gap)
        self.cue = rendering.render_cue(self.scene, self.cue_kind, self.targets.cue[target])

    def handle_key(self, key: str) -> None:
        """Apply one key press. A move off the grid is ignored, as an agent's is masked."""
        if not self.state.left:
            if key in "\r\n ":
                self.start_episode()
        elif key in KEY_ACTIONS and self.grid.legal[self.state.cell, KEY_ACTIONS[key]]:
            self.state = self.simulator.step(self.state, KEY_ACTIONS[key])
            self.route.append(int(self.state.cell))
            if not self.state.left:
                self.episode_count += 1
                self.success_count += not self.state.distance
                self.blind_success_count += bool(self.blind.hit[self.state.start, self.state.goal])

    def format_score(self) -> str:
        """Return the user's SR beside that of the blind routes on the same tasks."""
        optimum = f"blind optimum {'at least ' * (not self.blind.exact)}{self.blind.sr:.3f}"
        successes, total = self.success_count, self.episode_count
        if not total:
            return optimum
        score = f"your SR {successes / total:.3f} ({successes} of {total})"
        return f"{score}; {optimum} ({self.blind_success_count} of these {total})"

    def render_screen(self, width: int, height: int) -> RenderableType:
        """Render the current state for a terminal of `width` x `height` characters."""
        size, steps_left = self.grid.size, int(self.state.left)
        image_lines = height - TEXT_LINE_COUNT
        has_map = bool(steps_left) and size <= min(image_lines, width // 8)
        side = max(2, min((width - 4 - 2 * size * has_map) // 2, 2 * image_lines))
        panels: dict[str, RenderableType] = {}
        if isinstance(self.cue, Image.Image):
            panels["cue"] = render_half_blocks(self.cue, side)
        else:
            panels["cue"] = sanitize_text(self.cue or "")
        if steps_left:
            row, column = divmod(self.route[-1], size)
            patch = self.patches[self.corner + row * self.scene.shape[1] + column]
            panels["in view"] = render_half_blocks(Image.fromarray(patch), side)
            status = f"{steps_left} moves left; row {row}, column {column}"
            key_help = "arrow keys or WASD: move; q: quit"
        else:
            panels["your route; the goal is red"] = self._render_route(side)
            distance, move_count = int(self.state.distance), len(self.route) - 1
            outcome = f"Missed by {distance}" if distance else f"Found in {move_count} moves"
            status, key_help = f"{outcome}, in scene {self.scene.id}", "Enter: next task; q: quit"
        table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="dim")
        for name in panels:
            table.add_column(name, width=side)
        if has_map:
            table.add_column("you: A")
            panels["map"] = Text(rendering.format_diagram(size, self.route, None).rstrip())
        table.add_row(*panels.values())
        heading = sanitize_text(f"{self.title}: {status}", "bold")
        return Group(heading, table, Text(self.format_score()), Text(key_help, "dim"))

    def _render_route(self, side: int) -> RenderableType:
        size = self.grid.size
        window = Image.fromarray(rendering.render_window(self.scene, self.corner, size))
        resized = np.asarray(window.resize([max(1, side // size) * size] * 2))
        image = rendering.draw_route(resized, size, self.route, int(self.state.goal))
        return render_half_blocks(Image.fromarray(image), side, enlarge=False)


def render_half_blocks(image: Image.Image, side: int, enlarge: bool = True) -> RenderableType:
    """Render `image` within `side` x `side` pixels, at two vertical pixels per character."""
    if enlarge or max(image.size) > side:
        image = ImageOps.contain(image, (side, side))
    rows = [[Color.from_rgb(*pixel) for pixel in row] for row in np.asarray(image).tolist()]
    rows.append([Color.default()] * image.width)  # pads an odd number of rows
    segments = []
    for upper, lower in zip(rows[:-1:2], rows[1::2], strict=True):
        pairs = zip(upper, lower, strict=True)
        segments += [Segment("▀", Style.from_color(*pair)) for pair in pairs] + [Segment.line()]
    return Segments(segments)


def split_key_sequences(characters: str) -> Iterator[str]:
    """Split terminal input into key presses; over a slow connection, several arrive at once."""
    return (match[0] for match in re.finditer(r"(?s)\x1b[\[O][\d;]*.|\xe0.|.", characters))


def main(arguments: Sequence[str]) -> None:
    """Run episodes until the user quits, then print the score."""
    flags, console = parse_flags(PlayFlags, "play", arguments), Console(highlight=False)
    if not (sys.stdin.isatty() and console.is_terminal and console.color_system):
        raise AGLError("agl play needs a colour terminal; run it in one, over SSH with ssh -t")
    session = PlaySession(flags)
    with console.screen() as screen, suppress(KeyboardInterrupt, EOFError):
        while True:
            screen.update(session.render_screen(*console.size))
            keys = list(split_key_sequences(click.getchar()))
            if not keys or {"q", "Q"}.intersection(keys):
                break
            for key in keys:
                session.handle_key(key)
    print(session.format_score())
