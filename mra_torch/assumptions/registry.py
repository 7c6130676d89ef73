"""The list of assumptions. The options, the decisions and the saved parts all come from it."""

from mra_torch.assumptions import (
    baseline,
    gain,
    noise,
    prior,
    row_noise,
    shift_distribution,
    shifts,
)
from mra_torch.assumptions.base import Assumption

ASSUMPTIONS: tuple[type[Assumption], ...] = (
    shifts.WholeShifts,
    noise.WhiteNoise,
    shift_distribution.UniformShifts,
    row_noise.EqualRowNoise,
    baseline.NoBaseline,
    gain.EqualGain,
    prior.FlatPrior,
)
