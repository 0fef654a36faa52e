"""Lists of phrases and JSGF."""

import itertools
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.core import AsrkitError
from asrkit.lang.grammars.jsgf import jsgf_grammar
from asrkit.lang.grammars.listing import read_listing
from asrkit.lang.grammars.phrase_lists import read_phrases
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.text.normalization import Normalizer
from tests.variants import every_way_of_saving, write

LETTERS = Speller(["<blk>", "▁", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"], Normalizer())
PHONES = Speller(["<blk>", "AA", "B", "IY"], Normalizer(), None, {"BEE": [("B", "IY")]}, by_pieces=False)


def jsgf(rules):
    return jsgf_grammar(read_listing(["#JSGF V1.0;", "grammar g;", *rules.splitlines()], "g"), LETTERS)


def phrases(*lines, speller=LETTERS):
    return read_phrases(read_listing(lines, "list"), speller)


def grown(parts):
    """Each expansion comes with the regular expression of its language."""
    pairs = st.tuples(parts, parts)
    return st.one_of(
        pairs.map(lambda two: (f"{two[0][0]} {two[1][0]}", f"{two[0][1]}{two[1][1]}")),
        pairs.map(lambda two: (f"({two[0][0]} | {two[1][0]})", f"({two[0][1]}|{two[1][1]})")),
        parts.map(lambda one: (f"[{one[0]}]", f"({one[1]})?")),
        parts.map(lambda one: (f"({one[0]})*", f"({one[1]})*")),
        parts.map(lambda one: (f"({one[0]})+ {{tag}}", f"({one[1]})+")),
    )


LEAVES = st.sampled_from([("a", "A"), ("b", "B"), ("<NULL>", ""), ("<pair>", "(AB|B)"), ("<run>", "A+B")])


@given(st.recursive(LEAVES, grown, max_leaves=6))
def test_a_grammar_accepts_what_its_regular_expression_does(expansion):
    text, pattern = expansion
    grammar = jsgf(f'public <s> = {text} | c;\n<pair> = "a b" | b;\n<run> = a (<run> | b);')
    for length in range(1, 6):
        for words in itertools.product("AB", repeat=length):
            is_sentence = len(grammar.read(words).arcs) == length
            assert is_sentence == bool(re.fullmatch(pattern, "".join(words))), words


def test_a_sentence_has_its_rule_tags_and_weights():
    grammar = jsgf(
        "public <light> = (/4/ on {1} | /1/ off {0} | /0/ dim) [now] {end}; // or\npublic <stop> = /* no */ halt;"
    )
    arcs = grammar.read(["OFF", "NOW"]).arcs
    assert (arcs[0].rule, [tag for arc in arcs for tag in arc.tags]) == ("light", ["0", "end"])
    assert sum(arc.cost for arc in arcs) == pytest.approx(math.log(4))
    assert grammar.read(["HALT"]).arcs[0].rule == "stop"
    assert not grammar.read(["DIM"]).arcs


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("public <a> = (x | y;", r"g:3: expected \) for the \( of line 3"),
        ("public <a> = x\n<b> = y;", "g:4: expected ; at the end of the rule <a> of line 3"),
        ("public <a> = x;\n<b> = <nmae>;\n<name> = y;", "g:4: there is no rule <nmae>.*name"),
        ("<a> = x;", "no rule is public"),
        ("public <a> = <a> x | y;", "g:3: <a> refers to itself"),
        ("public <a> = x <a> {tag} | y;", "g:3: <a> refers to itself"),
        ("public <a> = /2/ x | y;", "g:3: give each alternative a weight"),
        ("public <a> = x {tag;", "g:3: { lacks its other half"),
        ("public <a> = x | ;", "g:3: expected a word"),
        ("public <a> = x;\n<a> = y;", "g:4: <a> is defined already"),
        ("import <other.*>;", "g:3: other grammars cannot be imported"),
        ("public <a> = room 101;", 'g:3: "101" has a digit'),
        ("public <a> = <VOID>;", "allows no sentence"),
        ("public <a> = " + "(" * 5000 + "x" + ")" * 5000 + ";", "nested over 100 deep"),
        (
            "public " + "".join(f"<r{n}> = x <r{n + 1}>;" for n in range(5000)) + "<r5000> = x;",
            "nested over 100",
        ),
        ("public " + "".join(f"<r{n}> = <r{n + 1}> <r{n + 1}>;" for n in range(40)) + "<r40> = x;", "parts"),
    ],
    ids=range(16),
)
def test_a_faulty_grammar_gets_its_line_and_cause(rules, message):
    with pytest.raises(AsrkitError, match=message):
        jsgf(rules)


def test_a_phrase_may_have_a_sound_and_a_weight():
    plain, sounded = phrases("# names", "Jean-Luc  Picard! :2.5", "", "R2D2 = artoo")
    assert [word.text for word in plain.words] == ["JEAN", "LUC", "PICARD"]
    assert ([word.written for word in plain.words], plain.weight) == (["Jean-Luc", "", "Picard!"], 2.5)
    assert sounded.words == [("R2D2", (("▁", *"ARTOO"),), "R2D2")]
    (by_phones,) = phrases("Abby = /aa1 B iy0/ :3", speller=PHONES)
    assert by_phones == ([("Abby", (("AA", "B", "IY"),), "Abby")], 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bee :0", "the weight"),
        ("bee :1e9", "the weight"),
        ("= bee", "= needs a phrase"),
        ("wasp", '"wasp" is not in the lexicon, and the model has no G2P'),
        ("wasp = /W AA/", 'the model has no phone "W"'),
        ("...", '"..." has no word'),
        ("bee " * 101, "the line has over 100 words"),
    ],
    ids=range(7),
)
def test_a_faulty_phrase_gets_its_line_and_cause(line, message):
    with pytest.raises(AsrkitError, match=f"list:2: {message}"):
        phrases("bee", line, speller=PHONES)


@every_way_of_saving
def test_files_read_alike_however_they_were_saved(tmp_path, saved):
    listed = "Zoë Brontë :2\nNg = eng\n"
    assert read_phrases(read_listing(write(tmp_path / "list", saved(listed)), ""), LETTERS) == phrases(
        *listed.splitlines()
    )
    rules = "public <call> = call (Zoë | Ng) {name};\n"
    path = write(tmp_path / "grammar", saved(f"#JSGF V1.0 UTF-8 en;\ngrammar g;\n{rules}"))
    assert jsgf_grammar(read_listing(path, ""), LETTERS).arcs == jsgf(rules).arcs
