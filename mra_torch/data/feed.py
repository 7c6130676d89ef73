"""Moving chunks to the device that computes."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from mra_torch.core.tensors import map_tensors, moved


def feed[T](chunks: Iterable[T], device: torch.device) -> Iterator[T]:
    """``chunks``, which are or hold tensors, on ``device``. A GPU gets each while the last computes."""
    if device.type != "cuda":
        yield from (moved(chunk, device) for chunk in chunks)
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def sent(tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            return tensor.to(device)
        # The host runs ahead of the GPU, so this copy overlaps the kernels already queued.
        with torch.cuda.stream(copying):
            copy = tensor.pin_memory().to(device, non_blocking=True)
        computing.wait_stream(copying)
        copy.record_stream(computing)
        return copy

    for chunk in chunks:
        chunk = map_tensors(sent, chunk)
        queued = computing.record_event()
        yield chunk
        queued.synchronize()  # at most two chunks are in flight
