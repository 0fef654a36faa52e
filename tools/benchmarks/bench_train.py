#!/usr/bin/env python3
"""Time a Conformer's whole training step beside torchaudio's and SpeechBrain's, at equal size and precision.

All get the same batch, the same dropout and fused AdamW. The peers have two plain convolutions as their front
end, of asrkit's shape, and train with torch's CTC; asrkit trains with LF-MMI. Each runs in a process of its
own, in turns, so that a change in the machine's speed meets them alike. With one thread, the time is
CPU time. It needs: pip install speechbrain
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.core.machine import fast_float32_products, keep_freed_memory, resident_megabytes
from asrkit.losses import lfmmi_loss
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.models.encoders.conformer import ConformerConfig
from asrkit.training.optim.optimization import autocast_type

SYSTEMS = ("asrkit", "torchaudio", "SpeechBrain")
_PAPER_FORM: dict[str, Any] = {
    "spectral_channels": 0,
    "rotary_positions": False,
    "residual_init": 1.0,
    "norm_each_block": True,
}
"""The peers have the paper's Conformer."""
_BINS = 80
_CLASSES = 72


class _Peer(nn.Module):
    def __init__(self, name: str, size: ConformerConfig) -> None:
        super().__init__()
        width = size.attention_dim
        layers = size.num_encoder_layers
        kernel = size.kernel_size
        convs = [nn.Conv2d(before, width, 3, 2, 1) for before in (1, width)]
        self.front = nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.ReLU())
        self.project = nn.Linear(width * _BINS // 4, width)
        self.output = nn.Linear(width, _CLASSES)
        self.positions: nn.Module | None = None
        if name == "torchaudio":
            from torchaudio.models import Conformer

            self.encoder = Conformer(width, size.nhead, size.feedforward_dim, layers, kernel, size.dropout)
        else:
            from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
            from speechbrain.nnet.attention import RelPosEncXL

            self.encoder = ConformerEncoder(
                layers, width, size.feedforward_dim, size.nhead, kernel, dropout=size.dropout
            )
            self.positions = RelPosEncXL(width)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self.project(self.front(features[:, None]).transpose(1, 2).flatten(2))
        lengths = (lengths + 3) // 4
        if self.positions is None:
            x = self.encoder(x, lengths.to(x.device))[0]
        else:
            padding = (torch.arange(x.shape[1]) >= lengths[:, None]).to(x.device)
            x = self.encoder(x, src_key_padding_mask=padding, pos_embs=self.positions(x))[0]
        return self.output(x).float().log_softmax(2), lengths


def build_step(name: str, args: argparse.Namespace) -> tuple[Callable[[], float], int]:
    """Return a function that takes a step, and the number of parameters."""
    torch.manual_seed(0)
    size = ConformerConfig(args.width, args.width // 64, args.layers, args.feedforward, **_PAPER_FORM)
    device = torch.device(args.device)
    model = (
        AcousticModel(ModelConfig("conformer", size), _BINS, _CLASSES)
        if name == "asrkit"
        else _Peer(name, size)
    )
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)
    frames = round(100 * args.seconds)
    dtype = autocast_type(args.amp, device)
    features = torch.randn(args.batch, frames, _BINS, device=device)
    lengths = torch.full([args.batch], frames)
    targets = torch.randint(1, _CLASSES, (args.batch, frames // 10))
    bigram = torch.randn(_CLASSES, _CLASSES, device=device).log_softmax(1)
    counts = lengths // 10

    def step() -> float:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            x, kept = model(features, lengths)
        if name == "asrkit":
            loss = lfmmi_loss(x, kept, targets.tolist(), bigram).sum()
        else:
            loss = nn.functional.ctc_loss(
                x.transpose(0, 1), targets.to(device), kept, counts, reduction="sum"
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, sum(parameter.numel() for parameter in model.parameters())


def _serve(name: str, args: argparse.Namespace, pipe: Connection) -> None:
    torch.set_num_threads(args.threads)
    keep_freed_memory()
    step, parameters = build_step(name, args)
    clock = time.process_time if args.device == "cpu" and args.threads == 1 else time.perf_counter
    with fast_float32_products() if name == "asrkit" and args.device == "cpu" else nullcontext():
        while pipe.recv():
            started = clock()
            step()
            pipe.send(clock() - started)
    peak = resident_megabytes(peak=True) if args.device == "cpu" else torch.cuda.max_memory_allocated() / 1e6
    pipe.send((parameters, peak))


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--amp", action=argparse.BooleanOptionalAction, help="by default as in training")
    flags.add_argument("--seconds", type=float, default=12.0, help="of each utterance")
    for name, value in {
        "batch": 4,
        "width": 256,
        "layers": 12,
        "feedforward": 2048,
        "threads": 2,
        "steps": 5,
    }.items():
        flags.add_argument(f"--{name}", type=int, default=value, help="default: %(default)s")
    return flags


def main() -> None:
    args = parser().parse_args()
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name in SYSTEMS:
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(name, args, theirs), daemon=True).start()
        theirs.close()
    times: dict[str, list[float]] = {name: [] for name in SYSTEMS}
    for name in SYSTEMS * (1 + args.steps):
        pipes[name].send(True)
        times[name].append(pipes[name].recv())
    seconds = {name: statistics.median(each[1:]) for name, each in times.items()}
    dtype = autocast_type(args.amp, torch.device(args.device)) or torch.float32
    print(f"{args.device}, {args.threads} threads, {dtype}, {args.batch} × {args.seconds:g} s\n")
    print("| System | Parameters | Audio-s/s | × asrkit's time | Peak MB |\n|---|--:|--:|--:|--:|")
    for name, pipe in pipes.items():
        pipe.send(False)
        parameters, peak = pipe.recv()
        speed = args.batch * args.seconds / seconds[name]
        ratio = seconds[name] / seconds["asrkit"]
        print(f"| {name} | {parameters / 1e6:.1f} M | {speed:,.1f} | {ratio:.2f} | {peak:,.0f} |")


if __name__ == "__main__":
    main()
