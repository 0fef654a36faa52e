"""TextGrids as Praat and scripts write them, and which of their tiers are speech."""

import numpy as np
import pytest
import soundfile
from praatio import textgrid

from asrkit.core import AsrkitError
from asrkit.corpus.checking.check import ImportConfig, check_corpus
from asrkit.corpus.importers.textgrids import read_textgrid
from tests.variants import write

HAND_MADE = """\
File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = 6
tiers? <exists>
size = 1
item [1]:
class = "IntervalTier"
name = "Ann"
xmin = 0
xmax = 6
intervals: size = 2
intervals [1]:
xmin = 0
xmax = 3
text = "good ""morning"" 2 you!"
intervals [2]:
xmin = 3
xmax = 6
text = "come in"
"""


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text,
        lambda text: text.replace(" = ", "="),
        lambda text: text.replace('""', '"'),
        lambda text: text.replace("\n", " "),
        lambda text: text.replace("size = 2", "size = 1"),
        lambda text: text.replace("xmax = 3", "xmax = 0.3e1 ! 3 seconds"),
        lambda text: text.replace("intervals [1]:\n", "").replace("item [1]:\n", ""),
    ],
)
def test_a_textgrid_needs_only_its_values(tmp_path, edit):
    (tier,) = read_textgrid(write(tmp_path / "a.TextGrid", edit(HAND_MADE)))
    assert [cue[1:4] for cue in tier.cues] == [(0, 3, 'good "morning" 2 you!'), (3, 6, "come in")]


def test_a_textgrid_that_breaks_off_anywhere_is_refused(tmp_path):
    for length in range(len(HAND_MADE) - 1):
        with pytest.raises(AsrkitError, match="cut short"):
            read_textgrid(write(tmp_path / "a.TextGrid", HAND_MADE[:length]))


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_what_praatio_writes_is_read_whole(tmp_path, form):
    entries = [(0.5, 1, 'he said "no"'), (1, 2, 'a "quote"\nand a line'), (2.5, 3, "xmin = [3] ! x")]
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.PointTier("tones", [(1, "H*")], 0, 4))
    grid.addTier(textgrid.IntervalTier("Ann 2", entries, 0, 4))
    grid.save(str(tmp_path / "a.TextGrid"), form, True)
    points, intervals = read_textgrid(tmp_path / "a.TextGrid")
    assert points == ("tones", []) and [cue[1:4] for cue in intervals.cues] == entries


@pytest.fixture
def said(tmp_path):
    def check(tiers, /, **settings):
        soundfile.write(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 16000 * 24), 16000)
        grid = textgrid.Textgrid()
        for name, entries in tiers.items():
            grid.addTier(textgrid.IntervalTier(name, entries, 0, 24))
        grid.save(str(tmp_path / "a.TextGrid"), "long_textgrid", True)
        inventory = check_corpus(tmp_path / "a.TextGrid", ImportConfig(**settings), tmp_path / ".work")
        return [each.text for each in sorted(inventory.utterances(), key=lambda each: each.start)]

    return check


WORDS = [(6 * n, 6 * n + 3, word) for n, word in enumerate(["really", "never", "tomorrow", "perhaps"])]


@pytest.mark.parametrize(
    "labels",
    [
        [(6 * n, 6 * n + 3, marks) for n, marks in enumerate(["s w", "s w w", "w s w", "w s"])],
        [(6 * n + 1, 6 * n + 2, "rising tone") for n in range(4)],
        [(0, 24, "small talk")],
    ],
)
def test_two_tiers_over_the_same_speech_need_the_flag(said, labels):
    with pytest.raises(AsrkitError, match='--tiers "'):
        said({"words": WORDS, "prosody": labels})
    assert said({"words": WORDS, "prosody": labels}, tiers="words") == [word for _, _, word in WORDS]


def test_a_tier_that_repeats_the_speakers_words_is_not_used(said):
    words = [(0, 1, "good"), (1, 2, "morning"), (3, 4, "come"), (4, 5, "in")]
    tiers = {"Ann": [(0, 2, "Good morning!")], "Bo": [(3, 5, "Come in.")], "words": words}
    assert said(tiers) == ["Good morning!", "Come in."]
