"""A Fourier–Bessel basis on the disc that holds a particle, reached from the images' spectra."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn.functional import one_hot, pad

from mra_torch.core.tensors import map_tensors
from mra_torch.images.bessel import BAND, fourier_bessel
from mra_torch.images.ctf import frequencies
from mra_torch.images.geometry import resample, translation

# The deviation of a function's power about its radial frequency, in cycles per diameter.
RING_WIDTH = 0.45


@dataclass(frozen=True)
class Spectra:
    """Images times their CTFs, which is all that the likelihood needs of them, at an odd size."""

    values: Tensor  # (n, size, size // 2 + 1): orthonormal, about the box's centre
    rings: Tensor | None  # (n, size // 2 + 1): the mean of CTF² on each ring

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Self:
        return map_tensors(lambda x: x[rows], self)

    def cropped(self, size: int) -> Tensor:
        half = size // 2
        return torch.cat(
            [self.values[:, : half + 1, : half + 1], self.values[:, -half:, : half + 1]], 1
        )


def spectra_of(images: Tensor, size: int) -> Tensor:
    """``Spectra.values`` for images without a CTF."""
    cropped = resample(images, size).roll((-(size // 2),) * 2, (1, 2))
    return rfft2(cropped, norm="ortho") * (images.shape[-1] / size)


def ring_numbers(size: int, device: torch.device) -> Tensor:
    """Of each entry of a half spectrum."""
    return (torch.hypot(*frequencies((size, size), device)) * size).round().long()


@lru_cache(maxsize=4)
def ring_means(size: int, device: torch.device) -> Tensor:
    """The matrix from a flattened half spectrum to its mean on each ring."""
    members = one_hot(ring_numbers(size, device).flatten(), size)[:, : size // 2 + 1].float()
    return members / members.sum(0)


@dataclass(frozen=True)
class Disc:
    """Images of ``box`` pixels are Fourier-cropped to ``size``, where the disc is ``width`` wide."""

    box: int
    size: int  # odd
    width: int  # odd
    device: torch.device

    @property
    def bessel(self) -> Any:
        return fourier_bessel(self.width, self.device)

    @property
    def band(self) -> float:
        """The highest frequency, in cycles per box."""
        return BAND * self.size / 2

    @cached_property
    def cycles(self) -> Tensor:
        """``(Q, M)``: each function's radial frequency, in cycles per box."""
        return self.bessel.zeros * (self.size / self.width / math.pi)

    @cached_property
    def _by_ring(self) -> Tensor:
        rings = torch.arange(self.size // 2 + 1, device=self.device)[:, None]
        distances = (rings - self.cycles.flatten()) / (RING_WIDTH * self.size / self.width)
        return ((rings + 0.3).log() - distances.square() / 2).softmax(0).float()

    def gram(self, rings: Tensor | None) -> Tensor:
        """``(n, Q, M)``, or ones: the squared length of each function under each CTF."""
        if rings is None:
            return torch.ones_like(self.cycles)[None]
        values = rings[:, : len(self._by_ring)] @ self._by_ring
        return values.clamp_min_(1e-6).unflatten(1, self.cycles.shape)

    def coefficients(self, spectra: Spectra, offsets: Tensor | None = None) -> Tensor:
        """``(n, Q, M)``, about points that are ``offsets (n, 2)`` of the box's pixels from its centre."""
        corner = spectra.values.real.new_full((1, 2), self.width // 2)
        corner = corner if offsets is None else corner - offsets * (self.size / self.box)
        shape = self.size, self.size
        values = spectra.cropped(self.size) * translation(corner, shape)
        return self.bessel(irfft2(values, s=shape, norm="ortho")[:, : self.width, : self.width])

    def padded(self, windows: Tensor) -> Tensor:
        """Images of the disc's width, in the middle of the cropped box."""
        return pad(windows, [(self.size - self.width) // 2] * 4)

    def restored(self, windows: Tensor) -> Tensor:
        """The same at the size of the whole box."""
        return resample(self.padded(windows), self.box) * (self.size / self.box)

    def images(self, coefficients: Tensor) -> Tensor:
        """``(K, box, box)``."""
        return self.restored(self.bessel.images(coefficients))

    def of_images(self, images: Tensor, offsets: Tensor | None = None) -> Tensor:
        """The inverse of `images`."""
        return self.coefficients(Spectra(spectra_of(images.float(), self.size), None), offsets)


disc = lru_cache(maxsize=8)(Disc)
