import numpy as np
import pytest
import torch
from helpers import error

import mra_torch as mra


def test_a_handful_of_rows_is_averaged_and_not_learnt_by_heart():
    signal = torch.randn(1, 30)
    result = mra.recover(mra.simulate(signal, 10, 0.5).observations, 1)
    assert 0.6 < result.predicted_error / error(result.signals, signal) < 1.6


@pytest.mark.parametrize(
    ("method", "sigma", "fractional"),
    [("likelihood", 1.8, False), ("likelihood", 0.8, True), ("moments", 1.0, False)],
)
def test_error_bars_cover_the_truth(method, sigma, fractional):
    covered = []
    for seed in range(10):
        signals = mra.make_signals("gaussian", 2, 33, seed=seed)
        rows = mra.simulate(signals, 12_000, sigma, seed=seed, fractional=fractional).observations
        result = mra.recover(rows, 2, method=method)
        truth = mra.match(signals, result.signals, fractional=fractional).aligned
        covered.append(((result.signals - truth).abs() < 1.96 * result.stderr).float().mean())
    assert 0.9 < np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("method", "flaws"),
    [("likelihood", {}), ("likelihood", {"noise_correlation": 0.6}), ("moments", {})],
)
def test_pure_noise_has_no_signal(method, flaws):
    result = mra.recover(
        4 + mra.simulate(torch.zeros(24), 5000, 1.0, **flaws).observations, 2, method=method
    )
    assert result.verdict == "no_signal"
    assert result.signals.shape == (2, 24)


def test_too_few_rows_say_how_many_would_do():
    signals = torch.randn(1, 30)
    result = mra.recover(mra.simulate(signals, 3000, 4.0).observations, 1)
    assert result.verdict == "too_few_observations"
    assert 0.05 < mra.cramer_rao(signals, None, 4.0, result.rows_needed) < 0.2
