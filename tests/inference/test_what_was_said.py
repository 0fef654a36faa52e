"""segment and grammars, with a network whose output is scripted, so that each letter's evidence is known."""

import dataclasses
import string

import numpy as np
import pytest
import soundfile

from asrkit.data.utterances import read_manifest
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.result import NetworkOutput
from asrkit.inference import Model, Network, Transcriber
from asrkit.inference.labelling.loose_text import read_loose_text
from asrkit.inference.labelling.segment import segment
from asrkit.inference.model_parts import Language
from tests.variants import write

TABLE = TokenTable(["_", "|", *string.ascii_uppercase], separator="|")
FRAME = 0.04
PAUSE = "_" * 25
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class ScriptedNetwork(Network):
    capabilities = frozenset({"transcription", "frame scores", "alignment"})
    frame_seconds = FRAME
    table = TABLE

    def __init__(self, log_probs):
        super().__init__("scripted")
        self.log_probs = log_probs

    def compute_output(self, samples, rate):
        return NetworkOutput(self.log_probs)


def scripted(script, faint=3.0):
    """Return a transcriber that recognises `script`, and audio of its length.

    A letter leads the other tokens by 12 natural-log units, and a small one by `faint`. _ is blank, and ? a faint one.
    """
    columns = "_ " + string.ascii_uppercase
    logits = np.zeros((2 * len(script), len(columns)))
    logits[1::2, 0] = 12
    for index, letter in enumerate(script):
        is_faint = letter == "?" or letter.islower() or (letter == " " and script[index + 1].islower())
        logits[2 * index, columns.index(letter.upper().replace("?", "_"))] = faint if is_faint else 12
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    network = ScriptedNetwork(log_probs)
    samples = np.random.default_rng(0).normal(0, 0.1, round(len(logits) * FRAME * 16000))
    return Transcriber(Model(network, Language(network)), vad=False), samples


def segmented(folder, script, text):
    transcriber, samples = scripted(script, faint=1.5)
    soundfile.write(folder / "a.wav", samples, 16000)
    segment(transcriber, folder / "a.wav", write(folder / "a.txt", text), folder / "out", "en", {})
    return [entry["text"] for entry in read_manifest(folder / "out" / "supervisions.jsonl.gz")]


@pytest.mark.parametrize(
    ("said", "written"),
    [("COULD not TAKE", "could take"), ("COULD never TAKE", "could also take")],
)
def test_a_sentence_whose_short_word_differs_from_the_text_is_left_out(tmp_path, said, written):
    right = "THE MAN LAY STILL IN HIS BED ALL DAY"
    script = f"{right}{PAUSE} BUT WE {said} OUR EYES OFF HIM{PAUSE}"
    kept = segmented(tmp_path, script, f"{right}.\nBut we {written} our eyes off him.")
    assert kept == [right]
    assert "the model hears other words here" in (tmp_path / "out" / "left-out.log").read_text()


@pytest.mark.parametrize(
    ("said", "written"),
    [
        ("not", "not"),
        ("ONE QUARTER", "1/4"),
        ("TWO AND A HALF", "2½"),
        ("HUNDRED DOLLAR", "$100"),
        ("DISGRACE", "dis-\ngrace"),
    ],
)
def test_an_utterance_has_the_words_as_they_were_said(tmp_path, said, written):
    script = f"HE SPOKE OF {said} FOR A LONG TIME"
    assert segmented(tmp_path, script, f"He spoke of {written} for a long time.") == [script.upper()]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dis- \r\n\f grace", "DISGRACE"),
        ("dis- grace", "DISGRACE"),
        ("Pickwick\N{SOFT HYPHEN}\nian", "PICKWICKIAN"),
        ("well-\nknown", "WELL KNOWN"),
        ("pre- and post", "PRE AND POST"),
        ("Anglo-\nSaxon", "ANGLO SAXON"),
        ("co-op co-\nop", "CO OP CO OP"),
    ],
)
def test_a_hyphen_at_a_line_end_joins_a_word_unless_it_is_the_words_own(tmp_path, text, words):
    lexicon = {word: [("▁", *word)] for word in ("DIS", "GRACE", "DISGRACE", "WELL", "KNOWN")}
    tokenizer = dataclasses.replace(TABLE.tokenizer(), lexicon=lexicon)
    read = read_loose_text(write(tmp_path / "a.txt", text), tokenizer, "en")
    assert " ".join(spoken for word in read for spoken in word.readings[0]) == words


def sentences(script, grammar, faint=3.0):
    transcriber, samples = scripted(script, faint)
    return transcriber.transcribe(samples, 16000, grammar=grammar).matches


def test_sentences_a_second_apart_are_all_found_beside_other_speech(caplog):
    said = ["LIGHTS ON", "STOP", "WHAT A DAY", "LIGHTS OFF", "STOP"]
    found = sentences(("_" * 12 + " ").join(said), ["lights on", "lights off", "stop"])
    assert [match.text for match in found] == ["lights on", "stop", "lights off", "stop"]
    assert [match.start for match in found] == pytest.approx([0, 1.76, 4.96, 6.8], abs=0.15)
    assert "the grammar rejected the sound from 2.6 s" in caplog.text


def test_a_pause_within_a_sentence_does_not_part_it():
    found = sentences(f"ONE{PAUSE} TWO{PAUSE} ONE", "#JSGF V1.0; public <number> = (one | two)+;")
    assert [match.text for match in found] == ["one two one"]


def test_a_short_word_may_be_misheard_by_a_model_that_is_unsure_but_not_by_one_that_is_sure(caplog):
    assert [match.text for match in sentences("SEven", DIGITS)] == ["seven"]
    assert [match.text for match in sentences("SEfin", DIGITS, faint=3.5)] == ["seven"]
    assert not caplog.text
    assert sentences("SEFIN", DIGITS) == ()
    assert '("seven", confidence 0.0' in caplog.text


def test_a_sentence_must_fit_better_than_silence():
    assert sentences("??????", DIGITS) == ()
