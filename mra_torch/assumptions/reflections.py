"""Rows that hold their signal reversed, or upside down. `mirror` and `gain` decide on these."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mra_torch.assumptions.base import DECISIVE, Revision
from mra_torch.assumptions.noise import apparent_snr
from mra_torch.assumptions.shapes import doubt, takes_shapes
from mra_torch.assumptions.shift_distribution import LearnedDistribution
from mra_torch.core.shifts import phases
from mra_torch.likelihood.e_step import Likelihood, statistics
from mra_torch.likelihood.em import CLASS_PSEUDOCOUNT
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.model import Batch, Model, Reflections, Statistics

MIRROR, SIGN = 1, 2  # the axes of the probabilities
SHARE_ROWS = 400  # enough to show a share of 2%
# With as many reflected as this, the rows may be symmetric in a way that the classes have absorbed.
LARGE_SHARE = 0.2
CLOSE_FIT = 30.0  # the signals' power over the residuals'. Tuned on outlines.


def _backwards(values: Tensor) -> Tensor:
    """With the shifts of the last axis negated."""
    return values.flip(-1).roll(1, -1)


def reflect(signals: Tensor, mirrored: bool, negated: bool, d: int, row_length: int) -> Tensor:
    """Coefficients ``(..., F)`` reversed about the middle of a row, or negated."""
    if mirrored:
        last = torch.full((), row_length - 1, device=signals.device)
        signals = signals.conj() * phases(last, d).to(signals.dtype)
    return -signals if negated else signals


@dataclass(frozen=True, eq=False)
class Reflected(Reflections):
    """Each class has its own shares of reflected rows. A row is reversed after it is shifted."""

    kind = "learned"
    schema: ClassVar = {"probabilities": "probabilities"}

    probabilities: Tensor  # (K, 1 or 2, 1 or 2): by whether mirrored, and whether negated

    @property
    def elements(self) -> list[tuple[bool, bool]]:
        mirrors, signs = ((False, True)[:size] for size in self.probabilities.shape[1:])
        return list(product(mirrors, signs))

    def variants(self, signals: Tensor, d: int, row_length: int) -> Tensor:
        reflected = [reflect(signals, *x, d, row_length) for x in self.elements]
        return torch.stack(reflected, 1).flatten(0, 1)

    def log_prior(self, of_classes: Tensor) -> Tensor:
        shifts = [
            _backwards(of_classes) if mirrored else of_classes for mirrored, _ in self.elements
        ]
        shares = self.probabilities.flatten(1)[..., None]
        return (torch.stack(shifts, 1) + shares.log()).flatten(0, 1)

    def folded(self, stats: Statistics, d: int, row_length: int) -> Statistics:
        def apart(values: Tensor) -> Tensor:
            return values.unflatten(1, (-1, len(self.elements)))

        cells, residuals = apart(stats.responsibilities), apart(stats.residual).unbind(2)
        pairs = zip(cells.unbind(2), residuals, self.elements, strict=True)
        back = [(_backwards(p) if x[0] else p, reflect(r, *x, d, row_length)) for p, r, x in pairs]
        shifts, residual = (torch.stack(x).sum(0) for x in zip(*back, strict=True))
        curvature = apart(stats.curvature).sum(2)
        stats = replace(stats, responsibilities=shifts, variants=cells.sum(3))
        return replace(stats, residual=residual, curvature=curvature)

    @property
    def num_parameters(self) -> int:
        return self.probabilities.numel() - len(self.probabilities)

    def updated(self, stats: Statistics) -> Self:
        counts = stats.variants + CLASS_PSEUDOCOUNT
        return type(self)((counts / counts.sum(1, True)).view_as(self.probabilities))

    def improvement(self, old: Self, stats: Statistics) -> Tensor:
        ratios = (self.probabilities / old.probabilities).flatten(1)
        return (stats.variants * ratios.log()).sum()

    def select(self, classes: Any) -> Self:
        return type(self)(self.probabilities[classes])


def _probabilities(model: Model) -> Tensor:
    if isinstance(model.reflections, Reflected):
        return model.reflections.probabilities
    return model.weights.new_ones((len(model), 1, 1))


def reflects(model: Model, axis: int) -> bool:
    return _probabilities(model).shape[axis] == 2


def with_reflection(model: Model, axis: int, wanted: bool) -> Model:
    """With half the rows reflected, or with none, unless it is so already."""
    if wanted == reflects(model, axis):
        return model
    model = upright(model)
    shares = _probabilities(model)
    shares = torch.cat([shares / 2] * 2, axis) if wanted else shares.sum(axis, True)
    return replace(model, reflections=Reflected(shares) if shares[0].numel() > 1 else Reflections())


def upright(model: Model) -> Model:
    """The same model, with each signal the way that most of its rows have it."""
    shares, signals, distribution = _probabilities(model), model.signals, model.shift_distribution
    for axis in (MIRROR, SIGN):
        if shares.shape[axis] == 2:
            turned = (shares.sum(3 - axis)[:, 1] > 0.5)[:, None, None]
            reflected = reflect(signals, axis == MIRROR, axis == SIGN, model.d, model.row_length)
            signals = reflected.where(turned, signals)
            shares = shares.flip(axis).where(turned, shares)
            if axis == MIRROR and isinstance(distribution, LearnedDistribution):
                shifts = distribution.probabilities
                distribution = LearnedDistribution(_backwards(shifts).where(turned[:, 0], shifts))
            model = replace(model, signals=signals, reflections=Reflected(shares))
    return replace(model, shift_distribution=distribution)


def evidence(model: Model, axis: int, rows: Batch) -> tuple[float, float]:
    """At its present signals: the share of ``rows`` that are reflected, and the nats owed to that."""
    plain = with_reflection(model, axis, False)
    both = with_reflection(plain, axis, True)
    shares = Likelihood(both).by_class(rows, variants=True)
    ratios = shares.view(len(rows), *_probabilities(both).shape).sum((1, 4 - axis))
    share = ratios.new_tensor(0.5)
    for _ in range(6):
        share = (share * ratios[:, 1] / torch.lerp(ratios[:, 0], ratios[:, 1], share)).mean()
    nats = (torch.lerp(ratios[:, 0], ratios[:, 1], share) / ratios[:, 0]).log().sum()
    if nats > DECISIVE / 2 and model.outliers.rounds:  # Their weights may suit the one variant.
        both = replace(both, reflections=both.reflections.updated(statistics([rows], both)))
        nats = statistics([rows], both).log_likelihood - statistics([rows], plain).log_likelihood
    return float(share), float(nats)


def rivals(model: Model, axis: int, pilot: Batch, null: Model) -> list[Model]:
    """``model`` with the reflection, unless the rows are plainly without it, or cannot be aligned."""
    # A fit that lacks the reflection may have passed its signal off as the noise's colour.
    snr = max(float(model.row_snr.max()), apparent_snr(null), apparent_snr(model))
    if reflects(model, axis) or snr < ALIGNABLE_SNR:
        return []
    share, nats = evidence(model, axis, pilot[:SHARE_ROWS])
    # Classes that leave next to nothing of smooth rows have absorbed no reflection.
    close = takes_shapes(model, null) and float(model.row_snr.min()) > CLOSE_FIT * model.dimension
    least = DECISIVE + doubt(model, null, len(pilot[:SHARE_ROWS]))
    wanted = (share > LARGE_SHARE and not close) or nats > least
    return [with_reflection(model, axis, True)] * wanted


def tested(fit: Fit, axis: int, sample: Batch) -> Revision | None:
    """The reflection taken on, or dropped, at the fit's own signals."""
    model, rows = fit.estimate, sample[: max(SHARE_ROWS, fit.count // 200)]
    if reflects(model, axis):
        idle = evidence(model, axis, sample[: 4 * len(rows)])[1] < DECISIVE / 2
        return Revision(with_reflection(model, axis, False), 0.0) if idle else None
    nats = (evidence(model, axis, rows)[1] - DECISIVE) * fit.count / len(rows)
    return Revision(with_reflection(model, axis, True), nats) if nats > 0 else None
