import itertools

import pytest
import soundfile
import torch
import torch.nn.functional as F

from asrkit.core import AsrkitError
from asrkit.core.settings import restore_settings
from asrkit.data.batching import collate
from asrkit.data.features import FeatureConfig, compute_features
from asrkit.losses import lfmmi_loss
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.models.encoders.registry import ENCODERS
from asrkit.models.layers.attention import (
    RelativeSelfAttention,
    RotarySelfAttention,
    key_bias,
    rotations,
    sinusoids,
)
from asrkit.models.layers.depthwise import DepthwiseConv
from asrkit.models.layers.time_conv import TimeConv
from local import an4

_ATTENDING = {
    "attention_dim": 48,
    "num_encoder_layers": 2,
    "feedforward_dim": 96,
    "frontend_channels": 8,
    "dropout": 0,
    "rotary_positions": False,
    "residual_init": 1,
}
_RECIPES_FORM = {
    **_ATTENDING,
    "frontend_channels": None,
    "spectral_channels": 8,
    "subsampling": 3,
    "rotary_positions": True,
    "attention_stride": 2,
    "residual_init": 0.1,
}
_PAPERS_CONTEXTNET = {"model_type": "contextnet", "spectral_channels": 0, "identity_shortcuts": False}
_RECURRENT = {"model_type": "deepspeech2", "conv_channels": 4, "width": 48, "num_rnn_layers": 2, "dropout": 0}
_ZIPFORMER = {
    "model_type": "zipformer",
    "stack_strides": "1,4,2",
    "stack_layers": "1,1,1",
    "stack_dims": "24,40,32",
    "stack_feedforward_dims": "48,64,48",
    "stack_heads": "2,2,1",
    "stack_kernel_sizes": "7,3,5",
    "query_head_dim": 8,
    "dropout": 0,
}
SMALL = {
    "zipformer": _ZIPFORMER,
    "zipformer, spectral": {**_ZIPFORMER, "spectral_channels": 8, "subsampling": 3},
    "conformer": {**_ATTENDING, "kernel_size": 7, "norm_each_block": True},
    "conformer, espnet, vgg": {
        **_ATTENDING,
        "kernel_size": 7,
        "is_espnet_structure": True,
        "vgg_frontend": True,
    },
    "conformer, recipe's form": {**_RECIPES_FORM, "kernel_size": 7, "norm_each_block": False},
    "transformer": {"model_type": "transformer", **_ATTENDING, "position_kernel_size": 0},
    "transformer, recipe's form": {"model_type": "transformer", **_RECIPES_FORM, "position_kernel_size": 5},
    "contextnet, recipe's form": {
        "model_type": "contextnet",
        "width_factor": 0.2,
        "stage_blocks": "1,1,0,1,0",
        "block_layers": 1,
        "dropout": 0,
        "spectral_channels": 8,
        "subsampling": 3,
        "identity_shortcuts": True,
    },
    "convnet": {
        "model_type": "convnet",
        "width": 48,
        "num_encoder_layers": 2,
        "feedforward_dim": 96,
        "spectral_channels": 0,
    },
    "convnet, spectral": {
        "model_type": "convnet",
        "width": 48,
        "num_encoder_layers": 2,
        "feedforward_dim": 96,
        "spectral_channels": 8,
        "context_every": 1,
    },
    "contextnet": {
        "width_factor": 0.2,
        "stage_blocks": "1,1,0,1,0",
        "block_layers": 1,
        "dropout": 0,
        **_PAPERS_CONTEXTNET,
    },
    "tdnn_lstm": {"model_type": "tdnn_lstm", "width": 48, "num_lstm_layers": 2, "dropout": 0},
    "deepspeech2, gru": {**_RECURRENT, "subsampling": 4},
    "deepspeech2, lstm": {**_RECURRENT, "rnn_type": "lstm", "subsampling": 3},
    "quartznet": {
        "model_type": "quartznet",
        "num_blocks": 5,
        "block_layers": 2,
        "width": 24,
        "kernel_scale": 0.1,
    },
    "wavenet": {
        "model_type": "wavenet",
        "width": 48,
        "num_stacks": 1,
        "dilations": "1,2,4",
        "kernel_size": 3,
    },
}


