"""Several corpora, languages and named test sets each become sets of their own."""

import csv

import numpy as np
import pytest
import soundfile

from asrkit.cli import main
from asrkit.core import AsrkitError
from tests import corpus_forms as forms
from tests.corpus_forms import Said


def said(word, count=36):
    rng = np.random.default_rng(list(word.encode()))
    return [
        Said(
            f"p{n % 12}_{n}",
            f"p{n % 12}",
            f"{word} {'abcdef'[n % 6]} {'uvwxyz'[n // 6]}",
            rng.normal(0, 0.1, 8000),
        )
        for n in range(count)
    ]


def table(path, corpus, **columns):
    """Write a CSV file. Each of `columns` gives a row's value from its utterance."""
    audio = path.parent / "clips"
    audio.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["audio", "text", "speaker", *columns])
        for each in corpus:
            file = audio / f"{each.text.replace(' ', '')}.wav"
            soundfile.write(file, each.samples, each.rate)
            writer.writerow([file, each.text, each.speaker, *(value(each) for value in columns.values())])
    return path


def first_word(each):
    return each.text.split()[0]


def contents(inventory):
    """Return the first words of each set's texts."""
    found = {}
    for each in inventory.utterances():
        found.setdefault(each.set_name, set()).add(first_word(each))
    return found


def three_sets(*names):
    return {f"{split}-{name}": {name} for split in ("train", "tuning", "test") for name in names}


def test_corpora_with_the_same_ids_and_speakers_stay_apart(tmp_path, checked):
    paths = [forms.sidecars(tmp_path / "books", said("books")), forms.kaldi(tmp_path / "x", said("all"))]
    inventory = checked(paths)
    assert contents(inventory) == three_sets("books", "all")
    expected = {
        (f"{name}/{each.id}", f"{name}/{each.speaker}") for name in ("books", "all") for each in said(name)
    }
    assert {(each.id, each.speaker) for each in inventory.utterances()} == expected
    assert not inventory.problems.counts["shared speaker"]


def test_a_second_corpus_leaves_the_first_ones_split_as_it_was(tmp_path, checked):
    paths = [forms.sidecars(tmp_path / name, said(name)) for name in ("books", "calls")]
    alone = {each.text: each.split for each in checked(paths[0]).utterances()}
    assert alone.items() <= {each.text: each.split for each in checked(paths).utterances()}.items()


def test_a_small_corpus_without_spaces_is_split_into_characters(tmp_path, checked):
    chinese = [each._replace(text="你好") for each in said("", 4)]
    paths = [forms.sidecars(tmp_path / "en", said("books")), forms.sidecars(tmp_path / "zh", chinese)]
    assert {each.words for each in checked(paths).utterances("corpus = 'zh'")} == {"你 好"}


def in_a_column(folder):
    return table(folder / "all.csv", said("de") + said("en"), language=lambda each: first_word(each).upper())


def in_folders(folder):
    for name in ("de", "en"):
        forms.sidecars(folder / name, said(name))
    return folder


def in_subtitles(folder):
    for name in ("de", "en"):
        forms.srt(folder, [each._replace(speaker=name + each.speaker) for each in said(name)])
        for path in folder.glob(f"{name}*.srt"):
            path.rename(path.with_suffix(f".{name}.srt"))
    return folder


@pytest.mark.parametrize("form", [in_a_column, in_folders, in_subtitles])
def test_each_language_has_its_three_sets(tmp_path, checked, form):
    assert contents(checked(form(tmp_path))) == three_sets("de", "en")


def test_a_language_of_two_sentences_is_only_trained_on(tmp_path, checked):
    path = table(tmp_path / "all.csv", said("de") + said("fr", 2), language=first_word)
    assert contents(checked(path)) == three_sets("de") | {"train-fr": {"fr"}}


@pytest.mark.parametrize(
    "layout",
    [
        "test-{}.csv",
        "corpus_test_{}.csv",
        "test-{}/metadata.csv",
        "{}/test.csv",
        "test.{}-00000-of-00001.csv",
    ],
)
def test_named_test_sets_stay_apart(tmp_path, checked, layout):
    table(tmp_path / "train.csv", said("most"))
    for name in ("clean", "other"):
        table(tmp_path / layout.format(name), said(name, 4))
    expected = {"train": {"most"}, "tuning": {"most"}, "test-clean": {"clean"}, "test-other": {"other"}}
    assert contents(checked(tmp_path)) == expected


def test_sets_are_named_by_folders_and_by_a_column(tmp_path, checked):
    names = {"most": "train-all", "clean": "dev-clean", "other": "dev-other", "last": "test-last"}
    for word, name in names.items():
        forms.sidecars(tmp_path / "folders" / name, said(word, 4))
    rows = [each for word in names for each in said(word, 4)]
    path = table(tmp_path / "all.csv", rows, split=lambda each: names[first_word(each)])
    expected = {"train": {"most"}, "tuning-clean": {"clean"}, "tuning-other": {"other"}, "test": {"last"}}
    assert contents(checked(tmp_path / "folders")) == contents(checked(path)) == expected


def test_the_shards_of_a_test_set_are_one_set(tmp_path, checked):
    table(tmp_path / "train.csv", said("most"))
    for path in list(
        forms.webdataset(tmp_path, [each._replace(id=f"t{each.id}") for each in said("last", 6)]).glob(
            "*.tar"
        )
    ):
        path.rename(path.with_name(path.name.replace("shard", "test")))
    assert contents(checked(tmp_path)) == {"train": {"most"}, "tuning": {"most"}, "test": {"last"}}


def test_a_path_that_is_named_for_the_test_is_never_trained_on(tmp_path, checked):
    train = table(tmp_path / "books" / "train.csv", said("books"))
    test = table(tmp_path / "books" / "test.csv", said("last"))
    assert contents(checked([train, test])) == {"train": {"books"}, "tuning": {"books"}, "test": {"last"}}
    other = forms.sidecars(tmp_path / "test-calls", said("calls"))
    assert contents(checked([train, other])) == three_sets("books") | {"test-calls": {"calls"}}


def test_no_corpus_is_dropped_in_silence(tmp_path, checked):
    books = forms.sidecars(tmp_path / "books", said("books"))
    (tmp_path / "empty").mkdir()
    with pytest.raises(AsrkitError, match="empty holds no usable audio"):
        checked([books, tmp_path / "empty"])
    with pytest.raises(AsrkitError, match="is given twice"):
        checked([books, tmp_path / "empty" / ".." / "books"])


@pytest.mark.parametrize(
    "flags", [("--lm-text", "a", "--lm_text", "b"), ("--language", "de", "--language", "en")]
)
def test_a_second_value_of_a_flag_is_refused(flags):
    with pytest.raises(SystemExit, match=f"takes one value, and was given {flags[1]} and {flags[3]}"):
        main(["new", "recipe", "--from", "corpus", *flags])
