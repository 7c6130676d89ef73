import numpy as np
import pytest
import tensorly
import torch
from helpers import error

import mra_torch as mra


def low_pass_signal():
    spectrum = torch.zeros(8, dtype=torch.complex128)
    spectrum[2:5] = torch.tensor([5 + 2j, -3 + 4j, 1 - 5j])
    return torch.fft.irfft(spectrum, n=14)[None]


@pytest.mark.parametrize("decompose", ["jennrich", "cp"])
def test_decompositions_rebuild_a_low_rank_tensor(decompose):
    factors = [torch.randn(size, 4, dtype=torch.float64) for size in (7, 6, 5)]
    tensor = torch.einsum("ar,br,cr->abc", *factors)
    weights, found = getattr(mra.decomposition, decompose)(tensor, 4)
    assert torch.allclose(torch.einsum("r,ar,br,cr->abc", weights, *found), tensor, atol=1e-7)
    assert tensorly.get_backend() == "numpy"


@pytest.mark.parametrize(("d", "classes"), [(11, 1), (11, 2), (11, 6), (12, 3), (12, 6)])
def test_jennrich_is_exact_without_noise(d, classes):
    signals = torch.randn(classes, d, dtype=torch.float64)
    sample = mra.simulate(signals, 400, 0, torch.arange(classes) + 2)
    result = mra.recover(sample.observations, classes, method="jennrich")
    found = mra.match(result.signals, signals)
    assert found.error < 1e-6
    assert torch.allclose(
        result.weights[found.order], torch.bincount(sample.labels).double() / 400, atol=1e-6
    )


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


@pytest.mark.parametrize("seed", range(2))
def test_exact_moments_give_six_classes(seed):
    signals = mra.make_signals("gaussian", 6, 50, seed=seed).double()
    result = mra.recover(mra.Moments(50).update(signals), 6, 0.0, "moments", seed)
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
