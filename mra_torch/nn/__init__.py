"""Layers for larger models. Each takes any leading batch axes, and computes in float32 or better."""

from mra_torch.nn.features import Invariants
from mra_torch.nn.loss import RhoLoss
from mra_torch.nn.mixture import Mixture
from mra_torch.nn.recover import Recover, Recovered
from mra_torch.nn.spectra import Bispectrum, MomentTensor, PowerSpectrum
from mra_torch.nn.steerable import SteerableExpansion

__all__ = [
    "Bispectrum",
    "Invariants",
    "Mixture",
    "MomentTensor",
    "PowerSpectrum",
    "Recover",
    "Recovered",
    "RhoLoss",
    "SteerableExpansion",
]
