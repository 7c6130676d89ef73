"""The stated limits, and the checks that refuse a job before it starts."""

import numbers
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.core.tensors import as_tensor

MAX_LENGTH = 65_536  # samples per row, over all channels
MAX_CHANNELS = 256
MAX_CLASSES = 200
MAX_ORDER = 5  # what the paper's algorithm needs
MAX_BOX = 2048  # pixels along an image's side
MAX_CROP = 257  # the same once it is cropped
MAX_INVARIANTS = 20_000_000  # entries in one index table
MAX_MOMENT_UNKNOWNS = 4096  # classes × samples in the moment fit, which factors a matrix that wide
MAX_TEMPLATE_VALUES = 1 << 21  # classes × samples in the likelihood


def check_count(name: str, value: Any, low: int, high: float = float("inf")) -> int:
    """``value`` as an int, if it is a whole number from ``low`` to ``high``."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and low <= value <= high and value % 1 == 0):
        bounds = f"from {low} to {high:,}" if high < float("inf") else f"of at least {low}"
        raise InputError(f"{name} must be a whole number {bounds}, got {value!r}.")
    return int(value)


def check_range(name: str, value: Any, low: float = 0, high: float = float("inf")) -> float:
    """``value`` as a float, if it is finite and from ``low`` to ``high``."""
    try:
        number = float(value)
    except TypeError, ValueError:
        number = float("nan")
    if not (low <= number <= high and number < float("inf")):
        bounds = f"from {low} to {high}" if high < float("inf") else f"of at least {low}"
        raise InputError(f"{name} must be a finite number {bounds}, got {value!r}.")
    return number


def check_sigma(sigma: Any, channels: int, device: torch.device) -> Tensor:
    """One level per channel."""
    several = isinstance(sigma, list | tuple) or getattr(sigma, "ndim", 0) > 0
    levels = as_tensor(sigma, "sigma").flatten().tolist() if several else [sigma]
    if len(levels) not in (1, channels):
        raise InputError(
            f"sigma must be one number or one for each of {channels} channels, got {len(levels)}."
        )
    levels = [check_range("sigma", level) for level in levels]
    return torch.tensor(levels, dtype=torch.float64, device=device).expand(channels)


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on ``device``; a container's limit counts."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    available = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(available, int(limit)) if limit.isdigit() else available


def check_memory(job: str, size: float, device: torch.device, advice: str) -> None:
    """Refuse ``job`` if it needs more bytes than ``device`` has free."""
    if size > 1e8 and size > (free := free_memory(device)):
        raise InputError(
            f"{job} needs about {size / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB is free "
            f"on {device}. {advice}"
        )
