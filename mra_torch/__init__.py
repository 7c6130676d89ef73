"""Multi-reference alignment: signals and their weights from noisy, cyclically shifted copies."""

import importlib
from typing import TYPE_CHECKING, Any

from mra_torch import nn
from mra_torch.api.images import recover_images
from mra_torch.api.rows import recover
from mra_torch.api.selection import select_particles
from mra_torch.assumptions.options import Options
from mra_torch.core.errors import FitError, InputError, MRAError, OutputError
from mra_torch.core.shifts import shift
from mra_torch.data.reading import read
from mra_torch.invariants.moments import Moments
from mra_torch.metrics.images import match_images
from mra_torch.metrics.signals import match, rho
from mra_torch.results.assignment import Assignment
from mra_torch.results.progress import Progress
from mra_torch.results.result import Result, load
from mra_torch.simulation.images import particle_views, simulate_images
from mra_torch.simulation.rows import Simulation, make_signals, simulate
from mra_torch.uncertainty.bound import cramer_rao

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
    "select_particles",
    "shift",
    "simulate",
    "simulate_images",
]


def __getattr__(name: str) -> Any:
    if name == "decomposition":  # tensorly takes a third of a second to import
        return importlib.import_module("mra_torch.decomposition")
    raise AttributeError(f"module 'mra_torch' has no attribute {name!r}")
