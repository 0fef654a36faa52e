import os
import subprocess
import sys

from tests.programs import ROOT

PROGRAM = """
import numba
from asrkit.core.compute.kernels import kernel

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
