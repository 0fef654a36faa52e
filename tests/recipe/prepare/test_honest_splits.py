"""No speech is in two splits: not by a copy, a speed copy or a label, and not as a corpus grows."""

import json
import random
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, Recording, SupervisionSegment
from scipy.signal import resample_poly

from asrkit.cli import main
from asrkit.core.atomic import write_json_lines
from asrkit.core.flags import parse_settings
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import read_manifest
from asrkit.recipe import decode_main, prepare_main
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Ranks
from asrkit.training.program import fit
from tests.encoded import encode

RATE = 8000
SPLITS = ("train", "tuning", "test")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def speech(number, seconds=0.5):
    """Return noise that is exact in 16 bits, and differs for each number."""
    return np.random.default_rng(number).integers(-4000, 4000, round(RATE * seconds)) / 2**15


def sentence(number):
    return " ".join("abcdefghij"[int(digit)] for digit in f"{number:03}")


def record(path, number, text=True, samples=None):
    encode(path, speech(number) if samples is None else samples, RATE, kind=f"a{path.suffix}")
    if text:
        write(path.with_suffix(".txt"), sentence(number) if text is True else text)
    return path


def table(path, rows):
    return write(path, "audio,text,speaker\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


def rows(folder, numbers):
    return [(record(folder / f"u{n}.wav", n, text=False), sentence(n), f"s{n // 3}") for n in numbers]


def cuts(folder, numbers):
    found = []
    for audio, text, speaker in rows(folder, numbers):
        cut = Recording.from_file(audio).to_cut()
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=text, speaker=speaker)]
        found.append(cut)
    return CutSet.from_cuts(found)


