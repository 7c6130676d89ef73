"""The process group of a job that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mra_torch.core.devices import resolve_device
from mra_torch.core.errors import FitError, MRAError


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def local_device(name: str) -> torch.device:
    """Each rank of a machine takes a GPU of its own."""
    device = resolve_device(name)
    if device.type == "cuda" and world_size() > 1:
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    return device


@contextmanager
def process_group(device: torch.device) -> Iterator[Any]:
    """``None`` for a single process. A rank that fails exits, and torchrun then ends the others."""
    if world_size() == 1:
        yield None
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.group.WORLD
    except RuntimeError as error:
        if isinstance(error, MRAError) or not (
            isinstance(error, dist.DistError) or "gloo" in str(error)
        ):
            raise
        raise FitError(
            f"Rank {rank()} has lost touch with another rank, which has failed."
        ) from None
    finally:
        dist.destroy_process_group()
