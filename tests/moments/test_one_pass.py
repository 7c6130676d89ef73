import numpy as np
import pytest
import torch
from helpers import error

import mra_torch as mra


def low_pass_signal():
    spectrum = torch.zeros(8, dtype=torch.complex128)
    spectrum[2:5] = torch.tensor([5 + 2j, -3 + 4j, 1 - 5j])
    return torch.fft.irfft(spectrum, n=14)[None]


@pytest.mark.parametrize(
    ("method", "published"), [("jennrich", 0.0525), ("cp", 0.016), ("moments", 0.016)]
)
def test_one_zero_mean_class_beats_the_published_error(method, published):
    errors = []
    for seed in range(6):
        signal = mra.make_signals("gaussian", 1, 41, seed=seed)
        signal -= signal.mean()
        rows = mra.simulate(signal, 10_000, 1.28**0.5, seed=seed).observations
        errors.append(error(mra.recover(rows, 1, method=method).signals, signal))
    assert np.mean(errors) < published


@pytest.mark.parametrize("method", ["jennrich", "cp", "moments"])
def test_rows_and_their_moments_give_one_answer(method):
    signals = torch.randn(2, 14)
    rows = 5 + 3 * mra.simulate(signals, 30_000, 0.3, [0.7, 0.3]).observations
    direct, streamed = (
        mra.recover(x, 2, method=method) for x in (rows, mra.Moments(14, 5).update(rows))
    )
    assert error((direct.signals - 5) / 3, signals) < 0.01
    assert error(streamed.signals, direct.signals) < 1e-3
    assert direct.weights.tolist() == pytest.approx([0.7, 0.3], abs=0.015)
    assert direct.sigma == pytest.approx(0.9, rel=0.05)


def test_exact_moments_give_six_classes():
    signals = mra.make_signals("gaussian", 6, 50).double()
    result = mra.recover(mra.Moments(50).update(signals), 6, 0.0, "moments")
    assert error(result.signals, signals) < 1e-6
    assert result.verdict != "no_signal"


def test_the_moment_fit_chooses_fractional_shifts_and_the_number_of_classes():
    signals = torch.randn(2, 31)
    rows = mra.simulate(signals, 40_000, 0.8, fractional=True).observations
    result = mra.recover(rows, "auto", method="moments")
    assert (result.num_classes, result.decisions["shifts"]) == (2, "fractional")
    assert 0.5 < error(result.signals, signals, fractional=True) / result.predicted_error < 1.6


def test_the_low_pass_example_needs_more_than_the_bispectrum():
    signal = low_pass_signal()
    rows = mra.simulate(signal, 50_000, 0.4).observations
    for method in ("moments", "jennrich", "cp"):
        result = mra.recover(rows, 1, method=method)
        assert result.undetermined
        assert result.verdict != "ok"
    for options in ({"method": "moments", "order": 4}, {}):
        result = mra.recover(rows, 1, **options)
        assert result.verdict == "ok"
        assert error(result.signals, signal, fractional=True) < 0.02
