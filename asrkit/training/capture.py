"""Capturing a function's kernels once and replaying them: CUDA graphs, and a stand-in for a CPU.

The function takes no arguments. It reads and writes tensors that stay where they are.
"""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

Function = Callable[[], None]


class CannotCapture(Exception):
    """Its message says what the function does that a replay would not."""


class Recorder:
    """The stand-in, whose replay is another call of the function."""

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Return the context in which each function must run once before its capture."""
        yield

    def check(self, function: Function) -> None:
        """Run a function that is warm, and raise `CannotCapture` if a replay would leave out part of its work."""
        before = self._host_random_state()
        function()
        if self._host_random_state() != before:
            raise CannotCapture(
                "it draws random numbers on the host, and a replay would repeat the first ones"
            )

    def _host_random_state(self) -> list[object]:
        return [random.getstate(), repr(np.random.get_state(legacy=False))]

    def capture(self, function: Function) -> Function:
        return function


class CudaRecorder(Recorder):
    """Its graphs share their memory, so each must have finished its work there before another is replayed."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def check(self, function: Function) -> None:
        """A wait must be found here, since one within a capture leaves CUDA unusable."""
        mode = torch.cuda.get_sync_debug_mode()
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            super().check(function)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise CannotCapture("it makes the host wait for the GPU, as .item() and .cpu() do") from None
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def _host_random_state(self) -> list[object]:
        return [*super()._host_random_state(), torch.get_rng_state().tolist()]

    def capture(self, function: Function) -> Function:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            function()
        return graph.replay


def recorder_for(device: torch.device) -> Recorder:
    return CudaRecorder() if device.type == "cuda" else Recorder()
