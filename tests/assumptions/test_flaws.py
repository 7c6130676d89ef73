"""Data that break the textbook's assumptions, with nothing given but K."""

import numpy as np
import pytest
import torch
from helpers import TEXTBOOK, error, known_shift_average

import mra_torch as mra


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
        (40, 1.0, {"junk": 0.01, "dead": 0.02, "units": 1e-9}, {}),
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
        "gain": "varying",
    }
    assert mra.recover(rows, 1, **forced).decisions == TEXTBOOK | forced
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


@pytest.mark.parametrize(("sigma", "target"), [(1.0, 0.038), (3.16, 0.38), (10.0, 0.68)])
def test_the_prior_beats_the_published_window_errors(sigma, target):
    window = mra.make_signals("window", 1, 41)
    results = [
        mra.recover(mra.simulate(window, 10_000, sigma, seed=seed).observations, 1, sigma)
        for seed in range(6)
    ]
    assert np.mean([error(result.signals, window) for result in results]) < target
    assert {result.decisions["shifts"] for result in results} == {"whole"}


def test_the_pulsar(real_data):
    result = mra.recover(mra.read(real_data / "pulsar_profiles.npy"), "auto")
    reference = torch.from_numpy(np.load(real_data / "pulsar_dedispersed.npy"))[None]
    assert (result.num_classes, result.set_aside["dead"], result.verdict) == (1, 420, "ok")
    assert error(result.signals, reference, fractional=True, centred=True) < 0.03


@pytest.mark.parametrize(
    ("kind", "noise_spread"), [("gaussian", 0), ("smooth", 0), ("gaussian", 0.4)]
)
def test_classes_are_not_split_by_gain_and_keep_their_scale(kind, noise_spread):
    signals = mra.make_signals(kind, 2, 44, seed=2)
    sample, gains = mra.simulate(signals, 6000, 0), (0.35 * torch.randn(6000, 1)).exp()
    levels = 0.5 * (noise_spread * torch.randn(6000, 1)).exp()
    rows = sample.observations * gains / gains.mean() + levels * torch.randn(6000, 44)
    result, known = mra.recover(rows, 2), mra.shift(rows, -sample.shifts)
    known = torch.stack([known[sample.labels == k].mean(0) for k in range(2)])
    assert result.decisions["gain"] == "varying"
    assert result.decisions["row_noise"] == ("varying" if noise_spread else "equal")
    assert error(result.signals, signals, fractional=True) < 1.6 * error(known, signals)


@pytest.mark.parametrize("sigma", [0.0, 0.2])
def test_too_small_a_sigma_is_no_gain_and_keeps_the_error_bars(sigma):
    signals = torch.randn(2, 20)
    result = mra.recover(mra.simulate(signals, 2000, 0.3).observations, 2, sigma)
    assert (result.decisions["gain"], result.verdict) == ("equal", "ok")
    assert 0.5 < error(result.signals, signals) / result.predicted_error < 2


def test_a_start_with_gains_loses_them_on_rows_without():
    signals = torch.randn(1, 30)
    rows = mra.simulate(signals, 3000, 0.8).observations
    start = mra.recover(rows, 1, gain="varying")
    assert error(start.signals, signals) < 1.5 * start.predicted_error
    assert mra.recover(rows, 1, start=start).decisions == TEXTBOOK
