"""Starting the ranks, or running as one that torchrun or SLURM has started, and connecting them."""

from __future__ import annotations

import fcntl
import logging
import os
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from asrkit.core.atomic import write_lines
from asrkit.core.devices import open_gpu, usable_gpus
from asrkit.core.errors import AsrkitError, explanation, some
from asrkit.core.machine import available_cores, exit_with_parent, fast_float32_products, keep_freed_memory
from asrkit.core.progress import log_to_terminal
from asrkit.training.faults import GRACE_SECONDS, RESUME_ADVICE, SIGNALS, check_shared_memory, memory_failure
from asrkit.training.placement import JOB_FOLDER, LOOPBACK, LaunchConfig, Placement, find_placement, master
from asrkit.training.ranks import Ranks

_PARENT_PID = "ASRKIT_PARENT"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MIN_CONNECT_SECONDS = 120
"""A rank can take this long to import its modules from a shared disk."""
_SIOCGIFADDR = 0x8915
"""Linux's ioctl that returns the address of a network interface."""
_SLURM_GPU_ADVICE = (
    "Ask SLURM for a GPU for each task with --gpus-per-node, or add --gpu-bind=none to --gpus-per-task."
)


def launch(run: Callable[[Ranks], None], config: LaunchConfig) -> None:
    """Call `run` on every rank. If no launcher has started the ranks, this command is run again for each."""
    if _PARENT_PID in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get(_PARENT_PID, os.getppid())), GRACE_SECONDS)
    gpus = usable_gpus()
    place = find_placement(config)
    if place.local_size < place.world_size:
        master(config, place)  # raises now if there is no address
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until there is something to save
    if not place.launcher and place.local_size > 1:
        _check_enough_gpus(place.local_size, gpus)
        _exit_like_ranks(_spawn_ranks(place), gpus > 0, config.timeout)
    elif place.launcher == "asrkit":
        _run_spawned_rank(run, config, place)
    else:
        run_rank(run, config, place)


