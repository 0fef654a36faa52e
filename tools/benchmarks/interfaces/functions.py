"""The rows that are Python calls. Each function prepares one, outside the clock, and returns the call.

As a program, it prints the cold and the warm seconds of each row that it is given, as a line of JSON. Every row runs
in a fork that has imported torch and asrkit, and has called nothing. So a row that an older checkout lacks fails alone.
"""

from __future__ import annotations

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch

from asrkit import fsa, inference, losses
from asrkit.decoding import CtcDecoder
from asrkit.decoding import pipeline as pipelines
from asrkit.inference import Transcriber

Call = Callable[[], object]
_FRAMES = 300
_CLASSES = 72
_WARM_CALLS = 2


class Case(NamedTuple):
    size: int
    inputs: Path
    export: Path


def _log_probs(case: Case) -> tuple[torch.Tensor, list[int]]:
    """Return two utterances for each unit of size, with their lengths."""
    batch = 2 * case.size
    return torch.randn(batch, _FRAMES, _CLASSES).log_softmax(2).requires_grad_(), [_FRAMES] * batch


def _targets(case: Case, tokens: int) -> list[list[int]]:
    return torch.randint(1, _CLASSES - 1, (2 * case.size, tokens)).tolist()


def _lfmmi_loss(case: Case) -> Call:
    arguments = (*_log_probs(case), _targets(case, 100), torch.randn(_CLASSES, _CLASSES).log_softmax(1))
    return lambda: losses.lfmmi_loss(*arguments).sum().backward()


def _transducer_loss(case: Case) -> Call:
    logits = torch.randn(2 * case.size, _FRAMES, 31, _CLASSES, requires_grad=True)
    arguments = (logits, [_FRAMES] * len(logits), _targets(case, 30))
    return lambda: losses.transducer_loss(*arguments).sum().backward()


def _tdt_loss(case: Case) -> Call:
    encoded, predicted = (
        torch.randn(2 * case.size, count, 64, requires_grad=True) for count in (_FRAMES, 31)
    )
    output = torch.nn.Linear(64, _CLASSES + 5)
    arguments = (encoded, predicted, output, [_FRAMES] * len(encoded), _targets(case, 30))
    return lambda: losses.tdt_loss(*arguments).sum().backward()


def _chain(states: int) -> str:
    """Return, in k2's text form, an acceptor whose every state has a loop and an arc to the next."""
    arcs = [f"{state} {state + step} {state % _CLASSES} 0" for state in range(states) for step in (0, 1)]
    return "\n".join([*arcs, f"{states} {states + 1} -1 0", str(states + 1)])


def _on_graphs(name: str, case: Case) -> Call:
    log_probs, lengths = _log_probs(case)
    return partial(getattr(fsa, name), [fsa.Fsa.from_str(_chain(100))] * len(lengths), log_probs, lengths)


def _greedy(case: Case) -> Call:
    tokens = [f"\N{LOWER ONE EIGHTH BLOCK}w{index}" for index in range(500 * case.size)]
    return partial(CtcDecoder(tokens).decode, [torch.randn(100, len(tokens)).log_softmax(1)])


