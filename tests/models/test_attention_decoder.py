import numpy as np
import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.models.heads.attention_decoder import AttentionDecoder, DecoderConfig

CONFIG = DecoderConfig(
    num_decoder_layers=2, decoder_feedforward_dim=32, decoder_dropout=0, label_smoothing=0.2
)


def test_the_loss_is_the_smoothed_cross_entropy_of_decoding_step_by_step():
    """Decoding alone and one token at a time also shows that padding and later tokens are not seen."""
    decoder, encoded, lengths = (
        AttentionDecoder(CONFIG, 16, 5),
        torch.randn(3, 7, 16),
        torch.tensor([7, 2, 4]),
    )
    targets, expected = [[1, 4, 4], [], [2]], torch.zeros(3)
    for row, target in enumerate(targets):
        for position, token in enumerate([*target, 0]):
            previous = torch.tensor([[0, *target[:position]]])
            log_probs = decoder(encoded[row : row + 1, : lengths[row]], lengths[row : row + 1], previous)[
                0, -1
            ].log_softmax(0)
            expected[row] -= 0.8 * log_probs[token] + 0.2 * log_probs.mean()
    torch.testing.assert_close(
        decoder.loss(encoded, lengths, [np.array(t, np.int64) for t in targets]), expected
    )


def test_it_learns_to_tell_utterances_apart_by_the_encoders_output():
    torch.manual_seed(0)
    decoder, encoded, lengths = (
        AttentionDecoder(CONFIG, 16, 5),
        torch.randn(3, 7, 16),
        torch.tensor([7, 2, 4]),
    )
    targets, optimizer = (
        np.array([[1, 4, 4], [1, 2, 3], [3, 1, 1]]),
        torch.optim.Adam(decoder.parameters(), 0.01),
    )
    for _ in range(60):
        optimizer.zero_grad()
        decoder.loss(encoded, lengths, list(targets)).sum().backward()
        optimizer.step()
    spelt = torch.zeros(3, 1, dtype=torch.long)
    for _ in range(4):
        spelt = torch.cat([spelt, decoder(encoded, lengths, spelt)[:, -1:].argmax(2)], 1)
    assert spelt.tolist() == [[0, *target, 0] for target in targets.tolist()]


def test_heads_must_divide_the_encoders_width():
    with pytest.raises(AsrkitError, match="decoder_nhead 4 does not divide the encoder's width 18"):
        AttentionDecoder(CONFIG, 18, 5)
