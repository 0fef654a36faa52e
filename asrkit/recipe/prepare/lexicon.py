"""Stage 3 of prepare.sh: the tokens, the lexicon and P."""

from __future__ import annotations

import logging
from collections import Counter
from pathlib import Path

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.textfile import read_fields
from asrkit.lang import directory, symbols
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.token_lm_files import estimate_token_lm, write_token_lm
from asrkit.lang.lexicon import subwords
from asrkit.lang.lexicon.added_words import with_added_words
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.lexicon.speller import BPE_MODEL
from asrkit.lang.lm.arpa import read_arpa_words
from asrkit.lang.lm.lm_files import lm_lines
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.recipe.prepare.lang_sources import LangSources, own_file

_MOST_LM_WORDS = 200_000
"""A character or BPE lexicon takes this many of an LM text's commonest words."""
_log = logging.getLogger(__name__)


def _copy_rules(source: Path, target: Path) -> str:
    Normalizer.load(source).save(target)
    return f"from {source}"


def _subword_lang(sources: LangSources, normalizer: Normalizer) -> Lang:
    counts = Counter(word for text in sources.transcripts for word in normalizer(text))
    if not counts.keys() - {symbols.UNKNOWN}:
        raise AsrkitError("the training transcripts hold no words. Check the corpus.")
    if sources.arpa:
        more = [word for written in read_arpa_words(sources.arpa) for word in normalizer(written)]
    else:
        in_text = Counter(word for line in sources.lm_lines(with_added=False) for word in normalizer(line))
        more = [word for word, _ in in_text.most_common(_MOST_LM_WORDS)]
    more += [word for line in lm_lines(sources.config.add_text or ()) for word in normalizer(line)]
    more += sources.added_words
    if sources.tokens == "char":
        return Lang.create(*subwords.character_lexicon(counts, more), None, normalizer)
    tokens, lexicon, model = subwords.bpe_lexicon(counts, more, int(sources.tokens.removeprefix("bpe_")))
    with atomic_path(sources.folder / BPE_MODEL) as partial:
        partial.write_bytes(model)
    return Lang.create(tokens, lexicon, None, normalizer)


def _lexicon(sources: LangSources) -> None:
    config, rules = sources.config, sources.folder / RULES
    if own := config.normalization:
        sources.data.refresh(
            f"{sources.folder.name}/rules", fingerprint(own), [rules], lambda: _copy_rules(own, rules)
        )
    elif not rules.exists():
        Normalizer(config.initial_case).save(rules)
    normalizer = Normalizer.load(rules)
    source = phones = None
    if sources.tokens == "phone":
        if (source := config.lexicon or own_file(sources.sets.lexicon, "--lexicon")) is None:
            raise AsrkitError("phones need pronunciations. Give --lexicon, or choose --tokens char.")
        phones = None if config.lexicon else own_file(sources.sets.phones, "--lexicon")
        version = fingerprint(repr(normalizer), source, phones, config.keep_stress, config.optional_silence)
    else:
        version = fingerprint(repr(normalizer), sources.transcripts, sources.arpa, config.lm_text)
    version = fingerprint(version, *sources.added_files) if sources.added_files else version

    def build() -> str:
        if source:
            inventory = {fields[0] for _, fields in read_fields(phones)} if phones else None
            entries = read_lexicon(source, normalizer, config.keep_stress, inventory)
            lang = Lang.for_phones(entries, config.optional_silence, normalizer)
        else:
            lang = _subword_lang(sources, normalizer)
        if config.add_words:
            lang = with_added_words(
                lang, config.add_words, by_phones=bool(source), keep_stress=config.keep_stress
            )
        lang.save(sources.folder)
        return f"{len(lang.words) - 1:,} words, {len(lang.tokens)} tokens with blank"

    sources.data.refresh(
        sources.folder.name, version, [sources.folder / name for name in directory.FILES], build
    )


def _report_unknown_words(sources: LangSources) -> None:
    for name in sources.sets.names:
        counts = Counter(
            word for text in sources.data.texts([name]) for word in sources.lang.normalizer(text)
        )
        unknown = Counter({word: count for word, count in counts.items() if word not in sources.lang.lexicon})
        if name in sources.sets.train and unknown.total() == counts.total():
            raise AsrkitError(
                f"no word of {name} is in the lexicon. Check that it is for this language and corpus."
            )
        examples = f": {some((word for word, _ in unknown.most_common()), 3)}" if unknown else ""
        rate = unknown.total() / max(1, counts.total())
        _log.info(
            f"    out of vocabulary in {name}: {rate:.2%} ({unknown.total():,} of {counts.total():,}){examples}"
        )


def _lexicon_graphs(sources: LangSources) -> None:
    paths = [sources.folder / "L.fst.txt", sources.folder / "L_disambig.fst.txt"]

    def build() -> str:
        for path, disambiguated in zip(paths, (False, True)):
            write_lines(path, graphs.lexicon_graph(sources.lang, disambiguated).text_lines())
        return f"{len(sources.lang.all_tokens) - len(sources.lang.tokens)} disambiguation symbols"

    sources.data.refresh(f"{sources.folder.name}/L", fingerprint(*sources.lang_files()), paths, build)


def _token_lm(sources: LangSources) -> None:
    def build() -> str:
        lm = estimate_token_lm(sources.lang, sources.transcripts, sources.config.p_order)
        write_token_lm(sources.folder / "P.fst.txt", lm)
        return f"order {sources.config.p_order}, {lm.num_states:,} states, {len(lm.label):,} arcs"

    lang = sources.lang  # P depends only on the words that training has
    words = sorted(
        {word for text in sources.transcripts for word in lang.normalizer(text)} | {symbols.UNKNOWN}
    )
    spellings = [(word, lang.lexicon.get(word)) for word in words]
    version = fingerprint(
        sources.folder / RULES,
        lang.tokens,
        lang.silence,
        spellings,
        sources.transcripts,
        sources.config.p_order,
    )
    sources.data.refresh(f"{sources.folder.name}/P", version, [sources.folder / "P.fst.txt"], build)


def build_lexicon(sources: LangSources) -> None:
    _lexicon(sources)
    _report_unknown_words(sources)
    _lexicon_graphs(sources)
    _token_lm(sources)
