import shutil

import numpy as np
import pytest

from agl_env import AGLError, store
from agl_experiments.cli.main import main
from agl_experiments.locate import calibration, trials
from agl_experiments.locate.calibrate import measure_calibration
from agl_experiments.locate.calibration import PIXEL_CALIBRATION, Calibration, Example
from agl_experiments.locate.navigator import Navigator
from locate_fixtures import NoiseDataset


def test_the_fit_recovers_the_weights_that_generated_the_examples():
    rng, truth, examples = np.random.default_rng(0), Calibration({"bias": -1.0, "x": 2.0}), []
    for _ in range(3000):
        features = [{"bias": 1.0, "x": x} for x in rng.normal(size=rng.integers(3))]
        probabilities = truth.compute_probabilities(features, none_logit := rng.random())
        label = rng.choice(len(features) + 1, p=[*probabilities, 1 - probabilities.sum()])
        examples.append(Example(features, none_logit, np.arange(len(features)) == label))
    fitted = calibration.fit_calibration(examples, Calibration({}))
    assert fitted.weights == pytest.approx(truth.weights, abs=0.15)


def test_the_calibration_error_weighs_each_bin_by_its_count():
    confidences, is_correct = np.array([1, 1, 0.25, 0.25, 0.25]), np.array([1, 0, 1, 0, 0], bool)
    assert calibration.compute_calibration_error(confidences, is_correct) == pytest.approx(0.25)


def test_trials_are_reproducible_and_a_third_show_another_scene():
    scenes = NoiseDataset().scenes("val", 5)
    first, second = (list(trials.generate_trials(scenes, "aerial", 9, 0)) for _ in range(2))
    assert all(np.array_equal(a.cue, b.cue) for a, b in zip(first, second, strict=True))
    assert [trial.centre is None for trial in first] == [False, False, True] * 3


def test_a_fitted_calibration_is_stored_in_the_run_and_used(text_run, tmp_path, capsys):
    run = shutil.copytree(text_run, tmp_path / "run")
    assert not Navigator(run).calibration.is_fitted
    assert main(["calibrate", str(run), "--trials", "24"]) == 0
    stored = store.read_json(run / calibration.CALIBRATION_FILE)
    assert Navigator(run).calibration == Calibration(stored["weights"], is_fitted=True)
    assert main(["calibrate", str(run), "--measure", "test", "--trials", "8"]) == 0
    assert "data colours, trials 8, located " in capsys.readouterr().out


def test_the_measurement_reports_located_and_rejected_cues(dense_run):
    (row,) = measure_calibration(dense_run, "val", trial_count=9)
    assert row["precision"] == row["absent_rejected"] == row["located_exhaustive"] == 1
    assert row["located"] > 0 and row["median_error"] < 0.1


@pytest.mark.parametrize("weights", [None, {}, {"bias": "1", "significance": 1, "extent": 1}])
def test_a_damaged_calibration_is_named(tmp_path, weights):
    store.write_json(tmp_path / calibration.CALIBRATION_FILE, {"weights": weights})
    with pytest.raises(AGLError, match=r"calibration\.json has no valid weights"):
        calibration.read_calibration(tmp_path, PIXEL_CALIBRATION)
