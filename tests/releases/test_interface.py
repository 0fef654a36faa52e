"""Programs and command lines that were written for a release still work."""

import functools
import importlib
import inspect

import pytest

from tests.releases import commands, flags, names
from tests.releases.stored import for_each

_cached_source = functools.cache(inspect.getsource)


@for_each("names.json")
def test_a_public_name_takes_the_same_arguments(release, name, stored):
    package, _, attribute = name.rpartition(".")
    module = importlib.import_module(package)
    assert attribute in module.__all__
    assert names.breaking_changes(stored, names.describe(getattr(module, attribute))) == []


@for_each("flags.json", "accepted")
def test_a_script_accepts_the_same_flags(release, name, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(inspect, "getsource", _cached_source)  # --help reads the settings' docstrings
    flags.write_named_files(tmp_path)
    for line in stored:
        commands.run(f"{name} {line} --help", tmp_path)
    # The lines above prove something only as long as flags are checked before the help is printed.
    with pytest.raises(SystemExit, match=r"no.such.flag"):
        commands.run(f"{name} --no-such-flag 1 --help", tmp_path)


@for_each("flags.json", "listed")
def test_a_command_lists_the_same_flags(release, name, stored, tmp_path):
    assert set(stored) <= set(flags.listed_flags(name, tmp_path))


@for_each("flags.json", "arguments")
def test_a_command_takes_the_same_arguments(release, name, stored, tmp_path):
    assert flags.broken_arguments(stored, flags.parser_arguments(name, tmp_path)) == []


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda audio, rate=8, *, beam=1: None, False),
        (lambda audio, rate=8, beam=1, more=2, **options: None, False),
        (lambda audio=None, rate=8, *, more=2, beam=1: None, False),
        (lambda samples, rate=8, *, beam=1: None, True),
        (lambda audio, more=2, rate=8, *, beam=1: None, True),
        (lambda audio, *, rate=8, beam=1: None, True),
        (lambda audio, rate, *, beam=1: None, True),
        (lambda audio, rate=16, *, beam=1: None, True),
        (lambda audio, rate=8: None, True),
        (lambda audio, rate=8, *, beam=1, more: None, True),
    ],
)
def test_a_changed_signature_is_reported_only_if_it_breaks_a_call(changed, breaks):
    released = names.describe(lambda audio, rate=8, *, beam=1: None)
    assert bool(names.breaking_changes(released, names.describe(changed))) == breaks
