"""Signals become requests, which the ranks act on together between two steps."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from asrkit.training.ranks import Ranks

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@dataclass
class Requests:
    save: bool = False
    stop: bool = False
    signal: int = 0
    """The one that asked to stop, if any did."""
    saving: bool = False
    stopping: bool = False
    signalled: bool = False
    """These three are what the ranks last agreed on; the others are this rank's own."""

    def asked(self) -> dict[str, float]:
        """Return this rank's requests, to be summed over the ranks and given to `learn`."""
        return {"request: save": self.save, "request: stop": self.stop, "request: signal": self.signal}

    def learn(self, sums: Mapping[str, float]) -> None:
        self.saving = sums["request: save"] > 0
        self.signalled = sums["request: signal"] > 0
        self.stopping = sums["request: stop"] > 0 or self.signalled

    def agree(self, ranks: Ranks) -> None:
        """Learn what any rank has asked for."""
        self.learn(ranks.sum(self.asked()))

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
