"""Finding where in its box each particle lies: a search over class, angle and offset together.

It is most of the work, so it is cut down to two real matrix products. The classes are compressed to
their few leading components, which are moved to each offset ahead of time.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.core.devices import chunk_rows
from mra_torch.core.tensors import inner_products, power
from mra_torch.images.ctf import frequencies
from mra_torch.images.disc import Disc, Spectra, spectra_of
from mra_torch.model import Model


class Effort(NamedTuple):
    components: int
    angles: int
    band: float  # as a share of the disc's


# Over the whole range, and then near its best place if there is a second. All tuned.
ROUGH = (Effort(36, 32, 0.85),)
THOROUGH = (Effort(48, 36, 0.68), Effort(80, 64, 1.0))
NARROW = (Effort(28, 24, 0.55), Effort(40, 40, 0.55))
SPACING = 0.36  # of the shortest wave, between the places of the coarse search. Tuned.
REACH = 2.7  # deviations of the offsets, which hold 97% of them
MOST_STEPS = 7  # from the centre to that reach; about 180 places
# An empty pick should stay at the centre. Counted in full it would hold faint junk there too, which
# then could not gather in a class. Tuned.
EMPTY_SHARE = 0.1


class Screen:
    """The log likelihood of each particle at each of some ``places (T, 2)``, up to a constant."""

    def __init__(
        self, model: Model, disc: Disc, gram: Tensor, places: Tensor, effort: Effort
    ) -> None:
        (count, angles, share), used = effort, slice(model.num_classes)
        precision = model.noise.precision.float() * (disc.cycles <= share * disc.band)
        whitened = model.signals[used].to(torch.complex64) * (gram * precision).sqrt()
        shares = model.weights[used].sqrt().float()[:, None, None]
        covariances = torch.einsum("kqm,kpm->mqp", shares * whitened, whitened.conj()).real
        strengths, vectors = torch.linalg.eigh(covariances[: angles // 2])
        # As many of even as of odd angular frequency: half a turn then only changes the latter's sign.
        each = min(count // 2, strengths[1::2].numel())
        best = torch.stack([strengths[parity::2].flatten().topk(each).indices for parity in (0, 1)])
        turns, radial = 2 * (best // strengths.shape[1]), (best % strengths.shape[1]).flatten()
        turns = (turns + torch.arange(2, device=disc.device)[:, None]).flatten()
        vectors = vectors[turns, :, radial]
        loadings = (whitened[:, :, turns] * vectors.T).sum(1)

        kept = torch.zeros_like(whitened).index_add_(2, turns, loadings[:, None] * vectors.T)
        self.energies = (power(kept) / gram).flatten(1) / 2
        self.log_weights = (model.weights[used] / angles).log().float()
        self.log_empty = (EMPTY_SHARE * model.weights[model.num_classes :].sum()).log().float()
        circle = torch.arange(angles // 2, device=disc.device)[:, None] * (-2j * math.pi / angles)
        turned = loadings[:, None] * (circle * turns).exp().to(loadings)
        self.templates = (
            torch.view_as_real(turned).view(-1, 2, 2 * each).transpose(0, 1).contiguous()
        )

        y, x = (f * disc.size for f in frequencies((disc.size, disc.size), disc.device))
        half_plane = (y.hypot(x) <= share * disc.band + 1) & ((x > 0) | (y >= 0))
        self.entries = half_plane.flatten().nonzero()[:, 0]
        self.waves = torch.stack([y, x]).flatten(1)[:, self.entries] * (2 * math.pi / disc.box)
        functions = whitened.new_zeros((len(turns), *gram.shape))
        values = vectors * (precision / gram).sqrt().T[turns]
        functions[torch.arange(len(turns), device=disc.device), :, turns] = values.to(functions)
        images = disc.padded(
            disc.bessel.adjoint(torch.stack([functions, 1j * functions], 1).flatten(0, 1))
        )
        functions = spectra_of(images, disc.size).flatten(1)[:, self.entries]
        functions[:, 1:] *= 2  # for the other half of the plane
        moved = functions * _turned(-places @ self.waves)[:, None]
        self.projection = torch.view_as_real(moved).flatten(2).flatten(0, 1)
        self.disc, self.places = disc, places

    def __call__(self, spectra: Spectra, gram: Tensor, centres: Tensor | None = None) -> Tensor:
        """``(n, T)``. The places are counted from ``centres (n, 2)``."""
        rows = spectra.cropped(self.disc.size).flatten(1)[:, self.entries]
        rows = rows if centres is None else rows * _turned(centres @ self.waves)
        components = inner_products(torch.view_as_real(rows).flatten(1), self.projection)
        components = components.view(-1, 2, self.templates.shape[2]).transpose(0, 1)
        size, classes, peaks = (
            chunk_rows(8 * self.templates.shape[1], rows.device),
            len(self.log_weights),
            [],
        )
        for part in components.split(size, 1):
            even, odd = map(inner_products, self.templates, part, strict=True)
            peaks.append(even.add_(odd.abs_()).view(classes, -1, part.shape[1]).amax(1))
        priors = self.log_weights[:, None] - self.energies @ gram.flatten(1).T
        logits = torch.cat(peaks, 1).view(classes, len(rows), -1) + priors[..., None]
        return logits.logsumexp(0).logaddexp(self.log_empty)


def _turned(angles: Tensor) -> Tensor:
    return torch.complex(angles.cos(), angles.sin())


def stencil(step: float, device: torch.device) -> Tensor:
    """The nine offsets ``(9, 2)`` around zero."""
    axis = torch.tensor([-step, 0, step], dtype=torch.float32, device=device)
    return torch.cartesian_prod(axis, axis)


def _hexagonal(step: float, reach: float, device: torch.device) -> Tensor:
    """The points of that lattice within ``reach`` of zero."""
    steps = range(-2 * MOST_STEPS, 2 * MOST_STEPS + 1)
    points = ((step * i * 0.75**0.5, step * (j + i % 2 / 2)) for i in steps for j in steps)
    return torch.tensor(
        [x for x in points if math.hypot(*x) <= reach], dtype=torch.float32, device=device
    )


class Located(NamedTuple):
    offsets: Tensor | None  # (n, 2); None if the particles are taken as centred
    squares: Tensor  # (n,): the posterior mean of an offset's square, along one axis
    blur: Tensor  # (n,): its variance about the best place


class Locator:
    """The likeliest offsets of particles, which are normal with deviation ``spread``."""

    def __init__(
        self,
        model: Model,
        disc: Disc,
        rings: Tensor | None,
        spread: float,
        efforts: tuple[Effort, ...],
    ) -> None:
        gram, effort, reach = disc.gram(rings)[0], efforts[0], REACH * spread
        self.step = max(SPACING * disc.box / (effort.band * disc.band), reach / MOST_STEPS)
        self.coarse = Screen(model, disc, gram, _hexagonal(self.step, reach, disc.device), effort)
        near = stencil(self.step / 2, disc.device)
        self.fine, self.spread = (
            Screen(model, disc, gram, near, efforts[1]) if efforts[1:] else None,
            spread,
        )

    def _log_prior(self, offsets: Tensor) -> Tensor:
        return offsets.square().sum(-1) / (-2 * self.spread**2)

    def __call__(self, spectra: Spectra) -> Located:
        places, gram = self.coarse.places, self.coarse.disc.gram(spectra.rings)
        values = self.coarse(spectra, gram) + self._log_prior(places)
        offsets = places[values.argmax(1)]
        doubt = values.softmax(1) @ places.square().sum(1) - offsets.square().sum(1)
        blur = torch.full_like(doubt, self.step**2 / 12)
        if self.fine is not None:
            values = self.fine(spectra, gram, offsets)
            values = (values + self._log_prior(offsets[:, None] + self.fine.places)).view(-1, 3, 3)
            # The vertex of a parabola along each axis, if that is not far outside.
            before, here, after = torch.stack([values.logsumexp(2), values.logsumexp(1)], 1).unbind(
                2
            )
            curvature = (2 * here - before - after).maximum((after - before).abs() / 2.5) + 1e-6
            offsets = offsets + (after - before) / curvature * (self.step / 4)
            blur = (self.step**2 / 4 / curvature.clamp_min(0.5)).mean(1)
        return Located(offsets, (offsets.square().sum(1) + doubt) / 2, blur)
