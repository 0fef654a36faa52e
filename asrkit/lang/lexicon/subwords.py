"""Lexicons that spell words in characters or in BPE pieces. Each word begins with the mark ▁."""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import sentencepiece

from asrkit.core.errors import AsrkitError
from asrkit.lang.lexicon.entries import Lexicon
from asrkit.lang.symbols import UNKNOWN, WORD_START

UNKNOWN_PIECE = "<unk>"


def _alphabet(counts: Counter[str]) -> set[str]:
    return {letter for word in counts if word != UNKNOWN for letter in word}


def _spellable(counts: Counter[str], more_words: Iterable[str]) -> list[str]:
    """Words with a letter that no transcript has could never be recognised."""
    alphabet = _alphabet(counts)
    return sorted(word for word in {*counts, *more_words} if word != UNKNOWN and alphabet.issuperset(word))


def character_lexicon(counts: Counter[str], more_words: Iterable[str]) -> tuple[list[str], Lexicon]:
    """Return the tokens and the lexicon, given the transcripts' word counts and further words."""
    lexicon: Lexicon = {word: [(WORD_START, *word)] for word in _spellable(counts, more_words)}
    lexicon[UNKNOWN] = [(WORD_START, UNKNOWN_PIECE)]
    return [UNKNOWN_PIECE, WORD_START, *sorted(_alphabet(counts) - {WORD_START})], lexicon


def _train_bpe(counts: Counter[str], pieces: int) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(word for word in sorted(counts) if word != UNKNOWN for _ in range(counts[word])),
        model_writer=model,
        model_type="bpe",
        vocab_size=pieces,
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
    fewest = len(_alphabet(counts) | {WORD_START}) + 2
    model = _train_bpe(counts, classes - 1 if classes >= fewest else 100_000)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    tokens = [processor.id_to_piece(piece) for piece in range(processor.get_piece_size())]
    if classes != len(tokens) + 1:
        raise AsrkitError(
            f"the training transcripts cannot give {classes} BPE tokens. "
            f"Choose from bpe_{fewest} to bpe_{len(tokens) + 1}."
        )
    words = _spellable(counts, more_words)
    lexicon: Lexicon = {
        word: [tuple(pieces)] for word, pieces in zip(words, processor.encode(words, out_type=str))
    }
    lexicon[UNKNOWN] = [(WORD_START, UNKNOWN_PIECE)]
    return tokens, lexicon, model


def join_pieces(pieces: Sequence[str]) -> list[str]:
    """Return the words that characters or BPE pieces spell.

    >>> join_pieces(["▁TH", "E", "▁", "<unk>", "▁C", "AT"])
    ['THE', '<UNK>', 'CAT']
    """
    return re.sub(UNKNOWN_PIECE, f" {UNKNOWN} ", "".join(pieces)).replace(WORD_START, " ").split()
