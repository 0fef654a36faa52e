"""Stages 4 and 5 of prepare.sh: the word LM and the decoding graph."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.decoding.graph import DecodingGraph
from asrkit.lang import graphs, kneser_ney, symbols
from asrkit.lang.arpa import write_arpa
from asrkit.lang.lm_files import read_normalized_arpa
from asrkit.lang.ngram import NgramLm
from asrkit.lang.prefix_trees import compile_lg
from asrkit.lang.transducer import Transducer
from asrkit.recipe.data_dir import LM_SOURCE
from asrkit.recipe.lang_sources import LangSources

_log = logging.getLogger(__name__)


def _read_lm(sources: LangSources, path: Path) -> NgramLm:
    lm, lexicon = (
        read_normalized_arpa(path, sources.lang.normalizer, sources.added_words()),
        sources.lang.lexicon,
    )
    words = set(lm.vocabulary) - {symbols.SENTENCE_START, symbols.SENTENCE_END, symbols.UNKNOWN}
    if missing := sorted(words - lexicon.keys()):
        _log.warning(
            f"{len(missing):,} of the LM's {len(words):,} words are not in the lexicon: {some(missing)}"
        )
    return lm


def _estimate_lm(sources: LangSources) -> NgramLm:
    config, lang = sources.config, sources.lang
    ids = {word: index for index, word in enumerate(lang.words[1:])}
    unknown, known_words = ids[symbols.UNKNOWN], False

    def sentences() -> Iterator[list[int]]:
        nonlocal known_words
        for line in sources.lm_lines():
            if sentence := [ids.get(word, unknown) for word in lang.normalizer(line)]:
                known_words = known_words or sentence.count(unknown) < len(sentence)
                yield sentence
        if not known_words:
            raise AsrkitError(
                f"{config.lm_text or 'the transcripts'}: no word of the text is in the lexicon, so the graph "
                "would be empty. Give text in the lexicon's language, one sentence a line."
            )

    lm = kneser_ney.estimate(sentences(), lang.words[1:], config.lm_order, config.lm_prune)
    write_arpa(sources.folder / "lm.arpa", lm)
    return lm


def build_grammar(sources: LangSources) -> None:
    config, arpa, (rules, _, words, *_) = sources.config, sources.arpa, sources.lang_files()

    if arpa and config.add_text:
        raise AsrkitError(
            f"add_text needs an LM that is estimated here, and {arpa} is given. Use --add-words."
        )

    def build() -> str:
        lm = _read_lm(sources, arpa) if arpa else _estimate_lm(sources)
        graphs.grammar_graph(lm, sources.lang).save(sources.folder / "G.fst")
        sizes = (f"{lm.first_node[n + 1] - lm.first_node[n]:,} {n}-grams" for n in range(1, lm.order + 1))
        return f"{', '.join(sizes)}, from {arpa or config.lm_text or 'the training transcripts'}"

    source = [arpa] if arpa else [config.lm_text or sources.transcripts, config.lm_order, config.lm_prune]
    outputs = [sources.folder / "G.fst", *([] if arpa else [sources.folder / "lm.arpa"])]
    sources.data.refresh(
        f"{sources.folder.name}/G",
        fingerprint(words) + fingerprint(rules, *source, *sources.added_files),
        outputs,
        build,
    )
    paths = {"arpa": arpa, "text": config.lm_text}
    write_json(sources.folder / LM_SOURCE, {kind: path and str(path) for kind, path in paths.items()})


def build_decoding_graph(sources: LangSources) -> None:
    files, grammar = sources.lang_files(), sources.data.require(sources.folder / "G.fst", 4)

    def build() -> str:
        arcs = compile_lg(sources.lang.spellings, Transducer.load(grammar))
        DecodingGraph(arcs, sources.lang.tokens, sources.lang.words).save(sources.folder / "LG.npz")
        return f"{len(arcs.final_cost):,} states, {len(arcs.target):,} arcs"

    if not sources.data.version(f"{sources.folder.name}/G").startswith(
        fingerprint(sources.folder / "words.txt")
    ):
        raise AsrkitError(f"{grammar} was built for another words.txt. Run prepare.sh from stage 4.")
    sources.data.refresh(
        f"{sources.folder.name}/LG", fingerprint(*files, grammar), [sources.folder / "LG.npz"], build
    )
