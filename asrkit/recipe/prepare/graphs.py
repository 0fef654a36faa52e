"""Stages 4 and 5 of prepare.sh: the word LM and the decoding graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import checksum
from asrkit.core.textfile import read_json
from asrkit.data.data_dir import ADDED_TEXT, LM_SOURCE, OPEN_GRAPH
from asrkit.lang import symbols
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.letters import NORMALIZER, PieceTokenizer
from asrkit.lang.graphs.lm_graphs import build_lg, build_lm_graph, build_open_lg, measure_oov_rate
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.arpa import write_arpa
from asrkit.lang.lm.lm_files import lm_lines, read_normalized_arpa, warn_of_words
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.text.normalization import RULES
from asrkit.recipe.prepare.base_model import BaseModel
from asrkit.recipe.prepare.config import is_subword_set
from asrkit.recipe.prepare.lang_sources import LangFolder, LangSources

_ARPA_READING = "words merged"
"""Part of the fingerprint of a G from an ARPA file. Change it when the same file should give another G."""


@dataclass(frozen=True)
class WordLmStage:
    """The settings of stage 4, besides `LmFiles`. `PrepareConfig` describes each."""

    lm_order: int
    lm_prune: tuple[int, ...]
    base_model: Path | None
    lm_weight: float | None


def _read_lm(sources: LangSources, path: Path) -> NgramLm:
    lang = sources.lang
    lm = read_normalized_arpa(path, lang.normalizer, sources.added_words)
    words = [word for word in lm.vocabulary if word not in symbols.LM_MARKS]
    missing = [word for word in words if word not in lang.lexicon]
    missing.sort(key=lambda word: -lm.log_prob[lm.ids[word] + 1])
    warn_of_words(missing, len(words), path, "are not in the lexicon and are left out")
    return lm


def _sentences(sources: LangSources) -> Iterator[list[int]]:
    """Yield the LM's sentences as indices into the lexicon's words, and then warn of out-of-vocabulary words."""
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
    if sources.files.lm_text or sources.files.add_text:  # stage 3 has reported those of the transcripts
        commonest_first = [word for word, _ in missing.most_common()]
        fate = f"are not in the lexicon and count as {symbols.UNKNOWN}"
        warn_of_words(commonest_first, len(used) + len(missing), sources.lm_name, fate)


def build_word_lm(stage: WordLmStage, sources: LangSources) -> None:
    """Make G.fst, and lm.arpa if the LM is estimated or adapted here."""
    arpa = sources.arpa
    lang_files = sources.lang_files()
    base = BaseModel(stage.base_model, sources.tokens) if stage.base_model else None
    if base and sources.tokens == PRETRAINED and not base.lm_file():
        base = None
    if arpa and sources.files.add_text:
        raise AsrkitError(
            f"add_text needs an LM that is estimated here, and {arpa} is given. Use --add-words."
        )

    def build() -> str:
        if arpa:
            lm = _read_lm(sources, arpa)
        else:
            words = sources.lang.words[1:]
            added = set(sources.added_words)
            unigrams = [index for index, word in enumerate(words) if word in added]
            lm = kneser_ney.estimate(
                _sentences(sources), words, stage.lm_order, stage.lm_prune, sources.lm_name, unigrams
            )
        origin = sources.lm_name
        if base:
            lm, origin = base.adapt_lm(sources, lm, stage.lm_weight)
        if base or not arpa:
            write_arpa(sources.folder / "lm.arpa", lm)
        graphs.write_g(sources.folder / "G.fst", lm, sources.lang)
        sizes = [f"{lm.count(length):,} {length}-grams" for length in range(1, lm.order + 1)]
        return f"{', '.join(sizes)}, from {origin}"

    inputs: dict[str, Any] = {"words": lang_files["words.txt"], "rules": lang_files[RULES]}
    if arpa:
        inputs |= {"arpa": arpa, "reading": _ARPA_READING}
    else:
        inputs |= {"text": sources.lm_text, "order": stage.lm_order, "prune": stage.lm_prune}
    if base:
        inputs |= {"base_lm": base.lm_file(), "weight": stage.lm_weight, "tuning_text": sources.tuning_text()}
    outputs = [sources.folder / "G.fst"]
    if base or not arpa:
        outputs.append(sources.folder / "lm.arpa")
    # Stage 5 checks by the prefix that G's labels are those of today's words.txt.
    sources.refresh("G", inputs | sources.added_inputs, outputs, build, prefix=checksum(inputs["words"]))
    _record_source(sources, base.folder if base else None)


def _record_source(sources: LangSources, base_model: Path | None) -> None:
    """Write down what G was built from, so that decode.py can build larger LMs from the same text."""
    text = sources.lm_file
    if text and text.parent == sources.folder:  # a relative path, so that data/ can be moved
        text = Path(text.name)
    record = {
        "arpa": sources.arpa and str(sources.arpa),
        "text": text and str(text),
        "has_added_text": bool(sources.files.add_text),
        "added_words": sources.added_words,
    }
    if base_model:
        record |= {"arpa": str(sources.folder / "lm.arpa"), "base_model": str(base_model.absolute())}
    added, path = sources.folder / ADDED_TEXT, sources.folder / LM_SOURCE
    if path.exists() and read_json(path) == record and not sources.files.add_text:
        return
    with sources.data.writing(added, path):
        if sources.added_text:
            write_lines(added, lm_lines(sources.added_text))
        write_json(path, record)
        if not sources.added_text:
            added.unlink(missing_ok=True)


def _build_letter_graph(target: LangFolder) -> DecodingGraph:
    """Return the word LM over lower-case letters, through which a model's own pieces are read. It is always open."""
    record = read_json(target.folder / LM_SOURCE)
    path = Path(record["arpa"] or target.folder / "lm.arpa")
    letters = PieceTokenizer(target.lang.tokens, NORMALIZER).letters
    return build_lm_graph(
        read_normalized_arpa(path, NORMALIZER, record["added_words"]), letters, path, flat_oov=True
    )


def build_decoding_graph(target: LangFolder, open_vocabulary: bool) -> None:
    """Make LG.npz, and with `open_vocabulary` LG_open.npz."""
    folder = target.folder
    lang_files = target.lang_files()
    grammar = target.data.require(folder / "G.fst", 4)
    if not target.data.version(f"{folder.name}/G").startswith(checksum(folder / "words.txt")):
        raise AsrkitError(f"{grammar} was built for another words.txt. Run prepare.sh from stage 4.")

    def build() -> str:
        if target.tokens == PRETRAINED:
            graph = _build_letter_graph(target)
        else:
            graph = build_lg(target.lang, Fst.load(grammar))
        graph.save(folder / "LG.npz")
        return f"{len(graph.arcs.final_cost):,} states, {len(graph.arcs.target):,} arcs"

    def build_open() -> str:
        share = measure_oov_rate(target.lang, target.tuning_text())
        graph = build_open_lg(target.lang, Fst.load(grammar), share)
        graph.save(folder / OPEN_GRAPH)
        return f"{len(graph.arcs.target):,} arcs, which expect {share:.1%} of the words to be new"

    inputs = lang_files | {"G": grammar}
    target.refresh("LG", inputs, [folder / "LG.npz"], build)
    if open_vocabulary and is_subword_set(target.tokens):
        target.refresh(
            "LG_open", {**inputs, "tuning_text": target.tuning_text()}, [folder / OPEN_GRAPH], build_open
        )
    else:
        target.remove(OPEN_GRAPH)
