"""asrkit demo: prepare, train and decode a synthetic corpus."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.recipe.decode.main import DecodeConfig, decode
from asrkit.recipe.demo import corpus
from asrkit.recipe.prepare.stages import prepare
from asrkit.scoring.error_rates import read_transcripts

_TRAIN_SCRIPT = """\
from pathlib import Path

from asrkit.recipe import train_main

train_main(Path(__file__).resolve().parent, conf="train.yaml")"""

_SETTINGS = """\
model_type: convnet
spectral_channels: 16
width: 128
num_encoder_layers: 6
feedforward_dim: 256
context_every: 3
loss: mmi
ctc_warmup_steps: 40
ctc_weight: 0.2
optimizer: muon
schedule: linear
learning_rate: 0.006
warm_step: 20
regularization: 0
max_duration: 30
time_stretch: 0.1
frequency_stretch: 0.1
frequency_mask_bins: 12
time_mask_frames: 15"""

_log = logging.getLogger(__name__)


def _train(folder: Path, num_epochs: int) -> None:
    for name, text in (("train.py", _TRAIN_SCRIPT), ("train.yaml", _SETTINGS)):
        if not (folder / name).exists():
            write_lines(folder / name, [text])
    environment = os.environ | {"ASRKIT_PARENT": str(os.getpid())}
    if torch.cuda.device_count() == 1:  # two ranks cannot share one GPU
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, str(folder / "train.py"), "--world-size", "2", "--num-epochs", str(num_epochs)]
    if subprocess.run(command, env=environment, check=False).returncode:
        raise AsrkitError(f"training stopped. To start afresh, delete {folder} or give another --work-dir.")


def _decode(folder: Path, epoch: int) -> None:
    decode(DecodeConfig(epoch=str(epoch), data_dir=folder / "data", exp_dir=folder / "exp"))
    results = folder / "exp" / "decode" / f"epoch-{epoch}-1best"
    refs = read_transcripts(results / "ref-test.txt")
    hyps = read_transcripts(results / "hyp-test.txt")
    for key in list(refs)[:3]:
        _log.info(f"\n said: {' '.join(refs[key])}\nheard: {' '.join(hyps[key])}")


def run_demo(folder: Path, num_sentences: int, num_epochs: int) -> None:
    folder = folder.absolute()
    started = time.perf_counter()
    _log.info(
        f"This demo trains on synthetic speech, which is far easier than real speech. It works in {folder}."
    )
    with locked_folder(folder, "--work-dir"):
        _log.info("\n== Prepare ==")
        config = corpus.Config(
            download_dir=folder / "download", data_dir=folder / "data", num_sentences=num_sentences
        )
        prepare(config, corpus)
        _log.info("\n== Train with LF-MMI on two ranks ==")
        _train(folder, num_epochs)
        _log.info("\n== Decode unseen sentences in unseen voices ==")
        _decode(folder, num_epochs)
    minutes = (time.perf_counter() - started) / 60
    _log.info(f"\nThat took {minutes:.1f} minutes. The speech was synthetic.")
