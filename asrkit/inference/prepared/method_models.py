"""The graphs and LMs that decoding methods need. Those that take long are made once, in lang_*/cache/."""

from __future__ import annotations

import logging
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import named_fingerprint
from asrkit.core.textfile import read_json
from asrkit.data.data_dir import ADDED_TEXT, LM_SOURCE, OPEN_GRAPH, DataDir
from asrkit.decoding.scorers.ngram import NgramScorer, store_lm
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.lm_graphs import any_pieces, piece_graph
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.lm import lm_files
from asrkit.lang.lm.lm_files import Additions, LmSource
from asrkit.lang.text.normalization import RULES, Normalizer

_TRANSCRIPT_PRUNING = (0, 0, 1)
"""An LM of the transcripts loses the n-grams longer than 2 that occur once, from which sentences could be read back."""
_log = logging.getLogger(__name__)


def word_graph(model: TrainedModel, folder: Path) -> DecodingGraph:
    """Return L∘G, with its open vocabulary if it has one."""
    path = folder / OPEN_GRAPH if (folder / OPEN_GRAPH).exists() else folder / "LG.npz"
    graph = DecodingGraph.load(path)
    model.check_tokens(graph.tokens, path)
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
    return folder / recorded["text"] if recorded["text"] else data.texts(data.sets().transcribed_train)


def is_transcripts(source: LmSource) -> bool:
    """They are in a file if prepare.sh has taken the held-out sentences out of them."""
    return not isinstance(source, Path) or source.name == "lm_transcripts.txt"


def _additions(folder: Path) -> Additions:
    """Return what `--add-text` and `--add-words` added to G, which any other LM of the folder needs too."""
    recorded = read_json(folder / LM_SOURCE) if (folder / LM_SOURCE).is_file() else {}
    text = folder / ADDED_TEXT if recorded.get("has_added_text") else None
    return Additions(text, recorded.get("added_words", []))


def _cache_path(folder: Path, name: str, source: LmSource, additions: Additions, **inputs: object) -> Path:
    if isinstance(source, Path) and not source.is_file():
        raise AsrkitError(f"{source}: there is no such file. Give the LM, or its text, as --lm.")
    version = named_fingerprint(
        source=source, added_text=additions.text, added_words=additions.words, rules=folder / RULES, **inputs
    )
    path = folder / "cache" / name.format(version)
    if not path.exists():
        _log.info(f"making an LM from {lm_files.source_name(source)}, once, in {path}")
    return path


def token_lm_graph(model: TrainedModel, folder: Path, source: LmSource, order: int) -> DecodingGraph:
    speller = Speller.load(folder, model.token_set)
    model.check_tokens(speller.tokens, folder / "tokens.txt")
    additions = _additions(folder)
    path = _cache_path(folder, "token-lm-{}.npz", source, additions, order=order, tokens=model.tokens)
    if not path.exists():
        lm = lm_files.token_ngram(source, speller, order, additions)
        piece_graph(graphs.ngram_token_graph(lm, model.tokens), model.tokens).save(path)
    return DecodingGraph.load(path)


def ngram_scorer(graph: DecodingGraph, folder: Path, source: LmSource, order: int) -> NgramScorer:
    additions = _additions(folder)
    prune = _TRANSCRIPT_PRUNING if is_transcripts(source) else ()
    path = _cache_path(folder, "rescoring-{}", source, additions, order=order, prune=prune)
    if not path.exists():
        store_lm(path, lm_files.word_lm(source, Normalizer.load(folder / RULES), order, prune, additions))
    scorer = NgramScorer(path, graph.words, graph.first_piece)
    if not scorer.num_known_words:
        raise AsrkitError(
            f"{lm_files.source_name(source)} has no word in common with the graph. Give an LM in the same language."
        )
    _log.info(f"rescoring with a {scorer.order}-gram")
    return scorer
