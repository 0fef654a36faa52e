import logging
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

# Whichever test came first would log the compiling of a kernel.
logging.getLogger("asrkit.core.kernels").setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def golden_folder():
    """Return the folder of k2's reference values."""
    return Path(__file__).with_name("golden")


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    """Return a function that unpacks a real corpus by name, and returns its folder."""
    folder = tmp_path_factory.mktemp("corpora")

    def unpack(name):
        subprocess.run(
            [sys.executable, shared / "data" / "unpack.py", folder, name], check=True, capture_output=True
        )
        return folder / name

    return unpack


@pytest.fixture
def gpu(request):
    """Return a function that gives the context of a GPU: the real one with --gpu, and otherwise the pretend one."""
    from tests.pretend_gpu import pretend_gpu

    @contextmanager
    def real(triton="", bfloat16=True):
        with mock.patch.object(torch.cuda, "is_bf16_supported", lambda **_: bfloat16):
            yield

    return real if request.config.getoption("--gpu") else pretend_gpu


class Kernels(NamedTuple):
    name: str
    device: str

    def tensor(self, values, dtype=torch.float32):
        """Return a leaf that takes a gradient."""
        return torch.as_tensor(values).to(self.device, dtype, copy=True).requires_grad_()


@pytest.fixture
def triton(monkeypatch):
    """Require Triton, and quicken its interpreter, which sets the language up again on every inner call."""
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    with_set_up = InterpretedFunction.__call__

    def call(function, *arguments, **keywords):
        if function.fn.__module__.startswith("asrkit"):
            return function.rewrite()(*arguments, **keywords)
        return with_set_up(function, *arguments, **keywords)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(params=["cpu", "torch", "triton", pytest.param("k2", marks=pytest.mark.k2)])
def kernels(request, monkeypatch):
    """Send all sums to one backend. Without --gpu the GPU's run on CPU tensors, Triton's interpreted."""
    from asrkit.fsa import path_sum
    from asrkit.fsa.gpu.backend import DeviceBackend
    from asrkit.fsa.k2_backend import K2Backend

    name = request.param
    if name == "triton":
        request.getfixturevalue("triton")
    if name != "cpu":
        backend = K2Backend() if name == "k2" else DeviceBackend(triton=name == "triton")
        monkeypatch.setattr(path_sum, "backend_for", lambda _: backend)
    return Kernels(
        name, "cuda" if name in ("torch", "triton") and request.config.getoption("--gpu") else "cpu"
    )


@pytest.fixture
def messages():
    """Collect what asrkit logs."""
    collected = []
    handler = logging.Handler()
    handler.emit = lambda record: collected.append(record.getMessage())
    logger = logging.getLogger("asrkit")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield collected
    logger.handlers = []


@pytest.fixture
def fresh(tmp_path):
    from tests.tiny_recipe import Recipe  # not at the top: the tests against k2 lack its packages

    return Recipe(tmp_path)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    from tests.tiny_recipe import Recipe

    recipe = Recipe(tmp_path_factory.mktemp("recipe"))
    recipe.prepare("--tokens", "phone,char,bpe_12")
    return recipe


@pytest.fixture(scope="session")
def trained(recipe):
    return recipe.train(recipe.folder / "exp", "--num-epochs", 8, "--tensorboard")


@pytest.fixture(scope="session")
def exports(recipe):
    """Return a function from a head's name to its streaming run and that one's export."""
    from asrkit.cli import main
    from tests.programs import CONVNET, HEADS

    def made(name):
        exp = recipe.folder / f"live {name}"
        export = recipe.folder / f"live {name} export"
        if not export.exists():
            recipe.train(exp, "--streaming", *HEADS[name], base=CONVNET)
            sherpa = [] if name == "transducer of phones" else ["--sherpa-onnx"]
            main(["export", str(exp), str(export), "--torchscript", "false", *sherpa])
        return exp, export

    return made


@pytest.fixture
def weights():
    return lambda path: torch.load(path, "cpu", weights_only=True)["model"]
