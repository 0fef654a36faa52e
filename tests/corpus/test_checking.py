import errno
import json
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.checking.check import ImportConfig, check_corpus
from asrkit.data.audio.stream import AudioStream
from tests import corpus_forms as forms
from tests.corpus.test_importers import samples_of
from tests.corpus_forms import Said
from tests.damage import FATAL, HARMLESS, damage, without_xing
from tests.encoded import encode
from tests.programs import speak
from tests.variants import write

SOUND = speak("LO HI NO")


def corpus(speakers, each=4):
    return [
        Said(f"p{s}_{n}", f"p{s}", f"{'abcdefghijklmnop'[n]} {'x' * (s + 1)}", np.roll(SOUND, 16 * s + n + 1))
        for s in range(speakers)
        for n in range(each)
    ]


def groups(inventory, column):
    return [
        {getattr(each, column) for each in inventory.utterances("split = ?", name)}
        for name in ("train", "tuning", "test")
    ]


def test_every_damaged_file_of_an4_is_named_and_no_sound_one_is_dropped(unpacked, tmp_path, checked, capsys):
    an4 = forms.an4(unpacked("an4") / "an4")
    files = sorted(forms.sidecars(tmp_path, an4).rglob("*.wav"))
    ways = damage(files[::20])
    before = fingerprint(*sorted(tmp_path.rglob("*.*")))
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(tmp_path)])
    kinds, kind = {}, None
    for line in capsys.readouterr().out.splitlines():
        kind = kind if line.startswith(" ") else line.partition(": ")[2].partition(" (")[0]
        kinds[kind] = kinds.get(kind, "") + line
    for stem, way in ways.items():
        kind = (FATAL | HARMLESS)[way][0]
        assert kind is None or f"/{stem}." in kinds[kind], (way, kinds)
    inventory, durations = checked(tmp_path), {each.id: each.duration for each in an4}
    assert {each.id for each in inventory.utterances()} == {
        key for key in durations if ways.get(key) not in FATAL
    }
    for each in (each for each in inventory.utterances() if each.id in ways):
        heard = samples_of(inventory, each)
        assert len(heard) / each.rate == pytest.approx(durations[each.id], abs=0.15) and heard.std() > 1e-3
    assert fingerprint(*sorted(tmp_path.rglob("*.*"))) == before


@pytest.mark.parametrize(("copies", "texts", "are_kept"), [(101, 2, False), (100, 2, True), (101, 1, True)])
def test_one_sound_in_place_of_many_recordings_is_left_out(tmp_path, checked, copies, texts, are_kept):
    failed = [Said(f"p0_failed{n}", "p0", "yz"[n % texts], SOUND) for n in range(copies)]
    inventory = checked(forms.sidecars(tmp_path, corpus(6) + failed))
    kept = {each.id for each in inventory.utterances()}
    assert kept == {each.id for each in corpus(6) + failed * are_kept}
    assert inventory.problems.counts["one sound with many texts"] == (0 if are_kept else copies)


