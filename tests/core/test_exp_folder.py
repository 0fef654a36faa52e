import pytest
import torch

from asrkit.core.checkpoint import DamagedCheckpoint, load_checkpoint, peek_checkpoint, save_checkpoint
from asrkit.core.exp_folder import ExpFolder


def save(path, epoch, position=0):
    contents = {"progress": {"epoch": epoch, "position": position}, "model": {"w": torch.ones(10_000)}}
    save_checkpoint(path, contents)


def test_last_is_the_newest_only_if_it_is_later_than_every_epoch(tmp_path):
    run = ExpFolder(tmp_path)
    assert run.newest() is None
    save(run.epoch_path(9), 10)
    save(run.epoch_path(10), 11)
    save(run.last_path, 11)
    assert run.newest() == run.epoch_path(10)
    save(run.last_path, 11, position=3)
    assert run.newest() == run.last_path


def test_a_damaged_last_is_passed_over_aloud_unless_it_is_all_there_is(tmp_path, messages):
    run = ExpFolder(tmp_path)
    save(run.last_path, 3, position=3)
    run.last_path.write_bytes(run.last_path.read_bytes()[:20_000])
    with pytest.raises(DamagedCheckpoint):
        run.newest()
    save(run.epoch_path(2), 3)
    assert run.newest() == run.epoch_path(2)
    assert "last.pt is truncated or damaged, so epoch-2.pt is used" in messages[-1]


def test_peeking_checks_the_description_and_loading_checks_the_tensors(tmp_path):
    path = tmp_path / "last.pt"
    save(path, 3)
    whole = path.read_bytes()
    path.write_bytes(whole[:20_000] + b"damage" + whole[20_006:])
    assert peek_checkpoint(path) == {"progress": {"epoch": 3, "position": 0}}
    with pytest.raises(DamagedCheckpoint):
        load_checkpoint(path)
    path.write_bytes(whole.replace(b"position", b"pozition"))
    with pytest.raises(DamagedCheckpoint):
        peek_checkpoint(path)
