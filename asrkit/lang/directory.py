"""The `lang_*/` folder: its tokens, words, lexicon and text normalisation, and adding the user's words to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_fields
from asrkit.lang import symbols
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.lang.lexicon.entries import Lexicon, Spelling, disambiguate, read_lexicon
from asrkit.lang.text.normalization import RULES, Normalizer

FILES = ("tokens.txt", "words.txt", "lexicon.txt", "lexicon_disambig.txt", "optional_silence.txt")
SPELLING_FILES = (RULES, "tokens.txt", "lexicon.txt", "optional_silence.txt")
"""The files that a tokenizer reads."""


@dataclass(frozen=True, eq=False)
class Lang:
    tokens: list[str]
    """The network's output classes, blank first."""
    words: list[str]
    """Epsilon, then every word."""
    lexicon: Lexicon
    silence: str | None
    """The token that may stand before, between and after words."""
    normalizer: Normalizer

    @classmethod
    def create(
        cls, tokens: Sequence[str], lexicon: Lexicon, silence: str | None, normalizer: Normalizer
    ) -> Lang:
        return cls(
            [symbols.BLANK, *tokens], [symbols.EPSILON, *sorted(lexicon)], lexicon, silence, normalizer
        )

    @classmethod
    def for_phones(cls, lexicon: Lexicon, optional_silence: bool, normalizer: Normalizer) -> Lang:
        lexicon = {symbols.UNKNOWN: [(symbols.SPOKEN_NOISE,)], **lexicon}
        silence = symbols.SILENCE if optional_silence else None
        phones = {phone for spellings in lexicon.values() for spelling in spellings for phone in spelling}
        return cls.create(sorted(phones | ({silence} if silence else set())), lexicon, silence, normalizer)

    @cached_property
    def token_ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    @cached_property
    def spellings(self) -> Spellings:
        ids = self.token_ids
        by_word = [
            [[ids[token] for token in spelling] for spelling in self.lexicon.get(word, ())]
            for word in self.words
        ]
        return Spellings.build(by_word, ids[self.silence] if self.silence else 0)

    @cached_property
    def disambiguated(self) -> list[tuple[str, Spelling]]:
        """Every word and spelling, ending in `#n` where needed. Optional silence is the spelling of epsilon."""
        entries = [(word, spelling) for word in self.words[1:] for spelling in self.lexicon[word]]
        if self.silence:
            entries.append((symbols.EPSILON, (self.silence,)))
        numbers = disambiguate([spelling for _, spelling in entries])
        marked = []
        for (word, spelling), number in zip(entries, numbers):
            marked.append((word, (*spelling, f"#{number}") if number else spelling))
        return marked

    @cached_property
    def all_tokens(self) -> list[str]:
        """The tokens, then the disambiguation symbols from `#0`."""
        last_symbols = {spelling[-1] for _, spelling in self.disambiguated}
        highest = sum(map(symbols.is_disambiguation, last_symbols))
        return [*self.tokens, *(f"#{number}" for number in range(highest + 1))]

    def encode(self, text: str) -> np.ndarray:
        """Return the ids of the normalised words, with `<UNK>` for those not in the lexicon."""
        return self.encode_words(self.normalizer(text))

    def encode_words(self, words: Sequence[str]) -> np.ndarray:
        """Return the ids of words that are already normalised."""
        ids = self.word_ids
        unknown = ids[symbols.UNKNOWN]
        return np.array([ids.get(word, unknown) for word in words], np.int64)

    def save(self, folder: Path) -> None:
        symbols.write_symbols(folder / "tokens.txt", self.all_tokens)
        symbols.write_symbols(
            folder / "words.txt", [*self.words, symbols.BACKOFF, symbols.SENTENCE_START, symbols.SENTENCE_END]
        )
        write_lines(
            folder / "lexicon.txt",
            (f"{word} {' '.join(spelling)}" for word in self.words[1:] for spelling in self.lexicon[word]),
        )
        write_lines(
            folder / "lexicon_disambig.txt",
            (
                f"{word} {' '.join(spelling)}"
                for word, spelling in self.disambiguated
                if word != symbols.EPSILON
            ),
        )
        write_lines(folder / "optional_silence.txt", [self.silence] if self.silence else [])

    @classmethod
    def load(cls, folder: Path) -> Lang:
        tokens, silence = read_tokens(folder)
        if not (folder / "words.txt").is_file():
            raise AsrkitError(f"{folder / 'words.txt'} is missing. Restore it, or run prepare.sh --stage 3.")
        words = symbols.read_symbols(folder / "words.txt")
        if symbols.BACKOFF in words:
            words = words[: words.index(symbols.BACKOFF)]
        lexicon = _read_lexicon(folder / "lexicon.txt", words, set(tokens[1:]))
        return cls(tokens, words, lexicon, silence, Normalizer.load(folder / RULES))


