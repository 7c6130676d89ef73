"""Sharing passes over the data among the ranks of a process group.

The first rank runs the fit. For each pass it sends the others a request, and all add up their
sufficient statistics. No rank decides anything of its own, so ranks cannot drift apart.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mra_torch.core.devices import CPU
from mra_torch.core.errors import FitError, MRAError
from mra_torch.core.tensors import map_tensors, moved
from mra_torch.data.pulse import PULSE
from mra_torch.data.shard import Shard
from mra_torch.data.source import Source


class Ranks:
    """The ranks of ``group``; without one, this process alone, which never communicates."""

    def __init__(
        self, source: Source, device: torch.device, group: Any, on_read: Callable[[float], None]
    ) -> None:
        self.device, self.group = device, group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.shard = Shard(source, device, on_read, self.rank, self.size)

    def run[T](self, lead: Callable[[], T]) -> T:
        """Call ``lead`` on the first rank while the others serve it. All get its result or error."""
        if self.size == 1:
            return lead()
        if self.rank:
            return self._serve()
        try:
            result = lead()
        except Exception as error:
            self._broadcast(("fail", self._describe(error)))
            raise
        self._broadcast(("finish", result))
        return result

    def total[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """The sum over the ranks of the tensors in ``function(shard, *arguments)``."""
        if self.size == 1:
            return function(self.shard, *arguments)
        self._broadcast(("work", (function, arguments)))
        if isinstance(total := self._work(function, arguments), str):
            raise FitError(total)
        return total

    def _serve(self) -> Any:
        while (message := self._broadcast(None))[0] == "work":
            self._work(*message[1])
        if message[0] == "fail":
            raise FitError(message[1])
        return message[1]

    def _work(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The sum, or the message of a rank that has failed."""
        try:
            with PULSE.passing():
                part = function(self.shard, *arguments)
        except Exception as error:
            part = self._describe(error)
        failed = torch.tensor(self.rank if isinstance(part, str) else -1, device=CPU)
        if (rank := int(self._reduced(failed, dist.ReduceOp.MAX))) >= 0:
            return self._broadcast(part, rank)
        return map_tensors(self._reduced, part)

    def _reduced(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        wire = "cuda" if dist.get_backend(self.group) == "nccl" else "cpu"
        total = tensor.to(wire, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, operation, self.group)
        return total.to(self.device)

    def _broadcast(self, message: Any, sender: int = 0) -> Any:
        PULSE.joined = True
        box = [moved(message, CPU)]
        dist.broadcast_object_list(box, group=self.group, group_src=sender)
        return message if self.rank == sender else moved(box[0], self.device)

    def _describe(self, error: Exception) -> str:
        kind = "" if isinstance(error, MRAError) else f"{type(error).__name__}: "
        return str(error) if str(error).startswith("Rank ") else f"Rank {self.rank}: {kind}{error}"
