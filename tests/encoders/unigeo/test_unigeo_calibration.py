import numpy as np

from agl_encoders.unigeo.calibration import VERIFIER_WEIGHTS, select_verifier_weight

BASELINE = np.full((100, 2), 0.5)  # AP and Recall@10 of each query
ALTERNATING = np.resize([[0.3, 0], [-0.3, 0]], (100, 2))  # a standard error of .03 in AP


def test_the_largest_significant_gain_wins():
    gains = {0: 0, 0.2: 0.1, 0.5: 0.2, 1: -0.1}
    assert select_verifier_weight({w: BASELINE + gain for w, gain in gains.items()}) == 0.5


def test_a_gain_must_exceed_two_standard_errors():
    for gain, expected in ((0.05, 0), (0.07, 1)):
        assert select_verifier_weight({0: BASELINE, 1: BASELINE + ALTERNATING + gain}) == expected


def test_a_gain_in_ap_that_lowers_recall_is_rejected():
    assert select_verifier_weight({0: BASELINE, 1: BASELINE + np.array([0.2, -0.01])}) == 0


def test_one_query_is_no_evidence():
    assert select_verifier_weight({0: BASELINE[:1], 1: BASELINE[:1] + 0.4}) == 0


def test_a_verifier_without_information_is_rarely_selected():
    rng, selected = np.random.default_rng(0), []
    for _ in range(200):
        noise = rng.normal(0, 0.2, BASELINE.shape)
        selected.append(select_verifier_weight({w: BASELINE + w * noise for w in VERIFIER_WEIGHTS}))
    assert np.count_nonzero(selected) <= 10
