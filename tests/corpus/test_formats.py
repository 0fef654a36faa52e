"""Published layouts and ordinary tables are read with no flag. An ambiguous table is refused with one that works."""

import json
import re
import shlex

import numpy as np
import openpyxl
import pytest
import soundfile

from asrkit.core import AsrkitError
from asrkit.corpus.importers.clips import Audio, Clip
from asrkit.corpus.importers.formats import FORMATS, CorpusFormat
from tests.variants import write

HELLO, DAY = ("hello there", 0, 6), ("good day", 0, 6)
SEGMENTS = [("hello there", 0.5, 2.5), ("good day", 3, 5)]


@pytest.fixture
def corpus(tmp_path):
    """Return a function that writes text files, and 6 s of noise at 8 kHz for each audio file."""

    def make(files, audio=("a1.wav", "a2.wav")):
        for name in (*audio, *files):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        for seed, name in enumerate(audio):
            soundfile.write(tmp_path / name, np.random.default_rng(seed).normal(0, 0.1, 48000), 8000)
        for name, text in files.items():
            write(tmp_path / name, text)
        return tmp_path

    return make


def spans(inventory):
    return [(each.text, each.start, each.start + each.duration) for each in inventory.utterances()]


def test_a_new_format_is_one_entry_in_the_table(corpus, checked, request):
    def read(path, context):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            text, _, name = line.partition(" @ ")
            yield Clip(Audio(context.audio_finder(path).locate(name)), text, f"{path}:{number}")

    folder = corpus({"train.said": "hello there @ a1\nlost @ a9\n", "test.said": "good day @ a2\n"})
    with pytest.raises(AsrkitError, match="no usable audio"):
        checked(folder)
    FORMATS.append(CorpusFormat("my format", r".*\.said", read))
    request.addfinalizer(FORMATS.pop)

    inventory = checked(folder)
    assert {each.text: each.set_name for each in inventory.utterances()} == {
        "hello there": "train",
        "good day": "test",
    }
    assert inventory.import_summary[0].startswith("read as my format (3 utterances)")
    assert re.search(r"train\.said:2: \S+a9 does not exist", "".join(inventory.problems.lines()))
    assert spans(checked(folder / "test.said")) == [DAY]


PUBLISHED = {
    "LibriSpeech": (
        {
            "train-clean/1/2/1-2.trans.txt": "1-2-0 hello there",
            "test-clean/3/4/3-4.trans.txt": "3-4-0 good day",
        },
        ["train-clean/1/2/1-2-0.flac", "test-clean/3/4/3-4-0.flac"],
        ["1", "3"],
    ),
    "LibriTTS": (
        {
            "train/1/2/1_2.trans.tsv": "1_2_0_0\tHi!\thello there",
            "train/1/2/1_2.book.tsv": "1_2_0_0\tHi!\thello there\ttrue",
            "test/3/4/3_4.trans.tsv": "3_4_0_0\tG'day\tgood day",
        },
        ["train/1/2/1_2_0_0.wav", "test/3/4/3_4_0_0.wav"],
        ["1", "3"],
    ),
    "MLS": (
        {
            "train/transcripts.txt": "1_2_0\thello there",
            "train/segments.txt": "1_2_0\tbook.mp3\t10\t16",
            "test/transcripts.txt": "3_4_0\tgood day",
        },
        ["train/audio/1/2/1_2_0.flac", "test/audio/3/4/3_4_0.flac"],
        ["1", "3"],
    ),
    "OpenSLR": (
        {"train/line_index.tsv": "enf_01_1\t\thello there", "test/line_index.csv": "EN1, enf_03_1, good day"},
        ["train/enf_01_1.wav", "test/enf_03_1.wav"],
        ["enf_01", "enf_03"],
    ),
    "Festvox": (
        {"train/etc/txt.done.data": '( a1 "hello there" )', "test/etc/txt.done.data": '( a1 "good day" )'},
        ["train/wav/a1.wav", "test/wav/a1.wav"],
        ["", ""],
    ),
    "trn": (
        {
            "etc/x_train.transcription": "<s> hello there </s> (a1)",
            "etc/x_test.transcription": "good day (a2)",
        },
        ["wav/a1.wav", "wav/a2.wav"],
        ["", ""],
    ),
    "TED-LIUM": (
        {
            "train/stm/a1.stm": "a1 1 ann 0 3 <o,f0,female> hello there",
            "test/stm/a2.stm": "a2 1 bo 1 3 good day",
        },
        ["train/sph/a1.wav", "test/sph/a2.wav"],
        ["ann", "bo"],
    ),
    "Speech Commands": (
        {"validation_list.txt": "", "testing_list.txt": "good day/bo_nohash_0.wav"},
        ["hello there/ann_nohash_0.wav", "good day/bo_nohash_0.wav", "_background_noise_/tap.wav"],
        ["ann", "bo"],
    ),
    "AISHELL": (
        {"transcript/all.txt": "S1W1 hello there\nS2W1 good day"},
        ["wav/train/S1/S1W1.wav", "wav/test/S2/S2W1.wav"],
        ["", ""],
    ),
    "Common Voice": (
        {
            "train.tsv": "client_id\tpath\tsentence\nann\ta1.wav\thello there",
            "test.tsv": "client_id\tpath\tsentence\nbo\ta2.wav\tgood day",
            "validated.tsv": "client_id\tpath\tsentence\nann\ta1.wav\thello there",
            "other.tsv": "client_id\tpath\tsentence\ncy\ta3.wav\tsee you",
            "clip_durations.tsv": "clip\tduration[ms]\na1.wav\t6000",
        },
        ["clips/a1.wav", "clips/a2.wav", "clips/a3.wav"],
        ["ann", "bo"],
    ),
}


