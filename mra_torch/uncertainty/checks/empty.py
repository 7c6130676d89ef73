"""Rows of noise alone, such as false detections. The signals are the mean of all rows, so shrink."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_ROWS
from mra_torch.assumptions.gain import NormalGain
from mra_torch.likelihood.em import pilot_em
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model

NOTE = (
    "About {size:.0%} of the rows hold next to no signal, which makes the signals as much too "
    "small. Drop the rows whose gains are lowest."
)
FIRST_SHARE, STEPS = 0.1, range(2, 9)  # Tuned: EM then finds any share from 2% to 30%.
LEAST_SHARE = 0.01
NATS = 15.0  # which one more weight gains by chance once in ten million
LOW_GAIN = 0.4  # of the median. The gain drawn for a row of noise seldom reaches it. Tuned.


def errors(residuals: Residuals, rows: Batch, count: int) -> Tensor:
    model, share = residuals.model, 0.0
    if model.scales_rows or model.noise.memory:  # Such rows would have called for one of these.
        # The gains of a flat class are only drawn from their prior.
        shown = (model.row_snr >= min(ALIGNABLE_SNR, float(model.row_snr.max())))[residuals.labels]
        gains = residuals.gains.flatten()[shown if shown.any() else ~shown]
        share = max(_by_a_class(model, rows[:TEST_ROWS]), _by_gains(gains))
    return share * model.centred_signals[:, None]


def _by_a_class(model: Model, rows: Batch) -> float:
    """The weight that a class earns if it is held at zero. Widely spread gains leave it none."""
    centred, gain = model.centred_signals, model.gain
    level = (model.weights[:, None, None] * (model.signals - centred)).sum(0, True)
    signals = torch.cat([model.signals + FIRST_SHARE * centred, level])
    weights = torch.nn.functional.pad(model.weights * (1 - FIRST_SHARE), (0, 1), value=FIRST_SHARE)
    gain = NormalGain(gain.variance / 2) if isinstance(gain, NormalGain) else gain
    grown = model.select([*range(len(model)), 0])
    grown = replace(grown, signals=signals, weights=weights, gain=gain, empty_classes=1)
    for steps in (range(1), STEPS):
        grown, value = pilot_em(grown, rows, steps)
        if grown.weights[-1] < LEAST_SHARE:
            return 0.0
    return float(grown.weights[-1]) * (value > pilot_em(model, rows, STEPS)[1] + NATS)


def _by_gains(gains: Tensor) -> float:
    """Of the rows whose gain is low, those beyond the share that log-normal gains would have."""
    middle, upper = gains.quantile(gains.new_tensor([0.5, 0.84])).tolist()
    if not upper > middle > 0:
        return 0.0
    expected = math.erfc(-math.log(LOW_GAIN) / math.log(upper / middle) / math.sqrt(2)) / 2
    return max(float((gains < LOW_GAIN * middle).float().mean()) - expected, 0)
