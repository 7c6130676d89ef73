"""Class averages in the full basis: an M step from zero, with the posteriors of the compressed one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from mra_torch.assumptions.shifts import FractionalShifts
from mra_torch.basis.base import FAULTS
from mra_torch.basis.pixels import PixelBasis, levelled
from mra_torch.core.tensors import power
from mra_torch.data.shard import Shard
from mra_torch.images.bessel import FourierBessel, fourier_bessel
from mra_torch.images.geometry import resample, translate
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.likelihood.em import CLASS_PSEUDOCOUNT
from mra_torch.model import Batch, Model, Noise, Statistics
from mra_torch.results.assignment import scorer


class Averages(NamedTuple):
    coefficients: Tensor  # (K, Q, M)
    weights: Tensor  # (K,)
    noise: Tensor  # (Q, M): the residual variance of each coefficient
    variance: Tensor  # (K, Q, M): that of each average

    @classmethod
    def of(cls, stats: Statistics) -> "Averages":
        mass, raw = stats.curvature.clamp_min(1e-9), stats.residual_power
        counts = stats.responsibilities.sum(1) + CLASS_PSEUDOCOUNT
        left = stats.moved(stats.residual / mass).residual_power.maximum(1e-9 * raw)
        noise = left / (stats.gain_moments[0] - len(mass)).clamp_min(1)
        return cls(stats.residual / mass, counts / counts.sum(), noise, noise / mass + 1e-300)


def full_statistics(
    pairs: Iterable[tuple[Batch, Batch]], model: Model, basis: FourierBessel
) -> Statistics:
    """About zero, from the compressed and the full coefficients of chunks of images."""
    # Enough angles to turn the basis's highest frequency.
    points = max(model.group.size, -(-2 * basis.shape[1] // 64) * 64)
    compressed = Likelihood(replace(model, group=FractionalShifts(model.d, points)))
    zeros, dof = model.signals.new_zeros((len(model), *basis.shape)), basis.dof.to(model.weights)
    group = FractionalShifts(2 * basis.shape[1] - 1, points)
    origin = Model(zeros, model.weights, group, Noise(torch.ones_like(dof), dof))
    full = Likelihood(origin, compressed.dtype)
    size = compressed.chunk_size
    return full.summed(
        (full.project(whole), compressed.e_step(compressed.terms(compressed.project(short))))
        for pair in pairs
        for short, whole in zip(*(x.split(size) for x in pair), strict=True)
    )


def detail_statistics(
    shard: Shard, pixels: PixelBasis, model: Model, detail: int
) -> tuple[Statistics, Tensor, Tensor]:
    """One pass over all images: their statistics, each fault's count, and their backgrounds' sum."""
    basis, score = fourier_bessel(detail, model.device), scorer(model)
    counts = torch.zeros(1 + len(FAULTS), dtype=torch.int64, device=model.device)
    background = model.weights.new_zeros(())

    def pairs() -> Iterator[tuple[Batch, Batch]]:
        for chunk in shard.chunks():
            images, faults = pixels.prepare(chunk)
            counts.add_(torch.bincount(faults, minlength=len(counts)))
            if not len(images := images[faults == 0]):
                continue
            background.add_(levelled(chunk)[1][faults == 0].double().sum())
            compressed, offsets = pixels.centred(resample(images, pixels.size), score)
            images = resample(images, detail)
            if pixels.finder is not None:
                images = translate(images, offsets * (-detail / pixels.size))
            yield compressed, Batch(basis(images))

    return full_statistics(pairs(), model, basis), counts, background


def wiener_gain(averages: Tensor, variance: Tensor, mass: Tensor, basis: FourierBessel) -> Tensor:
    """``(K, Q, M)``: the share of each coefficient's power that is signal.

    That is judged from its neighbours, in its own class and in all. The factors are tuned.
    """
    present = (basis.zeros > 0).double()
    excess = (power(averages) - variance) * present

    def smooth(values: Tensor, rows: int) -> Tensor:
        window: dict[str, Any] = {"kernel_size": (rows, 3), "stride": 1, "padding": (rows // 2, 1)}
        return avg_pool2d(values, **window) / avg_pool2d(present[None], **window).clamp_min(1e-9)

    shared = smooth((excess * mass).sum(0, True) / mass.sum(0).clamp_min(1e-9), 1)
    own = smooth(excess, 3).minimum(4 * shared.clamp_min(0) + excess.clamp_min(0))
    signal = ((shared + own) / 2).clamp_min(0).maximum(excess - 8 * variance)
    return signal / (signal + variance) * present
