"""Parsing the JSpeech Grammar Format (W3C Note, 2000) into a tree for each rule."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, NoReturn

from asrkit.core.errors import AsrkitError
from asrkit.lang.grammars.grammar import ListSource

MOST_DEPTH = 100
_OPENS_JSGF = re.compile(r"\s*(#JSGF|grammar\s+\S+\s*;|(public\s*)?<[^<>]+>\s*=)", re.IGNORECASE)
_LEXEME = re.compile(
    r"""(?P<space>\s+ | //[^\n]* | /\*.*?\*/ | \#(?i:JSGF)[^;\n]*;?)
    | <(?P<rule>[^<>\s]+)>
    | \{(?P<tag>(?:[^\\}]|\\.)*)\}
    | "(?P<quoted>(?:[^\\"\n]|\\.)*)"
    | /(?P<weight>[^/*\n][^/\n]*)/
    | (?P<sign>[;=|*+()\[\]])
    | (?P<word>[^\s;=|*+()\[\]<>{}/"]+)""",
    re.VERBOSE | re.DOTALL,
)
_CLOSING = {"(": ")", "[": "]"}


class Node(NamedTuple):
    kind: Literal["words", "rule", "sequence", "choice", "optional", "repeat", "tag"]
    place: str
    """The file and line, for messages."""
    text: str = ""
    parts: tuple[Node, ...] = ()
    weights: tuple[float, ...] = ()
    """For a choice, the weight of each part."""


class Rule(NamedTuple):
    body: Node
    is_public: bool


class JsgfFile(NamedTuple):
    name: str
    """The last part of the declared name, or empty if the grammar declares none."""
    imports: list[Node]
    """Each is a reference, such as <figures.digit> or <figures.*>."""
    rules: dict[str, Rule]


class _Lexeme(NamedTuple):
    kind: str
    """A group of `_LEXEME`, the sign itself, or "end"."""
    text: str
    line: int


def is_jsgf(source: ListSource) -> bool:
    return any(map(_OPENS_JSGF.match, source.lines))


def _lexemes(source: ListSource) -> Iterator[_Lexeme]:
    text = "\n".join(source.lines)
    position = 0
    line = 1
    last_line = 1
    while position < len(text):
        found = _LEXEME.match(text, position)
        if found is None:
            raise AsrkitError(
                f"{source.name}:{line}: this {text[position]} is unmatched. Add its partner, or delete it."
            )
        kind = str(found.lastgroup)
        if kind != "space":
            last_line = line
            yield _Lexeme(found[0] if kind == "sign" else kind, re.sub(r"\\(.)", r"\1", found[kind]), line)
        line += found[0].count("\n")
        position = found.end()
    yield _Lexeme("end", "the end of the file", last_line)


class _Parser:
    def __init__(self, source: ListSource) -> None:
        self._name = source.name
        self._lexemes = _lexemes(source)
        self._next = next(self._lexemes)

    def _fail(self, cause: str, line: int | None = None) -> NoReturn:
        raise AsrkitError(f"{self._name}:{line or self._next.line}: {cause}")

    def _take(self) -> _Lexeme:
        taken = self._next
        self._next = next(self._lexemes, taken)
        return taken

    def _takes_keyword(self, keyword: str) -> bool:
        is_there = self._next.kind == "word" and self._next.text == keyword
        if is_there:
            self._take()
        return is_there

    def _expect(self, kind: str, wanted: str) -> _Lexeme:
        if self._next.kind != kind:
            self._fail(f'expected {wanted}, and found "{self._next.text}".')
        return self._take()

    def _place(self, line: int) -> str:
        return f"{self._name}:{line}"

    def parse(self) -> JsgfFile:
        grammar_name = ""
        if self._takes_keyword("grammar"):
            grammar_name = self._expect("word", "the grammar's name").text.rpartition(".")[2]
            self._expect(";", "; after the grammar's name")
        imports = []
        rules: dict[str, Rule] = {}
        while self._next.kind != "end":
            if self._takes_keyword("import"):
                name = self._expect("rule", "a rule of another grammar, such as: import <figures.digit>;")
                imports.append(Node("rule", self._place(name.line), name.text))
                self._expect(";", "; after the import")
                continue
            is_public = self._takes_keyword("public")
            name = self._expect("rule", "a rule, such as: public <name> = words;")
            if name.text in rules or name.text in ("NULL", "VOID"):
                self._fail(f"<{name.text}> is defined already. Rename it, or join the two with |.", name.line)
            self._expect("=", f"= after <{name.text}>")
            rules[name.text] = Rule(self._choice(1), is_public)
            self._expect(";", f"; at the end of the rule <{name.text}> of line {name.line}")
        return JsgfFile(grammar_name, imports, rules)

    def _choice(self, depth: int) -> Node:
        line = self._next.line
        weights = [self._weight()]
        parts = [self._sequence(depth)]
        while self._next.kind == "|":
            self._take()
            weights.append(self._weight())
            parts.append(self._sequence(depth))
        given = tuple(weight for weight in weights if weight is not None)
        if given and (len(given) < len(parts) or not any(given)):
            self._fail("give each alternative a weight, one of them above 0, or give none.", line)
        return Node("choice", self._place(line), parts=tuple(parts), weights=given or (1.0,) * len(parts))

    def _weight(self) -> float | None:
        if self._next.kind != "weight":
            return None
        lexeme = self._take()
        try:
            weight = float(lexeme.text.strip().removesuffix("f"))
        except ValueError:
            weight = math.nan
        if not 0 <= weight < math.inf:
            self._fail(
                f"/{lexeme.text}/ is not a weight. Write a number from 0 up, such as /2.5/.", lexeme.line
            )
        return weight

    def _sequence(self, depth: int) -> Node:
        parts = []
        while self._next.kind in ("word", "quoted", "rule", *_CLOSING):
            parts.append(self._item(depth))
        if not parts:
            self._fail(
                f'expected a word or a rule, and found "{self._next.text}". <NULL> stands for nothing.'
            )
        return Node("sequence", parts[0].place, parts=tuple(parts))

    def _item(self, depth: int) -> Node:
        lexeme = self._take()
        place = self._place(lexeme.line)
        if lexeme.kind == "rule":
            node = Node("rule", place, lexeme.text)
        elif lexeme.kind in _CLOSING:
            if depth >= MOST_DEPTH:
                self._fail(f"brackets are nested over {MOST_DEPTH} deep. Flatten the grammar.")
            node = self._choice(depth + 1)
            closing = _CLOSING[lexeme.kind]
            self._expect(closing, f"{closing} for the {lexeme.kind} of line {lexeme.line}")
            if lexeme.kind == "[":
                node = Node("optional", place, parts=(node,))
        else:
            node = Node("words", place, lexeme.text)

        while self._next.kind in ("*", "+", "tag"):
            suffix = self._take()
            node = Node("tag" if suffix.kind == "tag" else "repeat", place, suffix.text.strip(), (node,))
            if suffix.kind == "*":
                node = Node("optional", place, parts=(node,))
        return node


def parse_jsgf(source: ListSource) -> JsgfFile:
    return _Parser(source).parse()
