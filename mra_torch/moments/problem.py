"""Least squares between a mixture's invariants and those of the data.

Everything is divided by the data's power spectrum, which makes each residual's sampling variance
about equal. The unknowns of a batch of starts are the rows of one real matrix: each signal's Hartley
transform (the real plus the imaginary part of its spectrum), the logits of the weights, and the
noise's coordinates. Each invariant has few factors, so the normal matrix is assembled sparsely.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mra_torch.invariants.corrections import debias, terms
from mra_torch.invariants.products import products
from mra_torch.invariants.tables import Table

PAIR_VALUES = 1 << 22  # held at once while the normal matrix is assembled


class Indices(NamedTuple):
    """A table's arrays on a device."""

    factors: Tensor  # (E, r)
    others: Tensor  # (E r, r − 1): for each factor, the rest of its invariant
    negated: Tensor  # (D,)
    weight: Tensor  # (E,): multiplicity over r!
    survival: Tensor
    means: Tensor  # (E,): how many factors are at frequency 0


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # A later caller may need gradients.
def indices(table: Table, device: torch.device) -> Indices:
    index = table.index
    others = np.stack([np.delete(index, a, 1) for a in range(table.order)], 1)
    factorial = np.array([math.inf] + [math.factorial(r) for r in range(1, table.order + 1)])
    weight = table.multiplicity / factorial[table.orders]
    means, others = (index < table.channels).sum(1), others.reshape(-1, table.order - 1)
    arrays = index, others, table.negated[:-1], weight, table.survival, means
    return Indices(*(torch.as_tensor(array, device=device) for array in arrays))


@dataclass(frozen=True)
class MomentProblem:
    """With E invariants, D = C d coefficients, K classes and N noise coordinates."""

    table: Table
    num_classes: int
    moments: Tensor  # (E,): of the whitened data, noise included
    root_weights: Tensor  # (E,): what each residual is multiplied by
    survival: Tensor  # (E,): the share of each invariant that the shifts leave
    noise: Tensor  # (D,): the part of the noise variance that is known
    noise_basis: Tensor  # (D, N): the part that is fitted

    @cached_property
    def indices(self) -> Indices:
        return indices(self.table, self.moments.device)

    @cached_property
    def sizes(self) -> list[int]:
        return [self.num_classes * self.table.size, self.num_classes, self.noise_basis.shape[1]]

    @cached_property
    def dof(self) -> float:
        """The number of real equations."""
        real = torch.as_tensor(self.table.is_real, device=self.moments.device)
        return float(((self.root_weights > 0) * (2 - real.double())).sum())

    def unpack(self, unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Spectra ``(B, K, D)``, weights ``(B, K)`` and noise variances ``(B, D)``."""
        hartley, logits, noise = unknowns.split(self.sizes, 1)
        hartley = hartley.unflatten(1, (self.num_classes, -1))
        mirror = hartley.index_select(2, self.indices.negated)
        spectra = torch.complex(hartley + mirror, hartley - mirror) / 2
        return spectra, logits.softmax(1), self.noise + noise @ self.noise_basis.T

    def pack(self, spectra: Tensor, weights: Tensor, noise: Tensor) -> Tensor:
        """The inverse of `unpack`, given the noise's coordinates ``(B, N)``."""
        return torch.cat([(spectra.real + spectra.imag).flatten(1), weights.log(), noise], 1)

    def _terms(self, unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Spectra ``(D + 1, B, K)``, weights, each class's invariants, and the debiased data."""
        spectra, weights, noise = self.unpack(unknowns)
        spectra = torch.cat([spectra.permute(2, 0, 1), spectra.new_ones((1, *weights.shape))])
        values = products(spectra, self.indices.factors) * self.survival[:, None, None]
        data = debias(self.moments[:, None].expand(-1, len(noise)), self.table, noise.T)
        return spectra, weights, values, data

    def residuals(self, unknowns: Tensor) -> Tensor:
        """``(E, B)``, weighted."""
        _, weights, values, data = self._terms(unknowns)
        return ((values * weights).sum(2) - data) * self.root_weights[:, None]

    def cost(self, unknowns: Tensor) -> Tensor:
        """``(B,)``; about χ² when the model is right and the noise high."""
        return torch.view_as_real(self.residuals(unknowns)).square().sum((0, 2))

    @cached_property
    def _noise_terms(self) -> tuple[Tensor, ...]:
        """The terms that strike one pair: the derivative of debiasing with respect to the noise."""
        found = terms(self.table, 2, self.moments.device)
        single = found.struck[:, 1] == self.table.size
        basis = self.noise_basis[found.struck[single, 0]]
        return found.target[single], found.source[single], found.sign[single, None], basis[:, None]

    def normal_equations(
        self, unknowns: Tensor, others: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """``JᵀJ (B, P, P)`` and ``Jᵀr (B, P, 1)``, or ``Jᵀ`` times ``others (E, B, R)`` instead."""
        spectra, weights, values, data = self._terms(unknowns)
        (entries, order), size = self.indices.factors.shape, self.table.size
        batch, classes = weights.shape
        mixed = (values * weights).sum(2, True)
        target, source, sign, basis = self._noise_terms
        lower = torch.complex(data.real[source], data.imag[source] * sign)[..., None] * basis
        by_noise = data.new_zeros((entries, batch, self.sizes[2])).index_add_(0, target, lower)
        right = mixed - data[..., None] if others is None else others
        dense = torch.cat([(values - mixed) * weights, by_noise, right], 2)
        dense *= self.root_weights[:, None, None]
        sparse = products(spectra, self.indices.others).view(entries, order, batch, classes)
        sparse *= (self.root_weights * self.survival)[:, None, None, None] * weights

        square = data.new_zeros(((size + 1) ** 2, batch, classes, classes))
        cross = data.new_zeros((size + 1, batch, classes, dense.shape[2]))
        step = max(1, PAIR_VALUES // (order * batch * classes * (order * classes + dense.shape[2])))
        chunks = (x.split(step) for x in (sparse, dense, self.indices.factors))
        for part, columns, index in zip(*chunks, strict=True):
            left = part.conj_physical()[..., None]
            cells = index[:, :, None] * (size + 1) + index[:, None]
            pairs = left[:, :, None] * part[:, None, :, :, None]
            square.index_add_(0, cells.flatten(), pairs.flatten(0, 2))
            cross.index_add_(0, index.flatten(), (left * columns[:, None, :, None]).flatten(0, 1))

        # From coefficients to Hartley's: x[j] = ((1 + i) h[j] + (1 − i) h[−j]) / 2.
        negated = self.indices.negated
        square = square.unflatten(0, (size + 1, size + 1))[:size, :size]
        mirror = square.index_select(1, negated)
        square = square.real + mirror.imag + (mirror.real - square.imag).index_select(0, negated)
        square = square.permute(2, 3, 0, 4, 1).reshape(batch, classes * size, -1) / 2
        cross = (cross.real + cross.imag)[:size] + (cross.real - cross.imag)[negated]
        cross = cross.permute(1, 2, 0, 3).flatten(1, 2) / 2
        columns, own = torch.view_as_real(dense).permute(1, 2, 0, 3).flatten(2), sum(self.sizes[1:])
        corner = columns[:, :own] @ columns.mT
        top, bottom = torch.cat([square, cross], 2), torch.cat([cross[..., :own].mT, corner], 2)
        both = torch.cat([top, bottom], 1)
        return both[..., : sum(self.sizes)], both[..., sum(self.sizes) :]
