"""The one formula behind every invariant: a product of Fourier coefficients.

Coefficients run along the first axis and rows along the others, so that picking a coefficient
copies whole vectors.
"""

import operator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor


@dataclass(frozen=True)
class Planes:
    """Complex numbers as two real tensors, which is what ``torch.compile`` can fuse."""

    real: Tensor
    imag: Tensor

    def __mul__(self, other: Planes) -> Planes:
        return Planes(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def index_select(self, dim: int, index: Tensor) -> Planes:
        return Planes(self.real.index_select(dim, index), self.imag.index_select(dim, index))

    def complex(self) -> Tensor:
        return torch.complex(self.real, self.imag)


def unfold(coefficients: Tensor, d: int) -> Planes:
    """Half spectra ``(..., C, d // 2 + 1)`` as ``(d C + 1, ...)``, numbered as tables do."""
    parts = torch.view_as_real(coefficients).movedim((-1, -2, -3), (0, 1, 2)).contiguous()
    real, imag = parts[0], parts[1]
    mirrored = slice(1, (d + 1) // 2)
    one = torch.ones_like(real[0, :1])
    return Planes(
        torch.cat([real.flatten(0, 1), real[mirrored].flip(0).flatten(0, 1), one]),
        torch.cat([imag.flatten(0, 1), -imag[mirrored].flip(0).flatten(0, 1), 0 * one]),
    )


def products[Complex: (Tensor, Planes)](spectrum: Complex, index: Tensor) -> Complex:
    """For each row of ``index``, the product of the coefficients it names; ``(entries, ...)``."""
    return reduce(operator.mul, [spectrum.index_select(0, column) for column in index.unbind(1)])
