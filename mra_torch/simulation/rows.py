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
from mra_torch.core.shifts import shift
from mra_torch.core.tensors import as_tensor
from mra_torch.data.source import CHUNK_VALUES, Source, share
from mra_torch.simulation.flaws import Flaws, uniform

SIGNAL_KINDS = ("gaussian", "smooth", "window")
JUNK_SCALE = 60  # as loud as a saturated amplifier


@dataclass(frozen=True)
class Sample:
    """Observations with the truth about each."""

    observations: Tensor
    shifts: Tensor
    labels: Tensor  # -1 for junk, dead and missing rows
    noise_levels: Tensor
    gains: Tensor  # with their signs
    mirrored: Tensor  # the row is then ``gain · shift(signal.flip(-1), shift)``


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
        check_range("jitter", self.flaws.jitter or 0, 0, self.signals.shape[-1] / 2)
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
        random = generator(self.seed, number)
        draws = torch.rand(4, n, generator=random, dtype=torch.float64, device=random.device).to(
            device
        )
        labels = torch.bucketize(draws[0], self.weights.cumsum(0)[:-1].to(device), right=True)
        shifts = flaws.shifts(draws[1], d, generator(self.seed, -2))
        signals = flaws.extended(signals)
        if flaws.fractional:
            rows = shift(signals[labels], shifts[:, None])[..., :d]
        else:
            rows = signals.repeat(1, 1, 2).unfold(-1, d, 1)[labels, :, -shifts % signals.shape[-1]]
        gains, mirrored = torch.ones_like(rows[:, 0, 0]), torch.zeros_like(labels, dtype=torch.bool)
        later = generator(self.seed, number, 1)  # so that no flaw changes another
        if flaws.gain_spread or flaws.negated:
            spread = flaws.gain_spread
            gains = (spread * (normal((n,), later, device) - spread / 2)).exp()
            gains = gains.where(uniform(gains, later) >= flaws.negated, -gains).to(rows.dtype)
            rows *= gains[:, None, None]
        if flaws.mirrored:
            mirrored = uniform(gains, later) < flaws.mirrored
            rows = rows.flip(-1).where(mirrored[:, None, None], rows)
            shifts = (-shifts % d if flaws.jitter is None else -shifts).where(mirrored, shifts)

        noise = normal(rows.shape, random, device).to(rows.dtype)
        levels = (self.sigma * flaws.noise_spread ** (draws[2] - 0.5)).to(rows.dtype)
        rows.addcmul_(flaws.noise(noise, later), levels[:, None, None])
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
        if flaws.gaps or flaws.padding:
            rows[flaws.absent(rows, later)] = torch.nan
        if flaws.units != 1:
            rows *= flaws.units
        if self.signals.is_complex():
            rows = torch.complex(*rows.chunk(2, 1))
        rows = rows.reshape(n, *self.shape[1:])
        return Sample(rows, shifts, labels, levels * flaws.units, gains, mirrored)

    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        blocks, step = share(self.blocks, part, parts), max(1, size // self.block_rows)
        for start in range(0, len(blocks), step):
            drawn = [self.block(number).observations for number in blocks[start : start + step]]
            yield from (torch.cat(drawn) if step > 1 else drawn[0]).split(size)

    def sample(self, count: int, seed: int) -> Tensor:
        blocks = range(min(self.blocks, -(-count // self.block_rows)))
        return torch.cat([self.block(number).observations for number in blocks])[:count]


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
    size = len(source) * (source.signals[0].nbytes + 32)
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
