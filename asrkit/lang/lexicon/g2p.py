"""Grapheme-to-phoneme conversion (G2P) by a joint-sequence model (Bisani and Ney 2008).

A graphone is one letter with the phones that it stands for, which may be none: TAX is T:t A:ae X:k+s, and KNEE is
K: N:n E:iy E:. Training has two steps:

1. Expectation-maximisation over all alignments of letters to phones gives each graphone a probability.
2. Each entry of the lexicon is split by its best alignment, and an n-gram of graphones is estimated on the result.

A new word is pronounced by a beam search under that n-gram, one letter at a time. Words are read backwards, because
a suffix decides much of what comes before it. They are decomposed first (NFD), so that an accent is a letter of its
own, and a Hangul syllable is two or three.
"""

from __future__ import annotations

import unicodedata
import zipfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.kernels import inline, kernel, subroutine
from asrkit.core.mapped_arrays import save_compressed
from asrkit.lang.lexicon.entries import Lexicon, Spelling
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START
from asrkit.lang.text.normalization import MARK

# Aligning letters to phones.
_ITERATIONS = 6
_FIRST_WEIGHT_OF_UNEVEN = 0.1
"""The initial weight of a graphone with no phone or several. One with a single phone starts at 1."""
_COVERED = 0.99
"""The maximum number of phones per letter is enough for this share of the entries. The rest are abbreviations."""

# The beam search.
_MOST_ACTIVE = 24
_BEAM = 9.0
"""In natural-log units."""

G2P_FILE = "g2p.npz"
MOST_LETTERS = 80
"""Longer words are neither learnt from nor pronounced."""
_FORMAT_VERSION = 1
_ORDER = 6
"""On CMUdict, order 5 gets 1% more of the words wrong, and order 7 is no better."""


class Graphone(NamedTuple):
    letter: str
    phones: tuple[str, ...]


class _PackedLexicon(NamedTuple):
    """Entry e has the letters from `first_letter[e]` and the phones from `first_phone[e]`."""

    first_letter: np.ndarray
    letter: np.ndarray
    first_phone: np.ndarray
    run: np.ndarray
    """[phones + 1, most phones + 1]: `run[p, n]` is an id for the n phones that start at phone p."""


@subroutine
def _edges(entries: Any, entry: int, ids: Any) -> np.ndarray:
    """Return one entry's alignment lattice, [letters, phones + 1, most phones + 1].

    Element [i, j, n] is the graphone in which letter i takes n phones from phone j on, or -1 if no alignment has
    that. `ids` maps letter · 2³² + run to a graphone's id, and new graphones are added to it.
    """
    first_letter, letter, first_phone, run = entries
    letters = first_letter[entry + 1] - first_letter[entry]
    phones = first_phone[entry + 1] - first_phone[entry]
    most = run.shape[1] - 1
    edges = np.full((letters, phones + 1, most + 1), -1, np.int64)
    for i in range(letters):
        for j in range(min(phones, i * most) + 1):
            for count in range(min(most, phones - j) + 1):
                if phones - j - count <= (letters - i - 1) * most:
                    key = (letter[first_letter[entry] + i] << 32) + run[first_phone[entry] + j, count]
                    edges[i, j, count] = ids.setdefault(key, len(ids))
    return edges


@subroutine
def _backward(edges: np.ndarray, probability: np.ndarray, summing: bool) -> np.ndarray:
    """Return the backward probabilities of a lattice, [letters + 1, phones + 1], summed or maximised."""
    letters, places, counts = edges.shape
    beta = np.zeros((letters + 1, places))
    beta[letters, places - 1] = 1
    for i in range(letters - 1, -1, -1):
        for j in range(places):
            for count in range(counts):
                if edges[i, j, count] >= 0:
                    onward = probability[edges[i, j, count]] * beta[i + 1, j + count]
                    beta[i, j] = beta[i, j] + onward if summing else max(beta[i, j], onward)
    return beta


