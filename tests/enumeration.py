"""Reference values by listing every path, in float64 and with autograd. Shares no code with asrkit."""

import itertools

import numpy as np
import torch


def log_sum(scores):
    scores = [score for score in scores if score > -np.inf]
    return torch.stack(scores).logsumexp(0) if scores else torch.tensor(-np.inf, dtype=torch.float64)


def acceptor_paths(arcs, frames):
    """Yield the arc indices of each path that takes `frames` frames. An arc is (source, destination, label)."""

    def extend(state, path):
        for index, (source, destination, label) in enumerate(arcs):
            if source == state and (label == -1) == (len(path) == frames):
                yield from [[*path, index]] if label == -1 else extend(destination, [*path, index])

    return extend(0, [])


def path_score(arcs, scores, x, path):
    return scores[path].sum() + sum(x[t, arcs[arc][2]] for t, arc in enumerate(path[:-1]))


def string_scores(x):
    """Return, for every token string, the log of the summed probability of the alignments that spell it."""
    frames, classes = x.shape
    alignments = list(itertools.product(range(classes), repeat=frames))
    scores = x.T.gather(0, torch.tensor(alignments, dtype=torch.long).reshape(len(alignments), frames)).sum(1)
    by_string = {}
    for index, alignment in enumerate(alignments):
        if scores[index] > -np.inf:
            by_string.setdefault(tuple(c for c, _ in itertools.groupby(alignment) if c), []).append(index)
    return {string: scores[indices].logsumexp(0) for string, indices in by_string.items()}


def bigram_score(bigram, string):
    return bigram[[0, *string], [*string, 0]].sum()


def backoff_score(lm, string):
    """Return the log of the sum over every route through a `TokenLm` that reads `string`."""

    def mass(state, rest):
        total = (
            np.exp(lm.backoff_weight[state]) * mass(lm.backoff[state], rest)
            if lm.backoff[state] >= 0
            else 0.0
        )
        for arc in np.flatnonzero((lm.source == state) & (lm.label == (rest[0] if rest else 0))):
            total += np.exp(lm.weight[arc]) * (mass(lm.target[arc], rest[1:]) if rest else 1)
        return total

    with np.errstate(divide="ignore"):
        return float(np.log(mass(0, tuple(string))))


def spellings_of(words, lexicon, silence):
    """Return the set of token strings of a transcript."""
    pause = [(), (silence,)] if silence else [()]
    slots = [pause, *(slot for word in words for slot in ([tuple(s) for s in lexicon[word]], pause))]
    return {sum(choice, ()) for choice in itertools.product(*slots)}


def mmi(x, allowed, lm_score, den_scale=1.0):
    """Return LF-MMI for the set of strings `allowed`."""
    weighted = {string: score + lm_score(string) for string, score in string_scores(x).items()}
    numerator = log_sum(score for string, score in weighted.items() if string in allowed)
    return den_scale * log_sum(weighted.values()) - numerator if numerator > -np.inf else -numerator


def gradients(values, leaves, factors=None):
    """Return the gradient of the weighted sum of the finite `values`."""
    total = sum(
        value * (1 if factors is None else factors[i]) for i, value in enumerate(values) if value.isfinite()
    )
    if not getattr(total, "requires_grad", False):
        return [torch.zeros_like(leaf) for leaf in leaves]
    found = torch.autograd.grad(total, leaves, allow_unused=True)
    return [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, found)]


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(value).detach().cpu().double() for value in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
