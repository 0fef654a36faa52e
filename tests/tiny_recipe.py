"""LibriSpeech's recipe on a corpus of tones, in this process."""

import logging

import torch

from asrkit.cli import main
from asrkit.core.devices import open_gpu
from asrkit.core.flags import parse_settings
from asrkit.core.plugins import load_plugin
from asrkit.recipe import decode_main, prepare_main
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training.program import fit
from asrkit.training.ranks import Ranks
from local import librispeech
from tests.programs import RECIPE, TINY, make_corpus


def export(exp, out, *flags):
    """Return `out`, an export for torch alone."""
    main([str(word) for word in ("export", exp, out, "--onnx", "false", "--torchscript", "false", *flags)])
    return out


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
