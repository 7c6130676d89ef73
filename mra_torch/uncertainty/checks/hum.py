"""A sine of steady size in every row. Gaussian noise cannot be that steady, so the signals take it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.core.tensors import power
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch

NOTE = (
    "The noise has a narrow line, such as mains hum, where {size:.0%} of the signal lies. That part "
    "may be hum. Filter the line out of the recording."
)
TAKEN = 10.0  # The signals take up to this many times what they leave in the noise. Tuned.
STANDS_OUT = 4.0  # A signal seldom has this many times the power of the frequencies around.


def errors(residuals: Residuals, rows: Batch, count: int) -> Tensor:
    model = residuals.model
    variance = model.noise.variance[:, 1:]
    padded = pad(variance, (4, 4), value=torch.inf)
    near, far = padded[:, 2:-6].maximum(padded[:, 6:-2]), padded[:, :-8].minimum(padded[:, 8:])
    # A broad peak falls further beyond those neighbours than it stands above them.
    sharp = (variance > near * math.exp(SIGNIFICANT * (2 / count) ** 0.5)) & (
        variance + far > 2 * near
    )
    lines = (variance - near).where(sharp, 0)
    lines = pad(max_pool1d(lines, 3, 1, 1), (1, 0))  # A line lies between two frequencies.
    powers = power(model.signals) + 1e-300
    around = pad(powers[..., 1:], (4, 3)).unfold(2, 7, 1)[..., [0, 1, 5, 6]].mean(3)
    taken = (powers - STANDS_OUT * around).clamp_min(0).minimum(TAKEN * lines)
    share = taken / powers * (lines < powers)  # If more is left than that, the line is Gaussian.
    return (model.centred_signals * share.sqrt())[:, None]
