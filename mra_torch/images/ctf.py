"""The contrast transfer function, in RELION's convention, and the images that carry one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fft import fftfreq, rfftfreq

from mra_torch.core.tensors import map_tensors
from mra_torch.images.geometry import translation

# What has been done to the stored images: nothing, a product with the CTF's sign, or with the CTF.
STATES = ("raw", "phase_flipped", "premultiplied")


def coefficients(
    pixel_size: float,
    defocus: tuple[Any, Any],
    angle: Any,
    kilovolts: Any,
    aberration: Any,
    amplitude_contrast: Any,
    phase_shift: Any,
    b_factor: Any,
) -> Tensor:
    """``(n, 6)``: what `transfer` takes. Lengths are in Å, the aberration in mm, angles in degrees."""
    volts, (u, v), twice = 1e3 * kilovolts, defocus, 2 * np.radians(angle)
    wavelength = 12.2643247 / np.sqrt(volts * (1 + 0.978466e-6 * volts))
    mean, astigmatism = (np.pi * wavelength * x / 2 / pixel_size**2 for x in (u + v, u - v))
    columns = (
        np.arcsin(amplitude_contrast) + np.radians(phase_shift),
        mean,
        astigmatism * np.cos(twice),
        astigmatism * np.sin(twice),
        -np.pi / 2 * 1e7 * aberration * wavelength**3 / pixel_size**4,
        -b_factor / 4 / pixel_size**2,
    )
    return torch.from_numpy(np.stack(np.broadcast_arrays(*columns), 1)).float()


def frequencies(shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Down and across, in cycles per pixel, for each entry of ``rfft2``."""
    like: dict[str, Any] = {"dtype": torch.float32, "device": device}
    y, x = torch.meshgrid(fftfreq(shape[0], **like), rfftfreq(shape[1], **like), indexing="ij")
    return y, x


def transfer(optics: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """``(n, ...)``: the CTF of each of ``optics (n, 6)`` at these frequencies.

    Its phase is a polynomial in them, so one matrix product gives it for all particles.
    """
    square = x.square() + y.square()
    terms = torch.stack([torch.ones_like(x), square, x.square() - y.square(), 2 * x * y, square**2])
    values = torch.tensordot(optics[:, :5], terms, 1).sin_()
    return values.mul_(torch.tensordot(optics[:, 5:], square[None], 1).exp_())


@dataclass(frozen=True)
class Picks:
    """Images as they are stored, with what a particle table says of them."""

    images: Tensor  # (n, H, W)
    origins: Tensor | None = None  # (n, 2): the pixels, as (y, x), by which to move each
    optics: Tensor | None = None  # (n, 6)
    states: Tensor | None = None  # (n,): an index into STATES

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Any) -> Self:
        return map_tensors(lambda x: x[rows], self)

    def filters(self, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The CTFs, and what the images must still be multiplied by to have been so once."""
        assert self.optics is not None and self.states is not None
        values, states = transfer(self.optics, y, x), self.states[:, None, None]
        return values, values.where(states == 0, values.abs().where(states == 1, 1))

    def phase_flipped(self) -> Tensor:
        """The images at their origins, with the raw ones multiplied by their CTFs' signs."""
        if self.optics is None and self.origins is None:
            return self.images
        shape = self.images.shape[1], self.images.shape[2]
        spectra, (y, x) = torch.fft.rfft2(self.images), frequencies(shape, self.images.device)
        if self.origins is not None:
            spectra *= translation(self.origins, shape)
        if self.optics is not None:
            spectra = spectra.where(self.filters(y, x)[1] >= 0, -spectra)
        return torch.fft.irfft2(spectra, s=shape)
