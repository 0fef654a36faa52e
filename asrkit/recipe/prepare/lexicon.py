"""Stage 3 of prepare.sh: the tokens, the lexicon and P."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.textfile import read_fields
from asrkit.lang import directory, symbols
from asrkit.lang.directory import Lang
from asrkit.lang.g2p.model import G2P_FILE, G2p
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.token_lm_files import estimate_token_lm, write_token_lm
from asrkit.lang.lexicon import subwords
from asrkit.lang.lexicon.added_words import check_added_words, with_added_words
from asrkit.lang.lexicon.entries import Lexicon, read_lexicon
from asrkit.lang.lexicon.speller import BPE_MODEL
from asrkit.lang.lm.arpa import read_arpa_words
from asrkit.lang.lm.left_out import warn_of_words
from asrkit.lang.lm.lm_files import lm_lines
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.recipe.prepare.base_model import base_inputs, extend_lang, open_base
from asrkit.recipe.prepare.lang_sources import LangSources, own_file
from asrkit.recipe.prepare.pronunciations import GUESSED_FILE, build_g2p, with_guesses

_RULE_SAMPLE = 5000
_MOST_LM_WORDS = 200_000
"""A lexicon takes this many of an LM text's commonest words."""
_WRONG_LEXICON = "Check that it is for this language and corpus."
_log = logging.getLogger(__name__)


def _count_words(lines: Iterable[str], normalizer: Normalizer) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(normalizer(line))
    return counts


