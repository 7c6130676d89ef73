"""The model ``y = a · A · g · θ[k] + noise``, and the textbook's version of each of its parts."""

from mra_torch.model.gain import Gain, Terms
from mra_torch.model.group import ShiftDistribution, Shifts
from mra_torch.model.mixture import Model, Report, silent
from mra_torch.model.noise import NOISE_FLOOR, Noise, RowNoise
from mra_torch.model.operator import CTF, Batch, Mask, Operator
from mra_torch.model.part import Part
from mra_torch.model.prior import Prior
from mra_torch.model.statistics import Statistics
