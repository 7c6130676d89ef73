import pytest
import torch

import mra_torch as mra
from mra_torch.assumptions.noise import null_model
from mra_torch.assumptions.options import Options, Settings
from mra_torch.assumptions.shifts import peaks_are_whole
from mra_torch.assumptions.together import relaxed
from mra_torch.data.rows import Rows, SourceRows
from mra_torch.model import CTF, Batch, Mask
from mra_torch.selection.classes import by_likelihood
from mra_torch.selection.solver import Solver


@pytest.mark.parametrize("kind", ["mask", "ctf"])
def test_rows_that_carry_an_operator_are_fitted_from_nothing(kind):
    signals = torch.randn(2, 1, 32)
    clean = mra.simulate(signals, 3000, 0).observations
    if kind == "mask":
        operator = Mask(torch.rand_like(clean) > 0.3)
        rows = (clean + 0.5 * torch.randn_like(clean)) * operator.present
    else:
        operator = CTF((12 * torch.rand(3000, 1, 1) * torch.linspace(0, 1, 17) ** 2 + 0.3).sin())
        rows = torch.fft.irfft(torch.fft.rfft(clean) * operator.values) + 0.5 * torch.randn_like(
            clean
        )
    batch = Batch(torch.fft.rfft(rows, norm="ortho"), operator)
    settings = Settings(Options(baseline="none"), seed=0)
    outcome = by_likelihood(Solver(Rows(batch), null_model(batch, 32), settings, "likelihood"), 2)
    assert (outcome.converged, outcome.found_signal, relaxed(outcome.model)) == (
        True,
        True,
        {"prior"},
    )
    assert mra.match(torch.fft.irfft(outcome.model.signals, norm="ortho"), signals).error < 0.04
    assert float(outcome.model.noise.variance.mean()) == pytest.approx(0.25, rel=0.05)


def test_an_assumption_that_a_later_revision_makes_needless_is_taken_back():
    signals = torch.randn(1, 31)
    flawed = mra.simulate(
        signals, 3000, 0.5, noise_correlation=0.7, noise_spread=4, fractional=True
    )
    start = mra.recover(flawed.observations, 1)
    result = mra.recover(mra.simulate(signals, 3000, 0.5).observations, 1, start=start)
    assert relaxed(start.model) > {"shifts", "noise", "row_noise"}
    assert relaxed(result.model) == {"prior"}


@pytest.mark.parametrize("order", ["sorted", "in turns"])
def test_many_rows_are_read_once_and_lose_no_accuracy(monkeypatch, order):
    signals = torch.randn(2, 24)
    sample = mra.simulate(signals, 100_000, 1.2)
    ranked = sample.labels.argsort()
    rows = sample.observations[ranked if order == "sorted" else ranked.view(2, -1).T.flatten()]
    converged = mra.recover(rows, 2)
    monkeypatch.setattr("mra_torch.data.rows.SAMPLE_ROWS", 10_000)
    total, full = SourceRows.total, []
    monkeypatch.setattr(
        SourceRows, "total", lambda x, *rest: (full.append(x.every == 1), total(x, *rest))[1]
    )
    quick = mra.recover(rows, 2)
    assert sum(full) == 1 < len(full)
    assert quick.count == len(rows)
    assert mra.match(quick.signals, converged.signals).error < 0.5 * converged.predicted_error


def test_many_classes_are_all_found():
    signals = torch.randn(36, 32)
    result = mra.recover(mra.simulate(signals, 6000, 0.5).observations, 36)
    assert mra.match(result.signals, signals).error < 1.2 * 0.5 * (36 / 6000) ** 0.5


@pytest.mark.parametrize("fractional", [False, True])
def test_long_rows_show_whole_shifts_by_their_peaks(fractional):
    rows = mra.simulate(torch.randn(2, 1, 3000), 60, 2.0, fractional=fractional).observations
    spectra = torch.fft.rfft(rows, norm="ortho")
    assert peaks_are_whole(spectra, null_model(Batch(spectra), 3000)) != fractional
