import pytest
import torch

from asrkit.models import portable
from tests.models.test_encoders import SMALL, build


@pytest.mark.parametrize("name", SMALL)
@torch.no_grad()
def test_onnx_equals_eager_mode_far_beyond_the_traced_length(name, tmp_path):
    model = build(SMALL[name], 80).eval()
    portable.save_onnx(tmp_path / "a.onnx", model, 80)
    portable.quantize_onnx(tmp_path / "a.onnx", tmp_path / "b.onnx")
    for lengths in (torch.tensor([25 * portable.TRACED_FRAMES + 1, 334, 2]), torch.tensor([1])):
        features = torch.randn(len(lengths), int(lengths[0]), 80)
        expected, frames = model(features, lengths)
        valid = torch.arange(expected.shape[1]) < frames[:, None]
        for file, tolerance in (("a.onnx", 1e-4), ("b.onnx", 0.1)):
            found, found_frames = portable.load_onnx(tmp_path / file)(features, lengths)
            assert (
                found_frames.tolist() == frames.tolist()
                and (found - expected)[valid].abs().mean() < tolerance
            )
