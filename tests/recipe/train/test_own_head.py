"""Fine-tuning a tiny Parakeet under its own head: from asrkit new to an export, and again from that export."""

import json
import random

import numpy as np
import pytest
import soundfile
import torch
from scipy.signal import butter, sosfilt

from asrkit.cli import main
from asrkit.core.devices import open_gpu
from asrkit.core.errors import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.inference import Model, Transcriber
from asrkit.inference.methods import MethodConfig
from asrkit.losses.head import ModelOutput
from asrkit.models.heads.tdt import TdtConfig, TokenDurationHead
from asrkit.recipe import decode_main, prepare_main
from asrkit.recipe.train.main import TrainConfig, build_task, recipe_defaults
from asrkit.training.program import fit
from asrkit.training.ranks import Ranks
from tests.inference.test_parakeet import PIECES, RATE, sound, their_inputs, write_model
from tests.programs import error_counts
from tests.recipe.export.test_open_models import export, in_asrkit, in_sherpa, in_transformers

hf = pytest.importorskip("transformers")
BANDS = {"The": (100, 700), "on": (700, 1600), "a": (1600, 3500), "ɛ": (3500, 7900)}
"""Each word is a band of noise, in Hz. The pieces have no ɛ."""
SENTENCE = "The ɛ on a."
TRAINING = ["--optimizer", "muon", "--learning-rate", 0.02, "--max-duration", 6, "--regularization", 0]
TRAINING += ["--head-lr-factor", 1, "--encoder-lr-factor", 1, "--output-lr-factor", 1, "--augment", "false"]
TRAINING += ["--amp", "false", "--tensorboard", "false", "--dropout", 0]


def say(sentence, seed=100):
    rng = np.random.default_rng(seed)
    parts = []
    for word in sentence.rstrip(".").split():
        band = butter(8, BANDS[word], "bandpass", fs=RATE, output="sos")
        parts += [sosfilt(band, rng.normal(0, 0.2, 3840)), np.zeros(1280)]
    samples = np.concatenate([*parts, np.zeros(1280)])
    return (samples + rng.normal(0, 0.002, len(samples))).astype(np.float32)


def write_corpus(folder, style=str):
    """Return the sentences, which all begin with "The" and end with a full stop. `style` changes their transcripts."""
    draw = random.Random(0)
    sentences = []
    for name, count in (("train", 24), ("dev", 6), ("test", 6)):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            sentences.append(" ".join(["The", *draw.sample(["on", "a", "ɛ"], 3)]) + ".")
            soundfile.write(folder / name / f"{name}{index}.wav", say(sentences[-1], len(sentences)), RATE)
            (folder / name / f"{name}{index}.txt").write_text(style(sentences[-1]))
    return sentences


def write_parakeet(folder, kind):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    model = write_model(folder, kind)
    vocab = {piece: index for index, piece in enumerate([*PIECES[:-1], "T"])}
    pieces = Tokenizer(models.BPE(vocab, [], unk_token="<unk>", ignore_merges=True))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    pieces.add_special_tokens(["<blank>"])
    tokenizer = hf.ParakeetTokenizer(
        tokenizer_object=pieces, pad_token="<blank>" if kind == "ctc" else "<unk>"
    )
    hf.ParakeetProcessor(hf.ParakeetFeatureExtractor(32), tokenizer).save_pretrained(folder)
    return model


def new_recipe(folder, corpus, initial):
    main(
        [
            str(word)
            for word in ("new", folder, "--from", corpus, "--init-from", initial, "--tokens", "pretrained")
        ]
    )
    prepare_main(folder, argv=["--num-jobs", "1"])
    return folder


def train(recipe, *flags, device="cpu"):
    argv = [str(word) for word in (*TRAINING, *flags)]
    fit(
        build_task,
        parse_settings(TrainConfig, argv, recipe_defaults(recipe), recipe / "conf/train.yaml"),
        (),
        Ranks(device=torch.device(device)),
    )
    return recipe / "exp"


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setenv("ASRKIT_PRECISION", "float32")


@pytest.fixture(scope="module", params=["tdt", "ctc"])
def tuned(request, tmp_path_factory):
    """A folder with the initial model, a recipe whose every layer was trained, and its export."""
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASRKIT_PRECISION", "float32")
        write_parakeet(folder / "initial", request.param)
        write_corpus(folder / "corpus")
        recipe = new_recipe(folder / "recipe", folder / "corpus", folder / "initial")
        exp = train(recipe, "--frozen-layers", 0, "--lora-rank", 0, "--num-epochs", 16)
        export(exp, folder / "out", "--sherpa-onnx", "--hugging-face", "--trained-share", "1")
    return folder


def test_every_form_of_the_export_writes_capitals_punctuation_and_the_new_letter(tuned):
    out, samples, words = tuned / "out", say(SENTENCE), SENTENCE.split()
    assert in_asrkit(tuned / "initial", samples) != words
    assert in_asrkit(out, samples) == words
    assert in_asrkit(out, samples, runtime="onnx-int8") == words
    assert in_transformers(out, samples) == words
    assert in_sherpa(out, samples) == words


