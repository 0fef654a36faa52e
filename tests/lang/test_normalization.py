import unicodedata

import pytest

from asrkit.core import AsrkitError
from asrkit.lang.text.normalization import Normalizer
from asrkit.scoring.error_rates import by_character
from tests.variants import every_way_of_saving, write


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Straße, élève… l’été", "straße élève l'été"),
        ("Işık İstanbul'da ılık", "ışık istanbul'da ılık"),
        ("IŞIK İSTANBUL ılik", "IŞIK İSTANBUL ILİK"),
        ("«Ёлка», — сказал он.", "ёлка сказал он"),
        ("क्\u200dषमा हिंदी। नहीं\u200c है॥", "क्\u200dषमा हिंदी नहीं\u200c है"),
        ("我用ＰＣ，你呢？", "我 用 PC 你 呢"),
        ("น้ำดี", "น้ ำ ดี"),
        ("soft\xadware\u200bis \u200efine [door slams] <unk> <LAUGH>", "software is fine <UNK>"),
    ],
)
def test_rules_chosen_for_a_script_keep_its_words(text, words):
    normalizer = Normalizer.suited_to([text])
    assert normalizer(unicodedata.normalize("NFD", text)) == normalizer(text) == words.split()
    assert normalizer(words) == words.split()


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({}, "TIS MR O'HARA'S 2ND [NOISE] R D"),
        ({"apostrophes": "keep"}, "'TIS MR O'HARA'S 2ND [NOISE] R D"),
        ({"apostrophes": "remove", "marks": "remove"}, "TIS MR OHARAS 2ND R D"),
        (
            {"apostrophes": "split", "marks": "unknown", "digits": "unknown"},
            "TIS MR O HARA S <UNK> <UNK> R D",
        ),
        (
            {
                "substitutions": (
                    "mr. -> mister",
                    "& -> and",
                    "2nd -> second",
                    "o -> oh",
                    "[noise] ->",
                    "and -> no",
                )
            },
            "TIS MISTER O'HARA'S SECOND R AND D",
        ),
    ],
)
def test_each_rule(rules, words):
    assert Normalizer(**rules)("’Tis Mr. O’Hara's 2nd [noise] R&D") == words.split()


@every_way_of_saving
def test_rules_survive_their_file(tmp_path, saved):
    rules = Normalizer("lower", substitutions=('é,"x"->\\1',), turkish=True, marks="unknown")
    rules.save(path := tmp_path / "rules.yaml")
    assert Normalizer.load(write(path, saved(path.read_text(encoding="utf-8")))) == rules


def test_rules_that_name_only_case_and_punctuation_keep_marks_and_digits(tmp_path):
    rules = Normalizer.load(write(tmp_path / "rules.yaml", "case: upper\npunctuation: strip\n"))
    assert rules("[noise] 我们 2nd") == ["[NOISE]", "我们", "2ND"]


def test_a_substitution_without_an_arrow_is_refused(tmp_path):
    with pytest.raises(AsrkitError, match=r'rules\.yaml:2: cannot read "Mr\. = mister"'):
        Normalizer.load(write(tmp_path / "rules.yaml", "case: lower\nsubstitutions: Mr. = mister\n"))


def test_chinese_has_no_spaces_to_get_wrong():
    assert by_character({"a": ["我", "用", "pc", "a"]}) == {"a": list("我用pc▁a")}
