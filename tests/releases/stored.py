"""Reading what each release stored, as the cases of a test."""

import json
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("v*/results.json"))


def read(release, name):
    return json.loads((release / name).read_text(encoding="utf-8"))


def for_each(file_name, section=None):
    """Parametrize a test by `release`, its folder, and by each `name` and `stored` value in one of its files."""
    cases = []
    for release in RELEASES:
        entries = read(release, file_name)
        if section:
            entries = entries[section]
        for name, stored in entries.items():
            cases.append(pytest.param(release, name, stored, id=f"{release.name}-{name}"))
    return pytest.mark.parametrize(("release", "name", "stored"), cases)


for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
