"""Rows as recordings give them, with nothing given but K."""

import runpy

import numpy as np
import pytest
import torch
from conftest import ROOT
from helpers import TEXTBOOK, Heartbeats, error, known_error, true_error
from scipy.signal import lfilter

import mra_torch as mra

OPEN = {"edges": "open", "shift_distribution": "learned"}
SHARED = {"channel_noise": "correlated", "noise": "coloured"}


@pytest.mark.parametrize(
    ("flaws", "decided", "factor"),
    [
        ({"jitter": 8}, OPEN, 1.6),
        ({"jitter": 6, "negated": 0.5}, OPEN | {"gain": "signed"}, 1.6),
        ({"negated": 0.5}, {"gain": "signed"}, 1.6),
        ({"mirrored": 0.5}, {"mirror": "together"}, 1.6),
        ({"gaps": 0.3}, {}, 1.6),
        ({"padding": 0.4, "noise_correlation": 0.6}, {"noise": "coloured"}, 1.6),
        ({"spikes": 0.01}, {"outliers": "samples"}, 1.6),
        ({"noise_tails": 2}, {"outliers": "samples"}, 2.5),
        ({"channel_correlation": 0.9, "noise_correlation": 0.8}, SHARED, 1.6),
        ({"jitter": 5, "mirrored": 0.3, "gaps": 0.1}, OPEN | {"mirror": "together"}, 1.6),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_each_flaw_is_found_costs_little_and_is_used_by_assign(flaws, decided, factor):
    channels, sigma = (6, 1.5) if "channel_correlation" in flaws else (None, 0.5)
    signals = mra.make_signals("gaussian", 2, 32, channels, seed=3)
    sample = mra.simulate(signals, 1200, sigma, seed=3, **flaws)
    result = mra.recover(sample.observations, 2)
    assert (result.decisions, result.verdict) == (TEXTBOOK | decided, "ok")
    assert result.signals.shape == signals.shape
    found = true_error(result, signals, **flaws)
    assert found < min(
        factor * known_error(signals, 1200, sigma, 3, **flaws), 2 * result.predicted_error
    )

    rows = result.assign(sample.observations)
    shape = (-1, *[1] * (signals.ndim - 1))
    fitted = result.signals[rows.labels]
    fitted = fitted.flip(-1).where(rows.mirrored.view(shape), fitted)
    fitted = rows.gains.view(shape) * mra.shift(fitted, rows.shifts.view(shape[:-1]))
    assert (sample.observations - fitted).abs().nanmedian() < 1.15 * sigma


def test_heavy_tails_do_not_shrink_a_signal_whose_shifts_are_in_doubt():
    signals = mra.make_signals("gaussian", 1, 28, seed=3)
    rows = mra.simulate(signals, 4000, 1.7, noise_tails=3).observations
    result = mra.recover(rows, 1)
    assert (result.decisions["outliers"], result.verdict) == ("samples", "ok")
    assert result.signals.norm() / signals.norm() == pytest.approx(1, abs=0.05)
    assert 0.5 < error(result.signals, signals) / result.predicted_error < 2


def test_spikes_in_nearly_noiseless_rows():
    signals = mra.make_signals("gaussian", 2, 32)
    rows = mra.simulate(signals, 300, 0.01, spikes=0.05).observations
    assert error(mra.recover(rows, 2, outliers="samples").signals, signals) < 0.002


def test_a_signal_and_its_mirror_image_or_negative_stay_two_classes_if_two_are_asked_for():
    signal = torch.randn(30)
    for other in (signal.flip(0), -signal):
        signals = torch.stack([signal, other])
        result = mra.recover(mra.simulate(signals, 1500, 0.6).observations, 2)
        assert result.decisions == TEXTBOOK
        assert error(result.signals, signals) < 0.04


def test_auto_finds_one_spike_among_gains_and_reports_each_gain():
    times, gains = np.arange(40), np.random.default_rng(0).lognormal(-0.08, 0.4, (1500, 1))
    spike = 3 * (times - 20) / 3 * np.exp(-((times - 20) ** 2) / 18)
    rows = np.stack([np.roll(spike, i) for i in range(1500)]) * gains
    rows += np.random.default_rng(1).normal(0, 0.3, rows.shape)
    result = mra.recover(rows, "auto")
    assert (result.num_classes, result.decisions["gain"]) == (1, "varying")
    assert np.abs(result.assign(rows).gains.numpy() - gains[:, 0]).mean() < 0.06


def test_windows_on_a_recording_with_drifting_noise():
    random = np.random.default_rng(0)
    event, recording = random.normal(size=60), lfilter([0.4], [1, -0.8], random.normal(size=80_000))
    starts = 80 * np.arange(1000)[:, None]
    recording[starts + np.arange(60)] += event
    result = mra.recover(
        recording[starts + random.integers(8, 23, starts.shape) + np.arange(30)], 1
    )
    assert (result.decisions["edges"], result.decisions["noise"]) == ("open", "coloured")
    found = result.signals[0].numpy() - event[15:45]
    assert found.std() < 0.04


def test_a_few_rows_with_nan_are_used_by_the_likelihood_and_set_aside_by_moments():
    signals = torch.randn(1, 20)
    rows = mra.simulate(signals, 1000, 0.5).observations
    rows[:20, 3], rows[20], rows[21, 0] = torch.nan, torch.nan, torch.inf
    for method, aside in (("likelihood", 2), ("moments", 22)):
        result = mra.recover(rows, 1, method=method)
        assert (result.count, result.set_aside["not_finite"]) == (1000 - aside, aside)
        assert (result.assign(rows).labels == -1).sum() == aside
        assert error(result.signals, signals) < 0.04


@pytest.mark.parametrize("options", [{}, {"method": "em", "edges": "open"}])
def test_clean_windows_on_a_slope_are_not_aligned_by_their_ends(options):
    times = torch.arange(32.0)
    signal = (3 * (-((times - 14) ** 2) / 8).exp() + times / 10)[None]
    result = mra.recover(mra.simulate(signal, 400, 0.3, jitter=5).observations, 1, **options)
    assert result.decisions["edges"] == "open"
    assert true_error(result, signal, jitter=5) < 0.05


def test_a_lead_that_comes_off_in_shared_noise_costs_only_its_rows():
    signals = torch.randn(2, 5, 24)
    rows = mra.simulate(signals, 600, 1.5, channel_correlation=0.95).observations
    rows[::4, 2], rows[:, 4] = torch.nan, torch.nan
    result = mra.recover(rows, 2)
    assert (result.decisions["channel_noise"], result.verdict) == ("correlated", "ok")
    assert error(result.signals[:, :4], signals[:, :4]) < 0.16
    assert torch.equal(result.assign(rows).labels < 0, torch.arange(600) % 4 == 0)
    assert any("lacks a whole channel" in note for note in result.notes)


def test_a_complex_nan_is_a_gap_in_both_parts():
    signal = torch.randn(1, 24, dtype=torch.complex64)
    rows = mra.simulate(signal, 1000, 0.3).observations.numpy()
    rows[np.random.default_rng(0).random(rows.shape) < 0.2] = np.nan
    assert mra.match(mra.recover(rows, 1).signals, signal).error < 0.025


def test_methods_refuse_what_they_cannot_model():
    with pytest.raises(mra.InputError, match="cannot model gain=varying"):
        mra.recover(torch.randn(50, 8), 1, method="moments", gain="varying")
    with pytest.raises(mra.InputError, match="edges=open is for rows"):
        mra.recover_images(torch.randn(50, 16, 16), 1, edges="open")


def test_uneven_shifts_reach_below_the_floor_of_uniform_ones():
    signal, errors = mra.make_signals("gaussian", 1, 12, seed=1), []
    for uneven in (True, False):
        result = mra.recover(mra.simulate(signal, 50_000, 6, uneven=uneven).observations, 1)
        errors.append(error(result.signals, signal))
        assert result.decisions == TEXTBOOK | ({"shift_distribution": "learned"} if uneven else {})
        assert errors[-1] < 2.5 * result.predicted_error
    assert errors[0] < errors[1] / 1.5


def test_noiseless_outlines_fall_into_their_classes():
    random, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 128, endpoint=False)
    labels = np.arange(120) % 2
    turns = angles + random.uniform(0, 7, (120, 1))
    turns += 0.08 * random.normal(size=(120, 1)) * np.sin(turns + random.uniform(0, 7, (120, 1)))
    rows = np.abs(np.sin(turns)) ** 1.5 + (0.15 + 0.25 * labels[:, None]) * np.cos(3 * turns)
    result = mra.recover(rows, 2)
    assert result.decisions["noise"] == "white"
    assert abs((result.assign(rows).labels.numpy() == labels).mean() - 0.5) == 0.5


@pytest.mark.parametrize(("d", "noise"), [(110, 0.0), (180, 0.3)])
def test_heartbeats(real_data, d, noise):
    beats = Heartbeats(real_data)
    rows, at_peaks = beats.windows(d, noise, seed=0)
    result = mra.recover(rows, 1)
    assert (result.verdict, result.decisions["edges"]) == ("ok", "open")
    assert beats.error(result.signals[0]) < max(0.025, 1.5 * beats.error(at_peaks))


def test_the_example_sorts_its_events(tmp_path):
    example = runpy.run_path(ROOT / "examples/events.py")
    result, _ = example["main"](*example["made_up"](400), figure_path=tmp_path / "events.png")
    assert result.weights.tolist() == pytest.approx([0.6, 0.4], abs=0.07)
    assert (tmp_path / "events.png").stat().st_size > 10_000
