"""asrkit new --teacher: a student of a model's labels, with no transcripts or with some."""

import itertools
import json
import re
import shutil
import sys

import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.core.checkpoint import load_checkpoint, save_checkpoint
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import read_manifest
from asrkit.inference import Transcriber
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe import decode_main, prepare_main
from asrkit.recipe.prepare.teacher_labels import Teacher
from tests.inference.test_transcribe import asrkit, recorded
from tests.programs import SMALL_CONVNET, WORDS, run
from tests.recipe.prepare.test_honest_splits import write

SENTENCES = [" ".join(words) for words in itertools.product(WORDS, repeat=3)]


@pytest.fixture
def teacher(exports):
    return exports("mmi")[1]


@pytest.fixture
def said(tmp_path):
    """What is said in each of 48 files by 12 speakers, which have no text."""
    texts = {f"s{index % 12}-{index}": text for index, text in enumerate(SENTENCES[:48])}
    (tmp_path / "audio").mkdir()
    for name, text in texts.items():
        recorded(tmp_path / "audio" / name.partition("-")[0] / f"{name}.wav", f" {text} ")
    return texts


def prepare(recipe, *flags):
    prepare_main(recipe, argv=[str(word) for word in ("--num-jobs", 1, *flags)])
    return DataDir(recipe / "data")


def supervisions(data, split):
    names = getattr(data.sets(), split)
    return [entry for name in names for entry in read_manifest(data.supervisions_path(name))]


def is_labelled(entry):
    return entry.get("custom", {}).get("model_labelled", False)


def transcribed_so_far(recipe):
    journals = (recipe / "labels" / ".journal").rglob("*.jsonl")
    return [json.loads(line)[1][0] for path in journals for line in path.read_text().split("\n") if line]


def test_a_student_learns_without_transcripts_and_nothing_is_called_a_wer(teacher, said, tmp_path, capsys):
    recipe = tmp_path / "recipe"
    lexicon = write(tmp_path / "lexicon.txt", "".join(f"{word.lower()} {' '.join(word)}\n" for word in WORDS))
    text = write(tmp_path / "text.txt", "\n".join(SENTENCES))
    capsys.readouterr()
    asrkit(
        "new",
        recipe,
        "--from",
        tmp_path / "audio",
        "--teacher",
        teacher,
        "--lexicon",
        lexicon,
        "--lm-text",
        text,
    )
    data = prepare(recipe, "--speed-perturb", "false")
    speakers = [
        {each["speaker"] for each in supervisions(data, split)} for split in ("train", "tuning", "test")
    ]
    assert all(speakers) and sum(map(len, speakers)) == 12
    transcribe = Transcriber(teacher).transcribe
    for each in supervisions(data, "train"):
        assert each["text"] == transcribe(tmp_path / "audio" / each["speaker"] / f"{each['id']}.wav").text

    flags = [*SMALL_CONVNET, "--num-epochs", 10, "--max-duration", 6, "--warm-step", 5, "--augment", "false"]
    print(run(recipe / "train.py", *flags, "--tensorboard", "false"))
    decode_main(recipe, ["--cer"])
    asrkit("runs", recipe / "exp")
    asrkit("export", recipe / "exp", recipe / "export", "--sherpa-onnx", "--torchscript", "false")
    printed = "".join(capsys.readouterr()).replace(str(tmp_path), "")
    assert re.search(r"^%disagreement with the teacher \S+ \[ \d+ / [1-9]", printed, re.MULTILINE)
    assert "test (disagreement with the teacher)" in printed and "1best-300ms" in printed
    tuned = [path.parent.name for path in (recipe / "exp").glob("decode/*/tuned-????????????????.json")]
    assert tuned == ["epoch-10-1best-300ms"]  # the export takes the scales that suit chunks
    results = [path for path in (recipe / "exp").rglob("*") if re.search(r"(\.txt|\.html|-info)$", path.name)]
    card = (recipe / "export" / "README.md").read_text()
    assert f"labelled by `{teacher.name}`" in card
    for each in (printed, card, *(path.read_text() for path in results)):
        assert not re.search(r"[WC]ER\b|\bwer\b|valid_[wc]er\W+\d|error rate", each)

    unheard = recorded(tmp_path / "new.wav", " ION NO HI ")
    script = recipe / "export" / "sherpa-onnx" / "transcribe.py"
    assert "new ION NO HI" in run(sys.executable, "-I", script, unheard, "--streaming", "--int8")


def test_each_file_is_labelled_once_and_keeps_its_split(teacher, said, tmp_path):
    audio = tmp_path / "audio"
    recipe = audio / "recipe"
    asrkit("label", teacher, audio / "s1", "--output-dir", recipe / "labels")  # as a killed run leaves it
    write(audio / "s2" / "damaged.wav", "no audio")
    asrkit("new", recipe, "--from", audio, "--teacher", teacher)
    before = supervisions(prepare(recipe, "--stop-stage", 1, "--teacher-keep", 1), "test")

    speaker = before[0]["speaker"]
    recorded(audio / speaker / "added.wav", f" {SENTENCES[-1]} ")
    recorded(audio / "a" / "other.wav", f" {SENTENCES[-2]} ")
    data = prepare(recipe, "--stop-stage", 1)
    assert {each["id"] for each in supervisions(data, "test")} == {"added", *(each["id"] for each in before)}
    shutil.rmtree(data.folder)
    prepare(recipe, "--stop-stage", 1)
    assert sorted(name for name in transcribed_so_far(recipe) if len(name) > 1) == sorted(
        [*said, "added", "other"]
    )


