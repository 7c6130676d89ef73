"""`recover`: from observations to a result, by any method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from mra_torch.api import checks
from mra_torch.assumptions.noise import null_model
from mra_torch.assumptions.options import CHOICES, Settings
from mra_torch.basis.base import FAULTS
from mra_torch.basis.samples import SampleBasis
from mra_torch.core.devices import full_precision, resolve_device
from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_sigma
from mra_torch.core.tensors import moved
from mra_torch.data.pulse import PULSE
from mra_torch.data.ranks import Ranks
from mra_torch.data.rows import Rows, SourceRows, sample_size
from mra_torch.data.source import as_source
from mra_torch.invariants.corrections import add_constant, rescale
from mra_torch.invariants.moments import Moments
from mra_torch.model import NOISE_FLOOR, Mask, Model
from mra_torch.moments.mean_invariants import MeanInvariants
from mra_torch.results.progress import Callback, Monitor
from mra_torch.results.result import Result
from mra_torch.results.summary import Request, in_samples, summarise
from mra_torch.selection.classes import by_likelihood
from mra_torch.selection.one_pass import by_decomposition, by_moments
from mra_torch.selection.solver import Solver
from mra_torch.starts.moments import order_for_starts
from mra_torch.uncertainty.outcome import Outcome


def recover(
    observations: Any,
    num_classes: int | str,
    sigma: Any = None,
    method: str = "likelihood",
    seed: int = 0,
    device: str | torch.device | None = None,
    callback: Callback | None = None,
    *,
    start: Result | None = None,
    group: Any = None,
    **options: Any,
) -> Result:
    """Recover signals and their weights from noisy, cyclically shifted copies.

    Parameters
    ----------
    observations
        Rows ``(n, d)``, or ``(n, C, d)`` if channels share a shift: a tensor, an array, what `read`
        returns, or a re-iterable of batches. The one-pass methods also take a `Moments`.
    num_classes
        A number, or ``"auto"`` to choose it by the BIC.
    sigma
        The noise's standard deviation, one number or one per channel. Estimated by default.
    method
        ``likelihood`` is the most accurate. ``moments``, ``jennrich`` and ``cp`` need one pass.
        ``em`` and ``synchronize`` are the classical methods.
    device
        ``"auto"``, ``"cpu"`` or ``"cuda"``; by default, where the observations are. The result is
        on the observations' device either way.
    callback
        Called with a `Progress` at each step.
    start
        An earlier result to go on from.
    group
        A ``torch.distributed`` process group. Every rank passes the same observations, reads its
        own share of them, and gets the same result.
    options
        Any field of `Options`, to force what is otherwise decided from the data.
    """
    checked, classes = checks.check_options(method, options), checks.check_classes(num_classes)
    settings, monitor = Settings(checked, checks.check_seed(seed)), Monitor(callback, classes)
    if isinstance(observations, Moments):
        checks.check_moments(observations, method, classes, checked)
        source, channels, d = None, observations.table.channels, observations.d
        name, count = "the Moments", observations.count
        dtype, home = torch.float64, observations.sums.device
    else:
        source = as_source(observations)
        channels, d = checks.check_shape(source.name, source.shape, source.is_complex)
        name, count, dtype, home = source.name, len(source), source.dtype, source.device
    device = resolve_device(device, home)
    levels = None if sigma is None else check_sigma(sigma, channels, device)
    exact = source is None or (levels is not None and not levels.any())
    check_rows = partial(checks.check_rows, name, num_classes=classes, exact=exact)
    check_rows(count)
    checks.check_feasible(method, classes, channels, d, checked, device)
    if start is not None and method in ("jennrich", "cp"):
        raise InputError(f"method={method} takes no start.")
    decided = ("shifts", "noise") if method in checks.ONE_PASS else CHOICES
    run = Run(Request(method, classes, dtype, home, decided, levels), settings, start, monitor)
    with torch.no_grad(), full_precision(), PULSE.heard_by(monitor.on_beat):
        if source is None:
            return run.on_moments(observations, device)
        ranks = Ranks(source, device, group, monitor.on_read)
        return moved(ranks.run(lambda: run.on_rows(ranks, check_rows)), home)


@dataclass(frozen=True)
class Run:
    """One call of `recover`, once its arguments are checked."""

    request: Request
    settings: Settings
    start: Result | None
    monitor: Monitor

    def on_rows(self, ranks: Ranks, check_rows: Callable[[int], None]) -> Result:
        """Read rows, take invariants, start, refine, report."""
        method, classes, source = self.request.method, self.request.num_classes, ranks.shard.source
        one_pass, keep_junk = method in checks.ONE_PASS, self.settings.options.junk == "keep"
        sample = source.sample(sample_size(source), self.settings.seed).to(ranks.device)
        basis = SampleBasis.fit(sample, source.name, keep_junk, gaps=not one_pass)
        dtype = source.dtype.to_complex() if one_pass else torch.complex64
        rows = SourceRows.of(ranks, basis, sample, dtype, many_passes=not one_pass)
        del sample
        check_rows(rows.count)
        null = null_model(rows.sample, basis.d)
        settings = self._in_basis(basis, null, rows.count)
        if one_pass:
            order = checks.needed_order(method, classes, settings.options)
            order = order_for_starts(null, classes or 1, rows.count, order)
            settings.stage("invariants")
            outcome = self._one_pass(MeanInvariants.of(rows, null, order), settings)
        else:
            outcome = by_likelihood(Solver(rows, null, settings, method), classes)
        return self._result(outcome, basis, *rows.census(), rows=rows)

    def on_moments(self, moments: Moments, device: torch.device) -> Result:
        raw = MeanInvariants(moments.table, moments.sums.to(device) / moments.count, moments.count)
        scale = raw.half(raw.power)[:, 1:].mean(1).clamp_min(0).sqrt()
        if not scale.any():
            raise InputError("Every row that the Moments have seen is constant.")
        scale, means = torch.where(scale > 0, scale, 1), raw.means / moments.d**0.5
        shape = (moments.d,) if moments.channels is None else (moments.channels, moments.d)
        basis = SampleBasis(shape, False, float("inf"), moments.offset.to(device) + means, scale)
        values = rescale(add_constant(raw.values, raw.table, -means), raw.table, 1 / scale)
        data = replace(raw, values=values)
        outcome = self._one_pass(data, self._in_basis(basis, data.null, moments.count))
        return self._result(outcome, basis, moments.count)

    def _in_basis(self, basis: SampleBasis, null: Model, count: int) -> Settings:
        """The settings, with what depends on the rows' units."""
        sigma = self.request.sigma
        variance = None if sigma is None else (sigma / basis.scale).square().clamp_min(NOISE_FLOOR)
        start = None if self.start is None else _restated(self.start, basis, null)
        stage = partial(
            self.monitor.begin, describe=lambda x: self._result(Outcome(x), basis, count)
        )
        return replace(self.settings, variance=variance, start=start, stage=stage)

    def _one_pass(self, data: MeanInvariants, settings: Settings) -> Outcome:
        method, classes = self.request.method, self.request.num_classes
        if method == "moments" or classes is None:
            return by_moments(data, classes, settings)
        return by_decomposition(data, classes, settings, cp=method == "cp")

    def _result(
        self,
        outcome: Outcome,
        basis: SampleBasis,
        count: int,
        *faults: int,
        rows: Rows | None = None,
    ) -> Result:
        outcome = outcome.in_canonical_form()
        if outcome.errors is not None:
            outcome = replace(outcome, model=outcome.model.regridded())
        if rows is not None:
            outcome = outcome.checked(rows.sample, round(count / rows.copies), self.settings.seed)
        aside = dict.fromkeys(FAULTS, 0) | dict(zip(FAULTS, faults, strict=False))
        estimate, gaps = in_samples(outcome, basis), isinstance(rows and rows.sample.operator, Mask)
        return summarise(
            outcome, estimate, basis, self.request, self.monitor.stage, count, aside, gaps
        )


def _restated(start: Result, basis: SampleBasis, null: Model) -> Model:
    """The model of ``start`` in the units of ``basis``."""
    old = moved(getattr(start, "basis", None), null.device)
    if (
        not isinstance(old, SampleBasis)
        or old.shape != basis.shape
        or old.is_complex != basis.is_complex
    ):
        got = f"one for shape {old.shape}" if old is not None else type(start).__name__
        raise InputError(f"start must be a Result for rows of shape {basis.shape}, got {got}.")
    model, ratio = moved(start.model, null.device).in_rows(), (old.scale / basis.scale)[:, None]
    signals = model.signals * ratio
    signals[:, :, 0] += (old.offset - basis.offset) / basis.scale * basis.d**0.5
    variance = (model.noise.variance * ratio**2).clamp_min(NOISE_FLOOR)
    dof = null.noise.with_means(model.noise.dof[:, 0] * null.noise.dof[:, 0]).dof
    return replace(model, signals=signals, noise=replace(model.noise, variance=variance, dof=dof))
