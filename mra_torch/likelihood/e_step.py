"""The one likelihood pass: each row's posterior over class and group element, and their sums.

EM, mini-batch EM, Newton's method, `assign`, the image averages and ``nn.Mixture`` all come here.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.core.devices import chunk_rows
from mra_torch.core.tensors import map_tensors
from mra_torch.data.pulse import PULSE
from mra_torch.data.rows import Rows
from mra_torch.model import Batch, Innovations, Mask, Model, Operator, Shifts, Statistics, Terms

# Above this ‖θ‖²/σ², a float32 residual would be a difference of numbers with too few digits.
MAX_FLOAT32_SNR = 2e4
LEAST_SHOWN = 0.5  # of a row. Less of it may match its signal well in several places.
LOG2_E = 1 / math.log(2)  # exp2 is more than twice as fast as exp


class Projection(NamedTuple):
    """A batch as the likelihood sees it."""

    rows: Tensor  # (n, C, F): Aᵀ y
    squares: Tensor  # (n, 2 C F): they add up to the rows' norms
    operator: Operator
    seen: Tensor  # (n, C, F): y itself, in the signals' coordinates
    group: Shifts  # the G elements that it sums over: all, or a window for each row and class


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
    """A model, made ready to score many rows in ``dtype``: by default, the least that will do.

    Up to the statistics, K counts each reflection of a class as a class. With ``whole`` it sums
    over every element of the group, however sharp the posteriors are.
    """

    def __init__(self, model: Model, dtype: torch.dtype | None = None, whole: bool = False) -> None:
        group, noise, precision = model.group, model.noise, model.noise.precision
        self.signals = model.reflections.variants(model.signals, model.d, model.row_length)
        energy = group.energy(self.signals, precision)
        if dtype is None:
            dtype = torch.float32 if float(energy.max()) < MAX_FLOAT32_SNR else torch.float64
        self.model, self.dtype = model, dtype
        self.complex = torch.promote_types(dtype, torch.complex64)
        self._templates = (self.signals * precision).to(self.complex)
        self._zoom = None if whole else group.zoom(model.signals, precision)
        self._correlate = None if self._zoom else group.correlator(self._templates)
        self.precision = precision.to(dtype).repeat_interleave(2)
        shifts = model.shift_distribution.log_probabilities(group.size)
        # In full, since adding a column to short rows is four times slower.
        log_prior = model.weights.log()[:, None].expand(-1, group.size) + shifts
        self.log_prior = model.reflections.log_prior(log_prior)
        # Taken from the rounded precision, whose error then cancels in the log likelihood.
        logs = (
            noise.dof * (precision.to(dtype) / noise.dof.clamp_min(1)).where(noise.dof > 0, 1).log()
        )
        self._shared = energy, noise.dof.sum()[None], logs.sum()[None] / 2

    @property
    def chunk_size(self) -> int:
        cells = len(self.signals) * (self._zoom or self.model.group).size
        return chunk_rows(2 * max(cells, self.signals.numel()), self.model.device)

    @cached_property
    def _whole(self) -> Likelihood:
        return Likelihood(self.model, self.dtype, whole=True)

    def _scorers(self, batch: Batch, in_order: bool) -> list[tuple[Likelihood, Batch]]:
        """A window might miss the posterior of a row that lacks many samples."""
        if self._zoom is None or not isinstance(batch.operator, Mask):
            return [(self, batch)]
        unsure = batch.operator.present.flatten(1).float().mean(1) < LEAST_SHOWN
        if not unsure.any():
            return [(self, batch)]
        if in_order:
            return [(self._whole, batch)]
        return [(self, batch[~unsure]), (self._whole, batch[unsure])]

    def chunks(self, batches: Iterable[Batch], in_order: bool = True) -> Iterator[Projection]:
        for batch in batches:
            for own, rows in self._scorers(batch, in_order):
                for part in rows.split(own.chunk_size):
                    PULSE.beat()
                    yield own.project(part)

    def project(self, batch: Batch) -> Projection:
        model = self.model
        batch = model.read(Batch(batch.coefficients.to(self.complex), batch.operator))
        rows = batch.coefficients
        operator = batch.operator.bound(model.group, model.noise, self.dtype)
        if model.outliers.rounds:
            assert isinstance(operator, Innovations)
            operator = self._reweighted(rows, operator)
        return self._projected(rows, operator)

    def _projected(self, rows: Tensor, operator: Operator) -> Projection:
        projected, squares = operator.project(rows, self.model.noise)
        chunk = Projection(projected, squares.flatten(1), operator, rows, self.model.group)
        if self._zoom is None:
            return chunk

        def scores(grid: Shifts) -> tuple[Tensor, Tensor]:
            """A row's own noise level moves no peak."""
            terms = self.model.gain.marginalised(self.terms(chunk._replace(group=grid)))[0]
            values = terms.cross.sub_(terms.energy.to(self.dtype), alpha=0.5)
            return values, terms.log_prior.to(self.dtype)

        return chunk._replace(group=self._zoom.window(scores))

    def _reweighted(self, rows: Tensor, operator: Innovations) -> Innovations:
        """With each sample's precision taken from its residual, as the alignment improves."""
        group, noise, weighted = self.model.group, self.model.noise, self.model.outliers.weighted
        signals = self.signals.to(rows)
        # Unaligned, a sample is an outlier only if no point of a signal is near it.
        values = operator.whitened(rows, group, noise).where(operator.weights > 0, torch.nan)
        values = (values - values.nanmedian(2, True).values).nan_to_num(0)
        peaks = Operator().whitened(signals, group, noise.with_means(False)).square().amax((0, 2))
        operator = operator.reweighted(*weighted(values.square() / (1 + peaks[:, None] / 4)))
        for _ in range(self.model.outliers.rounds):
            terms = self.terms(chunk := self._projected(rows, operator))
            posterior = self.e_step(terms)
            precision = posterior.precision[:, None, None]
            centre = chunk.group.average(signals, posterior.first / precision)
            values, fitted = (operator.whitened(x, group, noise) for x in (rows - centre, centre))
            doubt = (posterior.second * terms.energy).sum((1, 2), True)
            doubt = doubt - precision * (operator.weights * fitted.square()).sum((1, 2), True)
            spread = 1 + doubt.clamp_min(0) / terms.dimension[:, None, None].to(doubt)
            squares = values.square() * (precision / spread)
            operator = operator.reweighted(*weighted(squares))
        return operator.expanded(centre, squares)

    def terms(self, chunk: Projection) -> Terms:
        model, group, operator = self.model, chunk.group, chunk.operator
        energy, dimension, volume = self._shared
        if operator.is_identity:
            energy = group.at(energy)
        else:
            energy = operator.energy(self.signals, group, model.noise)
            dimension = (operator.observed(model.noise) * model.noise.dof.sum(1)).sum(1)
            volume = volume if (own := operator.log_determinant()) is None else own
        correlate = self._correlate or group.correlator(self._templates)
        cross, norm = correlate(chunk.rows), chunk.squares @ self.precision
        return Terms(cross, energy, norm, group.at(self.log_prior), dimension, volume)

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
        total = cache(
            lambda x: x if per_row else chunk.group.pooled(x) if x.ndim > 1 else x.sum()[None]
        )
        precision, squares = posterior.precision, chunk.squares
        squares = precision[:, None] * squares if per_row else precision[None] @ squares
        aligned = chunk.group.back_project(chunk.rows, posterior.first, per_row)
        return [*map(total, (torch.ones_like(precision), *posterior)), aligned, squares]

    def _statistics(
        self, sums: list[Tensor], operator: Operator, group: Shifts, weights: Tensor, per_row: bool
    ) -> Statistics:
        """``weights`` is the posterior's ``second``, which only the identity lets be summed first."""
        count, responsibilities, log_likelihood, precision, first, second, aligned, squares = sums
        model, signals = self.model, self.signals.to(aligned)
        predicted, curvature = operator.normal(signals, weights, group, model.noise, per_row)
        residual, squares = aligned - predicted, squares.view(-1, *model.noise.dof.shape, 2)
        explained = ((aligned + residual) * signals.conj()).real.sum(1)
        moments = torch.stack([precision, first.sum((1, 2)), second.sum((1, 2))], 1)
        power = operator.by_frequency(squares[..., 0] + squares[..., 1] - explained, model.noise)
        shares = operator.observed(model.noise)
        observed = (count[:, None] * (shares if per_row else shares.mean(0)))[..., None]
        posterior = log_likelihood, responsibilities, responsibilities[..., :0], moments
        curvature = curvature.expand(residual.shape)
        stats = Statistics(count, *posterior, residual, curvature, power, observed)
        return model.reflections.folded(stats, model.d, model.row_length)

    def summed(self, pairs: Iterable[tuple[Projection, Posterior]]) -> Statistics:
        """The statistics of any number of chunks: float32 inside one, and float64 across them."""
        zeros = self.model.weights.new_zeros
        one, cells = zeros(1), zeros((1, *self.log_prior.shape))
        aligned, squares = 0 * self.signals[None], zeros(len(self.precision))
        plain = [one, cells, one, one, cells, cells, aligned, squares]
        others: list[Statistics] = []  # the total of any rows with operators
        for chunk, posterior in pairs:
            sums = self._sums(chunk, posterior, per_row=False)
            if chunk.operator.is_identity:
                plain = list(map(Tensor.add, plain, sums, strict=True))
            else:
                stats = self._statistics(
                    sums, chunk.operator, chunk.group, posterior.second, per_row=False
                )
                others = [reduce(add, others, map_tensors(lambda x: one + x, stats))]
        stats = self._statistics(plain, Operator(), self.model.group, plain[5], per_row=False)
        total = reduce(add, others, stats)
        return map_tensors(lambda x: x[0], total)

    def by_row(self, batch: Batch, hard: bool = False) -> Statistics:
        """The statistics of each row of a batch no larger than a chunk."""
        PULSE.beat()
        chunk = self.project(batch)
        posterior = self.e_step(self.terms(chunk), hard)
        sums = self._sums(chunk, posterior, per_row=True)
        return self._statistics(sums, chunk.operator, chunk.group, posterior.second, per_row=True)

    def distances(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's squared distance from the model, over its degrees of freedom and its norm."""
        found = []
        for terms in map(self.terms, self.chunks([batch])):
            posterior = self.e_step(terms._replace(cross=terms.cross.clone()))
            fit = posterior.second * terms.energy.to(self.dtype)
            fit.addcmul_(posterior.first, terms.cross, value=-2)
            distance = posterior.precision * terms.norm + fit.sum((1, 2))
            found.append((distance / terms.dimension.clamp_min(1), distance / (terms.norm + 1e-30)))
        mean, relative = map(torch.cat, zip(*found, strict=True))
        return mean, relative

    def by_class(self, batch: Batch, variants: bool = False) -> Tensor:
        """``(n, K)``: the responsibility of each class, or each variant, in float64 however small."""
        found, classes = [], len(self.signals if variants else self.model)
        for chunk in self.chunks([batch]):
            logits = self.joint(self.terms(chunk)).logits.reshape(len(chunk.rows), classes, -1)
            top = logits.amax(2, True)
            found.append(_exponentiate(logits, top).sum(2).log() + top[..., 0])
        return torch.cat(found).double().log_softmax(1).clamp_min(-600).exp()


def statistics(batches: Iterable[Batch], model: Model, hard: bool = False) -> Statistics:
    """One pass over ``batches``."""
    likelihood = Likelihood(model)
    chunks = likelihood.chunks(batches, in_order=False)
    return likelihood.summed((x, likelihood.e_step(likelihood.terms(x), hard)) for x in chunks)


def pass_over(rows: Rows, model: Model, hard: bool = False) -> Statistics:
    """One pass over all rows. Copies of a row are no further evidence, so they share its weight."""
    stats = rows.total(statistics, model, hard)
    return stats if rows.copies == 1 else stats * (1 / rows.copies)
