"""Long, smooth rows cut to the frequencies that hold their signal, which makes a start cheap."""

import math
from dataclasses import replace

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.assumptions.noise import SURVEY_ROWS, noise_only
from mra_torch.model import Model, Report, silent
from mra_torch.model.fractional import FractionalShifts

SHORT = 64  # Rows up to this length are cheap as they are.


def band_of(null: Model, count: int) -> Model:
    """``null`` at an odd length that holds twice the band in which power stands above a flat floor.

    It keeps its length unless that saves at least half. ``count`` rows have been seen.
    """
    spectrum = null.noise.variance[:, 1:]
    floor = spectrum[:, -spectrum.shape[1] // 4 :].median(1, True).values
    error = floor * (SIGNIFICANT / math.sqrt(min(count, SURVEY_ROWS)) + 0.05)
    excess = (spectrum - floor).abs()
    peak = excess.amax(1, True)
    # Without a clear peak, what cannot be seen may hold as much as what can.
    if null.d <= SHORT or not (peak > 10 * error).any():
        return null
    # Power a thousandth of the peak adds nothing to a start, even where it can be seen.
    top = int((excess > error + 1e-3 * peak).any(0).nonzero().max()) + 1
    if 2 * (d := 2 * max(2 * top, 6) + 1) > null.d:
        return null
    return noise_only(d, null.noise.variance[:, : d // 2 + 1], null.signals[0, :, 0])


def resized(model: Model, like: Model) -> Model:
    """``model`` cut or padded to the length of the null model ``like``, which fills the gaps."""
    if model.row_length == like.d:
        return model
    shared = slice(min(model.d, like.d) // 2 + 1)
    signals = like.signals.new_zeros((len(model), *like.signals.shape[1:]))
    variance, dof = like.noise.variance.clone(), like.noise.with_means(model.noise.dof[:, 0]).dof
    signals[..., shared] = model.signals[..., shared]
    variance[:, shared] = model.noise.variance[:, shared]
    return replace(
        model,
        signals=signals,
        group=FractionalShifts(like.d, 2 * like.d),
        noise=replace(model.noise, dof=dof).nearest(variance),
        shift_distribution=like.shift_distribution,
        prior=like.prior,
    )


def in_band(report: Report, like: Model) -> Report:
    """``report`` for models in a band of the null model ``like``."""
    return report if report is silent else lambda model, value: report(resized(model, like), value)
