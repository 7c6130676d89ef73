"""A sample of cropped images, and their Fourier–Bessel coefficients where they are now centred."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mra_torch.assumptions.options import Settings
from mra_torch.basis.base import junk_threshold
from mra_torch.basis.pixels import PixelBasis, levelled
from mra_torch.core.devices import chunk_rows, generator
from mra_torch.core.errors import InputError
from mra_torch.data.feed import feed
from mra_torch.data.source import Source
from mra_torch.images.bessel import FourierBessel, fourier_bessel
from mra_torch.images.geometry import resample, translate
from mra_torch.particles.compression import second_moments


def sample_images(
    source: Source,
    count: int,
    crop: int,
    device: torch.device,
    settings: Settings,
    on_read: Callable[[float], None],
) -> tuple[Tensor, PixelBasis]:
    """Up to ``count`` usable images, cropped and shuffled, and a basis that knows their units."""
    random = generator(settings.seed, 5)
    chosen = torch.randperm(len(source), generator=random, device=random.device).to(device) < count
    found, energies, done, scale = [], [], 0, 0.0
    for chunk in feed(source.chunks(chunk_rows(source.shape[1] ** 2, device)), device):
        images = levelled(chunk[chosen[done : done + len(chunk)]])[0]
        peaks = images.flatten(1).abs().amax(1)
        if (usable := (peaks > 0) & (peaks < math.inf)).any():
            scale = scale or float(peaks[usable].median()) / 4  # Noise peaks at about 4σ.
            images = (images[usable] / scale).float()
            energies.append(images.flatten(1).square().mean(1))
            found.append(resample(images, crop))
        done += len(chunk)
        on_read(done / len(source))
    if not found:
        raise InputError(f"Every image of {source.name} is constant or holds NaN or Inf.")
    energy, images = torch.cat(energies), torch.cat(found)
    del found
    limit = math.inf if settings.options.junk == "keep" else float(junk_threshold(energy))
    order = torch.randperm(len(images), generator=random, device=random.device).to(device)
    nothing = images.new_zeros((0, crop, crop))
    pixels = PixelBasis(source.shape[1:], False, limit, scale, nothing, order[:0], 1, 1)
    return images[order[energy[order] <= limit]], pixels


@dataclass(frozen=True)
class Stack:
    """Images and their offsets ``(n, 2)``, in chunks. ``pixels`` centres others in the same way."""

    images: tuple[Tensor, ...]
    offsets: tuple[Tensor, ...]
    pixels: PixelBasis

    @classmethod
    def of(cls, images: Tensor, pixels: PixelBasis) -> "Stack":
        size = chunk_rows(images[0].numel() // 2, images.device)
        return cls(images.split(size), images.new_zeros((len(images), 2)).split(size), pixels)

    def __len__(self) -> int:
        return sum(map(len, self.images))

    @property
    def basis(self) -> FourierBessel:
        return fourier_bessel(self.pixels.size, self.images[0].device)

    @cached_property
    def coefficients(self) -> list[Tensor]:
        chunks, moved = zip(self.images, self.offsets, strict=True), self.pixels.finder is not None
        return [self.basis(translate(x, -offsets) if moved else x) for x, offsets in chunks]

    @cached_property
    def covariances(self) -> Tensor:
        return torch.stack([second_moments(x) for x in self.coefficients]).sum(0) / len(self)
