"""The argument MODEL, and the flags that go with it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.cli.options import count, flag
from asrkit.core.plugins import load_plugin

if TYPE_CHECKING:
    from asrkit.inference.transcriber import Transcriber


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


def load_plugins(args: Namespace) -> None:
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
