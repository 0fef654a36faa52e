"""segment and label, on tones whose times are known."""

import gzip
import os
import random
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile

from asrkit.core.outputs import RECORD
from asrkit.inference import Transcriber
from tests.failing_writes import files_in
from tests.inference.test_transcribe import asrkit, recorded
from tests.programs import WORDS, speak
from tests.variants import SAVED_AS, write

PAUSE = " " * 6
_draw = random.Random(3)
SENTENCES = [" ".join(_draw.sample(WORDS, 4) + _draw.sample(WORDS, 3)) for _ in range(6)]
LETTER_SECONDS = 0.15


def as_written(sentence):
    return f"“{sentence.capitalize()}!”"


def kept(folder):
    """Return the supervisions, after lhotse has checked them against their recordings."""
    recordings = lhotse.load_manifest(folder / "recordings.jsonl.gz")
    supervisions = lhotse.load_manifest(folder / "supervisions.jsonl.gz")
    lhotse.validate_recordings_and_supervisions(recordings, supervisions, read_data=True)
    return list(supervisions)


def said_in(spoken, supervision):
    return spoken[round(supervision.start / LETTER_SECONDS) : round(supervision.end / LETTER_SECONDS)].split()


@pytest.mark.parametrize("head", ["mmi", "transducer of characters"])
def test_only_what_the_audio_bears_out_is_kept(exports, tmp_path, head):
    spoken = PAUSE + PAUSE.join([*SENTENCES[:2], "NO NO NO NO NO NO", *SENTENCES[2:4]]) + PAUSE
    order = [SENTENCES[2], SENTENCES[3], "HI HI HI HI HI", SENTENCES[0], SENTENCES[1]]
    text = write(tmp_path / "book.txt", "* * *\n\n" + "\n".join(map(as_written, order)))
    audio = recorded(tmp_path / "my book.flac", spoken)
    asrkit("segment", exports(head)[1], audio, text, "--output-dir", tmp_path / "out")

    supervisions = kept(tmp_path / "out")
    assert " ".join(each.text for each in supervisions) == " ".join(SENTENCES[:4])
    for each in supervisions:
        assert each.text.split() == said_in(spoken, each) and 2 <= each.duration <= 20
    assert supervisions[-1].custom["written"].endswith(as_written(SENTENCES[3]))
    log = (tmp_path / "out" / "left-out.log").read_text()
    assert "what was heard is not in the text" in log and "were not heard, from" in log

    asrkit("new", tmp_path / "recipe", "--from", tmp_path / "out")
    assert (tmp_path / "recipe" / "prepare.sh").exists()


def test_texts_saved_in_any_way_and_subtitles_with_wrong_times_give_the_same(exports, tmp_path):
    text = "".join(f"{sentence.capitalize()}…\n" for sentence in SENTENCES[:2])
    subtitles = [f"{i + 1}\n01:00:0{i},000 --> 01:00:0{i},500\n<i>{SENTENCES[i]}</i>\n" for i in range(2)]
    texts = {f"{index}.txt": saved(text) for index, saved in enumerate(SAVED_AS.values())}
    texts["film.en.srt"] = "\n".join(subtitles)
    folder = tmp_path / "pairs"
    for name, content in texts.items():
        recorded(folder / f"{name.split('.')[0]}.wav", PAUSE + PAUSE.join(SENTENCES[:2]) + PAUSE)
        write(folder / name, content)
    recorded(folder / "alone.wav", " HI ")
    with pytest.raises(SystemExit, match=f"1 of {len(texts) + 1} failed"):
        asrkit("segment", exports("mmi")[1], folder, folder, "--output-dir", tmp_path / "out")
    assert [each.text for each in kept(tmp_path / "out")] == SENTENCES[:2] * len(texts)
    assert "alone.wav has no text" in (tmp_path / "out" / "left-out.log").read_text()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("* * *", [], "has no words"),
        ("привет мир", [], "can spell no word"),
        ("hi", ["--text-language", "xx"], 'cannot be spelt in "xx"'),
    ],
)
def test_a_text_of_no_use_gets_its_cause(exports, tmp_path, text, flags, message):
    files = [recorded(tmp_path / "a.wav", " HI "), write(tmp_path / "a.txt", text)]
    with pytest.raises(SystemExit, match=message):
        asrkit("segment", exports("mmi")[1], *files, "--output-dir", tmp_path / "out", *flags)


