"""Summing the invariants of many rows, fast.

Each entry is split into a head and a tail. All heads with one total frequency pair with the same
tails, so their sums over the rows are one matrix product. The compiled path fuses `products` with
the sum instead.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from operator import mul

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.devices import chunk_rows
from mra_torch.data.pulse import PULSE
from mra_torch.invariants.products import Planes, products, unfold
from mra_torch.invariants.tables import Table

# Rows summed in float32 before the total moves to float64; rounding stays near 1e-6.
MAX_CHUNK = 8192
TILE = 240  # rows, whose coefficients the compiled kernel keeps in the nearest cache
# About a minute of uncompiled work on two cores; a cold compile takes 15 s.
COMPILE_PRODUCTS = 8e10


@dataclass(frozen=True)
class Factors:
    """Products of coefficients, as slices where the indices run in steps of one."""

    index: Tensor
    slices: tuple[tuple[bool, slice], ...]  # (from the conjugate spectrum, where); may be empty

    def __call__(self, spectrum: Tensor, conjugate: Tensor) -> Tensor:
        if not self.slices:
            return products(spectrum, self.index)
        first, *others = ((conjugate if flip else spectrum)[run] for flip, run in self.slices)
        for other in others:
            first = first * other
        return first


def _factors(table: Table, index: np.ndarray, device: torch.device) -> Factors:
    slices = []
    for column in index.T:
        for flip, values in ((False, column), (True, table.negated[column])):
            if (np.diff(values) == 1).all():
                slices.append((flip, slice(int(values[0]), int(values[-1]) + 1)))
                break
    whole = len(slices) == index.shape[1]
    return Factors(torch.as_tensor(index, device=device), tuple(slices) if whole else ())


@dataclass(frozen=True)
class Plan:
    """How to sum one table on one device."""

    low: list[Factors]  # orders 1 and 2, summed directly
    blocks: list[tuple[Factors, Factors]]  # heads and tails
    position: Tensor  # of each entry among the results of both, end to end
    flipped: Tensor  # the entries whose conjugates are summed
    width: int  # the most products held at once


def _distinct(tuples: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    keys = np.ravel_multi_index(tuple(tuples.T), (size,) * tuples.shape[1])
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return tuples[first], inverse


@lru_cache(maxsize=8)
def _plan(table: Table, device: torch.device) -> Plan:
    low = [_factors(table, index, device) for index in table.by_order[1:3]]
    done = sum(len(factors.index) for factors in low)
    blocks, positions, flips = [], [np.arange(done)], [np.zeros(done, dtype=bool)]
    for order, index in list(enumerate(table.by_order))[3:]:
        flipped = np.zeros(len(index), dtype=bool)
        # An entry of order 5, or its conjugate, has three frequencies up to d/2. Such tails are few.
        if order == 5:
            flipped = index[:, 2] // table.channels > table.d // 2
            index = np.sort(np.where(flipped[:, None], table.negated[index], index))[:, ::-1]
        total = (index[:, : order // 2] // table.channels).sum(1) % table.d
        position = np.empty(len(index), dtype=np.int64)
        ranked = np.argsort(total, kind="stable")
        for members in np.split(ranked, np.flatnonzero(np.diff(total[ranked])) + 1):
            heads, row = _distinct(index[members, : order // 2], table.size)
            tails, column = _distinct(index[members, order // 2 :], table.size)
            blocks.append((_factors(table, heads, device), _factors(table, tails, device)))
            position[members] = done + row * len(tails) + column
            done += len(heads) * len(tails)
        positions.append(position)
        flips.append(flipped)
    width = max(len(factors.index) for factors in low + [tails for _, tails in blocks])
    places, conjugated = (
        torch.as_tensor(np.concatenate(x), device=device) for x in (positions, flips)
    )
    return Plan(low, blocks, places, conjugated, width)


def _sum_by_blocks(planes: Planes, table: Table) -> Tensor:
    plan, spectrum = _plan(table, planes.real.device), planes.complex()
    both = spectrum, spectrum.conj_physical()
    sums = [factors(*both).sum(1) for factors in plan.low]
    sums += [(heads(*both) @ tails(*both).T).flatten() for heads, tails in plan.blocks]
    values = torch.cat(sums)[plan.position]
    return torch.where(plan.flipped, values.conj(), values)


def _in_tiles(coefficients: Tensor) -> Tensor:
    """``(n, C, F)`` as ``(tiles, 2 F C + 2, TILE)``: the two parts of each, and of the constant."""
    # A single tile would be compiled anew.
    if spare := max(-len(coefficients) % TILE, 2 * TILE - len(coefficients)):
        coefficients = torch.nn.functional.pad(coefficients, (0, 0, 0, 0, 0, spare))
    parts = torch.view_as_real(coefficients.mT).reshape(len(coefficients) // TILE, TILE, -1)
    tiles = parts.new_empty((len(parts), parts.shape[2] + 2, TILE))
    tiles[:, :-2], tiles[:, -2], tiles[:, -1] = parts.mT, 1, 0
    return tiles


def _sum_tiles(tiles: Tensor, places: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Each factor is at one of ``places (entries, order)``, conjugated where its sign is -1."""
    factors = (
        Planes(tiles.index_select(1, place), tiles.index_select(1, place + 1) * sign[:, None])
        for place, sign in zip(places.unbind(1), signs.unbind(1), strict=True)
    )
    values = reduce(mul, factors)
    return values.real.sum(2), values.imag.sum(2)


