import errno
import os
import sqlite3

import numpy as np
import pytest
import torch

from asrkit.core.errors import AsrkitError, machine_failure, reported_errors


def fill_the_disk():
    with open("/dev/full", "w") as stream:
        stream.write("a")


def fill_the_disk_in_torch():
    with open("/dev/full", "wb") as stream:
        torch.save(torch.zeros(100_000), stream)


def fill_the_database():
    database = sqlite3.connect("")
    database.execute("PRAGMA max_page_count = 1")
    database.execute("CREATE TABLE a (b)")


def raising(error):
    def fail():
        raise error

    return fail


FAILURES = {
    "no space": (fill_the_disk, "No space left on device. Free some space"),
    "no space, in torch": (fill_the_disk_in_torch, "No space left on device. Free some space"),
    "no space, in numpy": (raising(OSError("38400 requested and 13280 written")), "No space left"),
    "no space, in SQLite": (fill_the_database, "set TMPDIR"),
    "no permission": (
        raising(OSError(errno.EACCES, os.strerror(errno.EACCES), "data/a")),
        "data/a: Permission denied. Change its permissions",
    ),
    "no memory, in numpy": (lambda: np.empty(2**60, np.uint8), "the machine's memory ran out"),
    "no memory, in torch": (lambda: torch.empty(2**60, dtype=torch.uint8), "the machine's memory ran out"),
    "no memory on the GPU": (
        raising(torch.OutOfMemoryError("CUDA out of memory. Tried")),
        "the GPU's memory",
    ),
}


@pytest.mark.parametrize(("fail", "message"), FAILURES.values(), ids=FAILURES)
def test_a_failure_of_the_machine_ends_the_program_with_one_line(fail, message):
    with pytest.raises(SystemExit) as stop, reported_errors():
        fail()
    assert stop.value.code.startswith("error: ")
    assert message in stop.value.code
    assert "\n" not in stop.value.code


@pytest.mark.parametrize("error", [RuntimeError("shapes differ"), OSError("no reason"), KeyError("a")])
def test_a_bug_keeps_its_traceback(error):
    with pytest.raises(type(error)), reported_errors():
        raise error


def test_bad_input_is_not_blamed_on_the_machine():
    assert machine_failure(FileNotFoundError(errno.ENOENT, "No such file or directory", "a.wav")) is None
    assert machine_failure(AsrkitError("a.wav is not audio")) is None
