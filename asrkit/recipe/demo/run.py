"""The demo's three steps."""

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
weight_decay: 0.05
max_duration: 30
time_stretch: 0.1
frequency_stretch: 0.1
frequency_mask_bins: 12
time_mask_frames: 15"""

_log = logging.getLogger(__name__)


def run_demo(folder: Path, num_sentences: int, num_epochs: int) -> None:
    folder, started = folder.absolute(), time.perf_counter()
    _log.info(
        f"This demo trains on synthetic speech, which is far easier than real speech. It works in {folder}."
    )
    _log.info("\n== Prepare ==")
    prepare(
        corpus.Config(
            download_dir=folder / "download", data_dir=folder / "data", num_sentences=num_sentences
        ),
        corpus,
    )

    _log.info("\n== Train with LF-MMI on two ranks ==")
    for name, text in (("train.py", _TRAIN_SCRIPT), ("train.yaml", _SETTINGS)):
        if not (folder / name).exists():
            write_lines(folder / name, [text])
    no_gpu = (
        {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() == 1 else {}
    )  # two ranks cannot share one
    command = [sys.executable, str(folder / "train.py"), "--world-size", "2", "--num-epochs", str(num_epochs)]
    if subprocess.run(
        command, env=os.environ | no_gpu | {"ASRKIT_PARENT": str(os.getpid())}, check=False
    ).returncode:
        raise AsrkitError(f"training stopped. To start afresh, delete {folder} or give another --work-dir.")

    _log.info("\n== Decode sentences and voices that training never had ==")
    decode(DecodeConfig(epoch=str(num_epochs), data_dir=folder / "data", exp_dir=folder / "exp"))
    results = folder / "exp" / "decode" / f"epoch-{num_epochs}-1best"
    said, heard = (read_transcripts(results / f"{kind}-test.txt") for kind in ("ref", "hyp"))
    for key in list(said)[:3]:
        _log.info(f"\n said: {' '.join(said[key])}\nheard: {' '.join(heard[key])}")
    _log.info(f"\nThat took {(time.perf_counter() - started) / 60:.1f} minutes. The speech was synthetic.")
