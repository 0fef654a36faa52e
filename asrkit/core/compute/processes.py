"""Child processes that never outlive their parent."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from asrkit.core.compute.machine import keep_freed_memory
from asrkit.core.errors import AsrkitError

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
    """Yield `function(*each)` as the calls finish, from `jobs` single-threaded processes, this one among them.

    A process takes seconds to start, so give each at least two calls to make. Arguments are taken as needed.
    """
    import torch

    threads = torch.get_num_threads()
    arguments = iter(arguments)
    pool = ProcessPoolExecutor(
        max(1, jobs - 1), multiprocessing.get_context("spawn"), _start_worker, (os.getpid(),)
    )
    running: set[Future[T]] = set()
    torch.set_num_threads(1)
    keep_freed_memory()
    try:
        for own in arguments:
            # Two calls for each worker, so that it has the next one while this process is busy.
            wanted = max(0, 2 * (jobs - 1) - len(running))
            running.update(pool.submit(function, *each) for each in itertools.islice(arguments, wanted))
            yield function(*own)
            done, running = wait(running, timeout=0)
            yield from (future.result() for future in done)
        yield from (future.result() for future in as_completed(running))
    except BrokenProcessPool:
        raise AsrkitError(
            "a worker was killed, perhaps for lack of memory. Run again with a lower --num-jobs."
        ) from None
    finally:
        torch.set_num_threads(threads)
        pool.shutdown(cancel_futures=True)
