"""Collective operations among the processes that torchrun started. With one process, none of them communicates."""

import io
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ..options import InputError

COLLECTIVE_TIMEOUT = timedelta(hours=1)  # The other ranks wait while rank 0 downloads or saves.
POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # A Gloo group for Python objects, which then need no GPU synchronization.

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every process, by rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each of `values` over all processes. It is cheap enough for every step."""
        maxima = torch.tensor(values, dtype=torch.int64)
        if self.world_size > 1:
            dist.all_reduce(maxima, dist.ReduceOp.MAX, self.host_group)
        return maxima.tolist()

    def create_gradient_group(self, device: torch.device) -> Any:
        """Return a process group for DistributedDataParallel on `device`, or None for a single process."""
        if self.world_size == 1:
            return None
        if device.type == "mps":
            raise InputError("--device=mps does not support several processes; use one process, or --device=cpu")
        return dist.new_group(backend="nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")

    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 and broadcast its return value. An `InputError` is raised on every rank."""
        if self.world_size == 1:
            return function()
        result: Any = None
        payload = [b""]
        if self.is_main_process:
            try:
                result = function()
            except InputError as error:
                result = error
            buffer = io.BytesIO()
            torch.save(result, buffer)
            payload = [buffer.getvalue()]
        dist.broadcast_object_list(payload, 0, self.host_group)
        if not self.is_main_process:
            result = torch.load(io.BytesIO(payload[0]), weights_only=False)
        if isinstance(result, InputError):
            raise result
        return result


def _negotiate_store_prefix(store: Any, rank: int, world_size: int) -> str:
    """Return a key prefix for `store` that all `world_size` processes share, and that no earlier attempt had.

    torchrun keeps its store across restarts, so without one, new workers would read the addresses of terminated ones.
    """
    token = uuid.uuid4().hex
    if rank != 0:
        store.set(f"frcnn/request/{rank}", token)
        prefix = store.get(f"frcnn/response/{token}").decode()
        store.add(f"frcnn/acknowledged/{prefix}", 1)
        return prefix
    while store.add(f"frcnn/acknowledged/{token}", 0) < world_size - 1:  # A request may still be an old worker's.
        for other_rank in range(1, world_size):
            request_token = store.get(f"frcnn/request/{other_rank}").decode()
            store.set(f"frcnn/response/{request_token}", token)
        time.sleep(POLL_INTERVAL_SECONDS)
    return token


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    """Initialize the default process group if WORLD_SIZE exceeds 1 and the caller has not done so."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield DistributedContext()
        return
    owns_process_group = not dist.is_initialized()
    if owns_process_group:
        store, rank, world_size = next(rendezvous("env://"))
        prefix = _negotiate_store_prefix(store, rank, world_size)
        store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    host_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    yield DistributedContext(dist.get_rank(), dist.get_world_size(), host_group)
    if owns_process_group:
        dist.destroy_process_group()
