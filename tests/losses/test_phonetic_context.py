import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.losses.head import ModelOutput
from asrkit.losses.phonetic_context import ContextOutput, context_targets
from asrkit.losses.sequence import MmiConfig, MmiHead
from tests.losses.test_sequence import CLASSES, graphs_of, token_lm

WIDTH = 5


def targets_by_search(classes):
    """Return each frame's three tokens. Of two tokens that begin equally near, the earlier one counts."""
    runs = [(token, next(run)[0]) for token, run in itertools.groupby(enumerate(classes), lambda x: x[1])]
    starts = [start for token, start in runs if token]
    tokens = [0, *(token for token, _ in runs if token), 0, 0]
    nearest = [
        min(range(len(starts)), key=lambda index: abs(starts[index] - frame), default=0)
        for frame in range(len(classes))
    ]
    return [tokens[index : index + 3] for index in nearest]


@given(
    st.lists(st.lists(st.sampled_from([0, 0, 0, 1, 2, 3]), min_size=1, max_size=12), min_size=1, max_size=4)
)
def test_a_frame_gets_the_nearest_token_and_its_neighbours(rows):
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    found = context_targets(padded).permute(1, 2, 0)
    assert [each[: len(row)].tolist() for each, row in zip(found, rows)] == list(map(targets_by_search, rows))


@pytest.mark.parametrize("order", [2, 3])
def test_the_term_follows_the_transcript_and_begins_with_lfmmi(kernels, order):
    torch.manual_seed(0)
    config = MmiConfig(context_weight=0.5, ctc_warmup_steps=3)
    head = MmiHead(config, CLASSES, token_lm(order), ContextOutput(WIDTH, CLASSES))
    plain = MmiHead(MmiConfig(ctc_warmup_steps=3), CLASSES, token_lm(order))
    # The first transcript is 2 2, and the network prefers a 1 for its second token. The second transcript is 3.
    alignments = [[0, 2, 0, 0, 0, 2, 0], [0, 3, 0, 0]]
    scores = 20.0 * torch.eye(CLASSES)[[alignments[0], [*alignments[1], 1, 1, 1]], :]
    scores[0, 5, 1] = 22
    encoded = torch.randn(2, 7, WIDTH)
    output = ModelOutput(encoded, scores.log_softmax(2), torch.tensor([7, 4]))
    targets = head.numerators(graphs_of([[3], [2]]), encoded.device)

    expected = torch.zeros(2)
    for row, alignment in enumerate(alignments):
        for frame, tokens in zip(encoded[row], targets_by_search(alignment)):
            for layer, token in zip(head.context.outputs, tokens):
                expected[row] -= layer(frame).log_softmax(0)[token]

    for step, weight in [(2, 0), (3, 0.5), (None, 0)]:
        added = head.losses(output, targets, step)[0] - plain.losses(output, targets, step)[0]
        torch.testing.assert_close(added, weight * expected, atol=1e-4, rtol=1e-4)
