"""Which tests run with --quick and without the folder of real speech, in a checkout that has a few tests."""

import re
import shutil
import sys

import pytest

from tests.programs import ROOT, run

TESTS = """
import multiprocessing, subprocess, time, pytest

def test_plain(): time.sleep(0.2)
def test_importing(): import tests.probing
def test_program(): subprocess.run(["true"])
def test_process(): multiprocessing.get_context("fork").Process().start()
def test_speech(shared): pass

@pytest.mark.slow
def test_marked(): pass
"""


@pytest.fixture
def outcomes(tmp_path):
    """Return a function that runs pytest, and gives each test's outcome and the output."""
    tests = tmp_path / "checkout" / "tests"
    tests.mkdir(parents=True)
    for name in ("conftest.py", "pyproject.toml", "tests/quick_tier.py"):
        shutil.copy(ROOT / name, tests.parent / name)
    (tests / "probing.py").write_text("import subprocess; subprocess.run(['true'])")
    (tests / "test_few.py").write_text(TESTS)

    def call(*flags, succeeds=True, **variables):
        variables = {"ASRKIT_SHARED": "", "ASRKIT_NO_SKIPS": "", **variables}
        command = [sys.executable, "-m", "pytest", "-v", "tests/test_few.py", *flags]
        output = run(*command, cwd=tests.parent, env=variables, succeeds=succeeds)
        return dict(re.findall(r"::test_(\w+) ([A-Z]+)", output)), output

    return call


def test_the_quick_tier_starts_no_process(outcomes):
    found, _ = outcomes("--quick")
    assert found == {"plain": "PASSED", "importing": "PASSED", "program": "SKIPPED", "process": "SKIPPED"}


def test_ci_skips_real_speech_only_where_its_folder_is_absent(outcomes, tmp_path):
    found, output = outcomes(ASRKIT_NO_SKIPS="1")
    assert found.pop("speech") == "SKIPPED" and "it needs real speech" in output
    assert list(found.values()) == ["PASSED"] * 5
    (tmp_path / "shared").mkdir()
    assert outcomes("-k", "speech", succeeds=False)[0] == {"speech": "ERROR"}
    (tmp_path / "shared" / "data").mkdir()
    (tmp_path / "shared" / "data" / "unpack.py").touch()
    assert outcomes("-k", "speech")[0] == {"speech": "PASSED"}


def test_ci_fails_on_any_other_skip(outcomes):
    found, _ = outcomes("--quick", "-k", "program", succeeds=False, ASRKIT_NO_SKIPS="1")
    assert found == {"program": "FAILED"}


def test_ci_prints_the_time_of_the_quick_tier(outcomes):
    _, output = outcomes("-n", 1, "-k", "plain or marked", ASRKIT_NO_SKIPS="1")
    assert "2 passed" in output and "The quick tier's tests took" in output
