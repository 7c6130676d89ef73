"""One likelihood for every model, written in samples with dense matrices, in float64."""

import math
from dataclasses import dataclass, replace

import torch
from torch.fft import irfft, rfft
from torch.nn.functional import pad

from mra_torch.assumptions.autoregression import AutoregressiveNoise
from mra_torch.assumptions.channel_noise import PrincipalChannels
from mra_torch.assumptions.edges import OpenEdges
from mra_torch.assumptions.gain import NormalGain
from mra_torch.assumptions.noise import ColouredNoise
from mra_torch.assumptions.reflections import Reflected
from mra_torch.assumptions.row_noise import StudentNoise
from mra_torch.assumptions.shift_distribution import LearnedDistribution
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.model import CTF, Batch, Mask, Model, Noise, Operator, Shifts
from mra_torch.model.fractional import FractionalShifts


def filtered(samples, gain):
    return irfft(rfft(samples) * gain, n=samples.shape[-1])


def orbit(model):
    """``(K M, G, C, d)``: each variant of each signal at each shift, over the signals' length."""
    shifts = torch.arange(model.group.size).double() * model.d / model.group.size
    turns = (-2j * math.pi / model.d * shifts[:, None] * torch.arange(model.d // 2 + 1)).exp()
    shifted = irfft(model.signals[:, None] * turns[:, None], n=model.d, norm="ortho")
    mirror = (model.row_length - 1 - torch.arange(model.d)) % model.d
    variants = [
        (shifted[..., mirror][:, -torch.arange(len(shifts))] if mirrored else shifted)
        * (1 - 2 * negated)
        for mirrored, negated in model.reflections.elements
    ]
    return torch.stack(variants, 1).flatten(0, 1)


def log_prior(model):
    size, d = model.group.size, model.d
    shares = (model.weights[:, None] / size).expand(-1, size)
    if isinstance(model.shift_distribution, LearnedDistribution):
        nearest = [(2 * j * d + size) // (2 * size) % d for j in range(size)]
        shared = torch.tensor([nearest.count(sample) for sample in nearest])
        shares = (
            model.weights[:, None] * model.shift_distribution.probabilities[:, nearest] / shared
        )
    if isinstance(model.reflections, Reflected):
        elements, sides = model.reflections.elements, model.reflections.probabilities.flatten(1)
        shares = [
            shares[:, -torch.arange(size)] if mirrored else shares for mirrored, _ in elements
        ]
        shares = (torch.stack(shares, 1) * sides[..., None]).flatten(0, 1)
    return shares.log()


def innovations(variance, present, memory):
    """``(d, d)``: each sample that is present, less its regression on the run before it."""
    d = len(present)
    lags, matrix = irfft(variance, n=d), variance.new_zeros((d, d))
    for t in present.nonzero()[:, 0].tolist():
        run = [t]
        while len(run) <= min(memory, (d - 1) // 2) and present[t - len(run)]:
            run.append(t - len(run))
        precision = lags[(torch.tensor(run)[:, None] - torch.tensor(run)).abs()].inverse()
        matrix[t, run] = precision[0] / precision[0, 0].sqrt()
    return matrix


def whitening(model, present):
    """For one row: a matrix for each channel, the row's degrees of freedom, and its log volume."""
    (variance, dof), d = (model.noise.variance, model.noise.dof), model.d
    if present is None:
        matrices = filtered(torch.eye(d).double(), ((dof > 0) / variance.sqrt())[:, None])
        return matrices, dof.sum(), (dof * variance.log()).sum()
    matrices, size, volume = [], present.sum().double(), 0
    for spectrum, shown, baseline in zip(variance, present, dof[:, 0] == 0, strict=True):
        spectrum = torch.cat([spectrum[1:2], spectrum[1:]]) if baseline else spectrum
        matrix = innovations(spectrum, shown, model.noise.memory)
        volume = volume - 2 * matrix.diagonal()[shown].log().sum()
        if baseline and shown.any():  # Integrated out under a flat prior.
            constant = matrix.sum(1, True)
            length = constant.square().sum()
            matrix = matrix - constant @ constant.T @ matrix / length
            size, volume = size - 1, volume + (length / shown.sum()).log()
        matrices.append(matrix)
    return torch.stack(matrices), size, volume


def log_joint(model, batch):
    """``(n, K M, G)``."""
    rows, operator = irfft(batch.coefficients, n=model.row_length, norm="ortho"), batch.operator
    centres = orbit(model).expand(len(rows), -1, -1, -1, -1)
    if isinstance(operator, CTF):
        centres = filtered(centres, operator.values[:, None, None])
    present = operator.present if isinstance(operator, Mask) else torch.ones_like(rows).bool()
    if isinstance(model.channel_noise, PrincipalChannels):
        rows, present = model.channel_noise.rotation @ rows, present.all(1, True).expand_as(present)
    rows, present = (pad(x, (0, model.d - model.row_length)) for x in (rows, present))
    masked = isinstance(operator, Mask) or model.row_length < model.d
    found = zip(*(whitening(model, x if masked else None) for x in present), strict=True)
    matrices, size, volume = map(torch.stack, found)
    rows = torch.einsum("ncst,nct->ncs", matrices, rows).flatten(1)[:, None, None]
    centres = torch.einsum("ncst,nkgct->nkgcs", matrices, centres).flatten(3)
    size = size[:, None, None]

    # A normal gain adds the signal's own direction to the covariance.
    spread = model.gain.variance if isinstance(model.gain, NormalGain) else 0
    covariance = torch.eye(rows.shape[-1]) + spread * centres[..., None] * centres[..., None, :]
    residual = rows - centres
    distance = (residual * torch.linalg.solve(covariance, residual[..., None])[..., 0]).sum(-1)
    density = -(distance + size * math.log(2 * math.pi)) / 2
    if isinstance(model.row_noise, StudentNoise):
        nu = model.row_noise.nu
        constant = (
            ((nu + size) / 2).lgamma() - math.lgamma(nu / 2) - size / 2 * math.log(nu * math.pi)
        )
        density = constant - (nu + size) / 2 * (distance / nu).log1p()
    return density - (covariance.logdet() + volume[:, None, None]) / 2 + log_prior(model)


def log_likelihood(model, batch):
    return log_joint(model, batch).logsumexp((1, 2))


FEATURES = ("fractional", "learned", "coloured", "student", "gain", "baseline")
FOR_ROWS = ("mirror", "sign", "open", "correlated")  # None of these goes with a CTF.


@dataclass
class Case:
    """A model of two classes with some of ``FEATURES``, and rows drawn from it in samples."""

    d: int
    features: frozenset = frozenset()
    operator: str = "identity"
    channels: int = 2

    def model(self):
        torch.manual_seed(self.d)
        d = (self.d + 2) | 1 if "open" in self.features else self.d
        shape = self.channels, d // 2 + 1
        dof = degrees_of_freedom(d, torch.device("cpu")).expand(shape)
        noise = ColouredNoise(0.1 + 0.3 * torch.rand(shape).double(), dof)
        masked = self.operator == "mask" or "open" in self.features
        noise = AutoregressiveNoise.like(noise) if masked else noise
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
        if {"mirror", "sign"} & self.features:
            shares = (
                0.5
                + torch.rand(2, *(1 + (x in self.features) for x in ("mirror", "sign"))).double()
            )
            model = replace(model, reflections=Reflected(shares / shares.sum((1, 2), True)))
        model = replace(model, edges=OpenEdges(self.d)) if "open" in self.features else model
        if "correlated" in self.features:
            rotation = torch.linalg.qr(torch.randn(self.channels, self.channels).double())[0]
            model = replace(model, channel_noise=PrincipalChannels(rotation))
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
        rows = rows[..., : self.d]
        rows = model.channel_noise.rotation.T @ rows if "correlated" in self.features else rows
        if self.operator == "mask":
            operator = Mask(torch.rand_like(rows) > 0.25)
        return Batch(rfft(rows, norm="ortho"), operator)