@pytest.mark.parametrize("form", ["text files", "table", "test folder"])
def test_only_transcripts_give_a_wer(teacher, said, tmp_path, form):
    audio = tmp_path / "audio"
    known = {name: text for name, text in said.items() if re.match("s[0-3]-", name)}
    paths = {name: f"{name.partition('-')[0]}/{name}" for name in said}
    if form == "table":
        rows = (f"{paths[name]}.wav,{known.get(name, '')}\n" for name in said)
        write(audio / "metadata.csv", "audio,text\n" + "".join(rows))
    for name, text in known.items() if form != "table" else ():
        if form == "test folder":
            write(audio / "test" / f"{name}.txt", text)
            (audio / f"{paths[name]}.wav").rename(audio / "test" / f"{name}.wav")
        else:
            write(audio / f"{paths[name]}.txt", text)
    recipe = tmp_path / "recipe"
    asrkit("new", recipe, "--from", audio, "--teacher", teacher)
    data = prepare(recipe, "--stop-stage", 1, "--teacher-keep", 1)

    assert sorted(transcribed_so_far(recipe)) == sorted(said.keys() - known.keys())
    entries = [each for split in ("train", "tuning", "test") for each in supervisions(data, split)]
    assert {each["id"]: is_labelled(each) for each in entries} == {name: name not in known for name in said}
    assert data.rate_name(["test"]) == "WER"
    assert data.rate_name(["tuning"]) == ("disagreement with the teacher" if form == "test folder" else "WER")
    assert "left out:" not in (data.folder / "check" / "report.txt").read_text()


def test_long_recordings_are_cut_and_held_out_whole(teacher, tmp_path):
    for index in range(5):
        recorded(tmp_path / "audio" / f"talk{index}.wav", (16 * " ").join(SENTENCES[index::8]) + " ")
    asrkit("new", tmp_path / "recipe", "--from", tmp_path / "audio", "--teacher", teacher)
    data = prepare(tmp_path / "recipe", "--stop-stage", 1, "--teacher-keep", 1)
    assert sorted(data.texts(data.sets().names)) == sorted(
        text for index in range(5) for text in SENTENCES[index::8]
    )
    recordings = [
        {each["recording_id"] for each in supervisions(data, split)} for split in ("train", "tuning", "test")
    ]
    assert list(map(len, recordings)) == [3, 1, 1]


@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [
        (
            None,
            "Mr. Lee & Mrs. Lee paid $5 for it, and that was the 3rd.",
            "mister lee and missus lee paid five dollars for it and that was the third",
        ),
        ("de", "Es kostet 21, sagt Dr. Weiß.", "es kostet einundzwanzig sagt dr weiß"),
    ],
)
def test_a_teachers_writing_becomes_the_words_that_are_said(tmp_path, language, written, spoken):
    rules = Teacher("any", tmp_path, 1, language).extend_rules(Normalizer.suited_to([written]))
    assert rules(written) == spoken.split()


def test_a_wrong_teacher_is_named_and_leaves_no_folder(said, tmp_path):
    with pytest.raises(SystemExit, match=r"--teacher \S+absent is no export"):
        asrkit("new", tmp_path / "recipe", "--from", tmp_path / "audio", "--teacher", tmp_path / "absent")
    assert not list((tmp_path / "recipe").glob("[!.]*"))


def test_a_checkpoint_of_the_former_feature_teacher_transcribes_and_trains_on(recipe, trained, tmp_path):
    stored = load_checkpoint(trained / "last.pt")
    stored["model"] |= {"student.output.weight": torch.ones(4, 48), "student.output.bias": torch.ones(4)}
    stored["settings"] |= {
        "teacher": "/gone",
        "teacher_layer": None,
        "teacher_dims": 4,
        "teacher_weight": 0.5,
    }
    save_checkpoint(tmp_path / "old.pt", stored)
    audio = recorded(tmp_path / "said.wav", " HI NO ")
    assert (
        Transcriber(tmp_path / "old.pt", lm_scale=1, word_penalty=0, blank_penalty=0).transcribe(audio).text
        == "HI NO"
    )
    exp = recipe.train(tmp_path / "exp", "--init-from", tmp_path / "old.pt", "--max-steps", 1)
    assert (
        load_checkpoint(exp / "last.pt")["model"].keys()
        == load_checkpoint(trained / "last.pt")["model"].keys()
    )
    with pytest.raises(AsrkitError, match="--teacher, which no longer exists"):
        recipe.train(tmp_path / "resumed", "--from-checkpoint", tmp_path / "old.pt", "--num-epochs", 9)
