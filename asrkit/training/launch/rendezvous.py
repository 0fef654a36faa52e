"""Joining the ranks in a process group."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import time
import uuid
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from asrkit.core.errors import AsrkitError, some
from asrkit.training.launch.placement import OWN_FOLDER, LaunchConfig, Placement, master
from asrkit.training.launch.shared_memory import loader_failure
from asrkit.training.launch.watchdog import exit_on_stall
from asrkit.training.ranks import Ranks

_LOOPBACK = "127.0.0.1"
_GET_ADDRESS = 0x8915
"""Linux's SIOCGIFADDR."""
_LEAST_PATIENCE = 120
"""Seconds. Ranks can take that long to import from a shared disk."""
_SLURM_GPUS = (
    "Ask SLURM for a GPU for each task with --gpus-per-node, or add --gpu-bind=none to --gpus-per-task."
)


def _interface_towards(host: str, port: int) -> str | None:
    """Return the name of the network interface that leads to `host`, unless that is loopback.

    gloo by itself takes the address of the machine's name, which many systems map to loopback.
    """
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # sends nothing
        own = probe.getsockname()[0]
        if own.startswith("127."):
            return None
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == own:
                    return name
    return None


def _store(config: LaunchConfig, place: Placement, timeout: timedelta) -> dist.Store:
    """Return the key-value store through which the ranks find each other."""
    one_machine = place.local_size == place.world_size
    if one_machine:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if one_machine and place.launcher == "asrkit":  # no port, so none to collide on
        return dist.FileStore(os.path.join(os.environ[OWN_FOLDER], "store"), place.world_size)
    host, port = master(config, place)
    interface = None if one_machine else _interface_towards(host, port)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    served = place.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serving = place.rank == 0 and not served
    try:
        listener = socket.create_server((host, port)).detach() if serving and host == _LOOPBACK else None
        return dist.TCPStore(host, port, None, serving, timeout, False, master_listen_fd=listener)
    except (OSError, dist.DistError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        if serving:
            raise AsrkitError(
                f"cannot listen on port {port} ({reason}). Give another --master-port."
            ) from None
        raise AsrkitError(
            f"cannot reach rank 0 at {host}:{port} ({reason}). Check --master-addr, and that machine 0 has started."
        ) from None


def _attempt(store: dist.Store, place: Placement, seconds: float) -> str:
    """Return a name that the ranks now alive agree on.

    After a restart torchrun's store still holds the dead ranks' addresses, and its count of restarts differs
    between machines. So each rank asks under a new name, and rank 0 answers with its own.
    """
    own = uuid.uuid4().hex
    deadline = time.monotonic() + seconds
    if place.rank > 0:
        store.set(f"asking/{place.rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/heard/{place.rank}", "")
        return name
    absent = list(range(1, place.world_size))
    while absent := [rank for rank in absent if not store.check([f"{own}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"rank {absent[0]} never came")
        for rank in absent:
            if store.check([f"asking/{rank}"]):
                question = store.get(f"asking/{rank}").decode()
                store.set(f"answer/{question}", own)
        time.sleep(0.05)
    return own


def _check_gpus_differ(store: dist.Store, place: Placement, device: torch.device) -> None:
    """Refuse ranks that share a GPU. Each may see it as its only one, so their numbers for it tell nothing."""
    # NCCL lets ranks share a GPU if they pose as different machines.
    own = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
    store.set(f"gpu/{place.rank}", own)
    gpus = store.multi_get([f"gpu/{rank}" for rank in range(place.world_size)])
    shared, count = Counter(gpus).most_common(1)[0]
    if count > 1:
        ranks = [rank for rank, gpu in enumerate(gpus) if gpu == shared]
        way_out = _SLURM_GPUS if place.launcher == "SLURM" else "Check CUDA_VISIBLE_DEVICES and LOCAL_RANK."
        raise AsrkitError(f"ranks {some(ranks)} have the same GPU, and each needs its own. {way_out}")


def _could_not_meet(reason: str, place: Placement, device: torch.device) -> str:
    message = (
        f"the {place.world_size} ranks could not meet ({reason}). Check that every machine has started, or name "
        "the interface that joins them in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
    )
    if device.type != "cuda":
        return message
    if place.launcher == "SLURM" and torch.cuda.device_count() < place.local_size:
        message += f" NCCL can also fail because each task sees only its own GPU. {_SLURM_GPUS}"
    return f"{message} NCCL_DEBUG=INFO shows what NCCL tried."


def join(config: LaunchConfig, place: Placement, device: torch.device) -> None:
    """Return once the ranks have exchanged a first message, since NCCL connects them only then."""
    patience = max(config.timeout, _LEAST_PATIENCE)
    store = _store(config, place, timedelta(seconds=patience))
    on_gpu = device.type == "cuda"
    try:
        store = dist.PrefixStore(_attempt(store, place, patience), store)
        if on_gpu:
            _check_gpus_differ(store, place, device)
        # NCCL's own watchdog does not cover its start.
        with exit_on_stall(patience, _could_not_meet(f"no connection after {patience:g} s", place, device)):
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                timeout=timedelta(seconds=config.timeout),
                world_size=place.world_size,
                rank=place.rank,
                device_id=device if on_gpu else None,
            )
            Ranks(place.rank, place.world_size, place.local_size, device).barrier()
    except RuntimeError as error:
        if loader_failure(error):
            raise
        # NCCL gives its version first, and the cause last.
        reason = str(error).rpartition("Last error:")[2].strip() or str(error)
        raise AsrkitError(_could_not_meet(reason.partition("\n")[0], place, device)) from None
