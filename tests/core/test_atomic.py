import errno
import fcntl
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from asrkit.core.atomic import atomic_path, write_json_lines, write_lines
from tests.failing_writes import check_every_failing_write


def write_folder(path, text):
    with atomic_path(path) as partial:
        partial.mkdir()
        for name in ("a", "b"):
            (partial / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def refuse(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_the_old_folder_survives_a_failed_rename(tmp_path, monkeypatch):
    folder = tmp_path / "out"
    write_folder(folder, "old")
    replace = os.replace

    def fail_for_the_new_folder(source, target):
        if source.name.startswith(".partial"):
            raise OSError(errno.EIO, "Input/output error")
        return replace(source, target)

    monkeypatch.setattr(os, "replace", fail_for_the_new_folder)
    with pytest.raises(OSError, match="Input/output"):
        write_folder(folder, "new")
    assert contents(folder) == {"a": "old", "b": "old"}
    assert os.listdir(tmp_path) == ["out"]


def replace_folder_until_killed(folder, operations):
    """Die just before the file operation after so many."""
    count = itertools.count()

    def kill_when_due(event, _):
        if event.startswith(("open", "os.mkdir", "os.re", "os.rmdir")) and next(count) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_when_due)
    write_folder(folder, "new")


def test_a_kill_at_any_point_leaves_the_old_folder_or_the_new_one(tmp_path):
    """The next write fails here, so what is found afterwards is what the kill left."""
    folder = tmp_path / "out"
    found = []
    for operations in itertools.count():
        write_folder(folder, "old")
        process = multiprocessing.get_context("fork").Process(
            target=replace_folder_until_killed, args=(folder, operations)
        )
        process.start()
        process.join()
        with pytest.raises(ZeroDivisionError), atomic_path(folder):
            raise ZeroDivisionError
        assert os.listdir(tmp_path) == ["out"]
        found.append(contents(folder))
        if process.exitcode == 0:
            break
    old, new = {"a": "old", "b": "old"}, {"a": "new", "b": "new"}
    assert found == found.count(old) * [old] + found.count(new) * [new]
    assert found.count(old) > 5 and found.count(new) > 1


def test_without_locks_a_second_writer_leaves_the_firsts_work_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOSYS))
    folder = tmp_path / "out"
    with atomic_path(folder) as partial:
        partial.mkdir()
        (partial / "a").write_text("slow")
        write_folder(folder, "quick")
        assert contents(folder) == {"a": "quick", "b": "quick"}
        (partial / "c").write_text("slow")
    assert contents(folder) == {"a": "slow", "c": "slow"}
    assert os.listdir(tmp_path) == ["out"]


def test_racing_writers_leave_one_whole_folder(tmp_path):
    folder = tmp_path / "out"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write_folder(folder, str(number)), range(200)))
    assert contents(folder)["a"] == contents(folder)["b"]
    assert os.listdir(tmp_path) == ["out"]


def test_a_killed_writers_work_is_deleted_before_the_next_needs_the_space(tmp_path):
    program = (
        "import os, pathlib, sys; from asrkit.core.atomic import atomic_path\n"
        "with atomic_path(pathlib.Path(sys.argv[1])) as partial:\n"
        "    partial.write_text('half'); os.kill(os.getpid(), 9)"
    )
    write_lines(tmp_path / "a", ["old"])
    killed = subprocess.run([sys.executable, "-c", program, tmp_path / "a"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / "a").read_text() == "old\n"
    (leftover,) = [path for path in tmp_path.rglob(".partial.a") if path.is_file()]
    with atomic_path(tmp_path / "a") as partial:
        assert not leftover.exists()
        partial.write_text("new")
    assert contents(tmp_path) == {"a": "new"}


def test_the_first_releases_leftovers_are_deleted(tmp_path):
    (tmp_path / ".partial.a").write_text("half")
    (tmp_path / ".partial.b" / "inner").mkdir(parents=True)
    write_lines(tmp_path / "a", [])
    write_lines(tmp_path / "b", [])
    assert contents(tmp_path) == {"a": "", "b": ""}


def test_the_longest_name_can_be_written_and_keeps_its_suffix(tmp_path):
    path = tmp_path / ("я" * 125 + ".json")
    with atomic_path(path) as partial:
        assert partial.suffix == ".json"
        partial.write_text("{}")
    assert contents(tmp_path) == {path.name: "{}"}


def test_equal_values_give_an_equal_file(tmp_path):
    """gzip stores the name that it was given, and fingerprints are of the bytes."""
    write_json_lines(tmp_path / "a.jsonl.gz", [1, 2])
    first = (tmp_path / "a.jsonl.gz").read_bytes()
    write_json_lines(tmp_path / "a.jsonl.gz", [1, 2])
    assert (tmp_path / "a.jsonl.gz").read_bytes() == first


def test_a_linked_folder_stays_where_the_link_points(tmp_path):
    write_folder(tmp_path / "big" / "out", "old")
    (tmp_path / "out").symlink_to(tmp_path / "big" / "out")
    write_folder(tmp_path / "out", "new")
    assert (tmp_path / "out").is_symlink()
    assert contents(tmp_path / "big" / "out") == {"a": "new", "b": "new"}


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), OSError("38400 requested and 13280 written")]
)
def test_a_full_disk_names_the_file_that_was_wanted(tmp_path, error):
    with pytest.raises(OSError, match="No space left") as caught, atomic_path(tmp_path / "a.npy"):
        raise error
    assert caught.value.filename == str(tmp_path / "a.npy")
    assert os.listdir(tmp_path) == []


def test_a_write_that_fails_at_any_point_is_one_line_and_a_rerun_mends_it(tmp_path):
    def command():
        write_lines(tmp_path / "out" / "text", ["new"])
        write_folder(tmp_path / "out" / "folder", "new")

    write_folder(tmp_path / "out" / "folder", "old")
    errors = check_every_failing_write(command, tmp_path / "out")
    assert all(error.startswith(f"error: {tmp_path / 'out'}") and ".partial" not in error for error in errors)


def test_the_check_of_failing_writes_catches_a_half_written_file_that_counts_as_done(tmp_path):
    def command():
        if not (tmp_path / "out" / "text").exists():
            (tmp_path / "out" / "text").write_text("new")

    (tmp_path / "out").mkdir()
    with pytest.raises(AssertionError, match=r"differ from an undisturbed run's: \['text'\]"):
        check_every_failing_write(command, tmp_path / "out")
