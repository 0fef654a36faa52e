"""The word pieces of asrkit's own neural LM. They ignore case, and can spell any word."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

import sentencepiece

BOUNDARY = 1
"""The piece that begins and ends each sentence."""
FEWEST_PIECES = 400
"""256 of them are bytes, as a fallback for rare characters."""
_CHARACTER_COVERAGE = 0.9995
"""The share of the text's characters that get a piece, and so need no byte fallback."""


def learn_pieces(counts: Mapping[str, int], num_pieces: int) -> bytes:
    """Return a sentencepiece model for words with these counts. A small text may give fewer pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{word.lower()}\t{count}" for word, count in counts.items()),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=num_pieces,
        hard_vocab_limit=False,
        character_coverage=_CHARACTER_COVERAGE,
        byte_fallback=True,
        normalization_rule_name="identity",
        split_by_unicode_script=False,
        bos_id=BOUNDARY,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()


class Pieces:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def spell(self, words: Sequence[str]) -> list[list[int]]:
        """Return the pieces of each word."""
        return [self._processor.encode(word.lower()) for word in words]
