import errno
import fcntl
import os
import subprocess
import sys

import pytest

from asrkit.core import AsrkitError, locking
from asrkit.core.atomic import atomic_path
from asrkit.core.locking import locked_folder, shared_folder

HOLDER = """
import pathlib, sys
from asrkit.core.locking import locked_folder
with locked_folder(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    folder = tmp_path / "data"
    (tmp_path / "link").symlink_to(folder)
    command = [sys.executable, "-c", HOLDER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "locked\n"
        message = rf"is writing .* \(process {first.pid} on .*give another --data-dir"
        for name in (folder, tmp_path / "link", folder):
            with pytest.raises(AsrkitError, match=message), locked_folder(name, "--data-dir"):
                pass
        first.kill()
        with locked_folder(folder, wait_seconds=20):
            assert (folder / ".lock").read_text().startswith(f"process {os.getpid()} on")


def test_tasks_share_a_folder_with_each_other_but_not_with_a_sole_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "_SHARED_WAIT_SECONDS", 0)
    refused = pytest.raises(AsrkitError, match=f"another command .*process {os.getpid()}")
    with shared_folder(tmp_path):
        with shared_folder(tmp_path):
            pass
        with refused, locked_folder(tmp_path):
            pass
    (tmp_path / ".lock.shared-of-a-killed-task").touch()
    with locked_folder(tmp_path), refused, shared_folder(tmp_path):
        pass
    assert os.listdir(tmp_path) == [".lock"]


def test_a_lock_beside_a_folder_outlasts_its_replacement(tmp_path):
    folder = tmp_path / "export"
    with locked_folder(folder, beside=True):
        assert not folder.exists()
        with atomic_path(folder) as partial:
            partial.mkdir()
        with pytest.raises(AsrkitError, match="another command"), locked_folder(folder, beside=True):
            pass
    with locked_folder(folder, beside=True):
        assert os.listdir(folder) == []


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gives_a_warning(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    warnings = []
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locking._log, "warning", warnings.append)
    with locked_folder(tmp_path):
        assert "has no locks" in warnings[0]
