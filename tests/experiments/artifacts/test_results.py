import pytest

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.artifacts import results
from agl_experiments.cli.main import main
from result_fixtures import convert_to_release_row, make_row, write_run


def test_csv_cells_cannot_start_a_formula():
    assert results.format_csv([{"data": "=1+1", "lift": -0.5}]) == "data,lift\r\n'=1+1,-0.5\r\n"


def test_every_key_of_a_release_row_is_required(tmp_path):
    row = convert_to_release_row(make_row(0.6))
    for key in row:
        store.write_json(
            tmp_path / "results.json", {"rows": [{k: row[k] for k in row if k != key}]}
        )
        with pytest.raises(AGLError, match=rf"results\.json: row 0 has no key '{key}'"):
            results.read_results(tmp_path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"blind_sr": 0.5}], "row 0 has no key 'sr'"),
        ([make_row(0.6), {}], "row 1 has no key 'sr'"),
        ([make_row(0.6) | {"sr": "high"}], "'sr' = 'high'"),
        ([make_row(0.6) | {"sr": float("nan")}], "'sr' = nan"),
        ([make_row(0.6, by_distance={"4": {}})], "no key 'by_distance.4.sr'"),
        ([make_row(0.6, sr_ci=[0.5])], "'sr_ci' = [0.5]"),
        ([3], "must hold a list of objects"),
        (None, "must hold a list of objects"),
        ([{}], "no finished search results"),
    ],
)
def test_a_damaged_row_is_refused_in_one_line(rows, message, tmp_path, capsys):
    store.write_json(tmp_path / "results.json", {"rows": rows})
    assert main(["report", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_stored_rows_are_read_unchanged(tmp_path):
    rows = [convert_to_release_row(make_row(0.6)), make_row(0.7, budget=8)]
    assert results.read_results(write_run(tmp_path, *rows)) == rows
    assert "residuals" not in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize(("counts", "expected"), [((1, 2), 3), ((None, 0), None), ((None, 2), 2)])
def test_a_macro_average_sums_the_known_seen_scenes(counts, expected):
    rows = [make_row(0.6, data=str(i), seen_scenes=count) for i, count in enumerate(counts)]
    (average,) = results.compute_macro_averages(rows)
    assert average["seen_scenes"] == expected


def test_a_macro_average_does_not_mix_conditions():
    rows = [make_row(0.6, data="a"), make_row(0.8, data="b", perturbation="none")]
    (average,) = results.compute_macro_averages([*rows, make_row(0.1, data="b", stop_action=True)])
    assert (average["data"], average["sr"]) == ("macro-average", pytest.approx(0.7))


def test_printed_results_name_optional_conditions_and_unknown_training_scenes(capsys):
    results.print_results([make_row(0.6, seen_scenes=None, perturbation="blur", stop_action=True)])
    printed = capsys.readouterr().out
    assert "B=10, standard, perturbation blur, stop action\n" in printed
    assert "SR 0.580 to 0.610, of lift +0.080 to +0.110" in printed
    assert "training scenes are unknown" in printed
