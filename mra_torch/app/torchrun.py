"""The process group of a job that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mra_torch.app.watchdog import watched
from mra_torch.core.devices import resolve_device
from mra_torch.core.errors import FitError, InputError, MRAError

FOREVER = timedelta(days=20)  # A collective may wait on a long step; the watchdog sets the limit.


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def local_device(name: str) -> torch.device:
    """Each rank of a machine takes a GPU of its own."""
    device = resolve_device(name)
    if device.type == "cuda" and world_size() > 1:
        ranks, cards = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if ranks > cards:
            raise InputError(
                f"This machine has {cards} GPUs for {ranks} ranks, and each rank needs its own. "
                f"Use --nproc-per-node={cards}, or device=cpu."
            )
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    return device


@contextmanager
def process_group(device: torch.device, patience: int) -> Iterator[Any]:
    """``None`` for a single process. A rank that fails exits, and torchrun then ends the others."""
    if world_size() == 1:
        yield None
        return
    store: Any
    store, own, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    with watched(dist.PrefixStore("watchdog", store.clone()), own, size, patience):
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, None, FOREVER, size, own, store)
        try:
            yield dist.group.WORLD
        except RuntimeError as error:
            lost = isinstance(error, dist.DistError) or "gloo" in str(error)
            if isinstance(error, MRAError) or not lost:
                raise
            raise FitError(
                f"Rank {own} has lost touch with another rank, which has failed."
            ) from None
        finally:
            dist.destroy_process_group()
