"""Sharing passes over the data among the ranks of a process group.

The first rank runs the fit. For each pass it sends the others a request, and adds up the sufficient
statistics that they send back. No rank decides anything of its own, so ranks cannot drift apart,
and one that fails sends its message in place of its statistics.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mra_torch.devices import CPU
from mra_torch.errors import FitError, MRAError

T = TypeVar("T")


def moved(value: Any, device: torch.device) -> Any:
    """``value`` with every tensor in its tuples and dataclasses on ``device``."""
    if isinstance(value, Tensor):
        return value.to(device)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: moved(getattr(value, f.name), device) for f in fields(value)}
        )
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(moved(item, device) for item in value)
    return value


def _added(parts: list[Any]) -> Any:
    if isinstance(parts[0], tuple):
        return getattr(parts[0], "_make", tuple)(_added(list(p)) for p in zip(*parts, strict=True))
    return sum(parts[1:], parts[0])


class Team:
    """The ranks of ``group``; without one, this process alone, which never communicates."""

    def __init__(self, device: torch.device, group: Any = None) -> None:
        self.device, self.group = device, group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.shard: Any = None  # this rank's share of the data; the first argument of each job

    def run(self, lead: Callable[[], T]) -> T:
        """Call ``lead`` on the first rank while the others serve it. All get its result or error."""
        if self.size == 1:
            return lead()
        if self.rank:
            return self._serve()
        try:
            result = lead()
        except Exception as error:
            self._send(("fail", self._describe(error)))
            raise
        self._send(("finish", result))
        return result

    def total(self, job: Callable[..., T], *arguments: Any) -> T:
        """The sum over the ranks of ``job(shard, *arguments)``, a tensor or a tuple of them."""
        if self.size == 1:
            return job(self.shard, *arguments)
        self._send(("work", (job, arguments)))
        parts = self._work(job, arguments)
        for part in parts:
            if isinstance(part, str):
                raise FitError(part)
        return moved(_added(parts), self.device)

    def _serve(self) -> Any:
        while True:
            kind, content = self._send(None)
            if kind == "fail":
                raise FitError(content)
            if kind == "finish":
                return content
            self._work(*content)

    def _send(self, message: Any) -> Any:
        box = [moved(message, CPU)]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        return moved(box[0], self.device) if self.rank else message

    def _work(self, job: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        try:
            part = moved(job(self.shard, *arguments), CPU)
        except Exception as error:
            part = self._describe(error)
        parts: list[Any] = [None] * self.size
        dist.gather_object(part, None if self.rank else parts, group=self.group, group_dst=0)
        return parts

    def _describe(self, error: Exception) -> str:
        kind = "" if isinstance(error, MRAError) else f"{type(error).__name__}: "
        return str(error) if str(error).startswith("Rank ") else f"Rank {self.rank}: {kind}{error}"
