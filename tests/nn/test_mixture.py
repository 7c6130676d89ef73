"""`Mixture` in any units, with gaps, and with the model's other parts."""

import math
import pickle

import pytest
import torch
from torch.distributions import MultivariateNormal, StudentT

import mra_torch as mra
from mra_torch import nn

PARTS = {
    "noise": "coloured",
    "shift_distribution": "learned",
    "row_noise": "varying",
    "baseline": "per_row",
    "gain": "signed",
    "mirror": "together",
    "channel_noise": "correlated",
}


def trained(layer, rows, mask=None, steps=150):
    optimiser = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(steps):
        optimiser.zero_grad()
        (-layer(rows, mask).mean()).backward()
        optimiser.step()
    return layer


def shaken(layer):
    for parameter in layer.double().parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return layer


@pytest.mark.parametrize(("scale", "level"), [(1, 0), (10, 5), (1e-9, 0), (1e7, -3e9)])
def test_a_layer_from_a_batch_trains_in_any_units(scale, level):
    signals = torch.randn(2, 20)
    rows = mra.simulate(signals, 1000, 0.5).observations * scale + level
    layer = trained(nn.Mixture.from_batch(rows[:100], 2), rows)
    assert mra.match((layer.signals - level) / scale, signals).error < 0.05
    assert layer.sigma.item() == pytest.approx(0.5 * scale, rel=0.05)
    plain = nn.Mixture(20, 2)
    plain.load_state_dict(layer.state_dict())
    for other in (plain, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(rows), layer(rows))


@pytest.mark.parametrize("length", [6, 9, 10])
def test_gaps_windows_gains_and_reflections_against_their_densities(length):
    options = {"gain": "signed", "mirror": "together", "shift_distribution": "learned"}
    layer = shaken(nn.Mixture(6, 2, length=length, **options))
    row, mask = torch.randn(6).double(), torch.tensor([1, 1, 0, 1, 0, 1]).bool()
    shares = layer.parts.reflection_logits.flatten(1).log_softmax(1).view(2, 2, 2)
    shifts, joint, means = layer.parts.shift_logits.log_softmax(1), [], []
    for k, step, mirrored, negated in torch.cartesian_prod(*map(torch.arange, (2, length, 2, 2))):
        mean = layer.signals[k].roll(int(step))[:6] * (1 - 2 * negated)
        mean = mean.flip(0) if mirrored else mean
        along = layer.parts.log_gain_variance.exp() * mean[:, None] * mean[mask]
        covariance = layer.sigma**2 * torch.eye(4) + along[mask]
        density = MultivariateNormal(mean[mask], covariance).log_prob(row[mask])
        joint.append(
            density + layer.weights[k].log() + shifts[k, step] + shares[k, mirrored, negated]
        )
        means.append(mean + along @ torch.linalg.solve(covariance, (row - mean)[mask]))
    joint, row = torch.stack(joint), row.where(mask, math.nan)
    assert torch.allclose(layer(row, mask), joint.logsumexp(0))
    assert torch.allclose(layer.denoise(row, mask), joint.softmax(0) @ torch.stack(means))


def test_shared_noise_and_noise_levels_against_their_densities():
    layer, rows = (
        shaken(nn.Mixture(5, 1, 3, channel_noise="correlated")),
        torch.randn(4, 3, 5).double(),
    )
    root = layer.sigma[:, None] * (torch.eye(3) - layer.parts.channel_mixing.tril(-1)).inverse()
    centres = torch.stack([layer.signals[0].roll(i, 1).T for i in range(5)])
    joint = MultivariateNormal(centres, scale_tril=root).log_prob(rows.mT[:, None]).sum(2)
    assert torch.allclose(layer(rows), joint.logsumexp(1) - math.log(5))

    layer, mask = shaken(nn.Mixture(5, 1, row_noise="varying")), torch.arange(5) == 0
    joint = StudentT(layer.parts.log_nu.exp(), layer.signals[0], layer.sigma).log_prob(
        rows[:, 0, :1]
    )
    assert torch.allclose(layer(rows[:, 0], mask), joint.logsumexp(1) - math.log(5))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", [PARTS, *({x: y} for x, y in PARTS.items())], ids=str)
def test_every_part_has_right_gradients_and_follows_the_units(options, masked):
    layer, rows = (
        shaken(nn.Mixture(8, 2, 2, oversample=2, **options)),
        torch.randn(3, 2, 8).double(),
    )
    mask, names = torch.rand(3, 2, 8) < 0.8 if masked else None, dict(layer.named_parameters())

    def value(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), (x, mask))

    assert torch.autograd.gradcheck(value, (rows.requires_grad_(), *names.values()), fast_mode=True)
    before = layer.class_posterior(rows, mask)
    layer.signals.data *= 7
    layer.log_sigma.data += math.log(7)
    assert torch.allclose(layer.class_posterior(7 * rows, mask), before)


def test_training_through_gaps_baselines_and_reversals():
    signal = torch.randn(1, 24)
    rows = mra.simulate(signal, 600, 0.4, gaps=0.3, mirrored=0.3, baseline=5).observations
    layer = nn.Mixture.from_batch(rows, 1, mirror="together", baseline="per_row")
    found = trained(layer, rows, ~rows.isnan()).signals.detach()
    found, signal = found - found.mean(), signal - signal.mean()
    assert min(mra.match(x, signal).error for x in (found, found.flip(1))) < 0.06
    aligned = layer.align(rows, ~rows.isnan())
    assert (aligned - aligned.mean(1, True) - found).std() < 0.4


def test_wrong_options_and_masks_are_named():
    with pytest.raises(mra.InputError, match=r"gain=equal\|varying.*outliers='samples'"):
        nn.Mixture(6, 2, outliers="samples")
    with pytest.raises(mra.InputError, match="boolean mask"):
        nn.Mixture(6, 2)(torch.randn(3, 6), torch.ones(3, 6))
