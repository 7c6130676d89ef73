"""The data that a run is about, and the truth behind it if that is known."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from mra_torch.api.checks import check_classes
from mra_torch.app.schema import Config, FileData, ImageData, ParticleData, SimulatedData
from mra_torch.core.errors import InputError
from mra_torch.core.shifts import shift
from mra_torch.data.reading import read, read_signals
from mra_torch.data.source import ArraySource, Source
from mra_torch.metrics.images import match_images
from mra_torch.metrics.signals import match, nearest_forms
from mra_torch.results.result import Result
from mra_torch.simulation.flaws import Flaws
from mra_torch.simulation.images import particle_views, simulate_images
from mra_torch.simulation.rows import Simulation, make_signals

SHOWCASE_WEIGHTS, SHOWCASE_VIEWS = [0.5, 0.3, 0.2], 6


@dataclass(frozen=True)
class Comparison:
    """A result against the truth, in the order of the result's classes."""

    error: float  # relative, over all classes
    distances: list[float]  # ρ; NaN for a class that no true one is paired with
    truths: list[Tensor | None]  # each laid over its class; for images, as given


@dataclass(frozen=True)
class Problem:
    source: Source
    num_classes: Any
    is_images: bool = False
    truth: Tensor | None = None
    fractional: bool = False  # whether ρ is taken over fractional shifts, whatever is found
    centred: bool = False  # whether it is taken after centring

    def compare(self, result: Result) -> Comparison | None:
        if self.truth is None:
            return None
        signals, truth = result.signals[: result.model.num_classes].cpu(), self.truth.cpu()
        if self.is_images:
            moved = result.decisions.get("centring") == "always"
            found, laid = match_images(signals, truth, translations=moved), truth
        else:
            decided = result.decisions
            forms = {
                "mirror": decided.get("mirror") == "together",
                "signed": decided.get("gain") == "signed",
            }
            truth = nearest_forms(truth, signals, windows=decided.get("edges") == "open", **forms)
            centred = self.centred or result.decisions.get("baseline") == "per_row"
            means = signals.mean(-1, True) * centred
            truth = truth - truth.mean(-1, True) * centred
            fractional = self.fractional or result.decisions["shifts"] == "fractional"
            found = match(signals - means, truth, fractional=fractional)
            back = -found.shifts.reshape(-1, *[1] * (truth.ndim - 2))
            laid = shift(truth.real, back)
            laid = laid + 1j * shift(truth.imag, back) if truth.is_complex() else laid
            laid = laid + means[found.order]
        distances: list[float] = [math.nan] * result.num_classes
        truths: list[Tensor | None] = [None] * result.num_classes
        for true in found.distances.argsort(
            descending=True
        ).tolist():  # The nearest is written last.
            ours = int(found.order[true])
            distances[ours], truths[ours] = float(found.distances[true]), laid[true]
        return Comparison(found.error, distances, truths)


def _true_classes(data: SimulatedData | ParticleData, asked: Any) -> int | None:
    asked = None if asked is None else check_classes(asked)
    implied = len(data.weights) if data.weights else asked
    return implied if data.num_classes is None else data.num_classes


def load_problem(config: Config, device: torch.device) -> Problem:
    data, asked = config.data, config.num_classes
    if isinstance(data, SimulatedData):
        count = _true_classes(data, asked)
        weights = SHOWCASE_WEIGHTS if count is None else data.weights
        count = len(SHOWCASE_WEIGHTS) if count is None else count
        signals = make_signals(data.signals, count, data.d, data.channels, data.seed)
        flaws = {field.name: getattr(data, field.name) for field in fields(Flaws)}
        source = Simulation(signals.to(device), data.n, data.sigma, weights, data.seed, **flaws)
        fractional = data.fractional or data.signals == "smooth"
        centred = data.centred or data.baseline > 0
        return Problem(source, asked or count, False, signals * data.units, fractional, centred)
    if isinstance(data, ParticleData):
        count = _true_classes(data, asked)
        views = particle_views(SHOWCASE_VIEWS if count is None else count, data.size, data.seed)
        flaws = {name: getattr(data, name) for name in ("max_offset", "empty", "noise_correlation")}
        drawn = simulate_images(
            views.to(device), data.n, data.snr, data.weights, data.seed, **flaws
        )
        images = ArraySource(drawn.images, "the simulated particles")
        return Problem(images, asked or len(views), True, views)
    return _from_files(data, asked, config.assign is None)


def _from_files(data: FileData | ImageData, asked: Any, fitting: bool) -> Problem:
    if not data.path:
        raise InputError(f"data={data.kind} needs data.path=<a file, a folder or a glob>.")
    if isinstance(data, ImageData):
        layout, decimal = None, None
        source = read(data.path, data.key, "rows", pixel_size=data.pixel_size)
    elif data.path.lower().endswith((".mrc", ".mrcs", ".star", ".cs")):
        raise InputError(f"{data.path} holds images. Use data=images.")
    else:
        layout, decimal = data.layout, data.decimal
        source = read(data.path, data.key, layout, data.exclude, decimal=decimal)
    if asked is None and fitting:
        raise InputError(
            "Say how many classes to find, with num_classes=<a number> or num_classes=auto."
        )
    truth = None
    if data.truth is not None:
        truth = read_signals(data.truth, source.shape[1:], data.truth_key, layout, decimal)
    return Problem(source, asked, isinstance(data, ImageData), truth)
