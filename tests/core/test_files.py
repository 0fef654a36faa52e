import gzip
import os
from pathlib import Path

import charset_normalizer
import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.core.atomic import write_lines
from asrkit.core.checkpoint import load_averaged, load_checkpoint, save_checkpoint
from asrkit.core.fingerprint import fingerprint
from asrkit.core.textfile import read_blocks, read_fields, read_text
from tests.variants import every_way_of_saving, write


@every_way_of_saving
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    path = write(tmp_path / "a.txt", saved("a café\nb 你好\n"))
    assert [fields for _, fields in read_fields(path)] == [["a", "café"], ["b", "你好"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\ncafé\n".encode("latin-1"), "a.txt:3: this is not UTF-8"),
        (b"a b\nc\0", "a.txt:2: the line holds a NUL"),
        (gzip.compress(b"a\n" * 99, mtime=0)[:-12], "cut short"),
    ],
)
def test_unreadable_text_is_explained(tmp_path, content, message):
    with pytest.raises(AsrkitError, match=message):
        list(read_fields(write(tmp_path / "a.txt", content)))


@pytest.mark.parametrize(
    ("text", "encoding", "readable"),
    [("one", "utf-16-le", True), ("two", "utf-16-le", True), ("no café\n", "latin-1", False)],
)
def test_short_transcripts_that_charset_normalizer_misreads_are_read_or_refused(
    tmp_path, text, encoding, readable
):
    """This is why the library does not choose the encoding, even among Unicode's alone."""
    content = text.encode(encoding)
    guess = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16_le", "utf_16_be"]).best()
    assert guess is not None
    assert str(guess) != text
    path = write(tmp_path / "a.txt", content)
    if readable:
        assert read_text(path) == text
    else:
        with pytest.raises(AsrkitError, match="this is not UTF-8"):
            read_text(path)


@pytest.mark.parametrize("size", [1, 4, 100])
def test_blocks_hold_the_same_numbered_lines_at_any_size(tmp_path, size):
    path = write(tmp_path / "a.txt", b"one\r\n\ntwo\nb\xe9d\ncafe\xcc\x81")
    skipped = []
    blocks = read_blocks(path, size, lambda number, _: skipped.append(number))
    lines = {
        number: line for first, text in blocks for number, line in enumerate(text.split("\n"), first) if line
    }
    assert lines == {1: "one", 3: "two", 5: "café"}
    assert skipped == [4]


@every_way_of_saving
def test_text_can_come_through_a_pipe(saved):
    reading_end, writing_end = os.pipe()
    os.write(writing_end, saved("a café\n"))
    os.close(writing_end)
    assert [fields for _, fields in read_fields(Path(f"/dev/fd/{reading_end}"))] == [["a", "café"]]
    os.close(reading_end)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_lines(tmp_path / "a", ["old"])
    with pytest.raises(ZeroDivisionError):
        write_lines(tmp_path / "a", (str(1 / n) for n in (1, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old\n"]


def test_a_damaged_checkpoint_is_refused(tmp_path):
    path = tmp_path / "a.pt"
    save_checkpoint(path, {"model": {"w": torch.zeros(5000)}})
    whole = path.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[:9000] + b"\1" + whole[9001:]):
        with pytest.raises(AsrkitError, match=r"a\.pt: the checkpoint is truncated or damaged"):
            load_checkpoint(write(path, damaged))


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "model": Payload()}, tmp_path / "a.pt")
    with pytest.raises(AsrkitError, match="not an asrkit checkpoint"):
        load_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(tmp_path):
    save_checkpoint(tmp_path / "a.pt", {"format_version": 99})
    with pytest.raises(AsrkitError, match="Upgrade asrkit"):
        load_checkpoint(tmp_path / "a.pt")


def test_averaging_takes_the_mean_within_one_run(tmp_path):
    for name, value, run in (
        ("a", 1, {"x": 0}),
        ("b", 4, {"x": 0, "of a later release": 0}),
        ("c", 0, {"x": 1}),
    ):
        save_checkpoint(
            tmp_path / name,
            {"identity": run, "model": {"w": torch.tensor(float(value)), "n": torch.tensor(value)}},
        )
    assert load_averaged([tmp_path / "a", tmp_path / "b"])["model"] == {"w": 2.5, "n": 4}
    with pytest.raises(AsrkitError, match="different runs"):
        load_averaged([tmp_path / "a", tmp_path / "c"])


@pytest.mark.parametrize("items", [[], [["é", 1]], [("a", 1, ["x"]), ("b", 2, [])]])
def test_an_iterator_has_the_fingerprint_of_its_list(items):
    """Checkpoints hold such fingerprints of their data."""
    assert fingerprint(iter(items)) == fingerprint(items)
