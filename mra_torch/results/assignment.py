"""Labelling observations with a fitted model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mra_torch.basis.base import Basis, Score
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
    offsets: Tensor | None = None  # (n, 2), for images: pixels from the box's centre, as (y, x)

    @classmethod
    def joined(cls, parts: Iterable["Assignment"]) -> "Assignment":
        columns: Any = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(torch.cat(column) for column in columns if column[0] is not None))


def scorer(model: Model) -> Score:
    """Readings of one image hold different noise, so each is scored against its noise alone."""
    likelihood = Likelihood(replace(model, row_noise=RowNoise()))

    def score(batch: Batch) -> Tensor:
        found = map(likelihood.terms, likelihood.chunks([batch]))
        return torch.cat([likelihood.e_step(x).log_likelihood + x.norm / 2 for x in found])

    return score


def _classify(likelihood: Likelihood, chunk: Projection) -> tuple[Tensor, Tensor, Tensor]:
    """Labels, shifts and class probabilities."""
    responsibilities = likelihood.e_step(likelihood.terms(chunk)).responsibilities
    probabilities = responsibilities.sum(2)
    labels = probabilities.argmax(1)
    within = responsibilities[torch.arange(len(labels), device=labels.device), labels]
    return labels, likelihood.model.group.estimate(within), probabilities


def _assign(chunk: Tensor, likelihood: Likelihood, basis: Basis, width: int) -> Assignment:
    """``width`` is the number of classes, spare ones included."""
    batch, faults, offsets = basis.read(chunk, scorer(likelihood.model))
    usable, classes = faults == 0, likelihood.model.num_classes
    batch = replace(batch, coefficients=torch.where(usable[:, None, None], batch.coefficients, 0))
    parts = [_classify(likelihood, part) for part in likelihood.chunks([batch])]
    labels, shifts, probabilities = map(torch.cat, zip(*parts, strict=True))
    kept = usable & (labels < classes)
    probabilities = pad(probabilities[:, :classes].float() * usable[:, None], (0, width - classes))
    shifts = basis.shift_values(shifts * kept)
    return Assignment(torch.where(kept, labels, -1), shifts, probabilities, offsets)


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
    for chunk in feed(source.chunks(size), device):
        with torch.no_grad(), full_precision():
            found = _assign(chunk, likelihood, basis, width)
        yield moved(found, source.device)
