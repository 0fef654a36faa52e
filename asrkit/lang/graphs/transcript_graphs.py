"""L∘w, compiled for each batch: every token string that spells a transcript, each exactly once.

A string can arise twice, as when the last phone of one word's variant is the first of the next
word's. Counting it twice would let the numerator exceed the denominator, so the graph is
determinised by the subset construction over positions in the spellings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import inline, kernel
from asrkit.fsa.token_graphs import TokenGraphs


class Spellings(NamedTuple):
    """A lexicon as arrays: word w has the spellings from `first_spelling[w]`, each from `first_token`."""

    first_spelling: np.ndarray
    first_token: np.ndarray
    token: np.ndarray
    silence: int
    """The token that may stand before, between and after words, or 0."""

    @classmethod
    def build(cls, by_word: Sequence[Sequence[Sequence[int]]], silence: int) -> Spellings:
        spellings = [spelling for word in by_word for spelling in word]
        if not all(len(spelling) for spelling in spellings):
            raise ValueError("by_word holds a spelling without tokens")
        return cls(
            np.cumsum([0, *map(len, by_word)], dtype=np.int64),
            np.cumsum([0, *map(len, spellings)], dtype=np.int64),
            np.array([token for spelling in spellings for token in spelling], np.int64),
            silence,
        )

    def first(self, words: np.ndarray) -> np.ndarray:
        """Return the tokens of each word's first spelling, end to end."""
        bounds = ((self.first_token[at], self.first_token[at + 1]) for at in self.first_spelling[words])
        return np.concatenate([self.token[:0], *(self.token[start:stop] for start, stop in bounds)])

    def graphs(self, transcripts: Sequence[np.ndarray]) -> TokenGraphs:
        """Return the graph of each array of word ids. Every arc leads to a later state."""
        words = np.concatenate([*transcripts, np.empty(0, np.int64)]).astype(np.int64)
        if len(words) and not 0 <= words.min() <= words.max() < len(self.first_spelling) - 1:
            raise ValueError("transcripts hold a word id that is not in the lexicon")
        return TokenGraphs(
            *_compile(words, np.cumsum([0, *map(len, transcripts)], dtype=np.int64), tuple(self))
        )


@inline
def _positions(words: Any, spellings: Any) -> Any:
    """Lay out the start, then for each word its optional silence and all of its spellings.

    Position p may be followed by `choices[follow[p, 0]:follow[p, 1]]`, where -1 is the end, or by p + 1
    if that range is empty.
    """
    first_spelling, first_token, token, silence = spellings
    size = 2
    for word in words:
        size += 1 + first_token[first_spelling[word + 1]] - first_token[first_spelling[word]]
    label, follow = np.zeros(size, np.int64), np.zeros((size, 2), np.int64)
    choices, word_ends = np.empty(size + 1, np.int64), np.zeros(size, np.int64)
    used, chosen, ends = 1, 0, 1
    for i in range(len(words) + 1):
        first, pause = chosen, used
        if silence:
            label[pause], choices[chosen] = silence, pause
            used, chosen = used + 1, chosen + 1
        variants = first_spelling[words[i] + 1] - first_spelling[words[i]] if i < len(words) else 1
        for p in word_ends[:ends]:
            follow[p, 0], follow[p, 1] = first, chosen + variants
        if silence:
            follow[pause, 0], follow[pause, 1] = chosen, chosen + variants
        if i == len(words):
            choices[chosen] = -1
            break
        ends = 0
        for spelling in range(first_spelling[words[i]], first_spelling[words[i] + 1]):
            choices[chosen] = used
            for at in range(first_token[spelling], first_token[spelling + 1]):
                label[used] = token[at]
                used += 1
            word_ends[ends] = used - 1
            chosen, ends = chosen + 1, ends + 1
    return label[:used], follow, choices


@inline
def _successors(members: Any, first: int, last: int, label: Any, follow: Any, choices: Any, out: Any) -> int:
    """Write the distinct successors of a subset to `out` in order, as label·positions + position, or -1."""
    count = 0
    for i in range(first, last):
        p = members[i]
        inside_word = follow[p, 0] == follow[p, 1]
        for choice in range(follow[p, 0], follow[p, 1] + inside_word):
            q = p + 1 if inside_word else choices[choice]
            key = -1 if q < 0 else label[q] * len(label) + q
            at = count
            while at and out[at - 1] > key:
                at -= 1
            if at == 0 or out[at - 1] != key:
                for j in range(count, at, -1):
                    out[j] = out[j - 1]
                out[at] = key
                count += 1
    return count


@kernel
def _compile(words: Any, first_word: Any, spellings: Any) -> Any:
    first_state, first_arc = np.zeros(len(first_word), np.int64), np.zeros(len(first_word), np.int64)
    labels, sources, targets = [0][:0], [0][:0], [0][:0]
    for row in range(len(first_word) - 1):
        label, follow, choices = _positions(words[first_word[row] : first_word[row + 1]], spellings)
        size = len(label)
        # Subsets are chained by their lowest position and visited in its order, which is topological.
        members, first_member, next_subset, number = [0], [0, 1], [-1], [0]
        chain, keys = np.full(size, -1), np.empty(size + 1, np.int64)
        chain[0] = 0
        for lowest in range(size):
            subset = chain[lowest]
            while subset >= 0:
                number[subset] = len(labels) - first_state[row]
                labels.append(label[lowest])
                count = _successors(
                    members, first_member[subset], first_member[subset + 1], label, follow, choices, keys
                )
                start = 0
                while start < count:
                    stop = start + 1
                    while stop < count and keys[stop] // size == keys[start] // size:
                        stop += 1
                    found = -1 if keys[start] < 0 else chain[keys[start] % size]
                    while found >= 0:
                        same = first_member[found + 1] - first_member[found] == stop - start
                        for i in range(stop - start):
                            same = same and members[first_member[found] + i] == keys[start + i] % size
                        if same:
                            break
                        found = next_subset[found]
                    if found < 0 and keys[start] >= 0:
                        found = len(number)
                        for i in range(start, stop):
                            members.append(keys[i] % size)
                        first_member.append(len(members))
                        number.append(0)
                        next_subset.append(chain[keys[start] % size])
                        chain[keys[start] % size] = found
                    sources.append(number[subset])
                    targets.append(found)
                    start = stop
                subset = next_subset[subset]
        for arc in range(first_arc[row], len(targets)):
            if targets[arc] >= 0:
                targets[arc] = number[targets[arc]]
        first_state[row + 1], first_arc[row + 1] = len(labels), len(sources)
    return first_state, np.array(labels), first_arc, np.array(sources), np.array(targets)


@kernel
def _fewest_frames(first_state: Any, label: Any, first_arc: Any, source: Any, target: Any) -> Any:
    never = 2**40
    result, frames = np.full(len(first_state) - 1, never), np.full(len(label), never)
    for row in range(len(result)):
        offset = first_state[row]
        frames[offset] = 0
        for arc in range(first_arc[row], first_arc[row + 1]):
            p, q = offset + source[arc], offset + target[arc]
            if target[arc] < 0:
                result[row] = min(result[row], frames[p])
            else:
                frames[q] = min(frames[q], frames[p] + 1 + (label[p] == label[q]))
    return result


def fewest_frames(graphs: TokenGraphs) -> np.ndarray:
    """Return how many output frames each graph needs. Equal neighbours need a blank between them.

    >>> fewest_frames(Spellings.build([[[7, 7, 3]]], silence=0).graphs([np.array([0])]))
    array([4])
    """
    return _fewest_frames(*graphs)
