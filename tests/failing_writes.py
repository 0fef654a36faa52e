"""Making a command's writes fail at each point in turn, and checking that a rerun mends everything.

A point is a file opened for writing, a folder made or a rename, under the folder that the command writes. From
that point on the system itself refuses every byte, as on a full disk, so libraries in C fail as they really would.
"""

import errno
import io
import os
import resource
import shutil
import sys
import tempfile
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from asrkit.core.errors import reported_errors
from asrkit.core.outputs import RECORD

_disks = []
"""The disk in use, if any. An audit hook cannot be removed, so the one hook looks here."""


def _point(event, arguments):
    """Return the path that an audit event is about to write, or None. Of `atomic_path`, the lock and rename count."""
    if event == "os.rename":
        return Path(os.fsdecode(arguments[1]))
    if isinstance(arguments[0], int):
        return None
    path = Path(os.fsdecode(arguments[0]))
    if event == "os.mkdir":
        is_temporary = any(part.startswith(".partial.") for part in path.parts)
        return None if is_temporary or path.exists() else path
    is_write = arguments[2] & (os.O_WRONLY | os.O_RDWR)
    is_temporary = path.name.startswith(".partial.") and not path.name.startswith(".partial.lock.")
    return path if is_write and not is_temporary else None


def _audit(event, arguments):
    if _disks and event in ("open", "os.mkdir", "os.rename"):
        _disks[0].notice(event, _point(event, arguments))


sys.addaudithook(_audit)


class _Disk:
    def __init__(self, folder, fails_at):
        self.folder = folder
        self.fails_at = fails_at
        self.points = []

    def notice(self, event, path):
        if path is None or not path.absolute().is_relative_to(self.folder):
            return
        self.points.append(f"{event} {path}")
        if len(self.points) - 1 == self.fails_at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
            if event != "open":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


@contextmanager
def _watched(disk):
    """Also put Python's own hooks back, so that a traceback from a thread or a destructor is printed."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    hooks = (threading.excepthook, sys.unraisablehook)
    threading.excepthook = threading.__excepthook__
    sys.unraisablehook = sys.__unraisablehook__
    _disks.append(disk)
    try:
        yield
    finally:
        _disks.clear()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        threading.excepthook, sys.unraisablehook = hooks


def run_on_failing_disk(command, folder, fails_at=None):
    """Return the points that `command()` passed, its line of error or None, and all else that it printed."""
    disk = _Disk(folder.absolute(), fails_at)
    output = io.StringIO()
    error = None
    with redirect_stdout(output), redirect_stderr(output), _watched(disk):
        try:
            with reported_errors():
                command()
        except SystemExit as stop:
            error = stop.code or None
    return disk.points, error, output.getvalue()


def files_in(folder):
    """Return the bytes of every file under `folder` by its relative name, but for the record, which is a history."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != RECORD]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def check_every_failing_write(command, folder, contents=files_in, every=1):
    """Run `command()`, in this process, with a failure at each point, and each time once more without.

    Each failure must give one line that blames the disk, and each rerun the `contents(folder)` of an undisturbed
    run. Every trial starts from `folder` as it is now. `every` tries only each nth point. Return the errors.
    """
    with tempfile.TemporaryDirectory() as spare:
        start = Path(spare, "start")
        if folder.exists():
            shutil.copytree(folder, start, symlinks=True)
        points, error, _ = run_on_failing_disk(command, folder)
        assert error is None
        expected = contents(folder)
        errors = []
        for number in range(0, len(points), every):
            shutil.rmtree(folder)
            if start.exists():
                shutil.copytree(start, folder, symlinks=True)
            point = f"point {number}: {points[number]}"
            _, error, output = run_on_failing_disk(command, folder, number)
            assert "Traceback" not in output, f"{point}\n{output}"
            if error is not None:  # or only a log or a cache was lost
                assert "\n" not in str(error), f"{point}\n{error}"
                assert "No space left" in str(error) or "File too large" in str(error), f"{point}\n{error}"
                errors.append(error)
                _, error, _ = run_on_failing_disk(command, folder)
                assert error is None, f"{point}\nthe rerun gave: {error}"
            found = contents(folder)
            differing = [name for name in expected | found if expected.get(name) != found.get(name)]
            assert not differing, f"{point}\nthese differ from an undisturbed run's: {differing}"
    assert errors
    return errors