@lru_cache(maxsize=8)
def _places(table: Table, device: torch.device) -> tuple[Tensor, Tensor]:
    """The other arguments of `_sum_tiles`, for all entries but the first."""
    index, half = table.index[1:], (table.d // 2 + 1) * table.channels
    mirrored = (index >= half) & (index < table.size)
    places = 2 * np.where(mirrored, table.negated[index], index.clip(max=half))
    signs = np.where(mirrored, -1, 1).astype(np.float32)
    return torch.as_tensor(places, device=device), torch.as_tensor(signs, device=device)


@cache
def _fused(device: torch.device) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """The compiled kernel, or ``None`` on a machine that cannot build it."""
    try:
        # One kernel serves every d and n. It would check each index again for every few rows.
        kernel = torch.compile(
            _sum_tiles, dynamic=True, options={"assert_indirect_indexing": False}
        )
        places = torch.zeros(235, 3, dtype=torch.int64, device=device)
        kernel(
            torch.zeros(32, 54, TILE, dtype=torch.float32, device=device), places, places.float()
        )
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        warnings.warn(f"Summing without torch.compile, which failed: {reason}", stacklevel=1)
        return None
    return kernel


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # A later caller may need gradients.
def device_index(table: Table, device: torch.device) -> Tensor:
    """``table.index`` on a device."""
    return torch.as_tensor(table.index, device=device)


def rows_per_chunk(table: Table, device: torch.device) -> int:
    """How many rows `sum_invariants` takes at a time."""
    rows = chunk_rows(max(2 * table.size, _plan(table, device).width), device)
    rows = rows if device.type == "cuda" else min(max(rows, 2 * TILE), MAX_CHUNK)
    return rows // TILE * TILE or rows


def repays_compiling(table: Table, count: int) -> bool:
    """Whether summing ``count`` rows takes long enough to win back a cold compile."""
    return table.order == 3 and count * len(table.index) > COMPILE_PRODUCTS


def sum_invariants(coefficients: Tensor, table: Table, compile: bool = False) -> Tensor:
    """Every invariant of ``table``, summed over the rows of ``coefficients (n, C, d // 2 + 1)``.

    Returns complex128 of shape ``(entries,)``. The first entry, of order 0, counts the rows.
    """
    device = coefficients.device
    kernel = _fused(device) if compile else None
    total = torch.zeros(len(table.index), dtype=torch.complex128, device=device)
    total[0] = len(coefficients)
    for chunk in coefficients.detach().split(rows_per_chunk(table, device)):
        PULSE.beat()
        if kernel is None:
            total[1:] += _sum_by_blocks(unfold(chunk, table.d), table)
        elif len(chunk):
            total[1:] += torch.complex(*kernel(_in_tiles(chunk), *_places(table, device))).sum(0)
    return total
