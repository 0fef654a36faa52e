"""The argument MODEL, and the flags that go with it."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.cli.options import count, flag
from asrkit.core.plugins import load_plugin

if TYPE_CHECKING:
    from asrkit.inference.transcriber import Transcriber

_MODEL_FILES = (
    *("*.pt", "*.onnx", "*.npz", "*.safetensors", "*.y*ml"),
    *("export.json", "*config.json", "vocab.json", "tokens.txt", "words.txt", "lexicon*.txt"),
)


def add_model_arguments(command: ArgumentParser) -> None:
    models = "an export, an exp/ folder or a Hugging Face CTC model"
    command.add_argument("model", metavar="MODEL", help=models)
    flag(command, "epoch", "of an exp/ folder: a number, best or last (the default)")
    flag(command, "avg", "average this many epochs, ending with that one", type=count, default=1, metavar="N")
    data = "what an exp/ folder was trained on, if that has moved"
    flag(command, "data-dir", data, type=Path, metavar="DIR")
    runtime = "for an export; default: torch, or onnx-int8 if it holds nothing else"
    flag(command, "runtime", runtime, choices=("torch", "onnx", "onnx-int8"), default="torch")
    language = "for a Hugging Face model with a vocabulary for each, such as spa"
    flag(command, "language", language, metavar="CODE")
    plugin = "a Python file that registers the model's encoder or scorers; may be repeated"
    flag(command, "plugin", plugin, type=Path, metavar="FILE", action="append", default=[])
    flag(command, "num-threads", "of the CPU; default: one for each core", type=count, metavar="N")


def model_files(args: Namespace) -> list[Path]:
    """Return the files that MODEL and its plugins are read from."""
    folder = Path(args.model).expanduser()
    return [*args.plugin, *(path for pattern in _MODEL_FILES for path in folder.glob(pattern))]


def load_plugins(args: Namespace) -> None:
    """Set the number of threads, and then run the plugins, which may import torch."""
    if args.num_threads:
        os.environ["OMP_NUM_THREADS"] = str(args.num_threads)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(args.num_threads)
    for plugin in args.plugin:
        load_plugin(plugin)


def load_transcriber(args: Namespace, **search: Any) -> Transcriber:
    from asrkit.inference.transcriber import Transcriber

    load_plugins(args)
    return Transcriber(
        args.model,
        epoch=args.epoch,
        avg=args.avg,
        data_dir=args.data_dir,
        runtime=args.runtime,
        language=args.language,
        **search,
    )
