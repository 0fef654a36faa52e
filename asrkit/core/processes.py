"""Child processes that never outlive their parent."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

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
    import torch

    torch.set_num_threads(1)


def map_in_processes(
    function: Callable[..., T], arguments: Sequence[tuple[Any, ...]], jobs: int
) -> Iterator[T]:
    """Yield `function(*each)` as the calls finish, from up to `jobs` single-threaded processes.

    A process takes seconds to start, so each must have at least two calls to make.
    """
    jobs = min(jobs, len(arguments) // 2)
    if jobs <= 1:
        yield from (function(*each) for each in arguments)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker, (os.getpid(),))
    try:
        for future in as_completed([pool.submit(function, *each) for each in arguments]):
            yield future.result()
    except BrokenProcessPool:
        raise AsrkitError(
            "a worker was killed, perhaps for lack of memory. Run again with a lower --num-jobs."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