def label(folder, files):
    """Write the manifests of `asrkit label`, with a stretch in the middle of each file."""
    recordings, supervisions = [], []
    for number, path in enumerate(files):
        key = f"{path.stem}.{number}"
        recordings.append({"id": key, "sources": [{"type": "file", "channels": [0], "source": str(path)}]})
        stretch = {"start": 0.1, "duration": 0.3, "text": "a guess", "custom": {"model_labelled": True}}
        supervisions.append({"id": f"{key}-0000", "recording_id": key, **stretch})
    whole = {"sampling_rate": RATE, "num_samples": RATE // 2, "duration": 0.5}
    write_json_lines(folder / "recordings.jsonl.gz", (each | whole for each in recordings))
    write_json_lines(folder / "supervisions.jsonl.gz", supervisions)
    return folder


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr("asrkit.corpus.checking.report.draw_histograms", lambda _, path: path.touch())  # slow

    def run(*flags, stop=1):
        argv = ["--corpus", tmp_path / "corpus", "--tokens", "char", "--num-jobs", 1, "--stop-stage", stop]
        prepare_main(tmp_path, argv=[str(word) for word in (*argv, *flags)])
        return DataDir(tmp_path / "data")

    return run


def by_split(data, key="id", manifest="supervisions_path"):
    return {
        split: [entry[key] for name in names for entry in read_manifest(getattr(data, manifest)(name))]
        for split, names in zip(SPLITS, data.sets())
    }


@pytest.mark.parametrize(("seed", "speakers"), [(0, 14), (1, 2), (2, 14), (11, 14), (14, 14)])
def test_no_audio_is_in_two_splits_as_a_corpus_with_copies_and_labels_grows(
    tmp_path, prepare, seed, speakers
):
    """Every file's name has the number of its speech, which the product cannot know from a copy's."""
    draw = random.Random(seed)
    corpus = tmp_path / "corpus"
    folders = [corpus / "train", corpus / "train", corpus / "test"] if seed % 3 == 2 else [corpus]
    waiting = list(range(200))
    unlabelled, transcribed = [], {}
    splits_of = defaultdict(set)

    def add(number):
        speaker = f"s{draw.randrange(speakers * (1 + turn))}" if speakers > 2 else f"s{number % 2}"
        transcribed[number] = record(draw.choice(folders) / speaker / f"n{number}n.wav", number)

    for turn in range(4):
        for _ in range(40 if turn == 0 else 15):
            add(waiting.pop())
        for number in unlabelled[-6:-3]:
            add(number)
        for number in draw.sample(sorted(transcribed), 12):
            elsewhere = draw.choice(folders) / f"s{draw.randrange(speakers)}"
            if draw.random() < 0.5:
                record(elsewhere / f"again{turn}n{number}n.{draw.choice(['wav', 'flac'])}", number)
            else:
                name = draw.choice(["sp0.9-n{}n.wav", "n{}n_sp0.9.wav"]).format(number)
                record(elsewhere / name, number, samples=resample_poly(speech(number), 10, 9))
        transcribed.pop(draw.choice(sorted(transcribed))).unlink()
        unlabelled += [waiting.pop() for _ in range(6)]
        heard = [*unlabelled[-6:], *draw.sample(sorted(transcribed), 20)]
        files = [record(tmp_path / "raw" / f"raw{turn}n{n}n.flac", n, text=False) for n in heard]

        data = prepare(
            "--labelled", label(tmp_path / f"labels{turn}", files), "--speaker-pattern", r"/(s\d+)/"
        )
        for split, sources in by_split(data, "sources", "recordings_path").items():
            assert sources
            for (source,) in sources:
                splits_of[int(Path(source["source"]).stem.split("n")[-2])].add(split)
        assert {number: splits for number, splits in splits_of.items() if len(splits) > 1} == {}
        assert len(splits_of) >= 0.9 * len({*transcribed, *unlabelled})


@pytest.mark.parametrize("has_stored_split", [True, False], ids=["stored", "of an earlier release"])
def test_a_split_stays_as_speakers_and_utterances_are_added(tmp_path, prepare, has_stored_split):
    path = tmp_path / "corpus" / "all.csv"
    first = rows(path.parent, range(48))
    table(path, first)
    before = by_split(data := prepare())
    test_speaker = by_split(data, "speaker")["test"][0]
    if not has_stored_split:
        data.split_path.unlink()
    late = (*rows(path.parent, [500])[0][:2], test_speaker)
    table(path, [*first, *rows(path.parent, range(48, 120)), late])
    after = by_split(prepare())
    assert after["tuning"] == before["tuning"] and after["test"] == [*before["test"], "u500"]
    assert after["train"] == [*before["train"], *(f"u{n}" for n in range(48, 120))]

    shutil.rmtree(data.split_path.parent)
    assert not set(by_split(prepare())["test"]) <= set(after["test"])


def test_a_split_outlasts_new_names_and_new_encodings(tmp_path, prepare):
    for number in range(30):
        record(tmp_path / "corpus" / f"u{number}.wav", number)
    before = by_split(prepare(), "text")
    for number in range(30):
        record(tmp_path / "corpus" / f"u{number}.wav", number, samples=speech(number) / 2)
        record(tmp_path / "corpus" / f"w{number}.wav", 100 + number)
    assert by_split(prepare(), "text")["test"] == before["test"]
    for path in list((tmp_path / "corpus").glob("u*")):
        path.rename(path.with_name(f"v{path.name[1:]}"))
    assert by_split(prepare(), "text")["test"] == before["test"]


def test_copies_of_given_tuning_and_test_speech_leave_training(tmp_path, prepare):
    corpus = tmp_path / "corpus"
    copies = [(record(corpus / f"copy{n}.flac", n, text=False), "other words", "x") for n in (20, 30)]
    table(corpus / "train.csv", [*rows(corpus, range(6)), *copies])
    table(corpus / "dev.csv", rows(corpus, [20, 21, 31]))
    table(corpus / "test.csv", rows(corpus, [30, 31]))
    found = by_split(prepare())
    assert found["train"] == [f"u{n}" for n in range(6)] and found["tuning"] == ["u20", "u21"]
    assert len(found["test"]) == 2
    assert (
        "train.csv:9: copy30, for train, is the speech of u30"
        in (tmp_path / "data/check/report.txt").read_text()
    )


def test_labels_of_converted_test_recordings_are_left_out(tmp_path, prepare):
    files = [record(tmp_path / "corpus" / f"rec{n}.m4a", n, text=n < 12) for n in range(16)]
    data = prepare("--labelled", label(tmp_path / "labels", files))
    held_out = {*by_split(data)["tuning"], *by_split(data)["test"]}
    labelled = {Path(each["id"]).stem for each in read_manifest(data.supervisions_path("labelled"))}
    assert held_out and labelled == {path.stem for path in files} - held_out


@pytest.mark.parametrize("prefixes", [("sp0.9-", "sp1.1-"), ("slow-", "fast-")])
def test_kaldis_copies_stay_with_their_originals(tmp_path, prepare, prefixes):
    corpus = tmp_path / "corpus"
    entries = []
    for number in range(36):
        for prefix, tenths in zip(("", *prefixes), (10, 9, 11)):
            samples = resample_poly(speech(number), 10, tenths)
            path = record(corpus / f"{prefix}u{number}.wav", number, False, samples)
            entries.append((path.stem, path, sentence(number), f"{prefix}s{number // 3}", f"u{number}"))
    for column, name in enumerate(["wav.scp", "text", "utt2spk", "utt2uniq"], 1):
        write(corpus / name, "".join(f"{entry[0]} {entry[column]}\n" for entry in sorted(entries)))
    speakers = [{int(key.split("u")[1]) // 3 for key in keys} for keys in by_split(prepare()).values()]
    assert all(speakers) and sum(map(len, speakers)) == 12
    assert sum(map(len, by_split(DataDir(tmp_path / "data")).values())) == 108


def write_cuts(tmp_path, change_train, change_all=lambda cuts: cuts):
    (tmp_path / "corpus").mkdir()
    for name, numbers in (("train", range(6)), ("dev", [20, 21]), ("test", [30, 31])):
        found = change_all(cuts(tmp_path / "audio", numbers))
        found = change_train(found) if name == "train" else found
        found.to_file(tmp_path / "corpus" / f"cuts_{name}.jsonl.gz")


@pytest.mark.parametrize("copies", ["stored", "derived"])
def test_speed_copies_are_not_perturbed_again(tmp_path, prepare, copies):
    write_cuts(tmp_path, lambda cuts: cuts + cuts.perturb_speed(0.9) + cuts.perturb_speed(1.1))
    data = prepare("--speed-perturb", "--speed-copies", copies, stop=2)
    ids = [each.id for each in data.utterances(["train"])]
    assert len(ids) == len(set(ids)) == 18


def test_a_corpus_whose_training_set_has_no_audio_is_refused(tmp_path):
    def only_features(cuts):
        stored = cuts.resample(16000).compute_and_store_features(
            Fbank(), tmp_path / "fbank", progress_bar=False
        )
        return stored.drop_recordings()

    write_cuts(tmp_path, only_features)
    with pytest.raises(SystemExit, match="no usable speech for training"):
        main(["new", str(tmp_path / "recipe"), "--from", str(tmp_path / "corpus")])


def test_audio_from_a_command_may_be_transformed_but_runs_only_if_allowed(tmp_path, prepare):
    mark = tmp_path / "ran"

    def through_commands(cuts):
        for cut in cuts:
            source = cut.recording.sources[0]
            source.type = "command"
            source.source = f"touch {shlex.quote(str(mark))}; cat {shlex.quote(source.source)}"
        return cuts.perturb_volume(0.5, affix_id=False)

    write_cuts(tmp_path, lambda cuts: cuts, through_commands)
    with pytest.raises(SystemExit, match="give --allow-commands"):
        prepare()
    assert not mark.exists()
    sources = by_split(prepare("--allow-commands"), "sources", "recordings_path")
    assert [len(each) for each in sources.values()] == [6, 2, 2]
    np.testing.assert_allclose(
        soundfile.read(sources["test"][0][0]["source"])[0], speech(30) / 2, atol=2**-15
    )


def test_a_given_test_set_is_whole_and_noise_is_trained_on(tmp_path, prepare):
    corpus = tmp_path / "corpus"

    def odd(first):
        texts = {"marked": "[noise]", "blank": "", "fast": "a b c " * 20, "long": "a b"}
        return [
            (
                record(corpus / f"{name}{first}.wav", 0, False, speech(n, 3 if name == "long" else 1)),
                text,
                "x",
            )
            for n, (name, text) in enumerate(texts.items(), first)
        ]

    table(corpus / "train.csv", [*rows(corpus, range(6)), *odd(100)])
    table(corpus / "dev.csv", rows(corpus, [20, 21]))
    table(corpus / "test.csv", [*rows(corpus, [30]), *odd(200)])
    flags = (
        "--max-seconds",
        2,
        "--normalization",
        write(tmp_path / "rules.yaml", json.dumps({"marks": "remove"})),
    )
    found = by_split(prepare(*flags))
    assert found["test"] == ["u30", "marked200", "blank200", "fast200", "long200"]
    assert found["train"][6:] == ["marked100"]
    assert by_split(prepare(*flags, "--empty-texts", "keep", stop=5))["train"][6:] == [
        "marked100",
        "blank100",
    ]


def test_a_model_is_not_tested_on_its_training_speech_after_a_new_division(tmp_path, prepare, capsys):
    corpus = tmp_path / "corpus"

    def divided(train, test):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        for name, numbers in (("train", train), ("dev", [30, 31]), ("test", test)):
            table(corpus / f"{name}.csv", rows(corpus, numbers))
        prepare(stop=5)

    divided(range(7), [7, 20])
    model = ["--model-type", "convnet", "--width", "8", "--num-encoder-layers", "1", "--tokens", "char"]
    flags = [*model, "--max-steps", "1", "--tensorboard", "false", "--num-workers", "0"]
    folders = {"data_dir": tmp_path / "data", "exp_dir": tmp_path / "exp"}
    fit(build_task, parse_settings(TrainConfig, flags, folders), (), Ranks())
    scales = ["--epoch", "last", "--lm-scale", "1", "--blank-penalty", "0", "--word-penalty", "0"]
    decode_main(tmp_path, scales)
    assert "test: training has 1 of its 2 speaker(s)" in capsys.readouterr().out
    divided(range(1, 7), [0, 20])
    with pytest.raises(SystemExit, match=r"was trained on 1 tuning or test utterance\(s\) of .*: u0\."):
        decode_main(tmp_path, scales)
