"""From moments to signals: decompose a tensor into shifted copies, then average each orbit."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from tensorly.cp_tensor import CPTensor
from torch import Tensor
from torch.fft import irfft, rfft

from mra_torch.core.shifts import best_shift, shift
from mra_torch.decomposition.algorithms import ITERATIONS, cp, jennrich
from mra_torch.decomposition.whitening import whitened_fifth
from mra_torch.invariants.corrections import add_constant, debias
from mra_torch.invariants.dense import layout, moment_tensor, polyspectrum
from mra_torch.invariants.tables import Table

# Frequency 0 is replaced by this multiple of a typical coefficient, by order of the tensor. Tuned.
CONSTANT = {3: 3.0, 5: 1.0}
FLOAT32_NOISE = 1e-4  # Where moments are less exact than this, float32 loses nothing.


def average_orbits(copies: Tensor, count: int) -> Tensor:
    """Sort ``(count · d, C, d)`` noisy shifted copies into ``count`` orbits, and average each."""
    d = copies.shape[-1]
    spectra, norms = rfft(copies), copies.square().sum((1, 2))
    crosses = (torch.einsum("acf,bcf->abf", x, spectra.conj()) for x in spectra.split(64))
    overlaps = torch.cat([irfft(cross, n=d).amax(2) for cross in crosses])
    distances = 1 - 2 * overlaps / (norms + norms[:, None] + 1e-300)
    signals = []
    for _ in range(count):
        # The copy with the most close neighbours leads the next orbit.
        leader = distances.topk(max(2, d // 2), largest=False).values.sum(1).argmin()
        members = distances[leader].topk(d, largest=False).indices
        orbit, mean = copies[members], copies[leader]
        for _ in range(3):
            aligned = shift(orbit, best_shift(mean, orbit)[:, None])
            # A copy whose eigenvalue was close to another's is a blend of two, and counts little.
            errors = (aligned - mean).square().sum((1, 2))
            weights = 1 / (errors + errors.quantile(0.25) + 1e-300)
            mean = (aligned * (weights / weights.sum())[:, None, None]).sum(0)
        signals.append(mean)
        distances[members], distances[:, members] = math.inf, math.inf
    return torch.stack(signals)


def _has_slowed(path: list[Tensor]) -> bool:
    """Whether the last step was under a tenth of the whole way."""
    return bool(10 * (path[-1] - path[-2]).norm() <= (path[-1] - path[0]).norm())


@dataclass(frozen=True)
class Decomposer:
    """The paper's algorithm: order 3 for one class, order 5 for several.

    A zero mean would make the tensors degenerate and baselines would swamp them, so frequency 0 is
    replaced by a constant. The signals come back centred.
    """

    table: Table
    moments: Tensor  # of the data, noise included
    noise: Tensor  # (C d,): the variance of each coefficient
    count: float
    num_classes: int
    seed: int

    @property
    def order(self) -> int:
        return 3 if self.num_classes == 1 else 5

    @cached_property
    def _centred(self) -> tuple[Tensor, Tensor, float]:
        """The signals' moments without frequency 0, each channel's power, and the noise's."""
        table, device = self.table, self.moments.device
        with_mean = torch.as_tensor((table.index < table.channels).any(1), device=device)
        moments = debias(self.moments, table, self.noise).masked_fill(with_mean, 0)
        power = polyspectrum(moments, layout(table, 2, device)).real.diagonal()[1:].mean(0)
        noise = float(self.noise[table.channels :].mean())
        return moments, power.clamp_min(noise / self.count**0.5), noise

    @property
    def _constant(self) -> Tensor:
        return CONSTANT[self.order] * (self._centred[1] / self.table.d).sqrt()

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor, float]:
        """The tensor to decompose, its Gram matrix, and the floor under that's eigenvalues."""
        table, device, (moments, power, noise) = self.table, self.moments.device, self._centred
        moments = add_constant(moments, table, self._constant)
        if self.num_classes == 1:
            spectra = {r: polyspectrum(moments, layout(table, r, device)) for r in (2, 3)}
            second, third = (moment_tensor(x, table.d, r) for r, x in spectra.items())
            floor = 2 * noise / self.count**0.5
            return third.float() if floor > FLOAT32_NOISE * power.max() else third, second, floor
        floor = 2 * noise * (noise + float(power.mean())) / self.count**0.5
        tensor = whitened_fifth(moments, table, self.num_classes, floor)
        return tensor, torch.eye(len(tensor), dtype=tensor.dtype, device=device), 0.0

    @cached_property
    def _start(self) -> CPTensor:
        tensor, gram, floor = self._tensors
        rank = self.num_classes * self.table.d
        return jennrich(tensor, rank, gram=gram, floor=floor, seed=self.seed)

    def by_jennrich(self) -> Tensor:
        """Signals ``(K, C, d)``."""
        return self._jennrich

    @cached_property
    def _jennrich(self) -> Tensor:
        signals = self._averaged(self._third(self._start) * self._start.weights)
        if self.num_classes > 1:
            return signals
        # Blended eigenvectors blur the copies; the second moment still knows each frequency's size.
        d, gram, spectrum = self.table.d, self._tensors[1], rfft(signals)[..., 1:]
        lags = gram.view(-1, d, len(gram) // d, d)[:, 0].diagonal().sum(1)
        sizes = rfft(lags).real[1:].clamp_min(0).sqrt() / spectrum.norm(dim=1).clamp_min(1e-300)
        return irfft(torch.nn.functional.pad(spectrum * sizes, (1, 0)), n=d, norm="ortho")

    def by_cp(self) -> Tensor:
        tensor, rank = self._tensors[0], len(self._start.weights)
        if self.num_classes > 1:
            found = cp(tensor, rank, init=self._start)
            return self._averaged(self._third(found) * found.weights)
        # From the exact orbit of Jennrich's answer, a few iterations do what dozens would.
        signal = self._jennrich[0] + self._constant[:, None]
        orbit = shift(signal, torch.arange(rank, device=signal.device)[:, None]).flatten(1).T
        found = CPTensor((tensor.new_full((rank,), 1 / rank), [orbit.to(tensor)] * 3))
        path = [found.factors[0] / found.factors[0].norm(dim=0)]
        while len(path) <= ITERATIONS and (len(path) < 3 or not _has_slowed(path)):
            found = cp(tensor, rank, init=found, iterations=1)
            path.append(found.factors[0])
        # T⁽³⁾ is symmetric, so all three factors are the signal.
        third = self._third(found)
        same = torch.stack([x * (x * third).sum(0).sign() for x in found.factors]).mean(0)
        return self._averaged(same * (self.table.d * found.weights) ** (1 / 3))

    @staticmethod
    def _third(found: CPTensor) -> Tensor:
        """The third factors, which are the shifted signals, with their signs."""
        first, second, third = found.factors
        return third * (first * second).sum(0).sign()

    def _averaged(self, copies: Tensor) -> Tensor:
        signals = average_orbits(
            copies.double().T.unflatten(1, (-1, self.table.d)), self.num_classes
        )
        return signals - signals.mean(2, True)
