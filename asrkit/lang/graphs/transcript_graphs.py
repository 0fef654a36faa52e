"""L∘transcript, the numerator graph, compiled for each batch. It accepts every spelling of a transcript exactly once.

The same token string can arise twice, as when the last phone of one word's pronunciation is the first of the next
word's. Counting it twice would let the numerator exceed the denominator. So the graph is determinised, by the subset
construction over positions in the spellings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.kernels import kernel, subroutine
from asrkit.fsa.token_graphs import TokenGraphs


class Spellings(NamedTuple):
    """A lexicon as arrays. Word w starts at spelling `first_spelling[w]`, and spelling s at token `first_token[s]`."""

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
        parts = [self.token[:0]]
        for spelling in self.first_spelling[words]:
            parts.append(self.token[self.first_token[spelling] : self.first_token[spelling + 1]])
        return np.concatenate(parts)

    def graphs(self, transcripts: Sequence[np.ndarray]) -> TokenGraphs:
        """Return the graph of each array of word ids. Every arc leads to a later state."""
        words = np.concatenate([*transcripts, np.empty(0, np.int64)]).astype(np.int64)
        if len(words) and not 0 <= words.min() <= words.max() < len(self.first_spelling) - 1:
            raise ValueError("transcripts hold a word id that is not in the lexicon")
        first_word = np.cumsum([0, *map(len, transcripts)], dtype=np.int64)
        return TokenGraphs(*_compile(words, first_word, tuple(self)))


class _Positions(NamedTuple):
    """The positions of one transcript: the start, then for each word its optional silence and all of its spellings.

    Position p may be followed by `choices[follow[p, 0]:follow[p, 1]]`, where -1 is the end, or by p + 1
    if that range is empty.
    """

    label: np.ndarray
    follow: np.ndarray
    choices: np.ndarray


@subroutine
def _positions(words: np.ndarray, spellings: Any) -> _Positions:
    first_spelling, first_token, token, silence = spellings
    room = 2
    for word in words:
        room += 1 + first_token[first_spelling[word + 1]] - first_token[first_spelling[word]]
    label = np.zeros(room, np.int64)
    follow = np.zeros((room, 2), np.int64)
    choices = np.empty(room + 1, np.int64)
    word_ends = np.zeros(room, np.int64)  # the last positions of the word before; at first, the start
    num_positions = 1
    num_choices = 0
    num_ends = 1
    for index in range(len(words) + 1):
        is_end = index == len(words)
        num_variants = 1 if is_end else first_spelling[words[index] + 1] - first_spelling[words[index]]
        first_choice = num_choices
        if silence:
            pause = num_positions
            label[pause] = silence
            choices[num_choices] = pause
            num_positions += 1
            num_choices += 1
            follow[pause, 0] = num_choices
            follow[pause, 1] = num_choices + num_variants
        for position in word_ends[:num_ends]:
            follow[position, 0] = first_choice
            follow[position, 1] = num_choices + num_variants
        if is_end:
            choices[num_choices] = -1
            break

        num_ends = num_variants
        for variant in range(num_variants):
            spelling = first_spelling[words[index]] + variant
            choices[num_choices] = num_positions
            num_choices += 1
            for place in range(first_token[spelling], first_token[spelling + 1]):
                label[num_positions] = token[place]
                num_positions += 1
            word_ends[variant] = num_positions - 1
    return _Positions(label[:num_positions], follow, choices)


@subroutine
def _successors(members: list[int], first: int, last: int, positions: _Positions, keys: np.ndarray) -> int:
    """Return how many distinct successors the subset `members[first:last]` has, after sorting them into `keys`.

    A key is label · positions + position, so that equal labels are neighbours, or -1 for the end.
    """
    label, follow, choices = positions
    count = 0
    for index in range(first, last):
        position = members[index]
        inside_word = follow[position, 0] == follow[position, 1]
        for choice in range(follow[position, 0], follow[position, 1] + inside_word):
            successor = position + 1 if inside_word else choices[choice]
            key = -1 if successor < 0 else label[successor] * len(label) + successor
            place = count
            while place and keys[place - 1] > key:
                place -= 1
            if place == 0 or keys[place - 1] != key:
                for later in range(count, place, -1):
                    keys[later] = keys[later - 1]
                keys[place] = key
                count += 1
    return count


@subroutine
def _holds(
    members: list[int], first: int, last: int, keys: np.ndarray, start: int, stop: int, size: int
) -> bool:
    """Return whether `members[first:last]` are the positions of `keys[start:stop]`."""
    same = last - first == stop - start
    for offset in range(stop - start):
        same = same and members[first + offset] == keys[start + offset] % size
    return same


@kernel
def _compile(words: np.ndarray, first_word: np.ndarray, spellings: Any) -> Any:
    """Return the arrays of a `TokenGraphs`, whose states are the subsets of positions that a string can reach."""
    first_state = np.zeros(len(first_word), np.int64)
    first_arc = np.zeros(len(first_word), np.int64)
    labels = [0][:0]
    sources = [0][:0]
    targets = [0][:0]
    for row in range(len(first_word) - 1):
        positions = _positions(words[first_word[row] : first_word[row + 1]], spellings)
        size = len(positions.label)
        keys = np.empty(size + 1, np.int64)
        # Subset s has `members[first_member[s]:first_member[s + 1]]`. Subset 0 is the start.
        members = [0]
        first_member = [0, 1]
        state_of_subset = [0]
        # Subsets with the same lowest position form a linked list. Visiting the lists in order is topological.
        chain = np.full(size, -1)
        chain[0] = 0
        next_in_chain = [-1]

        for lowest in range(size):
            subset = chain[lowest]
            while subset >= 0:
                state_of_subset[subset] = len(labels) - first_state[row]
                labels.append(positions.label[lowest])
                count = _successors(members, first_member[subset], first_member[subset + 1], positions, keys)
                start = 0
                while start < count:  # one arc for each run of keys with the same label
                    stop = start + 1
                    while stop < count and keys[stop] // size == keys[start] // size:
                        stop += 1
                    is_end = keys[start] < 0
                    found = -1 if is_end else chain[keys[start] % size]
                    while found >= 0:
                        if _holds(
                            members, first_member[found], first_member[found + 1], keys, start, stop, size
                        ):
                            break
                        found = next_in_chain[found]
                    if found < 0 and not is_end:
                        found = len(state_of_subset)
                        for index in range(start, stop):
                            members.append(keys[index] % size)
                        first_member.append(len(members))
                        state_of_subset.append(0)
                        next_in_chain.append(chain[keys[start] % size])
                        chain[keys[start] % size] = found
                    sources.append(state_of_subset[subset])
                    targets.append(found)
                    start = stop
                subset = next_in_chain[subset]

        for arc in range(first_arc[row], len(targets)):
            if targets[arc] >= 0:
                targets[arc] = state_of_subset[targets[arc]]
        first_state[row + 1] = len(labels)
        first_arc[row + 1] = len(sources)
    return first_state, np.array(labels), first_arc, np.array(sources), np.array(targets)


@kernel
def _fewest_frames(
    first_state: np.ndarray, label: np.ndarray, first_arc: np.ndarray, source: np.ndarray, target: np.ndarray
) -> np.ndarray:
    never = 2**40
    to_end = np.full(len(first_state) - 1, never)
    to_state = np.full(len(label), never)
    for row in range(len(to_end)):
        offset = first_state[row]
        to_state[offset] = 0
        for arc in range(first_arc[row], first_arc[row + 1]):
            before = offset + source[arc]
            after = offset + target[arc]
            if target[arc] < 0:
                to_end[row] = min(to_end[row], to_state[before])
            else:
                frames = 2 if label[before] == label[after] else 1
                to_state[after] = min(to_state[after], to_state[before] + frames)
    return to_end


def fewest_frames(graphs: TokenGraphs) -> np.ndarray:
    """Return how many output frames each graph needs. Equal neighbours need a blank between them.

    >>> fewest_frames(Spellings.build([[[7, 7, 3]]], silence=0).graphs([np.array([0])]))
    array([4])
    """
    return _fewest_frames(*graphs)
