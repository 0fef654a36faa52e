import shutil

import pytest

from asrkit.core import AsrkitError
from asrkit.data.data_dir import DataDir
from asrkit.lang.directory import Lang
from asrkit.recipe import prepare_main
from local import mls, vctk
from tests.local.synthetic_mls import WORDS, make_mls
from tests.programs import ROOT


def prepare(source, corpus, data, *flags):
    argv = [str(word) for word in ("--corpus-dir", corpus, "--data-dir", data, *flags)]
    prepare_main(ROOT / "egs" / source.__name__.split(".")[1], source, source.Config, argv)
    return DataDir(data)


@pytest.mark.parametrize(("language", "suffix"), [("german", "opus"), ("polish", "flac")])
def test_mls_keeps_every_letter_of_its_language(tmp_path, language, suffix):
    make_mls(tmp_path, language, suffix, 15)
    lang = Lang.load(prepare(mls, tmp_path, tmp_path / "data").lang_folder("char"))
    assert set(lang.tokens[3:]) == set("".join(WORDS[language])) and set(WORDS[language]) <= set(lang.words)


def test_mls_reads_a_real_opus_clip_and_asks_which_language(tmp_path, unpacked):
    for name in ("mls_spanish_opus", "mls_italian"):
        for split in ("train", "dev", "test"):
            shutil.copytree(unpacked("mls") / "mls_spanish_opus_sample", tmp_path / name / split)
    with pytest.raises(
        AsrkitError, match=r"holds mls_italian, mls_spanish_opus\. Choose one with --language"
    ):
        mls.read(tmp_path, mls.Config())
    (utterance,) = prepare(mls, tmp_path, tmp_path / "data", "--language", "spanish").utterances(["test"])
    assert utterance.load_features().shape == (1485, 128) and "cuñada" in utterance.text


def test_vctk_with_few_speakers_holds_out_sentences(unpacked):
    corpus = vctk.read(unpacked("vctk"), vctk.Config())
    train, tuning, test = corpus.train["train"], corpus.tuning["tuning"], corpus.test["test"]
    assert len(train + tuning + test) == 515 and 30 < len(test) < 80
    assert not {each.text for each in train} & {each.text for each in tuning + test}


def test_vctk_092_holds_out_speakers_resamples_normalises_and_reports_missing_text(
    tmp_path, unpacked, capsys
):
    real, root = unpacked("vctk") / "VCTK-Corpus-0.92", tmp_path / "VCTK-Corpus-0.92"
    for speaker in [f"p{number}" for number in range(300, 316)]:
        for folder in ("txt", "wav48_silence_trimmed"):
            (root / folder / speaker).mkdir(parents=True)
            for path in (real / folder / "p225").iterdir() if (folder, speaker) != ("txt", "p315") else ():
                shutil.copy(path, root / folder / speaker / path.name.replace("p225", speaker))
    data = prepare(vctk, tmp_path, tmp_path / "data", "--microphone", "mic2")
    assert "left out 2 recordings without a transcript (2 of p315)" in capsys.readouterr().err
    speakers = [{each.speaker for each in data.utterances([name])} for name in ("train", "tuning", "test")]
    assert [len(each) for each in speakers] == [13, 1, 1] and len(set.union(*speakers)) == 15
    assert (
        data.feature_config().sampling_rate == 16000
        and data.utterances(["test"])[0].load_features().shape[1] == 20
    )
    assert all(token.isupper() for token in Lang.load(data.lang_folder("char")).tokens[3:])
