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
from tools.benchmarks import bench_train

CORPORA = ("an4", "librispeech", "mls", "vctk", "yesno")


def _flags(*classes):
    return {
        "--conf",
        "--help",
        *(flag_name(each.field.name) for cls in classes for each in all_settings(cls)),
    }


@functools.cache
def flags_by_program():
    """Return the flags under any choice of encoder and head, by the end of the program's name in the manual."""
    corpora = {name: importlib.import_module(f"local.{name}").Config for name in CORPORA}
    with mock.patch("sys.path", [str(ROOT / "egs" / name) for name in ("svhn", "tagging")] + sys.path):
        svhn, tagging = (importlib.import_module(name).Config for name in ("classification", "tagging"))
    return {
        **{f"asrkit {name}": _flags(command_class(name)) for name in COMMANDS},
        **{f"{name}/prepare.sh": _flags(config) for name, config in corpora.items()},
        "my_recipe/prepare.sh": _flags(OwnCorpusConfig),
        "prepare.sh": _flags(OwnCorpusConfig, *corpora.values()),
        "lm/train.py": _flags(LmConfig),
        "svhn/train.py": _flags(svhn),
        "tagging/train.py": _flags(tagging),
        "train.py": _flags(TrainConfig) | {"--plugin"},
        "decode.py": _flags(DecodeConfig) | {"--plugin"},
    }


def flags_of_every_program():
    return set().union(*flags_by_program().values())


def _argparse_flags(*paths):
    """These scripts build their parser inside `main`, so their calls to argparse are read, and not run."""
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    return {"--help", *re.findall(r'add_argument\(\s*"(--[\w-]+)"', source)}


@functools.cache
def flags_by_tool():
    """Return the flags of the scripts that use argparse, by the script's name."""
    flags = {path.name: _argparse_flags(path) for path in ROOT.glob("tools/benchmarks/**/bench_*.py")}
    flags["fault_run.py"] = _argparse_flags(ROOT / "tools/benchmarks/fault_run.py")
    for name in ("bench_sync.py", "fault_run.py"):  # they pass other flags on
        flags[name] |= flags_by_program()["train.py"]
    return flags | {
        "bench_train.py": set(re.findall(r"--[\w-]+", bench_train.parser().format_usage())),
        "gpu_check.sh": _argparse_flags(ROOT / "tools/gpu_check/__main__.py"),
        "results.sh": _argparse_flags(ROOT / "tools/results/__main__.py"),
        "evaluate.py": _argparse_flags(*ROOT.glob("egs/*/evaluate.py")),
        "sherpa-onnx/transcribe.py": _argparse_flags(ROOT / "asrkit/recipe/export/sherpa_transcribe.py"),
    }
