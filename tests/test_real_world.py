"""Data that break the textbook's assumptions, with nothing given but K."""

import numpy as np
import pytest
import torch
from helpers import error, known_shift_average

import mra_torch as mra

TEXTBOOK = {
    "shifts": "whole",
    "noise": "white",
    "shift_distribution": "uniform",
    "row_noise": "equal",
    "baseline": "none",
}


@pytest.mark.parametrize(
    ("d", "sigma", "flaws", "decided"),
    [
        (37, 1.0, {"fractional": True}, {"shifts": "fractional"}),
        (32, 0.15, {"fractional": True}, {"shifts": "fractional"}),
        (40, 1.0, {"noise_correlation": 0.7}, {"noise": "coloured"}),
        (
            37,
            0.8,
            {"noise_correlation": -0.6, "fractional": True},
            {"noise": "coloured", "shifts": "fractional"},
        ),
        (40, 1.0, {"shift_spread": 1.0}, {"shift_distribution": "learned"}),
        (40, 1.0, {"noise_spread": 5}, {"row_noise": "varying"}),
        (40, 1.0, {"centred": True}, {"baseline": "per_row"}),
        (40, 1.0, {"baseline": 1000, "units": 1e9}, {"baseline": "per_row"}),
        (40, 1.0, {"junk": 0.01, "dead": 0.02, "missing": 0.01, "units": 1e-9}, {}),
    ],
)
def test_each_flaw_is_found_and_costs_little(d, sigma, flaws, decided):
    signals = mra.make_signals("gaussian", 2, d, seed=d)
    sample = mra.simulate(signals, 8000, sigma, **flaws)
    result, truth = mra.recover(sample.observations, 2), signals * flaws.get("units", 1)
    measure = {"fractional": "fractional" in flaws, "centred": "baseline" in decided}
    assert error(result.signals, truth, **measure) < 1.6 * error(
        known_shift_average(sample, 2), truth, **measure
    )
    assert result.decisions == TEXTBOOK | decided
    assert torch.equal(result.assign(sample.observations).labels == -1, sample.labels == -1)
    assert sum(result.set_aside.values()) == (sample.labels == -1).sum()


def test_nearly_aligned_rows_keep_their_place_and_report_their_shifts():
    signals = torch.randn(2, 30)
    result = mra.recover(mra.simulate(signals, 5000, 0.7, shift_spread=0.5).observations, 2)
    assert not mra.match(result.signals, signals).shifts.any()
    assert result.shift_distribution[:, 0].tolist() == pytest.approx([0.683] * 2, abs=0.03)


def test_options_force_each_choice():
    rows = mra.simulate(torch.randn(1, 24), 2000, 0.7).observations
    forced = {
        "shifts": "fractional",
        "noise": "coloured",
        "shift_distribution": "learned",
        "row_noise": "varying",
        "baseline": "per_row",
    }
    assert mra.recover(rows, 1, **forced).decisions == forced
    flawed = mra.simulate(
        torch.randn(1, 24),
        2000,
        0.7,
        fractional=True,
        noise_correlation=0.6,
        noise_spread=4,
        baseline=1,
    )
    assert mra.recover(flawed.observations, 1, **TEXTBOOK).decisions == TEXTBOOK


@pytest.mark.parametrize(("d", "sigma"), [(72, 0.4), (311, 1.0)])
def test_smooth_similar_signals(d, sigma):
    signals = mra.make_signals("smooth", 3, d, seed=d)
    sample = mra.simulate(signals, 4000, sigma)
    found = error(mra.recover(sample.observations, 3).signals, signals, fractional=True)
    assert found < 2 * error(known_shift_average(sample, 3), signals)


@pytest.mark.parametrize(
    ("weights", "flaws"),
    [([1], {}), ([1, 1, 1, 1], {}), ([49, 49, 2], {}), ([1, 1], {"noise_spread": 5})],
)
def test_auto_counts_the_classes(weights, flaws):
    signals = torch.randn(len(weights), 36)
    result = mra.recover(mra.simulate(signals, 15_000, 1.1, weights, **flaws).observations, "auto")
    assert result.num_classes == len(weights) == min(result.criteria, key=result.criteria.get)
    assert error(result.signals, signals) < 0.07


def test_a_rare_loud_class_is_not_junk_but_magnified_rows_are():
    signals = torch.randn(2, 30) * torch.tensor([[1.0], [10.0]])
    assert (
        error(
            mra.recover(mra.simulate(signals, 4000, 0.5, [19, 1]).observations, 2).signals, signals
        )
        < 0.01
    )
    rows = mra.simulate(signals[:1], 4000, 0.5).observations
    rows[:80] *= 20
    assert mra.recover(rows, 1).set_aside["junk"] == 80


def test_two_noise_levels_hide_no_class():
    signals = torch.randn(2, 45)
    levels = torch.tensor([[0.4], [2.0]]).repeat(3000, 1)
    rows = mra.simulate(signals, 6000, 0).observations + levels * torch.randn(6000, 45)
    assert error(mra.recover(rows, "auto").signals, signals, centred=True) < 0.02


def test_a_handful_of_rows_is_averaged_and_not_learnt_by_heart():
    signal = torch.randn(1, 30)
    result = mra.recover(mra.simulate(signal, 10, 0.5).observations, 1)
    assert 0.6 < result.predicted_error / error(result.signals, signal) < 1.6


def test_spare_classes_are_named():
    signals = torch.randn(2, 36)
    sample = mra.simulate(signals, 10_000, 1.0)
    result = mra.recover(sample.observations, 4)
    assert result.spare == (2, 3)
    assert result.weights[2:].tolist() == [0, 0]
    assert error(result.signals[:2], signals) < 1.2 * error(known_shift_average(sample, 2), signals)


@pytest.mark.parametrize(("sigma", "target"), [(1.0, 0.038), (3.16, 0.38), (10.0, 0.68)])
def test_the_prior_beats_the_published_window_errors(sigma, target):
    window = mra.make_signals("window", 1, 41)
    results = [
        mra.recover(mra.simulate(window, 10_000, sigma, seed=seed).observations, 1, sigma)
        for seed in range(6)
    ]
    assert np.mean([error(result.signals, window) for result in results]) < target
    assert {result.decisions["shifts"] for result in results} == {"whole"}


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


def test_the_pulsar(real_data):
    result = mra.recover(mra.read(real_data / "pulsar_profiles.npy"), "auto")
    reference = torch.from_numpy(np.load(real_data / "pulsar_dedispersed.npy"))[None]
    assert (result.num_classes, result.set_aside["dead"]) == (1, 420)
    assert error(result.signals, reference, fractional=True, centred=True) < 0.06
