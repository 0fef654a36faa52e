"""The tokenizer, which spells any word in a model's tokens: from the lexicon, or else by G2P, BPE or characters."""

from __future__ import annotations

import bisect
import itertools
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import regex
import sentencepiece

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.lang.directory import read_tokens
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.g2p import G2P_FILE, G2p
from asrkit.lang.symbols import SPOKEN_NOISE, UNKNOWN, WORD_START
from asrkit.lang.text.normalization import RULES, Normalizer

BPE_MODEL = "bpe.model"
_PUNCTUATION_BETWEEN_LETTERS = regex.compile(r"(?<=\p{L})[.:·_'](?=\p{L})")


class _LazyLexicon(Mapping[str, list[Spelling]]):
    """A `lexicon.txt` that asrkit wrote, whose entries are parsed only when they are looked up.

    Parsing all of 125,000 entries takes longer than recognising a sentence, and more memory.
    """

    def __init__(self, path: Path, tokens: Collection[str]) -> None:
        self.path = path
        self._tokens = set(tokens)
        self._lines = sorted((line for line in read_text(path).split("\n") if line.strip()), key=_word)

    def __getitem__(self, word: str) -> list[Spelling]:
        first = bisect.bisect_left(self._lines, word, key=_word)
        last = bisect.bisect_right(self._lines, word, first, key=_word)
        if first == last:
            raise KeyError(word)
        spellings = [tuple(line.split()[1:]) for line in self._lines[first:last]]
        if not all(spelling and self._tokens.issuperset(spelling) for spelling in spellings):
            raise AsrkitError(
                f'{self.path}: "{word}" is not spelt with the tokens of tokens.txt. Correct it.'
            )
        return list(dict.fromkeys(spellings))

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(map(_word, self._lines)))

    def __len__(self) -> int:
        return sum(1 for _ in itertools.groupby(map(_word, self._lines)))


def _word(line: str) -> str:
    return line.split(maxsplit=1)[0]


def _phones_or_characters(lexicon: Mapping[str, list[Spelling]]) -> str:
    return "phone" if (SPOKEN_NOISE,) in lexicon.get(UNKNOWN, ()) else "char"


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Call it with a normalised word to get the word's spellings."""

    tokens: Sequence[str]
    """Blank first."""
    normalizer: Normalizer
    silence: str | None = None
    lexicon: Mapping[str, list[Spelling]] = field(default_factory=dict)
    by_pieces: bool = True
    """Whether the tokens are characters or BPE pieces, and not phones."""
    bpe: Any = None
    """A sentencepiece model. Without one, a word is split by taking the longest matching token each time."""
    g2p_path: Path | None = None
    """The G2P model, for words that the lexicon lacks. It is loaded when the first such word comes."""

    @classmethod
    def load(cls, folder: Path, token_set: str | None) -> Tokenizer:
        """Return the tokenizer of a lang_*/ folder or an export. A `token_set` of None is inferred from the files."""
        tokens, silence = read_tokens(folder)
        lexicon = _LazyLexicon(folder / "lexicon.txt", tokens[1:])
        if token_set is None:
            token_set = "bpe" if (folder / BPE_MODEL).is_file() else _phones_or_characters(lexicon)
        bpe = None
        if token_set.startswith("bpe"):
            try:
                bpe = sentencepiece.SentencePieceProcessor(model_proto=(folder / BPE_MODEL).read_bytes())
            except RuntimeError:
                raise AsrkitError(f"{folder / BPE_MODEL} is damaged. Restore it, or prepare again.") from None
        by_pieces = token_set != "phone"
        g2p_path = folder / G2P_FILE if (folder / G2P_FILE).is_file() else None
        return cls(tokens, Normalizer.load(folder / RULES), silence, lexicon, by_pieces, bpe, g2p_path)

    @property
    def lexicon_source(self) -> Path | dict[str, list[Spelling]]:
        """For a fingerprint: the lexicon's file, or without one its entries."""
        return self.lexicon.path if isinstance(self.lexicon, _LazyLexicon) else dict(self.lexicon)

    @cached_property
    def _g2p(self) -> G2p | None:
        return G2p.load(self.g2p_path) if self.g2p_path else None

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens) if index}

    @cached_property
    def _mark(self) -> str:
        return WORD_START if any(token.startswith(WORD_START) for token in self.tokens) else ""

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.tokens))

    def _longest_match_first(self, text: str) -> Spelling:
        pieces = []
        while text:
            size = min(len(text), self._longest)
            while size > 1 and text[:size] not in self.ids:
                size -= 1
            pieces.append(text[:size])
            text = text[size:]
        return tuple(pieces)

    def __call__(self, word: str) -> list[Spelling]:
        """Return the spellings of a normalised word; none if it cannot be spelt.

        >>> Tokenizer(["<blk>", "▁", "A", "AB", "B"], Normalizer())("BAB")
        [('▁', 'B', 'AB')]
        """
        listed = self.lexicon.get(word)
        if listed:
            return listed
        if not self.by_pieces:
            pieces = self._g2p(word) if self._g2p else ()
            if not pieces:
                return []
        elif self.bpe:
            pieces = tuple(self.bpe.encode(word, out_type=str))
        else:
            pieces = self._longest_match_first(self._mark + word)
        return [pieces] if all(piece in self.ids for piece in pieces) else []

    def tokenize_leniently(self, word: str) -> list[Spelling]:
        """Return the spellings of a normalised word. If it has none, try it without accents, punctuation or both.

        >>> Tokenizer(["<blk>", *"CDEJNOS"], Normalizer()).tokenize_leniently("NODÉ.JS")
        [('N', 'O', 'D', 'E', 'J', 'S')]
        """
        if word == UNKNOWN or not word.strip(WORD_START):
            return []
        letters = unicodedata.normalize("NFD", word)
        forms = [word, "".join(letter for letter in letters if not unicodedata.combining(letter))]
        forms += [_PUNCTUATION_BETWEEN_LETTERS.sub("", form) for form in forms]
        return next(filter(None, map(self, filter(None, forms))), [])

    def encode(self, spellings: Sequence[Spelling]) -> list[list[int]]:
        """Return the spellings as token ids."""
        return [[self.ids[token] for token in spelling] for spelling in spellings]
