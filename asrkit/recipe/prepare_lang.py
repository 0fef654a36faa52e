"""The stages of prepare.sh that deal with text: tokens and lexicon, the word LM, the decoding graph."""

from __future__ import annotations

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from asrkit.core.atomic import atomic_path, write_json, write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.textfile import read_fields
from asrkit.decoding.graph import DecodingGraph
from asrkit.lang import directory, graphs, kneser_ney, subwords, symbols
from asrkit.lang.added_words import read_added_words, with_added_words
from asrkit.lang.arpa import is_arpa, read_arpa_words, write_arpa
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon import read_lexicon
from asrkit.lang.lm_files import lm_lines, read_normalized_arpa
from asrkit.lang.ngram import NgramLm
from asrkit.lang.normalization import RULES, Normalizer
from asrkit.lang.prefix_trees import compile_lg
from asrkit.lang.speller import BPE_MODEL
from asrkit.lang.token_lm_files import estimate_token_lm, write_token_lm
from asrkit.lang.transducer import Transducer
from asrkit.recipe.data_dir import LM_SOURCE, DataDir
from asrkit.recipe.prepare_config import PrepareConfig

_MOST_LM_WORDS = 200_000
"""A character or BPE lexicon takes this many of an LM text's commonest words."""
_log = logging.getLogger(__name__)


def _own_file(path: str | None, flag: str) -> Path | None:
    if path and not Path(path).is_file():
        raise AsrkitError(
            f"{path} does not exist. Run prepare.sh from stage 0, or give your own file as {flag}."
        )
    return Path(path) if path else None


def _copy_rules(source: Path, target: Path) -> str:
    Normalizer.load(source).save(target)
    return f"from {source}"


