"""AN4's recipe as a user runs it: on one rank to its word error rate and an export, and on several."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import re
import socket
import sys
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path

import torch
import yaml

from asrkit.cli import main
from asrkit.inference import Transcriber
from asrkit.recipe import decode_main, train_main
from local import an4
from tools.gpu_check.parts import AN4_RECIPE, Figure, Setting

_HIGHEST_WER = 6.0
"""The top of the 95% intervals that three seeds give on a CPU, rounded up."""
_SMALL_MODEL = ["--width", 16, "--feedforward-dim", 16, "--num-encoder-layers", 1, "--spectral-channels", 0]


def _train(setting: Setting, exp_dir: Path, *flags: object) -> None:
    argv = ["--data-dir", setting.work_dir / "an4-data", "--exp-dir", exp_dir, "--tensorboard", "false"]
    argv += ["--num-threads", 1, *flags]
    argv += [*_SMALL_MODEL, "--amp", "false"] if setting.cpu else ["--num-workers", 2, "--compile", "false"]
    sys.argv = ["train.py", *map(str, argv)]
    train_main(AN4_RECIPE, conf="conf/small.yaml")


def train_and_decode(setting: Setting) -> Iterator[Figure]:
    exp_dir = setting.work_dir / "an4-exp"
    _train(setting, exp_dir, "--world-size", 1, *(["--num-epochs", 1] if setting.cpu else []))
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        decode_main(AN4_RECIPE, ["--data-dir", str(setting.work_dir / "an4-data"), "--exp-dir", str(exp_dir)])
    print(printed.getvalue())
    wer = float(re.findall(r"%WER (\S+)", printed.getvalue())[-1])
    yield Figure("test WER", f"{wer:.2f}", f"under {_HIGHEST_WER:g}, as on a CPU", wer < _HIGHEST_WER)

    export = setting.work_dir / "an4-export"
    for _ in range(2):
        main(["export", str(exp_dir), str(export)])
    audio = an4.read(setting.corpus_dir, an4.Config()).test["test"][0].audio
    from_export, from_run = (Transcriber(model).transcribe(audio).text for model in (export, exp_dir))
    yield Figure(
        "exported twice, and transcribed", f'"{from_export}"', "the run's words", from_export == from_run
    )


def _train_as_rank(setting: Setting, exp_dir: Path, rank: int, gpus: int, *flags: object) -> None:
    if gpus > 1:
        _train(setting, exp_dir, "--num-proc", gpus, "--local-rank", rank, *flags)
        return
    # NCCL lets two ranks share a GPU if they pose as two machines.
    os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    _train(setting, exp_dir, "--nodes", 2, "--num-proc", 1, "--node-rank", rank, *flags)


def _valid_loss(exp_dir: Path, epoch: int) -> float:
    return yaml.safe_load((exp_dir / f"epoch-{epoch}-info").read_text())["valid_loss"]


def train_on_several_ranks(setting: Setting) -> Iterator[Figure]:
    """Train a few epochs with a rank on each GPU, or with two ranks if there is one GPU or none."""
    exp_dir = setting.work_dir / "ranks-exp"
    gpus = torch.cuda.device_count()  # this does not start CUDA, so the ranks can be forked
    world_size = max(2, gpus)
    epochs = 2 if setting.cpu else 4
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--master-addr", "127.0.0.1", "--master-port", port, "--timeout", 120]
    flags += ["--num-epochs", epochs, "--max-duration", 60 / world_size]

    running = {}
    for rank in range(world_size):
        arguments = (setting, exp_dir, rank, gpus, *flags)
        process = multiprocessing.get_context("fork").Process(target=_train_as_rank, args=arguments)
        process.start()
        running[process] = rank
    while running:
        wait([process.sentinel for process in running])
        for process in [process for process in running if not process.is_alive()]:
            rank = running.pop(process)
            if process.exitcode:
                for other in running:
                    other.kill()
                sys.exit(f"rank {rank} ended with status {process.exitcode}")

    first = _valid_loss(exp_dir, 1)
    last = _valid_loss(exp_dir, epochs)
    where = "over Gloo" if setting.cpu else f"on {gpus} GPU(s) over NCCL"
    name = f"{world_size} ranks {where}: validation loss after epochs 1 and {epochs}"
    yield Figure(name, f"{first:.3f}, {last:.3f}", "it falls", last < first)
