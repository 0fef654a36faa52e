"""Signals become requests, which the ranks act on together between two steps."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@dataclass
class Requests:
    save: bool = False
    stop: bool = False
    signal: int = 0
    """The one that asked to stop, if any did."""

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self.save = True
        elif number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            self.signal = number

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        """SIGUSR1 asks for a checkpoint, SIGTERM and Ctrl-C for one and a stop. A second Ctrl-C does not wait."""
        numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
