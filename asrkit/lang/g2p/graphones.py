"""Dividing pronunciations among the letters of their words.

A graphone is one letter with the phones that it stands for, which may be none: TAX is T:t A:ae X:k+s, and
KNEE is K: N:n E:iy E:. Their probabilities are learnt by expectation-maximisation over all ways to divide
each entry (Bisani and Ney 2008), and each entry is then divided in its likeliest way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import inline, kernel

_ITERATIONS = 6
_FIRST_WEIGHT_OF_UNEVEN = 0.1
"""At the start, a graphone with no phone or several weighs this much against one with one phone."""
_COVERED = 0.99
"""The share of entries that a letter's most phones must suffice for. The rest are abbreviations."""


class Graphone(NamedTuple):
    letter: str
    phones: tuple[str, ...]


class _Entries(NamedTuple):
    """Entry e has the letters from `first_letter[e]` and the phones from `first_phone[e]`."""

    first_letter: np.ndarray
    letter: np.ndarray
    first_phone: np.ndarray
    run: np.ndarray
    """[phones + 1, most phones + 1]: the id of the run of that many phones from that one."""


@inline
def _edges(entries: Any, entry: int, ids: Any) -> np.ndarray:
    """Return [letters, phones + 1, most phones + 1]: the graphone of each letter, first phone and count, or -1.

    `ids` numbers the graphones by letter · 2³² + run, and grows.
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


@inline
def _from_the_end(edges: np.ndarray, probability: np.ndarray, summing: bool) -> np.ndarray:
    """Return [letters + 1, phones + 1]: the summed or best probability of what follows each place."""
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


@inline
def _add_expected_counts(edges: np.ndarray, probability: np.ndarray, expected: np.ndarray) -> None:
    letters, places, counts = edges.shape
    beta = _from_the_end(edges, probability, True)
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
    """Return how many phones each letter of each entry takes; -1 throughout an entry that cannot be divided."""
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
        best = _from_the_end(edges, probability, False)
        j = 0
        for i in range(len(edges) if best[0, 0] > 0 else 0):
            for count in range(edges.shape[2]):
                graphone = edges[i, j, count]
                if graphone >= 0 and probability[graphone] * best[i + 1, j + count] == best[i, j]:
                    taken[first_letter[entry] + i] = count
            j += taken[first_letter[entry] + i]
    return taken


def _as_arrays(entries: Sequence[tuple[str, Sequence[str]]]) -> _Entries:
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
    return _Entries(np.append(0, letter_counts.cumsum()), letter, np.append(0, phone_counts.cumsum()), run)


def divide(entries: Sequence[tuple[str, Sequence[str]]]) -> list[list[Graphone]]:
    """Return the graphones of each entry of letters and phones. One with too many phones gets none.

    >>> divide([("AX", "aks"), ("A", "a"), ("X", "ks")])[0]
    [Graphone(letter='A', phones=('a',)), Graphone(letter='X', phones=('k', 's'))]
    """
    taken = iter(_phones_of_letters(tuple(_as_arrays(entries))).tolist())
    shared: dict[Graphone, Graphone] = {}
    divided = []
    for letters, phones in entries:
        graphones = []
        first = 0
        for letter, count in zip(letters, taken):
            if count >= 0:
                graphone = Graphone(letter, tuple(phones[first : first + count]))
                graphones.append(shared.setdefault(graphone, graphone))
                first += count
        divided.append(graphones)
    return divided
