import logging

import pytest
import torch

from asrkit.cli import main
from asrkit.core.compute.devices import open_gpu
from asrkit.core.flags import parse_settings
from asrkit.core.plugins import load_plugin
from asrkit.recipe import decode_main, prepare_main
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training.program import fit
from asrkit.training.ranks import Ranks
from local import librispeech
from tests.programs import CONVNET, HEADS, RECIPE, TINY, make_corpus


class Recipe:
    """The three steps, in this process."""

    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self.inputs = make_corpus(folder / "my corpus")

    def prepare(self, *flags):
        argv = [*self.inputs, "--data-dir", self.data, "--num-jobs", 1, *flags]
        prepare_main(self.folder, librispeech, librispeech.Config, [str(word) for word in argv])

    def train_flags(self, exp, *flags, base=TINY):
        return [
            str(word)
            for word in (*base, "--data-dir", self.data, "--exp-dir", exp, "--tensorboard", "false", *flags)
        ]

    def train(self, exp, *flags, base=TINY, device="cpu", callbacks=()):
        config = parse_settings(TrainConfig, self.train_flags(exp, *flags, base=base), {}, None, load_plugin)
        ranks = Ranks(device=open_gpu(torch.device("cuda", 0))) if device == "cuda" else Ranks()
        fit(build_task, config, callbacks, ranks)
        logging.getLogger("asrkit").handlers = []
        return exp

    def decode(self, exp, *flags):
        decode_main(RECIPE, [str(word) for word in ("--data-dir", self.data, "--exp-dir", exp, *flags)])


@pytest.fixture
def fresh(tmp_path):
    return Recipe(tmp_path)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    recipe = Recipe(tmp_path_factory.mktemp("recipe"))
    recipe.prepare("--tokens", "phone,char,bpe_12")
    return recipe


@pytest.fixture(scope="session")
def trained(recipe):
    return recipe.train(recipe.folder / "exp", "--num-epochs", 8, "--tensorboard")


@pytest.fixture(scope="session")
def exports(recipe):
    """Return a function from a head's name to its streaming run and that one's export."""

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
    return lambda path: torch.load(path, weights_only=True)["model"]
