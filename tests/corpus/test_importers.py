import json

import numpy as np
import pytest
import soundfile

from asrkit.core import AsrkitError
from asrkit.corpus.checking.inventory import KINDS, NOTED, recording_entry, supervision_entry
from asrkit.data.audio.cuts import make_cut, read_cut
from tests import corpus_forms as forms
from tests.corpus_forms import Said
from tests.programs import speak
from tests.variants import SAVED_AS, write

TEXTS = ["Él dijo, sí", "null", "NA", 'she said "no', "1984; or so", "ça va"]
SMALL = [
    Said(f"s{n % 3}-{n}", f"s{n % 3}", TEXTS[n % 6], speak("LO HI NO ION"[: 6 + n % 6] + "N" * (n // 6)))
    for n in range(9)
]


def contents(inventory):
    return sorted((each.text, round(each.duration, 3)) for each in inventory.utterances())


def expected(corpus):
    return sorted((each.text, round(each.duration, 3)) for each in corpus)


def faults(inventory):
    return {
        kind: count for kind, count in inventory.problems.counts.items() if count and KINDS[kind] != NOTED
    }


def samples_of(inventory, utterance):
    recording = inventory.recording(utterance.recording)
    entry = recording_entry(recording, inventory.conversions)
    return read_cut(make_cut(entry, supervision_entry(utterance, recording)))[0]


@pytest.fixture(scope="module")
def an4(unpacked):
    return forms.an4(unpacked("an4") / "an4")[:130]


@pytest.mark.parametrize("form", forms.FORMS, ids=lambda form: form.__name__)
def test_an4_is_the_same_in_every_form(an4, form, tmp_path, checked):
    inventory = checked(form(tmp_path, an4))
    assert contents(inventory) == expected(an4) and not faults(inventory)
    found = list(inventory.utterances())
    assert form in forms.TIMED_FORMS or {each.id for each in found} == {each.id for each in an4}
    assert {each.speaker for each in found} == {each.speaker for each in an4}
    last = max(found, key=lambda each: each.duration)
    said = next(each for each in an4 if (each.text, each.speaker) == (last.text, last.speaker))
    np.testing.assert_allclose(
        samples_of(inventory, last)[: len(said.samples) - 16], said.samples[:-16], atol=1e-4
    )


@pytest.mark.parametrize(
    "form",
    [form for form in forms.FORMS if "lhotse" not in form.__name__ and form != forms.shar],
    ids=lambda f: f.__name__,
)
def test_every_way_of_saving_gives_the_same(form, tmp_path, checked):
    corpus = form(tmp_path, SMALL)
    files = {
        p: p.read_text(encoding="utf-8")
        for p in tmp_path.rglob("*")
        if p.is_file() and p.suffix not in (".wav", ".flac")
    }
    for name, saved in SAVED_AS.items():
        if name == "tabs" and form in (forms.common_voice, forms.hugging_face):
            continue  # there they would make columns, or another path
        for path, text in files.items():
            write(path, saved(text))
        inventory = checked(corpus)
        assert (name, contents(inventory), faults(inventory)) == (name, expected(SMALL), {})


@pytest.fixture
def two_files(tmp_path):
    (tmp_path / "my wavs").mkdir()
    for name in ("a", "b"):
        soundfile.write(tmp_path / "my wavs" / f"{name}.wav", speak("LO HI NO ION"), 16000)
    return tmp_path


@pytest.mark.parametrize(
    "table",
    [
        'path,start,end,text\nmy wavs/a.wav,0.25,1.5,"Well, ""yes"""\nmy wavs/b.wav,0,-1,NA\n',
        'My recordings\n\nTEXT;End;Start;File Name\n"Well, ""yes""";1,5;0,25;my wavs\\a.wav\n;;;\nNA;-1;0;my wavs\\b.wav\n',
        'path\ttext\tstart\tend\nmy wavs/a.wav\t"Well,\n\t""yes"""\t0.25\t1.5\nmy wavs/b.wav\t\x1b[32mNA&nbsp;\n',
        'sep=,\n"audio","offset","duration","sentence",\n"my wavs/a",0.25,1.25,"Well,\n""yes""",\nmy wavs/b,,,NA,\n',
        'path\tstart\tend\ttext\nC:\\Users\\x\\my wavs\\a.wav\t00:00.25\t0:01,5\tWell, "yes"\n/gone/my wavs/b.wav\t\t\tNA\n',
        '"wav"\t"begin"\t"stop"\t"words"\n"my wavs/a.wav"\t0.25\t1.5\t"Well, ""yes"""\n"my wavs/b.wav"\t0\t1.8\t"NA"\n',
    ],
)
def test_tables_as_spreadsheets_save_them(two_files, checked, table):
    write(two_files / "table.csv", table)
    inventory = checked(two_files)
    assert contents(inventory) == [("NA", 1.8), ('Well, "yes"', 1.25)] and not faults(inventory)


@pytest.mark.parametrize("mark", ",\t")
def test_an_open_quote_swallows_no_row(two_files, checked, mark):
    table = write(
        two_files / "t.csv", 'path,text\nmy wavs/a.wav,"so it\nmy wavs/b.wav,goes"\n'.replace(",", mark)
    )
    assert [text for text, _ in contents(checked(table))] == ['"so it', 'goes"']


def test_what_is_ambiguous_is_named(two_files, checked):
    with pytest.raises(AsrkitError, match=r"t\.csv:1: the table has no header.*--columns text="):
        checked(write(two_files / "t.csv", "my wavs/a.wav,anna,hello\n"))
    with pytest.raises(AsrkitError, match=r't\.csv:2: it has 4 cells.*\n.*t\.csv:3: "soon" is not a time'):
        checked(
            write(two_files / "t.csv", "path,start,text\nmy wavs/a.wav,0,5,hello\nmy wavs/b.wav,soon,hello\n")
        )


def test_segments_may_overlap_end_at_minus_one_or_overrun_a_little(two_files, checked):
    write(two_files / "wav.scp", "r my wavs/a.wav\nr my wavs/b.wav\n")
    spans = {
        "one": "0 1",
        "two": "0.5 -1",
        "three": "1 2",
        "four": "1 9",
        "five": "1 0.5",
        "six": "1",
        "mute": "0 0.2",
    }
    write(two_files / "segments", "".join(f"{key} r {span}\n" for key, span in spans.items()))
    write(
        two_files / "text", "".join(f"{key} {key}\n" for key in [*list(spans)[:-1], "seven"]) + "one again\n"
    )
    inventory = checked(two_files)
    assert contents(inventory) == [("one", 1.0), ("three", 0.8), ("two", 1.3)]
    assert faults(inventory) == {"duplicate": 2, "segment outside its recording": 2} | dict.fromkeys(
        ("unreadable line", "no transcript", "missing audio", "segment past the end"), 1
    )
    assert f"{two_files / 'text'}:4 and {two_files / 'segments'}:4: " in "".join(inventory.problems.lines())


def test_two_recordings_with_one_id_are_both_kept(two_files, checked):
    inventory = checked(
        write(two_files / "t.csv", "id,path,text\nx,my wavs/a.wav,one\nx,my wavs/b.wav,two\n")
    )
    assert [each.id for each in inventory.utterances()] == ["x", "my_wavs-x"] and faults(inventory) == {
        "duplicate id": 1
    }


@pytest.mark.parametrize("form", ["kaldi", "lhotse"])
def test_a_command_runs_only_when_allowed(two_files, checked, form):
    command = "touch ran && cat 'my wavs/a.wav'"
    if form == "kaldi":
        write(two_files / "wav.scp", f"a {command} |\n")
        write(two_files / "text", "a hello\n")
    else:
        source = {"type": "command", "channels": [0], "source": command}
        write(two_files / "recordings.jsonl", json.dumps({"id": "a", "sources": [source]}))
        said = {"id": "a", "recording_id": "a", "start": 0, "duration": 1.8, "text": "hello"}
        write(two_files / "supervisions.jsonl", json.dumps(said))
    with pytest.raises(AsrkitError, match="give --allow-commands"):
        checked(two_files)
    assert not (two_files / "ran").exists()
    inventory = checked(two_files, allow_commands=True)
    (two_files / "ran").unlink()
    assert (
        len(samples_of(inventory, next(inventory.utterances()))) == 28800 and not (two_files / "ran").exists()
    )


def test_lhotse_renders_mixed_and_perturbed_cuts(tmp_path, checked):
    from lhotse import CutSet

    first, second, third = list(forms.cut_set(tmp_path, SMALL))[:3]
    cuts = [first.perturb_speed(0.9), second.append(third)]
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    inventory = checked(tmp_path)
    assert contents(inventory) == expected([each for cut in cuts for each in cut.supervisions])
    found = next(inventory.utterances("id = ?", third.supervisions[0].id))
    np.testing.assert_allclose(samples_of(inventory, found), third.load_audio()[0], atol=1e-4)


def test_lhotse_prepares_a_corpus_by_name(unpacked, checked):
    folder = unpacked("yesno") / "waves_yesno"
    inventory = checked(folder, lhotse_corpus="yesno")
    assert inventory.count() == 60 and len(list(inventory.utterances("split = 'test'"))) == 30
    with pytest.raises(AsrkitError, match="Did you mean yesno"):
        checked(folder, lhotse_corpus="yesnoo")
    with pytest.raises(AsrkitError, match="give --lhotse-corpus NAME"):
        checked(folder)


@pytest.mark.parametrize("form", ["subtitles", "voices", "table", "kaldi"])
def test_each_side_of_a_call_keeps_its_channel(tmp_path, checked, form):
    sides = [speak(text, 8000) for text in ("LOLOLO      ", "      HIHIHI")]
    soundfile.write(tmp_path / "call.wav", np.stack(sides, 1), 8000)
    if form == "subtitles":
        write(tmp_path / "call-A.srt", "1\n00:00:00,000 --> 00:00:01,000\nlo\n")
        write(tmp_path / "call-B.srt", "1\n00:00:00,800 --> 00:00:01,800\nhi\n")
    elif form == "voices":
        write(
            tmp_path / "call.vtt", "WEBVTT\n\n00:00.8 --> 00:01.8\n<v A>hi\n\n00:00.0 --> 00:01.0\n<v B>lo\n"
        )
    elif form == "table":
        write(
            tmp_path / "t.tsv",
            "path\tchannel\tstart\tend\ttext\ncall.wav\tA\t0\t1\tlo\ncall.wav\t1\t0.8\t1.8\thi\n",
        )
    else:
        write(tmp_path / "wav.scp", "a call.wav\nb call.wav\n")
        write(tmp_path / "reco2file_and_channel", "a call A\nb call B\n")
        write(tmp_path / "text", "a lo\nb hi\n")
    inventory = checked(tmp_path)
    assert {each.text: each.channel for each in inventory.utterances()} == {"lo": 0, "hi": 1}
    heard = samples_of(inventory, next(inventory.utterances("text = 'hi'")))
    np.testing.assert_allclose(heard[-8000:], sides[1][-8000:], atol=1e-4)


def test_subtitles_keep_numbers_that_are_said_and_drop_rolled_lines(two_files, checked):
    folder = two_files / "my wavs"
    write(
        folder / "a.srt",
        "1\n0:00:00,0 --> 0:00:01,0\n{\\an8}Tom &amp; I\n42\n\n2\n0:00:01,0 --> 0:00:01,5\n7\n",
    )
    rolled = (
        "0.0 --> 0.8\none<00:00:00.4><c> two</c>",
        "0.8 --> 0.81\none two",
        "0.81 --> 1.8\none two\nsix<0:01.0> ten",
    )
    write(folder / "b.vtt", "WEBVTT\n\n" + "\n\n".join(rolled))
    assert contents(checked(folder)) == [("7", 0.5), ("Tom & I 42", 1.0), ("one two", 0.8), ("six ten", 0.99)]


def test_a_tier_of_words_is_joined_at_its_pauses(two_files, checked):
    words = '0 0.4 "one" 0.4 0.8 "two" 0.8 1.3 "sil" 1.3 1.8 "six"'
    write(
        two_files / "my wavs" / "a.TextGrid",
        f'"ooTextFile" "TextGrid" 0 1.8 <exists> 1 "IntervalTier" "words" 0 1.8 4 {words}',
    )
    write(
        two_files / "my wavs" / "b.TextGrid",
        '"ooTextFile" "TextGrid" 0 1.8 <exists> 1\n"IntervalTier" "x" 0 1.8 4 0',
    )
    inventory = checked(two_files)
    assert contents(inventory) == [("one two", 0.8), ("six", 0.5)]
    assert "b.TextGrid: the TextGrid is cut short" in "".join(inventory.problems.lines())


def test_what_only_looks_like_a_table_is_not_read_as_one(two_files, checked):
    folder = two_files / "my wavs"
    write(folder / "a.txt", "a, b")
    write(folder / "b.txt", "b")
    write(folder / "speakers.csv", "file,speaker\na.wav,anna\nb.wav,bert\n")
    write(folder / "sizes.csv", "a.wav,1,2\n")
    assert contents(checked(folder)) == [("a, b", 1.8), ("b", 1.8)]


def test_a_json_array_is_read_with_its_lines(two_files, checked):
    rows = [{"path": f"my wavs/{name}.wav", "text": text} for name, text in (("a", "one } two"), ("b", None))]
    inventory = checked(write(two_files / "all.json", json.dumps(rows, indent=2)))
    assert contents(inventory) == [("one } two", 1.8)] and "all.json:6: there is no word" in "".join(
        inventory.problems.lines()
    )
