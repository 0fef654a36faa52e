"""The log probabilities of sentences under a causal LM.

The sentences of an n-best list share long prefixes, so they are laid out as one prefix tree. Each node is computed
once, and attends only to its ancestors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_NODES = 512
"""In one forward pass. Attention's time is quadratic in the nodes, and one node's logits may take 0.5 MB."""
Tokens = tuple[int, ...]


class PrefixTree(NamedTuple):
    token: list[int]
    parent: list[int]
    """-1 for a root. A parent comes before its children."""
    nodes_of: dict[Tokens, list[int]]
    """For each sequence, the node of each of its tokens but the last."""

    def layout(self) -> tuple[Tensor, Tensor]:
        """Return each node's depth, [nodes], and the attention mask, [nodes, nodes]: itself and its ancestors."""
        visible = np.eye(len(self.token), dtype=bool)
        for node, parent in enumerate(self.parent):
            if parent >= 0:
                visible[node] |= visible[parent]
        return torch.from_numpy(visible.sum(1) - 1), torch.from_numpy(visible)


def prefix_trees(sequences: Sequence[Tokens], most_nodes: int) -> Iterator[PrefixTree]:
    """Yield trees that together hold each sequence once. Only a tree of one sequence exceeds `most_nodes`.

    >>> [tree.token for tree in prefix_trees([(1, 5, 6, 1), (1, 5, 7, 1), (1, 8, 9, 1)], most_nodes=4)]
    [[1, 5, 6, 7], [1, 8, 9]]
    """
    tree = PrefixTree([], [], {})
    last: Tokens = ()
    for sequence in sorted(set(sequences)):
        inputs = sequence[:-1]
        shared = 0
        while shared < min(len(inputs), len(last) - 1) and inputs[shared] == last[shared]:
            shared += 1
        if tree.token and len(tree.token) + len(inputs) - shared > most_nodes:
            yield tree
            tree = PrefixTree([], [], {})
            shared = 0
        nodes = tree.nodes_of[last][:shared] if shared else []
        for token in inputs[shared:]:
            tree.parent.append(nodes[-1] if nodes else -1)
            nodes.append(len(tree.token))
            tree.token.append(token)
        tree.nodes_of[sequence] = nodes
        last = sequence
    if tree.token:
        yield tree


class CausalLm:
    """Set the attributes, and override `encode`, `logits` and `save`."""

    version: str
    """A fingerprint of the model."""
    context: int
    """The model's maximum length, in tokens. A longer sentence is scored in parts."""
    takes_trees = True
    """Whether `logits` accepts a tree that branches. If not, it gets one sequence at a time."""

    def encode(self, words: Sequence[str]) -> Tokens:
        """Return a sentence's tokens, preceded by a start token, which is not scored."""
        raise NotImplementedError

    def logits(self, tree: PrefixTree) -> Tensor:
        """Return the logits of the token after each node, [nodes, tokens]."""
        raise NotImplementedError

    def save(self, export: Path) -> None:
        """Write the model into an export's folder."""
        raise NotImplementedError

    @torch.inference_mode()
    def log_probs(self, sentences: Sequence[Sequence[str]]) -> np.ndarray:
        """Return the log probability of each sentence of words, [sentences]."""
        parts_of = [self._parts(self.encode(words)) for words in sentences]
        every_part = [part for parts in parts_of for part in parts]
        log_prob_of = {}
        for tree in prefix_trees(every_part, _MAX_NODES if self.takes_trees else 0):
            log_probs = self.logits(tree).float().log_softmax(1)
            nodes = [node for own_nodes in tree.nodes_of.values() for node in own_nodes]
            following = [token for part in tree.nodes_of for token in part[1:]]
            chosen = log_probs[nodes, following].cpu().split([len(part) - 1 for part in tree.nodes_of])
            for part, own in zip(tree.nodes_of, chosen):
                log_prob_of[part] = float(own.sum())
        return np.array([sum(log_prob_of[part] for part in parts) for parts in parts_of], np.float64)

    def _parts(self, tokens: Tokens) -> list[Tokens]:
        """Return sequences that fit the context. Each begins with the last token of the one before."""
        return [tokens[first : first + self.context + 1] for first in range(0, len(tokens) - 1, self.context)]
