"""A joint-sequence model: an n-gram over the graphones of a lexicon's entries.

Words are read from their end, where suffixes decide much of what comes before. They are decomposed first, so that
an accent is a letter of its own, and a Hangul syllable two or three.
"""

from __future__ import annotations

import unicodedata
import zipfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.mapped_arrays import save_compressed
from asrkit.lang.g2p.graphones import Graphone, divide
from asrkit.lang.g2p.search import Trie, best_graphones
from asrkit.lang.lexicon.entries import Lexicon, Spelling
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START

G2P_FILE = "g2p.npz"
MOST_LETTERS = 80
"""Longer words are neither learnt from nor pronounced."""
_FORMAT_VERSION = 1
_ORDER = 6
"""On CMUdict, 5 gets one word in a hundred more wrong, and 7 is no better."""


def _letters(word: str) -> str:
    return unicodedata.normalize("NFD", word)[::-1]


def _is_mark(word: str) -> bool:
    """Return whether it is such as `<UNK>` or `[NOISE]`, whose letters are not said."""
    return word[0] + word[-1] in ("<>", "[]")


def _vocabulary(graphones: Sequence[Graphone]) -> list[str]:
    return [*map(str, range(len(graphones))), SENTENCE_START, SENTENCE_END]


class G2p:
    def __init__(self, graphones: Sequence[Graphone], lm: NgramLm) -> None:
        """`graphones` are sorted, with their phones in reverse, and are the words of `lm`."""
        self._graphones = graphones
        self._lm = lm
        self._is_silent = np.array([not graphone.phones for graphone in graphones])
        self._range_of: dict[str, tuple[int, int]] = {}
        for index, graphone in enumerate(graphones):
            first, _ = self._range_of.get(graphone.letter, (index, index))
            self._range_of[graphone.letter] = (first, index + 1)

    @classmethod
    def train(cls, lexicon: Lexicon) -> G2p:
        entries = [
            (_letters(word), spelling[::-1])
            for word, spellings in sorted(lexicon.items())
            if not _is_mark(word) and len(word) <= MOST_LETTERS
            for spelling in spellings
        ]
        divided = [graphones for graphones in divide(entries) if graphones] if entries else []
        if not divided:
            raise AsrkitError("the lexicon has no word to learn pronunciations from. Give --g2p false.")
        graphones = sorted({graphone for entry in divided for graphone in entry})
        ids = {graphone: index for index, graphone in enumerate(graphones)}
        sentences = ([ids[graphone] for graphone in entry] for entry in divided)
        lm = kneser_ney.estimate(sentences, _vocabulary(graphones)[:-2], _ORDER)
        # A model gives the same words before it is stored as after.
        return cls(graphones, _stored_lm(graphones, np.array(lm.first_node), lm.key, lm.log_prob, lm.backoff))

    @cached_property
    def _trie(self) -> Trie:
        return Trie.of(self._lm)

    def __call__(self, word: str) -> Spelling:
        """Return the phones of a normalised word; none if it has a letter that the lexicon lacks.

        An accent that the lexicon lacks is passed over.

        >>> G2p.train({"AB": [("a", "b")], "AX": [("a", "k", "s")], "XA": [("k", "s", "a")]})("BÄX")
        ('b', 'a', 'k', 's')
        """
        known = self._range_of
        letters = [
            letter for letter in _letters(word) if letter in known or not unicodedata.combining(letter)
        ]
        if not letters or len(word) > MOST_LETTERS or _is_mark(word) or not known.keys() >= set(letters):
            return ()
        first, last = np.array([known[letter] for letter in letters]).T.copy()
        best = best_graphones(self._trie, first, last, self._is_silent)
        backwards = [phone for index in best.tolist() for phone in self._graphones[index].phones]
        return tuple(reversed(backwards))

    def save(self, path: Path) -> None:
        lm = self._lm
        arrays = {
            "format_version": _FORMAT_VERSION,
            "letters": [ord(graphone.letter) for graphone in self._graphones],
            "phones": [" ".join(graphone.phones) for graphone in self._graphones],
            "first_node": lm.first_node,
            "key_steps": np.diff(lm.key),
            "log_prob": lm.log_prob.astype(np.float16),
            "backoff": lm.backoff.astype(np.float16),
        }
        save_compressed(path, arrays)

    @classmethod
    def load(cls, path: Path) -> G2p:
        try:
            with np.load(path, allow_pickle=False) as stored:
                if stored["format_version"] > _FORMAT_VERSION:
                    raise AsrkitError(f"{path} was written by a newer asrkit. Upgrade, or prepare again.")
                pairs = zip(stored["letters"].tolist(), stored["phones"].tolist(), strict=True)
                graphones = [Graphone(chr(letter), tuple(phones.split())) for letter, phones in pairs]
                key = np.append(-1, stored["key_steps"]).cumsum(dtype=np.int64)
                lm = _stored_lm(graphones, stored["first_node"], key, stored["log_prob"], stored["backoff"])
        except (
            ValueError,
            KeyError,
            TypeError,
            IndexError,
            AttributeError,
            EOFError,
            zipfile.BadZipFile,
            zlib.error,
        ):
            raise AsrkitError(f"{path} is damaged. Restore it, or delete it and run prepare.sh.") from None
        return cls(graphones, lm)


def _stored_lm(
    graphones: Sequence[Graphone],
    first_node: np.ndarray,
    key: np.ndarray,
    log_prob: np.ndarray,
    backoff: np.ndarray,
) -> NgramLm:
    """Return the model with weights of 16 bits, after checking all that the search takes on trust."""
    vocabulary = _vocabulary(graphones)
    length = np.searchsorted(first_node, np.arange(len(key)), side="right") - 1
    parent = key[1:] // len(vocabulary)
    sound = (
        list(graphones) == sorted(graphones)
        and key.shape == log_prob.shape == backoff.shape == (first_node[-1],)
        and first_node[:3].tolist() == [0, 1, len(vocabulary) + 1]
        and (np.diff(key) > 0).all()
        and parent.max() < len(key)
        and (length[parent] == length[1:] - 1).all()
        and np.isfinite(np.delete(log_prob, len(graphones) + 1)).all()  # all but <s>
        and np.isfinite(backoff).all()
    )
    if not sound:
        raise ValueError("the arrays are no n-gram of these graphones")
    log_prob, backoff = (weights.astype(np.float16).astype(np.float32) for weights in (log_prob, backoff))
    return NgramLm(vocabulary, key, log_prob, backoff, first_node.tolist())
