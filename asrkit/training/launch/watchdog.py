"""Saying on the terminal that a rank has stalled or been aborted, when the rank itself no longer can.

`faulthandler` writes a stack even if the interpreter is stuck, but only a stack, and to one file. So it writes to
a small shell process, which passes the stack on and adds a line on the terminal.
"""

from __future__ import annotations

import faulthandler
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_RELAY = """
while IFS= read -r line; do
  printf '%s\\n' "$line"
  case $line in "$1"*) printf '%s\\n' "$2" >&2 ;; esac
done
"""


@contextmanager
def _relay(heading: str, message: str, destination: IO[str] | int) -> Iterator[IO[bytes]]:
    """Yield a pipe whose lines go to `destination`. One that starts with `heading` puts `message` on stderr."""
    command = ["/bin/sh", "-c", _RELAY, "asrkit", heading, message]
    # In a session of its own, it outlasts the signals to the job. It ends when the pipe closes.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=destination, start_new_session=True
    ) as process:
        assert process.stdin is not None
        try:
            yield process.stdin
        finally:
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):  # a forked worker may still hold the pipe
                process.wait(1)
            process.kill()


@contextmanager
def stack_on_stall(log: Path, seconds: float) -> Iterator[Callable[[], None]]:
    """Yield a function to call on every sign of life.

    After `seconds` without one, `log` gets the stack, and the terminal a warning.
    """
    log.parent.mkdir(exist_ok=True)
    message = (
        f"warning: a rank has made no progress for {seconds:g} s: it has stalled, or waits for one that has. "
        f"{log} shows where. If steps really take that long, raise --timeout."
    )
    with log.open("a") as stream, _relay("Timeout (", message, stream) as pipe:
        try:
            yield lambda: faulthandler.dump_traceback_later(seconds, file=pipe)
        finally:
            faulthandler.cancel_dump_traceback_later()


@contextmanager
def exit_on_stall(seconds: float, message: str) -> Iterator[None]:
    """Print `message` and end the process with status 1 if the block takes `seconds`, wherever it is stuck."""
    with _relay("Timeout (", f"error: {message}", subprocess.DEVNULL) as pipe:
        faulthandler.dump_traceback_later(seconds, file=pipe, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def nccl_abort_message(rank: int, timeout: float) -> str:
    """Return the cause and the way out for a rank on a GPU that SIGABRT has ended."""
    return (
        f"rank {rank} was aborted. NCCL does that after a CUDA error, which it prints, or when an exchange has "
        f"waited for --timeout ({timeout:g} s): another rank has stalled or died, or the network has failed. "
        "The log/ folder of --exp-dir shows where each rank was, and NCCL_DEBUG=INFO shows the network. If a rank "
        "is only slow, raise --timeout. The same command continues from the last checkpoint."
    )


@contextmanager
def explain_abort(message: str) -> Iterator[None]:
    """Print `message` if any thread aborts this process, as NCCL's watchdog does. No exception comes of that."""
    user_wants_stacks = faulthandler.is_enabled()
    destination = sys.__stderr__ if user_wants_stacks else None
    with _relay(
        "Fatal Python error: Aborted", f"error: {message}", destination or subprocess.DEVNULL
    ) as pipe:
        faulthandler.enable(pipe)
        try:
            yield
        finally:
            faulthandler.disable()
            if destination:
                faulthandler.enable(destination)
