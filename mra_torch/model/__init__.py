"""The model ``y = a · A · g · θ[k] + noise``, and the textbook's version of each of its parts."""

from mra_torch.model.frame import LEAST_COVERAGE, Channels, Edges
from mra_torch.model.gain import Gain, Terms
from mra_torch.model.group import ShiftDistribution, Shifts
from mra_torch.model.mask import Innovations, Mask
from mra_torch.model.mixture import TEXTBOOK, Model, Report, silent
from mra_torch.model.noise import NOISE_FLOOR, Noise, RowNoise
from mra_torch.model.operator import CTF, Batch, Operator
from mra_torch.model.outliers import Outliers
from mra_torch.model.part import Part
from mra_torch.model.prior import Prior
from mra_torch.model.reflections import Reflections
from mra_torch.model.statistics import Statistics
