"""The particles on which classes are learnt. Each rank keeps the spectra of its own share."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mra_torch.basis.base import junk_threshold
from mra_torch.basis.disc import DiscBasis
from mra_torch.core.devices import chunk_rows, generator
from mra_torch.core.errors import InputError
from mra_torch.core.tensors import map_tensors
from mra_torch.data.ranks import Ranks
from mra_torch.data.shard import Shard
from mra_torch.data.source import Source
from mra_torch.images.disc import Spectra
from mra_torch.images.geometry import levelled

LEAST_CHUNK = 64  # images; with fewer, the time goes in calls


def chunk_size(shard: Shard) -> int:
    return max(chunk_rows(shard.source.shape[1] ** 2, shard.device), LEAST_CHUNK)


def scale_of(source: Source) -> float:
    """About the deviation of the noise, from the first images that show any."""
    for picks in source.picks(LEAST_CHUNK):
        peaks = levelled(picks.images)[0].flatten(1).abs().amax(1)
        if (usable := (peaks > 0) & (peaks < math.inf)).any():
            return float(peaks[usable].median()) / 4  # Noise peaks at about 4σ.
    raise InputError(f"Every image of {source.name} is constant or holds NaN or Inf.")


@dataclass
class Sample:
    """One rank's, which hands out its usable particles in a new order each time round."""

    spectra: Spectra
    energy: Tensor
    random: torch.Generator
    usable: Tensor
    waiting: Tensor

    def draw(self, count: int, size: int) -> Spectra:
        """The next ``count``, with at least the frequencies of ``size``."""
        count = min(count, len(self.usable))
        if len(self.waiting) < count:
            order = torch.randperm(
                len(self.usable), generator=self.random, device=self.random.device
            )
            self.waiting = self.usable[order.to(self.usable.device)]
        rows, self.waiting = self.waiting[:count], self.waiting[count:]
        return replace(self.spectra, values=self.spectra.values[..., : size // 2 + 1])[rows]


def _load(shard: Shard, basis: DiscBasis, count: int, seed: int) -> Tensor:
    """Keep about this rank's share of ``count`` images. Returns their energies, in a row of its own."""
    random, total = generator(seed, 5, shard.part), len(shard.source)
    room = total if count == total else -(-count // shard.parts)
    chosen = torch.randperm(total, generator=random, device=random.device) < count
    first = next(shard.source.picks(1))
    blank = basis.prepared(map_tensors(lambda x: x.to(shard.device), first), basis.size).spectra
    spectra = map_tensors(lambda x: x.new_empty((room, *x.shape[1:])), blank)
    energies, done, kept = blank.values.real.new_zeros((shard.parts, room)), 0, 0
    for picks in shard.picks(chunk_size(shard)):
        rows = chosen[done : done + len(picks)].nonzero()[: room - kept, 0].to(shard.device)
        done, place = done + len(picks), slice(kept, kept + len(rows))
        if len(rows):
            found, energies[shard.part, place], _ = basis.prepared(picks[rows], basis.size)
            spectra.values[place], kept = found.values, place.stop
            if spectra.rings is not None and found.rings is not None:
                spectra.rings[place] = found.rings
    nothing = chosen.nonzero()[:0, 0].to(shard.device)
    shard.kept = Sample(spectra[:kept], energies[shard.part, :kept], random, nothing, nothing)
    return energies


def _screen(shard: Shard, basis: DiscBasis) -> tuple[Tensor, Tensor | None]:
    """Leave out the images with faults. Returns the count of the others, and the sum of their rings."""
    sample = shard.kept
    usable = basis.faults(sample.energy, 0.0) == 0
    sample.usable, rings = usable.nonzero()[:, 0], sample.spectra.rings
    return usable.sum(), None if rings is None else rings[usable].sum(0, True)


def load_sample(
    ranks: Ranks, basis: DiscBasis, count: int, seed: int, keep_junk: bool
) -> tuple[DiscBasis, int]:
    """``basis`` with its junk threshold and mean CTF, and the number of usable particles kept."""
    energies = ranks.total(_load, basis, count, seed).flatten()
    energies = energies[(energies > 0) & (energies < math.inf)]
    if len(energies) and not keep_junk:
        basis = replace(basis, junk_energy=float(junk_threshold(energies)))
    usable, rings = ranks.total(_screen, basis)
    return replace(basis, rings=None if rings is None else rings / usable), int(usable)


def _some(shard: Shard, count: int, size: int) -> tuple[Spectra, Tensor]:
    share = -(-count // shard.parts)
    drawn = shard.kept.draw(share, size)

    def in_place(values: Tensor) -> Tensor:
        room = values.new_zeros((shard.parts, share, *values.shape[1:]))
        room[shard.part, : len(values)] = values
        return room.flatten(0, 1)

    return map_tensors(in_place, (drawn, drawn.values.real.new_ones(len(drawn))))


def gathered(ranks: Ranks, count: int, size: int) -> Spectra:
    """About ``count`` particles of the sample, from all ranks alike."""
    if ranks.size == 1:
        return ranks.shard.kept.draw(count, size)
    spectra, present = ranks.total(_some, count, size)
    return spectra[present > 0]
