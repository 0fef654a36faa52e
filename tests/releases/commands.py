"""Running users' commands in this process, through the public interface alone.

A command is one line, as typed in a folder that holds `data/` and `exp/`. `egs/` means the checkout's.
"""

import contextlib
import functools
import io
import logging
import os
import runpy
import shlex
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

import asrkit.cli
import asrkit.recipe
from asrkit.recipe import Transcriber
from asrkit.training import Callback

ROOT = Path(__file__).resolve().parents[2]


@contextlib.contextmanager
def inside(folder):
    """Work in `folder`, and afterwards undo what a program does to its process."""
    previous_folder = Path.cwd()
    threads = torch.get_num_threads()
    save_handler = signal.getsignal(signal.SIGUSR1)
    logger = logging.getLogger("asrkit")
    os.chdir(folder)
    try:
        with mock.patch.multiple(logger, handlers=[], propagate=logger.propagate):
            yield
    finally:
        os.chdir(previous_folder)
        torch.set_num_threads(threads)
        signal.signal(signal.SIGUSR1, save_handler)


def _start(program):
    """Run `program`, whose arguments are in `sys.argv`."""
    if program == "asrkit":
        asrkit.cli.main()
    elif program == "train_main":  # of a recipe that has no settings of its own
        asrkit.recipe.train_main(Path.cwd())
    elif program == "prepare_main":  # of a recipe for a user's own corpus
        asrkit.recipe.prepare_main(Path.cwd())
    elif program.endswith("/prepare.sh"):
        sys.argv.insert(1, Path(program).parent.name)
        runpy.run_module("local", run_name="__main__")
    else:
        with mock.patch.object(sys, "path", [str(Path(program).parent), *sys.path]):
            runpy.run_path(program, run_name="__main__")


def run(command, folder, callbacks=()):
    """Return what `command` prints. An error ends it with SystemExit."""
    words = [str(ROOT / word) if word.startswith("egs/") else word for word in shlex.split(command)]
    train_main = functools.partial(asrkit.recipe.train_main, callbacks=callbacks)
    printed = io.StringIO()
    with (
        inside(folder),
        contextlib.redirect_stdout(printed),
        mock.patch.object(sys, "argv", words),
        mock.patch.object(asrkit.recipe, "train_main", train_main),
    ):
        try:
            _start(words[0])
        except SystemExit as ending:
            if ending.code:
                raise
    return printed.getvalue()


def _all_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


class _Stopper(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_step(self, run):
        if run.progress.step == self.steps - 1:
            run.stop()  # it takes effect after the next step


def train_and_stop(command, folder, steps):
    """Leave a run that was stopped after `steps` updates, although its command says nothing of that."""
    run(command, folder, [_Stopper(steps)])


class _Recorded(Exception):
    """Leaves a run at once, without the time that a last checkpoint and the plot of its curves take."""


class _Recorder(Callback):
    """Keeps the figures of the next `steps` updates."""

    def __init__(self, steps):
        self.steps = steps
        self.figures = {}

    def _record(self, **values):
        for name, value in values.items():
            self.figures.setdefault(name, []).append(float(value))

    def on_start(self, run):
        self.weights = _all_weights(run.task.model)

    def on_step(self, run):
        weights = _all_weights(run.task.model)
        self._record(
            step=run.progress.step,
            learning_rate=run.learning_rate,
            loss=run.recent["loss"],
            epoch_loss=run.epoch["loss"],
            gradient_norm=run.gradient_norm,
            update_norm=(weights - self.weights).norm(),
        )
        self.weights = weights
        if len(self.figures["step"]) == self.steps:
            raise _Recorded

    def on_epoch_end(self, run):
        self._record(valid_loss=run.valid["loss"])


def train(command, folder, steps):
    """Return the figures of the next `steps` updates, a list for each name. It needs `--log-interval 1`."""
    recorder = _Recorder(steps)
    with contextlib.suppress(_Recorded):
        run(command, folder, [recorder])
    return recorder.figures


def decode(command, folder):
    """Return the lines of the hypotheses that `command` writes, and then its %WER line."""
    printed = run(command, folder)
    (path,) = folder.glob("*/decode/**/hyp-dev-clean-2.txt")
    hyps = path.read_text(encoding="utf-8").splitlines()
    path.unlink()
    return hyps + [line for line in printed.splitlines() if line.startswith("%WER")]


def transcribe(options, folder):
    """Return a line `FILE START END WORD` for each word that `Transcriber(**options)` finds in `inputs/`."""
    lines = []
    with inside(folder):
        model = Transcriber(**options)
        for path in sorted(Path("inputs").glob("*.flac")):
            for word in model.transcribe(path).words:
                lines.append(f"{path.name} {word.start:.2f} {word.end:.2f} {word.text}")
    return lines
