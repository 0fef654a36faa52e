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
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from asrkit.core.atomic import write_lines
from asrkit.core.compute.machine import available_cores, keep_freed_memory
from asrkit.core.compute.processes import exit_with_parent
from asrkit.core.errors import AsrkitError
from asrkit.training.launch.faults import GRACE_SECONDS
from asrkit.training.launch.interruptions import SIGNALS
from asrkit.training.launch.placement import OWN_FOLDER, LaunchConfig, Placement, find_placement, master
from asrkit.training.launch.rendezvous import join
from asrkit.training.ranks import Ranks

_PARENT = "ASRKIT_PARENT"
_STOPS = (signal.SIGINT, signal.SIGTERM)


def _check_gpus(ranks: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        raise AsrkitError(
            f"{ranks} ranks were asked for on a machine with {gpus} GPU(s). Ask for at most {gpus} "
            "(--world-size, --nproc-per-node), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )


def _start_ranks(place: Placement) -> None:
    """Run this very command once for each of this machine's ranks, and pass signals on to them."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="asrkit-") as folder:
        shared = {"WORLD_SIZE": str(place.world_size), "LOCAL_WORLD_SIZE": str(place.local_size)}
        shared |= {OWN_FOLDER: folder, _PARENT: str(os.getpid())}
        local = range(place.local_size)
        ranks = start_processes(
            "train",
            sys.executable,
            dict.fromkeys(local, tuple(sys.orig_argv[1:])),
            {i: shared | {"RANK": str(place.rank + i), "LOCAL_RANK": str(i)} for i in local},
            DefaultLogsSpecs(folder),
        )

        def pass_on(number: int, _: Any) -> None:
            for process in ranks.pids().values():
                with suppress(ProcessLookupError):
                    os.kill(process, number)

        for number in SIGNALS:
            signal.signal(number, pass_on)
        try:
            while not (errors := sorted(Path(folder).glob("error-*"))) and (result := ranks.wait(0)) is None:
                time.sleep(0.1)
        except SignalException as stop:  # a hang-up
            ranks.close()
            sys.exit(128 + stop.sigval)
        finally:
            ranks.close(signal.SIGKILL)
        if errors:
            sys.exit(errors[0].read_text(encoding="utf-8").rstrip())
        _report(
            {place.rank + i: failure.exitcode for i, failure in result.failures.items()} if result else {}
        )


def _report(statuses: dict[int, int]) -> None:
    for rank, status in statuses.items():
        if status < 0 and -status not in _STOPS:
            raise AsrkitError(
                f"rank {rank} was killed by {signal.Signals(-status).name}. If memory ran out, make the batches "
                "smaller. The same command continues from the last checkpoint."
            )
    for rank, status in statuses.items():
        if status > 0 and status - 128 not in _STOPS:
            raise AsrkitError(f"rank {rank} ended with status {status}.")
    if statuses:
        sys.exit(min(status if status > 0 else 128 - status for status in statuses.values()))


def _default_threads(launcher: str, local_size: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    # When torchrun starts several ranks, it sets the variable to 1 unless the user has set it.
    if chosen.isdecimal() and not (chosen == "1" and local_size > 1 and launcher == "torchrun"):
        return max(1, int(chosen))
    if launcher == "SLURM" and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(available_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, available_cores() // local_size)


def _run_rank(run: Callable[[Ranks], None], config: LaunchConfig, place: Placement) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # SLURM can give each task a GPU of its own, which the task then sees as the only one.
        alone = place.launcher == "SLURM" and torch.cuda.device_count() == 1
        _check_gpus(1 if alone else place.local_rank + 1)
        device = torch.device("cuda", 0 if alone else place.local_rank)
        torch.cuda.set_device(device)
    torch.set_num_threads(config.num_threads or _default_threads(place.launcher, place.local_size))
    keep_freed_memory()
    if place.world_size > 1:
        join(config, place, device)
    ranks = Ranks(place.rank, place.world_size, place.local_size, device, config.timeout)
    try:
        run(ranks)
    except SystemExit:  # all ranks have stopped together
        if place.world_size > 1:
            dist.destroy_process_group()
        raise
    if place.world_size > 1:
        ranks.wait()
        dist.destroy_process_group()


def launch(run: Callable[[Ranks], None], config: LaunchConfig) -> None:
    """Call `run` on every rank."""
    if _PARENT in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get(_PARENT, os.getppid())), GRACE_SECONDS)
    place = find_placement(config)
    if place.local_size < place.world_size:
        master(config, place)  # fails now if there is none
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until there is something to save
    if not place.launcher and place.local_size > 1:
        _check_gpus(place.local_size)
        _start_ranks(place)
    elif place.launcher != "asrkit":
        _run_rank(run, config, place)
    else:
        try:
            _run_rank(run, config, place)
        except KeyboardInterrupt:
            os._exit(130)
        except Exception as error:
            plain = isinstance(error, AsrkitError) or (isinstance(error, OSError) and error.strerror)
            message = f"error: {error}" if plain else f"rank {place.rank} failed:\n{traceback.format_exc()}"
            try:
                write_lines(Path(os.environ[OWN_FOLDER], f"error-{time.time_ns()}"), [message])
            except OSError:
                print(message, file=sys.stderr, flush=True)
            time.sleep(2)  # the parent ends all ranks, before the others trip over this one's absence
            os._exit(1)
