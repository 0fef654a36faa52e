import pytest
import torch

from asrkit.training import Ranks, loading


@pytest.mark.parametrize(
    ("device", "cores", "local_size", "threads", "workers"),
    [
        ("cpu", 64, 1, 64, 0),
        ("cuda", 1, 1, 1, 1),
        ("cuda", 4, 1, 32, 3),
        ("cuda", 16, 1, 1, 8),
        ("cuda", 48, 8, 1, 5),
        ("cuda", 6, 8, 6, 5),  # SLURM has given each rank six cores of its own
    ],
)
def test_workers_follow_the_ranks_cores(monkeypatch, device, cores, local_size, threads, workers):
    monkeypatch.setattr(loading, "available_cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert loading.default_workers(Ranks(local_size=local_size, device=torch.device(device))) == workers


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start", [0, 5, 6])
def test_many_workers_keep_the_order(start):
    assert list(loading.load(range(6), start, 4, torch.device("cpu"))) == list(range(start, 6))
