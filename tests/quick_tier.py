"""The quick tier, `--quick`: the tests of single parts that stay in one process. No test has to be listed or marked.

A test is left out for where it stands or what it asks for, and it is skipped when it starts a process. A compiler and
a browser are processes too. The whole suite notes the same, and adds up the time of the tier's tests.
"""

import functools
import multiprocessing.process
import os
import subprocess
import traceback
from collections import Counter

import pytest

FOLDERS_OF_WHOLE_PROGRAMS = ("tests/egs/", "tests/recipe/", "tests/releases/", "tests/tools/")
COSTLY_FIXTURES = {"recipe", "fresh", "shared", "gpu", "triton", "browser"}
"""A prepared corpus and the models trained on it, real speech, a pretend GPU, Triton's interpreter and Chromium."""
_LEFT_OUT = "not in the quick tier"
_seconds = Counter()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tier")


def _is_costly(item):
    backend = item.callspec.params.get("kernels") if hasattr(item, "callspec") else None
    return bool(
        item.nodeid.startswith(FOLDERS_OF_WHOLE_PROGRAMS)
        or item.get_closest_marker("slow")
        or COSTLY_FIXTURES & {*item.fixturenames, backend}
    )


def pytest_collection_modifyitems(config, items):
    costly = list(filter(_is_costly, items))
    for item in costly:
        item.keywords[_LEFT_OUT] = True
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=costly)
        items[:] = [item for item in items if _LEFT_OUT not in item.keywords]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    def watched(start):
        @functools.wraps(start)
        def call(*arguments, **keywords):
            # Some packages look for libraries or fonts with a program, when they are first imported.
            if not any(
                "importlib._bootstrap" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)
            ):
                item.keywords[_LEFT_OUT] = True
                if item.config.getoption("--quick"):
                    pytest.skip(f"{_LEFT_OUT}: it starts a process")
            return start(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((subprocess.Popen, "__init__"), (multiprocessing.process.BaseProcess, "start")):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        return (yield)


def pytest_runtest_logreport(report):
    _seconds[None if _LEFT_OUT in report.keywords else report.fspath] += report.duration


def pytest_sessionfinish(session):
    """In CI, print how long the quick tier took, and its longest files."""
    others = _seconds.pop(None, 0)
    quick = sum(_seconds.values())
    if os.environ.get("ASRKIT_NO_SKIPS") and others and not hasattr(session.config, "workerinput"):
        longest = ", ".join(f"{path} {seconds:.0f} s" for path, seconds in _seconds.most_common(5))
        print(f"\nThe quick tier's tests took {quick:.0f} s of {quick + others:.0f} s: {longest}, ...")
