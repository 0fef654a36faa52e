"""Running users' commands.

A command is one line, as typed in a folder that holds `data/` and `exp/`. `egs/` means the checkout's.
The Python scripts run in this process, which saves each of them the seconds that importing torch takes.
"""

import contextlib
import io
import logging
import os
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import torch
import yaml

import asrkit.cli
import asrkit.recipe

ROOT = Path(__file__).resolve().parents[2]


@contextlib.contextmanager
def as_a_program(argv, folder):
    """Work in `folder` with the command line `argv`, and afterwards undo what a program does to its process."""
    logger = logging.getLogger("asrkit")
    previous_argv, import_path, previous_folder = sys.argv, sys.path, Path.cwd()
    handlers, propagate = logger.handlers, logger.propagate
    threads = torch.get_num_threads()
    save_handler = signal.getsignal(signal.SIGUSR1)
    sys.argv = argv
    sys.path = [str(Path(argv[0]).parent), *sys.path]
    logger.handlers = []
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous_folder)
        sys.argv, sys.path = previous_argv, import_path
        logger.handlers, logger.propagate = handlers, propagate
        torch.set_num_threads(threads)
        signal.signal(signal.SIGUSR1, save_handler)


def _start(program):
    """Run `program`, whose arguments are in `sys.argv`."""
    if program == "asrkit":
        asrkit.cli.main()
    elif program in ("prepare_main", "train_main"):  # the script of a recipe that has no settings of its own
        getattr(asrkit.recipe, program)(Path.cwd())
    else:
        runpy.run_path(program, run_name="__main__")


def run(command, folder):
    """Return what `command` prints. An error raises SystemExit or CalledProcessError."""
    words = [str(ROOT / word) if word.startswith("egs/") else word for word in shlex.split(command)]
    if words[0] == "python":
        words[0] = sys.executable
    if words[0] == sys.executable or words[0].endswith(".sh"):
        return subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    printed = io.StringIO()
    with as_a_program(words, folder), contextlib.redirect_stdout(printed):
        try:
            _start(words[0])
        except SystemExit as ending:
            if ending.code:
                raise
    return printed.getvalue()


def finish_epoch(command, folder, exp_dir, last_step):
    """Continue a stopped run to `last_step`, which ends an epoch. Return that epoch's figures."""
    stored_infos = set((folder / exp_dir).glob("epoch-*-info"))
    run(f"{command} --max-steps {last_step}", folder)
    (path,) = set((folder / exp_dir).glob("epoch-*-info")) - stored_infos
    info = yaml.safe_load(path.read_text(encoding="utf-8"))
    return {name: info[name] for name in ("step", "learning_rate", "train_loss", "valid_loss")}


def decode(command, folder):
    """Return the lines of the hypotheses that `command` writes, and then its %WER line."""
    printed = run(command, folder)
    (path,) = folder.glob("*/decode/**/hyp-dev-clean-2.txt")
    hyps = path.read_text(encoding="utf-8").splitlines()
    return hyps + [line for line in printed.splitlines() if line.startswith("%WER")]


def transcribe(arguments, folder):
    """Return a line `FILE START END WORD` for each word that `asrkit transcribe` finds in the two recordings."""
    printed = run(f"asrkit transcribe {arguments} inputs/16000.flac inputs/22050.flac --format ctm", folder)
    lines = []
    for line in printed.splitlines():
        name, _, start, duration, word, *_ = line.split()
        lines.append(f"{name}.flac {float(start):.2f} {float(start) + float(duration):.2f} {word}")
    return lines