class _LangBuilder:
    """The steps that fill one `lang_*/` folder."""

    def __init__(self, config: PrepareConfig, data: DataDir, tokens: str) -> None:
        self.config, self.data, self.tokens = config, data, tokens
        self.sets, self.folder = data.sets(), data.lang_folder(tokens)

    @functools.cached_property
    def lang(self) -> Lang:
        return Lang.load(self.folder)

    @functools.cached_property
    def transcripts(self) -> list[str]:
        return self.data.texts(self.sets.train)

    @property
    def arpa(self) -> Path | None:
        if self.config.lm_arpa or self.config.lm_text:
            return self.config.lm_arpa
        return _own_file(self.sets.lm_arpa, "--lm-arpa or --lm-text")

    @property
    def _added_files(self) -> list[Path]:
        return [path for path in (self.config.add_words, self.config.add_text) if path]

    def _lang_files(self) -> list[Path]:
        return [self.data.require(self.folder / name, 3) for name in (RULES, *directory.FILES)]

    def _lm_lines(self, with_added: bool = True) -> Iterable[str]:
        if self.config.lm_text and is_arpa(self.config.lm_text):
            raise AsrkitError(f"{self.config.lm_text} is an ARPA file, not text. Give it as --lm-arpa.")
        lines = lm_lines(self.config.lm_text or self.transcripts)
        if not with_added:
            return lines
        return itertools.chain(lines, lm_lines(self.config.add_text or ()), self._added_words())

    def _added_words(self) -> list[str]:
        path = self.config.add_words
        return list(read_added_words(path, Normalizer.load(self.folder / RULES))) if path else []

    def _subword_lang(self, normalizer: Normalizer) -> Lang:
        counts = Counter(word for text in self.transcripts for word in normalizer(text))
        if not counts.keys() - {symbols.UNKNOWN}:
            raise AsrkitError("the training transcripts hold no words. Check the corpus.")
        if self.arpa:
            more = [word for written in read_arpa_words(self.arpa) for word in normalizer(written)]
        else:
            in_text = Counter(word for line in self._lm_lines(with_added=False) for word in normalizer(line))
            more = [word for word, _ in in_text.most_common(_MOST_LM_WORDS)]
        more += [word for line in lm_lines(self.config.add_text or ()) for word in normalizer(line)]
        more += self._added_words()
        if self.tokens == "char":
            return Lang.create(*subwords.character_lexicon(counts, more), None, normalizer)
        tokens, lexicon, model = subwords.bpe_lexicon(counts, more, int(self.tokens.removeprefix("bpe_")))
        with atomic_path(self.folder / BPE_MODEL) as partial:
            partial.write_bytes(model)
        return Lang.create(tokens, lexicon, None, normalizer)

    def lexicon(self) -> None:
        config, rules = self.config, self.folder / RULES
        if own := config.normalization:
            self.data.refresh(
                f"{self.folder.name}/rules", fingerprint(own), [rules], lambda: _copy_rules(own, rules)
            )
        elif not rules.exists():
            Normalizer(config.initial_case).save(rules)
        normalizer = Normalizer.load(rules)
        source = phones = None
        if self.tokens == "phone":
            if (source := config.lexicon or _own_file(self.sets.lexicon, "--lexicon")) is None:
                raise AsrkitError("phones need pronunciations. Give --lexicon, or choose --tokens char.")
            phones = None if config.lexicon else _own_file(self.sets.phones, "--lexicon")
            version = fingerprint(
                repr(normalizer), source, phones, config.keep_stress, config.optional_silence
            )
        else:
            version = fingerprint(repr(normalizer), self.transcripts, self.arpa, config.lm_text)
        version = fingerprint(version, *self._added_files) if self._added_files else version

        def build() -> str:
            if source:
                inventory = {fields[0] for _, fields in read_fields(phones)} if phones else None
                entries = read_lexicon(source, normalizer, config.keep_stress, inventory)
                lang = Lang.for_phones(entries, config.optional_silence, normalizer)
            else:
                lang = self._subword_lang(normalizer)
            if config.add_words:
                lang = with_added_words(
                    lang, config.add_words, by_phones=bool(source), keep_stress=config.keep_stress
                )
            lang.save(self.folder)
            return f"{len(lang.words) - 1:,} words, {len(lang.tokens)} tokens with blank"

        self.data.refresh(self.folder.name, version, [self.folder / name for name in directory.FILES], build)

    def report_unknown_words(self) -> None:
        for name in self.sets.names:
            counts = Counter(word for text in self.data.texts([name]) for word in self.lang.normalizer(text))
            unknown = Counter(
                {word: count for word, count in counts.items() if word not in self.lang.lexicon}
            )
            if name in self.sets.train and unknown.total() == counts.total():
                raise AsrkitError(
                    f"no word of {name} is in the lexicon. Check that it is for this language and corpus."
                )
            examples = f": {some((word for word, _ in unknown.most_common()), 3)}" if unknown else ""
            rate = unknown.total() / max(1, counts.total())
            _log.info(
                f"    out of vocabulary in {name}: {rate:.2%} ({unknown.total():,} of {counts.total():,}){examples}"
            )

    def lexicon_graphs(self) -> None:
        paths = [self.folder / "L.fst.txt", self.folder / "L_disambig.fst.txt"]

        def build() -> str:
            for path, disambiguated in zip(paths, (False, True)):
                write_lines(path, graphs.lexicon_graph(self.lang, disambiguated).text_lines())
            return f"{len(self.lang.all_tokens) - len(self.lang.tokens)} disambiguation symbols"

        self.data.refresh(f"{self.folder.name}/L", fingerprint(*self._lang_files()), paths, build)

    def token_lm(self) -> None:
        def build() -> str:
            lm = estimate_token_lm(self.lang, self.transcripts, self.config.p_order)
            write_token_lm(self.folder / "P.fst.txt", lm)
            return f"order {self.config.p_order}, {lm.num_states:,} states, {len(lm.label):,} arcs"

        lang = self.lang  # P depends only on the words that training has
        words = sorted(
            {word for text in self.transcripts for word in lang.normalizer(text)} | {symbols.UNKNOWN}
        )
        spellings = [(word, lang.lexicon.get(word)) for word in words]
        version = fingerprint(
            self.folder / RULES, lang.tokens, lang.silence, spellings, self.transcripts, self.config.p_order
        )
        self.data.refresh(f"{self.folder.name}/P", version, [self.folder / "P.fst.txt"], build)

    def _read_lm(self, path: Path) -> NgramLm:
        lm, lexicon = read_normalized_arpa(path, self.lang.normalizer, self._added_words()), self.lang.lexicon
        words = set(lm.vocabulary) - {symbols.SENTENCE_START, symbols.SENTENCE_END, symbols.UNKNOWN}
        if missing := sorted(words - lexicon.keys()):
            _log.warning(
                f"{len(missing):,} of the LM's {len(words):,} words are not in the lexicon: {some(missing)}"
            )
        return lm

    def _estimate_lm(self) -> NgramLm:
        config, lang = self.config, self.lang
        ids = {word: index for index, word in enumerate(lang.words[1:])}
        unknown, known_words = ids[symbols.UNKNOWN], False

        def sentences() -> Iterator[list[int]]:
            nonlocal known_words
            for line in self._lm_lines():
                if sentence := [ids.get(word, unknown) for word in lang.normalizer(line)]:
                    known_words = known_words or sentence.count(unknown) < len(sentence)
                    yield sentence
            if not known_words:
                raise AsrkitError(
                    f"{config.lm_text or 'the transcripts'}: no word of the text is in the lexicon, so the graph "
                    "would be empty. Give text in the lexicon's language, one sentence a line."
                )

        lm = kneser_ney.estimate(sentences(), lang.words[1:], config.lm_order, config.lm_prune)
        write_arpa(self.folder / "lm.arpa", lm)
        return lm

    def grammar(self) -> None:
        config, arpa, (rules, _, words, *_) = self.config, self.arpa, self._lang_files()

        if arpa and config.add_text:
            raise AsrkitError(
                f"add_text needs an LM that is estimated here, and {arpa} is given. Use --add-words."
            )

        def build() -> str:
            lm = self._read_lm(arpa) if arpa else self._estimate_lm()
            graphs.grammar_graph(lm, self.lang).save(self.folder / "G.fst")
            sizes = (f"{lm.first_node[n + 1] - lm.first_node[n]:,} {n}-grams" for n in range(1, lm.order + 1))
            return f"{', '.join(sizes)}, from {arpa or config.lm_text or 'the training transcripts'}"

        source = [arpa] if arpa else [config.lm_text or self.transcripts, config.lm_order, config.lm_prune]
        outputs = [self.folder / "G.fst", *([] if arpa else [self.folder / "lm.arpa"])]
        self.data.refresh(
            f"{self.folder.name}/G",
            fingerprint(words) + fingerprint(rules, *source, *self._added_files),
            outputs,
            build,
        )
        paths = {"arpa": arpa, "text": config.lm_text}
        write_json(self.folder / LM_SOURCE, {kind: path and str(path) for kind, path in paths.items()})

    def decoding_graph(self) -> None:
        files, grammar = self._lang_files(), self.data.require(self.folder / "G.fst", 4)

        def build() -> str:
            arcs = compile_lg(self.lang.spellings, Transducer.load(grammar))
            DecodingGraph(arcs, self.lang.tokens, self.lang.words).save(self.folder / "LG.npz")
            return f"{len(arcs.final_cost):,} states, {len(arcs.target):,} arcs"

        if not self.data.version(f"{self.folder.name}/G").startswith(fingerprint(self.folder / "words.txt")):
            raise AsrkitError(f"{grammar} was built for another words.txt. Run prepare.sh from stage 4.")
        self.data.refresh(
            f"{self.folder.name}/LG", fingerprint(*files, grammar), [self.folder / "LG.npz"], build
        )


def lexicons(config: PrepareConfig, data: DataDir) -> None:
    for tokens in config.tokens:
        builder = _LangBuilder(config, data, tokens)
        builder.lexicon()
        builder.report_unknown_words()
        builder.lexicon_graphs()
        builder.token_lm()


def grammars(config: PrepareConfig, data: DataDir) -> None:
    for tokens in config.tokens:
        _LangBuilder(config, data, tokens).grammar()


def decoding_graphs(config: PrepareConfig, data: DataDir) -> None:
    for tokens in config.tokens:
        _LangBuilder(config, data, tokens).decoding_graph()
