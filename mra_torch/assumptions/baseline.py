"""Do the rows' means belong to the signals, or has each row a baseline of its own?

A baseline is noise without bound at frequency 0, so that coefficient leaves the likelihood.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_ROWS, Assumption, Revision
from mra_torch.assumptions.noise import price, score_test
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import NOISE_FLOOR, Batch, Model

# Means are tried while their variance is within this factor of the noise beside them. Tuned.
PLAUSIBLE = 2.0
LEAST_EFFECT = 0.01  # nats per row and channel: the means' variance is then off by a fifth


def _row_means(model: Model, rows: Batch, seed: int) -> tuple[Tensor, Tensor | float]:
    """``(n, C)``: frequency 0 of each row; and the share ``(C,)`` of its samples that this rests on."""
    if not model.masks(rows):
        return model.read(rows).coefficients[:, :, 0].real.double(), 1.0
    # The part of a signal that a mask shows has a mean of its own.
    signals = model.centred_signals
    residuals = Residuals.of(replace(model.with_means(False), signals=signals), rows, seed)
    means = (residuals.centred()[1] * residuals.levels)[..., 0].double() * model.d**0.5
    # Mild outliers are among the samples, and count for less than those of the noise's core.
    power = (residuals.whitened.square() * residuals.regular).sum((0, 2)).double()
    counts = residuals.regular.sum((0, 2))
    return means, counts / (len(rows) * model.d) * (counts / power.clamp_min(1e-30)).clamp_max(1)


def _with_class_means(model: Model, rows: Batch, seed: int) -> Model:
    """Fill in frequency 0 where it is left out: each class's mean, and the variance about it.

    Regressing on the responsibilities is unbiased however uncertain they are. Classes keep a common
    mean unless the difference stands out from the baselines.
    """
    left_out = model.noise.dof[:, 0] == 0
    if not left_out.any():
        return model
    (means, share), p = _row_means(model, rows, seed), Likelihood(model).by_class(rows, True)
    signs = p.new_tensor(model.reflections.signs)
    identity = torch.eye(len(model), dtype=p.dtype, device=p.device)
    levels = torch.kron(identity, signs[:, None])  # of each variant, by the means of the classes
    levels, centre = levels - p.mean(0) @ levels, means.mean(0)
    design, means = p @ levels, means - centre
    gram = design.T @ design
    slopes = torch.linalg.solve(gram + 1e-9 * len(p) * identity, design.T @ means)
    total, explained = means.square().sum(0), (slopes * (gram @ slopes)).sum(0)
    freed = len(model) - bool(signs.min() > 0)
    fitted = levels @ slopes * (explained * len(p) > (total - explained) * freed * 2)  # the AIC
    spread = (total - p.sum(0) @ fitted.square()) / len(p)
    if float(p.amax(1).mean()) > 0.999:  # the same, without the difference of large numbers
        spread = (means - p @ fitted).square().mean(0)
    signals, variance = model.signals.clone(), model.noise.variance.clone()
    signals[:, :, 0] = torch.where(left_out, centre + fitted[:: len(signs)], signals[:, :, 0])
    variance[:, 0] = torch.where(left_out, (spread * share).clamp_min(NOISE_FLOOR), variance[:, 0])
    return replace(model, signals=signals, noise=replace(model.noise, variance=variance))


def _misfit_of_means(model: Model, rows: Batch, seed: int) -> float:
    """Under a mask: the nats per row, beyond chance, by which the means are not as the noise's."""
    residuals, used = Residuals.of(model, rows, seed), model.noise.dof[:, 0] > 0
    values = residuals.whitened * residuals.weights
    ratios = values.sum(2).square().sum(0) / values.square().sum((0, 2)).clamp_min(1e-30)
    nats = float((ratios - 1 - ratios.clamp_min(1e-30).log())[used].sum()) / 2
    return nats - price(len(used)) / len(rows) - LEAST_EFFECT * len(used)


class NoBaseline(Assumption):
    option = "baseline"
    words: ClassVar = {
        "none": "row means used",
        "per_row": "row means ignored (baselines, or centred rows)",
    }

    @staticmethod
    def decision(model: Model) -> str:
        return "none" if model.noise.dof[:, 0].any() else "per_row"

    def _varying(self, model: Model) -> Tensor:
        """``(C,)``: the channels whose means vary at all."""
        return (self.null.noise.dof[:, 0] > 0) & model.noise.dof.any(1)

    def _using(self, model: Model, wanted: Tensor | bool) -> Model:
        """With the means of the ``wanted`` channels, if they vary at all, and as noisy as the rest."""
        used, variance = self._varying(model) & wanted, model.noise.variance.clone()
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
        model, rows = fit.estimate, self.rows.sample[: 2 * TEST_ROWS]
        if self.decision(model) == "per_row":
            model = self.screened(_with_class_means(model, rows, self.seed))
            return Revision(model, 0.0) if self.decision(model) == "none" else None
        if model.masks(rows):
            nats = fit.count * _misfit_of_means(model, rows, self.seed)
        elif model.noise.memory:  # The means have a variance of their own.
            return None
        else:
            nats = score_test(fit, slice(0), slice(1)) - price(len(model.noise.dof))
        return Revision(model.with_means(False), nats) if nats > 0 else None

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        return model.with_means(self._varying(model) & (self.choice == "none"))

    def tightened(self, model: Model, pilot: Batch) -> Model:
        return _with_class_means(model, pilot, self.seed)

    def finished(self, model: Model) -> Model:
        return _with_class_means(model, self.rows.sample, self.seed)
