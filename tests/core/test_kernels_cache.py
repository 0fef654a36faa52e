import os
import subprocess
import sys

from tests.programs import ROOT

PROGRAM = """
import numba
from asrkit.core.kernels import kernel

print(kernel(lambda x: x + 1)(2), numba.njit(cache=True)(lambda x: x * 2)(2))  # as librosa does
"""


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    """A file in a folder's place stops root too, as permissions would not."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    env = {
        name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    env |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, tmp_path / "program.py"], env=env, capture_output=True, text=True)
    assert done.stdout == "3 4\n"
    assert done.stderr.count("Set NUMBA_CACHE_DIR") == 1
    assert not list(tmp_path.glob("asrkit-numba-*"))


HELPER = """
from typing import NamedTuple
from asrkit.core.kernels import inline

class {name}(NamedTuple):
    value: int

@inline
def scale(x):
    return {factor} * x

def make():
    return {name}(5)
"""
USER = """
import logging, sys
logging.basicConfig(stream=sys.stdout, format="%(message).9s")
logging.getLogger("asrkit").setLevel("INFO")
from asrkit.core.kernels import kernel
from package.helper import make, scale

@kernel
def run(pair):
    return scale(pair.value)

print(run(make()), "cached" if run.stats.cache_hits else "compiled")
"""


def test_a_kernel_is_cached_until_a_module_that_it_uses_changes(tmp_path):
    """The change renames a type in the old cache's index, and alters a function in the old machine code."""

    def run_with(name, factor):
        (tmp_path / "package" / "helper.py").write_text(HELPER.format(name=name, factor=factor))
        env = os.environ | {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", "import package.user"]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "user.py").write_text(USER)
    assert run_with("Old", 2) == "compiling\n10 compiled\n"
    assert run_with("Old", 2) == "10 cached\n"
    assert run_with("New", 3) == "compiling\n15 compiled\n"
