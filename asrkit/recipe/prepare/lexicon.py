"""Stage 3 of prepare.sh: the tokens, the lexicon and P."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterable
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
from asrkit.lang.lm.left_out import warn_of_words
from asrkit.lang.lm.lm_files import lm_lines
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.recipe.prepare.lang_sources import LangSources, own_file

_MOST_LM_WORDS = 200_000
"""A character or BPE lexicon takes this many of an LM text's commonest words."""
_log = logging.getLogger(__name__)


def _count_words(lines: Iterable[str], normalizer: Normalizer) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(normalizer(line))
    return counts


def _build_rules(sources: LangSources) -> Normalizer:
    """Return the folder's rules. They are copied from `--normalization`, or else written only once."""
    stored = sources.folder / RULES
    given = sources.config.normalization
    if given:

        def copy() -> str:
            Normalizer.load(given).save(stored)
            return f"from {given}"

        sources.data.refresh(f"{sources.folder.name}/rules", fingerprint(given), [stored], copy)
    elif not stored.exists():
        Normalizer(sources.config.initial_case).save(stored)
    return Normalizer.load(stored)


def _warn_of_unspellable(counts: Counter[str], letters: set[str], source: object) -> None:
    words = [word for word, _ in counts.most_common() if word != symbols.UNKNOWN]
    unspellable = [word for word in words if not letters.issuperset(word)]
    fate = "cannot be spelt in the letters of the training transcripts, and are left out"
    warn_of_words(unspellable, len(words), source, fate)


def _lm_words(sources: LangSources, normalizer: Normalizer, spoken: Collection[str]) -> list[str]:
    """Return the words that the LM offers to a lexicon of characters or pieces, and name those it cannot take."""
    letters = subwords.alphabet(spoken)
    if sources.arpa:
        counts = _count_words(read_arpa_words(sources.arpa), normalizer)
        words = list(counts)
    else:
        counts = _count_words(sources.lm_lines(with_added=False), normalizer)
        commonest_first = [word for word, _ in counts.most_common()]
        words = commonest_first[:_MOST_LM_WORDS]
        too_rare = [word for word in commonest_first[_MOST_LM_WORDS:] if word not in spoken]
        fate = f"are not among its {_MOST_LM_WORDS:,} commonest, and are left out"
        warn_of_words(too_rare, len(counts), sources.lm_name, fate)
    _warn_of_unspellable(counts, letters, sources.lm_name)

    added_text = sources.config.add_text
    if added_text:
        added = _count_words(lm_lines(added_text), normalizer)
        _warn_of_unspellable(added, letters, added_text)
        words += added
    return words + sources.added_words


def _subword_lang(sources: LangSources, normalizer: Normalizer) -> Lang:
    counts = _count_words(sources.transcripts, normalizer)
    if not counts.keys() - {symbols.UNKNOWN}:
        raise AsrkitError("the training transcripts hold no words. Check the corpus.")
    more_words = _lm_words(sources, normalizer, counts)
    if sources.tokens == "char":
        tokens, lexicon = subwords.character_lexicon(counts, more_words)
    else:
        classes = int(sources.tokens.removeprefix("bpe_"))
        tokens, lexicon, model = subwords.bpe_lexicon(counts, more_words, classes)
        with atomic_path(sources.folder / BPE_MODEL) as partial:
            partial.write_bytes(model)
    return Lang.create(tokens, lexicon, None, normalizer)


def _phone_files(sources: LangSources) -> tuple[Path, Path | None]:
    """Return the lexicon, and the list of its phones if the corpus came with one."""
    if sources.config.lexicon:
        return sources.config.lexicon, None
    lexicon = own_file(sources.sets.lexicon, "--lexicon")
    if lexicon is None:
        raise AsrkitError("phones need pronunciations. Give --lexicon, or choose --tokens char.")
    return lexicon, own_file(sources.sets.phones, "--lexicon")