def test_another_programs_manifests_are_not_replaced(exports, tmp_path):
    write(tmp_path / "supervisions.jsonl.gz", "mine")
    with pytest.raises(SystemExit, match="would be lost"):
        asrkit("label", exports("mmi")[1], recorded(tmp_path / "a.wav", " HI "), "--output-dir", tmp_path)


def said(folder):
    return {each.recording_id: each.text for each in kept(folder)}


def test_a_second_run_adds_its_files_and_renews_only_its_own(exports, tmp_path):
    model, out = exports("mmi")[1], tmp_path / "out"
    for name, sentence in zip("ab", SENTENCES):
        audio = recorded(tmp_path / name / "talk.wav", PAUSE + sentence + PAUSE)
        asrkit("segment", model, audio, write(tmp_path / "talk.txt", sentence), "--output-dir", out)
    assert said(out) == {"talk": SENTENCES[0], "talk_2": SENTENCES[1]}
    assert SENTENCES[0] in (out / "report.html").read_text()

    asrkit("label", model, recorded(tmp_path / "b" / "talk.wav", " HI NO "), "--output-dir", out)
    assert said(out) == {"talk": SENTENCES[0], "talk_2": "HI NO"}
    assert ["model_labelled" in each.custom for each in kept(out)] == [False, True]

    (tmp_path / "b").rename(tmp_path / "moved")
    asrkit("label", model, tmp_path / "moved", "--output-dir", out)
    assert said(out) == {"talk": SENTENCES[0], "talk_2": "HI NO"}


def test_a_run_that_fails_keeps_the_earlier_results(exports, tmp_path):
    model, out = exports("mmi")[1], tmp_path / "out"
    audio = recorded(tmp_path / "audio" / "a.wav", " HI NO ")
    asrkit("label", model, audio, "--output-dir", out)
    before = files_in(out)
    with pytest.raises(SystemExit, match="mistyped: there is no such"):
        asrkit("label", model, tmp_path / "mistyped", "--output-dir", out)
    recorded(tmp_path / "audio" / "b.wav", " LO ")
    with pytest.raises(SystemExit, match="2 of 2 failed"):
        asrkit("segment", model, audio.parent, audio.parent, "--output-dir", out)
    assert files_in(out) == before


def test_corrected_labels_are_kept_and_an_earlier_releases_are_replaced(exports, tmp_path):
    command = [
        "label",
        exports("mmi")[1],
        recorded(tmp_path / "a.wav", " HI "),
        "--output-dir",
        tmp_path / "out",
    ]
    asrkit(*command)
    manifest = tmp_path / "out" / "supervisions.jsonl.gz"
    manifest.write_bytes(gzip.compress(gzip.decompress(manifest.read_bytes()).replace(b'"HI"', b'"HIGH"')))
    with pytest.raises(SystemExit, match=r"supervisions\.jsonl\.gz was changed"):
        asrkit(*command)
    assert said(tmp_path / "out") == {"a": "HIGH"}
    (tmp_path / "out" / RECORD).unlink()
    asrkit(*command)
    assert said(tmp_path / "out") == {"a": "HI"}


