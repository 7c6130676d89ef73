"""The basis of image results that were saved before there was a CTF, so that they still label."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from mra_torch.basis.base import ImageBasis, Reading, Score
from mra_torch.basis.offsets import stencil
from mra_torch.images.geometry import levelled, radii, resample, translate
from mra_torch.model import Batch, Model

# The spacing of each 3 × 3 search for a particle's centre, in pixels of the cropped image. Tuned.
STENCIL_STEPS = (1.5, 1.0)


@dataclass(frozen=True)
class PixelBasis(ImageBasis):
    """Images are levelled, scaled, Fourier-cropped, centred, and multiplied by ``functions``."""

    kind = "pixels"
    schema: ClassVar = ImageBasis.schema | {
        "functions": "functions",
        "slots": "slots",
        "channels": "channels",
        "length": "d",
        "offset_spread": "spread",
        "finder": "finder",
    }

    functions: Tensor  # (M, size, size)
    slots: Tensor  # (M,): where each product goes among the real and imaginary parts of (C, F)
    channels: int
    d: int
    spread: float = 0.0  # deviation of the particles' offsets, in cropped pixels; 0 if centred
    finder: Tensor | None = None  # (size, size): correlating with it gives a first offset

    @property
    def size(self) -> int:
        return self.functions.shape[-1]

    def prepare(self, chunk: Tensor) -> tuple[Tensor, Tensor]:
        """The images at the input's size, ready to crop, and the fault of each."""
        images = (levelled(chunk)[0] / self.scale).float()
        faults = self.faults(images.flatten(1).square().mean(1), 0.0)
        return images.masked_fill_((faults > 0)[:, None, None], 0), faults

    def reader(self, model: Model, score: Score) -> Callable[[Tensor], Reading]:
        return partial(self._read, score=score)

    def _read(self, chunk: Tensor, score: Score) -> Reading:
        images, faults = self.prepare(chunk)
        batch, offsets = self.centred(resample(images, self.size), score)
        offsets = offsets * (faults == 0)[:, None] * (self.shape[0] / self.size)
        return Reading(batch, faults, offsets)

    def centred(self, images: Tensor, score: Score) -> tuple[Batch, Tensor]:
        """The coefficients of cropped images once they are centred, and their offsets."""
        offsets = images.new_zeros((len(images), 2))
        if self.finder is not None:
            offsets = self.first_offsets(images)
            for step in STENCIL_STEPS:
                offsets = self.better_offsets(images, offsets, step, score)
            images = translate(images, -offsets)
        return self.project(images, self.functions), offsets

    def project(self, images: Tensor, functions: Tensor) -> Batch:
        parts = images.new_zeros((len(images), self.channels * (self.d + 1)))
        parts.index_copy_(1, self.slots, images.flatten(1) @ functions.flatten(1).T)
        return Batch(torch.view_as_complex(parts.view(len(images), self.channels, -1, 2)))

    def first_offsets(self, images: Tensor) -> Tensor:
        """The posterior mean of each offset, if every particle looked like the finder."""
        assert self.finder is not None
        size, device = self.size, images.device
        fits = irfft2(rfft2(images) * rfft2(self.finder).conj(), s=(size, size))
        axis = torch.arange(size, dtype=torch.float32, device=device) - size // 2
        prior = -(radii(size, device) / self.spread).square().float() / 2
        p = (fits.roll((size // 2, size // 2), (1, 2)) + prior).flatten(1).softmax(1)
        return p @ torch.cartesian_prod(axis, axis)

    @cached_property
    def _moved(self) -> dict[float, list[Tensor]]:
        return {}

    def scores_around(self, images: Tensor, step: float, score: Score) -> Tensor:
        """``(n, 9)``: the log likelihood of each image if its particle lies at each `stencil` point."""
        if step not in self._moved:  # Moving the functions is cheaper than moving every image.
            points = stencil(step, images.device)
            self._moved[step] = [translate(self.functions, x[None]) for x in points]
        return torch.stack([score(self.project(images, x)) for x in self._moved[step]], 1)

    def better_offsets(self, images: Tensor, offsets: Tensor, step: float, score: Score) -> Tensor:
        """The posterior mean of each offset over a stencil around it."""
        points = offsets[:, None] + stencil(step, images.device)
        values = self.scores_around(translate(images, -offsets), step, score)
        p = (values - points.square().sum(2) / (2 * self.spread**2)).softmax(1).float()
        return (p[..., None] * points).sum(1)

    @property
    def decisions(self) -> dict[str, str]:
        return {"centring": "never" if self.finder is None else "always"}
