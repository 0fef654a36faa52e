"""Finding this process's rank and rank 0's address, from torchrun's or SLURM's variables or from the flags."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded

JOB_FOLDER = "ASRKIT_JOB_FOLDER"
"""The variable that gives the ranks that asrkit starts a temporary folder, for their errors and their store."""
LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500
_INTERACTIVE_STEP = ("4294967290", "-6")
"""The SLURM_STEP_ID of salloc's shell, as an unsigned and as a signed number."""


@dataclass(frozen=True)
class LaunchConfig:
    world_size: int | None = bounded(None, 1)
    """The number of ranks. By default as many as torchrun or SLURM started, or else one per GPU, or else one."""
    num_threads: int | None = bounded(None, 1)
    """Threads for each rank. By default OMP_NUM_THREADS, or else the machine's cores divided by its ranks."""
    nodes: int | None = bounded(None, 1)
    """Without torchrun or SLURM: the number of machines. Run the command on each, with its node_rank."""
    node_rank: int | None = bounded(None, 0)
    """This machine's number, from 0."""
    num_proc: int | None = bounded(None, 1)
    """Ranks on each machine."""
    master_addr: str | None = None
    """The name or address of machine 0. By default MASTER_ADDR, or SLURM's first node."""
    master_port: int | None = bounded(None, 1, 65535)
    """The port on machine 0. By default MASTER_PORT, or one derived from the SLURM job's number, or 29500."""
    local_rank: int | None = bounded(None, 0)
    """This process's number on its machine, for launchers that start each rank with this flag."""
    timeout: float = bounded(600.0, 1)
    """Seconds that a rank waits for the others before it ends the job."""


class Placement(NamedTuple):
    launcher: str
    """Who started the rank. If it is empty, asrkit must start the ranks, and this describes the machine's first."""
    rank: int
    world_size: int
    local_rank: int
    local_size: int


def first_host(node_list: str) -> str:
    """Return the first name of a SLURM node list.

    >>> first_host("rack[2-3]gpu[07,09-12],login1")
    'rack2gpu07'
    """
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def tasks_by_node(counts: str) -> list[int]:
    """Expand SLURM's list of tasks on each node.

    >>> tasks_by_node("8(x2),4")
    [8, 8, 4]
    """
    tasks = []
    for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        tasks += [int(count)] * int(nodes or 1)
    return tasks


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _typed_in_a_slurm_shell() -> bool:
    """Return whether SLURM's variables describe a shell from `srun --pty` or `salloc`, and not this process.

    Such a shell is task 0 of its step, but a command that is typed into it runs in no other task.
    """
    env = os.environ
    if env.get("SLURM_STEP_ID") in _INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0":
        return False
    is_the_task_itself = env.get("SLURM_TASK_PID") == str(os.getpid())
    # The tasks of an srun that is typed into the shell inherit its variables, but not its terminal.
    return not is_the_task_itself and _has_terminal()


def _from_rank_variables(config: LaunchConfig) -> Placement:
    env = os.environ
    rank = int(env["RANK"])
    world_size = int(env["WORLD_SIZE"])
    default_local_rank = rank if config.local_rank is None else config.local_rank
    default_local_size = config.num_proc or world_size // (config.nodes or 1)
    return Placement(
        launcher="asrkit" if JOB_FOLDER in env else "torchrun",
        rank=rank,
        world_size=world_size,
        local_rank=int(env.get("LOCAL_RANK", default_local_rank)),
        local_size=int(env.get("LOCAL_WORLD_SIZE", default_local_size)),
    )


def _from_slurm() -> Placement:
    env = os.environ
    world_size = int(env["SLURM_STEP_NUM_TASKS"])
    local_sizes = tasks_by_node(env.get("SLURM_STEP_TASKS_PER_NODE", str(world_size)))
    return Placement(
        launcher="SLURM",
        rank=int(env["SLURM_PROCID"]),
        world_size=world_size,
        local_rank=int(env.get("SLURM_LOCALID", 0)),
        local_size=local_sizes[int(env.get("SLURM_NODEID", 0))],
    )


def _from_launcher(config: LaunchConfig) -> Placement | None:
    """Return the placement that a launcher's variables give, or None if there was no launcher."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return _from_rank_variables(config)
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env and not _typed_in_a_slurm_shell():
        return _from_slurm()
    return None


def _from_flags(config: LaunchConfig) -> Placement:
    nodes = config.nodes or 1
    node = config.node_rank or 0
    local_rank = config.local_rank or 0
    local_size = config.num_proc or (config.world_size or 0) // nodes or max(1, torch.cuda.device_count())
    if config.world_size not in (None, nodes * local_size):
        raise AsrkitError(
            f"--world-size is {config.world_size}, but {nodes} node(s) with {local_size} rank(s) each make "
            f"{nodes * local_size}. Leave --world-size out, or correct --nodes and --num-proc."
        )
    if node >= nodes or (nodes > 1 and config.node_rank is None):
        raise AsrkitError(
            f"with --nodes {nodes}, give each machine its own --node-rank, from 0 to {nodes - 1}."
        )
    if local_rank >= local_size:
        raise AsrkitError(
            f"--local-rank is {local_rank}, but this machine has {local_size} rank(s). Give --num-proc."
        )
    launcher = "" if config.local_rank is None else "the command line"
    return Placement(launcher, node * local_size + local_rank, nodes * local_size, local_rank, local_size)


def _check_flags_agree(config: LaunchConfig, started: Placement) -> None:
    nodes = math.ceil(started.world_size / started.local_size)
    for flag, wanted, actual, what in (
        ("--world-size", config.world_size, started.world_size, "ranks"),
        ("--num-proc", config.num_proc, started.local_size, "ranks on this machine"),
        ("--nodes", config.nodes, nodes, "machine(s)"),
    ):
        if wanted not in (None, actual):
            raise AsrkitError(
                f"{flag} is {wanted}, but {started.launcher} started {actual} {what}. "
                f"Leave {flag} out, set it to {actual}, or have {started.launcher} start just one process."
            )


def find_placement(config: LaunchConfig) -> Placement:
    """Return this process's placement. The launcher decides it, unless it started only this process."""
    started = _from_launcher(config)
    if started is None:
        return _from_flags(config)
    if started.world_size == 1 and started.launcher != "asrkit":
        return _from_flags(replace(config, local_rank=None))
    _check_flags_agree(config, started)
    return started


def is_first_local_rank() -> bool:
    started = _from_launcher(LaunchConfig())
    return started is None or started.local_rank == 0


def master(config: LaunchConfig, place: Placement) -> tuple[str, int]:
    """Return the host and the port of rank 0's store."""
    env = os.environ
    if place.launcher == "torchrun" and "TORCHELASTIC_RUN_ID" in env:
        return env["MASTER_ADDR"], int(env["MASTER_PORT"])
    host = config.master_addr or env.get("MASTER_ADDR")
    port = _DEFAULT_PORT
    if place.launcher == "SLURM":
        host = host or first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", ""))
        # Jobs with nearby numbers may run at the same time, so they get different ports, below the ephemeral range.
        port = 20000 + (int(env.get("SLURM_JOB_ID", 0)) + 1009 * int(env.get("SLURM_STEP_ID", 0))) % 12000
    if place.local_size == place.world_size and (config.master_addr is None or place.launcher == "SLURM"):
        host = env.get("MASTER_ADDR", LOOPBACK) if place.launcher == "torchrun" else LOOPBACK
    if not host:
        raise AsrkitError("ranks on several machines need --master-addr, the name or address of machine 0.")
    return host, config.master_port or int(env.get("MASTER_PORT", port))