@pytest.mark.parametrize(("files", "audio", "speakers"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_published_layout_gives_its_splits_and_speakers(corpus, checked, files, audio, speakers):
    found = sorted(
        (each.split, each.text, each.speaker) for each in checked(corpus(files, audio)).utterances()
    )
    assert found == [("test", "good day", speakers[1]), ("train", "hello there", speakers[0])]


def test_a_workbooks_sheets_are_its_splits(corpus, checked):
    book = openpyxl.Workbook()
    book.active.append(["File", "Gender"])
    book.active.append(["a1.wav", "female"])
    for name, row in (
        ("train", ["a1.wav", "hello there"]),
        ("test", ["a2.wav", "good day"]),
        ("all", ["a2.wav", "x"]),
    ):
        sheet = book.create_sheet(name)
        for cells in (["My recordings"], ["File", "Text"], row):
            sheet.append(cells)
    book.save(corpus({}) / "m.xlsx")
    found = {each.text: each.split for each in checked(corpus({})).utterances()}
    assert found == {"hello there": "train", "good day": "test"}


ROWS = [{"path": "a1.wav", "text": "hello there"}, {"path": "a2.wav", "text": "good day"}]
ORDINARY = {
    "ids and words": ("m.txt", "a1 hello there\na2 good day", [HELLO, DAY]),
    "the text first": ("m.txt", "hello there|a1.wav\ngood day|a2.wav", [HELLO, DAY]),
    "LJSpeech": ("m.csv", "a1|Hello there!|hello there\na2|good day|", [HELLO, DAY]),
    "unquoted prose": ("m.csv", "a1.wav,well, yes\na2.wav,good day", [("well, yes", 0, 6), DAY]),
    "quotes as text": ("m.tsv", 'path\tsentence\na1.wav\t"hi\na2.wav\t"so"', [('"hi', 0, 6), ('"so"', 0, 6)]),
    "normalised text": (
        "m.csv",
        "path,text,normalized_text\na1.wav,Hi,hello there\na2.wav,good day,",
        [HELLO, DAY],
    ),
    "scores": (
        "m.csv",
        "path,text,wer,snr\na1.wav,hello there,1.5,22.5\na2.wav,good day,0.0,31",
        [HELLO, DAY],
    ),
    "GigaSpeech": ("m.csv", "path,begin_time,end_time,text\na1.wav,90,96,hello there", [HELLO]),
    "onset and offset": ("m.csv", "path,onset,offset,text\na1.wav,3,5,good day", SEGMENTS[1:]),
    "records under a key": ("m.json", json.dumps({"version": 1, "data": ROWS}, indent=1), [HELLO, DAY]),
    "texts by file": ("m.json", json.dumps({"a1.wav": "hello there", "a2.wav": "good day"}), [HELLO, DAY]),
}


@pytest.mark.parametrize(("name", "text", "expected"), ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_table_needs_no_flag(corpus, checked, name, text, expected):
    assert spans(checked(corpus({name: text}))) == expected


AMBIGUOUS = {
    "milliseconds": (
        "path,start,end,text\na1.wav,500,2500,hello there\na1.wav,3000,5000,good day",
        2,
        SEGMENTS,
    ),
    "unknown times": ("path,t 0,t 1,text\na1.wav,0.5,2.5,hello there\na2.wav,3,5,good day", 2, SEGMENTS),
    "an unknown end": ("path,start,bis,text\na1.wav,0.5,2.5,hello there\na2.wav,3,5,good day", 2, SEGMENTS),
    "a label": ("path,label\na1.wav,hello there\na2.wav,good day", 2, [HELLO, DAY]),
    "two texts": (
        "path,text,sentence\na1.wav,hello there,hallo du\na2.wav,good day,guten Tag",
        2,
        [HELLO, DAY],
    ),
    "no header": ("a1.wav|0|hello there\na2.wav|1|good day", 1, [HELLO, DAY]),
    "three questions": (
        "wo;von;bis;was\na1.wav;500;2500;hello there\na2.wav;3000;5000;good day",
        2,
        SEGMENTS,
    ),
}


@pytest.mark.parametrize(("text", "line", "expected"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_an_ambiguous_table_is_refused_with_its_line_and_a_flag_to_paste(
    corpus, checked, text, line, expected
):
    folder = corpus({"m.csv": text})
    flags = [None]
    while len(flags) <= 4:
        try:
            inventory = checked(folder, columns=flags[-1])
            break
        except AsrkitError as error:
            assert str(error).startswith(f"{folder}/m.csv:{line}: ")
            flags.append(shlex.split(str(error).partition("--columns ")[2])[0])
    assert len(flags) > 1 and spans(inventory) == expected


def test_a_row_with_an_unquoted_comma_or_line_break_is_left_out_whole(corpus, checked):
    text = "path,text\na1.wav,1,000 men\na2.wav,good day\na3.wav,see\nyou soon\n"
    inventory = checked(corpus({"m.csv": text}, ["a1.wav", "a2.wav", "a3.wav"]))
    assert spans(inventory) == [DAY]
    assert re.search(
        r"m\.csv:2: it has 3 cells.*m\.csv:4: its text seems to go on", "".join(inventory.problems.lines())
    )


def test_a_test_set_that_cannot_be_read_is_not_dropped(corpus, checked):
    folder = corpus(
        {"train.csv": "path,text\na1.wav,hello there", "test.csv": "path,x,y\na2.wav,good day,bo"}
    )
    with pytest.raises(AsrkitError, match=r"test\.csv:2: .*--columns text=x"):
        checked(folder)
