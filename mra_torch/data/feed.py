"""Moving chunks to the device that computes."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def feed(chunks: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """``chunks`` on ``device``. A GPU gets each from pinned memory while the last one computes."""
    if device.type != "cuda":
        yield from (chunk.to(device) for chunk in chunks)
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for chunk in chunks:
        if chunk.is_cuda:
            yield chunk.to(device)
            continue
        # The host runs ahead of the GPU, so this copy overlaps the kernels already queued.
        with torch.cuda.stream(copying):
            moved = chunk.pin_memory().to(device, non_blocking=True)
        computing.wait_stream(copying)
        moved.record_stream(computing)
        queued = computing.record_event()
        yield moved
        queued.synchronize()  # at most two chunks are in flight
