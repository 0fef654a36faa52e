"""Install this checkout, editable and with the given extras, unless that has been done. Run by env.sh."""

import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(extras: set[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036 (this runs before pip has checked)
        print(
            "error: asrkit needs Python 3.10 or newer. Delete .venv, and set PYTHON to such a one.",
            file=sys.stderr,
        )
        return 1
    stamp = Path(sys.prefix, "asrkit-installed")
    version = hashlib.sha256((ROOT / "setup.py").read_bytes()).hexdigest()
    done = stamp.read_text().split() if stamp.exists() else []
    spec = importlib.util.find_spec("asrkit")
    if (
        spec
        and spec.origin
        and Path(spec.origin).resolve().parents[1] == ROOT
        and {version, *extras} <= set(done)
    ):
        return 0
    print(f"Installing asrkit into {sys.prefix}. With torch, that can take some minutes.", file=sys.stderr)
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        # Compiling all of torch takes minutes, and most is never imported. Python compiles the rest, if it may.
        "--compile" if sys.dont_write_bytecode else "--no-compile",
        "--editable",
        f".[{','.join(sorted(extras))}]",
    ]
    if status := subprocess.run(command, cwd=ROOT, check=False).returncode:
        return status
    stamp.write_text(" ".join([version, *extras]))
    return 0


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1].split(","))))
