"""The names and the flags that the last release's manual shows still exist."""

import pytest

from tests.releases import interface
from tests.releases.stored import RELEASES, read

MANUAL = read(RELEASES[-1], "manual.json")
REMOVED_FLAGS = {"--teacher", "--teacher-layer", "--teacher-dims"}
"""Of train.py. The changelog has the upgrade step."""


def test_the_manuals_names_members_and_keywords_exist():
    today = interface.public_names()
    assert MANUAL["names"].keys() - today.keys() == set()
    assert [
        part for name, parts in MANUAL["names"].items() for part in parts if part not in today[name]
    ] == []


@pytest.mark.parametrize("program", MANUAL["flags"])
def test_a_program_has_the_manuals_flags(program, tmp_path):
    assert set(MANUAL["flags"][program]) - set(interface.flags(program, tmp_path)) <= REMOVED_FLAGS
