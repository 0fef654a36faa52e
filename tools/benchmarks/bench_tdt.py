"""The token-and-duration loss with its gradient, from the joiner's inputs, beside transformers' in the same process.

python tools/benchmarks/bench_tdt.py LibriSpeech/dev-clean-2

The inputs are Parakeet's, on the utterances whose length is nearest to --seconds, so that there is little padding.
Both sides train the output layer. `tdt_loss` does less work the surer the model is, so it is also timed with an
output layer of random weights.
"""

from __future__ import annotations

import argparse
import resource
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import soundfile
import torch
import transformers
from bench_transducer import peak_megabytes
from torch import Tensor, nn
from transformers.loss.loss_tdt import tdt_loss as peer_loss

from asrkit.losses import tdt_loss

_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
_BLANK = 8192
_DURATIONS = [0, 1, 2, 3, 4]
_SIGMA = 0.02


class Inputs(NamedTuple):
    encoded: Tensor
    predicted: Tensor
    output: nn.Linear
    lengths: Tensor
    targets: list[list[int]]


def _padded(targets: list[list[int]]) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor(each) for each in targets], batch_first=True)


def parakeet_inputs(folder: Path, batch: int, seconds: float) -> Inputs:
    texts = dict(
        line.split(" ", 1) for path in folder.rglob("*.trans.txt") for line in path.read_text().splitlines()
    )
    paths = sorted(
        folder.rglob("*.flac"), key=lambda path: (abs(soundfile.info(path).duration - seconds), path)
    )
    processor = transformers.AutoProcessor.from_pretrained(_MODEL)
    model = transformers.ParakeetForTDT.from_pretrained(_MODEL, dtype=torch.bfloat16).eval()
    audio = [soundfile.read(path, dtype="float32")[0] for path in paths[:batch]]
    sentences = [texts[path.stem].capitalize() + "." for path in paths[:batch]]
    targets = processor.tokenizer(sentences, add_special_tokens=False).input_ids
    features = processor(audio, sampling_rate=16000, return_tensors="pt").to(model.dtype)
    with torch.no_grad():
        encoded = model.get_audio_features(**features)
        predicted = model.decoder(_padded([[_BLANK, *each] for each in targets]))
    lengths = encoded.attention_mask.sum(1)
    return Inputs(
        encoded.pooler_output.float(), predicted.float(), model.joint.head.float(), lengths, targets
    )


def _ours(inputs: Inputs) -> Tensor:
    return tdt_loss(*inputs, sigma=_SIGMA).sum()


def _theirs(inputs: Inputs) -> Tensor:
    logits = inputs.output((inputs.encoded[:, :, None] + inputs.predicted[:, None]).relu())
    tokens, durations = logits[..., : _BLANK + 1], logits[..., _BLANK + 1 :]
    counts = torch.tensor([len(each) for each in inputs.targets])
    return peer_loss(
        tokens, durations, _padded(inputs.targets), inputs.lengths, counts, _BLANK, _DURATIONS, _SIGMA, "sum"
    )


def _user_seconds() -> float:
    """The kernel's time is left out. It is mostly transformers' page faults, whose cost varies with the machine."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_utime


def _measure(
    loss: Callable[[Inputs], Tensor], inputs: Inputs, bfloat16: bool, repeats: int
) -> tuple[float, float, float]:
    """Return the least CPU seconds, the megabytes and the loss."""
    leaves = [inputs.encoded.requires_grad_(), inputs.predicted.requires_grad_(), *inputs.output.parameters()]

    def forward() -> Tensor:
        for leaf in leaves:
            leaf.grad = None
        with torch.autocast("cpu", torch.bfloat16, bfloat16):
            return loss(inputs)

    megabytes = peak_megabytes(forward)
    seconds = []
    for _ in range(repeats):
        started = _user_seconds()
        value = forward()
        value.backward()
        seconds.append(_user_seconds() - started)
    return min(seconds), megabytes, value.item()


def compare(inputs: Inputs, bfloat16: bool, repeats: int) -> None:
    print(f"frames {inputs.lengths.tolist()}, tokens {[len(each) for each in inputs.targets]}")
    peer_seconds, peer_megabytes, value = _measure(_theirs, inputs, bfloat16, repeats)
    print(f"transformers: {1000 * peer_seconds:.0f} CPU ms, {peer_megabytes:.0f} MB; loss {value:.3f}")
    untrained = inputs._replace(output=nn.Linear(inputs.output.in_features, inputs.output.out_features))
    for name, case in (("asrkit", inputs), ("asrkit, random output layer", untrained)):
        seconds, megabytes, value = _measure(_ours, case, bfloat16, repeats)
        print(
            f"{name}: {1000 * seconds:.0f} CPU ms, {peer_seconds / seconds:.1f} times as fast; "
            f"{megabytes:.0f} MB, {megabytes / peer_megabytes:.0%} of the memory; loss {value:.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a part of LibriSpeech")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--float32", action="store_true", help="run both without autocast to bfloat16")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    inputs = parakeet_inputs(arguments.folder, arguments.batch, arguments.seconds)
    compare(inputs, not arguments.float32, arguments.repeats)


if __name__ == "__main__":
    main()
