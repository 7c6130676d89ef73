"""TensorBoard's first screen: three pictures that fit its cards, each with all classes in it."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from mra_torch.app.figures import MOST_PANELS, canvas
from mra_torch.app.problem import Comparison
from mra_torch.basis.base import ImageBasis
from mra_torch.core.tensors import as_channels
from mra_torch.results.result import Result

DPI = 70  # TensorBoard shrinks anything larger by dropping pixels.
Curves = dict[int, dict[int, float]]  # by class and step


def _card(title: str) -> tuple[Figure, Axes]:
    figure = canvas(4.4, 3, tidy=False)
    figure.set_dpi(DPI)
    return figure, figure.add_axes((0.14, 0.16, 0.83, 0.74), title=title)


def signals_card(result: Result, comparison: Comparison | None) -> Figure:
    """The first channel of each class, over the truth in grey; or the heaviest class averages."""
    shown, total = min(result.num_classes, MOST_PANELS), result.num_classes
    figure, axes = _card("Signals" + f", {shown} of {total}" * (shown < total))
    if isinstance(result.basis, ImageBasis):
        axes.set_position((0.01, 0.01, 0.98, 0.89))
        columns = math.ceil((1.3 * shown) ** 0.5)
        for k, image in enumerate(result.signals[:shown].cpu().numpy()):
            top, left = divmod(k, columns)
            axes.imshow(image, cmap="gray", extent=(left, left + 0.97, -top - 0.97, -top))
        axes.set(xlim=(0, columns), ylim=(-math.ceil(shown / columns), 0))
        axes.set_axis_off()
        return figure
    signals = as_channels(result.signals[:shown].cpu())[:, 0].double()
    level, span = signals.mean(), float(signals.max() - signals.min()) or 1.0
    for k, values in enumerate(signals):
        if comparison and (truth := comparison.truths[k]) is not None:
            axes.plot((as_channels(truth[None])[0, 0] - level) / span - k, color="0.8", lw=4)
        axes.plot((values - level) / span - k, color=f"C{k}", lw=1.3)
    axes.set_yticks([-k for k in range(shown)], [f"class {k}" for k in range(shown)])
    axes.set(xlabel="sample", xmargin=0.01)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def history_card(title: str, curves: Curves, log: bool) -> Figure:
    figure, axes = _card(title)
    for k, values in curves.items():
        axes.plot(list(values), list(values.values()), ".-", color=f"C{k}", lw=1.3, ms=3)
    if log and any(x > 0 for values in curves.values() for x in values.values()):
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:.2g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure
