"""Encoders that are built on torch's recurrent layers, or on Hugging Face's."""

import json

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from asrkit.models.encoders.deepspeech2 import DeepSpeech2Config
from asrkit.models.encoders.huggingface import HuggingFaceConfig
from asrkit.models.encoders.tdnn_lstm import TdnnLstmConfig


class NoLookingAtMasks(TorchDispatchMode):
    """Fails where the host reads a mask, which on a GPU is a wait."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not (operation is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("kind", "norm_last"),
    [
        ("Data2VecAudio", False),
        ("Wav2Vec2", True),
        ("UniSpeech", False),
        ("UniSpeechSat", True),
        ("WavLM", True),
    ],
)
def test_a_padded_utterance_gets_what_the_library_gives_it_alone_with_no_wait(kind, norm_last):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(hf, f"{kind}Config")(
        conv_dim=[16] * 7, num_conv_pos_embeddings=5, do_stable_layer_norm=norm_last, **sizes
    )
    theirs = getattr(hf, f"{kind}Model")(config).eval()
    architecture = json.dumps(config.to_dict() | {"do_normalize": False})
    encoder = HuggingFaceConfig(architecture=architecture).build(160).eval()
    encoder.load_state_dict({name: theirs.state_dict()[name] for name in encoder.state_dict()})
    samples = torch.randn(2, 90, 160)
    with NoLookingAtMasks():
        found, _ = encoder(samples, torch.tensor([40, 90]))
    expected = theirs(nn.functional.pad(samples[:1, :40].flatten(1), [0, 80])).last_hidden_state
    torch.testing.assert_close(found[:1, :20], expected, atol=1e-4, rtol=0)


class ReportsCuda(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize("config", [TdnnLstmConfig(8, 1, 1), DeepSpeech2Config(2, 0, "gru", 8, 1)])
@pytest.mark.parametrize(("dtype", "is_cast"), [(torch.bfloat16, False), (torch.float16, True)])
def test_cudnn_makes_an_rnn_float16_only_where_the_loss_is_scaled(config, dtype, is_cast):
    encoder = config.build(6)
    seen = []
    for module in encoder.modules():
        if isinstance(module, nn.RNNBase):
            module.register_forward_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled("cuda")))
    with torch.autocast("cuda", enabled=False):  # which restores both settings
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        encoder(torch.zeros(1, 9, 6).as_subclass(ReportsCuda), torch.tensor([9]))
    assert set(seen) == {is_cast}
