"""Draws from the model, with the flaws of real data on request."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from mra_torch.core.devices import generator, normal
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_CLASSES, MAX_LENGTH, check_count, check_memory, check_range
from mra_torch.core.shifts import degrees_of_freedom, shift
from mra_torch.core.tensors import as_tensor
from mra_torch.data.source import CHUNK_VALUES, Source, share

SIGNAL_KINDS = ("gaussian", "smooth", "window")
JUNK_SCALE = 60  # as loud as a saturated amplifier


@dataclass(frozen=True)
class Flaws:
    """Departures from the textbook model. The defaults are none."""

    fractional: bool = False  # shifts are real numbers
    shift_spread: float | None = None  # shifts are normal with this deviation, not uniform
    noise_correlation: float = 0.0  # between neighbouring samples, as in an AR(1) process
    noise_spread: float = 1.0  # ratio of the highest noise level of a row to the lowest
    junk: float = 0.0  # share of rows that are noise at 60 times the data's scale
    dead: float = 0.0  # share of rows that are constant
    missing: float = 0.0  # share of rows that hold a NaN
    centred: bool = False  # each row's mean is removed
    baseline: float = 0.0  # deviation of a constant added to each row
    units: float = 1.0  # factor on everything

    def __post_init__(self) -> None:
        check_range("shift_spread", self.shift_spread or 0)
        check_range("noise_correlation", self.noise_correlation, -0.999, 0.999)
        check_range("noise_spread", self.noise_spread, 1)
        for name in ("junk", "dead", "missing"):
            check_range(name, getattr(self, name), 0, 1)
        check_range("baseline", self.baseline)
        check_range("units", self.units, 1e-30, 1e30)


@dataclass(frozen=True)
class Sample:
    """Observations with the truth about each."""

    observations: Tensor
    shifts: Tensor
    labels: Tensor  # -1 for junk, dead and missing rows
    noise_levels: Tensor


def check_weights(weights: Any, count: int) -> Tensor:
    """``weights`` (equal if ``None``) as float64 proportions on the CPU."""
    values = as_tensor([1.0] * count if weights is None else weights, "weights").cpu().double()
    if values.shape != (count,) or not (values.min() >= 0 and 0 < values.sum() < float("inf")):
        raise InputError(
            f"Expected {count} non-negative weights, one per class, got {values.tolist()}."
        )
    return values / values.sum()


def check_signals(signals: Any) -> Tensor:
    """``signals`` as ``(K, d)`` or ``(K, C, d)``."""
    values = as_tensor(signals, "signals")
    if not (1 <= values.ndim <= 3 and values.numel() and values.isfinite().all()):
        raise InputError(
            "Expected finite signals of shape (d,), (K, d) or (K, C, d), got shape "
            f"{tuple(values.shape)}."
        )
    return torch.atleast_2d(values)


class Simulation(Source):
    """The rows that `simulate` would return, drawn afresh on every pass so that any n fits."""

    def __init__(
        self, signals: Any, n: float, sigma: float, weights: Any = None, seed: int = 0, **flaws: Any
    ) -> None:
        self.signals = check_signals(signals)
        self.sigma = check_range("sigma", sigma)
        self.weights = check_weights(weights, len(self.signals))
        self.seed, self.flaws = seed, Flaws(**flaws)
        self.name = "the simulated data"
        self.shape = (check_count("n", n, 1), *self.signals.shape[1:])
        self.dtype, self.device = self.signals.dtype, self.signals.device
        self.block_rows = max(1, CHUNK_VALUES // self.signals[0].numel())
        self.blocks = -(-len(self) // self.block_rows)

    def block(self, number: int) -> Sample:
        """One run of rows. Each has a seed of its own, so any can be drawn without the others."""
        flaws, device = self.flaws, self.device
        signals = self.signals.reshape(len(self.signals), -1, self.shape[-1])
        if signals.is_complex():
            signals = torch.cat([signals.real, signals.imag], 1)
        n, d = min(self.block_rows, len(self) - number * self.block_rows), self.shape[-1]
        random = generator(self.seed, number, device=device)
        draws = torch.rand(4, n, generator=random, dtype=torch.float64, device=device)
        labels = torch.bucketize(draws[0], self.weights.cumsum(0)[:-1].to(device), right=True)
        shifts = draws[1] * d
        if flaws.shift_spread is not None:
            shifts = flaws.shift_spread * torch.special.ndtri(draws[1])
        if flaws.fractional:
            shifts = shifts % d
            rows = shift(signals[labels], shifts[:, None])
        else:
            shifts = shifts.round().long() % d
            rows = signals.repeat(1, 1, 2).unfold(-1, d, 1)[labels, :, d - shifts]

        noise = normal(rows.shape, random, device).to(rows.dtype)
        levels = (self.sigma * flaws.noise_spread ** (draws[2] - 0.5)).to(rows.dtype)
        rows.addcmul_(colour(noise, flaws.noise_correlation), levels[:, None, None])
        if flaws.junk or flaws.dead or flaws.missing:
            shares = draws.new_tensor([flaws.junk, flaws.dead, flaws.missing]).cumsum(0)
            junk, dead, missing = (torch.bucketize(draws[3], shares) == i for i in range(3))
            rows[junk] = noise[junk] * JUNK_SCALE * (signals.var() + self.sigma**2).sqrt()
            rows[dead] = 0
            rows[missing, :, d // 2] = torch.nan
            labels[junk | dead | missing] = -1
        if flaws.centred:
            rows -= rows.mean(-1, True)
        if flaws.baseline:
            rows += flaws.baseline * normal((*rows.shape[:2], 1), random, device)
        if flaws.units != 1:
            rows *= flaws.units
        if self.signals.is_complex():
            rows = torch.complex(*rows.chunk(2, 1))
        return Sample(rows.reshape(n, *self.shape[1:]), shifts, labels, levels * flaws.units)

    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        blocks, step = share(self.blocks, part, parts), max(1, size // self.block_rows)
        for start in range(0, len(blocks), step):
            drawn = [self.block(number).observations for number in blocks[start : start + step]]
            yield from (torch.cat(drawn) if step > 1 else drawn[0]).split(size)

    def sample(self, count: int, seed: int) -> Tensor:
        blocks = range(min(self.blocks, -(-count // self.block_rows)))
        return torch.cat([self.block(number).observations for number in blocks])[:count]


def colour(noise: Tensor, correlation: float) -> Tensor:
    """White ``noise`` filtered to the cyclic AR(1) spectrum, with its variance kept."""
    if not correlation:
        return noise
    d = noise.shape[-1]
    degrees = degrees_of_freedom(d, noise.device)
    omega = torch.arange(len(degrees), device=noise.device) * (2 * torch.pi / d)
    power = 1 / (1 - 2 * correlation * omega.cos() + correlation**2)
    gain = (power * d / (power * degrees).sum()).sqrt()
    return irfft(rfft(noise) * gain.to(noise.dtype), n=d)


def simulate(
    signals: Any, n: float, sigma: float, weights: Any = None, seed: int = 0, **flaws: Any
) -> Sample:
    """Draw ``y = R(l) θ[k] + σ ξ``, ``n`` times, on the device and in the dtype of ``signals``.

    Parameters
    ----------
    signals
        Shape ``(d,)``, ``(K, d)`` or ``(K, C, d)``.
    weights
        The classes' proportions; equal by default.
    flaws
        Any field of `Flaws`, such as ``fractional=True``.
    """
    source = Simulation(signals, n, sigma, weights, seed, **flaws)
    size = len(source) * (source.signals[0].nbytes + 24)
    advice = "mra.Simulation takes the same arguments and streams the rows."
    check_memory(f"Simulating {len(source):,} rows", size, source.signals.device, advice)
    first = vars(source.block(0))
    fields = {name: x.new_empty((len(source), *x.shape[1:])) for name, x in first.items()}
    for number in range(source.blocks):
        for name, values in (vars(source.block(number)) if number else first).items():
            fields[name][number * source.block_rows :][: len(values)] = values
    return Sample(**fields)


def make_signals(
    kind: str, num_classes: int, d: int, channels: int | None = None, seed: int = 0
) -> Tensor:
    """Test signals.

    ``gaussian`` has independent N(0, 1) samples. ``smooth`` classes are zero-mean, have unit mean
    square and share 90% of their power, like outlines or heartbeats. ``window`` classes are runs
    of ones, the first over half the row and the others shorter.
    """
    num_classes = check_count("the number of classes", num_classes, 1, MAX_CLASSES)
    channel_axis = () if channels is None else (check_count("channels", channels, 1, MAX_LENGTH),)
    shape = (num_classes, *channel_axis, check_count("d", d, 2, MAX_LENGTH))
    random = generator(seed, -1)
    signals = normal(shape, random)
    if kind == "gaussian":
        return signals
    position = torch.arange(d, device=signals.device)
    if kind == "smooth":
        frequency = position[: d // 2 + 1]
        envelope = (frequency > 0) / (1 + (frequency / 5) ** 4)
        signals = irfft(rfft(3 * normal(shape[1:], random) + signals) * envelope, n=d)
        return signals / signals.square().mean().sqrt()
    if kind == "window":
        widths = [d / 2 * (1 - k / num_classes) for k in range(num_classes)]
        return torch.stack([(position < width).expand(shape[1:]) for width in widths]).float()
    raise InputError(f"signals must be one of {', '.join(SIGNAL_KINDS)}, got {kind!r}.")
