"""What each layer computes, and the examples and manual that use them."""

import re
import runpy

import pytest
import torch
from conftest import ROOT
from helpers import dense_moment, direct_bispectrum, error
from hypothesis import given
from hypothesis import strategies as st

import mra_torch as mra
from mra_torch import nn


@given(st.integers(2, 16))
def test_spectra_match_their_definitions(d):
    x, layer = torch.randn(3, d, dtype=torch.float64), nn.Bispectrum(d)
    assert torch.allclose(layer.full(layer(x)), direct_bispectrum(x))
    assert torch.allclose(nn.PowerSpectrum(d)(x), torch.fft.rfft(x, norm="ortho").abs().square())
    assert torch.allclose(nn.MomentTensor(d, 3)(x[0]), dense_moment(x[:1, None], 3))


@pytest.mark.parametrize("build", [nn.PowerSpectrum, nn.Bispectrum, nn.Invariants])
def test_channels_are_tied_to_each_other(build):
    layer, x = build(10, 2), torch.randn(2, 10)
    assert layer(x).numel() == layer.output_size
    assert not torch.allclose(layer(x), layer(torch.stack([x[0], x[1].roll(3)])), atol=0.01)


@pytest.mark.parametrize("units", [1e-9, 1, 1e9])
def test_features_are_of_order_one(units):
    features = nn.Invariants(40)(units * (3 + mra.make_signals("smooth", 20, 40)))
    assert features.abs().max() < 10
    assert features.std() > 0.1


def test_debiased_features_average_to_the_clean_ones():
    signal, layer = torch.randn(9), nn.Invariants(9, sigma=0.7, normalize=False)
    average = layer(mra.simulate(signal, 100_000, 0.7).observations).mean(0)
    assert torch.allclose(average, nn.Invariants(9, normalize=False)(signal), atol=0.06)


def test_the_selection_is_linear_in_d_and_fractional_features_ignore_any_shift():
    assert nn.Invariants(20_000, selective=True).output_size < 4 * 20_000
    for d in (21, 22):
        layer, x = nn.Invariants(d, selective=True, fractional=True), torch.randn(d)
        assert torch.allclose(layer(mra.shift(x, torch.tensor(2.37))), layer(x), atol=1e-4)


def test_the_mixture_is_a_gaussian_mixture():
    layer, x = nn.Mixture(6, 2, sigma=0.8).double(), torch.randn(5, 6, dtype=torch.float64)
    layer.logits.data = torch.tensor([0.3, -0.4]).double()
    centres = torch.stack([layer.signals.roll(step, 1) for step in range(6)], 1)
    joint = (
        torch.distributions.Normal(centres, layer.sigma).log_prob(x[:, None, None]).sum(-1)
        + (layer.weights / 6).log()[:, None]
    )
    posterior = (joint - joint.logsumexp((1, 2), True)).exp()
    back = torch.stack([x.roll(-step, 1) for step in range(6)], 1)
    assert torch.allclose(layer(x), joint.logsumexp((1, 2)))
    assert torch.allclose(layer.class_posterior(x), posterior.sum(2))
    assert torch.allclose(layer.denoise(x), torch.einsum("nkl,kld->nd", posterior, centres))
    assert torch.allclose(layer.align(x), torch.einsum("nkl,nld->nd", posterior, back))


def test_a_mixture_from_a_result_labels_as_the_result_does():
    rows = 1e3 + mra.simulate(torch.randn(2, 24), 2000, 0.7).observations
    result = mra.recover(rows, 2)
    assert torch.allclose(
        nn.Mixture.from_result(result).class_posterior(rows),
        result.assign(rows).probabilities,
        atol=0.02,
    )


def test_recover_finds_the_signals_in_canonical_form():
    signals = torch.randn(2, 20)
    found = nn.Recover(20, 2)(mra.simulate(signals, 20_000, 0.5, [1, 3]).observations)
    assert error(found.signals, signals) < 0.03
    assert found.weights.tolist() == pytest.approx([0.75, 0.25], abs=0.02)
    assert found.signals.argmax(1).tolist() == [10, 10]


def test_the_loss_is_blind_to_class_order():
    target = torch.randn(4, 3, 11)
    estimate = target + 0.1 * torch.randn(4, 3, 11)
    assert torch.allclose(
        nn.RhoLoss()(estimate.flip(1).roll(4, 2), target), (estimate - target).square().sum() / 4
    )


def test_invariants_beat_raw_rows():
    found = runpy.run_path(ROOT / "examples/classify.py")["main"](
        d=40, classes=6, n=400, sigma=0.7, steps=120
    )
    assert found["invariants"] > 0.9 > found["raw rows"] + 0.2


def test_a_gain_is_learnt_through_recover():
    found = runpy.run_path(ROOT / "examples/learn_gain.py")["main"](d=10, n=400, steps=40)
    assert found["error after"] < found["error before"] / 2


@pytest.mark.parametrize("page", ["README.md", "docs/layers.md", "docs/methods.md"])
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_without_matching_the_loss_compares_row_by_row():
    rows = torch.randn(4, 11)
    assert nn.RhoLoss()(rows, rows.flip(0)) == 0
    each = nn.RhoLoss(matching=False, reduction="none")(rows.roll(3, 1), rows.flip(0))
    assert torch.allclose(each, mra.rho(rows, rows.flip(0)).square())


def test_the_selection_is_linear_in_the_channels_and_ties_them_all():
    sizes = [nn.Invariants(64, channels, selective=True).output_size for channels in (16, 32)]
    assert sizes[1] == 2 * sizes[0] < 12 * 32 * 64
    # Near x, no other row has its features.
    layer, x = nn.Invariants(7, 9, selective=True, normalize=False), torch.randn(9, 7).double()
    assert torch.linalg.matrix_rank(torch.func.jacrev(layer)(x).flatten(1)) == 63
    assert not torch.allclose(layer(torch.cat([x[:4], x[4:].roll(1, 1)])), layer(x), atol=0.01)
