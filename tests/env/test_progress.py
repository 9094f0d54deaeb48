import io
import sys

import rich

from agl_env.utils.progress import track_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_leaves_the_callers_output_where_it_was_going(monkeypatch):
    piped, terminal = io.StringIO(), Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", piped)
    monkeypatch.setattr(sys, "stderr", terminal)
    for outer in track_progress("ab", "scenes [val]"):
        for inner in track_progress("12", "patches"):
            print(outer + inner)
    rich.print("done")
    assert piped.getvalue().split() == ["a1", "a2", "b1", "b2", "done"]
    assert "scenes [val]" in terminal.getvalue()
