import unicodedata

import pytest

from asrkit.core import AsrkitError
from asrkit.lang.text.normalization import Normalizer
from asrkit.scoring.error_rates import characters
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


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        (
            "en",
            "B12 on the 3rd, $2.50 [noise2]",
            "b twelve on the third two dollars and fifty cents [noise2]",
        ),
        ("en", "1,200 in 1905; 007", "one thousand two hundred in nineteen oh five zero zero seven"),
        ("de", "21 mal 2,5", "einundzwanzig mal zwei komma fünf"),
    ],
)
def test_digits_are_spelt_in_the_rules_language(tmp_path, language, text, words):
    Normalizer("lower", digits="spell", language=language).save(tmp_path / "rules.yaml")
    assert Normalizer.load(tmp_path / "rules.yaml")(text) == words.split()


def test_a_language_without_numbers_is_refused(tmp_path):
    with pytest.raises(AsrkitError, match=r'rules\.yaml:2: numbers cannot be spelt in "xx"'):
        Normalizer.load(write(tmp_path / "rules.yaml", "digits: spell\nlanguage: xx\n"))


def test_a_corpus_shows_its_language_by_its_numerals():
    rules = Normalizer.suited_to(["uno dos tres cuatro cinco", "seis, siete, ocho y 20"])
    assert rules("sala 20") == ["sala", "veinte"]


def test_a_substitution_without_an_arrow_is_refused(tmp_path):
    with pytest.raises(AsrkitError, match=r'rules\.yaml:2: cannot read "Mr\. = mister"'):
        Normalizer.load(write(tmp_path / "rules.yaml", "case: lower\nsubstitutions: Mr. = mister\n"))


def test_chinese_has_no_spaces_to_get_wrong():
    assert characters(["我", "用", "pc", "a"]) == list("我用pc▁a")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("La col·lecció, és nova.", "la col·lecció és nova"),
        ("Ինչո՞ւ ես եկել, տղա՛։", "ինչու ես եկել տղա"),
        ('קראתי את הדו״ח, "צה"ל" ג׳ורג׳ ג\'ורג\' ״שלום״', "קראתי את הדו״ח צה\"ל ג׳ורג׳ ג'ורג' שלום"),
        ("EU:n S:t Erik: ja", "eu:n s:t erik ja"),
        ("U.S.A., 3.5 or 1,000... _new_york_ a,b 1.x", "u.s.a 3.5 or 1,000 new_york a b 1 x"),
        ("٣٫٥ می\u200cروم، نه؟", "٣٫٥ می\u200cروم نه"),
        ("ᠮᠣᠩᠭᠣᠯ\u202fᠤᠨ oui\u202f! a\u202fb", "ᠮᠣᠩᠭᠣᠯ\u180eᠤᠨ oui a b"),
        ("约翰·史密斯 · ׳ well-known/ok", "约翰 史密斯 well known ok"),
    ],
)
def test_punctuation_that_unicode_counts_as_part_of_a_word_does_not_split_it(text, words):
    normalizer = Normalizer("lower")
    assert normalizer(text) == normalizer(words) == words.split()


FIRST_RELEASE_RULES = """\
# How text is normalised in transcripts, LM text, the lexicon and scoring.
substitutions: ["և -> եւ"]
marks: keep
case: lower
turkish: false
punctuation: strip
apostrophes: inside
digits: keep
unspaced: keep
"""


@pytest.mark.parametrize("deleted", ["nothing", "# How", "digits"])
def test_the_first_releases_files_keep_their_words_and_fingerprints(tmp_path, deleted):
    lines = [line for line in FIRST_RELEASE_RULES.splitlines() if not line.startswith(deleted)]
    rules = Normalizer.load(write(tmp_path / "rules.yaml", "\n".join(lines)))
    assert " ".join(rules("col·lecció ինչո՞ւ 3.5 ג' բարև և")) == "col lecció ինչո ւ 3 5 ג բարև եւ"
    assert repr(rules) == (
        "Normalizer(case='lower', punctuation='strip', substitutions=('և -> եւ',), marks='keep', "
        "turkish=False, apostrophes='inside', digits='keep', unspaced='keep')"
    )
    rules.save(tmp_path / "copy.yaml")
    assert Normalizer.load(tmp_path / "copy.yaml") == rules


@pytest.mark.parametrize(
    ("rules", "text", "words"),
    [
        ('substitutions: ["և -> եւ"]', "բարև և արևը", "բարեւ եւ արեւը"),
        ('substitutions: ["ﬁ -> fi", "œ -> oe", "o -> oh"]', "ﬁne Œuvre o no", "fine oeuvre oh no"),
        ('characters: ["ё -> е", "ş -> ș"]', "Ёлка ещё s\u0327i", "елка еще și"),
        ('characters: ["ß -> sz", "ı -> e"]', "Maß MASS ılık It", "masz mass elek it"),
        ('characters: ["- ->", ". -> U+0020", "U+200C ->"]', "e-mail a.m. a\u200cb", "email a m ab"),
        ("characters: k -> c", "kat <unk> [knock]", "cat <UNK> [knock]"),
        ('characters: ["ё -> е"]\nsubstitutions: ["всё -> ёж"]', "Всё все", "еж еж"),
        ('substitutions: ["col -> x", "3 -> three"]', "col·lecció col. 3.5 3.", "col·lecció x 3.5 three"),
    ],
)
def test_characters_are_replaced_inside_words_and_words_only_whole(tmp_path, rules, text, words):
    normalizer = Normalizer.load(write(tmp_path / "rules.yaml", f"case: lower\n{rules}\n"))
    assert normalizer(text) == words.split()
    normalizer.save(tmp_path / "copy.yaml")
    assert Normalizer.load(tmp_path / "copy.yaml") == normalizer
