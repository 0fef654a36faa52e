import numpy as np
import pytest
import torch

from asrkit.core.checkpoint import DamagedCheckpoint, load_checkpoint, peek_checkpoint, save_checkpoint
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.fingerprint import fingerprint, named_fingerprint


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


def test_named_fingerprints_do_not_collide_where_joined_ones_do(tmp_path):
    def file(text):
        (tmp_path / text).write_text(text)
        return tmp_path / text

    alike = [
        ({"add_text": file("word")}, {"add_words": file("word")}),
        ({"a": file("ab"), "b": file("c")}, {"a": file("a"), "b": file("bc")}),
        ({"a": file("null")}, {"a": None}),
        ({"a": np.zeros((2, 3))}, {"a": np.zeros((3, 2))}),
        ({"a": np.zeros(2, np.int32)}, {"a": np.zeros(2, np.float32)}),
    ]
    for first, second in alike:
        assert fingerprint(*first.values()) == fingerprint(*second.values())
        assert named_fingerprint(**first) != named_fingerprint(**second)
    before = named_fingerprint(folder=tmp_path)
    (tmp_path / "ab").write_text("other")
    assert named_fingerprint(folder=tmp_path) != before
