"""Prefetching of images in worker threads.

Pillow, NumPy and PyTorch release the GIL while they work, so threads decode in parallel. Unlike processes, they start
immediately, pickle nothing, need no shared memory and do not import the caller's script again.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import torch

from ..options import InputError

MAX_DEFAULT_WORKERS = 8
PREFETCH_PER_WORKER = 2


def get_default_worker_count() -> int:
    """Return the CPUs in this process's affinity mask, shared among torchrun's local ranks, up to a maximum."""
    # Equal to os.process_cpu_count(), which Python 3.12 lacks.
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(MAX_DEFAULT_WORKERS, cpu_count // local_rank_count))


def resolve_worker_count(worker_count: int | None, device: torch.device) -> int:
    """Return `worker_count`, or for None the default: 0 on a CPU, where the model needs every core."""
    if worker_count is not None:
        return worker_count
    return 0 if device.type == "cpu" else get_default_worker_count()


def map_in_workers[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], worker_count: int
) -> Generator[Result | InputError]:
    """Yield `function(job)` for each job in order, or the `InputError` that it raised.

    Args:
        function: must be thread-safe.
        jobs: consumed in the calling thread, at most `PREFETCH_PER_WORKER * worker_count` ahead of the results.
        worker_count: number of threads. With 0, each job runs in the calling thread when its result is requested.
    """

    def run_job(job: Job) -> Result | InputError:
        try:
            return function(job)
        except InputError as error:
            return error

    if worker_count == 0:
        yield from map(run_job, jobs)
        return

    executor = ThreadPoolExecutor(worker_count, thread_name_prefix="frcnn-loader")
    pending: deque[Future[Result | InputError]] = deque()
    try:
        for job in jobs:
            pending.append(executor.submit(run_job, job))
            if len(pending) > PREFETCH_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch_in_thread[Item](items: Generator[Item], capacity: int, drop_oldest: bool = False) -> Generator[Item]:
    """Yield `items`, which a thread consumes ahead of the caller. Their exception is raised after the last item.

    Args:
        items: the generator, which the thread closes. Closing the result waits for that.
        capacity: the number of items that can wait for the caller.
        drop_oldest: when that many wait, drop the oldest one instead of blocking the thread.
    """
    queue: deque[Item] = deque(maxlen=capacity)
    condition = threading.Condition()
    errors: list[Exception] = []
    is_finished = is_closed = False

    def fill_queue() -> None:
        nonlocal is_finished
        try:
            with closing(items):
                for item in items:
                    with condition:
                        condition.wait_for(lambda: is_closed or drop_oldest or len(queue) < capacity)
                        if is_closed:
                            return
                        queue.append(item)
                        condition.notify_all()
        except Exception as error:
            errors.append(error)
        finally:
            with condition:
                is_finished = True
                condition.notify_all()

    def stop_thread() -> None:
        nonlocal is_closed
        with condition:
            is_closed = True
            condition.notify_all()
        thread.join()

    # A program can exit with this generator still open, so the thread is a daemon that is stopped at exit.
    thread = threading.Thread(target=fill_queue, name="frcnn-prefetch", daemon=True)
    thread.start()
    atexit.register(stop_thread)
    try:
        while True:
            with condition:
                condition.wait_for(lambda: queue or is_finished)
                if not queue:
                    break
                item = queue.popleft()
                condition.notify_all()
            yield item
        if errors:
            raise errors[0]
    finally:
        stop_thread()
        atexit.unregister(stop_thread)
