"""What ranks on GPUs say when they cannot connect. NCCL and the GPUs are stand-ins, and the store is real."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from asrkit.core import AsrkitError
from asrkit.training import Ranks, launch
from asrkit.training.placement import LaunchConfig, Placement
from tests.training.test_launch import free_port

NCCL_ERROR = """NCCL error in: NCCLUtils.cpp:94, unhandled cuda error, NCCL version 2.28.9
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
"""


_task = threading.local()


@pytest.fixture
def started_groups(monkeypatch):
    """Return the arguments with which NCCL was started. Each rank is a thread, and sees one GPU as number 0."""
    started = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=_task.gpu))
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **named: started.append(named))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    monkeypatch.setattr(Ranks, "barrier", lambda _: None)
    yield started
    torch.backends.cuda.enable_cudnn_sdp(True)


def join(gpus):
    """Return the error of each of SLURM's tasks on one machine, or None. `gpus` has the UUID of each task's GPU."""
    config = LaunchConfig(num_threads=torch.get_num_threads(), master_port=free_port(), timeout=5)

    def task(rank):
        _task.gpu = gpus[rank]
        launch.run_rank(lambda _: None, config, Placement("SLURM", rank, len(gpus), rank, len(gpus)))

    with ThreadPoolExecutor(len(gpus)) as pool:
        return [future.exception() for future in [pool.submit(task, rank) for rank in range(len(gpus))]]


def test_nccl_is_told_each_ranks_gpu_so_that_it_starts_at_once(started_groups):
    assert join([2, 0, 1]) == [None] * 3
    assert [group["device_id"] for group in started_groups] == [torch.device("cuda", 0)] * 3


def test_all_ranks_refuse_to_start_if_two_have_one_gpu(started_groups):
    for error in join([0, 1, 1]):
        assert isinstance(error, AsrkitError)
        assert "ranks 1, 2 have the same GPU" in str(error) and "--gpus-per-node" in str(error)
    assert not started_groups


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("Cuda failure 101 'invalid device ordinal'", r"\(Cuda failure 101.*--gpu-bind=none"),
        ("socketStartConnect: Connect failed", r"\(socketStartConnect.*NCCL_SOCKET_IFNAME"),
        ("Error while creating shared memory segment /dev/shm/nccl-a", "--shm-size"),
    ],
)
def test_a_failure_of_nccls_first_exchange_gets_advice(started_groups, monkeypatch, cause, advice):
    def fail(_):
        raise dist.DistBackendError(NCCL_ERROR + cause)

    monkeypatch.setattr(Ranks, "barrier", fail)
    for error in join([0, 1]):
        with pytest.raises(AsrkitError, match=advice):
            raise error


def test_a_start_that_hangs_ends_at_the_timeout(started_groups, monkeypatch, capfd):
    monkeypatch.setattr(launch, "_MIN_CONNECT_SECONDS", 0)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: time.sleep(60))
    process = multiprocessing.get_context("fork").Process(target=join, args=([0, 1],))
    process.start()
    process.join()
    output = capfd.readouterr().err
    assert process.exitcode == 1
    assert "could not connect (no connection after 5 s)" in output and "NCCL_SOCKET_IFNAME" in output