def _initial_rules(sources: LangSources) -> Normalizer:
    """Return rules that remove marks and spell numbers out. Words stay whole, since a given lexicon lists them."""
    suited = Normalizer.suited_to(sources.transcripts[:: 1 + len(sources.transcripts) // _RULE_SAMPLE])
    if suited.case == "keep":  # a transliteration
        return suited
    return dataclasses.replace(suited, case=sources.config.initial_case, unspaced="keep")


def _build_rules(sources: LangSources) -> Normalizer:
    """Return the folder's rules. They are copied from `--normalization`, or else written only once."""
    stored = sources.folder / RULES
    base = sources.config.base_model
    given = sources.config.normalization or (open_base(sources).folder / RULES if base else None)
    if given:

        def copy() -> str:
            Normalizer.load(given).save(stored)
            return f"from {given}"

        sources.data.refresh(f"{sources.folder.name}/rules", fingerprint(given), [stored], copy)
    elif not stored.exists():
        with sources.data.writing(stored):
            _initial_rules(sources).save(stored)
    return Normalizer.load(stored)


def _warn_of_unspellable(counts: Counter[str], letters: set[str], source: object) -> None:
    words = [word for word, _ in counts.most_common() if word != symbols.UNKNOWN]
    unspellable = [word for word in words if not letters.issuperset(word)]
    fate = "cannot be spelt in the letters of the training transcripts, and are left out"
    warn_of_words(unspellable, len(words), source, fate)


def _lm_words(sources: LangSources, normalizer: Normalizer, spoken: Collection[str]) -> list[str]:
    """Return the words that the LM and its added text offer to a lexicon, and name those that it cannot take.

    Stage 4 names the words that get no phones.
    """
    letters = subwords.alphabet(spoken)
    by_letters = sources.tokens != "phone"
    if sources.arpa:
        counts = _count_words(read_arpa_words(sources.arpa), normalizer)
        words = list(counts)
    else:
        counts = _count_words(sources.lm_lines(with_added=False), normalizer)
        commonest_first = [word for word, _ in counts.most_common()]
        words = commonest_first[:_MOST_LM_WORDS]
        if by_letters:
            too_rare = [word for word in commonest_first[_MOST_LM_WORDS:] if word not in spoken]
            fate = f"are not among its {_MOST_LM_WORDS:,} commonest, and are left out"
            warn_of_words(too_rare, len(counts), sources.lm_name, fate)
    if by_letters:
        _warn_of_unspellable(counts, letters, sources.lm_name)

    added_text = sources.added_text
    if added_text:
        added = _count_words(lm_lines(added_text), normalizer)
        if by_letters:
            _warn_of_unspellable(added, letters, sources.config.add_text)
        words += added
    return words


def _spoken_words(sources: LangSources, normalizer: Normalizer) -> Counter[str]:
    counts = _count_words(sources.transcripts, normalizer)
    if not counts.keys() - {symbols.UNKNOWN}:
        raise AsrkitError("the training transcripts hold no words. Check the corpus.")
    return counts


def _subword_lang(sources: LangSources, normalizer: Normalizer) -> Lang:
    counts = _spoken_words(sources, normalizer)
    more_words = _lm_words(sources, normalizer, counts) + sources.added_words
    if sources.tokens == "char":
        tokens, lexicon = subwords.character_lexicon(counts, more_words)
    else:
        if sources.config.bpe_model:
            given = subwords.BpeModel(sources.config.bpe_model)
            tokens, lexicon, model = given.tokens[1:], given.lexicon(counts, more_words), given.content
        else:
            classes = int(sources.tokens.removeprefix("bpe_"))
            tokens, lexicon, model = subwords.bpe_lexicon(counts, more_words, classes)
        with atomic_path(sources.folder / BPE_MODEL) as partial:
            partial.write_bytes(model)
    lang = Lang.create(tokens, lexicon, None, normalizer)
    if sources.config.add_words:
        check_added_words(lang, sources.config.add_words)
    return lang


def _phone_files(sources: LangSources) -> tuple[Path, Path | None]:
    """Return the lexicon, and the list of its phones if the corpus came with one."""
    if sources.config.lexicon:
        return sources.config.lexicon, None
    lexicon = own_file(sources.sets.lexicon, "--lexicon")
    if lexicon is None:
        raise AsrkitError("phones need pronunciations. Give --lexicon, or choose --tokens char.")
    return lexicon, own_file(sources.sets.phones, "--lexicon")


def _given_lexicon(sources: LangSources, normalizer: Normalizer) -> Lexicon:
    lexicon_path, phones_path = _phone_files(sources)
    inventory = {fields[0] for _, fields in read_fields(phones_path)} if phones_path else None
    return read_lexicon(lexicon_path, normalizer, sources.config.keep_stress, inventory)


def _phone_lang(sources: LangSources, normalizer: Normalizer, given: Lexicon, g2p_path: Path | None) -> Lang:
    config = sources.config
    lang = Lang.for_phones(given, config.optional_silence, normalizer)
    g2p = G2p.load(g2p_path) if g2p_path else None
    if config.add_words:
        lang = with_added_words(lang, config.add_words, config.keep_stress, bare_words=g2p is not None)
    if g2p:
        spoken = _spoken_words(sources, normalizer)
        if given.keys().isdisjoint(spoken):
            raise AsrkitError(f"no word of the training transcripts is in the lexicon. {_WRONG_LEXICON}")
        more_words = [*sources.added_words, *_lm_words(sources, normalizer, spoken)]
        lexicon = with_guesses(lang.lexicon, g2p, spoken, more_words, sources.folder)
        lang = Lang.create(lang.tokens[1:], lexicon, lang.silence, normalizer)
    if config.add_words:
        check_added_words(lang, config.add_words)
    return lang


def _refresh_lang(
    sources: LangSources, normalizer: Normalizer, inputs: Sequence[object], make: Callable[[], Lang]
) -> None:
    def build() -> str:
        lang = make()
        lang.save(sources.folder)
        return f"{len(lang.words) - 1:,} words, {len(lang.tokens)} tokens with blank"

    version = fingerprint(repr(normalizer), *inputs)
    if sources.added_inputs:
        version = fingerprint(version, *sources.added_inputs)
    outputs = [sources.folder / name for name in directory.FILES]
    optional = [sources.folder / name for name in (BPE_MODEL, G2P_FILE, GUESSED_FILE)]
    sources.data.refresh(sources.folder.name, version, outputs, build, optional)


def _build_lang(sources: LangSources, normalizer: Normalizer) -> None:
    config = sources.config

    def texts() -> list[object]:
        return [sources.transcripts, sources.arpa, sources.lm_file]

    def extended() -> Lang:
        spoken = _spoken_words(sources, normalizer)
        return extend_lang(sources, normalizer, spoken, _lm_words(sources, normalizer, spoken))

    if config.base_model:
        _refresh_lang(sources, normalizer, [*base_inputs(open_base(sources)), *texts()], extended)
        return
    if sources.tokens != "phone":
        bpe_model = [config.bpe_model] if config.bpe_model and sources.tokens != "char" else []
        _refresh_lang(sources, normalizer, [*texts(), *bpe_model], lambda: _subword_lang(sources, normalizer))
        return
    given = functools.cache(lambda: _given_lexicon(sources, normalizer))
    lexicon_inputs = [*_phone_files(sources), config.keep_stress]
    g2p_path = build_g2p(sources, given, [repr(normalizer), *lexicon_inputs])
    inputs: list[object] = [*lexicon_inputs, config.optional_silence]
    if g2p_path:
        inputs += ["g2p", *texts()]
    _refresh_lang(sources, normalizer, inputs, lambda: _phone_lang(sources, normalizer, given(), g2p_path))


def _report_unknown_words(sources: LangSources) -> None:
    lang = sources.lang
    for name in sources.sets.names:
        counts = _count_words(sources.data.texts([name]), lang.normalizer)
        unknown = Counter({word: count for word, count in counts.items() if word not in lang.lexicon})
        if name in sources.sets.train and counts and unknown.total() == counts.total():
            raise AsrkitError(f"no word of {name} is in the lexicon. {_WRONG_LEXICON}")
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
