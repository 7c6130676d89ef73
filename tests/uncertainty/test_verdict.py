"""`ok` promises a true error within three times the predicted one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import true_error
from scipy.signal import butter, lfilter, resample, sosfilt

import mra_torch as mra

SIGNALS = mra.make_signals("gaussian", 3, 40, seed=4)


@pytest.mark.parametrize("method", ["likelihood", "moments", "em"])
def test_too_few_classes_are_a_poor_fit_with_honest_errors(method):
    result = mra.recover(mra.simulate(SIGNALS, 3000, 0.8).observations, 1, method=method)
    assert result.verdict == "poor_fit"
    assert any("num_classes=auto" in note for note in result.notes)
    assert true_error(result, SIGNALS) < 3 * result.predicted_error


@pytest.mark.parametrize("sigma", [0.1, 0.6, 1.5])
def test_clipping_is_named(sigma):
    rows = mra.simulate(SIGNALS[:1], 3000, sigma).observations.clamp(-1.1, 1.1)
    result = mra.recover(rows, 1)
    assert result.verdict == "poor_fit"
    assert any("clipped" in note for note in result.notes)


@pytest.mark.parametrize(("reach", "verdict"), [(3.0, "poor_fit"), (0.06, "ok")])
def test_a_large_warp_is_a_poor_fit_and_a_small_one_widens_the_errors(reach, verdict):
    random, times = np.random.default_rng(0), np.arange(40)
    waves = np.sin(2 * np.pi * times / 40 + random.uniform(0, 7, (4000, 1)))
    points = times + random.integers(40, size=(4000, 1)) + reach * waves
    fine = resample(SIGNALS[0].numpy(), 40 * 64)
    rows = fine[np.round(64 * points).astype(int) % len(fine)] + random.normal(0, 0.1, points.shape)
    result = mra.recover(rows, 1)
    assert result.verdict == verdict
    assert result.predicted_error > max(true_error(result, SIGNALS[:1]) / 3, 0.01)


def test_rows_without_a_signal_are_named():
    rows = mra.simulate(SIGNALS[:1], 2000, 0.4).observations
    rows[:500] = 0.4 * torch.randn(500, 40)
    result = mra.recover(rows, 1)
    assert (result.verdict, result.misfit) == ("poor_fit", pytest.approx(0.25, abs=0.04))
    assert any("next to no signal" in note for note in result.notes)


def test_loud_rows_without_a_signal_widen_the_errors():
    rows = mra.simulate(SIGNALS[:2], 4000, 0.4, seed=3).observations
    rows[:480] = rows.std() * torch.randn(480, 40, generator=torch.Generator().manual_seed(0))
    result = mra.recover(rows, 2)
    assert result.misfit == pytest.approx(0.12, abs=0.04)
    assert true_error(result, SIGNALS[:2]) < 3 * result.predicted_error


def test_hum_that_the_signal_takes_up_is_named():
    random, window = np.random.default_rng(0), mra.make_signals("window", 1, 48)
    hum = 0.45 * np.sin(1.2 * np.arange(48) + random.uniform(0, 7, (6000, 1)))
    result = mra.recover(mra.simulate(window, 6000, 0.7).observations.numpy() + hum, 1)
    assert true_error(result, window) > 0.2
    assert result.verdict == "poor_fit"
    assert any("hum" in note for note in result.notes)


def test_noise_in_bursts_is_not_a_trusted_signal():
    random, times = np.random.default_rng(0), np.arange(40) * np.pi / 20
    waves = (np.sin(k * times + random.uniform(0, 7, (6000, 1))) for k in (1, 1))
    noise = random.normal(0, 2, (6000, 40)) * np.exp(0.4 * sum(waves))
    result = mra.recover(mra.simulate(SIGNALS[:1], 6000, 0).observations.numpy() + noise, 1)
    assert any("bursts" in note for note in result.notes)
    assert true_error(result, SIGNALS[:1]) < 3 * result.predicted_error


def test_a_resonance_in_the_noise_is_not_hum():
    noise = lfilter([0.3], [1, -0.5, 0.64], np.random.default_rng(0).normal(size=3000 * 40))
    rows = mra.simulate(SIGNALS[:1], 3000, 0).observations.numpy() + noise.reshape(3000, 40)
    result = mra.recover(rows, 1)
    assert (result.verdict, result.predicted_error < 0.05) == ("ok", True)


def test_a_rhythm_in_the_noise_is_not_a_signal():
    random = np.random.default_rng(0)
    band = sosfilt(butter(6, [0.05, 0.3], "band", output="sos"), random.normal(size=600 * 32))
    rows = (band / band.std() + 0.1 * random.normal(size=len(band))).reshape(600, 32)
    assert mra.recover(rows, 1, edges="open", gain="signed").verdict != "ok"


def test_what_the_prior_hides_counts_as_error():
    window = mra.make_signals("window", 1, 14)
    result = mra.recover(
        mra.simulate(window, 6808, 2.5585, seed=1, noise_spread=3.207).observations, 1
    )
    assert result.verdict == "too_few_observations"
    assert true_error(result, window) < 2 * result.predicted_error


def test_a_fit_that_did_not_converge_is_not_ok():
    result = mra.recover(mra.simulate(SIGNALS[:1], 9000, 2.0).observations, 1, max_passes=1)
    assert not result.converged
    assert (result.verdict, result.misfit) == ("poor_fit", 0)


@pytest.mark.parametrize(
    "flaws", [{}, {"noise_correlation": 0.7, "fractional": True}, {"gaps": 0.2}]
)
def test_modelled_rows_leave_only_noise(flaws):
    result = mra.recover(mra.simulate(SIGNALS[:1], 2000, 1.0, **flaws).observations, 1)
    assert (result.verdict, result.misfit, result.notes) == ("ok", 0, ())
    assert torch.allclose(result.residual_variance, torch.ones(1, 40).double(), atol=0.25)


@pytest.mark.parametrize("sigma", [0, 1e-5])
def test_noiseless_rows_are_not_taken_for_clipped(sigma):
    result = mra.recover(mra.simulate(SIGNALS[:1], 200, sigma).observations, 1)
    assert (result.verdict, result.predicted_error < 1e-4) == ("ok", True)


def test_signals_that_have_vanished_are_no_signal():
    rows = torch.randn(400, 12)
    start = mra.recover(rows, 1)
    start = replace(start, model=replace(start.model, signals=0 * start.model.signals))
    assert mra.recover(rows, 1, start=start, baseline="per_row").verdict == "no_signal"


def test_counts_are_not_taken_for_clipped():
    rates = 30 + 27 * torch.cos(torch.arange(32) * torch.pi / 16) ** 3
    result = mra.recover(torch.poisson(mra.simulate(rates, 3000, 0).observations), 1)
    assert not any("clipped" in note for note in result.notes)
    assert true_error(result, rates[None]) < 3 * result.predicted_error
