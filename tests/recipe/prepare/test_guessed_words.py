"""The G2P model, from prepare.sh to an export."""

import itertools

import pytest

from asrkit.cli import main
from asrkit.inference import Transcriber
from asrkit.lang.directory import Lang
from tests.programs import speak
from tests.variants import SAVED_AS, write


def lexicon_of(recipe):
    return Lang.load(recipe.data / "lang_phone").lexicon


def enlarge_lexicon(recipe):
    words = ["".join(letters) for letters in itertools.product("LOHIN", repeat=5)][::3]
    with recipe.inputs[3].open("a") as stream:
        stream.writelines(f"{word} {' '.join(word)}\n" for word in words)


def test_a_large_lexicon_spells_the_words_of_transcripts_and_lm(fresh, capsys):
    enlarge_lexicon(fresh)
    with fresh.inputs[5].open("a") as stream:
        stream.write("no lion, no zoo\n")
    fresh.prepare()
    assert (fresh.data / "lang_phone" / "guessed.txt").read_text() == "OIL O I L\nLION L I O N\n"
    assert lexicon_of(fresh)["LION"] == [tuple("LION")]
    assert lexicon_of(fresh)["NO"] == [tuple("NO"), tuple("NOO")]
    assert "count as <UNK>: ZOO" in "".join(capsys.readouterr())

    fresh.prepare("--stage", 3, "--g2p", "false")
    assert "OIL" not in lexicon_of(fresh)
    assert not (fresh.data / "lang_phone" / "g2p.npz").exists()


def test_a_folder_goes_on_as_it_was_made(fresh):
    fresh.prepare("--stop-stage", 3)
    assert "OIL" not in lexicon_of(fresh)
    enlarge_lexicon(fresh)
    fresh.prepare("--stage", 3, "--stop-stage", 3)
    assert "OIL" not in lexicon_of(fresh)
    fresh.prepare("--stage", 3, "--stop-stage", 3, "--g2p")
    fresh.prepare("--stage", 3, "--stop-stage", 3)
    assert "OIL" in lexicon_of(fresh)


def test_added_words_need_no_phones_however_the_file_is_saved(fresh, tmp_path):
    fresh.prepare("--stop-stage", 2)
    for saved in SAVED_AS.values():
        path = write(tmp_path / "words.txt", saved("Lion\nHalo H I L O\nhill\n"))
        fresh.prepare("--stage", 3, "--stop-stage", 3, "--g2p", "--add-words", path)
        lexicon = lexicon_of(fresh)
        assert [lexicon[word] for word in ("LION", "HALO", "HILL")] == [
            [tuple(phones)] for phones in ("LION", "HILO", "HILL")
        ]


@pytest.mark.parametrize(
    ("flags", "line", "message"),
    [
        (["--g2p"], "zoo", 'words.txt:2: "ZOO" cannot be spelt'),
        (["--g2p"], "Lion Hill", 'words.txt:2: "LION" has the phone Hill'),
        ([], "lion", 'words.txt:2: "lion" has no phones'),
    ],
)
def test_an_added_word_without_a_way_to_say_it_is_named(fresh, tmp_path, capsys, flags, line, message):
    (tmp_path / "words.txt").write_text(f"nil N I L\n{line}\n")
    with pytest.raises(SystemExit) as stop:
        fresh.prepare("--add-words", tmp_path / "words.txt", *flags)
    assert message in "".join(capsys.readouterr()) + str(stop.value)


def test_a_lexicon_of_another_language_is_not_hidden_by_guesses(fresh, capsys):
    fresh.inputs[3].write_text("HILL H I L\nNOON N O N\n")
    with pytest.raises(SystemExit) as stop:
        fresh.prepare("--g2p")
    assert "no word of the training transcripts is in the lexicon" in capsys.readouterr().err + str(
        stop.value
    )


def test_an_export_pronounces_the_new_words_of_an_lm(fresh, trained, tmp_path):
    fresh.prepare("--g2p")
    scales = ["--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", 0]
    flags = ["--data-dir", fresh.data, "--onnx", "false", "--torchscript", "false", *scales]
    main([str(word) for word in ("export", trained, tmp_path / "export", *flags)])
    (tmp_path / "lm.txt").write_text("no hilo\nlino\n")
    model = Transcriber(tmp_path / "export", lm=tmp_path / "lm.txt")
    assert model.transcribe(speak(" NO HILO "), 16000).text == "NO HILO"
