"""A sine of steady size in every row. Gaussian noise cannot be that steady, so the signals take it."""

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


def errors(residuals: Residuals, rows: Batch, count: int) -> Tensor:
    model = residuals.model
    variance = model.noise.variance[:, 1:]
    beside = pad(variance, (2, 2), value=torch.inf)
    beside = beside[:, :-4].maximum(beside[:, 4:])
    lines = (variance - beside * (1 + SIGNIFICANT * (2 / count) ** 0.5)).clamp_min(0)
    lines = pad(max_pool1d(lines, 3, 1, 1), (1, 0))  # A line lies between two frequencies.
    share = (TAKEN * lines / (power(model.signals) + 1e-300)).clamp_max(1)
    return (model.centred_signals * share.sqrt())[:, None]
