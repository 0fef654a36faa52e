"""Lists of phrases and JSGF."""

import itertools
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.core import AsrkitError
from asrkit.lang.grammars.grammar import read_list_source
from asrkit.lang.grammars.jsgf import jsgf_grammar
from asrkit.lang.grammars.phrase_lists import read_phrases
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.text.normalization import Normalizer
from tests.variants import every_way_of_saving, write

LETTERS = Tokenizer(["<blk>", "▁", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"], Normalizer())
PHONES = Tokenizer(["<blk>", "AA", "B", "IY"], Normalizer(), None, {"BEE": [("B", "IY")]}, by_pieces=False)


def jsgf(rules):
    return jsgf_grammar(read_list_source(["#JSGF V1.0;", "grammar g;", *rules.splitlines()], "g"), LETTERS)


def phrases(*lines, tokenizer=LETTERS):
    return read_phrases(read_list_source(lines, "list"), tokenizer)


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
        ("public <a> = x {tag;", "g:3: this { is unmatched"),
        ("public <a> = x | ;", "g:3: expected a word"),
        ("public <a> = x;\n<a> = y;", "g:4: <a> is defined already"),
        ("import <other.*>;", r"g:3: <other.\*> is in no grammar beside this file. Put other.gram"),
        ("public <a> = room Ω;", 'g:3: "Ω" has a digit'),
        ("public <a> = <VOID>;", "allows no sentence"),
        ("public <a> = " + "(" * 5000 + "x" + ")" * 5000 + ";", "nested over 100 deep"),
        (
            "public " + "".join(f"<r{n}> = x <r{n + 1}>;" for n in range(5000)) + "<r5000> = x;",
            "nested over 100",
        ),
        ("public " + "".join(f"<r{n}> = <r{n + 1}> <r{n + 1}>;" for n in range(40)) + "<r40> = x;", "parts"),
        ("public <a> = go " + "<NULL>{x} " * 3000 + ";", "parts"),
    ],
    ids=range(17),
)
def test_a_faulty_grammar_gets_its_line_and_cause(rules, message):
    with pytest.raises(AsrkitError, match=message):
        jsgf(rules)


def test_a_phrase_may_have_a_sound_and_a_weight():
    plain, sounded = phrases("# names", "Jean-Luc  Picard! :2.5", "", "R2D2 = artoo")
    assert [word.text for word in plain.words] == ["JEAN", "LUC", "PICARD"]
    assert ([word.written for word in plain.words], plain.weight) == (["Jean-Luc", "", "Picard!"], 2.5)
    assert sounded.words == [("R2D2", (("▁", *"ARTOO"),), "R2D2")]
    (by_phones,) = phrases("Abby = /aa1 B iy0/ :3", tokenizer=PHONES)
    assert by_phones == ([("Abby", (("AA", "B", "IY"),), "Abby")], 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bee :0", "the weight"),
        ("bee :1e", "the weight"),
        ("= bee", "= needs a phrase"),
        ("wasp", '"wasp" is not in the lexicon, and the model has no G2P'),
        ("wasp = /W AA/", 'the model has no phone "W"'),
        ("bee bee @YEAR", '"@YEAR" looks like a label or threshold of sherpa-onnx'),
        ("bee /1e-20/", '"/1e-20/" looks like a label or threshold'),
        ("...", '"..." has no word'),
        ("bee " * 101, "the line has over 100 words"),
    ],
    ids=range(9),
)
def test_a_faulty_phrase_gets_its_line_and_cause(line, message, caplog):
    assert phrases("bee", line, tokenizer=PHONES) == phrases("bee", tokenizer=PHONES)
    assert f"list:2: {message}" in caplog.text
    with pytest.raises(AsrkitError, match=f"list:1: {message}"):
        phrases(line, tokenizer=PHONES)


def sounds(phrase):
    choices = itertools.product(*(word.spellings for word in phrase.words))
    return ["".join(sum(choice, ())).replace("▁", " ").strip() for choice in choices]


