"""What a pretrained model learns to write for a transcript, and how what it writes is scored."""

import pytest

from asrkit.inference.fine_tuned import NormalizingPipeline
from asrkit.lang.graphs.lm_graphs import build_token_loop
from asrkit.lang.lexicon.pretrained import PretrainedPieces
from asrkit.lang.text.normalization import Normalizer
from asrkit.lang.text.styling import style_transcripts

RULES = Normalizer(marks="remove", digits="spell")


@pytest.mark.parametrize(
    ("transcript", "heard", "expected"),
    [
        ("WELL I MET NASA IS IT SO", "Well, I met NASA. Is it so?", "Well, I met NASA. Is it so?"),
        ("NASA IS WELL KNOWN", "NASA is well-known.", "NASA is well-known."),
        ("IT IS WELL SHOWN", "It is well-known.", "It is well shown."),
        ("I SEE LAYLA NOW", "I see Leela now.", "I see Layla now."),
        ("TWENTY FIVE OR SO", "25, or so.", "Twenty five, or so."),
        ("ZERO THREE FIVE", "Зери Фай.", "Zero three five."),
        ("GO ON", "Go on uh, go!", "Go on!"),
        ("DON'T [noise] GO <unk>", "Don’t go.", "Don't go."),
        ("AM 3 MAI FÜR 3,5 € ODER", "Am 3. Mai für 3,5 €, oder?", "Am 3. Mai für 3,5 €, oder?"),
        ("cómo estás muy bien", "¿Cómo estás? ¡Muy bien!", "¿Cómo estás? ¡Muy bien!"),
        ("ich weiß dass er kommt", "Ich weiß ja, dass er kommt.", "Ich weiß, dass er kommt."),
        ("est-ce que tu viens", "Et ce que tu viens?", "Est-ce que tu viens?"),
        ("我们今天", "我们今天。", "我们今天。"),
        ("NOTHING HEARD", "", "Nothing heard"),
        ("[noise]", "Yes.", ""),
        ("STOP; GO ON!", "Stop go on.", "Stop; go on!"),
        ("we met van Dyke", "We met, Van dyke.", "We met, van Dyke."),
        ("It’s 25 km [noise], no?", "Anything.", "It's 25 km, no?"),
    ],
)
def test_a_transcript_keeps_its_words_and_takes_only_the_style_that_it_lacks(transcript, heard, expected):
    assert style_transcripts({transcript: heard}, RULES) == {transcript: expected}


def test_a_misheard_word_gets_the_case_that_it_has_where_it_was_heard():
    heard = {"die größe zählt": "Die Größe zählt.", "welche größe": "Welche grüßen?"}
    styled = style_transcripts(heard, Normalizer("lower"))
    assert styled["welche größe"] == "Welche Größe?"


def test_a_transliteration_is_learnt_as_it_stands():
    assert style_transcripts({"kAn Ely": "Can Ali."}, Normalizer("keep", "keep")) == {"kAn Ely": "kAn Ely"}


def test_a_mark_that_the_pieces_lack_is_dropped_without_joining_two_words(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    library = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate("▁ab-,")}, []))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    (tmp_path / "tokenizer.json").write_text(library.to_str(), "utf-8")
    pieces = PretrainedPieces(tmp_path / "tokenizer.json")
    assert ["".join(pieces.spell(word)) for word in ("„ab“,", "a—b", "a-b", "—")] == [
        "▁ab,",
        "▁a▁b",
        "▁a-b",
        "",
    ]
    assert pieces.missing_letters(["„aŋ“ 3"]) == ["3", "ŋ"]


@pytest.mark.parametrize(
    ("rules", "written", "ref", "expected"),
    [
        (RULES, "In 1990, well-known.", "IN NINETEEN NINETY WELL KNOWN", "IN NINETEEN NINETY WELL KNOWN"),
        (RULES, "It is 13.", "IT IS THIRTY", "IT IS THIRTEEN"),
        (Normalizer("lower", language="de"), "Die Straße 3.", "die straße drei", "die straße drei"),
        (Normalizer("keep", "keep"), "Yes, sir.", "Yes sir.", "Yes, sir."),
    ],
)
def test_written_words_are_scored_by_the_rules_of_the_corpus(rules, written, ref, expected):
    pipeline = NormalizingPipeline(build_token_loop(["<blk>", "a"]), rules=rules)
    assert pipeline.normalize(written.split(), ref.split()) == expected.split()
