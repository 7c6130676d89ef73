"""Labelling observations with a fitted model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mra_torch.basis.base import Basis, Score
from mra_torch.data.feed import feed
from mra_torch.data.source import Source
from mra_torch.data.team import moved
from mra_torch.devices import chunk_rows, full_precision, resolve_device
from mra_torch.errors import InputError
from mra_torch.estimation.likelihood import BITS, Likelihood
from mra_torch.estimation.model import Model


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
    likelihood = Likelihood(model.but(tail=math.inf))
    return lambda rows: (
        torch.cat([likelihood.posterior(x).evidence for x in likelihood.chunks([rows])]) / BITS
    )


def classify(likelihood: Likelihood, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Labels, shifts and class probabilities for one chunk of coefficients."""
    posterior, model, grid = likelihood.posterior(rows), likelihood.model, likelihood.grid
    probabilities = posterior.odds.sum(2) / posterior.total[:, None]
    labels = probabilities.argmax(1)
    odds = posterior.odds[torch.arange(len(rows), device=rows.device), labels]
    best = odds.argmax(1)
    if not model.fractional:
        return labels, best, probabilities
    around = (best[:, None] + torch.arange(-1, 2, device=rows.device)) % grid.points
    before, peak, after = odds.gather(1, around).log().double().unbind(1)
    vertex = ((after - before) / (2 * (2 * peak - before - after))).nan_to_num(0, 0, 0)
    return labels, (best + vertex) * (model.d / grid.points) % model.d, probabilities


def assign_chunk(chunk: Tensor, likelihood: Likelihood, basis: Basis, width: int) -> Assignment:
    """``width`` is the number of classes, spare ones included."""
    coefficients, faults, offsets = basis.read(chunk, scorer(likelihood.model))
    rows = torch.where((faults == 0)[:, None, None], coefficients, 0)
    parts = [classify(likelihood, part) for part in likelihood.chunks([rows])]
    labels, shifts, probabilities = map(torch.cat, zip(*parts, strict=True))
    classes = likelihood.model.num_classes
    kept = (faults == 0) & (labels < classes)
    probabilities = probabilities[:, :classes].float() * (faults == 0)[:, None]
    return Assignment(
        torch.where(kept, labels, -1),
        basis.shift_values(shifts * kept),
        torch.nn.functional.pad(probabilities, (0, width - classes)),
        offsets,
    )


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
            found = assign_chunk(chunk, likelihood, basis, width)
        yield moved(found, source.device)
