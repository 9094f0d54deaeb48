import os

import pytest

from agl_experiments.artifacts import results
from agl_experiments.bench import runner
from agl_experiments.bench.case import Case
from agl_experiments.cli.main import main


def test_a_row_is_the_median_of_warm_repeats_beside_its_baseline(monkeypatch):
    rates = iter([1, 1, 30, 2, 10, 9, 20, 4])
    monkeypatch.setattr(runner, "measure_rate", lambda work, device: next(rates))
    row = runner.measure_case(Case("steps/s", int, "a peer", int), 3, None)
    assert (row["rate"], row["baseline_rate"], row["ratio"]) == (20, 4, 5)


def test_rows_are_written_and_the_users_cache_is_unchanged(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "cache"))
    flags = ["--only", "help", "blind-10", "10x-scenes", "--repeats", "1"]
    assert main(["bench", *flags, "--out", str(tmp_path / "out")]) == 0
    assert [row["what"] for row in results.read_results(tmp_path / "out")] == flags[1:4]
    assert os.listdir(tmp_path) == ["out"]  # noqa: PTH208
    assert main(["bench", "--only", "pis"]) == 2 and "unknown benchmark" in capsys.readouterr().err


@pytest.mark.parametrize("name", runner.CASES)
def test_every_row_names_a_function(name):
    assert callable(runner.resolve_name(f"{runner.__package__}.{runner.CASES[name][0]}"))
