"""Means, intervals and differences over seeds."""

import re

import numpy as np
import pytest
from scipy import stats

from agl_env.errors import AGLError
from agl_experiments.report import tables
from agl_experiments.report.summary import print_summary
from result_fixtures import (
    LOWER_MARGIN,
    UPPER_MARGIN,
    convert_to_release_row,
    load_summary,
    make_row,
    write_run,
    write_seeds,
    write_sweep,
)


def compute_t_margin(values):
    return stats.ttest_1samp(values, 0).confidence_interval().high - np.mean(values)


def test_the_seed_and_scene_margins_add_in_quadrature(tmp_path):
    scores = [0.60, 0.70, 0.74]
    write_seeds(tmp_path, "many", scores)
    write_seeds(tmp_path, "one", [0.9])
    summary = load_summary(tmp_path)[["seeds", "sr", "sr.low", "sr.high", "lift.low"]]
    below, above = np.hypot(compute_t_margin(scores), [LOWER_MARGIN, UPPER_MARGIN])
    expected = [3, 0.68, 0.68 - below, 0.68 + above, 0.18 - below]
    assert list(summary.loc["many"]) == pytest.approx(expected)
    assert list(summary.loc["one"]) == pytest.approx([1, 0.9, 0.88, 0.91, 0.38])


def test_identical_release_rows_keep_their_scene_uncertainty(tmp_path):
    for seed in range(3):
        row = make_row(0.52, seed, sr_ci=[0.48, 0.56], sampled=True, episodes=750)
        write_run(tmp_path / str(seed), convert_to_release_row(row))
    (row,) = load_summary(tmp_path).to_dict("records")
    assert (row["lift.low"], row["lift.high"]) == pytest.approx((-0.02, 0.06), abs=0.005)
    assert tables.format_estimate(row, "sg") == "0.480"  # no interval was stored for SG


def test_differences_are_paired_by_seed(tmp_path):
    write_seeds(tmp_path, "base", [0.2, 0.5, 0.8, 0.3])
    write_seeds(tmp_path, "new", [0.51, 0.83, 0.32, 0.99], first_seed=1)
    write_seeds(tmp_path, "single", [0.9])
    write_seeds(tmp_path, "unpaired", [0.5], first_seed=9)
    summary = load_summary(tmp_path, baseline="base")
    margin = compute_t_margin([0.01, 0.03, 0.02])
    columns = ["pairs", "difference", "difference.low", "difference.high"]
    expected = [3, 0.02, 0.02 - margin, 0.02 + margin]
    assert list(summary.loc["new", columns]) == pytest.approx(expected, abs=5e-4)
    assert list(summary.loc["single", columns]) == pytest.approx(
        [1, 0.7, np.nan, np.nan], nan_ok=True
    )
    assert summary.loc["unpaired", "pairs"] == 0


@pytest.mark.parametrize(
    ("residuals", "verdict"),
    [([0.001, -0.001] * 15, "above"), ([-0.002, 0.002] * 15, ""), (None, "")],
)
def test_a_difference_is_significant_only_if_it_holds_across_scenes(tmp_path, residuals, verdict):
    write_seeds(tmp_path, "base", [0.5, 0.6])
    for seed, sr in enumerate([0.52, 0.62]):
        write_run(tmp_path / str(seed), make_row(sr, seed, sr_residuals=residuals))
    row = load_summary(tmp_path, baseline="base").loc["dyncur"]
    assert tables.classify_interval(row, "difference") == verdict


def test_an_unknown_baseline_gets_a_suggestion(tmp_path):
    write_seeds(tmp_path, "base", [0.2])
    with pytest.raises(AGLError, match="did you mean 'base'"):
        load_summary(tmp_path, baseline="bsae")


def test_cue_types_are_averaged_within_each_seed(tmp_path):
    for seed, (aerial, text) in enumerate([(0.9, 0.3), (0.5, 0.8)]):
        text_row = make_row(text, seed, cue="text", episodes=26, sr_residuals=[0.1, -0.1])
        write_run(tmp_path / str(seed), make_row(aerial, seed), text_row)
    average = load_summary(tmp_path).set_index("cue").loc["mean of aerial, text"]
    high = 0.625 + np.hypot(compute_t_margin([0.6, 0.65]), UPPER_MARGIN)
    assert list(average[["seeds", "sr", "sr.high"]]) == pytest.approx([2, 0.625, high])


def test_a_swept_budget_is_a_setting_and_not_a_variant(tmp_path, capsys):
    trials = [
        (f"{name}, budget={b}", {"views": views, "budget": b}, make_row(sr + b / 100, budget=b))
        for name, views, sr in (("old", 1, 0.4), ("new", 2, 0.6))
        for b in (12, 8)
    ]
    rows = write_sweep(tmp_path, trials)
    summary = load_summary(tmp_path, baseline="old, budget=8").loc["new"]
    assert list(summary["budget"]) == [8, 12]
    assert list(summary["difference"]) == pytest.approx([0.2, 0.2])
    print_summary(rows, "old")
    pattern = r"new +1 +0\.720 \[0\.700, 0\.730\] .* 0\.500 +\+0\.220 +\+0\.200"
    assert re.search(pattern, capsys.readouterr().out)


def test_lift_over_a_lower_bound_is_never_significant(tmp_path):
    rows = make_row(0.7), make_row(0.7, grid=8, blind_exact=False), make_row(0.51, grid=6)
    summary = load_summary(write_run(tmp_path, *rows)).to_dict("records")
    assert [tables.classify_interval(row, "lift") for row in summary] == ["above", "", ""]
