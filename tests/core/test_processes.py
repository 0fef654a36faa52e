import os

import pytest

from asrkit.core.machine import map_in_processes


@pytest.mark.parametrize("jobs", [0, 1, 2])
def test_every_call_is_made_once(jobs):
    assert sorted(map_in_processes(pow, ((n, 2) for n in range(9)), jobs)) == [n * n for n in range(9)]


def test_this_process_is_one_of_the_jobs():
    processes = set(map_in_processes(os.getpid, [()] * 6, 2))
    assert len(processes) == 2 and os.getpid() in processes
