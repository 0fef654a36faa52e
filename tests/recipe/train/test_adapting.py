import json

import pytest
import torch

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.core.checkpoint import load_checkpoint
from asrkit.data.batching import collate
from asrkit.recipe import Transcriber
from asrkit.recipe.train.adapting import load_initial_model
from tests import corpus_forms as forms
from tests.programs import ROOT, error_counts, speak
from tests.recipe.new import test_own_corpus as own
from tests.recipe.prepare.test_prepare import rebuilt
from tests.recipe.train.test_train_options import info, task_of
from tests.variants import write

TUNING = [
    "--optimizer",
    "adamw",
    "--learning-rate",
    0.003,
    "--warm-share",
    0.1,
    "--max-duration",
    6,
    "--amp",
    "false",
]


def test_fine_tuning_keeps_the_architecture_the_known_tokens_and_the_frozen_parts(
    recipe, trained, tmp_path, weights, capsys
):
    flags = ("--init-from", trained, "--tokens", "char", "--freeze", "embed,blocks.0-0")
    before, task = weights(trained / "best_model.pt"), task_of(recipe, *flags, "--width", 8)
    old, new = load_checkpoint(trained / "best_model.pt")["tokens"], task.lang.tokens
    assert old.index("L") != new.index("L")
    assert torch.equal(
        task.acoustic.output.weight[new.index("L")], before["acoustic.output.weight"][old.index("L")]
    )
    flags += ("--num-epochs", 4, "--output-lr-factor", 5, *TUNING)
    recipe.train(tmp_path / "stopped", *flags, "--max-steps", 7, base=[])
    after, resumed = (
        weights(recipe.train(tmp_path / name, *flags, base=[]) / "last.pt") for name in ("whole", "stopped")
    )
    for name in (name for name in before if "output" not in name):
        assert torch.equal(before[name], after[name]) == (".embed." in name or ".blocks.0." in name)
        assert torch.equal(after[name], resumed[name])
    recipe.decode(tmp_path / "whole")
    assert error_counts(capsys.readouterr().out)[0] <= 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--freeze", "layers.0"],
            'no part "layers.0" to freeze, only embed, blocks.0, blocks.1, norm, output',
        ),
        (["--freeze", "encoder,output"], "nothing would be trained"),
        (["--init-from", "/nowhere.pt"], "nowhere.pt is no export, no checkpoint"),
    ],
)
def test_bad_settings_get_one_error(recipe, tmp_path, flags, message):
    with pytest.raises(AsrkitError, match=message):
        recipe.train(tmp_path, *flags)


def test_a_run_cannot_start_from_itself(recipe, trained):
    with pytest.raises(AsrkitError, match="Give another --exp-dir"):
        recipe.train(trained, "--init-from", trained / "last.pt")


def test_a_new_recipe_starts_from_an_export_and_takes_its_features(trained, tmp_path, capsys):
    main(["export", str(trained), str(tmp_path / "export"), "--onnx", "false", "--torchscript", "false"])
    source = forms.nemo(tmp_path / "corpus", own.corpus(36))
    folder = own.new(tmp_path / "recipe", source, "--init-from", tmp_path / "export")
    own.prepare(folder, "--num-mel-bins", 40)
    assert (
        own.errors_after_training(
            folder, capsys, "--num-epochs", 4, "--fewest-batches", 15, "--tensorboard", "false"
        )[0]
        <= 2
    )


def hugging_face_model(folder, kind="Wav2Vec2", head=True):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(hf, f"{kind}Config")(
        vocab_size=7, pad_token_id=6, conv_dim=[16] * 7, num_conv_pos_embeddings=16, **sizes
    )
    model = getattr(hf, kind + ("ForCTC" if head else "Model"))(config).eval()
    for part in (model, hf.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(folder)
    if head:
        vocabulary = write(
            folder / "vocab.json", json.dumps({token: i for i, token in enumerate([*"|lohin", "<pad>"])})
        )
        hf.Wav2Vec2CTCTokenizer(vocabulary).save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["Wav2Vec2", "Hubert", "WavLM"])
