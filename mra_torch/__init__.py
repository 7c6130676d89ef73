"""Multi-reference alignment: signals and their weights from noisy, cyclically shifted copies."""

import importlib
from typing import TYPE_CHECKING, Any

from mra_torch import nn
from mra_torch.assignment import Assignment
from mra_torch.bound import cramer_rao
from mra_torch.data.reading import read
from mra_torch.errors import FitError, InputError, MRAError, OutputError
from mra_torch.estimation.options import Options
from mra_torch.images.particles import particle_views, simulate_images
from mra_torch.images.recovery import recover_images
from mra_torch.images.scoring import match_images
from mra_torch.invariants.moments import Moments
from mra_torch.metrics import match, rho
from mra_torch.pipeline import recover
from mra_torch.progress import Progress
from mra_torch.result import Result
from mra_torch.shifts import shift
from mra_torch.simulation import Simulation, make_signals, simulate
from mra_torch.storage import load

if TYPE_CHECKING:
    from mra_torch import decomposition

__version__ = "0.1.0"
__all__ = [
    "Assignment",
    "FitError",
    "InputError",
    "MRAError",
    "Moments",
    "Options",
    "OutputError",
    "Progress",
    "Result",
    "Simulation",
    "cramer_rao",
    "decomposition",
    "load",
    "make_signals",
    "match",
    "match_images",
    "nn",
    "particle_views",
    "read",
    "recover",
    "recover_images",
    "rho",
    "shift",
    "simulate",
    "simulate_images",
]


def __getattr__(name: str) -> Any:
    if name == "decomposition":  # tensorly takes a third of a second to import
        return importlib.import_module("mra_torch.decomposition")
    raise AttributeError(f"module 'mra_torch' has no attribute {name!r}")
