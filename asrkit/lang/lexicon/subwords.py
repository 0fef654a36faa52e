"""Lexicons that spell words in characters or in BPE pieces. Each word begins with the mark ▁."""

from __future__ import annotations

import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import sentencepiece

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.lexicon.entries import Lexicon
from asrkit.lang.symbols import BLANK, UNKNOWN, WORD_START, is_disambiguation

UNKNOWN_PIECE = "<unk>"
_UNLIMITED_PIECES = 100_000
_BYTE_PIECES = re.compile(r"(?:<0x[0-9A-F]{2}>)+")
"""With byte fallback, sentencepiece spells an unknown letter in these."""


def alphabet(words: Iterable[str]) -> set[str]:
    """Return the letters of the transcripts' words. A word with any other letter could never be recognised."""
    return {letter for word in words if word != UNKNOWN for letter in word}


def _spellable(counts: Counter[str], more_words: Iterable[str]) -> list[str]:
    letters = alphabet(counts)
    words = {*counts, *more_words} - {UNKNOWN}
    return sorted(filter(letters.issuperset, words))


def character_lexicon(counts: Counter[str], more_words: Iterable[str]) -> tuple[list[str], Lexicon]:
    """Return the tokens and the lexicon, given the transcripts' word counts and further words."""
    lexicon: Lexicon = {word: [(WORD_START, *word)] for word in _spellable(counts, more_words)}
    lexicon[UNKNOWN] = [(WORD_START, UNKNOWN_PIECE)]
    letters = sorted(alphabet(counts) - {WORD_START})
    return [UNKNOWN_PIECE, WORD_START, *letters], lexicon


def _train_bpe(counts: Counter[str], num_pieces: int) -> bytes:
    """Return a sentencepiece model of at most `num_pieces`."""
    repeated = (itertools.repeat(word, counts[word]) for word in sorted(counts) if word != UNKNOWN)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=itertools.chain.from_iterable(repeated),
        model_writer=model,
        model_type="bpe",
        vocab_size=num_pieces,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        split_by_unicode_script=False,
        unk_piece=UNKNOWN_PIECE,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()


def bpe_lexicon(
    counts: Counter[str], more_words: Iterable[str], classes: int
) -> tuple[list[str], Lexicon, bytes]:
    """Return the tokens, the lexicon and the sentencepiece model. `classes` counts blank too."""
    fewest_classes = len(alphabet(counts) | {WORD_START}) + 2  # with blank and <unk>
    # If `classes` is too small, train without a limit, to find the largest possible size for the error message.
    model = _train_bpe(counts, classes - 1 if classes >= fewest_classes else _UNLIMITED_PIECES)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    tokens = [processor.id_to_piece(piece) for piece in range(processor.get_piece_size())]
    if classes != len(tokens) + 1:
        raise AsrkitError(
            f"the training transcripts cannot give {classes} BPE tokens. "
            f"Choose from bpe_{fewest_classes} to bpe_{len(tokens) + 1}."
        )

    words = _spellable(counts, more_words)
    spellings = processor.encode(words, out_type=str)
    lexicon: Lexicon = {word: [tuple(pieces)] for word, pieces in zip(words, spellings)}
    lexicon[UNKNOWN] = [(WORD_START, UNKNOWN_PIECE)]
    return tokens, lexicon, model


class BpeModel:
    """A user's sentencepiece model, of any type. Its pieces are the tokens, in its order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.content = path.read_bytes()
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(self.content)
        except RuntimeError:
            raise AsrkitError(f"{path} is not a sentencepiece model. Give the .model file.") from None
        self._pieces = [self._processor.id_to_piece(index) for index in range(len(self._processor))]
        self.tokens = self._pieces if self._pieces[0] == BLANK else [BLANK, *self._pieces]
        """icefall's models have blank as piece 0. In any other, token i + 1 is piece i."""
        unusable = [piece for piece in self.tokens[1:] if not _can_be_token(piece)]
        if unusable:
            raise AsrkitError(
                f"{path}: a lexicon cannot hold the pieces {some(map(repr, unusable))}. A piece must not span words "
                f"or look like #1, and only piece 0 may be {BLANK}. Train the model without them."
            )
        if not self._processor.normalize("a").startswith(WORD_START):
            raise AsrkitError(
                f"{path} does not begin every word with {WORD_START}. Train it with add_dummy_prefix, the default."
            )

    def require_token_set(self, *asked: str) -> str:
        """Return the name of the model's token set. Raise an error if `asked` has a BPE set of another size."""
        name = f"bpe_{len(self.tokens)}"
        if any(each.startswith("bpe_") and each != name for each in asked):
            raise AsrkitError(
                f"{self._path} gives {len(self.tokens)} tokens with blank. Give --tokens {name}."
            )
        return name

    @property
    def case(self) -> Literal["upper", "lower"]:
        """The case of most of the model's letters."""
        letters = "".join(piece for piece in self._pieces if not piece.startswith("<"))
        return "upper" if sum(map(str.isupper, letters)) > sum(map(str.islower, letters)) else "lower"

    def lexicon(self, counts: Counter[str], more_words: Iterable[str]) -> Lexicon:
        """Return the words as sentencepiece splits them. Words that need `<unk>` are left out."""
        words = _spellable(counts, more_words)
        unknown = self._processor.unk_id()
        lexicon: Lexicon = {}
        for word, ids in zip(words, self._processor.encode(words)):
            if ids and unknown not in ids:
                lexicon[word] = [tuple(self._pieces[index] for index in ids)]
        lacking = [word for word, _ in counts.most_common() if word not in lexicon and word != UNKNOWN]
        if 2 * sum(counts[word] for word in lacking) > counts.total():
            raise AsrkitError(
                f"{self._path} cannot spell most of the training transcripts, such as {some(lacking)}. Its letters "
                f"are {self.case} case: check the language, and the case in normalization.yaml."
            )
        mark = [WORD_START] if WORD_START in self._pieces else []
        return lexicon | {UNKNOWN: [(*mark, self._pieces[unknown])]}


def _can_be_token(piece: str) -> bool:
    is_one_field = piece.split() == [piece] and unicodedata.is_normalized("NFC", piece)
    spans_words = WORD_START in piece.lstrip(WORD_START)
    return is_one_field and not spans_words and piece != BLANK and not is_disambiguation(piece)


def _decode_bytes(pieces: re.Match[str]) -> str:
    return bytes.fromhex(pieces[0].replace("<0x", "").replace(">", "")).decode(errors="replace")


def join_pieces(pieces: Sequence[str]) -> list[str]:
    """Return the words that characters or BPE pieces spell.

    >>> join_pieces(["▁TH", "E", "▁", "<unk>", "▁C", "AT"])
    ['THE', '<UNK>', 'CAT']
    >>> join_pieces(["▁CAF", "<0xC3>", "<0x89>"])
    ['CAFÉ']
    """
    text = _BYTE_PIECES.sub(_decode_bytes, "".join(pieces)).replace(UNKNOWN_PIECE, f" {UNKNOWN} ")
    return text.replace(WORD_START, " ").split()
