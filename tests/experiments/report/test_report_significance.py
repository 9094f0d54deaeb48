"""Sample efficiency, Holm's correction, detectable effects and factorial contrasts."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from agl_env import store
from agl_env.errors import AGLError
from agl_experiments import report
from agl_experiments.report import paired, tables
from agl_experiments.report.summary import print_summary
from result_fixtures import ParsedPage, load_summary, make_row, write_run, write_seeds, write_sweep

REPETITION_COUNT = 400
NOISE = np.array([-0.01, 0.0, 0.01])


def write_curves(directory, **stages):
    curves = {name: [{"step": x, "sr": y} for x, y in points] for name, points in stages.items()}
    store.write_json(directory / "training.json", {"curves": curves, "val": None})


def write_scores(directory, scores):
    """Write a sweep from each variant's SR by seed. Its val AUC is half its SR."""
    trials = [
        (label, {"views": views}, make_row(sr, seed))
        for views, (label, values) in enumerate(scores.items(), 1)
        for seed, sr in enumerate(map(float, values))
    ]
    rows = write_sweep(directory, trials)
    for row in rows:
        write_curves(directory / row["trial"], ppo=[(10, 0), (20, row["sr"])])
    return rows


def test_auc_weights_the_final_stage_by_steps(tmp_path):
    curve = [(10, 0.2), (40, 0.6)]
    for name, stages in {
        "ppo": {"ppo": curve, "pretrain": [(99, 1.0)]},
        "other": {"reinforce": curve, "warmup": [(5, 1.0)]},
        "none": {"matcher": []},
    }.items():
        write_curves(write_run(tmp_path / name, make_row(0.5, agent=name)), **stages)
    summary = load_summary(tmp_path, baseline="ppo")
    expected = {"ppo": 0.5, "other": 0.5, "none": np.nan}
    assert dict(summary["val_auc"]) == pytest.approx(expected, nan_ok=True)
    assert summary["val_auc.low"].isna().all()  # one seed


def test_results_without_curves_have_no_auc(tmp_path):
    write_seeds(tmp_path, "base", [0.5, 0.6])
    assert not list(load_summary(tmp_path, baseline="base").filter(like="val_auc"))


def test_auc_has_a_t_interval_and_a_paired_t_test(tmp_path):
    base, new = np.array([0.4, 0.5, 0.6]), np.array([0.45, 0.53, 0.66])
    write_scores(tmp_path, {"base": base, "new": new})
    row = load_summary(tmp_path, baseline="base").loc["new"]
    expected = stats.ttest_1samp(new / 2, 0).confidence_interval()
    assert list(row[["val_auc.low", "val_auc.high"]]) == pytest.approx(expected)
    test = stats.ttest_rel(new / 2, base / 2)
    columns = [f"val_auc_difference.{name}" for name in ("low", "high", "p")]
    assert list(row[columns]) == pytest.approx([*test.confidence_interval(), test.pvalue], 1e-5)


def test_holm_steps_down_and_ignores_missing_tests():
    adjusted = paired.adjust_holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6, 0.005]))
    assert list(adjusted) == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.6, 0.025], nan_ok=True)


def test_only_a_difference_that_survives_the_correction_is_marked(tmp_path, capsys):
    effects = {"base": 0 * NOISE, "weak": 0.03 + NOISE, "null": NOISE, "worse": NOISE - 0.2}
    rows = write_scores(tmp_path, {name: 0.5 + effect for name, effect in effects.items()})
    summary = load_summary(tmp_path, baseline="base")
    assert summary.loc["weak", "difference.low"] > 0
    assert summary.loc["weak", "difference.p_holm"] == pytest.approx(
        2 * summary.loc["weak", "difference.p"]
    )
    for heading in ("difference", "AUC difference"):
        marks = [tables.classify_interval(summary.loc[name], heading) for name in effects]
        assert marks == ["", "", "", "below"]

    print_summary(rows, "base", tmp_path)
    output, detectable = capsys.readouterr().out, summary["difference.detectable"].median()
    assert re.findall(r"\S+\*", output) == ["-0.200*", "-0.100*"]
    assert f"Smallest detectable effect: SR {detectable:.3f}" in output
    assert re.search(r"worse +0\.150 \[0\.138, 0\.162\] +-0\.100\*", output)

    page = ParsedPage(report.write_report(tmp_path, tmp_path, "base"))
    for text in (page.text, *((tmp_path / f"report.{s}").read_text() for s in ("md", "tex"))):
        assert "0.138, 0.162" in text and f"{detectable:.3f}" in text
    stored = pd.read_csv(tmp_path / "report.csv")
    assert list(stored["val_auc_difference.significant"]) == [False, False, False, True]


