"""`recover_images`: from particle images to class averages."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mra_torch import request
from mra_torch.basis.base import FAULTS, junk_threshold
from mra_torch.basis.pixels import PixelBasis, levelled, resample
from mra_torch.data.feed import feed
from mra_torch.data.rows import Shard
from mra_torch.data.source import Source, as_source
from mra_torch.data.team import Team, moved
from mra_torch.devices import chunk_rows, full_precision, generator, resolve_device
from mra_torch.errors import InputError
from mra_torch.estimation.job import Job
from mra_torch.estimation.model import Model, power
from mra_torch.estimation.options import Options
from mra_torch.estimation.outcome import Outcome
from mra_torch.images.averaging import detail_sums, shrunk
from mra_torch.images.bessel import fourier_bessel
from mra_torch.images.classification import Classification
from mra_torch.limits import MAX_BOX, MAX_CROP, check_count, check_memory
from mra_torch.progress import Announcer, Callback
from mra_torch.result import Result
from mra_torch.summary import Description, Estimate, summarise

SMALLEST_BOX = 12
FEWEST_PER_CLASS = 5
# Classes are learnt on a random sample; the averages use every image.
SAMPLE_IMAGES, SAMPLE_PER_CLASS, CALIBRATION_IMAGES = 20_000, 500, 256
# The basis fixes the first two, and a power law in the angular frequency would mean nothing. Views
# form a continuum, so two classes that are nearly the same are both real.
FIXED = {"shifts": "fractional", "baseline": "none", "prior": "none", "spare_classes": "keep"}


def recover_images(
    images: Any,
    num_classes: int | str,
    seed: int = 0,
    device: str | torch.device | None = None,
    callback: Callback | None = None,
    *,
    crop: int = 65,
    detail: int = 129,
    centring: str = "auto",
    empty_picks: bool = True,
    start: Result | None = None,
    group: Any = None,
    **options: Any,
) -> Result:
    """Class averages ``(K, H, H)`` of noisy images ``(n, H, H)`` that are rotated about the centre.

    The other arguments are those of `recover`.

    Parameters
    ----------
    crop, detail
        Larger boxes are Fourier-cropped to ``crop`` for finding classes and angles, and to
        ``detail`` for averaging. The averages come back at the input's size.
    centring
        ``"auto"`` centres the particles if they are off centre; also ``"always"`` or ``"never"``.
    empty_picks
        Set aside images with no particle in them.
    """
    source, classes = as_source(images), request.check_classes(num_classes)
    if len(source.shape) != 3 or source.shape[1] != source.shape[2] or source.is_complex:
        raise InputError(
            f"Expected {source.name} to be real, square images of shape (n, H, H), got {source.shape}."
        )
    box = check_count("The images' size", source.shape[1], SMALLEST_BOX, MAX_BOX)
    if centring not in ("auto", "always", "never"):
        raise InputError(f"centring must be one of auto, always, never, got {centring!r}.")
    crop, detail = (
        min(check_count(name, x, SMALLEST_BOX, MAX_CROP), box)
        for name, x in (("crop", crop), ("detail", detail))
    )
    _check_count(source, len(source), classes)
    if start is not None and not (
        isinstance(getattr(start, "basis", None), PixelBasis) and start.basis.shape == (box, box)
    ):
        raise InputError(
            f"start must be a Result for images of {box} × {box} pixels, got {start!r}."
        )
    team, announcer = (
        Team(resolve_device(device, source.device), group),
        Announcer(callback, classes),
    )
    count = min(len(source), max(SAMPLE_IMAGES, SAMPLE_PER_CLASS * (classes or 1)))
    check_memory(
        f"Classifying {source.name}",
        14.0 * count * crop**2 + 3.0 * detail**4,
        team.device,
        "Lower crop or detail.",
    )
    job = Job(
        Options.of(options, **FIXED), check_count("seed", seed, -(2**63), 2**64), listener=announcer
    )
    description = Description("likelihood", classes, source.dtype, source.device)
    run = ImageRun(source, team, job, announcer, description, max(detail, crop))
    team.shard = Shard(source, team, announcer.on_read)
    with torch.no_grad(), full_precision():
        return moved(
            team.run(lambda: run(count, crop, centring, empty_picks, start)), source.device
        )


def _check_count(source: Source, count: int, classes: int | None) -> None:
    if count < (least := max(FEWEST_PER_CLASS * (classes or 1), 2 * FEWEST_PER_CLASS)):
        raise InputError(
            f"There are too few particles: {source.name} has {count} usable, and "
            f"num_classes={classes or 'auto'} needs at least {least}."
        )


@dataclass
class ImageRun:
    """One call of `recover_images`, once its arguments are checked."""

    source: Source
    team: Team
    job: Job
    announcer: Announcer
    description: Description
    detail: int

    def __call__(
        self, count: int, crop: int, centring: str, empty_picks: bool, start: Result | None
    ) -> Result:
        images, pixels = self._sample(count, crop)
        _check_count(self.source, len(images), self.description.num_classes)
        state = Classification(images, pixels, self.job, empty_picks)
        self.announcer.describe = lambda model, stage: self._preview(model, state)
        first = None
        if start is not None:
            used = start.model.num_classes
            views = resample(
                levelled(start.signals[:used].to(images.device))[0] / pixels.scale, crop
            )
            first = state.as_sums(views.float(), start.weights[:used].to(state.noise))
        outcome = state.run(self.description.num_classes, centring, first).in_canonical_form()
        pixels, self.announcer.describe = state.pixels, None
        del images, state.images, state.full
        self.announcer.stage("averages")
        return self._result(outcome, pixels)

    def _sample(self, count: int, crop: int) -> tuple[Tensor, PixelBasis]:
        """Up to ``count`` usable images, cropped and shuffled, and a basis that knows their units."""
        source, device = self.source, self.team.device
        random = generator(self.job.seed, 5)
        chosen = (
            torch.randperm(len(source), generator=random, device=random.device).to(device) < count
        )
        found, energies, start, scale = [], [], 0, 0.0
        for chunk in feed(source.chunks(chunk_rows(source.shape[1] ** 2, device)), device):
            images, start = (
                levelled(chunk[chosen[start : start + len(chunk)]])[0],
                start + len(chunk),
            )
            peaks = images.flatten(1).abs().amax(1)
            if len(images := images[(peaks > 0) & (peaks < math.inf)]):
                scale = scale or float(images.flatten(1).abs().amax(1).median()) / 4
                images = (images / scale).float()
                energies.append(images.flatten(1).square().mean(1))
                found.append(resample(images, crop))
            self.announcer.on_read(start / len(source))
        if not found:
            raise InputError(f"Every image of {source.name} is constant or holds NaN or Inf.")
        energy, images = torch.cat(energies), torch.cat(found)
        del found
        limit = math.inf if self.job.options.junk == "keep" else float(junk_threshold(energy))
        order = torch.randperm(len(images), generator=random, device=random.device).to(device)
        nothing = images.new_zeros((0, crop, crop))
        pixels = PixelBasis(source.shape[1:], False, limit, scale, nothing, order[:0], 1, 1)
        return images[order[energy[order] <= limit]], pixels

    def _preview(self, model: Model, state: Classification) -> Result:
        """The classes as they form, with only the components that they are told apart by."""
        outcome, basis = Outcome(model).in_canonical_form(), state.basis
        vectors = state.compression.vectors
        back = torch.linalg.pinv(vectors * state.noise.T[: len(vectors), :, None].sqrt()).to(
            torch.complex128
        )
        signals = outcome.model.signals[: model.num_classes]
        coefficients = signals.new_zeros((len(signals), *basis.shape))
        coefficients[..., : len(vectors)] = torch.einsum("kcf,fcq->kqf", signals, back)
        images = (
            resample(basis.images(coefficients * state.noise.sqrt()), self.source.shape[1])
            * state.pixels.scale
        )
        unknown = torch.full_like(images, math.nan)
        estimate = Estimate(images, unknown, unknown[0, 0, :1], unknown[:, 0], math.nan)
        return summarise(
            outcome,
            estimate,
            state.pixels,
            self.description,
            self.announcer.name,
            len(state.offsets),
            {},
        )

    def _result(self, outcome: Outcome, pixels: PixelBasis) -> Result:
        model, box = outcome.model, self.source.shape[1]
        sums, counts, background = self.team.total(detail_sums, pixels, model, self.detail)
        basis, classes = fourier_bessel(self.detail, model.device), model.num_classes
        averages, variance = shrunk(sums, basis, classes)
        images = resample(basis.images(averages), box).double() * pixels.scale
        stderr = (
            resample(basis.variances(variance), box).clamp_min(0).sqrt().double() * pixels.scale
        )
        degrees = basis.degrees
        sigma = (
            ((sums.noise * degrees).sum() / degrees.sum()).sqrt() * pixels.scale * box / self.detail
        )
        # By ring of radial frequency, in cycles per box.
        rings = (basis.zeros / math.pi).round().long().flatten()
        by_ring = [
            x.new_zeros((classes, int(rings.max()) + 1)).index_add_(
                1, rings, (x * degrees).flatten(1)
            )
            for x in (power(averages), sums.noise / sums.pull[:classes, None, None].clamp_min(1e-9))
        ]
        error = float(stderr.norm() / images.norm().clamp_min(1e-300))
        estimate = Estimate(
            images + background / counts[0],
            stderr,
            sigma[None],
            by_ring[0] / by_ring[1].clamp_min(1e-300),
            error,
        )
        # A round particle has no signal that turns, but its mean image stands out all the same.
        mean = power(sums.aligned[:, :, 0].sum(0)) / (sums.power[:, 0] + 1e-300)
        found = outcome.found_signal or float(mean.sum()) > 2 * len(mean) + 30
        weights = (sums.mass + 0.5) / (sums.mass + 0.5).sum()
        outcome = replace(
            outcome, model=model.but(weights=weights), found_signal=found, more_rows=None
        )
        aside = dict(zip(FAULTS, counts[1:].tolist(), strict=True)) | {
            "empty": round(float(sums.mass[classes:].sum()))
        }
        count = int(counts[0]) - aside["empty"]
        result = summarise(outcome, estimate, pixels, self.description, "averages", count, aside)
        return result
