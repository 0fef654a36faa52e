"""What the terminal says when a rank stalls, is aborted or runs out of shared memory."""

import collections
import ctypes
import multiprocessing
import os
import resource
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from asrkit.core import AsrkitError
from asrkit.training import Ranks
from asrkit.training.launch import shared_memory
from asrkit.training.launch import starting as launch
from asrkit.training.launch.faults import name_lost_ranks
from asrkit.training.launch.placement import LaunchConfig, Placement
from asrkit.training.launch.watchdog import stack_on_stall
from asrkit.training.loading import load


def test_a_stall_is_told_on_the_terminal_even_if_it_holds_the_interpreter(tmp_path, capfd):
    log = tmp_path / "log-train-3"
    with stack_on_stall(log, 0.05) as alive:
        alive()
        ctypes.PyDLL(None).usleep(500_000)
    assert "test_last_words.py" in log.read_text()
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("warning: a rank has made no progress for 0.05 s")
    assert str(log) in line


def test_a_run_that_goes_on_says_nothing(tmp_path, capfd):
    with stack_on_stall(tmp_path / "log", 60) as alive:
        alive()
    assert (tmp_path / "log").read_text() == capfd.readouterr().err == ""


def abort_as_nccls_watchdog_does(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    watchdog = threading.Thread(target=os.abort)
    watchdog.start()
    watchdog.join()


def in_a_fork(function):
    """Return the exit status of a process that calls `function`, and its standard error."""
    reading_end, writing_end = os.pipe()

    def child():
        os.dup2(writing_end, 2)
        function()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    os.close(writing_end)
    with open(reading_end) as terminal:
        output = terminal.read()
    process.join()
    return process.exitcode, output


def test_a_rank_under_torchrun_explains_its_own_abort(monkeypatch):
    monkeypatch.setattr(launch, "_take_device", lambda _: torch.device("cuda", 1))
    monkeypatch.setattr(launch, "join", lambda *_: None)
    place = Placement("torchrun", 1, 2, 1, 2)
    status, output = in_a_fork(lambda: launch._run_rank(abort_as_nccls_watchdog_does, LaunchConfig(1), place))
    assert status == -signal.SIGABRT
    assert output.count("error: rank 1 was aborted. NCCL") == 1
    assert "raise --timeout" in output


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
    launch._run_rank(function, LaunchConfig(num_threads=torch.get_num_threads()), Placement("", 0, 1, 0, 1))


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
def test_little_shared_memory_gives_a_warning_before_the_start(monkeypatch, megabytes, ranks, warns):
    usage = collections.namedtuple("usage", "total free")(megabytes * 2**20, megabytes * 2**20)
    messages = []
    monkeypatch.setattr(shared_memory.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(shared_memory._log, "warning", messages.append)
    shared_memory.warn_if_small(ranks)
    assert any(f"only {megabytes} MB free" in message for message in messages) == warns
