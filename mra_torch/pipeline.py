"""`recover`: from observations to a result, by any method."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mra_torch import request
from mra_torch.basis.base import FAULTS
from mra_torch.basis.samples import SampleBasis
from mra_torch.data.rows import Shard, SourceRows, sample_size
from mra_torch.data.source import Source, as_source
from mra_torch.data.team import Team, moved
from mra_torch.devices import full_precision, resolve_device
from mra_torch.errors import InputError
from mra_torch.estimation.classes import bic, by_likelihood, count_classes
from mra_torch.estimation.grid import regridded
from mra_torch.estimation.job import Job
from mra_torch.estimation.mean_invariants import MeanInvariants
from mra_torch.estimation.model import NOISE_FLOOR, Model
from mra_torch.estimation.moment_fit import Solution
from mra_torch.estimation.moment_search import identifiable_classes
from mra_torch.estimation.one_pass import (
    by_decomposition,
    by_moment_fit,
    conclude_fit,
    order_for_starts,
)
from mra_torch.estimation.options import Options
from mra_torch.estimation.outcome import Outcome
from mra_torch.estimation.solver import Solver
from mra_torch.estimation.survey import survey
from mra_torch.invariants.corrections import add_constant, rescale
from mra_torch.invariants.moments import Moments
from mra_torch.limits import MAX_MOMENT_UNKNOWNS, check_count
from mra_torch.progress import Announcer, Callback
from mra_torch.result import Result
from mra_torch.summary import Description, in_samples, summarise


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
    checked, classes = request.check_options(method, options), request.check_classes(num_classes)
    seed = check_count("seed", seed, -(2**63), 2**64)
    if isinstance(observations, Moments):
        if method not in request.ONE_PASS:
            raise InputError(
                f"method={method} needs the rows themselves. With a Moments, use method="
                f"{', '.join(request.ONE_PASS)}."
            )
        data: Source | Moments = observations
        channels, d = observations.table.channels, observations.d
        name, count, dtype, home = (
            "the Moments",
            observations.count,
            torch.float64,
            observations.sums.device,
        )
    else:
        data = as_source(observations)
        channels, d = request.check_shape(data.name, data.shape, data.is_complex)
        name, count, dtype, home = data.name, len(data), data.dtype, data.device
    team = Team(resolve_device(device, home), group)
    levels = request.check_sigma(sigma, channels, team.device)
    exact = isinstance(data, Moments) or (levels is not None and not levels.any())
    request.check_rows(name, count, classes, exact)
    request.check_feasible(method, classes, channels, d, checked, team.device)
    if start is not None and method in ("jennrich", "cp"):
        raise InputError(f"method={method} takes no start.")
    run = Run(
        Description(method, classes, dtype, home, levels),
        checked,
        seed,
        start,
        Announcer(callback, classes),
    )
    with torch.no_grad(), full_precision():
        if isinstance(data, Moments):
            return run.on_moments(data, team.device)
        team.shard = Shard(data, team, run.announcer.on_read)
        return moved(team.run(lambda: run.on_rows(data, team, exact)), home)


class Run:
    """One call of `recover`, once its arguments are checked."""

    def __init__(
        self,
        description: Description,
        options: Options,
        seed: int,
        start: Result | None,
        announcer: Announcer,
    ) -> None:
        self.description, self.options, self.seed = description, options, seed
        self.start, self.announcer = start, announcer
        self.rows: SourceRows | None = None
        self.count = 0  # of a Moments

    def on_rows(self, source: Source, team: Team, exact: bool) -> Result:
        method, classes = self.description.method, self.description.num_classes
        sample = source.sample(sample_size(source), self.seed).to(team.device)
        basis = SampleBasis.fit(sample, source.name, self.options.junk == "keep")
        one_pass = method in request.ONE_PASS
        dtype = source.dtype.to_complex() if one_pass else torch.complex64
        self.rows = rows = SourceRows(team, basis, sample, dtype, many_passes=not one_pass)
        del sample
        request.check_rows(source.name, rows.count, classes, exact)
        null = survey(rows.sample, basis.d)
        job = self._job(basis, null)
        if not one_pass:
            return self._result(by_likelihood(Solver(rows, null, job, method), classes), basis)
        order = request.needed_order(method, classes, self.options)
        self.announcer.stage("invariants")
        data = MeanInvariants.of(
            rows, null, order_for_starts(null, classes or 1, rows.count, order)
        )
        return self._result(self._one_pass(data, job), basis)

    def on_moments(self, moments: Moments, device: torch.device) -> Result:
        method, classes = self.description.method, self.description.num_classes
        if moments.order < (order := request.needed_order(method, classes, self.options)):
            raise InputError(
                f"method={method} with num_classes={classes or 'auto'} needs Moments of order "
                f"{order}, got order {moments.order}."
            )
        raw = MeanInvariants(moments.table, moments.sums.to(device) / moments.count, moments.count)
        if not raw.values.isfinite().all():
            raise InputError(
                "The Moments have seen NaN or Inf. Pass the rows themselves, to have those set aside."
            )
        scale = raw.half(raw.power)[:, 1:].mean(1).clamp_min(0).sqrt()
        if not scale.any():
            raise InputError("Every row that the Moments have seen is constant.")
        scale, means = torch.where(scale > 0, scale, 1), raw.means / moments.d**0.5
        shape = (moments.d,) if moments.channels is None else (moments.channels, moments.d)
        basis = SampleBasis(shape, False, float("inf"), moments.offset.to(device) + means, scale)
        values = rescale(add_constant(raw.values, raw.table, -means), raw.table, 1 / scale)
        data, self.count = replace(raw, values=values), moments.count
        return self._result(self._one_pass(data, self._job(basis, data.null)), basis)

    def _job(self, basis: SampleBasis, null: Model) -> Job:
        sigma = self.description.sigma
        noise = None if sigma is None else (sigma / basis.scale).square().clamp_min(NOISE_FLOOR)
        self.announcer.describe = lambda model, stage: self._result(Outcome(model), basis)
        start = None if self.start is None else _restated(self.start, basis, null)
        return Job(self.options, self.seed, noise, start, self.announcer)

    def _one_pass(self, data: MeanInvariants, job: Job) -> Outcome:
        method, classes = self.description.method, self.description.num_classes
        if classes is not None:
            if method == "moments":
                return conclude_fit(by_moment_fit(data, classes, job), job)
            return by_decomposition(data, classes, job, refined=method == "cp")

        def scored(count: int, previous: Solution | None) -> tuple[Solution, float]:
            solution = by_moment_fit(data, count, job)
            return solution, bic(-solution.cost / 2, len(solution.unknowns), max(data.count, 3))

        table = data.up_to(self.options.order).table
        most = min(
            self.options.max_classes, identifiable_classes(table), MAX_MOMENT_UNKNOWNS // table.size
        )
        solution, criteria = count_classes(scored, most)
        return replace(conclude_fit(solution, job), criteria=criteria)

    def _result(self, outcome: Outcome, basis: SampleBasis) -> Result:
        outcome, rows = outcome.in_canonical_form(), self.rows
        if outcome.errors is not None:
            outcome = replace(outcome, model=regridded(outcome.model))
        count, aside = (
            (self.count, dict.fromkeys(FAULTS, 0)) if rows is None else (rows.count, rows.set_aside)
        )
        estimate = in_samples(outcome, basis)
        return summarise(
            outcome, estimate, basis, self.description, self.announcer.name, count, aside
        )


def _restated(start: Result, basis: SampleBasis, null: Model) -> Model:
    """The model of ``start`` in the units of ``basis``."""
    old = moved(getattr(start, "basis", None), null.device)
    if not isinstance(old, SampleBasis) or (old.shape, old.is_complex) != (
        basis.shape,
        basis.is_complex,
    ):
        got = f"one for shape {old.shape}" if old is not None else type(start).__name__
        raise InputError(f"start must be a Result for rows of shape {basis.shape}, got {got}.")
    model: Model = moved(start.model, null.device)
    ratio: Tensor = (old.scale / basis.scale)[:, None]
    signals = model.signals * ratio
    signals[:, :, 0] += (old.offset - basis.offset) / basis.scale * basis.d**0.5
    noise = (model.noise * ratio**2).clamp_min(NOISE_FLOOR)
    degrees = null.with_means(model.degrees[:, 0] * null.degrees[:, 0]).degrees
    return model.but(signals=signals, noise=noise, degrees=degrees)
