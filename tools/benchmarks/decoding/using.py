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
from asrkit.decoding.ctc_decoder import EXTERNAL_CTC_SCALES
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.confidences import timed_words
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.recipe import Transcriber
from asrkit.recipe.export.main import ExportConfig, export
from asrkit.scoring.error_rates import GAP, pair_words
from tools.benchmarks.decoding.inputs import Inputs, Outputs, samples_of
from tools.benchmarks.decoding.searching import open_graph
from tools.benchmarks.decoding.worker import call


def _export(inputs: Inputs) -> Path:
    return inputs.made(
        "export",
        lambda to: export(ExportConfig(exp_dir=inputs.exp_dir), to),
    )


def exports(inputs: Inputs) -> None:
    """Print each runtime's WER and real-time factor, which covers features, network, lattice, times and confidences."""
    test = inputs.weak("test", inputs.every)
    clips = [samples_of(utterance) for utterance in inputs.utterances("test", inputs.every)]
    seconds = sum(len(samples) / rate for samples, rate in clips)
    print("| Decoded by | WER | Real-time factor |\n|---|--:|--:|")
    print(f"| decode.py | {test.wer_through(inputs.tune_weak_model()):.2f} | |")
    for runtime in ("torch", "onnx", "onnx-int8"):
        transcriber = Transcriber(_export(inputs), runtime=runtime, vad=False)
        transcriber.transcribe(*clips[0])
        started = time.perf_counter()
        hyps = [transcriber.transcribe(*clip).text.split() for clip in clips]
        factor = (time.perf_counter() - started) / seconds
        print(f"| the export, {runtime} | {test.wer(hyps):.2f} | {factor:.4f} |", flush=True)


def long_audio(inputs: Inputs) -> None:
    """Print the WER of the test set's first utterances, one by one and joined end to end."""
    utterances = inputs.utterances("test")
    end_frames = np.cumsum([utterance.frames for utterance in utterances])
    transcriber = Transcriber(_export(inputs))
    path = inputs.folder / "joined.wav"
    print("| Minutes | WER one by one | WER joined | Peak MB |\n|--:|--:|--:|--:|")
    for minutes in (10, 60):
        chosen = utterances[: 1 + np.searchsorted(end_frames, 6000 * minutes)]
        clips = [samples_of(utterance) for utterance in chosen]
        refs = inputs.refs(chosen)
        apart = Outputs([], refs).wer([transcriber.transcribe(*clip).text.split() for clip in clips])

        soundfile.write(path, np.concatenate([samples for samples, _ in clips]), clips[0][1])
        found = call(sys.executable, "ours", "transcribe", model=_export(inputs), audio=path)
        whole_ref = [word for ref in refs for word in ref]
        joined = Outputs([], [whole_ref]).wer([found["words"]])
        print(f"| {minutes} | {apart:.2f} | {joined:.2f} | {found['memory']:,.0f} |", flush=True)


def area_under_roc(refs: Sequence[Sequence[str]], hyps: Sequence[Sequence[Word]]) -> float:
    """Return the chance that a right word has a higher confidence than a wrong one."""
    right: list[float] = []
    wrong: list[float] = []
    for ref, words in zip(refs, hyps):
        pairs = pair_words(ref, [word.text for word in words])
        ref_words = [ref_word for ref_word, hyp_word in pairs if hyp_word != GAP]
        for ref_word, word in zip(ref_words, words):
            (right if word.text == ref_word else wrong).append(word.confidence)
    return mannwhitneyu(right, wrong).statistic / len(right) / len(wrong)


def _confidence_area(pipeline: Pipeline, tokenizer: Tokenizer, test: Outputs) -> float:
    hyps = []
    for log_probs in test.values:
        result = pipeline.decode(NetworkOutput(log_probs), with_lattice=True)
        hyps.append(timed_words(result, log_probs, pipeline, tokenizer, frame_seconds=1.0))
    return area_under_roc(test.references, hyps)


def confidences(inputs: Inputs) -> None:
    print("| Model | Area under the ROC curve |\n|---|--:|")
    area = _confidence_area(inputs.tune_weak_model(), inputs.weak_tokenizer, inputs.weak("test"))
    print(f"| weak | {area:.3f} |", flush=True)
    strong = Pipeline(DecodingGraph.load(open_graph(inputs)), given_scales=EXTERNAL_CTC_SCALES._asdict())
    area = _confidence_area(strong, inputs.table.tokenizer(), inputs.strong("test"))
    print(f"| strong | {area:.3f} |", flush=True)
