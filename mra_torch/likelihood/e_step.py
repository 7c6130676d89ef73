"""The one likelihood pass: each row's posterior over class and group element, and their sums.

EM, mini-batch EM, Newton's method, `assign`, the image averages and ``nn.Mixture`` all come here.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.core.devices import chunk_rows
from mra_torch.core.tensors import map_tensors
from mra_torch.model import Batch, Model, Operator, Statistics, Terms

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
        group, noise, precision = model.group, model.noise, model.noise.precision
        energy = group.energy(model.signals, precision)
        if dtype is None:
            dtype = torch.float32 if float(energy.max()) < MAX_FLOAT32_SNR else torch.float64
        self.model, self.dtype = model, dtype
        self.complex = torch.promote_types(dtype, torch.complex64)
        self.correlate = group.correlator((model.signals * precision).to(self.complex))
        self.precision = precision.to(dtype).repeat_interleave(2)
        shifts = model.shift_distribution.log_probabilities(group.size)
        # In full, since adding a column to short rows is four times slower.
        self.log_prior = model.weights.log()[:, None].expand(-1, group.size) + shifts
        # Taken from the rounded precision, whose error then cancels in the log likelihood.
        logs = torch.xlogy(noise.dof, precision.to(dtype) / noise.dof.clamp_min(1))
        self._by_channel = torch.stack([noise.dof, logs / 2]).sum(2, True)
        self._shared = (energy, *self._by_channel.sum(1))

    @property
    def chunk_size(self) -> int:
        model = self.model
        widest = max(len(model) * model.group.size, model.signals.numel())
        return chunk_rows(2 * widest, model.device)

    def chunks(self, batches: Iterable[Batch]) -> Iterator[Projection]:
        for batch in batches:
            yield from map(self.project, batch.split(self.chunk_size))

    def project(self, batch: Batch) -> Projection:
        rows = batch.coefficients.to(self.complex)
        rows, squares = batch.operator.project(rows, self.model.group, self.model.noise)
        return Projection(rows, squares.flatten(1), batch.operator)

    def terms(self, chunk: Projection) -> Terms:
        model, operator, (energy, *sizes) = self.model, chunk.operator, self._shared
        if not operator.shared:
            energy = operator.energy(model.signals, model.group, model.noise)
            sizes = list((self._by_channel * operator.observed(model.noise).T).sum(1))
        norm = chunk.squares @ self.precision
        return Terms(self.correlate(chunk.rows), energy, norm, self.log_prior, *sizes)

    def joint(self, terms: Terms) -> Joint:
        """This much of the pass is differentiable. It uses up ``terms.cross``."""
        terms, gain = self.model.gain.marginalised(terms)
        logits, constant, precision = self.model.row_noise.log_joint(terms)
        return Joint(logits, constant + terms.log_determinant, precision, gain)

    def e_step(self, terms: Terms, hard: bool = False) -> Posterior:
        """With ``hard``, each row goes wholly to its best class and element."""
        logits, constant, precision, gain = self.joint(terms)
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

    def _sums(self, chunk: Projection, posterior: Posterior, per_row: bool) -> list[Tensor]:
        """The count, the posterior's fields, the aligned rows and their squares, on a first axis."""
        # In the textbook's model, several of the posterior's fields are one tensor.
        total = cache(lambda x: x if per_row else x.sum(0, True))
        precision, squares = posterior.precision, chunk.squares
        squares = precision[:, None] * squares if per_row else precision[None] @ squares
        aligned = self.model.group.back_project(chunk.rows, posterior.first, per_row)
        return [*map(total, (torch.ones_like(precision), *posterior)), aligned, squares]

    def _statistics(self, sums: list[Tensor], operator: Operator) -> Statistics:
        """``sums`` are over rows that share their operator, or have an entry for each row."""
        count, responsibilities, log_likelihood, precision, first, second, aligned, squares = sums
        group, noise, signals = self.model.group, self.model.noise, self.model.signals.to(aligned)
        predicted, curvature = operator.normal(signals, second, group, noise)
        residual, squares = aligned - predicted, squares.view(-1, *noise.dof.shape, 2)
        explained = ((aligned + residual) * signals.conj()).real.sum(1)
        moments = torch.stack([precision, first.sum((1, 2)), second.sum((1, 2))], 1)
        power = operator.by_frequency(squares[..., 0] + squares[..., 1] - explained, noise)
        observed = (count[:, None] * operator.observed(noise))[..., None]
        return Statistics(
            count, log_likelihood, responsibilities, moments, residual, curvature, power, observed
        )

    def summed(self, pairs: Iterable[tuple[Projection, Posterior]]) -> Statistics:
        """The statistics of any number of chunks: float32 inside one, and float64 across them."""
        model, zeros = self.model, self.model.weights.new_zeros
        cells, signals = zeros((1, len(model), model.group.size)), 0 * model.signals[None]
        one, squares = zeros(1), zeros(len(self.precision))
        sums = [one, cells, one, one, cells, cells, signals, squares]
        others: list[Statistics] = []  # the total of any rows with operators of their own
        for chunk, posterior in pairs:
            if chunk.operator.shared:
                sums = list(map(Tensor.add, sums, self._sums(chunk, posterior, per_row=False)))
            else:
                stats = self._statistics(self._sums(chunk, posterior, per_row=True), chunk.operator)
                stats = map_tensors(lambda x: one + x.sum(0, True), stats)
                others = [reduce(add, others, stats)]
        total = reduce(add, others, self._statistics(sums, Operator()))
        total = replace(total, curvature=total.curvature.expand_as(total.residual))
        return map_tensors(lambda x: x[0], total)

    def by_row(self, batch: Batch, hard: bool = False) -> Statistics:
        """The statistics of each row of a batch no larger than a chunk."""
        chunk = self.project(batch)
        sums = self._sums(chunk, self.e_step(self.terms(chunk), hard), per_row=True)
        return self._statistics(sums, chunk.operator)

    def distances(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's squared distance from the model, over its degrees of freedom and its norm."""
        found = []
        for terms in map(self.terms, self.chunks([batch])):
            posterior = self.e_step(terms._replace(cross=terms.cross.clone()))
            fit = posterior.second * terms.energy.to(self.dtype)
            fit.addcmul_(posterior.first, terms.cross, value=-2)
            distance = posterior.precision * terms.norm + fit.sum((1, 2))
            found.append((distance / terms.dimension, distance / terms.norm))
        mean, relative = map(torch.cat, zip(*found, strict=True))
        return mean, relative

    def by_class(self, batch: Batch) -> Tensor:
        """``(n, K)``: each class's responsibility in float64, however small."""
        found = []
        for chunk in self.chunks([batch]):
            logits = self.joint(self.terms(chunk)).logits
            top = logits.amax(2, True)
            found.append(_exponentiate(logits, top).sum(2).log() + top[..., 0])
        return torch.cat(found).double().log_softmax(1).clamp_min(-600).exp()


def statistics(batches: Iterable[Batch], model: Model, hard: bool = False) -> Statistics:
    """One pass over ``batches``."""
    likelihood = Likelihood(model)
    chunks = likelihood.chunks(batches)
    return likelihood.summed((x, likelihood.e_step(likelihood.terms(x), hard)) for x in chunks)