@subroutine
def _add_expected_counts(edges: np.ndarray, probability: np.ndarray, expected: np.ndarray) -> None:
    letters, places, counts = edges.shape
    beta = _backward(edges, probability, True)
    if beta[0, 0] == 0:
        return
    alpha = np.zeros_like(beta)
    alpha[0, 0] = 1
    for i in range(letters):
        for j in range(places):
            for count in range(counts):
                graphone = edges[i, j, count]
                if graphone >= 0:
                    arriving = alpha[i, j] * probability[graphone]
                    alpha[i + 1, j + count] += arriving
                    expected[graphone] += arriving * beta[i + 1, j + count] / beta[0, 0]


@kernel
def _phones_of_letters(entries: Any) -> np.ndarray:
    """Run EM, and return how many phones each letter takes, [all letters]; -1 in an entry that has no alignment."""
    first_letter = entries[0]
    num_entries = len(first_letter) - 1
    ids = {0: 0}
    ids.clear()
    phone_counts = [0][:0]
    for entry in range(num_entries):
        edges = _edges(entries, entry, ids)
        for index, graphone in enumerate(edges.ravel()):
            if graphone == len(phone_counts):
                phone_counts.append(index % edges.shape[2])
    probability = np.where(np.array(phone_counts) == 1, 1.0, _FIRST_WEIGHT_OF_UNEVEN)

    for _ in range(_ITERATIONS):
        expected = np.zeros(len(ids))
        for entry in range(num_entries):
            _add_expected_counts(_edges(entries, entry, ids), probability, expected)
        probability = expected / expected.sum()

    taken = np.full(first_letter[-1], -1)
    for entry in range(num_entries):
        edges = _edges(entries, entry, ids)
        best = _backward(edges, probability, False)
        j = 0
        for i in range(len(edges) if best[0, 0] > 0 else 0):
            for count in range(edges.shape[2]):
                graphone = edges[i, j, count]
                if graphone >= 0 and probability[graphone] * best[i + 1, j + count] == best[i, j]:
                    taken[first_letter[entry] + i] = count
            j += taken[first_letter[entry] + i]
    return taken


def _as_arrays(entries: Sequence[tuple[str, Sequence[str]]]) -> _PackedLexicon:
    letter_counts = np.array([len(letters) for letters, _ in entries])
    phone_counts = np.array([len(phones) for _, phones in entries])
    most = max(2, int(np.ceil(np.quantile(phone_counts / letter_counts, _COVERED))))

    _, phone = np.unique([phone for _, phones in entries for phone in phones], return_inverse=True)
    padded = np.append(phone, np.zeros(most, np.int64))
    run = np.zeros((len(phone) + 1, most + 1), np.int64)
    for count in range(1, most + 1):
        longer = run[:, count - 1] * (phone.max() + 1) + padded[count - 1 :][: len(run)]
        run[:, count] = run.max() + 1 + np.unique(longer, return_inverse=True)[1]

    letter = np.array([ord(letter) for letters, _ in entries for letter in letters])
    return _PackedLexicon(
        np.append(0, letter_counts.cumsum()), letter, np.append(0, phone_counts.cumsum()), run
    )


def align_graphones(entries: Sequence[tuple[str, Sequence[str]]]) -> list[list[Graphone]]:
    """Return the graphones of each entry of letters and phones. An entry with too many phones gets none.

    >>> align_graphones([("AX", "aks"), ("A", "a"), ("X", "ks")])[0]
    [Graphone(letter='A', phones=('a',)), Graphone(letter='X', phones=('k', 's'))]
    """
    taken = iter(_phones_of_letters(tuple(_as_arrays(entries))).tolist())
    shared: dict[Graphone, Graphone] = {}
    aligned = []
    for letters, phones in entries:
        graphones = []
        first = 0
        for letter, count in zip(letters, taken):
            if count >= 0:
                graphone = Graphone(letter, tuple(phones[first : first + count]))
                graphones.append(shared.setdefault(graphone, graphone))
                first += count
        aligned.append(graphones)
    return aligned


