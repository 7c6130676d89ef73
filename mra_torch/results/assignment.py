"""Labelling observations with a fitted model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mra_torch.basis.base import Basis, Reading, Score
from mra_torch.core.devices import chunk_rows, full_precision, resolve_device
from mra_torch.core.errors import InputError
from mra_torch.core.tensors import moved
from mra_torch.data.feed import feed
from mra_torch.data.source import Source
from mra_torch.likelihood.e_step import Likelihood, Projection
from mra_torch.model import Batch, Model, RowNoise


@dataclass(frozen=True)
class Assignment:
    """For each of n observations. One that is set aside has label -1, shift 0 and no probability."""

    labels: Tensor  # (n,): the most probable class
    shifts: Tensor  # (n,): the row is about ``roll(signal, shift)``; for images, degrees
    probabilities: Tensor  # (n, K): of each class
    offsets: Tensor | None  # (n, 2), for images: pixels from the box's centre, as (y, x)
    gains: Tensor  # (n,): the factor on the signal, with its sign
    mirrored: Tensor  # (n,): whether the signal is reversed before that roll

    @classmethod
    def joined(cls, parts: Iterable[Assignment]) -> Assignment:
        columns: Any = zip(*(vars(part).values() for part in parts), strict=True)
        joined: Any = (None if column[0] is None else torch.cat(column) for column in columns)
        return cls(*joined)


def scorer(model: Model) -> Score:
    """Readings of one image hold different noise, so each is scored against its noise alone."""
    likelihood = Likelihood(replace(model, row_noise=RowNoise()))

    def score(batch: Batch) -> Tensor:
        found = map(likelihood.terms, likelihood.chunks([batch]))
        return torch.cat([likelihood.e_step(x).log_likelihood + x.norm / 2 for x in found])

    return score


def _classify(likelihood: Likelihood, chunk: Projection) -> tuple[Tensor, ...]:
    """Labels, shifts, class probabilities, gains, and whether each row is mirrored, and has any sample."""
    model, posterior = likelihood.model, likelihood.e_step(terms := likelihood.terms(chunk))
    by_variant = posterior.responsibilities.sum(2).unflatten(1, (len(model), -1))
    probabilities, rows = by_variant.sum(2), torch.arange(len(by_variant), device=model.device)
    labels = probabilities.argmax(1)
    reflections = by_variant[rows, labels].argmax(1)
    best = rows, labels * by_variant.shape[2] + reflections
    mirrored, negated = torch.tensor(model.reflections.elements, device=model.device)[reflections].T
    within, gains = posterior.responsibilities[best], 1 - 2 * negated.float()
    if model.gain.scales_rows:
        gains *= posterior.first[best].sum(1) / within.sum(1) / posterior.precision
    shifts = model.edges.reported(chunk.group.estimate(within, best[1]), model.d)
    return labels, shifts, probabilities, gains, mirrored, (terms.dimension > 0.5).expand(len(rows))


def _assign(reading: Reading, likelihood: Likelihood, basis: Basis, width: int) -> Assignment:
    """``width`` is the number of classes, spare ones included."""
    batch, faults, offsets = reading
    usable, classes = faults == 0, likelihood.model.num_classes
    batch = replace(batch, coefficients=torch.where(usable[:, None, None], batch.coefficients, 0))
    parts = [_classify(likelihood, part) for part in likelihood.chunks([batch])]
    labels, shifts, probabilities, gains, mirrored, seen = map(torch.cat, zip(*parts, strict=True))
    usable &= seen
    kept = usable & (labels < classes)
    probabilities = probabilities[:, :classes].float().where(usable[:, None], 0)
    found = labels.where(kept, -1), basis.shift_values(shifts.where(kept, 0), likelihood.model.d)
    probabilities = pad(probabilities, (0, width - classes))
    return Assignment(*found, probabilities, offsets, gains.where(kept, 0), mirrored & kept)


def assign_chunks(
    source: Source, model: Model, basis: Basis, width: int, device: Any
) -> Iterator[Assignment]:
    if source.shape[1:] != basis.shape or source.is_complex != basis.is_complex or not len(source):
        raise InputError(
            f"This result was fitted to {'complex ' * basis.is_complex}observations of shape "
            f"{basis.shape}, but {source.name} has {'complex ' * source.is_complex}shape {source.shape}."
        )
    device = resolve_device(device, source.device)
    likelihood, basis = Likelihood(moved(model, device)), moved(basis, device)
    size = chunk_rows(torch.Size(basis.shape).numel(), device)
    with torch.no_grad(), full_precision():
        read = basis.reader(likelihood.model, scorer(likelihood.model))
    chunks: Iterator[Any] = source.picks(size) if basis.reads_picks else source.chunks(size)
    for chunk in feed(chunks, device):
        with torch.no_grad(), full_precision():
            found = _assign(read(chunk), likelihood, basis, width)
        yield moved(found, source.device)
