"""Phrases, grammars and spotting, on whole files and on streams."""

import json

import numpy as np
import pytest
import soundfile

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.inference import Transcriber
from tests.programs import HEADS, error_counts, speak
from tests.variants import write

GRAMMAR = """#JSGF V1.0;
grammar tones;
public <twice> = (lo lo {low} | hi hi {high}) [no];
"""


def both_ways(transcriber, text, **biasing):
    """Return the transcriptions of a whole file and of a stream."""
    samples = speak(text)
    stream = transcriber.stream(16000, **biasing)
    for block in np.array_split(samples, 7):
        stream.accept(block)
    return transcriber.transcribe(samples, 16000, **biasing), stream.finish()


@pytest.mark.parametrize("head", HEADS)
def test_a_listed_word_is_found_and_written_as_in_the_list(exports, head):
    transcriber = Transcriber(exports(head)[1], runtime="onnx", vad=False)
    sound = "ion" if "characters" in head else "/I O N/"
    for found in both_ways(transcriber, " LO ION HI NO ", phrases=[f"Ïon-9 = {sound} :2", "Hi No", "lo hi"]):
        assert found.text == "LO Ïon-9 Hi No"
        assert found.words[0].end <= found.words[1].start < found.words[1].end <= found.words[2].start
    assert transcriber.transcribe(speak(" LO ION HI NO "), 16000).text == "LO ION HI NO"


@pytest.mark.parametrize("head", HEADS)
def test_a_grammar_gives_its_sentence_or_nothing(exports, head):
    transcriber = Transcriber(exports(head)[1], vad=False)
    for found in both_ways(transcriber, " HI HI NO ", grammar=GRAMMAR):
        (match,) = found.matches
        assert (found.text, match.rule, match.tags) == ("hi hi no", "twice", ("high",))
        assert match.confidence > 0.9
    for found in both_ways(transcriber, " ION NO ION ", grammar=GRAMMAR):
        assert (found.text, found.matches) == ("", ())
    forced = transcriber.transcribe(speak(" HI ION HI "), 16000, grammar=["hi hi", "lo"], min_confidence=0)
    assert forced.text == "hi hi"


def test_spotting_finds_phrases_in_running_speech(exports):
    transcriber = Transcriber(exports("mmi")[1], vad=False)
    for found in both_ways(transcriber, " NO LO LO ION HI NO HI HI ", grammar=GRAMMAR, spot=True):
        assert [(match.text, match.tags) for match in found.matches] == [
            ("lo lo", ("low",)),
            ("hi hi", ("high",)),
        ]
        assert [match.start for match in found.matches] == pytest.approx([0.6, 3.0], abs=0.25)


@pytest.mark.parametrize("chunks", [[], ["--chunk-ms", "320"]])
def test_the_command_writes_the_matches(exports, tmp_path, capsys, chunks):
    soundfile.write(tmp_path / "a.wav", speak(" LO LO "), 16000)
    grammar = write(tmp_path / "tones.gram", GRAMMAR)
    words = [
        exports("mmi")[1],
        tmp_path / "a.wav",
        "--grammar",
        grammar,
        "--format",
        "json",
        "--vad",
        "false",
    ]
    main(["transcribe", *map(str, words), *chunks])
    (match,) = json.loads(capsys.readouterr().out)["matches"]
    assert (match["text"], match["rule"], match["tags"]) == ("lo lo", "twice", ["low"])


@pytest.mark.parametrize("flags", [[], ["--chunk-ms", 320], ["--method", "whole-lattice-rescoring"]])
def test_decode_takes_phrases(recipe, exports, tmp_path, capsys, flags):
    exp, _ = exports("mmi")
    recipe.decode(exp, *flags)
    plain, _ = error_counts(capsys.readouterr().out)
    recipe.decode(exp, *flags, "--phrases", write(tmp_path / "right", "Ion\nlo hi\n"))
    assert error_counts(capsys.readouterr().out)[0] <= plain
    recipe.decode(exp, *flags, "--phrases", write(tmp_path / "wrong", "eon = ion\n"), "--phrase-scale", 6)
    assert error_counts(capsys.readouterr().out)[0] > plain + 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"phrases": ["lo"], "grammar": ["hi"]}, "one of the two"),
        ({"spot": True}, "something to find"),
        ({"grammar": ["# none"]}, "has no phrase"),
        ({"grammar": ["hi"], "min_confidence": 2}, "from 0 to 1"),
        ({"phrases": "missing.txt"}, "missing.txt"),
    ],
)
def test_what_makes_no_sense_is_refused(exports, arguments, message):
    with pytest.raises(AsrkitError, match=message):
        Transcriber(exports("mmi")[1]).transcribe(speak(" LO "), 16000, **arguments)