class _GraphoneTrie(NamedTuple):
    """An `NgramLm` as the kernel reads it. The arrays are [nodes]."""

    first_child: np.ndarray
    """[nodes + 1]"""
    graphone: np.ndarray
    log_prob: np.ndarray
    backoff: np.ndarray
    suffix: np.ndarray
    start: int
    """The node of the start of a word."""
    end: int
    """The id of `</s>`, which ends a word."""

    @classmethod
    def of(cls, lm: NgramLm) -> _GraphoneTrie:
        first_child = lm.first_child(np.arange(len(lm.key) + 1))
        _, graphone = lm.split_keys(slice(None))
        start = lm.ids[SENTENCE_START] + 1
        return cls(first_child, graphone, lm.log_prob, lm.backoff, lm.suffix, start, lm.ids[SENTENCE_END])


@inline
def _score_graphones(
    trie: Any, node: int, first: int, last: int, log_probs: np.ndarray, nodes: np.ndarray
) -> None:
    """Fill `log_probs` and `nodes` with the score and next node of the graphones `first` up to `last`, after `node`."""
    nodes[: last - first] = -1
    backed_off = 0.0
    while True:
        first_child = trie.first_child[node]
        last_child = trie.first_child[node + 1]
        child = first_child + np.searchsorted(trie.graphone[first_child:last_child], first)
        while child < last_child and trie.graphone[child] < last:
            offset = trie.graphone[child] - first
            if nodes[offset] < 0:
                nodes[offset] = child
                log_probs[offset] = backed_off + trie.log_prob[child]
            child += 1
        if node == 0:
            return
        backed_off += trie.backoff[node]
        node = trie.suffix[node]


@inline
def _find_slot(scores: np.ndarray, states: np.ndarray, size: int, score: float, state: int) -> int:
    """Return the slot that a new hypothesis takes in a beam of `size`, or -1. Only the best of each state is kept."""
    worst = 0
    for place in range(size):
        if states[place] == state:
            return place if score > scores[place] else -1
        if scores[place] < scores[worst]:
            worst = place
    if size < len(scores):
        return size
    return worst if score > scores[worst] else -1


@kernel
def _best_graphones(
    trie: _GraphoneTrie, first: np.ndarray, last: np.ndarray, is_silent: np.ndarray
) -> np.ndarray:
    """Return each letter's best graphone, [letters]. Letter i's candidates are from `first[i]` up to `last[i]`.

    The result has at least one phone, unless the search found no such path.
    """
    steps = len(first) + 1
    # A state is 2 · node + whether the path has a phone.
    states = np.empty((steps + 1, _MOST_ACTIVE), np.int64)
    scores = np.empty((steps + 1, _MOST_ACTIVE))
    came_from = np.empty((steps + 1, _MOST_ACTIVE), np.int64)
    read = np.empty((steps + 1, _MOST_ACTIVE), np.int64)
    log_probs = np.empty(len(is_silent))
    nodes = np.empty(len(is_silent), np.int64)
    states[0, 0] = 2 * trie.start
    scores[0, 0] = 0
    size = 1

    for step in range(steps):
        is_end = step == steps - 1
        lowest = trie.end if is_end else first[step]
        highest = trie.end + 1 if is_end else last[step]
        next_size = 0
        best = -np.inf
        for hypothesis in np.argsort(-scores[step, :size]):
            node, has_phone = divmod(states[step, hypothesis], 2)
            _score_graphones(trie, node, lowest, highest, log_probs, nodes)
            for offset in range(highest - lowest):
                score = scores[step, hypothesis] + log_probs[offset]
                if is_end:
                    score -= 0 if has_phone else 1000
                    state = 0
                else:
                    state = 2 * nodes[offset] + (has_phone or not is_silent[lowest + offset])
                if score < best - _BEAM:
                    continue
                best = max(best, score)
                place = _find_slot(scores[step + 1], states[step + 1], next_size, score, state)
                if place >= 0:
                    states[step + 1, place] = state
                    scores[step + 1, place] = score
                    came_from[step + 1, place] = hypothesis
                    read[step + 1, place] = lowest + offset
                    next_size = max(next_size, place + 1)
        size = next_size

    graphones = np.empty(steps - 1, np.int64)
    hypothesis = came_from[steps, 0]
    for step in range(steps - 1, 0, -1):
        graphones[step - 1] = read[step, hypothesis]
        hypothesis = came_from[step, hypothesis]
    return graphones


