"""The token set "pretrained": an open model's own word pieces, with capitals and punctuation.

lang_pretrained/ has the model's files but for its weights, extended by the corpus's new letters. Its written.json maps
each transcript to the text that the model learns to write for it. Its lexicon holds normalised words, for the word LM.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import regex

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.textfile import read_json
from asrkit.lang.directory import Lang, read_tokens
from asrkit.lang.lexicon.entries import Lexicon
from asrkit.lang.symbols import UNKNOWN, WORD_START
from asrkit.lang.text.normalization import Normalizer

PRETRAINED = "pretrained"
TOKENIZER_FILE = "tokenizer.json"
MODEL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *(TOKENIZER_FILE, "tokenizer_config.json", "special_tokens_map.json", "LICENSE"),
)
"""What transformers reads beside the weights. A model need not have them all."""
WRITTEN_FILE = "written.json"
_LETTER = regex.compile(r"[\p{L}\p{M}\p{N}']")
_MARK_BETWEEN_LETTERS = regex.compile(r"(?<=\w)\p{P}(?=\w)")


class PretrainedPieces:
    """A tokenizer.json of BPE pieces, in which ▁ begins a word."""

    def __init__(self, path: Path, new_letters: Sequence[str] = (), first_new_id: int = 0) -> None:
        """`new_letters` become pieces of their own, with the ids from `first_new_id` on. No other id changes."""
        from tokenizers import Tokenizer

        self.contents = read_json(path)
        try:
            self._vocab = self.contents["model"]["vocab"]
            if new_letters:  # the library numbers the added tokens anew, unless the vocabulary has them
                self._vocab.update({each["content"]: each["id"] for each in self.contents["added_tokens"]})
                self._vocab.update({letter: index for index, letter in enumerate(new_letters, first_new_id)})
            self._tokenizer = Tokenizer.from_str(json.dumps(self.contents))
        except Exception as error:  # the library raises plain exceptions
            raise AsrkitError(f"{path} is no tokenizer of BPE pieces ({error}). Restore it.") from None

    def _characters(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def missing_letters(self, texts: Iterable[str]) -> list[str]:
        """Return the letters and digits of `texts` that are no pieces."""
        characters = {character for text in texts for character in self._characters(text)}
        return sorted(filter(_LETTER.match, characters - self._vocab.keys()))

    def spell(self, word: str) -> tuple[str, ...]:
        """Return the pieces of a written word. A mark that is no piece is left out, or parts two words."""
        text = _MARK_BETWEEN_LETTERS.sub(
            lambda mark: mark[0] if mark[0] in self._vocab else " ", self._characters(word)
        )
        known = "".join(each for each in text if each in self._vocab or each == " ")
        return tuple(self._tokenizer.encode(known, add_special_tokens=False).tokens) if known.strip() else ()

    def lexicon(self, written_forms: Mapping[str, str]) -> Lexicon:
        """Return each word with the pieces of its written form. <UNK>, which is never written, is a word start."""
        spelt = {word: [pieces] for word, form in written_forms.items() if (pieces := self.spell(form))}
        return spelt | {UNKNOWN: [(WORD_START,)]}


@dataclass(frozen=True, repr=False, eq=False)
class WrittenWords(Normalizer):
    """In place of rules: each transcript's written words, as prepare.sh has stored them."""

    path: Path = Path()
    texts: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"WrittenWords({fingerprint(self.texts)})"

    def __call__(self, text: str) -> list[str]:
        if text and text not in self.texts:
            raise AsrkitError(f'{self.path} lacks the transcript "{text}". Run prepare.sh from stage 3.')
        return self.texts.get(text, "").split()


def load_written_lang(folder: Path) -> Lang:
    """Return the language that training sees: its words have their capitals and punctuation, as in "Yes,"."""
    tokens, _ = read_tokens(folder)
    texts = read_json(folder / WRITTEN_FILE)
    words = {word: word for text in texts.values() for word in text.split()}
    lexicon = PretrainedPieces(folder / TOKENIZER_FILE).lexicon(words)
    return Lang.create(tokens[1:], lexicon, None, WrittenWords(path=folder / WRITTEN_FILE, texts=texts))
