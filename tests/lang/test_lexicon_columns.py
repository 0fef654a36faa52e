import pytest

from asrkit.core import AsrkitError
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.text.normalization import Normalizer
from tests.variants import write

ICE_AND_CREAM = {"ice": ["AY S"], "cream": ["K R IY M"]}


def read(tmp_path, content):
    lexicon = read_lexicon(write(tmp_path / "lexicon.txt", content), Normalizer("lower"))
    return {word: [" ".join(spelling) for spelling in spellings] for word, spellings in lexicon.items()}


@pytest.mark.parametrize(
    "template",
    [
        "{}\t1\t{}",
        "{} 1 {}",
        "{} 0.5 {}",
        "{} 1e-05 {}",
        "{}\t0,5\t{}",
        "{} 250 {}",
        "{} 1 0.25 1 1.5 {}",
        "{} 1 1 1 1 {}",
        "{}\tnoun\t{}",
        "{}\t{}\t250",
    ],
)
def test_other_columns_are_not_phones_and_are_mentioned(tmp_path, messages, template):
    lines = [template.format(word, phones) for word, (phones,) in ICE_AND_CREAM.items()]
    assert read(tmp_path, "\n".join(lines)) == ICE_AND_CREAM
    assert "not used" in messages[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ice\t1.0\taI s\ncream\t0.9\tk r i m\nyn\t1.0\t1 n\n", "1 n"),
        ("ice 1.0 aI s\ncream 0.9 k r i m\nyn 1.0 1 n\n", "1 n"),
        ("ice 1 aI s\nyn 1 1 n\nys 1 1 s\n", "1 n"),
        ("ice aI s\nyn 1 n\nys 1 s\n", "1 n"),
        ("ice 0.5 aI s\nyn 1 n\nmyn m 1 n\n", "1 n"),
        ("ice 0.5 aI s\nyn 1 n\nno n o\n", "n"),
        ("ice 0.5 aI s\nyn j n\nno 0.5 n o\n", "j n"),
        ("ice 1 7\nyn 1 12 3\n", "1 12 3"),
    ],
)
def test_a_digit_is_a_phone_or_a_probability_by_the_whole_file(tmp_path, text, expected):
    assert read(tmp_path, text)["yn"] == [expected]


@pytest.mark.parametrize("separator", ["\t", "  ", " ", "\t1.0\t", " 0.5 "])
@pytest.mark.parametrize("phrase", ["ice cream", "ice cream sundae", "ice hockey"])
def test_a_phrase_is_named_and_left_out(tmp_path, messages, separator, phrase):
    text = f"ice|AY S\ncream|K R IY M\n{phrase}|AY S K R IY M\n".replace("|", separator)
    assert read(tmp_path, text) == ICE_AND_CREAM
    assert (
        f'1 of 3 entries are not one word once normalised, and are left out: "{phrase}" (line 3)'
        in messages[-1]
    )


def test_phones_that_are_also_words_stay_phones(tmp_path):
    text = "k k ey\ncake k ey k\nsil sil\nyes yes\nchat tSh a\n"
    assert [f"{word} {phones}" for word, (phones,) in read(tmp_path, text).items()] == text.splitlines()


@pytest.mark.parametrize("line", [b"cone", b"cone K #1", b"co\0ne K", b"cone <eps>"])
def test_one_bad_line_costs_that_line(tmp_path, messages, line):
    assert read(tmp_path, b"ice AY S\n" + line + b"\ncream K R IY M\n") == ICE_AND_CREAM
    assert len(messages) == 1 and "lexicon.txt:2: " in messages[0]


def test_one_line_in_latin_1_is_read_or_named(tmp_path, messages):
    lexicon = read(tmp_path, b"ice AY S\ncaf\xe9 K AE F EY\ncream K R IY M\n")
    assert lexicon.pop("café", None) == ["K AE F EY"] or "lexicon.txt:2: " in messages[0]
    assert lexicon == ICE_AND_CREAM


def test_headings_are_no_entry(tmp_path):
    assert read(tmp_path, "Word\tPronunciation\nice\tAY S\ncream\tK R IY M\n") == ICE_AND_CREAM


def test_an_entry_that_the_plain_word_outranks_and_a_lone_phone_are_named(tmp_path, messages):
    read(tmp_path, "in. IH N\nin IH N\nodd IHN\n" + "".join(f"w{index} N IH\n" for index in range(60)))
    assert '"in." (line 1)' in messages[0]
    assert '1 phone(s) are in only one entry: "IHN" (line 3)' in messages[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<eps> 0\nice 1\ncream 2\n", "table of symbols"),
        ("ice,AY S\ncream,K R IY M\n", 'not one word: "ice,AY"'),
        ("a A\n" * 100 + "b B #1\n" * 11, r":101: .* \(11 of 111 lines cannot be used\)"),
    ],
)
def test_a_file_that_is_misunderstood_is_refused(tmp_path, text, message):
    with pytest.raises(AsrkitError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["lexicon.txt", "lexiconp.txt", "english.dict"])
def test_a_folder_is_refused_with_the_file_to_give(tmp_path, name):
    write(tmp_path / name, "")
    write(tmp_path / "lexicon_disambig.txt", "")
    with pytest.raises(AsrkitError, match=f"is a folder. Give .*{name}"):
        read_lexicon(tmp_path, Normalizer())