def test_the_encoder_computes_what_the_library_does_whatever_the_padding(tmp_path, kind):
    theirs, initial = hugging_face_model(tmp_path, kind, head=False), load_initial_model(tmp_path)
    encoder = initial.network.config.encoder.build(160).eval()
    encoder.load_state_dict(
        {name: initial.network.weights[f"acoustic.encoder.{name}"] for name in encoder.state_dict()}
    )
    samples = torch.from_numpy(speak("LO"))
    found, lengths = encoder(*collate([samples.view(-1, 160).numpy(), speak("HI NO").reshape(-1, 160)]))
    padded = torch.nn.functional.pad((samples - samples.mean()) / samples.std(correction=0), [0, 80])
    assert lengths.tolist() == [15, 38]
    torch.testing.assert_close(found[0, :15], theirs(padded[None]).last_hidden_state[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("loss", "tokens"), [("ctc", "char"), ("mmi", "phone")])
def test_a_hugging_face_encoder_trains_and_then_needs_no_source(recipe, tmp_path, capsys, loss, tokens):
    """Random convolutions hear too little for a low error rate."""
    hugging_face_model(source := tmp_path / "source")
    flags = ("--init-from", source, "--loss", loss, "--tokens", tokens, "--num-epochs", 2, *TUNING)
    exp = recipe.train(tmp_path / "exp", *flags, "--valid-wer", "false", base=[])
    assert (
        "1 new tokens: <unk>" if tokens == "char" else "2 new tokens: SIL, SPN"
    ) in capsys.readouterr().out
    assert "may undo the pretraining" in (exp / "log" / "log-train-0").read_text()
    assert info(exp, 2)["train_loss"] < 0.8 * info(exp, 1)["train_loss"]
    source.rename(tmp_path / "gone")
    scales = ["--lm-scale", "0.1", "--blank-penalty", "5", "--word-penalty", "0"]
    recipe.decode(exp, *scales)
    main(["export", str(exp), str(tmp_path / "export"), *scales])
    lines = (exp / "decode" / "epoch-2-1best" / "hyp-dev-clean-2.txt").read_text().splitlines()
    key, *heard = max((line.split() for line in lines), key=len)
    audio = next(recipe.folder.rglob(f"{key}.flac"))
    assert heard and Transcriber(tmp_path / "export").transcribe(audio).text.split() == heard


@pytest.mark.parametrize(
    ("tokens", "line", "lm"), [("phone", "Lion L I O N", "--lm-arpa"), ("char", "Lion", "--lm-text")]
)
def test_an_added_word_rebuilds_only_the_graph_and_is_recognised(fresh, tmp_path, capsys, tokens, line, lm):
    if lm == "--lm-arpa":
        fresh.prepare()
        fresh.inputs[-2:] = [lm, (fresh.data / "lang_phone" / "lm.arpa").rename(tmp_path / "lm.arpa")]
    fresh.prepare("--tokens", tokens, "--speed-perturb", "false")
    exp = fresh.train(tmp_path / "exp", "--tokens", tokens, "--num-epochs", 10)
    capsys.readouterr()
    flags = ("--tokens", tokens, "--speed-perturb", "false", "--add-words", tmp_path / "words.txt")
    write(flags[-1], line)
    fresh.prepare(*flags)
    assert rebuilt(capsys) == [f"lang_{tokens}{step}" for step in ("", "/L", "/G", "/LG")]
    assert Transcriber(exp).transcribe(speak(" HI LION "), 16000).text == "HI LION"
    write(flags[-1], "\nzoo Z O O")
    with pytest.raises(SystemExit, match=r'words\.txt:2: "ZOO" (has the phone Z|cannot be spelt)'):
        fresh.prepare(*flags)


def test_an4s_wav2vec2_settings_fit_a_model_of_that_family(recipe, tmp_path):
    hugging_face_model(tmp_path)
    flags = ("--init-from", tmp_path, "--freeze", "feature_projection,pos_conv_embed,layer_norm,layers.0")
    exp = recipe.train(tmp_path / "exp", *flags, base=["--conf", ROOT / "egs/an4/conf/wav2vec2.yaml"])
    assert load_checkpoint(exp / "epoch-1.pt")["model_settings"]["dropout"] == 0.05


def test_a_trainers_checkpoint_finds_its_vocabulary_above_it_or_does_without(tmp_path, messages):
    checkpoint = tmp_path / "run" / "checkpoint-500"
    checkpoint.mkdir(parents=True)
    hugging_face_model(checkpoint)
    tokens = load_initial_model(checkpoint).tokens
    for path in [*checkpoint.glob("*token*"), checkpoint / "vocab.json"]:
        path.rename(checkpoint.parent / path.name)
    assert tokens and load_initial_model(checkpoint).tokens == tokens
    (checkpoint.parent / "vocab.json").unlink()
    assert not load_initial_model(checkpoint).tokens
    assert any("has no vocab.json" in line for line in messages)
