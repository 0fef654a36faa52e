"""Stages 4 and 5 of prepare.sh: the word LM and the decoding graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.textfile import read_json
from asrkit.data.data_dir import ADDED_TEXT, LM_SOURCE, OPEN_GRAPH
from asrkit.lang import symbols
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.lm_graphs import open_vocabulary_graph, share_of_unlisted_words
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.arpa import write_arpa
from asrkit.lang.lm.left_out import warn_of_words
from asrkit.lang.lm.lm_files import lm_lines, read_normalized_arpa
from asrkit.lang.lm.ngram import NgramLm
from asrkit.recipe.prepare.base_model import adapt_lm, base_lm_path, tuning_text
from asrkit.recipe.prepare.lang_sources import LangSources

_ARPA_READING = "words merged"
"""Part of the fingerprint of a G from an ARPA file. Change it when the same file should give another G."""


def _read_lm(sources: LangSources, path: Path) -> NgramLm:
    lang = sources.lang
    lm = read_normalized_arpa(path, lang.normalizer, sources.added_words)
    words = [word for word in lm.vocabulary if word not in symbols.LM_MARKS]
    missing = [word for word in words if word not in lang.lexicon]
    missing.sort(key=lambda word: -lm.log_prob[lm.ids[word] + 1])
    warn_of_words(missing, len(words), path, "are not in the lexicon and are left out")
    return lm


def _sentences(sources: LangSources) -> Iterator[list[int]]:
    """Yield the LM's sentences as indices into the lexicon's words, and then name the words that it lacks."""
    lang = sources.lang
    ids = {word: index for index, word in enumerate(lang.words[1:])}
    unknown = ids[symbols.UNKNOWN]
    used: set[int] = set()
    missing: Counter[str] = Counter()
    for line in sources.lm_lines():
        words = lang.normalizer(line)
        sentence = [ids.get(word, unknown) for word in words]
        used.update(sentence)
        if unknown in sentence:
            missing.update(word for word in words if word not in ids)
        if sentence:
            yield sentence

    used.discard(unknown)
    if not used:
        raise AsrkitError(
            f"{sources.lm_name}: no word of the text is in the lexicon, so the graph would be empty. "
            "Give text in the lexicon's language, one sentence a line."
        )
    if sources.config.lm_text or sources.config.add_text:  # stage 3 names the transcripts' missing words
        commonest_first = [word for word, _ in missing.most_common()]
        fate = f"are not in the lexicon and count as {symbols.UNKNOWN}"
        warn_of_words(commonest_first, len(used) + len(missing), sources.lm_name, fate)


def _estimate_lm(sources: LangSources) -> NgramLm:
    config = sources.config
    words = sources.lang.words[1:]
    return kneser_ney.estimate(_sentences(sources), words, config.lm_order, config.lm_prune, sources.lm_name)


def build_grammar(sources: LangSources) -> None:
    """Make G.fst, and lm.arpa if the LM is estimated here."""
    config = sources.config
    arpa = sources.arpa
    rules, _, words, *_ = sources.lang_files()
    if arpa and config.add_text:
        raise AsrkitError(
            f"add_text needs an LM that is estimated here, and {arpa} is given. Use --add-words."
        )

    def build() -> str:
        lm = _read_lm(sources, arpa) if arpa else _estimate_lm(sources)
        origin = sources.lm_name
        if config.base_model:
            lm, origin = adapt_lm(sources, lm)
        if config.base_model or not arpa:
            write_arpa(sources.folder / "lm.arpa", lm)
        graphs.write_grammar_graph(sources.folder / "G.fst", lm, sources.lang)
        sizes = [f"{lm.count(length):,} {length}-grams" for length in range(1, lm.order + 1)]
        return f"{', '.join(sizes)}, from {origin}"

    outputs = [sources.folder / "G.fst"]
    inputs: list[object]
    if arpa:
        inputs = [arpa, _ARPA_READING]
    else:
        inputs = [sources.lm_text, config.lm_order, config.lm_prune]
    if config.base_model:
        inputs += [base_lm_path(sources), config.lm_weight, tuning_text(sources)]
    if config.base_model or not arpa:
        outputs.append(sources.folder / "lm.arpa")
    # Stage 5 tells from the first half whether G numbers the words as words.txt does.
    version = fingerprint(words) + fingerprint(rules, *inputs, *sources.added_inputs)
    sources.data.refresh(f"{sources.folder.name}/G", version, outputs, build)
    _record_source(sources)


def _record_source(sources: LangSources) -> None:
    """Write down what G was made from, for the larger LMs that decoding makes."""
    config = sources.config
    text = None if sources.arpa else sources.lm_file
    if text and text.parent == sources.folder:  # the copy without held-out sentences moves with the folder
        text = Path(text.name)
    record = {
        "arpa": sources.arpa and str(sources.arpa),
        "text": text and str(text),
        "has_added_text": bool(config.add_text),
        "added_words": sources.added_words,
    }
    if config.base_model:
        record |= {"arpa": str(sources.folder / "lm.arpa"), "base_model": str(config.base_model.absolute())}
    added, path = sources.folder / ADDED_TEXT, sources.folder / LM_SOURCE
    if path.exists() and read_json(path) == record and not config.add_text:
        return
    with sources.data.writing(added, path):
        if sources.added_text:
            write_lines(added, lm_lines(sources.added_text))
        write_json(path, record)
        if not sources.added_text:
            added.unlink(missing_ok=True)


def build_decoding_graph(sources: LangSources) -> None:
    """Make LG.npz, and with an open vocabulary LG_open.npz."""
    folder = sources.folder
    lang_files = sources.lang_files()
    grammar = sources.data.require(folder / "G.fst", 4)
    if not sources.data.version(f"{folder.name}/G").startswith(fingerprint(folder / "words.txt")):
        raise AsrkitError(f"{grammar} was built for another words.txt. Run prepare.sh from stage 4.")

    def build() -> str:
        lang = sources.lang
        graph = compile_lg(lang.spellings, Fst.load(grammar))
        DecodingGraph(graph, lang.tokens, lang.words).save(folder / "LG.npz")
        return f"{len(graph.final_cost):,} states, {len(graph.target):,} arcs"

    version = fingerprint(*lang_files, grammar)
    sources.data.refresh(f"{folder.name}/LG", version, [folder / "LG.npz"], build)
    if sources.config.open_vocabulary and sources.tokens != "phone":
        _build_open_graph(sources, grammar, version)
    else:
        sources.remove(OPEN_GRAPH)


def _build_open_graph(sources: LangSources, grammar: Path, closed_version: str) -> None:
    path = sources.folder / OPEN_GRAPH
    texts = tuning_text(sources)

    def build() -> str:
        share = share_of_unlisted_words(sources.lang, texts)
        graph = open_vocabulary_graph(sources.lang, Fst.load(grammar), share)
        graph.save(path)
        return f"{len(graph.arcs.target):,} arcs, which expect {share:.1%} of the words to be new"

    sources.data.refresh(
        f"{sources.folder.name}/{path.stem}", fingerprint(closed_version, texts), [path], build
    )
