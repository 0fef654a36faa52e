"""Child processes that never outlive their parent."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from asrkit.core.errors import AsrkitError
from asrkit.core.machine import keep_freed_memory

T = TypeVar("T")


def exit_with_parent(parent: int, grace: float = 0) -> None:
    """End this process once `parent` is no longer its parent, even if that was killed outright.

    With `grace`, it first gets a SIGTERM and that many seconds.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        if grace:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(grace)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_worker(parent: int) -> None:
    exit_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_freed_memory()
    import torch

    torch.set_num_threads(1)


def map_in_processes(
    function: Callable[..., T], arguments: Iterable[tuple[Any, ...]], jobs: int
) -> Iterator[T]:
    """Yield `function(*each)` as the calls finish, from `jobs` single-threaded processes.

    A process takes seconds to start, so give each at least two calls to make. Arguments are taken as needed.
    """
    if jobs <= 1:
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield from (function(*each) for each in arguments)
        finally:
            torch.set_num_threads(threads)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker, (os.getpid(),))
    try:
        futures = (pool.submit(function, *each) for each in arguments)
        running = set(itertools.islice(futures, 2 * jobs))
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
            running.update(itertools.islice(futures, len(done)))
    except BrokenProcessPool:
        raise AsrkitError(
            "a worker was killed, perhaps for lack of memory. Run again with a lower --num-jobs."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
