"""From a recording and rough event times to aligned class averages.

`python examples/events.py` makes up a recording; pass two ``.npy`` files, of samples and of event
times in samples, to use your own.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import mra_torch as mra


def made_up(events=1500, seed=0):
    """Two kinds of spike, of varying size, on a drifting baseline. Times are off by up to 12."""
    random, t = np.random.default_rng(seed), np.arange(-40, 41)
    sharp = -np.exp(-(t**2) / 8) + 0.4 * np.exp(-((t - 8) ** 2) / 50)
    broad = -0.7 * np.exp(-(t**2) / 30) + 0.5 * np.exp(-((t + 11) ** 2) / 20)
    times = 150 * np.arange(1, events + 1)
    recording = random.normal(0, 0.15, times[-1] + 150)
    recording += np.sin(np.arange(len(recording)) / 3000)
    for time in times:
        recording[time + t] += random.lognormal(0, 0.25) * (
            sharp if random.random() < 0.6 else broad
        )
    return recording, times + random.integers(-12, 13, events)


def main(recording, times, d=64, classes=2, figure_path="events.png"):
    starts = np.asarray(times, int) - d // 2
    starts = starts[(starts >= 0) & (starts + d <= len(recording))]
    rows = recording[starts[:, None] + np.arange(d)]
    result = mra.recover(rows, classes)
    found = result.assign(rows)  # Event i is at starts[i] + d // 2 + found.shifts[i].

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    before, after = figure.subplots(1, 2, sharey=True)
    centred = rows - rows.mean(1, keepdims=True)
    before.plot(centred[:30].T, color="0.7", lw=0.5)
    before.plot(centred.mean(0), color="k")
    before.set(title="30 windows, and the mean of all", xlabel="sample")
    for signal, weight in zip(result.signals, result.weights, strict=True):
        after.plot(signal - signal.mean(), label=f"{weight:.0%} of the events")
    after.set(title=f"Aligned classes: {result.verdict}", xlabel="sample")
    after.legend(frameon=False)
    figure.savefig(figure_path, dpi=90)
    return result, found


if __name__ == "__main__":
    print(main(*(map(np.load, sys.argv[1:3]) if sys.argv[1:] else made_up()))[0])
