"""Do the rows' means belong to the signals, or has each row a baseline of its own?

A baseline is noise without bound at frequency 0, so that coefficient leaves the likelihood.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_ROWS, Assumption, Revision
from mra_torch.assumptions.noise import ColouredNoise, price, score_test
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.likelihood.fit import Fit
from mra_torch.model import NOISE_FLOOR, Batch, Model

# Means are tried while their variance is within this factor of the noise beside them. Tuned.
PLAUSIBLE = 2.0


def _with_class_means(model: Model, rows: Batch) -> Model:
    """Fill in frequency 0 where it is left out: each class's mean, and the variance about it.

    Regressing on the responsibilities is unbiased however uncertain they are. Classes keep a common
    mean unless the difference stands out from the baselines.
    """
    left_out = model.noise.dof[:, 0] == 0
    if not left_out.any():
        return model
    p, means = Likelihood(model).by_class(rows), rows.coefficients[:, :, 0].real.double()
    centre, gram = means.mean(0), p.T @ p
    ridge = 1e-9 * len(p) * torch.eye(len(model), dtype=p.dtype, device=p.device)
    fitted = torch.linalg.solve(gram + ridge, p.T @ (means - centre))
    total, explained = (means - centre).square().sum(0), (fitted * (gram @ fitted)).sum(0)
    fitted = fitted * (explained * len(p) > (total - explained) * (len(model) - 1) * 2)  # the AIC
    spread = (total - p.sum(0) @ fitted.square()) / len(p)
    if float(p.amax(1).mean()) > 0.999:  # the same, without the difference of large numbers
        spread = (means - centre - p @ fitted).square().mean(0)
    signals, variance = model.signals.clone(), model.noise.variance.clone()
    signals[:, :, 0] = torch.where(left_out, centre + fitted, signals[:, :, 0])
    variance[:, 0] = torch.where(left_out, spread.clamp_min(NOISE_FLOOR), variance[:, 0])
    return replace(model, signals=signals, noise=replace(model.noise, variance=variance))


class NoBaseline(Assumption):
    option = "baseline"
    words: ClassVar = {
        "none": "row means used",
        "per_row": "row means ignored (baselines, or centred rows)",
    }

    @staticmethod
    def decision(model: Model) -> str:
        return "none" if model.noise.dof[:, 0].any() else "per_row"

    def _using(self, model: Model, wanted: Tensor | bool) -> Model:
        """With the means of the ``wanted`` channels, if they vary at all, and as noisy as the rest."""
        used, variance = (self.null.noise.dof[:, 0] > 0) & wanted, model.noise.variance.clone()
        added = used & (model.noise.dof[:, 0] == 0)
        variance[:, 0] = torch.where(added, variance[:, 1], variance[:, 0])
        return replace(model, noise=replace(model.noise.with_means(used), variance=variance))

    def imposed(self, model: Model, value: str) -> Model:
        return self._using(model, value == "none")

    def screened(self, model: Model) -> Model:
        # Weighting rows lowers the noise that is fitted, but not the variance of their means.
        variance = model.noise.variance
        ratio = variance[:, 0] / (variance[:, 1] * model.row_noise.variance_ratio)
        plausible = (ratio < PLAUSIBLE) & (ratio > 1 / PLAUSIBLE)
        return self._using(model, plausible | (model.noise.dof[:, 0] > 0))

    def tested(self, fit: Fit) -> Revision | None:
        model = fit.estimate
        if self.decision(model) == "per_row":
            model = self.screened(_with_class_means(model, self.rows.sample[: 2 * TEST_ROWS]))
            return Revision(model, 0.0) if self.decision(model) == "none" else None
        if isinstance(model.noise, ColouredNoise):  # The means have a variance of their own.
            return None
        nats = score_test(fit, slice(0), slice(1)) - price(len(model.noise.dof))
        return Revision(model.with_means(False), nats) if nats > 0 else None

    def loosened(self, model: Model, rows_per_class: float) -> Model:
        return model.with_means((self.null.noise.dof[:, 0] > 0) & (self.choice == "none"))

    def tightened(self, model: Model, pilot: Batch) -> Model:
        return _with_class_means(model, pilot)

    def finished(self, model: Model) -> Model:
        return _with_class_means(model, self.rows.sample)
