"""Starting the ranks, or joining those that torchrun or SLURM has started."""

from __future__ import annotations

import logging
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from asrkit.core.atomic import write_lines
from asrkit.core.compute.devices import open_gpu, usable_gpus
from asrkit.core.compute.machine import available_cores, keep_freed_memory
from asrkit.core.compute.processes import exit_with_parent
from asrkit.core.errors import AsrkitError, explanation
from asrkit.core.progress import log_to_terminal
from asrkit.training.launch.faults import GRACE_SECONDS
from asrkit.training.launch.interruptions import SIGNALS
from asrkit.training.launch.placement import OWN_FOLDER, LaunchConfig, Placement, find_placement, master
from asrkit.training.launch.rendezvous import join
from asrkit.training.launch.shared_memory import explain_loader_failures, warn_if_small
from asrkit.training.launch.watchdog import explain_abort, nccl_abort_message
from asrkit.training.ranks import Ranks

_PARENT = "ASRKIT_PARENT"
_STOPS = (signal.SIGINT, signal.SIGTERM)


def _check_gpus(ranks: int, gpus: int) -> None:
    if 0 < gpus < ranks:
        raise AsrkitError(
            f"{ranks} ranks were asked for on a machine with {gpus} GPU(s). Ask for at most {gpus} "
            "(--world-size, --nproc-per-node), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )


def _start_processes(place: Placement, folder: str) -> Any:
    """Return torch's handle on this very command, started once for each of this machine's ranks."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    arguments = {}
    environments = {}
    for local_rank in range(place.local_size):
        arguments[local_rank] = tuple(sys.orig_argv[1:])
        environments[local_rank] = {
            "RANK": str(place.rank + local_rank),
            "LOCAL_RANK": str(local_rank),
            "WORLD_SIZE": str(place.world_size),
            "LOCAL_WORLD_SIZE": str(place.local_size),
            OWN_FOLDER: folder,
            _PARENT: str(os.getpid()),
        }
    return start_processes("train", sys.executable, arguments, environments, DefaultLogsSpecs(folder))


def _wait_for(processes: Any, folder: Path) -> dict[int, int]:
    """Return the exit status of each local rank that failed. If a rank leaves a message, exit with that."""
    while True:
        messages = sorted(folder.glob("error-*"))
        if messages:
            sys.exit(messages[0].read_text(encoding="utf-8").rstrip())
        result = processes.wait(0)
        if result is not None:
            return {local_rank: failure.exitcode for local_rank, failure in result.failures.items()}
        time.sleep(0.1)


def _supervise_ranks(place: Placement) -> dict[int, int]:
    """Run this machine's ranks, passing signals on to them, and return the status of each that failed."""
    from torch.distributed.elastic.multiprocessing import SignalException

    with tempfile.TemporaryDirectory(prefix="asrkit-") as folder:
        processes = _start_processes(place, folder)

        def pass_on(number: int, _: Any) -> None:
            for process in processes.pids().values():
                with suppress(ProcessLookupError):
                    os.kill(process, number)

        for number in SIGNALS:
            signal.signal(number, pass_on)
        try:
            statuses = _wait_for(processes, Path(folder))
        except SignalException as stop:  # a hang-up
            processes.close()
            sys.exit(128 + stop.sigval)
        finally:
            processes.close(signal.SIGKILL)
    return {place.rank + local_rank: status for local_rank, status in statuses.items()}


def _report(statuses: dict[int, int], on_gpus: bool, timeout: float) -> None:
    """End as the failed ranks did. A negative status is the number of the signal that killed a rank."""
    for rank, status in statuses.items():
        if status == -signal.SIGABRT and on_gpus:
            raise AsrkitError(nccl_abort_message(rank, timeout))
        if status < 0 and -status not in _STOPS:
            if status == -signal.SIGBUS:
                advice = "If shared memory ran out, enlarge /dev/shm (docker run --shm-size 8g)."
            else:
                advice = "If memory ran out, make the batches smaller."
            raise AsrkitError(
                f"rank {rank} was killed by {signal.Signals(-status).name}. {advice} "
                "The same command continues from the last checkpoint."
            )
    for rank, status in statuses.items():
        if status > 0 and status - 128 not in _STOPS:
            raise AsrkitError(f"rank {rank} ended with status {status}.")
    if statuses:
        sys.exit(min(status if status > 0 else 128 - status for status in statuses.values()))


def _default_threads(launcher: str, local_size: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    # When torchrun starts several ranks, it sets the variable to 1 unless the user has set it.
    set_by_torchrun = chosen == "1" and local_size > 1 and launcher == "torchrun"
    if chosen.isdecimal() and not set_by_torchrun:
        return max(1, int(chosen))
    if launcher == "SLURM" and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(available_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, available_cores() // local_size)


def _take_device(place: Placement) -> torch.device:
    """Return this rank's device, which becomes the current one."""
    gpus = usable_gpus()
    if gpus == 0:
        return torch.device("cpu")
    # SLURM can give each task a GPU of its own, which the task then sees as the only one. `join` checks that.
    has_its_own = place.launcher == "SLURM" and gpus == 1
    index = 0 if has_its_own else place.local_rank
    _check_gpus(index + 1, gpus)
    return open_gpu(torch.device("cuda", index))


def _leave_group() -> None:
    dist.destroy_process_group()
    # DDP keeps gloo's threads alive. One that frees its last tensors while Python shuts down aborts the process.
    time.sleep(0.2)


def _run_in_group(run: Callable[[Ranks], None], ranks: Ranks) -> None:
    try:
        run(ranks)
    except SystemExit:  # all ranks have stopped together
        _leave_group()
        raise
    ranks.barrier()
    _leave_group()


def _run_rank(run: Callable[[Ranks], None], config: LaunchConfig, place: Placement) -> None:
    device = _take_device(place)
    torch.set_num_threads(config.num_threads or _default_threads(place.launcher, place.local_size))
    keep_freed_memory()
    if device.type == "cuda" and place.local_rank == 0:  # on a CPU, there are no workers by default
        log_to_terminal()
        warn_if_small(place.local_size)
    ranks = Ranks(place.rank, place.world_size, place.local_size, device, config.timeout)
    with ExitStack() as stack:
        stack.enter_context(explain_loader_failures())
        if place.world_size == 1:
            run(ranks)
            return
        if device.type == "cuda" and place.launcher != "asrkit":  # as the parent, asrkit says it itself
            stack.enter_context(explain_abort(nccl_abort_message(place.rank, config.timeout)))
        join(config, place, device)
        _run_in_group(run, ranks)


def _run_own_rank(run: Callable[[Ranks], None], config: LaunchConfig, place: Placement) -> None:
    """Run a rank that asrkit has started. Its error goes to the parent, which prints only the first rank's."""
    try:
        _run_rank(run, config, place)
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        line = explanation(error)
        message = f"error: {line}" if line else f"rank {place.rank} failed:\n{traceback.format_exc()}"
        try:
            write_lines(Path(os.environ[OWN_FOLDER], f"error-{time.time_ns()}"), [message])
        except OSError:
            print(message, file=sys.stderr, flush=True)
        time.sleep(2)  # the parent ends all ranks, before the others trip over this one's absence
        os._exit(1)


def launch(run: Callable[[Ranks], None], config: LaunchConfig) -> None:
    """Call `run` on every rank."""
    if _PARENT in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get(_PARENT, os.getppid())), GRACE_SECONDS)
    gpus = usable_gpus()
    place = find_placement(config)
    if place.local_size < place.world_size:
        master(config, place)  # fails now if there is none
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until there is something to save
    if not place.launcher and place.local_size > 1:
        _check_gpus(place.local_size, gpus)
        _report(_supervise_ranks(place), gpus > 0, config.timeout)
    elif place.launcher == "asrkit":
        _run_own_rank(run, config, place)
    else:
        _run_rank(run, config, place)