def _phone_lang(sources: LangSources, normalizer: Normalizer) -> Lang:
    lexicon_path, phones_path = _phone_files(sources)
    inventory = {fields[0] for _, fields in read_fields(phones_path)} if phones_path else None
    lexicon = read_lexicon(lexicon_path, normalizer, sources.config.keep_stress, inventory)
    return Lang.for_phones(lexicon, sources.config.optional_silence, normalizer)


def _build_lang(sources: LangSources, normalizer: Normalizer) -> None:
    config = sources.config
    by_phones = sources.tokens == "phone"

    def build() -> str:
        lang = _phone_lang(sources, normalizer) if by_phones else _subword_lang(sources, normalizer)
        if config.add_words:
            lang = with_added_words(lang, config.add_words, by_phones, config.keep_stress)
        lang.save(sources.folder)
        return f"{len(lang.words) - 1:,} words, {len(lang.tokens)} tokens with blank"

    inputs: list[object]
    if by_phones:
        inputs = [*_phone_files(sources), config.keep_stress, config.optional_silence]
    else:
        inputs = [sources.transcripts, sources.arpa, config.lm_text]
    version = fingerprint(repr(normalizer), *inputs)
    if sources.added_inputs:
        version = fingerprint(version, *sources.added_inputs)
    outputs = [sources.folder / name for name in directory.FILES]
    sources.data.refresh(sources.folder.name, version, outputs, build)


def _report_unknown_words(sources: LangSources) -> None:
    lang = sources.lang
    for name in sources.sets.names:
        counts = _count_words(sources.data.texts([name]), lang.normalizer)
        unknown = Counter({word: count for word, count in counts.items() if word not in lang.lexicon})
        if name in sources.sets.train and unknown.total() == counts.total():
            raise AsrkitError(
                f"no word of {name} is in the lexicon. Check that it is for this language and corpus."
            )
        rate = unknown.total() / max(1, counts.total())
        line = f"    out of vocabulary in {name}: {rate:.2%} ({unknown.total():,} of {counts.total():,})"
        if unknown:
            commonest_first = [word for word, _ in unknown.most_common()]
            line += f": {some(commonest_first, 3)}"
        _log.info(line)


def _build_lexicon_graphs(sources: LangSources) -> None:
    plain = sources.folder / "L.fst.txt"
    disambiguated = sources.folder / "L_disambig.fst.txt"

    def build() -> str:
        lang = sources.lang
        write_lines(plain, graphs.lexicon_graph(lang, disambiguated=False).text_lines())
        write_lines(disambiguated, graphs.lexicon_graph(lang, disambiguated=True).text_lines())
        return f"{len(lang.all_tokens) - len(lang.tokens)} disambiguation symbols"

    version = fingerprint(*sources.lang_files())
    sources.data.refresh(f"{sources.folder.name}/L", version, [plain, disambiguated], build)


def _build_token_lm(sources: LangSources) -> None:
    lang = sources.lang
    order = sources.config.p_order
    path = sources.folder / "P.fst.txt"

    def build() -> str:
        lm = estimate_token_lm(lang, sources.transcripts, order)
        write_token_lm(path, lm)
        return f"order {order}, {lm.num_states:,} states, {len(lm.label):,} arcs"

    # P depends only on the words that training has, so adding others leaves it as it is.
    spoken = {symbols.UNKNOWN, *_count_words(sources.transcripts, lang.normalizer)}
    spellings = [(word, lang.lexicon.get(word)) for word in sorted(spoken)]
    rules = sources.folder / RULES
    version = fingerprint(rules, lang.tokens, lang.silence, spellings, sources.transcripts, order)
    sources.data.refresh(f"{sources.folder.name}/P", version, [path], build)


def build_lexicon(sources: LangSources) -> None:
    """Make the rules, the tables of tokens and words, the lexicon, L and P."""
    normalizer = _build_rules(sources)
    _build_lang(sources, normalizer)
    _report_unknown_words(sources)
    _build_lexicon_graphs(sources)
    _build_token_lm(sources)