def _letters(word: str) -> str:
    return unicodedata.normalize("NFD", word)[::-1]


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
            if not MARK.fullmatch(word) and len(word) <= MOST_LETTERS
            for spelling in spellings
        ]
        aligned = [graphones for graphones in align_graphones(entries) if graphones] if entries else []
        if not aligned:
            raise AsrkitError("the lexicon has no word to learn pronunciations from. Give --g2p false.")
        graphones = sorted({graphone for entry in aligned for graphone in entry})
        ids = {graphone: index for index, graphone in enumerate(graphones)}
        sentences = ([ids[graphone] for graphone in entry] for entry in aligned)
        lm = kneser_ney.estimate(sentences, _vocabulary(graphones)[:-2], _ORDER)
        # Round the weights as `save` does, so that a loaded model gives the same pronunciations.
        return cls(
            graphones, _rounded_lm(graphones, np.array(lm.first_node), lm.key, lm.log_prob, lm.backoff)
        )

    @cached_property
    def _trie(self) -> _GraphoneTrie:
        return _GraphoneTrie.of(self._lm)

    def __call__(self, word: str) -> Spelling:
        """Return the phones of a normalised word; none for a mark such as [NOISE], or for an unknown letter.

        An accent that the lexicon lacks is ignored.

        >>> G2p.train({"AB": [("a", "b")], "AX": [("a", "k", "s")], "XA": [("k", "s", "a")]})("BÄX")
        ('b', 'a', 'k', 's')
        """
        known = self._range_of
        letters = [
            letter for letter in _letters(word) if letter in known or not unicodedata.combining(letter)
        ]
        if (
            not letters
            or len(word) > MOST_LETTERS
            or MARK.fullmatch(word)
            or not known.keys() >= set(letters)
        ):
            return ()
        first, last = np.array([known[letter] for letter in letters]).T.copy()
        best = _best_graphones(self._trie, first, last, self._is_silent)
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
                lm = _rounded_lm(graphones, stored["first_node"], key, stored["log_prob"], stored["backoff"])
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


def _rounded_lm(
    graphones: Sequence[Graphone],
    first_node: np.ndarray,
    key: np.ndarray,
    log_prob: np.ndarray,
    backoff: np.ndarray,
) -> NgramLm:
    """Return the model with its weights rounded to float16. Check the arrays, since the search does not."""
    vocabulary = _vocabulary(graphones)
    length = np.searchsorted(first_node, np.arange(len(key)), side="right") - 1
    parent = key[1:] // len(vocabulary)
    is_valid = (
        list(graphones) == sorted(graphones)
        and key.shape == log_prob.shape == backoff.shape == (first_node[-1],)
        and first_node[:3].tolist() == [0, 1, len(vocabulary) + 1]
        and (np.diff(key) > 0).all()
        and parent.max() < len(key)
        and (length[parent] == length[1:] - 1).all()
        and np.isfinite(np.delete(log_prob, len(graphones) + 1)).all()  # all but <s>
        and np.isfinite(backoff).all()
    )
    if not is_valid:
        raise ValueError("the arrays are not an n-gram model of these graphones")
    log_prob, backoff = (weights.astype(np.float16).astype(np.float32) for weights in (log_prob, backoff))
    return NgramLm(vocabulary, key, log_prob, backoff, first_node.tolist())
