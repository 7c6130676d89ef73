"""The moment fit as a differentiable layer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mra_torch.api.checks import check_feasible
from mra_torch.assumptions.options import Options
from mra_torch.core.devices import CPU, chunk_rows, full_precision
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_CLASSES, check_count, check_range
from mra_torch.core.shifts import canonical_shift, shift
from mra_torch.invariants.sums import device_index, sum_invariants
from mra_torch.invariants.tables import Table, table
from mra_torch.moments.fit import MomentFit
from mra_torch.moments.mean_invariants import MeanInvariants
from mra_torch.moments.problem import MomentProblem
from mra_torch.moments.search import FIRST_ROUNDS, confirmed
from mra_torch.nn.layer import RowLayer, invariants, spectrum

NEWTON_STEPS = 8  # Each doubles the correct digits, so this is ample.
HESSIAN_VALUES = 1 << 20  # products held at once while the Hessian is formed


class Recovered(NamedTuple):
    signals: Tensor  # (..., K, d) or (..., K, C, d)
    weights: Tensor  # (..., K)


def _mean_invariants(rows: Tensor, entries: Table) -> Tensor:
    """Differentiably, keeping no row's products: the backward pass forms them again by chunks."""
    if not rows.requires_grad:
        return sum_invariants(spectrum(rows), entries) / len(rows)
    index = device_index(entries, rows.device)

    def summed(chunk: Tensor) -> Tensor:
        values = invariants(chunk, index)
        return torch.complex(values.real.sum(1), values.imag.sum(1))

    chunks = rows.split(chunk_rows(4 * len(index), rows.device))
    sums = [checkpoint(summed, chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum(0) / len(rows)


def _gradient(problem: MomentProblem, unknowns: Tensor) -> Tensor:
    return torch.func.grad(lambda x: problem.cost(x[None])[0])(unknowns)


def _inverse_hessian(problem: MomentProblem, unknowns: Tensor) -> Tensor:
    """A pseudo-inverse, since adding a constant to the logits changes nothing."""
    chunk = max(1, HESSIAN_VALUES // (len(problem.moments) * problem.num_classes))
    hessian = torch.func.jacrev(lambda x: _gradient(problem, x), chunk_size=chunk)(unknowns)
    return torch.linalg.pinv(hessian, rtol=1e-11, hermitian=True)


class Recover(RowLayer):
    """A set of rows ``(..., n, d)`` to K signals and weights, by the moment fit.

    Classes come heaviest first, each with the peak of its first channel at sample ``d // 2``. First
    derivatives come from the implicit function theorem with the exact Hessian, so memory does not
    grow with the solver's steps.
    """

    def __init__(
        self,
        d: int,
        num_classes: int,
        channels: int | None = None,
        *,
        sigma: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(d, channels)
        self.num_classes = check_count("Recover's num_classes", num_classes, 1, MAX_CLASSES)
        self.sigma = None if sigma is None else check_range("Recover's sigma", sigma)
        self.seed = seed
        check_feasible("moments", self.num_classes, self.channels or 1, self.d, Options(), CPU)

    @full_precision()
    def forward(self, observations: Tensor) -> Recovered:
        rows = self.rows(observations, "n")
        if rows.shape[-3] < self.num_classes or not rows.numel() or not rows.isfinite().all():
            raise InputError(
                f"Recover expected sets of at least {self.num_classes} finite rows, got shape "
                f"{tuple(observations.shape)}."
            )
        found = [self._solve(one.double()) for one in rows.reshape(-1, *rows.shape[-3:])]
        signals, weights = (torch.stack(x).to(rows.dtype) for x in zip(*found, strict=True))
        batch = (*rows.shape[:-3], self.num_classes)
        return Recovered(signals.reshape(*batch, *self.row_shape), weights.reshape(batch))

    def _solve(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        # The answer does not depend on the units, so they need no gradient.
        offset = rows.detach().mean((0, 2))[:, None]
        scale = rows.detach().var(2).mean(0).sqrt()[:, None]
        if not scale.all():
            raise InputError("Recover expected rows that vary, got constant ones.")
        entries = table(self.d, rows.shape[1], 3)
        values = _mean_invariants((rows - offset) / scale, entries)
        noise = None if self.sigma is None else (self.sigma / scale[:, 0]).square()

        def fit_to(moments: Tensor) -> MomentFit:
            data = MeanInvariants(entries, moments, len(rows))
            return MomentFit(data, self.num_classes, noise, prior=False)

        with torch.no_grad():
            fixed = fit_to(values.detach())
            rough = confirmed(fixed.solve(self.seed, FIRST_ROUNDS), self.seed)
            unknowns, problem = fixed.polish(rough.unknowns[None], 1e-10).unknowns, fixed.problem
            for _ in range(NEWTON_STEPS):
                inverse = _inverse_hessian(problem, unknowns)
                step = inverse @ _gradient(problem, unknowns)
                if not step.abs().max() < 0.1:  # no strict minimum is near, so stay
                    break
                unknowns = unknowns - step
                if step.abs().max() < 1e-7:  # Convergence is quadratic: what is left is rounding.
                    break
        fit = fit_to(values)
        if values.requires_grad:
            gradient = _gradient(fit.problem, unknowns)
            unknowns = unknowns - inverse @ (gradient - gradient.detach())
        model = fit.model(unknowns)
        order = model.weights.argsort(descending=True, stable=True)
        signals = (torch.fft.irfft(model.signals, n=self.d, norm="ortho") * scale + offset)[order]
        return shift(signals, canonical_shift(signals)[:, None]), model.weights[order]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_classes={self.num_classes}, sigma={self.sigma}"