@pytest.mark.parametrize("command", ["label", "segment"])
def test_every_file_has_an_id_of_its_own_and_an_empty_one_stops_nothing(
    exports, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    takes = Path("takes")
    names = ["take 1", "take_1", os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8"), "good"]
    for name, sentence in zip(names, SENTENCES[1:]):
        recorded(takes / "new.wav", PAUSE + sentence + PAUSE).rename(takes / f"{name}.wav")
        write(takes / f"{name}.txt", sentence)
    (takes / "empty.wav").touch()
    write(takes / "empty.txt", "hi")
    more = ["--keep", 1] if command == "label" else [takes]
    asrkit(command, exports("mmi")[1], takes, *more, "--output-dir", "out")

    recordings = lhotse.load_manifest("out/recordings.jsonl.gz")
    found = {
        each.recording_id: (Path(recordings[each.recording_id].sources[0].source).stem, each.text)
        for each in lhotse.load_manifest("out/supervisions.jsonl.gz")
    }
    ids = ["takes/take%201.wav", "takes/take_1.wav", "takes/caf%E9.wav", "takes/caf%E8.wav", "good"]
    assert found == dict(zip(ids, zip(names, SENTENCES[1:])))


@pytest.fixture
def unlabelled(tmp_path):
    """Two clear recordings, and two in which LO and NO sound at once."""
    folder = tmp_path / "audio"
    for name in ("a", "c"):
        recorded(folder / f"{name}.wav", " HI NO HI ")
    for name in ("b", "d"):
        soundfile.write(folder / f"{name}.wav", (speak(" LO LO LO ") + speak(" NO NO NO ")) / 2, 16000)
    return folder


def test_the_most_confident_share_is_kept_and_marked(exports, unlabelled, tmp_path):
    asrkit("label", exports("mmi")[1], unlabelled, "--output-dir", tmp_path / "out", "--keep", 0.49)
    found = [(each.recording_id, each.text, each.model_labelled) for each in kept(tmp_path / "out")]
    assert found == [("a", "HI NO HI", True), ("c", "HI NO HI", True)]
    with pytest.raises(SystemExit, match="tuning"):
        asrkit("new", tmp_path / "recipe", "--from", tmp_path / "out")


def test_a_call_gives_an_utterance_for_each_speaker_and_plain_stereo_gives_one(exports, tmp_path):
    first = speak(" HI LO NO" + 21 * " " + "LO ")
    second = np.roll(speak("    ION HI" + 23 * " "), 1000)
    soundfile.write(tmp_path / "call.wav", np.stack([first, 0.5 * second], 1), 16000)
    soundfile.write(tmp_path / "stereo.wav", np.outer(speak(" HI NO "), [1, 0.5]), 16000)
    asrkit("label", exports("mmi")[1], tmp_path, "--output-dir", tmp_path / "out", "--keep", 1)
    assert [
        (each.channel, each.speaker, each.text)
        for each in sorted(kept(tmp_path / "out"), key=lambda each: each.text)
    ] == [
        (0, "call-1", "HI LO NO LO"),
        ([0, 1], None, "HI NO"),
        (1, "call-2", "ION HI"),
    ]


def test_a_long_recording_is_cut_in_its_pauses(exports, tmp_path):
    spoken = PAUSE + PAUSE.join(SENTENCES * 2) + PAUSE
    audio = recorded(tmp_path / "talk.wav", spoken)
    asrkit("label", exports("mmi")[1], audio, "--output-dir", tmp_path / "out", "--keep", 1)
    assert [said_in(spoken, each) for each in kept(tmp_path / "out")] == [*map(str.split, SENTENCES * 2)]


def test_ranks_share_the_files_and_nothing_is_transcribed_twice(exports, unlabelled, tmp_path, monkeypatch):
    command = ["label", exports("mmi")[1], unlabelled, "--keep", 1, "--output-dir"]
    asrkit(*command, tmp_path / "alone")
    heard = []
    submit = Transcriber._submit

    def killed_once(self, queue, audio):
        if audio.name.endswith(".wav"):
            heard.append(os.path.basename(audio.name))
            if len(heard) == 2:
                raise MemoryError
        return submit(self, queue, audio)

    monkeypatch.setattr(Transcriber, "_submit", killed_once)
    with pytest.raises((MemoryError, SystemExit)):
        asrkit(*command, tmp_path / "out", "--job", "1/2")
    with next((tmp_path / "out").rglob("0.jsonl")).open("a") as journal:
        journal.write('\n["torn')
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    asrkit(*command, tmp_path / "out")
    assert not (tmp_path / "out" / "supervisions.jsonl.gz").exists()
    asrkit(*command, tmp_path / "out", "--job", "1/2")
    assert heard == ["a.wav", "c.wav", "b.wav", "d.wav", "c.wav"]
    assert kept(tmp_path / "out") == kept(tmp_path / "alone")

    soundfile.write(unlabelled / "a.wav", np.concatenate([speak(" LO "), speak("ION ")]), 16000)
    asrkit(*command, tmp_path / "out", "--job", "1/1")
    assert heard[5:] == ["a.wav"] and kept(tmp_path / "out")[0].text == "LO ION"


def test_align_takes_a_folder_of_pairs(exports, tmp_path, capsys):
    for name, text in {"one": " HI  NO ", "two": "    LO "}.items():
        recorded(tmp_path / "corpus" / f"{name}.wav", text)
        write(tmp_path / "corpus" / f"{name}.lab", text.lower())
    asrkit("align", exports("mmi")[1], tmp_path / "corpus")
    rows = sorted(line.split() for line in capsys.readouterr().out.splitlines())
    assert [(row[0], row[4]) for row in rows] == [("one", "hi"), ("one", "no"), ("two", "lo")]
    assert [float(row[2]) for row in rows] == pytest.approx([0.15, 0.75, 0.6], abs=0.04)
    assert [float(row[3]) for row in rows] == pytest.approx([0.3] * 3, abs=0.05)
