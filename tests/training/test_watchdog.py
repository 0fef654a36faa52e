"""What the terminal says when a rank stalls or runs out of shared memory."""

import collections
import ctypes
import os
import resource
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

from asrkit.core import AsrkitError
from asrkit.training import Ranks
from asrkit.training.faults import check_shared_memory, name_lost_ranks, stall_watchdog
from asrkit.training.launch import launch
from asrkit.training.loading import load
from asrkit.training.placement import LaunchConfig


def test_a_stall_gives_one_warning_and_the_stack_even_of_code_that_holds_the_gil(tmp_path, capfd):
    log = tmp_path / "log-train-3"
    with stall_watchdog(log, 0.05) as reset:
        reset()
        ctypes.PyDLL(None).usleep(300_000)
        stack = log.read_text()
        time.sleep(0.3)
    assert "test_watchdog.py" in stack
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("warning: a rank has made no progress for 0.05 s")
    assert str(log) in line and "--timeout" in line


def test_a_run_that_makes_progress_gets_no_warning(tmp_path, capfd):
    with stall_watchdog(tmp_path / "log", 1) as reset:
        for _ in range(25):
            reset()
            time.sleep(0.05)
    assert (tmp_path / "log").read_text() == capfd.readouterr().err == ""


class Fatal:
    """Batches whose worker gets a signal."""

    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 1

    def __getitem__(self, position):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), self.number)


def run_alone(function):
    launch(function, LaunchConfig(num_threads=torch.get_num_threads()))


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGBUS, r"\(/dev/shm\) has run out.*--shm-size"), (signal.SIGKILL, "lack of memory")],
)
def test_a_loader_workers_death_is_explained(number, message):
    with pytest.raises(AsrkitError, match=message):
        run_alone(lambda ranks: list(load(Fatal(number), 0, 1, ranks.device)))


def test_nccls_lack_of_shared_memory_is_not_blamed_on_the_network(tmp_path):
    def run(ranks):
        with name_lost_ranks(tmp_path, Ranks()):
            raise dist.DistBackendError("Error while creating shared memory segment /dev/shm/nccl-a (size 9)")

    with pytest.raises(AsrkitError, match="--shm-size"):
        run_alone(run)


@pytest.mark.parametrize(("megabytes", "ranks", "warns"), [(64, 1, True), (1024, 1, False), (1024, 8, True)])
def test_little_shared_memory_gives_a_warning_before_the_start(
    monkeypatch, messages, megabytes, ranks, warns
):
    usage = collections.namedtuple("usage", "total free")(megabytes * 2**20, megabytes * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    check_shared_memory(ranks)
    assert any(f"only {megabytes} MB free" in message for message in messages) == warns
