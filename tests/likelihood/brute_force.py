"""One likelihood for every model, written in samples with dense matrices, in float64."""

import math
from dataclasses import dataclass, replace

import torch
from torch.fft import irfft, rfft

from mra_torch.assumptions.gain import NormalGain
from mra_torch.assumptions.noise import ColouredNoise
from mra_torch.assumptions.row_noise import StudentNoise
from mra_torch.assumptions.shift_distribution import LearnedDistribution
from mra_torch.assumptions.shifts import FractionalShifts
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.model import Batch, Model, Noise, Shifts
from mra_torch.model.operator import CTF, Mask, Operator


def filtered(samples, gain):
    return irfft(rfft(samples) * gain, n=samples.shape[-1])


def orbit(model):
    """``(K, G, C, d)``: each signal at each shift."""
    shifts = torch.arange(model.group.size).double() * model.d / model.group.size
    turns = (-2j * math.pi / model.d * shifts[:, None] * torch.arange(model.d // 2 + 1)).exp()
    return irfft(model.signals[:, None] * turns[:, None], n=model.d, norm="ortho")


def log_prior(model):
    size, d = model.group.size, model.d
    if not isinstance(model.shift_distribution, LearnedDistribution):
        return (model.weights[:, None] / size).log().expand(-1, size)
    nearest = [(2 * j * d + size) // (2 * size) % d for j in range(size)]
    shared = torch.tensor([nearest.count(sample) for sample in nearest])
    return (
        model.weights[:, None] * model.shift_distribution.probabilities[:, nearest] / shared
    ).log()


def log_joint(model, batch):
    """``(n, K, G)``."""
    rows, centres = irfft(batch.coefficients, n=model.d, norm="ortho"), orbit(model)[None]
    operator, (variance, dof) = batch.operator, (model.noise.variance, model.noise.dof)
    if isinstance(operator, CTF):
        centres = filtered(centres, operator.values[:, None, None])
    present = operator.present if isinstance(operator, Mask) else torch.ones_like(rows)
    whiten = lambda x: filtered(x, (dof > 0) / variance.sqrt())  # noqa: E731
    rows = (whiten(rows) * present).flatten(1)[:, None, None]
    centres = (whiten(centres) * present[:, None, None]).flatten(3)
    shown = present.mean(2)
    size = (shown @ dof.sum(1))[:, None, None]

    # A normal gain adds the signal's own direction to the covariance.
    spread = model.gain.variance if isinstance(model.gain, NormalGain) else 0
    covariance = torch.eye(rows.shape[-1]) + spread * centres[..., None] * centres[..., None, :]
    residual = rows - centres
    distance = (residual * torch.linalg.solve(covariance, residual[..., None])[..., 0]).sum(-1)
    volume = covariance.logdet() + (shown @ (dof * variance.log()).sum(1))[:, None, None]
    density = -(distance + size * math.log(2 * math.pi)) / 2
    if isinstance(model.row_noise, StudentNoise):
        nu = model.row_noise.nu
        constant = (
            ((nu + size) / 2).lgamma() - math.lgamma(nu / 2) - size / 2 * math.log(nu * math.pi)
        )
        density = constant - (nu + size) / 2 * (distance / nu).log1p()
    return density - volume / 2 + log_prior(model)


def log_likelihood(model, batch):
    return log_joint(model, batch).logsumexp((1, 2))


FEATURES = ("fractional", "learned", "coloured", "student", "gain", "baseline")


@dataclass
class Case:
    """A model of two classes with some of ``FEATURES``, and rows drawn from it in samples."""

    d: int
    features: frozenset = frozenset()
    operator: str = "identity"
    channels: int = 2

    def model(self):
        torch.manual_seed(self.d)
        d, shape = self.d, (self.channels, self.d // 2 + 1)
        dof = degrees_of_freedom(d, torch.device("cpu")).expand(shape)
        noise = ColouredNoise(0.1 + 0.3 * torch.rand(shape).double(), dof)
        noise = noise if "coloured" in self.features else Noise.like(noise)
        signals = rfft(torch.randn(2, self.channels, d).double(), norm="ortho")
        model = Model(signals, torch.tensor([3, 2]).double() / 5, Shifts(d), noise)
        if "fractional" in self.features:
            model = replace(model, group=FractionalShifts(d, 2 * d + 1 - d % 2 * 4))
            model = model.shifted(torch.tensor([0.3, 0.1]))
        if "learned" in self.features:
            distribution = LearnedDistribution(torch.randn(2, d).double().softmax(1))
            model = replace(model, shift_distribution=distribution)
        model = replace(model, row_noise=StudentNoise(5.0)) if "student" in self.features else model
        model = replace(model, gain=NormalGain(0.1)) if "gain" in self.features else model
        return model.with_means("baseline" not in self.features)

    def batch(self, model, n):
        clean = orbit(model).flatten(0, 1)[log_prior(model).exp().flatten().multinomial(n, True)]
        level = torch.ones(n, 1, 1)
        if "student" in self.features:
            level = torch.distributions.Gamma(2.5, 2.5).sample(level.shape).rsqrt()
        if "gain" in self.features:
            clean = clean * (1 + 0.1**0.5 * level * torch.randn(n, 1, 1))
        operator = Operator()
        if self.operator == "ctf":
            phase = 6 * torch.rand(n, 1, 1).double() * torch.linspace(0, 1, self.d // 2 + 1) ** 2
            operator = CTF((phase + 0.5).sin().expand(-1, self.channels, -1))
            clean = filtered(clean, operator.values)
        rows = clean + level * filtered(torch.randn_like(clean), model.noise.variance.sqrt())
        if self.operator == "mask":
            operator = Mask((torch.rand_like(rows) > 0.25).double())
        return Batch(rfft(rows, norm="ortho"), operator)
