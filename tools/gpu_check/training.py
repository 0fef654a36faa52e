"""A few steps of a full-size model on the long utterances, as train.py takes them."""

from __future__ import annotations

import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from asrkit.core.flags import parse_settings
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Callback, Ranks
from asrkit.training.launch import launch
from asrkit.training.program import fit
from tools.gpu_check.parts import ROOT, Figure, Setting

_CONF = ROOT / "egs" / "librispeech" / "conf"
CONFORMER = ("--conf", _CONF / "conformer_mmi.yaml", "--ctc-warmup-steps", 0)
ZIPFORMER = ("--conf", _CONF / "zipformer_transducer.yaml", "--tokens", "phone")
_SMALL_CONFORMER = ["--attention-dim", 16, "--feedforward-dim", 16, "--num-encoder-layers", 1]
_SMALL_CONFORMER += ["--spectral-channels", 4]
_SMALL_ZIPFORMER = ["--stack-strides", 1, "--stack-layers", 1, "--stack-dims", 16, "--stack-heads", 1]
_SMALL_ZIPFORMER += ["--stack-feedforward-dims", 16, "--stack-kernel-sizes", 3, "--spectral-channels", 4]


class _Finished(Exception):
    """Leaves the trainer before it validates or saves."""


class _Stop(Callback):
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_step(self, run: Any) -> None:
        if run.progress.step == self._steps:
            raise _Finished


class _LongEpoch(Sequence[Any]):
    """Some of several epochs' batches as one epoch. AN4 fills only a few, and each epoch's end would be timed."""

    def __init__(self, train_batches: Callable[[int], Sequence[Any]], order: Sequence[int]) -> None:
        places: list[tuple[Sequence[Any], int]] = []
        epochs = itertools.count(1)
        while len(places) <= max(order):
            batches = train_batches(next(epochs))
            places += [(batches, position) for position in range(len(batches))]
        self._places = [places[number] for number in order]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, position: int) -> Any:  # type: ignore[override]
        batches, own_position = self._places[position]
        return batches[own_position]


def train(
    setting: Setting,
    seconds: float,
    flags: Sequence[object],
    order: Sequence[int],
    callbacks: Sequence[Callback],
) -> None:
    """Take a step on the batch of each number in `order`. A batch has up to `seconds` of audio."""
    argv = [
        *flags,
        "--data-dir",
        setting.work_dir / "long-data",
        "--exp-dir",
        tempfile.mkdtemp(dir=setting.work_dir),
    ]
    argv += ["--world-size", 1, "--valid-wer", "false", "--tensorboard", "false"]
    # Without this weight, many batches would be an epoch's last, which is not full.
    argv += ["--max-duration", seconds, "--set-weights", f"train={1 if setting.cpu else 100}"]
    if setting.cpu:
        argv += _SMALL_ZIPFORMER if ZIPFORMER[1] in flags else _SMALL_CONFORMER
        argv += ["--max-duration", 4, "--amp", "false", "--compile", "false"]
    config = parse_settings(TrainConfig, [str(word) for word in argv], {})

    def build(config: TrainConfig, ranks: Ranks) -> Any:
        task: Any = build_task(config, ranks)
        long_epoch = _LongEpoch(task.train_batches, [*order, order[-1]])
        task.train_batches = lambda _: long_epoch
        return task

    try:
        launch(functools.partial(fit, build, config, [*callbacks, _Stop(len(order))]), config.launch)
    except _Finished:
        return


def _start(setting: Setting, model: Sequence[object]) -> Iterator[Figure]:
    """It also fills the compiler's cache for the parts that are timed."""
    started = time.perf_counter()
    train(setting, 137, model, [0], [])
    yield Figure("to the first step, beside the tests", f"{time.perf_counter() - started:.0f} s")


def start_conformer(setting: Setting) -> Iterator[Figure]:
    return _start(setting, CONFORMER)


def start_zipformer(setting: Setting) -> Iterator[Figure]:
    return _start(setting, ZIPFORMER)
