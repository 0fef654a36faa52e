"""What a researcher changes: a head that reads a middle layer, and LibriSpeech's own train.py."""

import re
import shlex
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.models import AcousticModel
from asrkit.models.acoustic import LayerReader, ModelConfig, find_blocks
from asrkit.models.heads.registry import HEADS
from asrkit.recipe import TrainConfig, load_plugin
from asrkit.recipe.train.main import build_task
from asrkit.training import Ranks
from tests.pretend_gpu import pretend_gpu
from tests.programs import CONVNET, ROOT, error_counts
from tests.recipe.train.test_option_effects import ENCODERS, acoustic_model
from tests.releases.commands import run

MANUAL = (ROOT / "docs" / "losses.md").read_text(encoding="utf-8")
(PLUGIN,) = re.findall(r"```python\n# middle_ctc\.py\n(.*?)```", MANUAL, re.S)
ZIPFORMER = "--stack-strides 1,4 --stack-layers 1,1 --stack-dims 8,16 --stack-feedforward-dims 8,8 "
ZIPFORMER += "--stack-heads 1,2 --stack-kernel-sizes 3,3"


@pytest.fixture
def plugin(tmp_path):
    """Return the flags that train with the manual's plugin."""
    (tmp_path / "middle_ctc.py").write_text(PLUGIN, encoding="utf-8")
    yield ("--plugin", tmp_path / "middle_ctc.py", "--loss", "middle_ctc", "--middle-layer", 0)
    HEADS.pop("middle_ctc", None)


def task_of(recipe, exp, *flags):
    argv = recipe.train_flags(exp, "--tokens", "char", "--ctc-warmup-steps", 0, *flags, base=CONVNET)
    return build_task(parse_settings(TrainConfig, argv, {}, None, load_plugin), Ranks())


def test_the_manuals_plugin_adds_torchs_ctc_of_a_middle_layer_with_a_decaying_weight(
    recipe, tmp_path, plugin
):
    assert len([line for line in PLUGIN.splitlines() if line]) <= 20
    task = task_of(recipe, tmp_path, *plugin)
    plain = task_of(recipe, tmp_path)
    batch = task.train_batches(1)[0]
    inputs = (batch.features, batch.lengths, batch.targets)
    mmi = plain.model.eval()(*inputs, 0)

    hidden = []
    plain.acoustic.encoder.blocks[1].register_forward_pre_hook(lambda _, args: hidden.append(args[0]))
    plain.acoustic(batch.features, batch.lengths)
    tokens = [torch.tensor(task.lang.spellings.first(task.train.words[row])) for row in batch.indices]
    log_probs = task.model.loss.project(hidden[0]).log_softmax(2).transpose(0, 1)
    counts = [len(row) for row in tokens]
    middle = F.ctc_loss(log_probs, torch.cat(tokens), mmi.lengths.tolist(), counts, reduction="none")
    for step, weight in ((0, 0.5), (3000, 0.125), (None, 0)):
        torch.testing.assert_close(task.model.eval()(*inputs, step).total, mmi.total + weight * middle)

    blocks = task.acoustic.encoder.blocks
    task.model(*inputs, 0).parts["middle_ctc"].sum().backward()
    assert all(weight.grad.any() for weight in blocks[0].parameters() if weight.dim() > 1)
    assert not any(weight.grad.any() for weight in blocks[1].parameters())


def test_the_manuals_plugin_trains_a_model_that_decodes_without_it(recipe, tmp_path, plugin, capsys):
    flags = (*plugin, "--tokens", "phone", "--ctc-warmup-steps", 3)
    untrained = task_of(recipe, tmp_path, *flags)
    total, frames, _ = untrained.loss(untrained.model, untrained.valid_batches()[0], None).metrics[
        "middle_ctc"
    ]
    exp = recipe.train(tmp_path / "exp", *flags, "--num-epochs", 4, "--valid-wer", "false", base=CONVNET)
    assert yaml.safe_load((exp / "epoch-4-info").read_text())["valid_middle_ctc"] < 0.1 * total / frames
    with pytest.raises(AsrkitError, match="middle_layer: was 0, now 1"):
        recipe.train(exp, *flags, "--middle-layer", 1, base=CONVNET)
    del HEADS["middle_ctc"]
    recipe.decode(exp)
    errors, words = error_counts(capsys.readouterr().out)
    assert errors <= words / 5


def test_graphs_and_checkpointing_give_a_middle_layers_plain_weights(recipe, tmp_path, plugin, weights):
    flags = (*plugin, "--max-steps", 3, "--batch-shapes", 2, "--streaming", "--optimizer", "sgd")
    plain, replayed, checkpointed = (
        recipe.train(tmp_path / name, *flags, *mode, base=CONVNET)
        for name, mode in (("a", []), ("b", ["--cuda-graphs"]), ("c", ["--gradient-checkpointing"]))
    )
    assert "a replay equals the plain pass" in (replayed / "log" / "log-train-0").read_text()
    for exp in (replayed, checkpointed):
        torch.testing.assert_close(weights(exp / "last.pt"), weights(plain / "last.pt"), rtol=0, atol=1e-6)


