"""Stage 3 of prepare.sh: the tokens, the lexicon and P."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.progress import progress
from asrkit.core.textfile import read_fields
from asrkit.data.data_dir import DataDir
from asrkit.lang import directory, symbols
from asrkit.lang.directory import Lang, check_added_words, with_added_words
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.token_lm_files import estimate_token_lm, write_token_lm
from asrkit.lang.lexicon import subwords
from asrkit.lang.lexicon.entries import Lexicon, read_lexicon
from asrkit.lang.lexicon.g2p import G2P_FILE, G2p
from asrkit.lang.lexicon.pretrained import (
    MODEL_FILES,
    PRETRAINED,
    TOKENIZER_FILE,
    WRITTEN_FILE,
    load_written_lang,
)
from asrkit.lang.lexicon.tokenizer import BPE_MODEL
from asrkit.lang.lm.arpa import read_arpa_words
from asrkit.lang.lm.lm_files import lm_lines, warn_of_words
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.recipe.prepare.base_model import BaseModel
from asrkit.recipe.prepare.config import is_subword_set
from asrkit.recipe.prepare.lang_sources import LangSources, corpus_file
from asrkit.recipe.prepare.transcript_measures import measure_transcripts

_GUESSED_FILE = "guessed.txt"
_RULE_SAMPLE = 5000
"""The number of transcripts from which a new folder's text rules are chosen."""
_MOST_LM_WORDS = 200_000
"""The lexicon takes this many of the most frequent words of the LM's text."""
_FEWEST_G2P_WORDS = 1000
"""By default, a smaller lexicon gets no G2P model: it has too few examples to learn from."""
_MANY_GUESSED = 0.2
"""If G2P has to pronounce a larger share of the transcripts' running words, the lexicon may be the wrong one."""
_WRONG_LEXICON = "Check that it is for this language and corpus."
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LexiconStage:
    """The settings of stage 3, besides `LmFiles`. `PrepareConfig` describes each."""

    normalization: Path | None
    initial_case: Literal["upper", "lower", "keep"]
    lexicon: Path | None
    keep_stress: bool
    optional_silence: bool
    g2p: bool | None
    bpe_model: Path | None
    base_model: Path | None
    p_order: int


def _count_words(lines: Iterable[str], normalizer: Normalizer) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(normalizer(line))
    return counts


