"""Letters, in which graphs are compiled for a model that writes word pieces with capitals and punctuation.

Such a model can write one word in many ways: ▁The, ▁the, ▁T he, or with a comma after it. So an LM, a phrase list or a
grammar is compiled over lower-case letters, and the search reads each piece through that graph letter by letter.
Punctuation only separates words, and an apostrophe is a letter only between two other letters.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

from asrkit.lang.grammars.grammar import Grammar, GrammarWord
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.symbols import BLANK, WORD_START
from asrkit.lang.text.normalization import MARK, Normalizer

APOSTROPHE = "'"
NORMALIZER = Normalizer("lower", word_boundaries="punctuation")
"""It divides a text into the same words as the search does."""
_GAP = re.compile(f"[{APOSTROPHE}{WORD_START}]*{WORD_START}[{APOSTROPHE}{WORD_START}]*")


@functools.cache
def _fold_character(character: str) -> str:
    if character in "'’":
        return APOSTROPHE
    return character.lower() if unicodedata.category(character)[0] in "LMN" else WORD_START


def fold_piece(piece: str) -> str:
    """Return a piece in lower case, with ▁ for each punctuation mark. A token such as <pad> gives nothing.

    >>> fold_piece("▁It's,")
    "▁it's▁"
    """
    return "" if MARK.fullmatch(piece) else "".join(map(_fold_character, piece))


def fold_word(word: str) -> str:
    """Return the letters that the search reads for a written word.

    >>> fold_word("'Jack-o'-Lantern's,'")
    "▁jack▁o▁lantern's"
    """
    return _GAP.sub(WORD_START, fold_piece(f" {word} "))[:-1]


def letter_tokens(pieces: Sequence[str]) -> list[str]:
    """Return the tokens of a graph over the letters of a model's pieces."""
    letters = set("".join(map(fold_piece, pieces[1:]))) - {WORD_START, APOSTROPHE}
    return [BLANK, WORD_START, APOSTROPHE, *sorted(letters)]


class PieceTokenizer(Tokenizer):
    """The tokenizer of a model whose graphs are compiled over letters."""

    @cached_property
    def letters(self) -> Tokenizer:
        return Tokenizer(letter_tokens(self.tokens), NORMALIZER)


def fold_grammar(grammar: Grammar) -> Grammar:
    """Return a grammar whose words are spelt in pieces, with the words spelt in letters."""

    def fold(word: GrammarWord) -> GrammarWord:
        spellings = dict.fromkeys(tuple(fold_piece("".join(pieces))) for pieces in word.spellings)
        return word._replace(spellings=tuple(spellings))

    return Grammar([[arc._replace(word=fold(arc.word)) for arc in arcs] for arcs in grammar.arcs])
