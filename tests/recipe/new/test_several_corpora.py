"""A recipe of several corpora, in shards, with the user's own BPE model."""

import io
import re
import shutil

import numpy as np
import pytest
import sentencepiece
import soundfile
import yaml

from asrkit.cli import main
from asrkit.data.data_dir import DataDir
from asrkit.inference import Transcriber
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.recipe import decode_main
from asrkit.recipe.train.main import build_task
from asrkit.training import Ranks
from asrkit.training.program import fit
from tests import corpus_forms as forms
from tests.recipe.new.test_own_corpus import SMALL, corpus, new, prepare, settings

ICEFALL = {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}


def bpe_model(path, texts=None, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts or [each.text for each in corpus()]),
        model_writer=model,
        **{"vocab_size": 14, "hard_vocab_limit": False, "minloglevel": 2} | options,
    )
    path.write_bytes(model.getvalue())
    return path


@pytest.mark.parametrize(
    ("storage", "layout"), [("none", ICEFALL), ("numpy", {})], ids=["icefall's", "plain"]
)
def test_corpora_in_shards_are_learnt_with_a_given_bpe_model(tmp_path, capsys, storage, layout):
    said = [each._replace(samples=np.pad(each.samples, number)) for number, each in enumerate(corpus(108))]
    paths = [
        form(tmp_path / name, said[36 * number :][:36])
        for number, (name, form) in enumerate(
            {"wds": forms.webdataset, "nemo": forms.nemo_tarred, "hf": forms.parquet}.items()
        )
    ]
    model = bpe_model(tmp_path / "my.model", **layout)
    folder = new(tmp_path / "recipe", paths[0], "--from", paths[1], "--from", paths[2], "--bpe-model", model)
    prepare(folder, "--feature-storage", storage)
    data = DataDir(folder / "data")
    assert data.sets()[:3] == tuple(
        [f"{split}-{path.name}" for path in paths] for split in ("train", "tuning", "test")
    )
    assert [path.name for path in data.conversions.iterdir()] == ["probes.jsonl"]

    fit(build_task, settings(folder, *SMALL, "--num-epochs", 12), (), Ranks())
    capsys.readouterr()
    decode_main(folder, ["--epoch", "best"])
    lines = re.findall(r"^%WER \S+ \[ (\d+) / (\d+),.*\] (\S+)$", capsys.readouterr().out, re.M)
    assert [name for _, _, name in lines] == data.sets().test
    assert sum(int(errors) for errors, _, _ in lines) <= sum(int(words) for _, words, _ in lines) // 5

    main(["export", str(folder / "exp"), str(tmp_path / "export"), "--epoch", "best"])
    assert (tmp_path / "export" / "bpe.model").read_bytes() == model.read_bytes()
    soundfile.write(tmp_path / "said.wav", said[0].samples, 16000)
    assert Transcriber(tmp_path / "export").transcribe(tmp_path / "said.wav").text == said[0].text


def test_the_report_plays_the_errors_of_a_shard(tmp_path):
    said = corpus(36)
    folder = new(tmp_path / "recipe", forms.parquet(tmp_path / "corpus", said))
    prepare(folder)
    fit(build_task, settings(folder, *SMALL, "--max-steps", 1), (), Ranks())
    decode_main(folder, [])
    (page,) = folder.glob("exp/decode/*/report-test.html")
    played = [page.parent / address for address in re.findall(r'data-src="(.*?)"', page.read_text())]
    by_id = {each.id: forms.encoded(each) for each in said}
    assert played and all(path.read_bytes() == by_id[path.stem] for path in played)


@pytest.mark.parametrize(
    "options",
    [ICEFALL, {"model_type": "bpe"}, {"byte_fallback": True, "vocab_size": 270, "unk_piece": "[UNK]"}],
    ids=["icefall's", "plain", "bytes"],
)
def test_a_given_model_keeps_its_ids_and_its_segmentation(tmp_path, options):
    said = corpus(36)
    said[0] = said[0]._replace(text="HÖH LO")
    path = bpe_model(tmp_path / "my.model", [each.text.lower() for each in corpus()], **options)
    folder = new(tmp_path / "recipe", forms.sidecars(tmp_path / "corpus", said), "--bpe-model", path)
    prepare(folder, "--stop-stage", 3)
    tokens = yaml.safe_load((folder / "conf" / "train.yaml").read_text())["tokens"]
    lang = Lang.load(folder / "data" / f"lang_{tokens}")
    tokenizer = Tokenizer.load(folder / "data" / f"lang_{tokens}", tokens)
    processor = sentencepiece.SentencePieceProcessor(str(path))
    shift = 0 if options is ICEFALL else 1
    assert lang.tokens[shift:] == [processor.id_to_piece(index) for index in range(len(processor))]
    assert ("höh" in lang.lexicon) == ("byte_fallback" in options)
    for text in [*(each.text.lower() for each in said[1:]), "onion hill"]:
        ids = [index for word in text.split() for index in tokenizer.encode(tokenizer(word))[0]]
        assert ids == [shift + index for index in processor.encode(text)]


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"add_dummy_prefix": False}, (), "does not begin every word"),
        ({"user_defined_symbols": ["#1", "HI▁LO"]}, (), "cannot hold the pieces '#1', 'HI▁LO'"),
        ({}, ("--tokens", "bpe_500"), r"Give --tokens bpe_\d+"),
        ({"texts": ["abc cab"]}, ("--tokens", "char"), "cannot spell most of the training transcripts"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, options, flags, message):
    path = bpe_model(tmp_path / "my.model", **options)
    source = forms.sidecars(tmp_path / "corpus", corpus(24))
    with pytest.raises(SystemExit, match=message):
        prepare(
            tmp_path / "recipe", "--corpus", source, "--bpe-model", path, "--feature-storage", "none", *flags
        )


def test_a_folder_with_three_sets_keeps_them(tmp_path, capsys):
    said = corpus(48)
    forms.sidecars(tmp_path / "corpus" / "train", said[:36])
    forms.sidecars(tmp_path / "corpus" / "test-clean", said[36:42])
    folder = new(tmp_path / "recipe", tmp_path / "corpus")
    data = DataDir(folder / "data")
    prepare(folder, "--stop-stage", 1)
    forms.sidecars(tmp_path / "corpus" / "test-other", said[42:])
    prepare(folder, "--stop-stage", 1)
    assert len(data.texts(data.sets().test)) == 12 and data.sets().test == ["test"]
    assert "To have them apart, delete its manifests/" in "".join(capsys.readouterr())
    shutil.rmtree(data.split_path.parent)
    prepare(folder, "--stop-stage", 1)
    assert data.sets().test == ["test-clean", "test-other"]
    with pytest.raises(SystemExit, match="--corpus takes one corpus"):
        prepare(folder, "--corpus", "a", "--corpus", "b")