def _initial_rules(stage: LexiconStage, sources: LangSources) -> Normalizer:
    """Return rules that remove punctuation and spell out numbers. They split no word that a lexicon may list."""
    suited = Normalizer.suited_to(sources.transcripts[:: 1 + len(sources.transcripts) // _RULE_SAMPLE])
    if suited.case == "keep":  # a transliteration, in which case distinguishes letters
        return suited
    return dataclasses.replace(suited, case=stage.initial_case, unspaced="keep")


def _build_rules(stage: LexiconStage, sources: LangSources, base: BaseModel | None) -> Normalizer:
    """Return the folder's text rules: a copy of --normalization or of the base model's, or else written once."""
    stored = sources.folder / RULES
    given = stage.normalization or (base.folder / RULES if base and (base.folder / RULES).is_file() else None)
    if given:

        def copy() -> str:
            Normalizer.load(given).save(stored)
            return f"from {given}"

        sources.refresh("rules", {"rules": given}, [stored], copy)
    elif not stored.exists():
        with sources.data.writing(stored):
            _initial_rules(stage, sources).save(stored)
    return Normalizer.load(stored)


def _warn_of_unspellable(counts: Counter[str], letters: set[str], source: object) -> None:
    words = [word for word, _ in counts.most_common() if word != symbols.UNKNOWN]
    unspellable = [word for word in words if not letters.issuperset(word)]
    fate = "cannot be spelt in the letters of the training transcripts, and are left out"
    warn_of_words(unspellable, len(words), source, fate)


def _lm_words(sources: LangSources, normalizer: Normalizer, spoken: Collection[str]) -> list[str]:
    """Return the words of the LM and of the added text, and warn of those that the lexicon cannot take.

    For phones, stage 4 warns of the words that got no pronunciation.
    """
    letters = subwords.alphabet(spoken)
    by_letters = is_subword_set(sources.tokens)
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
            _warn_of_unspellable(added, letters, sources.files.add_text)
        words += added
    return words


def _spoken_words(sources: LangSources, normalizer: Normalizer) -> Counter[str]:
    counts = _count_words(sources.transcripts, normalizer)
    if not counts.keys() - {symbols.UNKNOWN}:
        raise AsrkitError("the training transcripts hold no words. Check the corpus.")
    return counts


def _subword_lang(stage: LexiconStage, sources: LangSources, normalizer: Normalizer) -> Lang:
    counts = _spoken_words(sources, normalizer)
    more_words = _lm_words(sources, normalizer, counts) + sources.added_words
    if sources.tokens == "char":
        tokens, lexicon = subwords.character_lexicon(counts, more_words)
    else:
        if stage.bpe_model:
            given = subwords.BpeModel(stage.bpe_model)
            tokens, lexicon, model = given.tokens[1:], given.lexicon(counts, more_words), given.content
        else:
            classes = int(sources.tokens.removeprefix("bpe_"))
            tokens, lexicon, model = subwords.bpe_lexicon(counts, more_words, classes)
        with atomic_path(sources.folder / BPE_MODEL) as partial:
            partial.write_bytes(model)
    lang = Lang.create(tokens, lexicon, None, normalizer)
    if sources.files.add_words:
        check_added_words(lang, sources.files.add_words)
    return lang


def _phone_files(stage: LexiconStage, sources: LangSources) -> tuple[Path, Path | None]:
    """Return the lexicon, and the list of its phones if the corpus came with one."""
    if stage.lexicon:
        return stage.lexicon, None
    lexicon = corpus_file(sources.sets.lexicon, "--lexicon")
    if lexicon is None:
        raise AsrkitError("phones need pronunciations. Give --lexicon, or choose --tokens char.")
    return lexicon, corpus_file(sources.sets.phones, "--lexicon")


def _add_guesses(
    lexicon: Lexicon, g2p: G2p, spoken: Counter[str], more_words: Iterable[str], folder: Path
) -> Lexicon:
    """Return `lexicon` with G2P entries for the words of `spoken` and `more_words` that it lacks, and list those."""
    commonest_first = [word for word, _ in spoken.most_common()]
    missing = [word for word in dict.fromkeys([*commonest_first, *more_words]) if word not in lexicon]
    guessed = {}
    for word in progress(missing, "pronouncing", unit="words"):
        spelling = g2p(word)
        if spelling:
            guessed[word] = [spelling]
    path = folder / _GUESSED_FILE
    write_lines(path, (f"{word} {' '.join(spelling)}" for word, (spelling,) in guessed.items()))

    share = sum(spoken[word] for word in guessed) / spoken.total()
    line = f"{len(guessed):,} pronunciations are guessed, for {share:.2%} of the training words; {path} lists them"
    if share > _MANY_GUESSED:
        _log.warning(f"{line}. Is the lexicon for this language and corpus?")
    else:
        _log.info(f"    {line}")
    return lexicon | guessed


def _phone_lang(
    stage: LexiconStage, sources: LangSources, normalizer: Normalizer, given: Lexicon, g2p: G2p | None
) -> Lang:
    add_words = sources.files.add_words
    lang = Lang.for_phones(given, stage.optional_silence, normalizer)
    if add_words:
        lang = with_added_words(lang, add_words, stage.keep_stress, bare_words=g2p is not None)
    if g2p:
        spoken = _spoken_words(sources, normalizer)
        if given.keys().isdisjoint(spoken):
            raise AsrkitError(f"no word of the training transcripts is in the lexicon. {_WRONG_LEXICON}")
        more_words = [*sources.added_words, *_lm_words(sources, normalizer, spoken)]
        lexicon = _add_guesses(lang.lexicon, g2p, spoken, more_words, sources.folder)
        lang = Lang.create(lang.tokens[1:], lexicon, lang.silence, normalizer)
    if add_words:
        check_added_words(lang, add_words)
    return lang


def _text_inputs(sources: LangSources) -> dict[str, Any]:
    return {"transcripts": sources.transcripts, "arpa": sources.arpa, "lm_text": sources.lm_file}


def _refresh_lang(
    sources: LangSources,
    normalizer: Normalizer,
    inputs: Mapping[str, Any],
    make: Callable[[], Lang],
    more_files: Sequence[str] = (),
    optional_files: Sequence[str] = (BPE_MODEL, G2P_FILE, _GUESSED_FILE),
) -> None:
    """Write the tokens, the words and the lexicon of `make()`, unless they were built from the same inputs."""

    def build() -> str:
        lang = make()
        lang.save(sources.folder)
        return f"{len(lang.words) - 1:,} words, {len(lang.tokens)} tokens with blank"

    inputs = {"rules": repr(normalizer), **inputs, **sources.added_inputs}
    outputs = [sources.folder / name for name in (*directory.FILES, *more_files)]
    optional = [sources.folder / name for name in optional_files]
    sources.data.refresh(sources.folder.name, inputs, outputs, build, optional)


def _read_given_lexicon(stage: LexiconStage, sources: LangSources, normalizer: Normalizer) -> Lexicon:
    lexicon_path, phones_path = _phone_files(stage, sources)
    inventory = {fields[0] for _, fields in read_fields(phones_path)} if phones_path else None
    return read_lexicon(lexicon_path, normalizer, stage.keep_stress, inventory)


def _build_phone_lang(stage: LexiconStage, sources: LangSources, normalizer: Normalizer) -> None:
    lexicon_path, phones_path = _phone_files(stage, sources)
    g2p_path = sources.folder / G2P_FILE
    given = functools.cache(lambda: _read_given_lexicon(stage, sources, normalizer))

    def train_g2p() -> str:
        G2p.train(given()).save(g2p_path)
        return f"learnt from {len(given()):,} words"

    def make() -> Lang:
        return _phone_lang(stage, sources, normalizer, given(), G2p.load(g2p_path) if has_g2p else None)

    has_g2p = len(given()) >= _FEWEST_G2P_WORDS if stage.g2p is None else stage.g2p
    lexicon_inputs = {"lexicon": lexicon_path, "phones": phones_path, "keep_stress": stage.keep_stress}
    inputs: dict[str, Any] = {**lexicon_inputs, "optional_silence": stage.optional_silence}
    if has_g2p:
        sources.refresh("G2P", {"rules": repr(normalizer), **lexicon_inputs}, [g2p_path], train_g2p)
        inputs |= {"missing_words": "g2p", **_text_inputs(sources)}
    else:
        sources.remove(G2P_FILE, _GUESSED_FILE)
    _refresh_lang(sources, normalizer, inputs, make)


def _build_subword_lang(stage: LexiconStage, sources: LangSources, normalizer: Normalizer) -> None:
    inputs = _text_inputs(sources)
    if stage.bpe_model and sources.tokens != "char":
        inputs["bpe_model"] = stage.bpe_model
    _refresh_lang(sources, normalizer, inputs, lambda: _subword_lang(stage, sources, normalizer))


def _extend_base_lang(
    stage: LexiconStage, sources: LangSources, normalizer: Normalizer, base: BaseModel
) -> None:
    def make() -> Lang:
        spoken = _spoken_words(sources, normalizer)
        more_words = _lm_words(sources, normalizer, spoken)
        return base.extend_lang(sources, normalizer, spoken, more_words, stage.keep_stress)

    _refresh_lang(sources, normalizer, base.lexicon_files() | _text_inputs(sources), make)


def _build_pretrained_lang(sources: LangSources, normalizer: Normalizer, base: BaseModel) -> None:
    def make() -> Lang:
        from asrkit.recipe.prepare.pretrained import make_pretrained_lang  # it imports the inference package

        spoken = _spoken_words(sources, normalizer)
        words = [*spoken, *sources.added_words, *_lm_words(sources, normalizer, spoken), *base.lm_words()]
        return make_pretrained_lang(base.model, sources, normalizer, words)

    pieces = base.model.language.pieces_folder / TOKENIZER_FILE
    model = {"weights": base.model.weights_checksum(), "pieces": pieces, "base_lm": base.lm_file()}
    inputs = {**model, "tuning_text": sources.tuning_text(), **_text_inputs(sources)}
    _refresh_lang(sources, normalizer, inputs, make, [TOKENIZER_FILE, WRITTEN_FILE], MODEL_FILES)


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
        write_lines(plain, graphs.build_l(lang, disambiguated=False).text_lines())
        write_lines(disambiguated, graphs.build_l(lang, disambiguated=True).text_lines())
        return f"{len(lang.all_tokens) - len(lang.tokens)} disambiguation symbols"

    sources.refresh("L", sources.lang_files(), [plain, disambiguated], build)


def _build_token_lm(sources: LangSources, order: int) -> None:
    lang = sources.lang
    path = sources.folder / "P.fst.txt"

    def build() -> str:
        lm = estimate_token_lm(lang, sources.transcripts, order)
        write_token_lm(path, lm)
        return f"order {order}, {lm.num_states:,} states, {len(lm.label):,} arcs"

    # P depends only on the words of the training transcripts, so --add-words does not rebuild it.
    spoken = {symbols.UNKNOWN, *_count_words(sources.transcripts, lang.normalizer)}
    inputs = {
        "rules": sources.folder / RULES,
        "tokens": lang.tokens,
        "silence": lang.silence,
        "spellings": [(word, lang.lexicon.get(word)) for word in sorted(spoken)],
        "transcripts": sources.transcripts,
        "order": order,
    }
    sources.refresh("P", inputs, [path], build)


def build_lexicon(stage: LexiconStage, sources: LangSources) -> None:
    """Make the text rules, tokens.txt, words.txt, the lexicon, L and P."""
    base = BaseModel(stage.base_model, sources.tokens) if stage.base_model else None
    if base:
        base.require_token_set(sources.tokens)
    normalizer = _build_rules(stage, sources, base)
    if base and sources.tokens == PRETRAINED:
        _build_pretrained_lang(sources, normalizer, base)
        return  # L and P serve the graph search and LF-MMI, and these tokens have neither
    if base:
        _extend_base_lang(stage, sources, normalizer, base)
    elif sources.tokens == "phone":
        _build_phone_lang(stage, sources, normalizer)
    else:
        _build_subword_lang(stage, sources, normalizer)
    _report_unknown_words(sources)
    _build_lexicon_graphs(sources)
    _build_token_lm(sources, stage.p_order)


def build_indexes(data: DataDir, token_sets: Sequence[str]) -> None:
    """Cache the indexes of large sets, which training would otherwise have to build when it starts."""
    if not data.feature_settings_path.exists():
        return
    sets = data.sets()
    for names in (sets.train, sets.tuning):
        if all(data.cuts_path(name).exists() for name in names) and data.is_large(names):
            utterances = data.utterances(names)
            for tokens in token_sets:
                load = load_written_lang if tokens == PRETRAINED else Lang.load
                measure_transcripts(utterances, load(data.lang_folder(tokens)))
