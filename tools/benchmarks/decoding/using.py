"""A model as its users meet it: exported, on long recordings, and with confidences."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from scipy.stats import mannwhitneyu

from asrkit.decoding import Word
from asrkit.decoding.foreign import FOREIGN_SCALES
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.word_finder import WordFinder
from asrkit.recipe import Transcriber
from asrkit.recipe.export.main import ExportConfig, export
from asrkit.scoring.error_rates import GAP, aligned
from tools.benchmarks.decoding.inputs import Inputs, Outputs, samples_of
from tools.benchmarks.decoding.searching import open_graph
from tools.benchmarks.decoding.worker import call


def _export(inputs: Inputs) -> Path:
    return inputs.made(
        "export",
        lambda to: export(ExportConfig(data_dir=inputs.system.data.folder, exp_dir=inputs.exp_dir), to),
    )


def exports(inputs: Inputs) -> None:
    """The real-time factor covers features, network, lattice, times and confidences."""
    test, audio = (
        inputs.weak("test", inputs.every),
        list(map(samples_of, inputs.utterances("test", inputs.every))),
    )
    print("| Decoded by | WER | Real-time factor |\n|---|--:|--:|")
    print(f"| decode.py | {test.searched(inputs.system.decoder.graph, inputs.system.scales[0]):.2f} | |")
    for runtime in ("torch", "onnx", "onnx-int8"):
        transcriber = Transcriber(_export(inputs), runtime=runtime)
        transcriber.transcribe(*audio[0])
        started = time.perf_counter()
        heard = [transcriber.transcribe(*each).text.split() for each in audio]
        factor = (time.perf_counter() - started) / sum(len(samples) / rate for samples, rate in audio)
        print(f"| the export, {runtime} | {test.wer(heard):.2f} | {factor:.4f} |", flush=True)


def long_audio(inputs: Inputs) -> None:
    """The test set's first utterances, joined end to end."""
    utterances, transcriber = inputs.utterances("test"), Transcriber(_export(inputs))
    print("| Minutes | WER one by one | WER joined | Peak MB |\n|--:|--:|--:|--:|")
    for minutes in (10, 60):
        chosen = utterances[
            : 1 + np.searchsorted(np.cumsum([each.frames for each in utterances]), 6000 * minutes)
        ]
        audio, said, path = list(map(samples_of, chosen)), inputs.said(chosen), inputs.folder / "joined.wav"
        soundfile.write(path, np.concatenate([samples for samples, _ in audio]), audio[0][1])
        apart = Outputs([], said).wer([transcriber.transcribe(*each).text.split() for each in audio])
        found = call(sys.executable, "ours", "transcribe", model=_export(inputs), audio=path)
        joined = Outputs([], [[word for words in said for word in words]]).wer([found["words"]])
        print(f"| {minutes} | {apart:.2f} | {joined:.2f} | {found['memory']:,.0f} |", flush=True)


def area_under_roc(references: Sequence[Sequence[str]], found: Sequence[Sequence[Word]]) -> float:
    """Return the chance that a right word has a higher confidence than a wrong one."""
    by_truth: tuple[list[float], list[float]] = ([], [])
    for said, words in zip(references, found):
        pairs = (pair for pair in aligned(said, [word.text for word in words]) if pair[1] != GAP)
        for (wanted, heard), word in zip(pairs, words):
            by_truth[wanted != heard].append(word.confidence)
    return mannwhitneyu(*by_truth).statistic / len(by_truth[0]) / len(by_truth[1])


def confidences(inputs: Inputs) -> None:
    system, seconds = inputs.system, inputs.strong_model.frame_seconds
    weak = WordFinder(system.decoder.graph, inputs.weak_speller, SearchConfig(), system.scales[0])
    strong = WordFinder(
        DecodingGraph.load(open_graph(inputs)), inputs.table.speller(), SearchConfig(), FOREIGN_SCALES
    )
    print("| Model | Area under the ROC curve |\n|---|--:|")
    for name, finder, test in (
        ("weak", weak, inputs.weak("test")),
        ("strong", strong, inputs.strong("test")),
    ):
        print(
            f"| {name} | {area_under_roc(test.references, [finder(x, seconds)[0] for x in test.values]):.3f} |",
            flush=True,
        )
