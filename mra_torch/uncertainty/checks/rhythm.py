"""Noise in a narrow band, such as an alpha rhythm. Under open edges a sine can stand for it."""

import math

import torch
from torch import Tensor

from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import power
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch

NOTE = (
    "The rows have no mean waveform, and Gaussian noise explains them better than these signals do. "
    "They may be a rhythm in the noise. Filter it out, or try edges=cyclic."
)
FAINT_MEAN = 0.02  # of the rows' power. Windows about events show more, unless their signs cancel.
ROWS_PER_VALUE = 4  # with fewer, a covariance is too poorly known to win


def errors(residuals: Residuals, rows: Batch, count: int) -> Tensor:
    model, nothing = residuals.model, 0 * residuals.model.signals[:, None]
    if model.row_length == model.d or not rows.operator.is_identity:
        return nothing
    coefficients, dof = rows.coefficients, degrees_of_freedom(model.row_length, model.device)
    if (
        power(coefficients.mean(0))[:, 1:].sum()
        > FAINT_MEAN * power(coefficients).mean(0)[:, 1:].sum()
    ):
        return nothing
    used = (model.in_rows().noise.dof[..., None] > torch.arange(2, device=model.device)).flatten()
    values = torch.view_as_real(coefficients * dof.sqrt()).flatten(1)[:, used].double()
    n, size = values.shape
    if n < ROWS_PER_VALUE * size:
        return nothing
    # The log likelihood per row of the best Gaussian, less what it would lose on other rows.
    gaussian = -(values.T.cov().logdet() + size * math.log(2 * math.pi * math.e)) / 2
    gaussian -= size * (size + 3) / (2 * (n - size))
    beaten = gaussian > statistics([rows], model).log_likelihood / n
    return beaten * model.centred_signals[:, None]
