"""Compiling a JSGF grammar to an acceptor: Thompson's construction, and then epsilon removal."""

from __future__ import annotations

import functools
import heapq
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, suggestion
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar, GrammarWord, ListSource
from asrkit.lang.grammars.jsgf_syntax import MOST_DEPTH, JsgfFile, Node, parse_jsgf
from asrkit.lang.grammars.spoken_forms import spoken_words
from asrkit.lang.lexicon.tokenizer import Tokenizer

_MOST_STEPS = 1_000_000
"""Limits time and memory. A step makes or follows one arc, or copies one tag."""
_NODES_PER_LEVEL = 4
_MAIN = ""
"""The key of the user's own grammar among the imported ones."""
_log = logging.getLogger(__name__)


class _RuleId(NamedTuple):
    grammar: str
    name: str


class _Epsilon(NamedTuple):
    """An epsilon arc, or a path of them."""

    cost: float
    target: int
    rule: str = ""
    tags: tuple[str, ...] = ()


class _JsgfCompiler:
    def __init__(self, name: str, files: Mapping[str, JsgfFile], tokenizer: Tokenizer) -> None:
        self._name = name
        self._files = files
        self._scopes = {owner: _scope(owner, files) for owner in files}
        self._owner = _MAIN
        """The grammar whose rule is being expanded."""
        self.faults: list[str] = []
        self._tokenizer = tokenizer
        self._epsilons: list[list[_Epsilon]] = [[], []]
        self._word_arcs: list[list[tuple[GrammarWord, int]]] = [[], []]
        self._open_rules: dict[_RuleId, tuple[int, int]] = {}
        """The first and last state of each rule that is being expanded."""
        self._steps = 0
        self._spoken = functools.cache(self._spoken_words)
        self._closure = functools.cache(self._epsilon_closure)

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > _MOST_STEPS:
            raise AsrkitError(
                f"{self._name}: written out, the grammar has over {_MOST_STEPS:,} parts. Use its large rules in "
                "fewer places, or repeat them with + or *."
            )

    def _new_state(self) -> int:
        self._step()
        self._epsilons.append([])
        self._word_arcs.append([])
        return len(self._epsilons) - 1

    def _add_state_after(self, source: int, cost: float = 0.0, rule: str = "") -> int:
        """Return a new state, which an epsilon arc from `source` leads to."""
        state = self._new_state()
        self._epsilons[source].append(_Epsilon(cost, state, rule))
        return state

    def _spoken_words(self, node: Node) -> list[GrammarWord]:
        try:
            return spoken_words(node.text, self._tokenizer, node.place, "Write it as it sounds.")
        except AsrkitError as error:
            self.faults.append(str(error))
            return []

    def add_public(self, name: str) -> None:
        place = self._files[_MAIN].rules[name].body.place
        self._expand(Node("rule", place, name), self._add_state_after(START, rule=name), END, 0)

    def _expand(self, node: Node, first: int, last: int, depth: int) -> None:
        """Add the node's paths from `first` to `last`."""
        self._step()
        if depth > _NODES_PER_LEVEL * MOST_DEPTH:
            raise AsrkitError(f"{node.place}: rules are nested over {MOST_DEPTH} deep. Flatten the grammar.")
        depth += 1
        if node.kind == "words":
            words = self._spoken(node)
            states = [first, *(self._new_state() for _ in words[1:]), last]
            for word, before, after in zip(words, states, states[1:]):
                self._word_arcs[before].append((word, after))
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
                    before = (
                        self._add_state_after(first, math.log(heaviest / weight))
                        if weight < heaviest
                        else first
                    )
                    self._expand(part, before, last, depth)
        elif node.kind == "optional":
            self._epsilons[first].append(_Epsilon(0.0, last))
            self._expand(node.parts[0], first, last, depth)
        else:
            before = self._add_state_after(first)
            after = self._new_state()
            self._expand(node.parts[0], before, after, depth)
            self._epsilons[after].append(_Epsilon(0.0, last, tags=(node.text,) if node.kind == "tag" else ()))
            if node.kind == "repeat":
                self._epsilons[after].append(_Epsilon(0.0, before))

    def _expand_rule(self, node: Node, first: int, last: int, depth: int) -> None:
        rule_id = self._scopes[self._owner][node.text]
        name = rule_id.name
        if name == "NULL":
            self._epsilons[first].append(_Epsilon(0.0, last))
        elif rule_id in self._open_rules:
            own_first, own_last = self._open_rules[rule_id]
            if last != own_last:
                raise AsrkitError(
                    f"{node.place}: <{name}> refers to itself before its end. Repeat with + or *."
                )
            self._epsilons[first].append(_Epsilon(0.0, own_first))
        elif name != "VOID":
            own_first = self._add_state_after(first)
            self._open_rules[rule_id] = (own_first, last)
            caller = self._owner
            self._owner = rule_id.grammar
            self._expand(self._files[rule_id.grammar].rules[name].body, own_first, last, depth)
            self._owner = caller
            del self._open_rules[rule_id]

    def _epsilon_closure(self, state: int) -> dict[int, _Epsilon]:
        """Return the cheapest epsilon path from `state` to each state that it reaches."""
        paths: dict[int, _Epsilon] = {}
        pending = [_Epsilon(0.0, state)]
        while pending:
            path = heapq.heappop(pending)
            if path.target in paths:
                continue
            paths[path.target] = path
            for arc in self._epsilons[path.target]:
                self._step(1 + len(path.tags) * len(arc.tags))
                longer = _Epsilon(
                    path.cost + arc.cost, arc.target, path.rule or arc.rule, path.tags + arc.tags
                )
                heapq.heappush(pending, longer)
        return paths

    def grammar(self) -> Grammar:
        """Return the acceptor without epsilons. Each of its arcs is an epsilon path followed by a word."""
        old_states = [START, END]
        new_state = {START: START}
        arcs: list[list[Arc]] = []
        for state in old_states:  # the list grows during the loop
            arcs.append([])
            for path in self._closure(state).values():
                for word, target in self._word_arcs[path.target]:
                    self._step()
                    onward = self._closure(target)
                    arc = Arc(word, END, path.cost, rule=path.rule, tags=path.tags)
                    if END in onward:
                        ending = onward[END]
                        self._step(len(arc.tags) + len(ending.tags))
                        arcs[-1].append(
                            arc._replace(cost=arc.cost + ending.cost, tags=arc.tags + ending.tags)
                        )
                    if target not in new_state and any(self._word_arcs[each] for each in onward):
                        new_state[target] = len(old_states)
                        old_states.append(target)
                    if target in new_state:
                        arcs[-1].append(arc._replace(target=new_state[target]))
        return Grammar(arcs)


