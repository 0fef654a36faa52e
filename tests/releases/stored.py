"""Reading what each release stored, as the cases of a test."""

import json
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parent.glob("v[0-9]*"), key=lambda folder: int(folder.name[1:]))


def read(release, name="results.json"):
    return json.loads((release / name).read_text(encoding="utf-8"))


def for_each(section):
    """Parametrize a test by `release`, its folder, and by each `name` and `stored` value of a `section`."""
    cases = [
        pytest.param(release, name, stored, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, stored in read(release).get(section, {}).items()
    ]
    return pytest.mark.parametrize(("release", "name", "stored"), cases)


for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
