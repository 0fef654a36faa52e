"""The word pieces of asrkit's own neural LM. They ignore case, and can spell any word."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

import sentencepiece

BOUNDARY = 1
"""The piece before a sentence and after it."""
FEWEST_PIECES = 400
"""There is one for each of the 256 bytes, in which rare letters are spelt."""
_COMMON_LETTERS = 0.9995
"""The share of the text's letters that have pieces of their own."""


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
        character_coverage=_COMMON_LETTERS,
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
