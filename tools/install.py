"""Install this checkout, editable and with the given extras, unless that has been done. Run by env.sh.

A torch that is installed was chosen for the machine's driver, so pip is never allowed to change it.
The other packages get the versions in constraints.txt.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = Path(os.environ.get("ASRKIT_CONSTRAINTS") or ROOT / "constraints.txt").absolute()
STAMP = Path(sys.prefix, "asrkit-installed")
"""Holds the digest of setup.py and the constraints, and the extras, as they were at the last installation."""


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _installed_version(package: str) -> str | None:
    importlib.invalidate_caches()
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_installed(digest: str, extras: set[str]) -> bool:
    spec = importlib.util.find_spec("asrkit")
    if spec is None or spec.origin is None or Path(spec.origin).resolve().parents[1] != ROOT:
        return False
    return STAMP.exists() and {digest, *extras} <= set(STAMP.read_text().split())


def _pip_install(*arguments: str, silent: bool = False) -> bool:
    """Return whether pip could install `arguments` beside the torch that is there, if one is."""
    torch_version = _installed_version("torch")
    # Compiling all of torch takes minutes, and most is never imported. Python compiles the rest, if it may.
    compiling = "--compile" if sys.dont_write_bytecode else "--no-compile"
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        torch_pin = f"torch=={torch_version}\n" if torch_version else ""
        constraints.write_bytes(torch_pin.encode() + CONSTRAINTS.read_bytes())
        command = [sys.executable, "-m", "pip", "install", "--quiet", compiling]
        command += ["--constraint", str(constraints), *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=silent, check=False).returncode == 0


def _add_torchaudio() -> bool:
    """Return whether there is a torchaudio, after installing one if one works with this torch."""
    if _installed_version("torchaudio"):
        return True
    # Not every release says which torch it needs, so ask for none that is newer than torch, and try it.
    major, minor = re.findall(r"\d+", _installed_version("torch") or "0.0")[:2]
    if not _pip_install(f"torchaudio<{major}.{int(minor) + 1}", silent=True):
        return False
    trial = subprocess.run([sys.executable, "-c", "import torchaudio"], capture_output=True, check=False)
    if trial.returncode == 0:
        return True
    # Other packages import torchaudio if they find it, so a broken one is worse than none.
    uninstall = [sys.executable, "-m", "pip", "uninstall", "--quiet", "--yes", "torchaudio"]
    subprocess.run(uninstall, capture_output=True, check=False)
    return False


def main(extras: set[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036 (this runs before pip has checked)
        _say("error: asrkit needs Python 3.10 or newer. Delete .venv, and set PYTHON to such a one.")
        return 1
    if not CONSTRAINTS.exists():
        _say(f"error: {CONSTRAINTS} does not exist. ASRKIT_CONSTRAINTS names a constraints file for pip.")
        return 1
    digest = hashlib.sha256((ROOT / "setup.py").read_bytes() + CONSTRAINTS.read_bytes()).hexdigest()
    if _is_installed(digest, extras):
        return 0
    torch_version = _installed_version("torch")
    if torch_version is None and importlib.util.find_spec("torch"):
        _say(
            "error: pip does not know of this environment's torch, and would install another. Install it with pip."
        )
        return 1

    _say(f"Installing asrkit into {sys.prefix}. With torch, that can take some minutes.")
    required = sorted(extras - {"torchaudio"})
    if not _pip_install("--editable", f".[{','.join(required)}]" if required else "."):
        _say(
            f"error: pip could not install asrkit with the versions in {CONSTRAINTS}, which are for Python 3.10 to "
            "3.14. Set PYTHON to such a one and delete .venv, or let pip choose with ASRKIT_CONSTRAINTS=/dev/null."
        )
        if torch_version:
            _say(
                f"pip has left torch {torch_version} as it was. If it names a conflict with that torch, "
                "install a newer one yourself, or use another environment."
            )
        return 1
    if "torchaudio" in extras and not _add_torchaudio():
        _say(
            f"warning: pip found no torchaudio that works with torch {_installed_version('torch')}. Only "
            "some tests and benchmarks need it; for those, install it from where torch came."
        )
    STAMP.write_text(" ".join([digest, *sorted(extras)]))
    return 0


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1].split(","))))