def read_tokens(folder: Path) -> tuple[list[str], str | None]:
    """Return a folder's tokens, blank first, and the one that is optional silence."""
    if not all((folder / name).is_file() for name in SPELLING_FILES):
        raise AsrkitError(
            f"{folder} has no tokens and lexicon yet. "
            f"Run prepare.sh --stage 3 --tokens {folder.name.removeprefix('lang_')} first."
        )
    all_tokens = symbols.read_symbols(folder / "tokens.txt")
    tokens = [token for token in all_tokens if not symbols.is_disambiguation(token)]
    silence = None
    for number, fields in read_fields(folder / "optional_silence.txt"):
        _check_spelling(f"{folder / 'optional_silence.txt'}:{number}", "silence", fields, set(tokens[1:]))
        silence = fields[0]
    return tokens, silence


def _check_spelling(place: str, word: str, spelling: Sequence[str], tokens: set[str]) -> None:
    unknown = [token for token in spelling if token not in tokens]
    if unknown or not spelling:
        cause = f'the unknown token "{unknown[0]}"' if unknown else "no tokens"
        raise AsrkitError(f'{place}: "{word}" is spelt with {cause}. Use those in tokens.txt.')


def _read_lexicon(path: Path, words: Sequence[str], tokens: set[str]) -> Lexicon:
    lexicon: Lexicon = {word: [] for word in words[1:]}
    for number, (word, *spelling) in read_fields(path):
        if not spelling or not tokens.issuperset(spelling):
            _check_spelling(f"{path}:{number}", word, spelling, tokens)
        if word not in lexicon:
            raise AsrkitError(
                f'{path}:{number}: "{word}" is not in words.txt. Add new words to the lexicon that prepare.sh reads.'
            )
        if tuple(spelling) not in lexicon[word]:
            lexicon[word].append(tuple(spelling))
    for word in (symbols.UNKNOWN, *lexicon):
        if not lexicon.get(word):
            raise AsrkitError(
                f'{path}: "{word}" has no entry. Add one, or delete the file and run prepare.sh.'
            )
    return lexicon


def read_added_words(path: Path, normalizer: Normalizer) -> dict[str, int]:
    """Return the normalised words of each line's first field, each with the number of its line."""
    line_of = {}
    for number, (written, *_) in read_fields(path):
        if written.startswith(("#", ";;;")):
            continue
        without_variant, _, _ = written.partition("(")
        words = normalizer(without_variant)
        if not words:
            raise AsrkitError(f'{path}:{number}: "{written}" is no word once normalised. Spell it out.')
        for word in words:
            line_of[word] = number
    return line_of


def with_added_words(lang: Lang, path: Path, keep_stress: bool, bare_words: bool) -> Lang:
    """Return `lang` with the pronunciations in `path` and the same tokens. `bare_words` is as in `read_lexicon`."""
    added = read_lexicon(path, lang.normalizer, keep_stress, bare_words=bare_words)
    tokens = set(lang.tokens)
    for word, number in read_added_words(path, lang.normalizer).items():
        unknown = {phone for spelling in added.get(word, ()) for phone in spelling} - tokens
        if unknown:
            raise AsrkitError(
                f'{path}:{number}: "{word}" has the phone {min(unknown)}, which is not in tokens.txt. '
                "Use those, and give each word a line of its own."
            )

    lexicon = dict(lang.lexicon)
    for word, spellings in added.items():
        lexicon[word] = list(dict.fromkeys([*lexicon.get(word, ()), *spellings]))
    return Lang.create(lang.tokens[1:], lexicon, lang.silence, lang.normalizer)


def check_added_words(lang: Lang, path: Path) -> None:
    """Raise an error if a word in `path` is not in the lexicon."""
    for word, number in read_added_words(path, lang.normalizer).items():
        if word not in lang.lexicon:
            raise AsrkitError(
                f'{path}:{number}: "{word}" cannot be spelt in the tokens of the transcripts. Respell it.'
            )