def build(settings, num_features=23, num_classes=6):
    torch.manual_seed(0)
    return AcousticModel(restore_settings(ModelConfig, settings, ""), num_features, num_classes)


@pytest.fixture(params=SMALL)
def model(request):
    return build(SMALL[request.param]).eval()


@pytest.fixture(scope="module")
def real_utterances(unpacked):
    transcripts = an4.read(unpacked("an4"), an4.Config()).train["train"]
    chosen = [each for each in transcripts if len(each.text) < 9][:4]
    features = [
        compute_features(*soundfile.read(each.audio, dtype="float32"), FeatureConfig(num_mel_bins=40))
        for each in chosen
    ]
    return *collate(features), [
        [1 + " ABCDEFGHIJKLMNOPQRSTUVWXYZ".index(c) for c in each.text] for each in chosen
    ]


def test_the_shared_tests_cover_every_encoder():
    assert {settings.get("model_type", "conformer") for settings in SMALL.values()} == set(ENCODERS)


@pytest.mark.parametrize("name", SMALL)
def test_real_utterances_are_learnt_by_heart(real_utterances, name):
    features, lengths, targets = real_utterances
    model = build(SMALL[name], 40, 28)
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(600):
        log_probs, frames = model(features, lengths)
        spelt = [
            [c for c, _ in itertools.groupby(row[:n].tolist()) if c]
            for row, n in zip(log_probs.argmax(2), frames)
        ]
        if spelt == targets:
            break
        lfmmi_loss(log_probs, frames, targets, torch.zeros(28, 28)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()
    assert spelt == targets


@pytest.mark.parametrize(
    ("settings", "num_features", "num_classes", "millions"),
    [
        (
            {
                "attention_dim": 512,
                "nhead": 8,
                "num_encoder_layers": 17,
                "spectral_channels": 0,
                "rotary_positions": False,
            },
            80,
            1024,
            118.8,
        ),
        ({**_PAPERS_CONTEXTNET, "width_factor": 2, "subsampling": 8}, 80, 1024, 112.7),
        # The paper's 31.4 M includes a transducer's decoder: an LSTM and 1,024 embeddings, 640 wide.
        ({**_PAPERS_CONTEXTNET, "subsampling": 8}, 80, 1024, 31.4 - 3.9),
        ({"model_type": "quartznet", "num_blocks": 5}, 64, 29, 6.7),
        ({"model_type": "quartznet", "num_blocks": 15}, 64, 29, 18.9),
    ],
)
def test_parameter_counts_are_those_published(settings, num_features, num_classes, millions):
    with torch.device("meta"):
        count = sum(p.numel() for p in build(settings, num_features, num_classes).parameters())
    assert count / 1e6 == pytest.approx(millions, rel=0.1)


def test_output_lengths_are_right_for_every_input_length(model):
    for frames in range(1, 20):
        log_probs, lengths = model(torch.randn(1, frames, 23), torch.tensor([frames]))
        assert log_probs.shape[1] == lengths.item() == -(-frames // model.encoder.subsampling)


def test_padding_and_batch_mates_do_not_change_the_output(model):
    features, lengths = torch.randn(4, 50, 23), torch.tensor([50, 1, 22, 37])
    features[torch.arange(50) >= lengths[:, None]] = torch.nan
    together, _ = model(features, lengths)
    for row, length in enumerate(lengths):
        alone, _ = model(features[row : row + 1, :length], length[None])
        torch.testing.assert_close(together[row, : alone.shape[1]], alone[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("amp", [False, True])
def test_every_parameter_gets_a_gradient(model, amp):
    with torch.autocast("cpu", torch.bfloat16, enabled=amp):
        log_probs, _ = model.train()(torch.randn(2, 40, 23), torch.tensor([40, 30]))
    assert log_probs.dtype == torch.float32
    log_probs[:, :, 1].sum().backward()
    assert [
        name for name, p in model.named_parameters() if p.grad is None or not 0 < p.grad.norm() < torch.inf
    ] == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_scripted_model_is_the_same(model):
    inputs = torch.randn(2, 33, 23), torch.tensor([33, 20])
    torch.testing.assert_close(torch.jit.script(model)(*inputs), model(*inputs))


@pytest.mark.parametrize("frames", [1, 9])
@pytest.mark.parametrize("dilation", [1, 2])
def test_our_depthwise_gradient_is_torchs(frames, dilation):
    layer, x = DepthwiseConv(20, 5, dilation), torch.randn(3, frames, 20, requires_grad=True)
    theirs = F.conv1d(
        x.transpose(1, 2), layer.conv.weight, layer.conv.bias, 1, 2 * dilation, dilation, 20
    ).transpose(1, 2)
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, [x, *layer.parameters()], upstream) for out in (layer(x), theirs))
    )


def test_a_time_convolution_is_torchs():
    layer, x = TimeConv(4, 6, 3, stride=2, dilation=3), torch.randn(2, 11, 4)
    theirs = F.conv1d(
        x.transpose(1, 2), layer.linear.weight.view(6, 3, 4).transpose(1, 2), layer.linear.bias, 2, 3, 3
    )
    torch.testing.assert_close(layer(x, torch.ones(1)), theirs.transpose(1, 2))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("width", [4, 5])
def test_rotary_attention_turns_pairs_as_complex_numbers(width, training):
    layer, x = RotarySelfAttention(width, 1).train(training), torch.randn(1, 6, width)
    q, k, v = (project(x[0]) for project in (layer.query, layer.key, layer.value))
    distances = torch.arange(6)[:, None] - torch.arange(6)
    turns = torch.exp(1j * distances[:, :, None] * torch.tensor([1, 0.01]))
    pairs = torch.complex(q[:, :2], q[:, 2:4])[:, None] * torch.complex(k[:, :2], k[:, 2:4]).conj()
    scores = (pairs * turns).real.sum(2) + q[:, 4:] @ k[:, 4:].T
    expected = layer.out((scores[:, :5] / width**0.5).softmax(1) @ v[:5])
    torch.testing.assert_close(
        layer(x, rotations(6, width, x), key_bias(torch.arange(6)[None] < 5, x))[0], expected
    )


@pytest.mark.parametrize("scale_scores", [False, True])
def test_relative_attention_follows_its_formula(scale_scores):
    layer, x = RelativeSelfAttention(8, 2, scale_scores), torch.randn(1, 5, 8)
    for bias in (layer.content_bias, layer.position_bias):
        torch.nn.init.normal_(bias)
    q, k, v = (project(x[0]) for project in (layer.query, layer.key, layer.value))
    r = layer.position(sinusoids((torch.arange(5)[:, None] - torch.arange(5)).flatten(), 8)).view(5, 5, 8)
    q = q if scale_scores else q / 2
    products = (q + layer.content_bias)[:, None] * k + (q + layer.position_bias)[:, None] * r
    weights = (products.view(5, 5, 2, 4).sum(3) / (2 if scale_scores else 1)).softmax(1)
    expected = layer.out(torch.einsum("ijh,jhd->ihd", weights, v.view(5, 2, 4)).flatten(1))
    torch.testing.assert_close(
        layer(x, sinusoids(torch.arange(4, -6, -1), 8), torch.ones(1, 5, dtype=torch.bool))[0], expected
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nhead": 3}, "nhead 3 does not divide attention_dim 256"),
        ({"model_type": "transformer", "attention_dim": 30}, "nhead 4 does not divide attention_dim 30"),
        ({"kernel_size": 32}, "kernel_size must be odd"),
        ({"model_type": "quartznet", "num_blocks": 7}, "multiple of 5"),
        ({**_PAPERS_CONTEXTNET, "subsampling": 3}, "must be 2, 4 or 8"),
        ({**_PAPERS_CONTEXTNET, "stage_blocks": "0,1,1,1,1"}, "a block in each stage that subsamples"),
        ({"model_type": "wavenet", "nhead": 2}, 'unknown setting "nhead"'),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, message):
    with pytest.raises(AsrkitError, match=message):
        build(settings)
