"""The list of assumptions. The options, the decisions and the saved parts all come from it."""

from pkgutil import resolve_name

from mra_torch.assumptions.base import Assumption

NAMES = (
    "edges:CyclicEdges",
    "outliers:NoOutliers",
    "channel_noise:IndependentChannels",
    "shifts:WholeShifts",
    "noise:WhiteNoise",
    "shift_distribution:UniformShifts",
    "row_noise:EqualRowNoise",
    "baseline:NoBaseline",
    "gain:EqualGain",
    "mirror:SeparateMirrors",
    "prior:FlatPrior",
)
ASSUMPTIONS: list[type[Assumption]] = [resolve_name(f"mra_torch.assumptions.{x}") for x in NAMES]
