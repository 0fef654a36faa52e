"""asrkit's side of each measurement, for `worker`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from asrkit.decoding.ngram_rescoring import store_lm
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import Scales, SearchConfig
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lm.lm_files import word_lm
from asrkit.recipe import Transcriber
from tools.benchmarks.decoding.ladder import climb


def compile_graph(lang_dir: str, grammar: str, out: str) -> dict[str, Any]:
    lang = Lang.load(Path(lang_dir))
    g = Fst.load(Path(grammar))
    started = time.perf_counter()
    arcs = compile_lg(lang.spellings, g)
    seconds = time.perf_counter() - started
    DecodingGraph(arcs, lang.tokens, lang.words).save(Path(out))
    return {"seconds": seconds, "states": len(arcs.final_cost), "arcs": len(arcs.target)}


def from_text(lang_dir: str, text: str, order: int, prune: list[int], out: str) -> dict[str, Any]:
    lang = Lang.load(Path(lang_dir))
    started = time.perf_counter()
    lm = word_lm(Path(text), lang.normalizer, order, prune)
    arcs = compile_lg(lang.spellings, graphs.build_g(lm, lang))
    seconds = time.perf_counter() - started
    DecodingGraph(arcs, lang.tokens, lang.words).save(Path(out, "LG.npz"))
    store_lm(Path(out, "lm"), lm)
    return {"seconds": seconds, "ngrams": len(lm.key) - 1, "arcs": len(arcs.target)}


def asrkit(graph: str, scales: list[float], **ladder: Any) -> dict[str, Any]:
    loaded = DecodingGraph.load(Path(graph))

    def decoder(beam: float) -> Any:
        config = SearchConfig(beam, min(SearchConfig.max_active, int(2 ** (beam / 2 + 4))))
        pipeline = Pipeline(loaded, config, Scales(*scales)._asdict())
        return lambda outputs: [
            result.words for result in pipeline.decode_all(list(map(NetworkOutput, outputs)))
        ]

    return climb(decoder, [6, 8, 10, 12, 14, SearchConfig.beam], **ladder)


def transcribe(model: str, audio: str) -> dict[str, Any]:
    return {"words": Transcriber(model).transcribe(audio).text.split()}