@pytest.mark.parametrize(
    ("line", "sound"),
    [
        ("C++", "C PLUS PLUS"),
        ("C#", "C SHARP"),
        ("Studio 54", "STUDIO FIFTY FOUR"),
        ("Smith & Sons", "SMITH AND SONS"),
        ("shop.example", "SHOP DOT EXAMPLE"),
        ("3/4 cup", "THREE QUARTERS CUP"),
        ("1½", "ONE AND A HALF"),
        ("$100 bills", "HUNDRED DOLLAR BILLS"),
        ("-5°", "MINUS FIVE DEGREES"),
        ("1,000", "A THOUSAND"),
        ("Xbox™", "XBOX"),
    ],
)
@pytest.mark.parametrize("digits", ["keep", "spell"])
def test_numbers_and_signs_are_said(line, sound, digits, caplog):
    (phrase,) = phrases(line, tokenizer=Tokenizer(LETTERS.tokens, Normalizer(digits=digits)))
    assert sound in sounds(phrase) and "C" not in sounds(phrase)
    assert " ".join(word.written for word in phrase.words) == line and not caplog.text


def test_numbers_are_read_in_the_language_of_the_lexicon():
    digits = ["ZWEI", "DREI", "VIER", "FÜNF", "SECHS", "SIEBEN", "ACHT", "NEUN"]
    german = Tokenizer(
        [*LETTERS.tokens, "Ü"], Normalizer(), lexicon={word: [("▁", *word)] for word in digits}
    )
    assert sounds(*phrases("Gleis 5", tokenizer=german))[0] == "GLEIS FÜNF"
    with pytest.raises(AsrkitError, match='list:1: "5" has a digit'):
        phrases("Gleis 5", tokenizer=Tokenizer(german.tokens, Normalizer()))


def test_all_faulty_lines_are_named_at_once_and_cost_only_themselves(caplog):
    lines = ["October", "Bjørn", "turn (on|off)", "call {name}", "[please] stop", "a → b", "Tuesday"]
    assert phrases(*lines) == phrases("October", "Tuesday")
    assert re.findall(r"list:(\d)", caplog.text) == list("23456")
    caplog.clear()
    grammar = jsgf("public <a> = call (Bjørn | Ann |\n Søren);")
    assert len(grammar.read(["CALL", "ANN"]).arcs) == 2 and not grammar.read(["CALL"]).arcs
    assert re.findall(r'g:(\d): "(\w+)"', caplog.text) == [("3", "Bjørn"), ("4", "Søren")]


def test_weights_on_another_scale_are_lowered_unless_they_are_odds(caplog):
    lines = ["october: 50", "tuesday\t20", "may,3"]
    assert phrases(*lines) == phrases("october :10", "tuesday :10", "may :3")
    assert "list:1, list:2: the weight is lowered to 10" in caplog.text
    assert [each.weight for each in read_phrases(read_list_source(lines, ""), LETTERS, True)] == [50, 20, 3]


@pytest.mark.parametrize(
    "text",
    [
        '["yes", "not now", "[unk]"]',
        '{"phrases": [\n  "yes",\n  "not now"\n]}',
        '{"yes": 1, "not now": 1.0}',
        '// exported\n```json\n["yes", "not now"]\n```',
        "yes | not now",
        "- yes\n* not now",
        "1. yes\n2) not now",
        '"yes",\n"not now"',
        "▁y es :1 #0.3\n▁no t ▁now",
    ],
)
def test_the_lists_of_other_programs_are_read_as_they_were_meant(text, caplog):
    assert phrases(*text.splitlines()) == phrases("yes", "not now") and not caplog.text


def test_a_keyword_in_pieces_keeps_its_boost_and_label():
    assert phrases("▁OC TO BER :1.5 @the_month") == phrases("the month = OCTOBER :1.5")


