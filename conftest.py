"""Options and settings for all tests, the docstrings' examples included."""

import os

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.quick_tier"]
_NO_SPEECH = "it needs real speech"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU kernels on a real device")
    parser.addoption("--k2", action="store_true", help="run the tests that need k2, and only those")


def pytest_configure(config):
    if config.getoption("--gpu"):
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("--gpu was given, but torch sees no GPU")
    else:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared(pytestconfig):
    """Return the folder of real speech. A test is skipped only if there is no such folder."""
    folder = pytestconfig.rootpath / (os.environ.get("ASRKIT_SHARED") or "../shared")
    if not folder.exists():
        pytest.skip(f"{_NO_SPEECH}, and {folder} is absent. ASRKIT_SHARED names another folder")
    if not (folder / "data" / "unpack.py").is_file():
        pytest.fail(
            f"{folder} lacks data/unpack.py. Set ASRKIT_SHARED to the right folder, or to an absent one."
        )
    return folder


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if bool(item.get_closest_marker("k2")) == config.getoption("--k2")]
    if config.getoption("--gpu"):  # Triton is then not interpreted
        items[:] = [item for item in items if "pretend" not in item.path.name + item.name]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With ASRKIT_NO_SKIPS set, as in CI, a test that lacks anything but real speech fails."""
    report = yield
    # A worker cannot send the log of a file whose name is no UTF-8.
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    if report.skipped and os.environ.get("ASRKIT_NO_SKIPS") and _NO_SPEECH not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report
