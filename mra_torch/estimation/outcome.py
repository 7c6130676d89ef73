"""What every method ends with: a model, and how far it may be from the truth."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fft import irfft

from mra_torch.estimation.model import Model, power
from mra_torch.shifts import canonical_shift, degrees_of_freedom, phases

# Above the first relative error the data are too few; the second is what more rows should reach.
TOO_FEW_ERROR, WANTED_ERROR = 0.2, 0.1


def has_signal(gain: float, parameters: float) -> bool:
    """Whether ``gain`` nats over no signal is more than ``parameters`` would find in pure noise."""
    return gain > 1.2 * parameters + 8


@dataclass(frozen=True)
class Errors:
    """The error of each signal: independent ``modes``, plus an error in each coefficient alone."""

    modes: Tensor  # (K, M, C, F): each is one standard deviation
    diagonal: Tensor  # (K, C, F): variances

    @property
    def by_coefficient(self) -> Tensor:
        return self.diagonal + power(self.modes).sum(1)

    def by_sample(self, d: int) -> Tensor:
        """``(K, C, d)`` variances."""
        flat = (self.diagonal * degrees_of_freedom(d, self.diagonal.device)).sum(2, True) / d
        return flat + torch.stack([irfft(x, n=d, norm="ortho").square().sum(0) for x in self.modes])

    def only(self, used: Tensor) -> "Errors":
        """Of the ``used (C, F)`` coefficients."""
        return Errors(self.modes * used, self.diagonal * used)

    def without_sliding(self, model: Model) -> "Errors":
        """Less the part that only shifts a signal, which is no error."""
        slide = (1j * model.omega * model.signals * (model.degrees > 0))[:, None]
        along = (self.modes * slide.conj() * model.degrees).real.sum((2, 3), True)
        length = (power(slide) * model.degrees).sum((2, 3), True).clamp_min(1e-300)
        return replace(self, modes=self.modes - along / length * slide)


@dataclass(frozen=True)
class Outcome:
    model: Model
    errors: Errors | None = None
    converged: bool = False
    found_signal: bool = True
    log_likelihood: float | None = None  # per row
    more_rows: float | None = None  # the factor on n that would reach WANTED_ERROR
    undetermined: bool = False  # no number of rows would do for this method
    criteria: dict[int, float] = field(default_factory=dict)  # by number of classes; lower wins

    def in_canonical_form(self) -> "Outcome":
        """Heaviest class first, each with its peak mid-row or, if shifts cluster, where rows have it."""
        model = self.model
        order = model.weights[: model.num_classes].argsort(descending=True, stable=True)
        order = torch.cat([order, torch.arange(model.num_classes, len(model), device=model.device)])
        model = model.select(order)
        shifts = torch.zeros_like(model.weights)
        if model.fractional and model.d % 2 == 0:  # Samples hold only the real part of the last.
            shifts = (model.signals[..., -1].square() * model.precision[:, -1]).sum(1).angle() / (2 * math.pi)
        model = model.shifted(shifts)
        if model.shift_prior is None:
            whole = canonical_shift(irfft(model.signals, n=model.d))
        else:
            position = torch.arange(model.d, device=model.device)
            centre = (model.shift_prior * phases(position, model.d, 2)[:, 1]).sum(1)
            whole = (centre.angle() * (-model.d / (2 * math.pi))).round()
        errors = self.errors
        if errors is not None:
            turn = phases(shifts + whole, model.d)[:, None, None]
            errors = Errors(errors.modes[order] * turn, errors.diagonal[order])
        model = model.shifted(whole)
        return replace(self, model=model if model.fractional else model.with_whole_shifts(), errors=errors)
