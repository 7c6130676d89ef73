"""Learning the classes, the noise and the centring on a sample of cropped images."""

from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.assignment import scorer
from mra_torch.basis.pixels import PixelBasis, stencil, translate
from mra_torch.data.rows import RowsInMemory
from mra_torch.devices import chunk_rows
from mra_torch.estimation.classes import by_likelihood
from mra_torch.estimation.job import Job
from mra_torch.estimation.model import Model
from mra_torch.estimation.outcome import Outcome
from mra_torch.estimation.solver import Solver
from mra_torch.estimation.survey import survey
from mra_torch.images.averaging import Sums, class_sums, fine_likelihood
from mra_torch.images.bessel import fourier_bessel
from mra_torch.images.compression import (
    NOISE_FLOOR,
    Compression,
    radial_profile,
    rim_noise,
    second_moments,
)

TEST_IMAGES, TEST_STEP = 1000, 1.5
OFF_CENTRE_NATS = 20.0
CENTRING_STEPS = (1.5, 1.5, 1.0)  # one round of fitting and re-centring for each
FIRST_SPREAD = 1 / 20  # of the box, before any offset is known
# The compression is made again if the residuals show its noise to be off by this factor.
NOISE_TOLERANCE = 1.5
CLASSES_FOR_CENTRING = 8  # when their number is to be chosen afterwards


class Classification:
    """The state of the fit to ``images (n, size, size)``. ``pixels`` is its current basis."""

    def __init__(self, images: Tensor, pixels: PixelBasis, job: Job, empty_picks: bool) -> None:
        self.images, self.pixels, self.job, self.empty_picks = images, pixels, job, empty_picks
        self.basis = fourier_bessel(images.shape[-1], images.device)
        self.rows = chunk_rows(images[0].numel() // 2, images.device)
        self.offsets = images.new_zeros((len(images), 2))
        self._expand()
        self.noise = rim_noise(self.covariances, self.basis)

    def _expand(self) -> None:
        chunks = zip(self.images.split(self.rows), self.offsets.split(self.rows), strict=True)
        moved = self.pixels.finder is not None
        self.full = [self.basis(translate(x, -offsets) if moved else x) for x, offsets in chunks]
        self.covariances = torch.stack([second_moments(x) for x in self.full]).sum(0) / len(
            self.images
        )

    def fit(self, num_classes: int | None, previous: Sums | None = None) -> Outcome:
        """Compress the coefficients and classify them, starting from ``previous`` averages."""
        self.compression = Compression.fit(
            self.covariances, self.noise, len(self.images), self.basis
        )
        self.compressed = [self.compression(x).contiguous() for x in self.full]
        rows = RowsInMemory(torch.cat(self.compressed))
        channels, frequencies = rows.sample.shape[1:]
        functions, slots = self.compression.functions(self.basis)
        self.pixels = replace(
            self.pixels, functions=functions, slots=slots, channels=channels, d=2 * frequencies - 1
        )
        null = survey(rows.sample, self.pixels.d)
        null = null.but(signals=0 * null.signals, blank=True) if self.empty_picks else null
        start = None
        if previous is not None:
            weights = (previous.mass + 1) / (previous.mass + 1).sum()
            start = null.but(
                signals=self.compression(previous.averages), weights=weights, points=4 * null.d
            )
        return by_likelihood(Solver(rows, null, self.job), num_classes, start)

    def sums(self, model: Model) -> Sums:
        sums = class_sums(
            zip(self.compressed, self.full, strict=True),
            fine_likelihood(model, self.basis),
            self.basis,
        )
        sums.aligned[model.num_classes :] = 0
        return sums

    def as_sums(self, views: Tensor, weights: Tensor) -> Sums:
        """Class images, cropped and scaled, as if they had been averaged here."""
        averages = self.basis(views).to(torch.complex128)
        if self.empty_picks:
            averages, weights = (
                torch.cat([averages, 0 * averages[:1]]),
                torch.cat([weights, weights[-1:]]),
            )
        return Sums(averages, torch.ones_like(weights), weights * len(self.images), self.noise)

    def run(self, num_classes: int | None, centring: str, start: Sums | None) -> Outcome:
        working = num_classes or min(CLASSES_FOR_CENTRING, max(1, len(self.images) // 50))
        outcome = self.fit(working, start)
        sums = self.sums(outcome.model)
        stale = self._update_noise(sums)
        if centring == "always" or (centring == "auto" and self._is_off_centre(outcome.model)):
            self._precentre()
            outcome = self.fit(working, start)
            for step in CENTRING_STEPS:
                sums = self.sums(outcome.model)
                self._update_noise(sums)
                self._recentre(outcome.model, step)
                outcome = self.fit(working, sums)
        elif stale:
            outcome = self.fit(working, sums)
        return outcome if num_classes else self.fit(None)

    def _update_noise(self, sums: Sums) -> bool:
        """Take the noise from the residuals. Returns whether that changed it much."""
        present = self.basis.degrees == 2  # Levelling adds noise to the functions that do not turn.
        noise = radial_profile(sums.noise, self.basis, present)
        noise = noise.maximum(NOISE_FLOOR * self.covariances.max())
        ratio, self.noise = (noise / self.noise)[present], noise
        return bool(ratio.max() > NOISE_TOLERANCE or ratio.min() < 1 / NOISE_TOLERANCE)

    def _is_off_centre(self, model: Model) -> bool:
        """Whether some spread of offsets explains the images better than none."""
        values = self.pixels.scores_around(self.images[:TEST_IMAGES], TEST_STEP, scorer(model))
        distances = stencil(TEST_STEP, model.device).square().sum(1)
        priors = torch.stack(
            [(-distances / (2 * spread**2)).log_softmax(0) for spread in (0.7, 1.5)]
        )
        gains = (values[:, None] + priors).logsumexp(2) - values[:, 4:5]
        return float(gains.sum(0).max()) > OFF_CENTRE_NATS

    def _precentre(self) -> None:
        """Centre on the rotational mean of all images, which sharpens as they are centred."""
        spread = FIRST_SPREAD * self.basis.size
        for _ in range(3):
            mean = torch.zeros_like(self.full[0][0])
            mean[:, 0] = sum(x[:, :, 0].sum(0) for x in self.full) / len(self.images)
            finder = self.basis.images((mean / self.noise)[None])[0]
            self.pixels = replace(self.pixels, finder=finder, spread=spread)
            self.offsets = torch.cat(
                [self.pixels.first_offsets(x) for x in self.images.split(self.rows)]
            )
            self._expand()

    def _recentre(self, model: Model, step: float) -> None:
        chunks, score = (
            zip(self.images.split(self.rows), self.offsets.split(self.rows), strict=True),
            scorer(model),
        )
        self.offsets = torch.cat(
            [self.pixels.better_offsets(x, offsets, step, score) for x, offsets in chunks]
        )
        # A posterior mean is closer to zero than the truth, by about half a pixel's deviation.
        self.pixels = replace(self.pixels, spread=float(self.offsets.square().mean() + 0.25) ** 0.5)
        self._expand()
