import numpy as np
import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.models import portable
from asrkit.models.acoustic import AcousticModel
from asrkit.models.heads.transducer import Transducer
from asrkit.recipe.train.main import TrainConfig
from tests.models.test_encoders import SMALL, build
from tests.programs import RECIPE

STREAMING = {
    name: SMALL[name] for name in SMALL if name.startswith(("zipformer", "convnet", "conformer, recipe"))
}
STREAMING["conformer, strided front end"] = SMALL["conformer"] | {"rotary_positions": True}


def streaming(name, **more):
    settings = STREAMING[name] | {"streaming": True, "feature_norm": "running", "left_context_ms": 500} | more
    model = build(settings).eval()
    with torch.no_grad():  # new blocks add little, and would hide a fault
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def chunk_by_chunk(model, features, size):
    state = model.initial_state()
    shapes = [part.shape for part in state]
    outputs = []
    for chunk in features.split(size):
        padded = torch.nn.functional.pad(chunk, [0, 0, 0, size - len(chunk)], value=7.0)
        encoded, lengths, state = model.forward_chunk(padded[None], torch.tensor([len(chunk)]), state)
        assert [part.shape for part in state] == shapes
        outputs.append(encoded[0, : lengths[0]])
    return torch.cat(outputs)


@pytest.mark.parametrize("chunk_ms", [10, 320])
@pytest.mark.parametrize("name", STREAMING)
@torch.no_grad()
def test_a_stream_gives_what_a_padded_batch_of_whole_files_does(name, chunk_ms):
    model = streaming(name)
    size = model.chunk_frames(chunk_ms)
    lengths = torch.tensor([173, 2 * size, 1])
    features = torch.randn(3, 176, 23)
    whole, frames, _ = model.encode_chunks(features, lengths, size)
    for row, length in enumerate(lengths):
        streamed = chunk_by_chunk(model, features[row, :length], size)
        assert len(streamed) == frames[row]
        assert (streamed - whole[row, : frames[row]]).abs().max() < 1e-4


@pytest.mark.parametrize("name", STREAMING)
def test_a_frame_sees_to_the_end_of_its_chunk_and_into_earlier_ones_but_no_further(name):
    model = streaming(name, feature_norm="global").train()
    size = model.chunk_frames(320)
    features = torch.randn(1, 4 * size, 23, requires_grad=True)
    encoded, _, _ = model.encode_chunks(features, torch.tensor([4 * size]), size)
    first_of_third_chunk = encoded[0, encoded.shape[1] // 2]
    (grad,) = torch.autograd.grad(first_of_third_chunk @ torch.randn(encoded.shape[2]), features)
    is_seen = grad[0].abs().sum(1) > 0
    assert is_seen[2 * size - 6 : 2 * size + 8].all() and not is_seen[3 * size :].any()


@pytest.mark.parametrize("name", ["zipformer", "convnet, spectral", "conformer, recipe's form"])
@torch.no_grad()
def test_the_chunk_model_in_onnx_is_the_same(name, tmp_path):
    model = streaming(name)
    size = model.chunk_frames(320)
    portable.save_chunk_onnx(tmp_path / "chunk.onnx", model, size)
    session = portable.onnx_session(tmp_path / "chunk.onnx")
    state = np.zeros(session.get_inputs()[2].shape, np.float32)
    features = torch.randn(5 * size, 23)
    found = []
    for chunk, length in zip(features.split(size), [size] * 4 + [5]):
        inputs = {"features": chunk[None].numpy(), "lengths": np.array([length]), "state": state}
        _, lengths, encoded, state = session.run(None, inputs)
        found.append(encoded[0, : lengths[0]])
    assert (
        np.abs(np.concatenate(found) - chunk_by_chunk(model, features[: 4 * size + 5], size).numpy()).max()
        < 1e-4
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (SMALL["tdnn_lstm"], 'encoder "tdnn_lstm" cannot stream'),
        (SMALL["conformer"], "conformer with rotary_positions"),
        (SMALL["convnet"] | {"feature_norm": "utterance"}, "needs the whole utterance"),
    ],
)
def test_what_cannot_stream_says_so_when_it_is_built(settings, cause):
    with pytest.raises(AsrkitError, match=cause):
        build({"streaming": True, "feature_norm": "running"} | settings)


@pytest.mark.parametrize(("ending", "millions"), [("_s", 23.3), ("", 65.5), ("_l", 148.4)])
def test_the_zipformers_have_icefalls_sizes(ending, millions):
    flags = ["--conf", str(RECIPE / "conf" / f"zipformer_transducer{ending}.yaml")]
    config = parse_settings(TrainConfig, flags, {"exp_dir": "/nowhere"}).speech
    with torch.device("meta"):
        model = AcousticModel(config.model, 80, 500)
        head = Transducer(config.objective.head, model.encoder.output_dim, 500)
    simple_linguistic = 512 * 500
    count = sum(weight.numel() for part in (model, head) for weight in part.parameters()) + simple_linguistic
    assert count / 1e6 == pytest.approx(millions, rel=0.02)
