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
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.machine import available_cores, keep_freed_memory
from asrkit.core.processes import exit_with_parent
from asrkit.core.settings import bounded
from asrkit.training.ranks import Ranks

_MEETING_PLACE = "ASRKIT_MEETING_PLACE"
"""Set for ranks that asrkit starts: a folder where they find each other, and leave their errors."""
_PARENT = "ASRKIT_PARENT"


@dataclass(frozen=True)
class LaunchConfig:
    world_size: int | None = bounded(None, 1)
    """The number of ranks. By default: those that torchrun or SLURM started, else one a GPU, else one."""
    num_threads: int | None = bounded(None, 1)
    """Threads for each rank. By default OMP_NUM_THREADS, or else the machine's cores shared out among its ranks."""


def _started_ranks() -> tuple[str, int, int, int, int]:
    """Return who started this process, its rank, the world size, its local rank and the local size."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = int(env["WORLD_SIZE"])
        local_rank, local_size = (
            int(env.get("LOCAL_RANK", env["RANK"])),
            int(env.get("LOCAL_WORLD_SIZE", size)),
        )
        return "torchrun", int(env["RANK"]), size, local_rank, local_size
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        size = int(env["SLURM_STEP_NUM_TASKS"])
        local_size = -(-size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
        return "SLURM", int(env["SLURM_PROCID"]), size, int(env.get("SLURM_LOCALID", 0)), local_size
    return "", 0, 1, 0, 1


def is_first_local_rank() -> bool:
    return _started_ranks()[3] == 0


def _check_gpus(ranks: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        raise AsrkitError(
            f"{ranks} ranks were asked for on a machine with {gpus} GPU(s). Ask for at most {gpus} "
            "(--world-size, --nproc-per-node), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )


def _start_ranks(world_size: int) -> None:
    """Run this very command once for each rank. They meet through a file, so runs cannot collide on a port."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="asrkit-") as folder:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        shared = {
            name: os.environ.get(name, loopback) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        }
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
        shared |= {_MEETING_PLACE: folder, _PARENT: str(os.getpid())}
        ranks = start_processes(
            "train",
            sys.executable,
            dict.fromkeys(range(world_size), tuple(sys.orig_argv[1:])),
            {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)},
            DefaultLogsSpecs(folder),
        )
        try:
            result = ranks.wait(period=0.1)
        except SignalException as stop:
            ranks.close(stop.sigval)
            sys.exit(128 + stop.sigval)
        finally:
            ranks.close()
        if result is None or not result.is_failed():
            return
        # A rank's death breaks the others' next exchange, so a signal, or else the first message, is the cause.
        for rank, failure in result.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                raise AsrkitError(
                    f"rank {rank} was killed by {failure.signal_name()}. If memory ran out, lower --max-duration. "
                    "The same command continues from the last checkpoint."
                )
        messages = sorted(Path(folder).glob("error-*"))
        sys.exit(
            messages[0].read_text(encoding="utf-8").rstrip() if messages else "error: a rank was stopped."
        )


def _default_threads(launcher: str, local_size: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    # When torchrun starts several ranks, it sets the variable to 1 unless the user has set it.
    by_torchrun = (
        chosen == "1" and local_size > 1 and launcher == "torchrun" and _MEETING_PLACE not in os.environ
    )
    if chosen.isdecimal() and not by_torchrun:
        return max(1, int(chosen))
    return max(
        1, available_cores() // (1 if launcher == "SLURM" else local_size)
    )  # SLURM has shared them out


def _run_rank(run: Callable[[Ranks], None], config: LaunchConfig) -> None:
    launcher, rank, world_size, local_rank, local_size = _started_ranks()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # SLURM can give each task a GPU of its own, which the task then sees as the only one.
        alone = launcher == "SLURM" and torch.cuda.device_count() == 1
        _check_gpus(1 if alone else local_size)
        device = torch.device("cuda", 0 if alone else local_rank)
        torch.cuda.set_device(device)
    torch.set_num_threads(config.num_threads or _default_threads(launcher, local_size))
    keep_freed_memory()
    if world_size > 1:
        folder = os.environ.get(_MEETING_PLACE)
        if not folder and not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise AsrkitError(
                f"{launcher} started {world_size} ranks. Set MASTER_ADDR and MASTER_PORT so they can meet."
            )
        method = f"file://{folder}/store" if folder else "env://"
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", method, world_size=world_size, rank=rank
        )
    ranks = Ranks(rank, world_size, local_size, device)
    run(ranks)
    if world_size > 1:
        ranks.wait()
        dist.destroy_process_group()


def launch(run: Callable[[Ranks], None], config: LaunchConfig) -> None:
    """Call `run` on every rank."""
    launcher, _, started, _, _ = _started_ranks()
    if _PARENT in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get(_PARENT, os.getppid())))
    wanted = config.world_size or (started if started > 1 else max(1, torch.cuda.device_count()))
    if started > 1 and wanted != started:
        raise AsrkitError(
            f"--world-size is {wanted}, but {launcher} started {started} ranks. "
            f"Leave --world-size out, set it to {started}, or have {launcher} start just one process."
        )
    if wanted > started:
        _check_gpus(wanted)
        _start_ranks(wanted)
    elif _MEETING_PLACE not in os.environ:
        _run_rank(run, config)
    else:
        try:
            _run_rank(run, config)
        except KeyboardInterrupt:
            os._exit(130)
        except Exception as error:
            plain = isinstance(error, AsrkitError) or (isinstance(error, OSError) and error.strerror)
            message = (
                f"error: {error}" if plain else f"rank {os.environ['RANK']} failed:\n{traceback.format_exc()}"
            )
            write_lines(Path(os.environ[_MEETING_PLACE], f"error-{time.time_ns()}"), [message])
            os._exit(1)
