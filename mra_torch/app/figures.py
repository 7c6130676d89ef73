"""Pictures of a result. They use no pyplot, so they need no display and keep no global state."""

import math

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mra_torch.app import gallery
from mra_torch.app.problem import Comparison
from mra_torch.basis.base import ImageBasis
from mra_torch.core.tensors import as_channels
from mra_torch.results.result import Result

MOST_PANELS, MOST_CHANNELS = 12, 4  # more cannot be read
BAND = 1.96  # standard errors, for a 95% interval


def canvas(width: float, height: float, tidy: bool = True) -> Figure:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained" if tidy else None)
    FigureCanvasAgg(figure)
    return figure


def pixels(figure: Figure) -> np.ndarray:
    figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())[..., :3]  # type: ignore[attr-defined]


def _title(result: Result, comparison: Comparison | None, shown: int) -> str:
    verdict = f"{result.method}: {result.verdict.replace('_', ' ')}"
    parts = [verdict if result.finished else result.stage]
    parts += [f"predicted error {result.predicted_error:.2%}"] if result.finished else []
    parts += [f"error {comparison.error:.2%}"] if comparison else []
    parts += [f"{shown} of {result.num_classes} classes"] if shown < result.num_classes else []
    return ", ".join(parts)


def _label(result: Result, k: int) -> str:
    weight = "spare" if k in result.spare else f"weight {float(result.weights[k]):.3f}"
    return f"class {k}: {weight}"


def signals_figure(result: Result, comparison: Comparison | None) -> Figure:
    """Each class with its weight: a curve with its 95% band over the truth, or an image."""
    if isinstance(result.basis, ImageBasis):
        return _images_figure(result, comparison)
    count = min(result.num_classes, MOST_PANELS)
    columns = 1 if count <= 4 else 2
    rows = math.ceil(count / columns)
    height = 1.6 * rows + 1.3
    figure = canvas(7 if columns == 1 else 11, height, tidy=False)
    figure.subplots_adjust(0.1 / columns, 0.85 / height, 0.98, 1 - 0.65 / height, 0.15, 0.45)
    signals = as_channels(result.signals.cpu())[:, :MOST_CHANNELS].numpy()
    stderr = as_channels(result.stderr.cpu()).numpy()
    for k in range(count):
        axes = figure.add_subplot(rows, columns, k + 1)
        truth = comparison.truths[k] if comparison else None
        for c, values in enumerate(signals[k]):
            name = "recovered" if len(signals[k]) == 1 else f"channel {c}"
            if truth is not None:
                known = as_channels(truth[None])[0, c]
                axes.plot(known, color="0.75", lw=4, label="truth" * (c == 0))
            if result.finished:
                spread = BAND * stderr[k, c % len(stderr[k])]
                band, label = (values - spread, values + spread), "95% interval" * (c == 0)
                axes.fill_between(
                    range(len(values)), *band, color=f"C{c}", alpha=0.3, lw=0, zorder=2, label=label
                )
            axes.plot(values, color=f"C{c}", lw=1.2, label=name)
        rho = f", ρ = {comparison.distances[k]:.3g}" if comparison and truth is not None else ""
        axes.set_title(_label(result, k) + rho, loc="left", fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(3))
        axes.margins(x=0.01)
        axes.set_xlabel("sample" * (k >= count - columns))
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="lower center", ncols=6, frameon=False)
    figure.suptitle(_title(result, comparison, count), y=1 - 0.1 / height)
    return figure


def _images_figure(result: Result, comparison: Comparison | None) -> Figure:
    rows, columns = gallery.grid(result.num_classes)
    tile = 1.9 if columns <= 6 else 1.35
    height = tile * (1 + gallery.LABEL_SHARE) * rows + 0.55
    figure = canvas(max(tile * columns, 6.5), height, tidy=False)
    gallery.draw(figure.add_axes((0.005, 0.05 / height, 0.99, 1 - 0.5 / height)), result)
    figure.suptitle(_title(result, comparison, result.num_classes), y=1 - 0.1 / height)
    return figure


def diagnostics_figure(result: Result) -> Figure:
    """How far to trust each frequency, what the fit leaves, and any noise colour, shifts and BIC."""
    model, images = result.model.in_rows(), isinstance(result.basis, ImageBasis)
    coloured = result.decisions["noise"] == "coloured" and not images
    learned = result.decisions.get("shift_distribution") == "learned"
    wanted = [True, coloured, learned, bool(result.criteria), result.residual_variance is not None]
    columns = sum(wanted) if sum(wanted) < 4 else math.ceil(sum(wanted) / 2)
    rows = math.ceil(sum(wanted) / columns)
    figure = canvas(4.6 * columns + 1, 3.4 * rows)
    panels = (figure.add_subplot(rows, columns, i + 1) for i in range(sum(wanted)))
    shown = range(min(model.num_classes, 10))

    axes = next(panels)
    for k in shown:
        snr = result.snr[k, 1:].cpu().clamp(1e-2, 1e12)
        axes.semilogy(range(1, len(snr) + 1), snr, label=f"class {k}")
    axes.axhline(1, color="0.5", ls=":")
    unit = "box" if images else "row"
    axes.set(title="Signal to noise of the estimate", xlabel=f"cycles per {unit}")
    axes.legend(fontsize=8, ncols=1 + len(shown) // 6, frameon=False)
    if result.residual_variance is not None:
        axes = next(panels)
        axes.plot(result.residual_variance[: len(shown)].cpu().T, lw=1.2)
        axes.axhline(1, color="0.5", ls=":")
        axes.set(title=f"Aligned residuals: misfit {result.misfit:.0%}", xlabel="sample")
        axes.set(ylabel="variance over the noise's", ylim=(0, max(2, axes.get_ylim()[1])))
    if wanted[1]:
        axes, noise = next(panels), model.noise.variance[:MOST_CHANNELS, 1:].cpu()
        axes.semilogy(range(1, noise.shape[1] + 1), (noise / noise.mean(1, True)).T)
        axes.set(title="Noise power, over its mean", xlabel="cycles per row")
    if wanted[2]:
        axes, shifts = next(panels), np.arange(model.d) - model.d // 2
        for k in shown:
            shares = result.shift_distribution[k].numpy(force=True)[shifts]
            axes.step(shifts * (360 / model.d if images else 1), shares, where="mid")
        axes.set(title="Shift distribution", xlabel="degrees" if images else "samples")
    if wanted[3]:
        axes = next(panels)
        axes.plot(list(result.criteria), list(result.criteria.values()), "o-")
        axes.set(title="BIC above the lowest", xlabel="classes", yscale="symlog", ylim=(-0.5, None))
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
