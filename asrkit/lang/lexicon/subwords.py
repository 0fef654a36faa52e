"""Lexicons that spell words in characters or in BPE pieces. Each word begins with the mark ▁."""

from __future__ import annotations

import io
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import sentencepiece

from asrkit.core.errors import AsrkitError
from asrkit.lang.lexicon.entries import Lexicon
from asrkit.lang.symbols import UNKNOWN, WORD_START

UNKNOWN_PIECE = "<unk>"
_UNLIMITED_PIECES = 100_000


def alphabet(words: Iterable[str]) -> set[str]:
    """Return the letters of the transcripts' words. A word with any other could never be recognised."""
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
    # If too few are asked for, a model without a limit finds the most that there can be, for the message.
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


def join_pieces(pieces: Sequence[str]) -> list[str]:
    """Return the words that characters or BPE pieces spell.

    >>> join_pieces(["▁TH", "E", "▁", "<unk>", "▁C", "AT"])
    ['THE', '<UNK>', 'CAT']
    """
    text = "".join(pieces).replace(UNKNOWN_PIECE, f" {UNKNOWN} ")
    return text.replace(WORD_START, " ").split()