def test_factorial_contrasts_recover_main_effects_and_the_interaction(tmp_path):
    base = np.array([0.3, 0.5, 0.4])
    scores = {"none": base, "gate": base + 0.1 + NOISE, "pbrs": base}
    write_scores(tmp_path, scores | {"both": base + 0.12, "short": base[:2]})
    contrasts = {
        "gate": (["gate", "both"], ["none", "pbrs"]),
        "interaction": (["both", "none"], ["gate", "pbrs"]),
        "short": ("short", "none"),
    }
    result = report.compute_contrasts(report.load(tmp_path), contrasts).set_index("metric")
    assert list(result["difference"]) == pytest.approx([0.11, 0.01, 0, 0.055, 0.005, 0])
    assert list(result.loc["sr", "pairs"]) == [3, 3, 2]
    assert list(result["significant"]) == [True, False, False] * 2
    expected = stats.ttest_1samp(0.055 + NOISE / 4, 0).pvalue
    assert result.loc["val_auc", "p_holm"].iloc[0] == pytest.approx(3 * expected, 1e-5)


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        (("new", "bsae"), "did you mean 'base'"),
        (("new", []), "non-empty"),
        (("new",) * 2, "distinct"),
    ],
)
def test_an_invalid_contrast_is_rejected(tmp_path, sides, message):
    write_scores(tmp_path, {"base": [0.5], "new": [0.6]})
    with pytest.raises(AGLError, match=message):
        report.compute_contrasts(report.load(tmp_path), {"effect": sides})


def simulate_family(rng, metric, seed_count, effect=0.0, scene_count=20):
    """Test 4 variants against one baseline. Only the first has an effect."""
    shape = (5, seed_count, scene_count)
    scores = 0.4 + rng.normal(0, 0.02, (*shape[:2], 1))
    if metric == "sr":  # the scenes' difficulty, and each variant's interaction with it
        scores = scores + rng.normal(0, 0.1, scene_count) + rng.normal(0, 0.04, (5, 1, scene_count))
    scores = np.broadcast_to(scores, shape) + effect * (np.arange(5) == 1)[:, None, None]
    means = scores.mean(-1)
    residuals = (scores - means[..., None]) / (scene_count * (scene_count - 1)) ** 0.5
    counts = {"scenes": scene_count, "episodes": 5000}
    baseline, *variants = (
        {
            s: {metric: means[v, s], "sr_residuals": residuals[v, s], **counts}
            for s in range(shape[1])
        }
        for v in range(5)
    )
    differences = [paired.estimate_difference([rows], [baseline], metric) for rows in variants]
    return paired.compute_test_results(differences)


@pytest.mark.parametrize(("metric", "seed_count"), [("val_auc", 3), ("val_auc", 10), ("sr", 10)])
def test_the_family_wise_error_rate_and_the_power_hold_in_simulation(metric, seed_count):
    rng = np.random.default_rng(0)
    families = [simulate_family(rng, metric, seed_count) for _ in range(REPETITION_COUNT)]
    error_rate = np.mean([any(test["significant"] for test in tests) for tests in families])
    uncorrected = np.mean([any(test["p"] < 0.05 for test in tests) for tests in families])
    effect = np.mean([test["detectable"] ** 2 for tests in families for test in tests]) ** 0.5
    powered = [simulate_family(rng, metric, seed_count, effect)[0] for _ in range(REPETITION_COUNT)]
    power = np.mean([test["significant"] for test in powered])
    assert error_rate <= 0.05 + 2 * (0.05 * 0.95 / REPETITION_COUNT) ** 0.5 < uncorrected
    assert power == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize(("seed_count", "level"), [(2, 0.05), (2, 0.0005), (5, 0.004), (50, 0.05)])
def test_the_detectable_effect_has_the_power_of_a_noncentral_t(seed_count, level):
    effect = paired.PairedDifference(0, seed_count, 0.01).compute_detectable_effect(level)
    quantile = stats.t.isf(level / 2, seed_count - 1)
    power = stats.nct.sf(quantile, seed_count - 1, effect * seed_count**0.5 / 0.01)
    assert power == pytest.approx(0.8, abs=1e-3)