def test_a_run_and_its_export_time_the_words_alike(tuned, tmp_path):
    exp = tuned / "recipe/exp"  # it is transcribed unmixed and with its LM, so the export must be too
    export(exp, tmp_path / "out", "--trained-share", "1", "--method", "1best", "--onnx", "false")
    run, out = (
        Transcriber(model, vad=False).transcribe(say(SENTENCE), RATE) for model in (exp, tmp_path / "out")
    )
    assert run.text == out.text == SENTENCE
    assert [word.start for word in run.words] == pytest.approx([word.start for word in out.words], abs=0.011)


def test_the_lm_does_not_move_the_words_that_it_leaves_alone(tuned):
    with_lm, without_lm = (
        Transcriber(Model.load(tuned / "recipe/exp", decoding=MethodConfig(method)), vad=False)
        .transcribe(say(SENTENCE), RATE)
        .words
        for method in ("1best", "greedy-search")
    )
    assert [word.text for word in with_lm] == SENTENCE.split()
    assert [(word.start, word.end) for word in with_lm] == [(word.start, word.end) for word in without_lm]


def test_transcribing_a_run_builds_only_the_model_that_runs(tuned):
    transcriber = Transcriber(tuned / "recipe/exp", vad=False)
    assert transcriber.transcribe(say(SENTENCE), RATE).text == SENTENCE
    assert "acoustic" not in vars(transcriber.model.network)


def test_a_new_letter_changes_no_id_of_the_tokenizer(tuned):
    old, new = (
        hf.AutoTokenizer.from_pretrained(tuned / name).get_vocab() for name in ("initial", "out/hugging-face")
    )
    assert new == old | {"ɛ": len(PIECES) + 1}


@pytest.mark.parametrize("method", ["1best", "greedy-search"])
def test_decode_scores_without_case_and_punctuation(tuned, capsys, method):
    decode_main(tuned / "recipe", ["--trained-share", "1", "--method", method])
    errors, words = error_counts(capsys.readouterr().out)
    assert errors == 0 and words > 12


def test_an_export_styles_bare_transcripts_and_is_fine_tuned_again_with_adapters(tuned, tmp_path):
    sentences = write_corpus(tmp_path / "corpus", lambda sentence: sentence.upper().rstrip("."))
    recipe = new_recipe(tmp_path / "recipe", tmp_path / "corpus", tuned / "out")
    written = json.loads((recipe / "data/lang_pretrained/written.json").read_text())
    assert written == {each.upper().rstrip("."): each for each in sentences[:30]}

    exp = train(recipe, "--frozen-layers", 1, "--lora-rank", 4, "--num-epochs", 1, "--learning-rate", 1e-3)
    assert in_asrkit(exp, say(SENTENCE)) == SENTENCE.split()
    out = export(exp, tmp_path / "out", "--onnx", "false")
    assert in_asrkit(out, say(SENTENCE)) == SENTENCE.split()


def test_a_run_that_would_not_keep_the_head_is_refused(tuned, tmp_path):
    with pytest.raises(AsrkitError, match=r"keeps the head of .*initial\. Give --num-encoder-layers 2,"):
        train(tuned / "recipe", "--exp-dir", tmp_path / "exp", "--num-encoder-layers", 1)
    write_model(tmp_path / "other", "tdt")
    with pytest.raises(
        AsrkitError, match=r"has the pieces of the model that prepare\.sh got as --base-model"
    ):
        train(tuned / "recipe", "--exp-dir", tmp_path / "exp", "--init-from", tmp_path / "other")


def test_a_gpu_trains_every_layer(tuned, tmp_path, gpu):
    with gpu():
        train(
            tuned / "recipe",
            "--exp-dir",
            tmp_path,
            "--num-epochs",
            1,
            device=open_gpu(torch.device("cuda", 0)),
        )
    trained = Model.load(tmp_path, device="cpu").network.weights
    initial = Model.load(tuned / "initial").network.weights
    matrices = [name for name, each in initial.items() if each.dim() > 1]
    assert not [name for name in matrices if trained[name][: len(initial[name])].equal(initial[name])]


def test_the_head_starts_with_the_loss_of_transformers(tmp_path):
    theirs = write_model(tmp_path, "tdt")
    network = Model.load(tmp_path).network
    settings = {key: value for key, value in network.head_settings.items() if key != "loss"}
    head = TokenDurationHead(TdtConfig(**settings, tdt_sigma=0, tdt_omega=0), 64, len(network.tokens))
    head.load_state_dict(
        {name[5:]: each for name, each in network.weights.items() if name.startswith("loss.")}
    )
    inputs, labels = their_inputs(sound(1)), torch.tensor([[5, 9, 30, 4]])
    with torch.no_grad():
        start = torch.tensor([[theirs.config.blank_token_id]])
        expected = theirs(**inputs, labels=labels, decoder_input_ids=torch.cat([start, labels], 1)).loss
        encoded = theirs.encoder(**inputs)
        output = ModelOutput(encoded.last_hidden_state, None, encoded.attention_mask.sum(1))
        found, _ = head.losses(output, [labels[0].numpy() + 1], None)
    assert found.item() / labels.shape[1] == pytest.approx(expected.item(), rel=1e-4)
