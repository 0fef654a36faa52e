"""A token-and-duration transducer's layers and greedy search, against transformers."""

import numpy as np
import pytest
import torch

from asrkit.decoding.search.tdt import TdtHead

transformers = pytest.importorskip("transformers")
CLASSES = 12


def tiny_model(seed):
    encoder = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "subsampling_conv_channels": 4,
        "num_mel_bins": 16,
    }
    config = transformers.ParakeetTDTConfig(
        encoder_config=encoder,
        vocab_size=CLASSES,
        blank_token_id=0,
        pad_token_id=0,
        decoder_hidden_size=22,
        max_symbols_per_step=100,
    )
    torch.manual_seed(seed)
    model = transformers.ParakeetForTDT(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or name.startswith("decoder"):
            weight.normal_(0, 0.4)
    # Centre the encoder's output and the logits, or one token would win on every frame.
    encoded = model.get_audio_features(torch.randn(1, 400, 16)).pooler_output[0]
    model.encoder_projector.bias -= encoded.mean(0)
    logits = model.joint.head(
        (encoded - encoded.mean(0) + model.decoder(torch.randint(CLASSES, (1, 50)))[0]).relu()
    )
    model.joint.head.bias -= logits.mean(0)
    model.joint.head.bias[0] += 0.5
    model.joint.head.bias[CLASSES] -= 2  # transformers would stay for ever on a frame that prefers duration 0
    return model


def weights_of(model):
    weights = {name: each.numpy() for name, each in model.state_dict().items()}
    return weights | {
        name: np.array(getattr(model.config, name)) for name in ("durations", "max_symbols_per_step")
    }


def test_greedy_search_of_a_batch_equals_transformers_on_each_utterance():
    model = tiny_model(0)
    features = [torch.randn(1, frames, 16) for frames in (800, 9, 120)]
    encoded = [model.get_audio_features(each).pooler_output[0].numpy() for each in features]
    found = TdtHead(weights_of(model)).search_greedily(encoded, np.zeros(CLASSES))
    assert len({each.token for each in found[0]}) > 3
    for inputs, frames, emitted in zip(features, encoded, found):
        output = model.generate(
            input_features=inputs,
            decoder_start_token_id=0,
            suppress_tokens=list(range(CLASSES, CLASSES + 5)),
            max_new_tokens=2000,
        )
        tokens, durations = output.sequences[0], output.durations[0]
        steps = zip(tokens.tolist(), (durations.cumsum(0) - durations).tolist(), durations.tolist())
        assert [each[:3] for each in emitted] == [step for step in steps if step[0]]

        predicted = model.decoder(torch.tensor([[0, *(each.token for each in emitted)]]))[0]
        for each, before in zip(emitted, predicted):
            logits = model.joint.head((torch.tensor(frames[each.frame]) + before).relu())
            assert each.log_prob == pytest.approx(
                logits[:CLASSES].log_softmax(0)[each.token].item(), abs=2e-3
            )


def test_a_model_that_never_moves_on_emits_the_limit_on_each_frame():
    weights = weights_of(tiny_model(0)) | {"max_symbols_per_step": np.array(3)}
    weights["joint.head.bias"][[5, CLASSES]] = 1000
    encoded = [np.zeros((frames, 22), np.float32) for frames in (2, 0)]
    emitted, nothing = TdtHead(weights).search_greedily(encoded, np.zeros(CLASSES))
    assert [each[:3] for each in emitted] == [(5, t, int(n == 2)) for t in range(2) for n in range(3)]
    assert nothing == []
