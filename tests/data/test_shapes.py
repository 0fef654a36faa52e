import itertools

import numpy as np
import pytest

from asrkit.data.batch_shapes import choose_shapes, padded_frames, plan_shaped_batches

RNG = np.random.default_rng(0)
FRAMES = (
    100 * np.where(RNG.random(30_000) < 0.8, RNG.uniform(11, 17, 30_000), RNG.uniform(1, 25, 30_000))
).astype(int)


@pytest.mark.parametrize("world_size", [1, 8])
@pytest.mark.parametrize("stretch", [0, 0.15])
def test_a_dozen_shapes_hold_every_utterance_once_with_little_padding(world_size, stretch):
    shapes = choose_shapes(FRAMES, stretch, 12, 13_700, np.inf)
    rows_of = dict(shapes)
    assert len(shapes) == 12 and all(shape.frames * shape.rows <= 13_700 for shape in shapes)
    rng = np.random.default_rng(1)
    frames = np.ceil(FRAMES / (1 + rng.uniform(-stretch, stretch, len(FRAMES))))
    groups = plan_shaped_batches(frames, shapes, world_size, rng)
    assert sorted(np.concatenate(groups)) == list(range(len(frames)))
    room = 0
    for group, rank in itertools.product(groups, range(world_size)):
        if len(share := group[rank::world_size]):
            width = padded_frames(shapes, int(frames[share].max()))
            assert len(share) <= rows_of[width]
            room += width * rows_of[width]
    assert frames.sum() > 0.93 * room


def test_no_other_three_shapes_pad_less():
    frames = np.array([6, 14, 14, 30, 38, 38, 38, 70, 94, 118])

    def room(widths):
        return sum(min(width for width in widths if width >= each) for each in frames)

    least = min(room((*pair, 120)) for pair in itertools.combinations(set(frames + 2), 2))
    assert room([shape.frames for shape in choose_shapes(frames, 0, 3, 1000, 4)]) == least
