"""Asking each program's parser for its flags."""

import functools
import importlib
import re
import sys
from unittest import mock

from asrkit.cli import COMMANDS, command_class
from asrkit.core.settings import all_settings, flag_name
from asrkit.recipe.decode.main import DecodeConfig
from asrkit.recipe.lm.main import LmConfig
from asrkit.recipe.prepare.own_corpus import OwnCorpusConfig
from asrkit.recipe.train.main import TrainConfig
from tests.programs import ROOT


def _flags(*classes):
    return {
        "--conf",
        "--help",
        *(flag_name(each.field.name) for cls in classes for each in all_settings(cls)),
    }


@functools.cache
def flags_by_program():
    """Return the flags under any choice of encoder and head, by the program's name as the manual writes it."""
    corpora = [
        importlib.import_module(f"local.{name}").Config for name in ("an4", "librispeech", "mls", "vctk")
    ]
    with mock.patch("sys.path", [str(ROOT / "egs" / name) for name in ("svhn", "tagging")] + sys.path):
        others = [importlib.import_module(name).Config for name in ("classification", "tagging")]
    return {
        **{f"asrkit {name}": _flags(command_class(name)) for name in COMMANDS},
        "prepare.sh": _flags(OwnCorpusConfig, *corpora),
        "train.py": _flags(TrainConfig, LmConfig, *others) | {"--plugin"},
        "decode.py": _flags(DecodeConfig) | {"--plugin"},
    }


def flags_of_every_program():
    return set().union(*flags_by_program().values())


def flags_of_the_tools():
    """The scripts in tools/ and the two evaluate.py have argparse."""
    paths = [*ROOT.glob("tools/**/*.py"), *ROOT.glob("egs/*/evaluate.py")]
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    return set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', source))
