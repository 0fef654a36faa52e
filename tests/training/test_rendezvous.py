"""What ranks on GPUs say when they cannot connect. NCCL and the GPUs are stand-ins, and the store is real."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from asrkit.core import AsrkitError
from asrkit.training import Ranks
from asrkit.training.launch import rendezvous
from asrkit.training.launch.placement import LaunchConfig, Placement
from asrkit.training.launch.shared_memory import explain_loader_failures
from tests.training.test_watchdog import in_a_fork

NCCL_ERROR = """NCCL error in: NCCLUtils.cpp:94, unhandled cuda error, NCCL version 2.28.9
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
"""


@pytest.fixture
def started_groups(monkeypatch, tmp_path):
    """Return the arguments with which NCCL was started. Each rank sees one GPU, whose UUID is its index here."""
    started = []
    monkeypatch.setattr(rendezvous, "_store", lambda *_: dist.FileStore(str(tmp_path / "store"), -1))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu.index))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **named: started.append(named))
    monkeypatch.setattr(Ranks, "barrier", lambda _: None)
    return started


def join(gpus):
    """Return the error of each of SLURM's tasks on one machine, or None."""

    def task(rank):
        place = Placement("SLURM", rank, len(gpus), rank, len(gpus))
        with explain_loader_failures():
            rendezvous.join(LaunchConfig(timeout=1), place, torch.device("cuda", gpus[rank]))

    with ThreadPoolExecutor(len(gpus)) as pool:
        return [future.exception() for future in [pool.submit(task, rank) for rank in range(len(gpus))]]


def test_nccl_is_told_each_ranks_gpu_so_that_it_starts_at_once(started_groups):
    assert join([2, 0, 1]) == [None] * 3
    assert {group["rank"]: group["device_id"].index for group in started_groups} == {0: 2, 1: 0, 2: 1}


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


def test_a_start_that_hangs_ends_at_the_timeout(started_groups, monkeypatch):
    monkeypatch.setattr(rendezvous, "_LEAST_PATIENCE", 0)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: ctypes.PyDLL(None).sleep(60))
    status, output = in_a_fork(lambda: join([0]))
    assert status == 1
    assert "could not meet (no connection after 1 s)" in output and "NCCL_SOCKET_IFNAME" in output
