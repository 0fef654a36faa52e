"""A JSGF grammar as an acceptor: Thompson's construction, and then the removal of its epsilon arcs."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, suggestion
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar, GrammarWord
from asrkit.lang.grammars.jsgf_syntax import MOST_DEPTH, Node, Rule, parse_jsgf
from asrkit.lang.grammars.listing import Listing
from asrkit.lang.grammars.spoken_forms import spoken_words
from asrkit.lang.lexicon.speller import Speller

_MOST_STEPS = 1_000_000
"""Bounds the time and the memory: a step makes or follows one arc."""
_NODES_A_LEVEL = 4


class _Empty(NamedTuple):
    """An epsilon arc, or a path of them."""

    cost: float
    target: int
    rule: str = ""
    tags: tuple[str, ...] = ()


class _Builder:
    def __init__(self, name: str, rules: Mapping[str, Rule], speller: Speller) -> None:
        self._name = name
        self._rules = rules
        self._speller = speller
        self._empties: list[list[_Empty]] = [[], []]
        self._word_arcs: list[list[tuple[GrammarWord, int]]] = [[], []]
        self._open_rules: dict[str, tuple[int, int]] = {}
        """The first and last state of each rule that is being expanded."""
        self._steps = 0
        self._spoken = functools.cache(self._spoken_words)
        self._closure = functools.cache(self._cheapest_empty_paths)

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise AsrkitError(
                f"{self._name}: written out, the grammar has over {_MOST_STEPS:,} parts. Use its large rules in "
                "fewer places, or repeat them with + or *."
            )

    def _new_state(self) -> int:
        self._step()
        self._empties.append([])
        self._word_arcs.append([])
        return len(self._empties) - 1

    def _entered(self, source: int, cost: float = 0.0, rule: str = "") -> int:
        """Return a new state, which an epsilon arc from `source` leads to."""
        state = self._new_state()
        self._empties[source].append(_Empty(cost, state, rule))
        return state

    def _spoken_words(self, node: Node) -> list[GrammarWord]:
        return spoken_words(node.text, self._speller, f"{self._name}:{node.line}", "Write it as it sounds.")

    def add_public(self, name: str) -> None:
        line = self._rules[name].body.line
        self._expand(Node("rule", line, name), self._entered(START, rule=name), END, 0)

    def _expand(self, node: Node, first: int, last: int, depth: int) -> None:
        """Add the node's paths from `first` to `last`."""
        self._step()
        if depth > _NODES_A_LEVEL * MOST_DEPTH:
            raise AsrkitError(
                f"{self._name}:{node.line}: rules are nested over {MOST_DEPTH} deep. Flatten the grammar."
            )
        depth += 1
        if node.kind == "words":
            *leading, final = self._spoken(node)
            for word in leading:
                state = self._new_state()
                self._word_arcs[first].append((word, state))
                first = state
            self._word_arcs[first].append((final, last))
        elif node.kind == "rule":
            self._expand_rule(node, first, last, depth)
        elif node.kind == "sequence":
            states = [first, *(self._new_state() for _ in node.parts[1:]), last]
            for part, before, after in zip(node.parts, states, states[1:]):
                self._expand(part, before, after, depth)
        elif node.kind == "choice":
            heaviest = max(node.weights)
            for part, weight in zip(node.parts, node.weights):
                if weight:
                    before = self._entered(first, math.log(heaviest / weight)) if weight < heaviest else first
                    self._expand(part, before, last, depth)
        elif node.kind == "optional":
            self._empties[first].append(_Empty(0.0, last))
            self._expand(node.parts[0], first, last, depth)
        else:
            before = self._entered(first)
            after = self._new_state()
            self._expand(node.parts[0], before, after, depth)
            self._empties[after].append(_Empty(0.0, last, tags=(node.text,) if node.kind == "tag" else ()))
            if node.kind == "repeat":
                self._empties[after].append(_Empty(0.0, before))

    def _expand_rule(self, node: Node, first: int, last: int, depth: int) -> None:
        name = node.text
        if name == "NULL":
            self._empties[first].append(_Empty(0.0, last))
        elif name in self._open_rules:
            own_first, own_last = self._open_rules[name]
            if last != own_last:
                raise AsrkitError(
                    f"{self._name}:{node.line}: <{name}> refers to itself before its end. Repeat with + or *."
                )
            self._empties[first].append(_Empty(0.0, own_first))
        elif name != "VOID":
            own_first = self._entered(first)
            self._open_rules[name] = (own_first, last)
            self._expand(self._rules[name].body, own_first, last, depth)
            del self._open_rules[name]

    def _cheapest_empty_paths(self, state: int) -> dict[int, _Empty]:
        """Return the cheapest path without a word to each state that one reaches."""
        paths: dict[int, _Empty] = {}
        waiting = [_Empty(0.0, state)]
        while waiting:
            path = heapq.heappop(waiting)
            if path.target in paths:
                continue
            paths[path.target] = path
            for arc in self._empties[path.target]:
                self._step()
                longer = _Empty(path.cost + arc.cost, arc.target, path.rule or arc.rule, path.tags + arc.tags)
                heapq.heappush(waiting, longer)
        return paths

    def grammar(self) -> Grammar:
        """Return the acceptor in which each arc is a path of epsilon arcs and then a word."""
        old_states = [START, END]
        new_state = {START: START}
        arcs: list[list[Arc]] = []
        for state in old_states:  # it grows
            arcs.append([])
            for path in self._closure(state).values():
                for word, target in self._word_arcs[path.target]:
                    self._step()
                    onward = self._closure(target)
                    arc = Arc(word, END, path.cost, rule=path.rule, tags=path.tags)
                    if END in onward:
                        ending = onward[END]
                        arcs[-1].append(
                            arc._replace(cost=arc.cost + ending.cost, tags=arc.tags + ending.tags)
                        )
                    if target not in new_state and any(self._word_arcs[each] for each in onward):
                        new_state[target] = len(old_states)
                        old_states.append(target)
                    if target in new_state:
                        arcs[-1].append(arc._replace(target=new_state[target]))
        return Grammar(arcs)


def _check_references(name: str, rules: Mapping[str, Rule]) -> None:
    waiting = [rule.body for rule in reversed(list(rules.values()))]
    while waiting:
        node = waiting.pop()
        waiting += reversed(node.parts)
        if node.kind == "rule" and node.text not in rules and node.text not in ("NULL", "VOID"):
            advice = suggestion(node.text, rules) or " Define it."
            raise AsrkitError(f"{name}:{node.line}: there is no rule <{node.text}>.{advice}")


def jsgf_grammar(listing: Listing, speller: Speller) -> Grammar:
    """Return the acceptor of the sentences of all public rules."""
    rules = parse_jsgf(listing)
    _check_references(listing.name, rules)
    public = [name for name, rule in rules.items() if rule.is_public]
    if not public:
        raise AsrkitError(f"{listing.name}: no rule is public. Write public before those that may be said.")
    builder = _Builder(listing.name, rules, speller)
    for name in public:
        builder.add_public(name)
    grammar = builder.grammar()
    if not any(arc.target == END for arcs in grammar.arcs for arc in arcs):
        line = rules[public[0]].body.line
        raise AsrkitError(
            f"{listing.name}:{line}: the grammar allows no sentence that has a word and an end."
        )
    return grammar