@pytest.mark.parametrize("line", ["yes, no, maybe", "yes;no", "yes/no", "yes\tno", "turn (the) light on"])
def test_a_line_that_may_be_a_list_is_named(line, caplog):
    phrases("stop", line)
    assert "list:2: the line looks like a list" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["yes",\n"no" "maybe"]', "list:2: this is not JSON"),
        ('[{"phrase": "yes"}]', "list:1: this JSON is not a list of phrases"),
        ('{"phrases":\n[\n"Ω"]}', 'list:3: "Ω"'),
        ("#ABNF 1.0;\n$a = yes;", "list:1: this is an SRGS grammar"),
    ],
)
def test_a_list_in_a_form_that_cannot_be_read_is_refused(text, message):
    with pytest.raises(AsrkitError, match=message):
        phrases(*text.splitlines())


def test_a_grammar_imports_the_public_rules_of_those_beside_it(tmp_path):
    def read(rules):
        return jsgf_grammar(read_list_source(write(tmp_path / "in" / "dial.gram", rules), ""), LETTERS)

    (tmp_path / "in").mkdir()
    figures = "grammar com.acme.figures;\npublic <figure> = one | <odd>;\n<odd> = three | <answers.no>;"
    write(tmp_path / "in" / "figures.gram", figures)
    write(tmp_path / "in" / "answers.jsgf", "import <figures.*>;\npublic <no> = no;\npublic <figure> = x;")
    write(tmp_path / "above.gram", "public <a> = a;")
    for head in ("import <figures.figure>;", "import <com.acme.figures.*>;", "<figure> = <figures.figure>;"):
        grammar = read(f"{head}\n<odd> = seven;\npublic <number> = dial <figure>+;")
        assert len(grammar.read(["DIAL", "ONE", "THREE", "NO", "SEVEN"]).arcs) == 4
        assert not grammar.read(["ONE"]).arcs
    for rules, message in {
        "public <a> = <figures.odd>;": "dial.gram:1: there is no public rule <figures.odd>",
        "import <figures.*>; import <answers.*>;\npublic <a> = <figure>;": "dial.gram:2: .* several rules",
        "public <a> = <../above.a>;": "is in no grammar beside this file",
    }.items():
        with pytest.raises(AsrkitError, match=message):
            read(rules)


def test_a_changed_import_makes_another_listing(tmp_path):
    path = write(tmp_path / "a.gram", "public <a> = <b.b>;")
    write(tmp_path / "b.gram", "public <b> = one;")
    before = read_list_source(path, "")
    write(tmp_path / "b.gram", "public <b> = two;")
    assert read_list_source(path, "") != before


@every_way_of_saving
def test_files_read_alike_however_they_were_saved(tmp_path, saved):
    listed = "Zoë Brontë :2\nNg = eng\n"
    assert read_phrases(read_list_source(write(tmp_path / "list", saved(listed)), ""), LETTERS) == phrases(
        *listed.splitlines()
    )
    rules = "public <call> = call (Zoë | Ng) {name};\n"
    path = write(tmp_path / "grammar", saved(f"#JSGF V1.0 UTF-8 en;\ngrammar g;\n{rules}"))
    assert jsgf_grammar(read_list_source(path, ""), LETTERS).arcs == jsgf(rules).arcs


def test_the_documented_limits_of_a_list_hold(messages):
    assert len(phrases(*["bee"] * 20_000, tokenizer=PHONES)) == 20_000
    with pytest.raises(AsrkitError, match="over 20,000 phrases"):
        phrases(*["bee"] * 20_001, tokenizer=PHONES)
    with pytest.raises(AsrkitError, match="over 2,000,000 characters"):
        read_list_source(["b" * 999] * 2001, "list")
    assert [phrase.weight for phrase in phrases("bee :10", "bee :11", tokenizer=PHONES)] == [10, 10]
    assert messages == ["list:2: the weight is lowered to 10. A usual one is 1 to 3."]
