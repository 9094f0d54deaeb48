import io
import re

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

import toys
from agl_env.data.scene import Cue
from agl_env.envs import rendering
from agl_experiments.cli import play
from agl_experiments.cli.main import main

ARROWS = ["\x1b[A", "\x1b[C", "\x1b[B", "\x1b[D"]


class MosaicDataset:
    name = "mosaics"

    def scenes(self, split, grid):
        cues = {"text": [Cue(60, "[red]a barn\x1b[2J")]}
        return [toys.make_labelled_scene(7, (11, 11), goals=(60,), cues=cues)]


def start_session(data="toys:LabelledDataset", **flags):
    return play.PlaySession(play.PlayFlags(data=data, seed=0, **flags))


def render_to_text(renderable, size=(80, 24)):
    console = Console(
        file=io.StringIO(), force_terminal=True, color_system="truecolor", no_color=False
    )
    console.size = size
    console.print(renderable)
    return console.file.getvalue()


def extract_colours(text):
    return {tuple(map(int, rgb)) for rgb in re.findall(r"[34]8;2;(\d+);(\d+);(\d+)", text)}


def get_key_toward_goal(session):
    return ARROWS[
        session.grid.get_approaching_actions(session.state.cell, session.state.goal).argmax()
    ]


@pytest.mark.parametrize("data", ["toys:LabelledDataset", f"{__name__}:MosaicDataset"])
def test_only_the_cue_and_the_patch_in_view_are_shown_until_the_end(data):
    session = start_session(data)
    scene_index, corner = (
        int(session.scene.id[-1]),
        np.divmod(session.corner, session.scene.shape[1]),
    )
    while session.state.left:
        text = render_to_text(session.render_screen(80, 24))
        cells = (session.state.cell, session.state.goal)
        assert extract_colours(text) == {
            (scene_index, *np.add(corner, divmod(cell, 5))) for cell in cells
        }
        assert session.scene.id not in text
        assert " G" not in text
        session.handle_key(get_key_toward_goal(session))
    text = render_to_text(session.render_screen(80, 24))
    assert rendering.GOAL_COLOUR in extract_colours(text)
    assert "Found in" in text


def test_following_the_blind_routes_gives_their_score():
    session = start_session()
    for _ in range(20):
        for action in session.blind.actions[session.state.start]:
            session.handle_key(ARROWS[action])
        session.handle_key("\r")
    assert 10 < session.success_count < 20
    score = f"your SR {session.success_count / 20:.3f} ({session.success_count} of 20)"
    assert (
        session.format_score()
        == f"{score}; blind optimum 0.797 ({session.success_count} of these 20)"
    )


def test_illegal_moves_and_unknown_keys_use_no_budget():
    session = start_session()
    row = session.route[0] // 5
    for key in play.split_key_sequences("x\r\x1b[3~\x1b[1;5D" + "\x1b[A\x1bOAw" * 2):
        session.handle_key(key)
    assert (session.state.cell // 5, session.state.left) == (0, 10 - row)


def test_a_caption_stays_text():
    text = render_to_text(
        start_session(f"{__name__}:MosaicDataset", cue="text").render_screen(80, 24)
    )
    assert "[red]a barn" in text
    assert "\x1b[2J" not in text


@pytest.mark.parametrize(("size", "grid"), [((80, 24), 5), ((200, 30), 10), ((60, 50), 2)])
def test_the_screen_fits_the_terminal(size, grid):
    session = start_session(grid=grid, budget=1)
    for _ in range(2):
        assert render_to_text(session.render_screen(*size), size).count("\n") <= size[1]
        session.handle_key(get_key_toward_goal(session))


def test_a_character_is_two_pixels():
    image = Image.fromarray(np.array([[[1, 2, 3]], [[4, 5, 6]]], np.uint8))
    assert (
        render_to_text(play.render_half_blocks(image, 2)) == "\x1b[38;2;1;2;3;48;2;4;5;6m▀\x1b[0m\n"
    )


def test_a_pipe_is_refused(capsys):
    assert main(["play"]) == 2
    assert "needs a colour terminal" in capsys.readouterr().err
