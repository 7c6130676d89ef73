"""Choosing a device, and computing on it at full precision whatever the host program has set."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from mra_torch.core.errors import InputError

CPU = torch.device("cpu")


def resolve_device(device: str | torch.device | None, default: torch.device = CPU) -> torch.device:
    """``None`` is ``default``; ``"auto"`` is the GPU if there is one."""
    if device is None:
        return default
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError, TypeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {device!r}.")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={device} was asked for, but PyTorch sees {torch.cuda.device_count()} CUDA "
            "GPUs here. Use device=cpu or device=auto."
        )
    return chosen


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off autocast and reduced-precision products, and restore them afterwards.

    TF32 keeps 10 bits, which is less than the statistical error of a large data set.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        old_style = torch.get_float32_matmul_precision()
    except RuntimeError:  # The caller has used only the newer settings.
        old_style = "highest"
    if reduced := bool({"tf32", "bf16"} & set(before)):
        # This sets both styles. cuBLAS refuses to run while they disagree.
        torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        if reduced:
            torch.set_float32_matmul_precision(old_style)
            for backend, precision in zip(backends, before, strict=True):
                backend.fp32_precision = "none"  # which follows the global setting
                if backend.fp32_precision != precision:
                    backend.fp32_precision = precision


@cache
def _keep_temporaries() -> None:
    """Free one large block, which teaches glibc to reuse memory of up to that size.

    Otherwise it maps each chunk's temporaries afresh, and page faults take half of every pass.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device=CPU)


def chunk_rows(values_per_row: int, device: torch.device) -> int:
    """Rows per chunk: a CPU wants its temporaries in cache, a GPU wants few, large launches."""
    _keep_temporaries()
    return max(16, (1 << 25 if device.type == "cuda" else 1 << 20) // values_per_row)


def generator(*key: int, device: torch.device = CPU) -> torch.Generator:
    """A private generator. Hashing the key keeps it apart from ``torch.manual_seed(key)``."""
    state = np.random.SeedSequence([part % 2**64 for part in key]).generate_state(1, np.uint64)
    return torch.Generator(device).manual_seed(int(state[0]))


def normal(
    shape: tuple[int, ...], random: torch.Generator, device: torch.device = CPU
) -> torch.Tensor:
    """Standard normal float32 draws that do not depend on the device they end up on."""
    draws = torch.randn(shape, generator=random, dtype=torch.float32, device=random.device)
    return draws.to(device)