def test_an_mp3_without_a_length_is_transcribed_to_its_end(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", speak("LO HI NO " * 4), 16000)
    mp3 = without_xing(path)
    assert soundfile.info(mp3).duration < 4 and len(AudioStream.open(mp3).peek(60)) / 16000 == pytest.approx(
        5.4, abs=0.15
    )


def test_speakers_are_held_out_whole_whatever_the_order(tmp_path, checked):
    splits = [
        groups(checked(forms.hugging_face(tmp_path, corpus(30)[::step])), "speaker") for step in (1, -1)
    ]
    assert (
        splits[0] == splits[1]
        and list(map(len, splits[0])) == [24, 3, 3]
        and len(set.union(*splits[0])) == 30
    )


def test_with_one_speaker_sentences_are_held_out_with_all_their_readings(tmp_path, checked, messages):
    twice = [each._replace(id=f"{each.id}{again}") for each in corpus(1, 16) for again in "ab"]
    train, tuning, test = groups(checked(forms.hugging_face(tmp_path, twice)), "text")
    assert test and tuning and len(train) + len(tuning) + len(test) == 16
    assert any("the speakers are too few" in message for message in messages)


def test_a_pattern_names_the_speakers(tmp_path, checked):
    path = forms.nemo(tmp_path, corpus(2, 8))
    assert {each.speaker for each in checked(path, speaker_pattern=r"p(\d)_").utterances()} == {"0", "1"}
    with pytest.raises(AsrkitError, match="finds nothing in"):
        checked(path, speaker_pattern="p0_")


def test_leaks_and_gaps_are_noted_with_their_places(tmp_path, checked):
    said = corpus(14)
    forms.hugging_face(tmp_path / "train", said)
    forms.hugging_face(
        tmp_path / "test",
        [said[0]._replace(id="again", samples=-SOUND), Said("new", "q", "a b c zebra", SOUND)],
    )
    lexicon = write(tmp_path / ".lexicon", "a A\nb B\nc K\n")
    inventory = checked(
        tmp_path, None, lexicon, write(tmp_path / ".lm", "le chat dort ici\nA, b, c: zebra!\n")
    )
    assert [each.id for each in inventory.utterances("split = 'test'")] == ["again", "new"]
    report = "\n".join(inventory.problems.lines()).replace(f"{tmp_path}/", "")
    for line in (
        'test/metadata.csv:2: "a x" is in the test set, and in training at train/metadata.csv:2',
        'test/metadata.csv:2: "p0" is in the test set',
        "test/metadata.csv:3: zebra (1 in all) is not in .lexicon",
        "test/metadata.csv:3: it is also at .lm:2",
        ".lm: only 3 of its 8 words are in the lexicon",
    ):
        assert line in report


def test_limits_are_refused(tmp_path, checked):
    with pytest.raises(AsrkitError, match=r"too long.*\n.*raise --max-seconds \(1\)"):
        checked(forms.nemo(tmp_path, corpus(1, 1)), max_seconds=1)
    with pytest.raises(AsrkitError, match=r"t\.csv:2: the line has over 16,777,216 characters"):
        checked(write(tmp_path / "t.csv", "path,text\n" + "a" * 2**24 + "a"))


def test_the_command_draws_its_histograms_and_loads_neither_torch_nor_numba(tmp_path):
    forms.sidecars(tmp_path / "corpus", corpus(4))
    code = "import sys; from asrkit.cli import main; main(); assert not {'torch', 'numba'} & set(sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, "check", "corpus", "--output-dir", "out"], cwd=tmp_path, check=True
    )
    assert "  16 ####" in (tmp_path / "out" / "report.txt").read_text()
    assert (tmp_path / "out" / "histograms.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("right", "noted"), [("   HI", 1), ("LO   ", 0), ("     ", 0)])
def test_one_text_for_two_voices_is_noted(tmp_path, checked, right, noted):
    said = Said("call", "p", "lo hi", np.stack([speak("LO   "), 0.8 * speak(right)], 1))
    assert checked(forms.sidecars(tmp_path, [said])).problems.counts["channels that differ"] == noted


def test_only_audio_in_which_seeking_fails_is_copied(tmp_path, checked):
    encode(tmp_path / "a.m4a", SOUND)
    write(tmp_path / "b.wav", 2 * forms.encoded(Said("b", "p", "", SOUND), "WAV"))
    write(tmp_path / "m.csv", "path,text\na.m4a,lo hi\nb.wav,lo hi lo hi\n")
    inventory = checked(tmp_path)
    assert {each.name: bool(each.copy) for each in inventory.recordings()} == {"a": False, "b": True}
    joined = samples_of(inventory, next(inventory.utterances("id = 'b'")))
    np.testing.assert_allclose(joined, np.tile(SOUND, 2), atol=1e-4)


def test_a_copy_that_cannot_be_written_stops_the_check(tmp_path):
    write(tmp_path / "a.wav", 2 * forms.encoded(Said("a", "p", "", SOUND), "WAV"))
    write(tmp_path / "a.txt", "lo hi")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            check_corpus(tmp_path, ImportConfig(), tmp_path / ".copies")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert raised.value.errno == errno.EFBIG and ".copies" in raised.value.filename
    assert not list((tmp_path / ".copies").iterdir())


def test_a_cached_probe_is_used_only_if_this_reader_wrote_it(tmp_path):
    forms.sidecars(tmp_path, corpus(1, 1))
    cache = tmp_path / ".work" / "probes.jsonl"

    def duration():
        return next(check_corpus(tmp_path, ImportConfig(), cache.parent).utterances()).duration

    whole = duration()
    key, fields, reader = json.loads(cache.read_text())
    fields[1] //= 2
    fields[5] = "misstated length"  # a kind of problem that only stored probes have
    for version, expected in ((reader, whole / 2), (reader - 1, whole)):
        write(cache, json.dumps([key, fields, version]))
        assert duration() == expected