def test_a_gpu_replays_a_layer_whose_frame_rate_is_not_the_outputs(recipe, tmp_path, plugin, weights):
    """The Zipformer's first stack has twice the output's frames."""
    flags = [*plugin, "--model-type", "zipformer", *ZIPFORMER.split(), "--optimizer", "sgd", "--max-steps", 2]
    flags += ["--max-duration", 3, "--batch-shapes", 1, "--compile", "false", "--num-workers", 0]
    with pretend_gpu() as device:
        recipe.train(tmp_path / "plain", "--cuda-graphs", "false", base=flags, device="cuda")
        recipe.train(tmp_path / "replayed", base=flags, device="cuda")
    assert device.launches["graph"] == 2 + 2 * 2
    plain, replayed = (weights(tmp_path / name / "last.pt") for name in ("plain", "replayed"))
    torch.testing.assert_close(replayed, plain, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--middle-layer", 2), r"reads layer 2, but the encoder has 2 layer\(s\)"),
        (("--torchscript",), "cannot read the layers of a TorchScript model"),
    ],
)
def test_a_layer_that_cannot_be_read_is_refused(recipe, tmp_path, plugin, flags, message):
    with pytest.raises(AsrkitError, match=message):
        task_of(recipe, tmp_path, *plugin, *flags)


def read_layers(model, features, lengths):
    reader = LayerReader(model, range(len(find_blocks(model.encoder))))
    packed, frames = reader.encode(model.eval(), features, lengths, 0)
    return reader.split(packed, frames, lengths)


@pytest.mark.parametrize("encoder", sorted(ENCODERS.keys() - {"tdnn_lstm"} | {"zipformer"}))
@torch.no_grad()
def test_every_layer_of_an_encoder_is_read_at_its_own_width_and_frame_rate(encoder):
    """A padded utterance must give what a block outputs for that utterance alone."""
    model = acoustic_model(f"--model-type {encoder} {ENCODERS.get(encoder, ZIPFORMER)}")
    features, lengths = torch.randn(2, 75, 16), torch.tensor([75, 33])
    features[1, 33:] = 0
    encoded, layers = read_layers(model, features, lengths)
    assert torch.equal(encoded, model.encode(features, lengths)[0])

    alone = []
    for block in find_blocks(model.encoder):
        block.register_forward_hook(lambda _, __, y: alone.append(y[0] if isinstance(y, tuple) else y))
    model(features[1:, :33], lengths[1:])
    assert len(alone) == len(layers) > 0
    for index, expected in enumerate(alone.copy()):
        if encoder == "deepspeech2":  # [batch, channels, frames, bins]
            expected = expected.transpose(1, 2).flatten(2)
        found, found_lengths = layers[index]
        torch.testing.assert_close(found[1:, : found_lengths[1]], expected, rtol=1e-4, atol=1e-4)
        assert found.shape[1:] == (found_lengths[0], model.layer_width(index))


@dataclass(frozen=True)
class TimeFirst:
    def build(self, num_features):
        class Encoder(nn.Module):
            output_dim, subsampling = 2, 1

            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.GRU(num_features, 3), nn.GRU(3, 2)])

            def forward(self, features, lengths):
                x = features.transpose(0, 1)
                for layer in self.layers:
                    x, _ = layer(x)
                return x.transpose(0, 1), lengths

        return Encoder()


def test_a_plugins_layer_is_read_batch_first_whatever_its_own_layout():
    model = AcousticModel(ModelConfig(encoder=TimeFirst(), feature_norm="utterance"), 4, 5)
    features, lengths = torch.randn(2, 9, 4), torch.tensor([9, 9])
    expected, _ = model.encoder.layers[0](model.feature_norm(features, lengths).transpose(0, 1))
    torch.testing.assert_close(read_layers(model, features, lengths)[1][0].encoded, expected.transpose(0, 1))


def test_librispeechs_script_trains_the_same_weights_as_train_main(recipe, trained, tmp_path, weights):
    """The flags turn on each optional part of the assembly."""
    flags = ["--init-from", trained, "--freeze", "blocks.0", "--output-lr-factor", 3, "--optimizer", "muon"]
    flags += ["--att-rate", 0.3, "--num-decoder-layers", 1, "--decoder-feedforward-dim", 16, "--seed", 7]
    flags += ["--use-ali-model", "--ali-model-dir", trained]
    flags += ["--consistency-weight", 0.2, "--streaming", "--batch-shapes", 2, "--max-steps", 3]
    for name, program in (("script", "egs/librispeech/train.py"), ("library", "train_main")):
        run(f"{program} {shlex.join(recipe.train_flags(tmp_path / name, *flags))}", tmp_path)
    script, library = (weights(tmp_path / name / "last.pt") for name in ("script", "library"))
    assert {name.partition(".")[0] for name in script} == {"acoustic", "decoder"}
    torch.testing.assert_close(script, library, rtol=0, atol=0)
