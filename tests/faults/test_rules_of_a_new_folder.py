import numpy as np

from asrkit.lang.grammars.spoken_forms import spoken_words
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe import prepare_main
from tests.encoded import encode
from tests.variants import write


def test_prepare_removes_marks_and_spells_numbers_only_in_a_new_folder(tmp_path, asrkit):
    rows = []
    for number, text in enumerate(["take the [noise] bus", "she took it to 42", "you have that"] * 3):
        encode(tmp_path / f"{number}.wav", np.random.default_rng(number).normal(0, 0.1, 48000), kind="a.wav")
        rows.append(f"{number}.wav,{text},{['train', 'dev', 'test'][number // 3]}\n")
    write(tmp_path / "all.csv", "audio,text,split\n" + "".join(rows))
    asrkit("new", tmp_path / "r", "--from", tmp_path / "all.csv")
    settings = tmp_path / "r" / "conf" / "prepare.yaml"
    lines = settings.read_text().splitlines()
    write(settings, "\n".join(line for line in lines if not line.startswith("normalization")))
    lang = tmp_path / "r" / "data" / "lang_char"

    def words():
        prepare_main(tmp_path / "r", argv=["--num-jobs", "1", "--stop-stage", "3"])
        return set((lang / "words.txt").read_text().split()[::2]) & {"[NOISE]", "42", "FORTY"}

    assert words() == {"FORTY"}
    write(lang / "normalization.yaml", "case: upper\n")
    assert words() == {"[NOISE]", "42"}


def test_a_phrase_keeps_every_reading_of_a_number_under_rules_that_spell_it():
    tokenizer = Tokenizer(["<blk>", "▁", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"], Normalizer(digits="spell"))
    (word,) = spoken_words("101", tokenizer, "phrases.txt:1", "")
    assert {"▁ONE▁HUNDRED▁AND▁ONE", "▁ONE▁OH▁ONE"} <= set(map("".join, word.spellings))
