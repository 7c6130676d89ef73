"""Images as rows, so that rotation-invariant features are shift-invariant ones."""

import torch
from torch import Tensor

from mra_torch.core.fourier import transform
from mra_torch.core.limits import MAX_CHANNELS, MAX_CROP, check_count
from mra_torch.images.bessel import FourierBessel
from mra_torch.nn.layer import checked


class SteerableExpansion(torch.nn.Module):
    """Images ``(..., size, size)`` to rows ``(..., channels, d)``, in the Fourier–Bessel basis.

    Turning an image counter-clockwise about pixel ``size // 2`` shifts all its rows by the same
    fraction of ``d``. There are enough samples that no triple wraps around, so
    ``Invariants(layer.d, layer.channels)`` of the rows is invariant under every rotation.

    Parameters
    ----------
    channels
        Radial functions per angular frequency.
    max_frequency
        The highest angular frequency.
    """

    def __init__(self, size: int, channels: int = 4, max_frequency: int = 7) -> None:
        super().__init__()
        self.size = check_count("SteerableExpansion's size", size, 8, MAX_CROP)
        self.channels = check_count("SteerableExpansion's channels", channels, 1, MAX_CHANNELS)
        name = "SteerableExpansion's max_frequency"
        self.max_frequency = check_count(name, max_frequency, 1, 2 * MAX_CROP)
        self.d = 3 * self.max_frequency + 1
        self.output_size = self.channels * self.d
        self.basis = FourierBessel(self.size, self.channels, self.max_frequency + 1)

    def forward(self, images: Tensor) -> Tensor:
        images = checked(self, images, (self.size, self.size))
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            return transform(torch.fft.irfft, self.basis(images), n=self.d, norm="ortho")

    def extra_repr(self) -> str:
        return f"size={self.size}, channels={self.channels}, d={self.d}"
