"""The last pass: every particle, aligned as the classes' band says, and averaged in full detail."""

from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.basis.base import FAULTS
from mra_torch.basis.disc import DiscBasis
from mra_torch.basis.offsets import THOROUGH, Effort
from mra_torch.core.fourier import harmonics
from mra_torch.core.tensors import power
from mra_torch.data.shard import Shard
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.model import Model
from mra_torch.particles.sample import chunk_size


class Sums(NamedTuple):
    """Over the particles, in the full basis. A first axis of 2 holds the odd and the even ones."""

    aligned: Tensor  # (2, K, Q, M): Σ p a g⁻¹ Aᵀ y
    mass: Tensor  # (2, K, Q, M): Σ p a² AᵀA
    rings: Tensor | None  # (K, R): the same of both halves by ring, if there are CTFs
    sharpness: Tensor  # (K, M): Σ p a², less what is lost where the class or the angle is in doubt
    squares: Tensor  # (Q, M): Σ |y|²
    totals: Tensor  # (K,): Σ p a²
    gains: Tensor  # (2, K): Σ p a, and Σ p, under the weights of the noise's levels
    counts: Tensor  # (K,): Σ p
    labelled: Tensor  # (K,): the particles for which each class is the likeliest
    evidence: Tensor  # (2,): the log likelihood, and the Σ |y|² / variance of the classes' band
    faults: Tensor  # how many particles have each code
    background: Tensor  # (2,): its sum, in which loud images count less, and that of the weights
    blur: Tensor  # the variances of the offsets


def summed(
    shard: Shard,
    basis: DiscBasis,
    full: DiscBasis,
    model: Model,
    efforts: tuple[Effort, ...] = THOROUGH,
) -> Sums:
    on, zeros = full.disc(model.device), model.weights.new_zeros
    shape = (2, len(model), *on.cycles.shape)
    sums = Sums(
        aligned=zeros(shape, dtype=torch.complex128),
        mass=zeros(shape),
        rings=None if basis.rings is None else zeros((len(model), full.size // 2 + 1)),
        sharpness=zeros((len(model), shape[-1])),
        squares=zeros(shape[2:]),
        totals=zeros(len(model)),
        gains=zeros((2, len(model))),
        counts=zeros(len(model)),
        labelled=zeros(len(model)),
        evidence=zeros(2),
        faults=zeros(1 + len(FAULTS)),
        background=zeros(2),
        blur=zeros(()),
    )
    likelihood, locate = Likelihood(model, whole=True), basis.locator(model, efforts)
    for picks in shard.picks(max(chunk_size(shard), 256)):
        spectra, energy, background = basis.prepared(picks, full.size)
        faults = basis.faults(energy, 0.0)
        sums.faults.index_add_(0, faults, zeros(len(faults)) + 1)
        usable, (offsets, _, blur) = (faults == 0).float(), locate(spectra)
        sums.blur.add_(blur @ usable)
        quiet = (1 / (1 + energy.double())).where(faults == 0, 0)
        sums.background.add_(
            torch.stack([background.where(faults == 0, 0).double() @ quiet, quiet.sum()])
        )
        terms = likelihood.terms(likelihood.project(basis.batch(spectra, offsets)))
        posterior = likelihood.e_step(terms)
        rows, gram = on.coefficients(spectra, offsets), on.gram(spectra.rings)
        first = posterior.first.float() * usable[:, None, None]
        second = posterior.second.sum(2).float() * usable[:, None]
        grams = gram.expand(len(rows), -1, -1)
        for half in (0, 1):
            part = slice(half, None, 2)
            if len(rows[part]):
                sums.aligned[half] += model.group.back_project(rows[part], first[part], False)[0]
                sums.mass[half] += torch.tensordot(second[part].T, grams[part], 1)
        if sums.rings is not None and spectra.rings is not None:
            sums.rings.add_(second.T @ spectra.rings)
        weights = usable / posterior.precision.float()
        sums.sharpness.add_((power(harmonics(first, shape[-1])) * weights[:, None, None]).sum(0))
        sums.squares.add_(torch.tensordot(posterior.precision.float(), power(rows) / gram, 1))
        sums.totals.add_(second.sum(0))
        levels = posterior.responsibilities.sum(2).float().T @ (
            usable * posterior.precision.float()
        )
        sums.gains.add_(torch.stack([first.sum((0, 2)), levels]))
        sums.labelled.index_add_(0, posterior.responsibilities.sum(2).argmax(1), usable.double())
        sums.counts.add_(usable @ posterior.responsibilities.sum(2).float())
        sums.evidence.add_(
            torch.stack([posterior.log_likelihood, terms.norm.double()]) @ usable.double()
        )
    return sums
