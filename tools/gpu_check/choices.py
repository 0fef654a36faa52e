"""What each choice of the step is worth by itself, on new shapes and on seen ones, beside torchaudio's Conformer.

A choice with a flag is timed through it. One without is undone by a patch, which lives here and not in the package.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from asrkit.models.layers import attention, depthwise, zipformer_block
from asrkit.recipe.train.acceleration import TrainingBlock
from asrkit.training import Callback, Run
from asrkit.training.loading import BatchStream
from asrkit.training.optim import muon
from tools.benchmarks import bench_train
from tools.gpu_check.parts import Figure, Setting
from tools.gpu_check.training import CONFORMER, ZIPFORMER, train

_WARM_UP = 2
_PLAIN = ("--batch-shapes", 0, "--compile", "false")
_BARS_MS = {600: 33, 137: 18}
"""By the seconds of a batch. 137 is a rank's share of 100 hours on eight GPUs."""
_ZIPFORMER_BAR = 6000
"""Audio-seconds a second."""


def _channels_last(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    out = F.conv2d(image, weight.unsqueeze(2), bias, 1, (0, weight.shape[2] // 2), 1, len(weight))
    return out.permute(0, 2, 3, 1).squeeze(1)


def _one_by_one(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases)]


def _torchs_muon(matrices: Any, weight_decay: float, *_: object) -> torch.optim.Optimizer:
    return torch.optim.Muon(matrices, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")


class _Variant(NamedTuple):
    name: str
    flags: Sequence[object]
    patch: Callable[[], AbstractContextManager[Any]] = nullcontext


def _undone(name: str, owner: object, attribute: str, stand_in: object) -> _Variant:
    return _Variant(f"plain, {name}", _PLAIN, lambda: mock.patch.object(owner, attribute, stand_in))


_WITH_FLAGS = [
    _Variant("plain", _PLAIN),
    _Variant("fixed shapes", ("--cuda-graphs", "false", "--compile", "false")),
    _Variant("shapes and graphs", ("--compile", "false")),
    _Variant("compiled", ("--batch-shapes", 0, "--compile")),
]
_WITH_PATCHES = [
    _undone("cuDNN's depthwise convolution", depthwise, "_conv2d", _channels_last),
    _undone("torch's Muon", muon, "Muon", _torchs_muon),
    _undone("three projections", attention, "projections", _one_by_one),
    _undone("a cast for each weight", TrainingBlock, "_weights_in_half_precision", lambda _: nullcontext()),
    _Variant(
        "shapes and graphs, no prefetch",
        ("--compile", "false"),
        lambda: mock.patch.object(BatchStream, "prefetch", lambda _: None),
    ),
]


class _Clock(Callback):
    def __init__(self) -> None:
        self.milliseconds: list[float] = []
        self.audio_seconds: list[float] = []

    def on_step(self, run: Run) -> None:
        if run.sums.get("steps skipped"):
            raise RuntimeError("a step was skipped, so its time means nothing")
        self.milliseconds.append(1000 * run.sums["seconds"])
        self.audio_seconds.append(run.sums[run.task.work_unit])


class _Timing(NamedTuple):
    new: float
    """The median milliseconds of a step on a batch that comes for the first time."""
    seen: float
    """On the same batches again."""
    audio_seconds_a_second: float

    def __str__(self) -> str:
        return f"{self.new:.1f} ms new, {self.seen:.1f} seen; {self.audio_seconds_a_second:,.0f} audio-s/s"


def _time(setting: Setting, model: Sequence[object], seconds: float, variant: _Variant, seed: int) -> _Timing:
    """Each `seed` stretches the batches differently, since cuDNN keeps its plans for as long as the process lives."""
    steps = 1 if setting.cpu else 8
    order = [*range(_WARM_UP + steps), *range(_WARM_UP, _WARM_UP + steps)]
    flags = [*model, *variant.flags, "--seed", seed, "--time-stretch", 0.1, "--enable-musan", "false"]
    clock = _Clock()
    with variant.patch():
        train(setting, seconds, flags, order, [clock])
    gc.collect()
    torch.cuda.empty_cache()
    return _Timing(
        statistics.median(clock.milliseconds[_WARM_UP:-steps]),
        statistics.median(clock.milliseconds[-steps:]),
        1000 * sum(clock.audio_seconds[-steps:]) / sum(clock.milliseconds[-steps:]),
    )


def _torchaudio(setting: Setting, seconds: float) -> str:
    """Return the time of its Conformer of the same size, with CTC and AdamW, on one fixed batch."""
    try:
        import torchaudio  # noqa: F401
    except (ImportError, OSError):
        return "not timed: torchaudio is not installed"
    args: argparse.Namespace = bench_train.parser().parse_args(["--device", setting.device])
    args.batch = 1 if setting.cpu else round(seconds / args.seconds)
    args.layers = 1 if setting.cpu else args.layers
    step, _ = bench_train.build_step("torchaudio", args)
    times = []
    for _ in range(_WARM_UP + (1 if setting.cpu else 8)):
        started = time.perf_counter()
        step()
        times.append(1000 * (time.perf_counter() - started))
    return f"{statistics.median(times[_WARM_UP:]):.1f} ms seen"


def conformer(setting: Setting) -> Iterator[Figure]:
    for seconds, bar in _BARS_MS.items():
        default = _time(setting, CONFORMER, seconds, _Variant("default", ()), 0)
        yield Figure(
            f"{seconds} s: default", str(default), f"{bar} ms", max(default.new, default.seen) <= bar
        )
        yield Figure(f"{seconds} s: torchaudio", _torchaudio(setting, seconds))
    for seed, variant in enumerate([*_WITH_FLAGS, *_WITH_PATCHES], 1):
        yield Figure(f"600 s: {variant.name}", str(_time(setting, CONFORMER, 600, variant, seed)))


def zipformer(setting: Setting) -> Iterator[Figure]:
    """The 66 M Zipformer, as a transducer. The default comes last, since it compiles for long."""
    variants = [
        _WITH_FLAGS[0],
        _undone("activations in float32", zipformer_block, "_softplus", F.softplus),
        _WITH_FLAGS[2],
    ]
    for seed, variant in enumerate(variants, 1):
        yield Figure(variant.name, str(_time(setting, ZIPFORMER, 600, variant, seed)))
    default = _time(setting, ZIPFORMER, 600, _Variant("default", ()), 0)
    met = default.audio_seconds_a_second >= _ZIPFORMER_BAR
    yield Figure("default", str(default), f"{_ZIPFORMER_BAR:,} audio-s/s", met)