def _letters_with_lm(case: Case) -> Call:
    """The outputs are noisy, and spell the clips' text."""
    tokens = ["<pad>", "|", "'", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    outputs = []
    for line in (case.inputs / "long.txt").read_text().upper().splitlines():
        letters = [tokens.index(letter) for letter in line.replace(" ", "|") if letter in tokens]
        spikes = torch.eye(len(tokens))[np.stack([letters, np.zeros_like(letters)], axis=1).ravel()]
        outputs.append((6 * spikes + 1.5 * torch.randn(spikes.shape)).log_softmax(1))
    return lambda: CtcDecoder(tokens, "<pad>", "|", case.inputs / "text.txt").decode(outputs)


def _other_lm(case: Case) -> Call:
    model = inference.Model.load(case.export)
    Transcriber(model).prepare_pipeline()
    return lambda: Transcriber(model, case.inputs / "text.txt").prepare_pipeline()


def _align(case: Case) -> Call:
    text = (case.inputs / "long.txt").read_text()
    return partial(Transcriber(case.export).align, case.inputs / "long.wav", text)


def _pipeline_and_outputs(case: Case) -> tuple[pipelines.Pipeline, list[Any]]:
    model = inference.Model.load(case.export)
    clips = (soundfile.read(path, dtype="float32") for path in sorted(case.inputs.glob("clips/*.wav")))
    return model.build_pipeline(), [model.network.compute_output(*clip) for clip in clips]


def _graph_search(case: Case) -> Call:
    pipeline, outputs = _pipeline_and_outputs(case)
    return partial(pipeline.decode_all, outputs)


def _transducer_search(case: Case) -> Call:
    """The joiner is made up, to give the export's own scores plus noise that depends on the last two tokens."""
    pipeline, outputs = _pipeline_and_outputs(case)
    classes, width = len(pipeline.graph.tokens), 128
    noise = np.random.default_rng(0).normal
    weights: dict[str, Any] = {
        "embed.weight": noise(size=(classes, width)),
        "last_gain": np.ones(width),
        "earlier_gain": noise(0, 0.5, width),
        "from_predictor.weight": noise(0, 0.005 / width**0.5, (width, width)),
        "from_predictor.bias": np.zeros(width),
        "from_encoder.weight": np.eye(width, classes) / 100,  # where tanh is linear
        "from_encoder.bias": np.zeros(width),
        "output.weight": 100 * np.eye(classes, width),
        "output.bias": np.zeros(classes),
    }
    for scores, *_ in outputs:  # a transducer emits blank where CTC repeats a token
        best = scores.argmax(1)
        frames = np.flatnonzero(np.diff(best, prepend=-1) == 0)
        scores[frames, 0], scores[frames, best[frames]] = scores[frames, best[frames]], scores[frames, 0]
    search = pipelines.build_search(
        "transducer", {name: each.astype(np.float32) for name, each in weights.items()}
    )
    transducer = pipelines.Pipeline(pipeline.graph, pipeline.config, pipeline.scales, search=search)
    return partial(transducer.decode_all, [each._replace(encoded=each.log_probs) for each in outputs])


FUNCTIONS: dict[str, Callable[[Case], Call]] = {
    "lfmmi_loss": _lfmmi_loss,
    "transducer_loss": _transducer_loss,
    "tdt_loss": _tdt_loss,
    **{
        name: partial(_on_graphs, name)
        for name in ("total_scores", "label_posteriors", "arc_posteriors", "best_paths")
    },
    "Fsa.from_str": lambda case: partial(fsa.Fsa.from_str, _chain(1000 * case.size)),
    "draw": lambda case: partial(fsa.draw, fsa.Fsa.from_str(_chain(100 * case.size)), "graph.dot"),
    "CtcDecoder": _greedy,
    "CtcDecoder(lm)": _letters_with_lm,
    "Model.load": lambda case: lambda: inference.Model.load(case.export).build_pipeline(),
    "Transcriber(lm)": _other_lm,
    "Transcriber.transcribe": lambda case: partial(
        Transcriber(case.export).transcribe, case.inputs / "long.wav"
    ),
    "Transcriber.align": _align,
    "graph search": _graph_search,
    "transducer search": _transducer_search,
}


def _time(name: str, case: Case) -> None:
    torch.manual_seed(0)
    call = FUNCTIONS[name](case)
    seconds = []
    for _ in range(1 + _WARM_CALLS):
        started = time.process_time()
        call()
        seconds.append(time.process_time() - started)
    print(json.dumps([name, seconds[0], min(seconds[1:])]), flush=True)


if __name__ == "__main__":
    size, inputs, export, *names = sys.argv[1:]
    for row in names:
        case = Case(int(size), Path(inputs), Path(export))
        process = multiprocessing.get_context("fork").Process(target=_time, args=(row, case))
        process.start()
        process.join()
