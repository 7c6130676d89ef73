"""Class averages in the full basis, from posteriors that were computed in the compressed one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from mra_torch.assignment import scorer
from mra_torch.basis.base import FAULTS
from mra_torch.basis.pixels import PixelBasis, levelled, resample, translate
from mra_torch.data.rows import Shard
from mra_torch.estimation.likelihood import Likelihood
from mra_torch.estimation.model import Model, power
from mra_torch.images.bessel import FourierBessel, fourier_bessel


class Sums(NamedTuple):
    """Over images."""

    aligned: Tensor  # (K, Q, M): coefficients turned back, times each image's pull on the class
    pull: Tensor  # (K,)
    mass: Tensor  # (K,): the posterior
    power: Tensor  # (Q, M)

    @property
    def averages(self) -> Tensor:
        return self.aligned / self.pull.clamp_min(1e-9)[:, None, None]

    @property
    def noise(self) -> Tensor:
        """The residual variance of each coefficient."""
        explained = (power(self.averages) * self.pull[:, None, None]).sum(0)
        return (self.power - explained).clamp_min(1e-9 * self.power) / (
            self.pull.sum() - len(self.pull)
        ).clamp_min(1)


def fine_likelihood(model: Model, basis: FourierBessel) -> Likelihood:
    """With enough angles to turn the basis's highest frequency."""
    points = max(model.points or 0, -(-2 * basis.shape[1] // 64) * 64)
    return Likelihood(model.but(points=points))


def class_sums(
    pairs: Iterable[tuple[Tensor, Tensor]], likelihood: Likelihood, basis: FourierBessel
) -> Sums:
    """From the compressed and the full coefficients of chunks of images."""
    model, frequencies = likelihood.model, basis.shape[1]
    aligned, squares = (
        model.signals.new_zeros((len(model), *basis.shape)),
        model.noise.new_zeros(basis.shape),
    )
    pull, mass = model.noise.new_zeros((2, len(model)))
    for compressed, full in pairs:
        turns = []
        for rows in likelihood.chunks([compressed]):
            posterior = likelihood.posterior(rows)
            turns.append(
                torch.fft.rfft(posterior.pull)[..., :frequencies].conj()
                / posterior.total[:, None, None]
            )
            mass += (posterior.odds.sum(2) / posterior.total[:, None]).sum(0)
        if turns:
            harmonics = torch.cat(turns).to(full.dtype)
            aligned += (
                harmonics.permute(2, 1, 0).contiguous() @ full.permute(2, 0, 1).contiguous()
            ).permute(1, 2, 0)
            pull += harmonics[..., 0].real.sum(0)
            squares += (harmonics[..., 0].real.sum(1) @ power(full).flatten(1)).view_as(squares)
    return Sums(aligned, pull, mass, squares)


def detail_sums(
    shard: Shard, pixels: PixelBasis, model: Model, detail: int
) -> tuple[Sums, Tensor, Tensor]:
    """One pass over all images: their `Sums`, the count of each fault, and their backgrounds' sum."""
    basis = fourier_bessel(detail, model.device)
    likelihood = fine_likelihood(model, basis)
    counts = torch.zeros(1 + len(FAULTS), dtype=torch.int64, device=model.device)
    background = model.noise.new_zeros(())

    def pairs() -> Iterable[tuple[Tensor, Tensor]]:
        for chunk in shard.chunks():
            images, faults = pixels.prepare(chunk)
            counts.add_(torch.bincount(faults, minlength=len(counts)))
            if not len(images := images[faults == 0]):
                continue
            background.add_(levelled(chunk)[1][faults == 0].double().sum())
            compressed, offsets = pixels.centred(resample(images, pixels.size), scorer(model))
            images = resample(images, detail)
            if pixels.finder is not None:
                images = translate(images, offsets * (-detail / pixels.size))
            yield compressed, basis(images)

    return class_sums(pairs(), likelihood, basis), counts, background


def shrunk(sums: Sums, basis: FourierBessel, classes: int) -> tuple[Tensor, Tensor]:
    """Wiener-filtered averages ``(K, Q, M)``, and the variance of each coefficient.

    The signal's power at a coefficient is judged from its neighbours, in its own class and in all.
    """
    averages, present = sums.averages[:classes], (basis.zeros > 0).double()
    pull = sums.pull[:classes, None, None].clamp_min(1e-9)
    variance = sums.noise / pull + 1e-300
    excess = (power(averages) - variance) * present

    def smooth(values: Tensor, rows: int, columns: int) -> Tensor:
        window: dict[str, Any] = {
            "kernel_size": (rows, columns),
            "stride": 1,
            "padding": (rows // 2, columns // 2),
        }
        return avg_pool2d(values, **window) / avg_pool2d(present[None], **window).clamp_min(1e-9)

    shared = smooth((excess * pull).sum(0, True) / pull.sum(), 1, 3)
    signal = (
        (shared + smooth(excess, 3, 3).minimum(4 * shared.clamp_min(0) + excess.clamp_min(0))) / 2
    ).clamp_min(0)
    signal = signal.maximum(excess - 8 * variance)
    gain = signal / (signal + variance) * present
    return averages * gain, variance * gain
