"""The one likelihood pass: each row's posterior over class and group element, and their sums.

EM, mini-batch EM, Newton's method, `assign`, the image averages and ``nn.Mixture`` all come here.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.core.devices import chunk_rows
from mra_torch.core.tensors import map_tensors
from mra_torch.model.gain import Terms
from mra_torch.model.mixture import Model
from mra_torch.model.operator import Batch, Operator
from mra_torch.model.statistics import Statistics

# Above this ‖θ‖²/σ², a float32 residual would be a difference of numbers with too few digits.
MAX_FLOAT32_SNR = 2e4
LOG2_E = 1 / math.log(2)  # exp2 is more than twice as fast as exp


class Projection(NamedTuple):
    """A batch as the likelihood sees it."""

    rows: Tensor  # (n, C, F): Aᵀ y
    squares: Tensor  # (n, 2 C F): they add up to the rows' norms
    operator: Operator


class Joint(NamedTuple):
    """The log density of each row with each class and element is ``logits + constant``."""

    logits: Tensor  # (n, K, G)
    constant: Tensor  # (n,)
    precision: Tensor | None  # (n, K, G): of the row's noise, if that varies
    gain: tuple[Tensor, Tensor] | None  # (n, K, G): the mean and variance of its gain, likewise


class Posterior(NamedTuple):
    """For each of n rows, with u the precision of its noise and a its gain."""

    responsibilities: Tensor  # (n, K, G)
    log_likelihood: Tensor  # (n,)
    precision: Tensor  # (n,): E[u]
    first: Tensor  # (n, K, G): the responsibilities times E[u a]
    second: Tensor  # (n, K, G): the responsibilities times E[u a²]


def _exponentiate(logits: Tensor, top: Tensor) -> Tensor:
    """``exp(logits − top)``, in place."""
    # Smaller values change no sum, and would end as subnormal numbers, which are slow.
    floor = 2 * math.log2(torch.finfo(logits.dtype).eps)
    return torch.add(top * -LOG2_E, logits, alpha=LOG2_E, out=logits).clamp_min_(floor).exp2_()


class Likelihood:
    """A model, made ready to score many rows in ``dtype``: by default, the least that will do."""

    def __init__(self, model: Model, dtype: torch.dtype | None = None) -> None:
        group, noise = model.group, model.noise
        self.energy = Operator().energy(model.signals, group, noise)
        if dtype is None:
            dtype = torch.float32 if float(self.energy.max()) < MAX_FLOAT32_SNR else torch.float64
        self.model, self.dtype = model, dtype
        self.templates = model.signals * noise.precision
        self.precision = noise.precision.flatten().repeat_interleave(2).to(dtype)
        shifts = model.shift_distribution.log_probabilities(group.size)
        self.log_prior = model.weights.log()[:, None] + shifts
        # Taken from the rounded precision, whose error then cancels in the log likelihood.
        rounded = torch.where(noise.dof > 0, noise.precision.to(dtype) / noise.dof.clamp_min(1), 1)
        self.by_channel = torch.stack([noise.dof, noise.dof * rounded.log() / 2], 2).sum(1)

    @property
    def chunk_size(self) -> int:
        model = self.model
        widest = max(len(model) * model.group.size, model.signals.numel())
        return chunk_rows(2 * widest, model.device)

    def chunks(self, batches: Iterable[Batch]) -> Iterator[Projection]:
        for batch in batches:
            yield from map(self.project, batch.split(self.chunk_size))

    def project(self, batch: Batch) -> Projection:
        rows = batch.coefficients.to(torch.promote_types(self.dtype, torch.complex64))
        rows, squares = batch.operator.project(rows, self.model.group, self.model.noise)
        return Projection(rows, squares.flatten(1), batch.operator)

    def norm(self, chunk: Projection) -> Tensor:
        return chunk.squares @ self.precision

    def terms(self, chunk: Projection) -> Terms:
        model, operator = self.model, chunk.operator
        energy = self.energy
        if not operator.shared:
            energy = operator.energy(model.signals, model.group, model.noise)
        observed = operator.observed(model.noise)[..., None]
        dimension, log_determinant = (observed * self.by_channel).sum(1).unbind(1)
        cross = model.group.correlate(chunk.rows, self.templates)
        return Terms(cross, energy, self.norm(chunk), dimension, log_determinant, self.log_prior)

    def joint(self, chunk: Projection) -> Joint:
        """This much of the pass is differentiable."""
        terms, gain = self.model.gain.marginalised(self.terms(chunk))
        logits, constant, precision = self.model.row_noise.log_joint(terms)
        return Joint(logits, constant + terms.log_determinant, precision, gain)

    def e_step(self, chunk: Projection, hard: bool = False) -> Posterior:
        """With ``hard``, each row goes wholly to its best class and element."""
        logits, constant, precision, gain = self.joint(chunk)
        flat = logits.flatten(1)
        top = flat.amax(1, True)
        if hard:
            best = flat.argmax(1, True)
            flat.zero_().scatter_(1, best, 1)
        else:
            _exponentiate(flat, top)
        total = flat.sum(1, True)
        responsibilities = flat.mul_(total.reciprocal()).view_as(logits)
        log_likelihood = constant + total.log_().add_(top)[:, 0]

        first = second = responsibilities if precision is None else responsibilities * precision
        by_row = torch.ones_like(top[:, 0]) if precision is None else first.sum((1, 2))
        if gain is not None:
            first = first * gain[0]
            second = torch.addcmul(first * gain[0], responsibilities, gain[1])
        return Posterior(responsibilities, log_likelihood, by_row, first, second)

    def statistics(self, chunk: Projection, posterior: Posterior, per_row: bool) -> Statistics:
        """Of each row, or summed in float64. Either way they have a leading axis."""
        group, noise, operator = self.model.group, self.model.noise, chunk.operator
        signals = self.model.signals.to(chunk.rows.dtype) if per_row else self.model.signals

        @cache  # In the textbook's model, several of the posterior's fields are one tensor.
        def total(x: Tensor) -> Tensor:
            return x if per_row or len(x) == 1 else x.sum(0, True).to(noise.dof.dtype)

        second = total(posterior.second) if operator.shared else posterior.second
        predicted, curvature = operator.normal(signals, second, group, noise)
        if not (per_row or operator.shared):
            predicted, curvature = predicted.sum(0, True), curvature.sum(0, True)
        aligned = group.back_project(chunk.rows, posterior.first, per_row)
        residual = aligned - predicted
        explained = ((aligned + residual) * signals.conj()).real.sum(1)

        precision = posterior.precision
        squares = precision[:, None] * chunk.squares if per_row else precision[None] @ chunk.squares
        squares = squares.view(-1, *noise.dof.shape, 2)
        moments = (total(x).sum((1, 2)) for x in (posterior.first, posterior.second))
        return Statistics(
            total(torch.ones_like(precision)),
            total(posterior.log_likelihood),
            total(posterior.responsibilities),
            torch.stack([total(precision), *moments], 1),
            residual,
            curvature,
            squares[..., 0] + squares[..., 1] - explained,
            total(operator.observed(noise).expand(len(precision), -1))[..., None],
        )

    def summed(self, pairs: Iterable[tuple[Projection, Posterior]]) -> Statistics:
        """The statistics of any number of chunks, even of none."""
        model = self.model
        classes, channels, _ = shape = model.signals.shape
        shapes = [(), (), (classes, model.group.size), (3,), shape, shape, shape[1:], (channels, 1)]
        total = Statistics(*(model.weights.new_zeros((1, *x)) for x in shapes))
        total = replace(total, residual=total.residual + 0j)
        for chunk, posterior in pairs:
            total = total + self.statistics(chunk, posterior, per_row=False)
        return map_tensors(lambda x: x[0], total)

    def by_row(self, batch: Batch, hard: bool = False) -> Statistics:
        """The statistics of each row of a batch no larger than a chunk."""
        chunk = self.project(batch)
        return self.statistics(chunk, self.e_step(chunk, hard), per_row=True)

    def distances(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's mean squared distance from the model, and its squared norm, over the noise."""
        found = []
        for chunk in self.chunks([batch]):
            power = self.statistics(chunk, self.e_step(chunk), per_row=True).residual_power
            found.append([(power * self.model.noise.precision).sum((1, 2)), self.norm(chunk)])
        distance, norm = map(torch.cat, zip(*found, strict=True))
        return distance, norm

    def by_class(self, batch: Batch) -> Tensor:
        """``(n, K)``: each class's responsibility in float64, however small."""
        found = []
        for chunk in self.chunks([batch]):
            logits = self.joint(chunk).logits
            top = logits.amax(2, True)
            found.append(_exponentiate(logits, top).sum(2).log() + top[..., 0])
        return torch.cat(found).double().log_softmax(1).clamp_min(-600).exp()


def statistics(batches: Iterable[Batch], model: Model, hard: bool = False) -> Statistics:
    """One pass over ``batches``."""
    likelihood = Likelihood(model)
    return likelihood.summed((x, likelihood.e_step(x, hard)) for x in likelihood.chunks(batches))
