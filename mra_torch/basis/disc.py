"""Particle images as coefficients on which a rotation acts as a cyclic shift."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mra_torch.basis.base import ImageBasis, Reading, Score
from mra_torch.basis.offsets import THOROUGH, Effort, Located, Locator
from mra_torch.core.errors import InputError
from mra_torch.images.ctf import STATES, Picks, frequencies
from mra_torch.images.disc import Disc, Spectra, disc, ring_means, spectra_of
from mra_torch.images.geometry import levelled, translation
from mra_torch.model import CTF, Batch, Model


class Prepared(NamedTuple):
    spectra: Spectra  # zero for an image with a fault
    energy: Tensor  # (n,): each image's mean square
    background: Tensor  # (n,): what was taken from it, in its own units


@dataclass(frozen=True)
class DiscBasis(ImageBasis):
    """Images are levelled, scaled, multiplied by their CTFs, centred, and expanded on a disc.

    The product with the CTF is exact. Its square is taken as diagonal, which it nearly is.
    """

    kind, reads_picks = "disc", True
    schema: ClassVar = ImageBasis.schema | {
        "pixel_size": "pixel_size",
        "ctf": "ctf",
        "size": "size",
        "width": "width",
        "offset_spread": "spread",
        "mean_square_ctf": "rings",
    }

    pixel_size: float | None  # in Å
    ctf: str  # one of STATES in place of the table's; "none" to use no CTF; or "auto"
    size: int
    width: int
    spread: float = 0.0  # the deviation of the offsets, in the images' pixels; 0 if centred
    rings: Tensor | None = None  # (1, R): the mean of `Spectra.rings`, if the images have CTFs

    def disc(self, device: torch.device) -> Disc:
        return disc(self.shape[0], self.size, self.width, device)

    @property
    def diameter(self) -> float:
        """In the images' pixels."""
        return self.shape[0] * self.width / self.size

    @property
    def decisions(self) -> dict[str, str]:
        return {"centring": "always" if self.spread else "never"}

    def prepared(self, picks: Picks, size: int) -> Prepared:
        images, background = levelled(picks.images)
        images, box = images.div_(self.scale).float(), self.shape[0]
        energy = images.flatten(1).square().mean(1)
        images.masked_fill_((self.faults(energy, 0.0) > 0)[:, None, None], 0)
        values, rings = spectra_of(images, size), None
        if picks.origins is not None:
            values *= translation(picks.origins * (size / box), (size, size))
        if picks.states is not None and self.ctf != "none":
            if self.ctf != "auto":
                picks = replace(picks, states=torch.full_like(picks.states, STATES.index(self.ctf)))
            y, x = frequencies((size, size), images.device)
            ctf, factor = picks.filters(y * (size / box), x * (size / box))
            values, rings = values * factor, ctf.square().flatten(1) @ ring_means(size, ctf.device)
        return Prepared(Spectra(values, rings), energy, background)

    def batch(self, spectra: Spectra, offsets: Tensor | None) -> Batch:
        on = self.disc(spectra.values.device)
        coefficients = on.coefficients(spectra, offsets)
        if spectra.rings is None:
            return Batch(coefficients)
        values = on.gram(spectra.rings).sqrt()
        return Batch(coefficients * values.reciprocal(), CTF(values))

    def locator(
        self, model: Model, efforts: tuple[Effort, ...] = THOROUGH
    ) -> Callable[[Spectra], Located]:
        if not self.spread:
            return lambda spectra: Located(None, *spectra.values.real.new_zeros((2, len(spectra))))
        return Locator(model, self.disc(model.device), self.rings, self.spread, efforts)

    def reader(self, model: Model, score: Score) -> Callable[[Picks], Reading]:
        locate = self.locator(model)

        def read(picks: Picks) -> Reading:
            spectra, energy, _ = self.prepared(picks, self.size)
            if (spectra.rings is None) != (self.rings is None):
                fitted, given = ("with", "none") if spectra.rings is None else ("without", "some")
                raise InputError(
                    f"These classes were found {fitted} CTF values, and the images have {given}."
                )
            faults, offsets = self.faults(energy, 0.0), locate(spectra).offsets
            shown = energy.new_zeros((len(energy), 2)) if offsets is None else offsets
            return Reading(self.batch(spectra, offsets), faults, shown * (faults == 0)[:, None])

        return read
