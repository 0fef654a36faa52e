"""The graphs and LMs that decoding methods need. Those that take long are made once, in lang_*/cache/."""

from __future__ import annotations

import logging
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.textfile import read_json
from asrkit.data.data_dir import LM_SOURCE, DataDir
from asrkit.decoding.scorers.ngram import Rescorer, store_lm
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.lm_graphs import any_pieces, piece_graph
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.lm import lm_files
from asrkit.lang.lm.lm_files import LmSource
from asrkit.lang.text.normalization import RULES, Normalizer

_log = logging.getLogger(__name__)


def word_graph(model: TrainedModel, folder: Path) -> DecodingGraph:
    graph = DecodingGraph.load(folder / "LG.npz")
    model.check_tokens(graph.tokens, folder / "LG.npz")
    return graph


def graph_without_word_lm(model: TrainedModel, folder: Path) -> DecodingGraph:
    """Return P for an LF-MMI model, and any token string for a CTC one, for which the search is greedy.

    Phones do not spell words by themselves, so they also pass through the lexicon.
    """
    arcs = graphs.token_graph(model.token_lm) if model.token_lm else None
    if model.token_set != "phone":
        return piece_graph(arcs, model.tokens) if arcs else any_pieces(model.tokens)
    lang = Lang.load(folder)
    model.check_tokens(lang.tokens, folder / "tokens.txt")
    lexicon = compile_lg(lang.spellings, graphs.word_loop(lang))
    return DecodingGraph(graphs.compose(arcs, lexicon) if arcs else lexicon, lang.tokens, lang.words)


def lm_source(data: DataDir, folder: Path, given: Path | None) -> LmSource | None:
    """Return `given`, or else the text that G was estimated from, if it was."""
    if given or not (folder / LM_SOURCE).is_file():
        return given
    recorded = read_json(folder / LM_SOURCE)
    if recorded["arpa"]:
        return None
    return Path(recorded["text"]) if recorded["text"] else data.texts(data.sets().train)


def _cached(folder: Path, name: str, source: LmSource, *inputs: object) -> Path:
    if isinstance(source, Path) and not source.is_file():
        raise AsrkitError(f"{source}: there is no such file. Give the LM, or its text, as --lm.")
    path = folder / "cache" / name.format(fingerprint(source, folder / RULES, *inputs))
    if not path.exists():
        _log.info(
            f"making an LM from {source if isinstance(source, Path) else 'the transcripts'}, once, in {path}"
        )
    return path


def token_lm_graph(model: TrainedModel, folder: Path, source: LmSource, order: int) -> DecodingGraph:
    speller = Speller.load(folder, model.token_set)
    model.check_tokens(speller.tokens, folder / "tokens.txt")
    path = _cached(folder, "token-lm-{}.npz", source, order, model.tokens)
    if not path.exists():
        arcs = graphs.ngram_token_graph(lm_files.token_ngram(source, speller, order), model.tokens)
        piece_graph(arcs, model.tokens).save(path)
    return DecodingGraph.load(path)


def rescorer(graph: DecodingGraph, folder: Path, source: LmSource, order: int) -> Rescorer:
    path = _cached(folder, "rescoring-{}", source, order)
    if not path.exists():
        store_lm(path, lm_files.word_lm(source, Normalizer.load(folder / RULES), order))
    stored = Rescorer(path, graph.words)
    if not stored.known:
        raise AsrkitError(f"{source} has no word in common with the graph. Give an LM in the same language.")
    _log.info(f"rescoring with a {stored.order}-gram")
    return stored
