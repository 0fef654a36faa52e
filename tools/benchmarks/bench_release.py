#!/usr/bin/env python3
"""Time the loss, the search and the training step beside another checkout's, in turns, on one thread.

Only public names and flags are used, so any release will do. Figures are the least CPU time of all turns.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[2]
_TRAINING = """--model-type convnet --width 160 --num-encoder-layers 8 --spectral-channels 32 --subsampling 3
--context-every 0 --optimizer muon --schedule linear --learning-rate 0.008 --warm-step 50 --ctc-warmup-steps 0
--ctc-weight 0.2 --max-duration 60 --max-steps 24 --num-threads 1 --num-workers 0
--tensorboard false --valid-wer false"""
_UNTIMED_STEPS = 4


def _least_seconds(call: Callable[[], object], times: int) -> float:
    seconds = []
    for _ in range(times):
        started = time.process_time()
        call()
        seconds.append(time.process_time() - started)
    return min(seconds)


def _time_loss() -> float:
    from asrkit.losses import lfmmi_loss

    log_probs = torch.randn(16, 300, 72).log_softmax(2).requires_grad_()
    targets = torch.randint(1, 72, (16, 100)).tolist()
    bigram = torch.randn(72, 72).log_softmax(1)
    return _least_seconds(lambda: lfmmi_loss(log_probs, [300] * 16, targets, bigram).sum().backward(), 50)


def _time_search(text: Path) -> float:
    """Return the seconds for noisy outputs that spell the text's first sentences."""
    from asrkit.decoding import CtcDecoder

    tokens = ["<pad>", "|", "'", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    outputs = []
    for line in text.read_text().upper().splitlines()[:20]:
        letters = [tokens.index(letter) for letter in line.replace(" ", "|") if letter in tokens]
        frames = np.stack([letters, np.zeros_like(letters)], axis=1).ravel()
        outputs.append(
            (6 * torch.eye(len(tokens))[frames] + 1.5 * torch.randn(len(frames), len(tokens))).log_softmax(1)
        )
    decoder = CtcDecoder(tokens, "<pad>", "|", text)
    return _least_seconds(lambda: decoder.decode(outputs), 4)


def _time_step(data_dir: Path) -> float:
    from asrkit.recipe import train_main
    from asrkit.training import Callback, Run

    ends = []

    class Clock(Callback):
        def on_step(self, run: Run) -> None:
            ends.append(time.process_time())

    with tempfile.TemporaryDirectory() as folder:
        sys.argv[1:] = [*_TRAINING.split(), "--data-dir", str(data_dir)]
        train_main(Path(folder), callbacks=[Clock()])
    return float(np.diff(ends[_UNTIMED_STEPS:]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the other checkout")
    parser.add_argument("--data-dir", type=Path, required=True, help="what the older of the two prepared")
    parser.add_argument("--lm-text", type=Path, required=True, help="English, one sentence a line")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        figures = {
            "loss": _time_loss(),
            "search": _time_search(args.lm_text),
            "step": _time_step(args.data_dir),
        }
        print(json.dumps(figures))
        return

    turns: dict[Path, list[dict[str, float]]] = {ROOT: [], args.peer.resolve(): []}
    for checkout in [*turns] * args.turns:
        command = [sys.executable, __file__, *sys.argv[1:], "--worker"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
        turns[checkout].append(json.loads(printed.splitlines()[-1]))
    ours, theirs = turns.values()
    print("| Part | ms | The peer's | × the peer's time |\n|---|--:|--:|--:|")
    for part in ours[0]:
        own = 1000 * min(turn[part] for turn in ours)
        other = 1000 * min(turn[part] for turn in theirs)
        print(f"| {part} | {own:.1f} | {other:.1f} | {own / other:.2f} |")


if __name__ == "__main__":
    main()
