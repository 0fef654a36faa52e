"""tools/env.sh with the real pip, in a stand-in checkout, and with a folder of tiny wheels for an index."""

import importlib.metadata
import os
import runpy
import shutil
import subprocess
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.programs import ROOT

BACKEND = """
import shutil
def build_editable(folder, config_settings=None, metadata_directory=None):
    shutil.copy("asrkit-1-py3-none-any.whl", folder)
    return "asrkit-1-py3-none-any.whl"
"""


def make_wheel(folder, name, version, requires="", files=None):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {requirement}\n" for requirement in requires.split())
    files = dict(files or {f"{name}.py": ""})
    files[f"{info}/METADATA"] = metadata
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


class Machine:
    def __init__(self, folder, torch_version, requires="torch>=2.9"):
        self.folder = folder
        self.checkout = folder / "my checkout"
        (self.checkout / "tools").mkdir(parents=True)
        (self.checkout / "asrkit").mkdir()
        (self.checkout / "asrkit" / "__init__.py").touch()
        for name in ("setup.py", "constraints.txt", "tools/env.sh", "tools/install.py"):
            shutil.copy(ROOT / name, self.checkout / name)
        (self.checkout / "backend.py").write_text(BACKEND)
        (self.checkout / "pyproject.toml").write_text(
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        )
        make_wheel(self.checkout, "asrkit", "1", requires, {"asrkit.pth": str(self.checkout)})

        venv.create(folder / "venv", symlinks=True)
        (self.packages,) = folder.glob("venv/lib/*/site-packages")
        # Importing pip would switch off setuptools' distutils, which torch.compile needs.
        (self.packages / "pip").symlink_to(importlib.metadata.distribution("pip").locate_file("pip"))
        if torch_version:
            with zipfile.ZipFile(make_wheel(folder, "torch", torch_version)) as wheel:
                wheel.extractall(self.packages)

        self.index = folder / "index"
        self.index.mkdir()
        make_wheel(self.index, "torch", "2.9.0")
        make_wheel(self.index, "torch", "2.12.0")
        make_wheel(self.index, "torchaudio", "2.9.0", "torch==2.9.0")
        make_wheel(self.index, "torchaudio", "2.12.0", "torch==2.12.0")

    def source(self, **variables):
        environment = {
            "PATH": os.environ["PATH"],
            "VIRTUAL_ENV": str(self.folder / "venv"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_FIND_LINKS": str(self.index),
            **variables,
        }
        command = ["bash", "-c", '. "$0"', self.checkout / "tools" / "env.sh"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    def installed(self):
        return sorted(path.stem for path in self.packages.glob("*.dist-info"))


@pytest.mark.parametrize(("before", "after"), [(None, "2.12.0"), ("2.9.0", "2.9.0")])
def test_torch_gets_its_own_torchaudio(tmp_path, before, after):
    machine = Machine(tmp_path, before)
    result = machine.source()
    assert result.returncode == 0, result.stderr
    assert machine.installed() == ["asrkit-1", f"torch-{after}", f"torchaudio-{after}"]


@pytest.mark.parametrize("broken_one", [False, True])
def test_a_torch_that_no_torchaudio_fits_stays_and_goes_without(tmp_path, broken_one):
    machine = Machine(tmp_path, "2.10.0+cpu")
    if broken_one:
        make_wheel(
            machine.index, "torchaudio", "2.10.0", files={"torchaudio.py": "raise OSError('libcudart')"}
        )
    result = machine.source()
    assert result.returncode == 0, result.stderr
    assert "no torchaudio that works with torch 2.10.0+cpu" in result.stderr
    assert machine.installed() == ["asrkit-1", "torch-2.10.0+cpu"]
    assert machine.source().stderr == ""


def test_a_torch_that_is_too_old_is_refused_and_left(tmp_path):
    machine = Machine(tmp_path, "2.4.0")
    result = machine.source()
    assert result.returncode != 0
    assert "has left torch 2.4.0 as it was" in result.stderr
    assert machine.installed() == ["torch-2.4.0"]


def test_packages_follow_the_constraints_file_unless_another_is_named(tmp_path):
    machine = Machine(tmp_path, "2.9.0", requires="torch>=2.9 av")
    for version in ("1", "2", "3"):
        make_wheel(machine.index, "av", version)
    for version in ("2", "1"):
        (machine.checkout / "constraints.txt").write_text(f"av=={version}\n")
        assert machine.source().returncode == 0
        assert machine.installed() == ["asrkit-1", f"av-{version}", "torch-2.9.0", "torchaudio-2.9.0"]

    (machine.checkout / "constraints.txt").write_text("av==4\n")
    assert "ASRKIT_CONSTRAINTS=/dev/null" in machine.source().stderr
    assert machine.source(ASRKIT_CONSTRAINTS=os.devnull).returncode == 0


@pytest.mark.parametrize("minor", range(10, 15))
def test_the_constraints_pin_what_setup_py_requires_but_for_what_torch_chooses(minor, monkeypatch):
    """If this fails after a change to setup.py, run tools/pin.sh."""
    python = {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0"}

    def for_this_python(lines):
        requirements = [Requirement(line) for line in lines if not line.startswith("#")]
        return [
            (canonicalize_name(each.name), each.specifier)
            for each in requirements
            if each.marker is None or each.marker.evaluate(python)
        ]

    package = {}
    monkeypatch.setattr("setuptools.setup", package.update)
    runpy.run_path(str(ROOT / "setup.py"))
    extras = [line for lines in package["extras_require"].values() for line in lines]
    pins = dict(for_this_python((ROOT / "constraints.txt").read_text().splitlines()))

    of_torch = {"torch", "torchaudio", "triton", "sympy", "setuptools"}
    assert [name for name in pins if name in of_torch or name.startswith(("nvidia-", "cuda-"))] == []
    for name, allowed in for_this_python(package["install_requires"] + extras):
        if name not in of_torch:
            (pin,) = pins[name]
            assert pin.operator == "==" and pin.version in allowed, name
