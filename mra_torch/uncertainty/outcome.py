"""What every method ends with: a model, and how far it may be from the truth."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mra_torch.core.shifts import degrees_of_freedom, phases, real_irfft
from mra_torch.core.tensors import power
from mra_torch.model import Batch, Model
from mra_torch.uncertainty.misfit import Misfit, misfit_of

# Above the first relative error the data are too few; the second is what more rows should reach.
TOO_FEW_ERROR, WANTED_ERROR = 0.2, 0.1
# Tuned: fitted to pure noise, the model finds maxima whose curvature claims about this error.
NOISE_ERROR = 0.43
HOPELESS = 1e6  # stands for the relative error of signals that have vanished


def has_signal(model: Model, gain: float, spectrum: Tensor, count: float) -> bool:
    """Whether ``count`` rows with this power ``spectrum (C, F)`` are more than the model's noise.

    A fit to pure noise gains up to 1.4 nats per parameter. A signal too weak to ``gain`` more than
    that still shows in the spectrum, unless the noise is allowed a spectrum of its own.
    """
    if gain > 2 * model.dimension * model.num_classes + 10:
        return True
    noise = model.noise.with_means(False).nearest(spectrum)
    ratios = spectrum.clamp_min(1e-300) / noise.variance.clamp_min(1e-300)
    statistic = count * (noise.dof * (ratios - 1 - ratios.log())).sum() / 2
    freed = ((noise.dof > 0).sum() - len(spectrum)).clamp_min(1).double()
    return float(torch.special.gammaincc(freed / 2, statistic)) < 1e-4


def relative_error(model: Model, variance: Tensor) -> float:
    """The error that coefficients with this ``variance (K, C, F)`` amount to."""
    size = (power(model.signals) * model.noise.dof).sum().clamp_min(1e-300)
    return min(float(((variance * model.noise.dof).sum() / size).sqrt()), HOPELESS)


def near_the_floor(
    model: Model, errors: Errors, count: float, shrink: bool
) -> tuple[Model, Errors]:
    """Allow for the other maxima that a quadratic approximation does not see.

    They matter as the error that comes from not knowing the shifts nears ``NOISE_ERROR``.
    """
    variance = errors.by_coefficient
    aligned = variance.minimum(model.noise.variance / (count * model.weights[:, None, None]))
    error = relative_error(model, variance - aligned)
    factor = max(1 / max(1 - (error / NOISE_ERROR) ** 2, error**2), 1)
    signals = model.signals.clone()
    signals[..., 1:] *= 1 - shrink * error**2 * (factor - 1) / 2
    return replace(model, signals=signals), errors.inflated(factor)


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
        return flat + torch.stack(
            [real_irfft(x, n=d, norm="ortho").square().sum(0) for x in self.modes]
        )

    def inflated(self, factor: float) -> Errors:
        """With every variance multiplied by ``factor``."""
        return Errors(self.modes * factor**0.5, self.diagonal * factor)

    def shown(self, model: Model) -> Errors:
        """In the rows' coordinates."""
        return Errors(model.shown(self.modes), model.shown_variance(self.diagonal))

    def widened(self, variance: Tensor) -> Errors:
        """With this much more ``variance (K, C, F)`` in each coefficient alone."""
        return replace(self, diagonal=self.diagonal + variance)

    def with_modes(self, modes: Tensor) -> Errors:
        return replace(self, modes=torch.cat([self.modes, modes], 1))

    def only(self, used: Tensor) -> Errors:
        """Of the ``used (C, F)`` coefficients."""
        return Errors(self.modes * used, self.diagonal * used)

    def without_sliding(self, model: Model) -> Errors:
        """Less the part that only shifts a signal, which is no error."""
        slide = (model.derivative * (model.noise.dof > 0))[:, None]
        along = (self.modes * slide.conj() * model.noise.dof).real.sum((2, 3), True)
        length = (power(slide) * model.noise.dof).sum((2, 3), True).clamp_min(1e-300)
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
    misfit: Misfit | None = None  # if rows were at hand to show it
    criteria: dict[int, float] = field(default_factory=dict)  # by number of classes; lower wins

    def checked(self, sample: Batch, count: int, seed: int) -> Outcome:
        """With its goodness of fit on a ``sample`` of ``count`` rows, and errors that allow for it."""
        assert self.errors is not None
        misfit = misfit_of(self.model, sample, count, seed)
        return replace(self, errors=self.errors.with_modes(misfit.modes), misfit=misfit)

    def in_canonical_form(self) -> Outcome:
        """Heaviest class first, each with its peak mid-row or, if shifts cluster, where rows have it."""
        order = self.model.by_weight()
        model = self.model.select(order)
        fraction = model.group.canonical_fraction(model.signals, model.noise.precision)
        model = model.shifted(fraction)
        whole, errors = model.canonical_shift(), self.errors
        if errors is not None:
            turn = phases(fraction + whole, model.d)[:, None, None]
            errors = Errors(errors.modes[order] * turn, errors.diagonal[order])
        return replace(self, model=model.shifted(whole), errors=errors)
