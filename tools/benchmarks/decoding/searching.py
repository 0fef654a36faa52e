"""The search beside its peers. Each takes its narrowest beam that comes within 2% of asrkit's default's errors."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from asrkit.decoding.ctc_decoder import EXTERNAL_CTC_SCALES
from asrkit.decoding.search.graph_search import Scales
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.lm_graphs import build_hlg, build_lm_graph
from asrkit.lang.lm.arpa import read_arpa
from tools.benchmarks.decoding.graphs import compiled
from tools.benchmarks.decoding.inputs import Inputs, Outputs
from tools.benchmarks.decoding.worker import call

_SLACK = 1.02
_HEAD = "| System | Setting | WER | Seconds | × asrkit's time | Peak MB |\n|---|---|--:|--:|--:|--:|"


def _row(name: str, row: dict[str, Any], ours: dict[str, Any], target: float) -> None:
    wer = f"{row['wer']:.2f}"
    if row["wer"] > target > 0:
        wer += " (short)"
    times = f"{row['seconds']:.2f} | {row['seconds'] / ours['seconds']:.1f}"
    print(f"| {name} | {row['setting']} | {wer} | {times} | {row['memory']:,.0f} |", flush=True)


def _closed(inputs: Inputs, model: str, tuning: Outputs, test: Outputs) -> None:
    """The peers have no common word penalty, so there is none."""
    path = compiled(inputs, model, "asrkit")[0]
    lang = inputs.lang(model)
    graph = DecodingGraph.load(path)
    scales = tuning.tuned(graph, Scales(), ["lm_scale", "blank_penalty"])
    target = _SLACK * test.searched(graph, scales)
    common = {"scales": scales, "outputs": test.save(inputs.folder / f"{model}-test.npz"), "target": target}
    print(f"{len(test.values)} utterances, {scales}, target {target:.2f}\n\n{_HEAD}")
    ours = call(sys.executable, "ours", "asrkit", graph=path, **common)
    _row("asrkit", ours, ours, target)

    def peer(name: str, module: str, function: str, **own: Any) -> None:
        _row(name, call(inputs.peer_python, module, function, lang_dir=lang, **own, **common), ours, target)

    if "FasterDecoder" not in inputs.without:
        hlg = inputs.made(
            f"{model}-HLG.fst", lambda to: build_hlg(graph, lm_scale=1.0, word_penalty=0.0).save(to)
        )
        peer("FasterDecoder", "peers", "faster_decoder", graph=hlg)
    if "flashlight-text" not in inputs.without:
        peer("flashlight-text", "peers", "flashlight", arpa=inputs.arpa)
    if "k2" not in inputs.without:
        k2_graph, _ = compiled(inputs, model, "k2")
        peer("k2", "k2_peer", "k2_search", graph=k2_graph)


def weak(inputs: Inputs) -> None:
    _closed(inputs, "weak", inputs.weak("tuning", inputs.every), inputs.weak("test", inputs.every))


def strong(inputs: Inputs) -> None:
    _closed(inputs, "strong", inputs.strong("tuning"), inputs.strong("test"))


def open_graph(inputs: Inputs) -> Path:
    return inputs.made(
        "open.npz", lambda to: build_lm_graph(read_arpa(inputs.arpa), inputs.table.tokenizer(), "").save(to)
    )


def open_vocabulary(inputs: Inputs) -> None:
    """Both may spell words that the LM lacks. asrkit must reach pyctcdecode's best rate."""
    tuning = inputs.strong("tuning")
    test = inputs.strong("test")
    path = open_graph(inputs)
    graph = DecodingGraph.load(path)
    scales = tuning.tuned(graph, EXTERNAL_CTC_SCALES)
    outputs = test.save(inputs.folder / "strong-test.npz")
    greedy = test.searched(inputs.table.greedy_graph(), Scales())
    print(
        f"{len(test.values)} utterances: greedy {greedy:.2f}; {test.searched(graph, scales):.2f} with {scales}"
    )
    print(f"\n{_HEAD}")
    files = {
        "arpa": inputs.arpa,
        "lang_dir": inputs.lang("strong"),
        "tuning": tuning.save(inputs.folder / "tuning.npz"),
    }
    theirs = call(inputs.peer_python, "peers", "pyctcdecode", **files, outputs=outputs, target=0)
    ours = call(
        sys.executable, "ours", "asrkit", graph=path, scales=scales, outputs=outputs, target=theirs["wer"]
    )
    for name, row in (("asrkit", ours), ("pyctcdecode", theirs)):
        _row(name, row, ours, theirs["wer"])