def _check_enough_gpus(ranks: int, gpus: int) -> None:
    if 0 < gpus < ranks:
        raise AsrkitError(
            f"{ranks} ranks were asked for on a machine with {gpus} GPU(s). Ask for at most {gpus} "
            "(--world-size, --nproc-per-node), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )


# The parent process, when asrkit starts the ranks itself.


def _spawn_ranks(place: Placement) -> dict[int, int]:
    """Run this command for each of the machine's ranks, forwarding signals. Return each failed rank's status."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="asrkit-") as folder:
        environments = {
            local_rank: {
                "RANK": str(place.rank + local_rank),
                "LOCAL_RANK": str(local_rank),
                "WORLD_SIZE": str(place.world_size),
                "LOCAL_WORLD_SIZE": str(place.local_size),
                JOB_FOLDER: folder,
                _PARENT_PID: str(os.getpid()),
            }
            for local_rank in range(place.local_size)
        }
        arguments = dict.fromkeys(environments, tuple(sys.orig_argv[1:]))
        processes = start_processes(
            "train", sys.executable, arguments, environments, DefaultLogsSpecs(folder)
        )

        def forward_signal(number: int, _: Any) -> None:
            for pid in processes.pids().values():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        for number in SIGNALS:
            signal.signal(number, forward_signal)
        try:
            while not (errors := sorted(Path(folder).glob("error-*"))):
                if (result := processes.wait(0)) is not None:
                    return {
                        place.rank + index: failure.exitcode for index, failure in result.failures.items()
                    }
                time.sleep(0.1)
            sys.exit(errors[0].read_text(encoding="utf-8").rstrip())
        except SignalException as hang_up:
            processes.close()
            sys.exit(128 + hang_up.sigval)
        finally:
            processes.close(signal.SIGKILL)


def _exit_like_ranks(statuses: dict[int, int], on_gpus: bool, timeout: float) -> None:
    """Report the failed ranks' exit statuses, if any. A negative status is the signal that killed the rank."""
    for rank, status in statuses.items():
        if status >= 0 or -status in _STOP_SIGNALS:
            continue
        if status == -signal.SIGABRT and on_gpus:
            advice = (
                "NCCL aborts after a CUDA error, which it prints, or when it has waited for --timeout "
                f"({timeout:g} s) because another rank has stalled or died or the network has failed. The log/ "
                "folder of --exp-dir shows where each rank was, and NCCL_DEBUG=INFO shows the network."
            )
        elif status == -signal.SIGBUS:
            advice = "If shared memory ran out, enlarge /dev/shm (docker run --shm-size 8g)."
        else:
            advice = "If memory ran out, make the batches smaller."
        raise AsrkitError(
            f"rank {rank} was killed by {signal.Signals(-status).name}. {advice} {RESUME_ADVICE}"
        )
    for rank, status in statuses.items():
        if status > 0 and status - 128 not in _STOP_SIGNALS:
            raise AsrkitError(f"rank {rank} ended with status {status}.")
    if statuses:
        sys.exit(min(status if status > 0 else 128 - status for status in statuses.values()))


# A rank.


def _run_spawned_rank(run: Callable[[Ranks], None], config: LaunchConfig, place: Placement) -> None:
    """Run a rank of `_spawn_ranks`. An error goes to the parent as a file, and the parent prints the earliest."""
    try:
        run_rank(run, config, place)
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        line = explanation(error)
        message = f"error: {line}" if line else f"rank {place.rank} failed:\n{traceback.format_exc()}"
        try:
            write_lines(Path(os.environ[JOB_FOLDER], f"error-{time.time_ns()}"), [message])
        except OSError:
            print(message, file=sys.stderr, flush=True)
        time.sleep(2)  # the parent ends all ranks meanwhile, so the others never report this one as dead
        os._exit(1)


def run_rank(run: Callable[[Ranks], None], config: LaunchConfig, place: Placement) -> None:
    """Take this rank's device and threads, connect to the other ranks, and call `run`."""
    ranks = Ranks(place.rank, place.world_size, place.local_size, _open_device(place), config.timeout)
    torch.set_num_threads(config.num_threads or _default_threads(place))
    keep_freed_memory()
    if ranks.on_gpu and place.local_rank == 0:  # on a CPU, there are no loader workers by default
        log_to_terminal()
        check_shared_memory(place.local_size)
    try:
        with nullcontext() if ranks.on_gpu else fast_float32_products():
            if place.world_size == 1:
                run(ranks)
            else:
                _run_in_group(run, config, place, ranks)
    except RuntimeError as error:
        if cause := memory_failure(error):
            raise AsrkitError(f"{cause} {RESUME_ADVICE}") from None
        raise


def _open_device(place: Placement) -> torch.device:
    gpus = usable_gpus()
    if gpus == 0:
        return torch.device("cpu")
    # SLURM can show each task only its own GPU. `_check_gpus_differ` verifies that they are not the same one.
    index = 0 if place.launcher == "SLURM" and gpus == 1 else place.local_rank
    _check_enough_gpus(index + 1, gpus)
    return open_gpu(torch.device("cuda", index))


def _default_threads(place: Placement) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    # When torchrun starts several ranks, it sets the variable to 1 unless the user has set it.
    set_by_torchrun = chosen == "1" and place.local_size > 1 and place.launcher == "torchrun"
    if chosen.isdecimal() and not set_by_torchrun:
        return max(1, int(chosen))
    if place.launcher == "SLURM" and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(available_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, available_cores() // place.local_size)


# The process group.


def _run_in_group(run: Callable[[Ranks], None], config: LaunchConfig, place: Placement, ranks: Ranks) -> None:
    _connect(config, place, ranks)
    try:
        run(ranks)
    except SystemExit:  # all ranks have stopped together
        _disconnect()
        raise
    ranks.barrier()
    _disconnect()


def _connect(config: LaunchConfig, place: Placement, ranks: Ranks) -> None:
    """Start the process group, and exchange a first message, since NCCL makes its connections only then."""
    seconds = max(config.timeout, _MIN_CONNECT_SECONDS)
    store = _open_store(config, place, timedelta(seconds=seconds))

    def give_up() -> None:
        message = _connection_failure(f"no connection after {seconds:g} s", place, ranks)
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)  # NCCL's own timeout does not cover its start
    try:
        store = dist.PrefixStore(_agree_on_prefix(store, place, seconds), store)
        if ranks.on_gpu:
            _check_gpus_differ(store, place, ranks.device)
        timer.start()
        dist.init_process_group(
            "nccl" if ranks.on_gpu else "gloo",
            store=store,
            timeout=timedelta(seconds=config.timeout),
            world_size=place.world_size,
            rank=place.rank,
            device_id=ranks.device if ranks.on_gpu else None,
        )
        ranks.barrier()
    except RuntimeError as error:
        if memory_failure(error):
            raise
        reason = str(error).rpartition("Last error:")[2].strip() or str(error)  # NCCL gives the cause last
        raise AsrkitError(_connection_failure(reason.partition("\n")[0], place, ranks)) from None
    finally:
        timer.cancel()


def _disconnect() -> None:
    dist.destroy_process_group()
    # DDP keeps gloo's threads alive. If one frees its last tensors while Python shuts down, the process aborts.
    time.sleep(0.2)


def _connection_failure(reason: str, place: Placement, ranks: Ranks) -> str:
    message = (
        f"the {place.world_size} ranks could not connect ({reason}). Check that every machine has started, or name "
        "the network interface between them in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
    )
    if not ranks.on_gpu:
        return message
    if place.launcher == "SLURM" and torch.cuda.device_count() < place.local_size:
        message += f" NCCL can also fail because each task sees only its own GPU. {_SLURM_GPU_ADVICE}"
    return f"{message} NCCL_DEBUG=INFO shows what NCCL tried."


def _open_store(config: LaunchConfig, place: Placement, timeout: timedelta) -> dist.Store:
    """Return the key-value store through which the ranks find each other."""
    one_machine = place.local_size == place.world_size
    if one_machine:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if one_machine and place.launcher == "asrkit":  # a file, so that two runs cannot collide on a port
        return dist.FileStore(os.path.join(os.environ[JOB_FOLDER], "store"), place.world_size)
    host, port = master(config, place)
    if not one_machine and (interface := _interface_towards(host, port)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    torchrun_serves = (
        place.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )
    is_server = place.rank == 0 and not torchrun_serves
    try:
        # TCPStore would listen on every interface, even for a job on one machine.
        listener = socket.create_server((host, port)).detach() if is_server and host == LOOPBACK else None
        return dist.TCPStore(host, port, None, is_server, timeout, False, master_listen_fd=listener)
    except (OSError, dist.DistError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        if is_server:
            raise AsrkitError(
                f"cannot listen on port {port} ({reason}). Give another --master-port."
            ) from None
        raise AsrkitError(
            f"cannot reach rank 0 at {host}:{port} ({reason}). Check --master-addr, and that machine 0 has started."
        ) from None


def _interface_towards(host: str, port: int) -> str | None:
    """Return the name of the network interface that leads to `host`, unless that is loopback.

    By default gloo uses the address of the machine's host name, which many systems map to loopback.
    """
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # sends nothing
        own_address = probe.getsockname()[0]
        if own_address.startswith("127."):
            return None
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == own_address:
                    return name
    return None


def _agree_on_prefix(store: dist.Store, place: Placement, seconds: float) -> str:
    """Return a prefix for the store's keys that is the same on all ranks, and new on every start.

    After a restart, torchrun's store still holds the dead ranks' addresses, and its count of restarts differs
    between machines. So each rank posts a new random token, and rank 0 answers under that token with its own.
    """
    token = uuid.uuid4().hex
    if place.rank > 0:
        store.set(f"token/{place.rank}", token)
        prefix = store.get(f"answer/{token}").decode()
        store.set(f"{prefix}/joined/{place.rank}", "")
        return prefix
    deadline = time.monotonic() + seconds
    absent = list(range(1, place.world_size))
    while absent := [rank for rank in absent if not store.check([f"{token}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"rank {absent[0]} never joined")
        for rank in absent:
            if store.check([f"token/{rank}"]):
                their_token = store.get(f"token/{rank}").decode()
                store.set(f"answer/{their_token}", token)
        time.sleep(0.05)
    return token


def _check_gpus_differ(store: dist.Store, place: Placement, device: torch.device) -> None:
    """Refuse ranks that share a GPU. UUIDs are compared, since every rank may see its own GPU as number 0."""
    # NCCL does let ranks share a GPU if they have different values of NCCL_HOSTID.
    own_gpu = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
    store.set(f"gpu/{place.rank}", own_gpu)
    gpus = store.multi_get([f"gpu/{rank}" for rank in range(place.world_size)])
    shared, count = Counter(gpus).most_common(1)[0]
    if count > 1:
        ranks = [rank for rank, gpu in enumerate(gpus) if gpu == shared]
        advice = (
            _SLURM_GPU_ADVICE if place.launcher == "SLURM" else "Check CUDA_VISIBLE_DEVICES and LOCAL_RANK."
        )
        raise AsrkitError(f"ranks {some(ranks)} have the same GPU, and each needs its own. {advice}")