def _public_rules(file: JsgfFile) -> list[str]:
    return [name for name, rule in file.rules.items() if rule.is_public]


def _referred_rules(reference: Node, owner: str, files: Mapping[str, JsgfFile]) -> dict[str, _RuleId]:
    """Return, by their names, the rules that <grammar.rule> or <grammar.*> means in the grammar `owner`."""
    qualifier, _, name = reference.text.rpartition(".")
    grammar = qualifier.rpartition(".")[2]
    if grammar == files[owner].name:
        grammar = owner
    elif grammar not in files:
        grammar = next((key for key, file in files.items() if file.name == grammar), grammar)
    if not qualifier or grammar not in files:
        raise AsrkitError(
            f"{reference.place}: <{reference.text}> is in no grammar beside this file. Put {grammar or 'NAME'}.gram "
            "there, or copy its rules in. A grammar that is given as text imports nothing."
        )
    visible = list(files[grammar].rules) if grammar == owner else _public_rules(files[grammar])
    if name != "*" and name not in visible:
        advice = suggestion(name, visible) or " Define it, and write public before it."
        raise AsrkitError(f"{reference.place}: there is no public rule <{reference.text}>.{advice}")
    return {each: _RuleId(grammar, each) for each in (visible if name == "*" else [name])}


def _scope(owner: str, files: Mapping[str, JsgfFile]) -> dict[str, _RuleId]:
    """Return the rule that each reference in the grammar `owner` means. Its own rules hide imported ones."""
    file = files[owner]
    imported: dict[str, set[_RuleId]] = {}
    for reference in file.imports:
        for name, rule_id in _referred_rules(reference, owner, files).items():
            imported.setdefault(name, set()).add(rule_id)
    scope = {name: _RuleId(owner, name) for name in (*file.rules, "NULL", "VOID")}
    pending = [rule.body for rule in reversed(list(file.rules.values()))]
    while pending:
        node = pending.pop()
        pending += reversed(node.parts)
        if node.kind != "rule" or node.text in scope:
            continue
        if "." in node.text:
            meant = set(_referred_rules(node, owner, files).values())
        else:
            meant = imported.get(node.text, set())
        if not meant:
            advice = suggestion(node.text, [*file.rules, *imported]) or " Define it."
            raise AsrkitError(f"{node.place}: there is no rule <{node.text}>.{advice}")
        if len(meant) > 1:
            choices = " or ".join(f"<{grammar}.{name}>" for grammar, name in sorted(meant))
            raise AsrkitError(f"{node.place}: <{node.text}> may be several rules. Write {choices}.")
        scope[node.text] = meant.pop()
    return scope


def jsgf_grammar(source: ListSource, tokenizer: Tokenizer) -> Grammar:
    """Return the acceptor of the sentences of the public rules in `source`, without those of its imports.

    A word that cannot be spelt is reported, and the sentences that have it are left out.
    """
    files = {name: parse_jsgf(each) for name, each in ((_MAIN, source), *source.imported)}
    compiler = _JsgfCompiler(source.name, files, tokenizer)
    public = _public_rules(files[_MAIN])
    if not public:
        raise AsrkitError(
            f"{source.name}: no rule is public. Write public before the rules that may be spoken."
        )
    for name in public:
        compiler.add_public(name)
    grammar = compiler.grammar()
    if not any(arc.target == END for arcs in grammar.arcs for arc in arcs):
        place = files[_MAIN].rules[public[0]].body.place
        raise AsrkitError(
            "\n".join(compiler.faults)
            or f"{place}: the grammar allows no sentence that has a word and an end."
        )
    for fault in compiler.faults:
        _log.warning(f"{fault} The sentences that have it are left out.")
    return grammar
