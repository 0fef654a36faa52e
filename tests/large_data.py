"""A `data/` folder of any number of hours, with LibriSpeech's lengths and no real speech.

There is no audio. All features are zero, and lie in a few hundred sparse files that take no room.
"""

import gzip
import json
import random
import string

import numpy as np

from asrkit.core.atomic import write_json, write_json_lines, write_lines
from asrkit.core.settings import flatten
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FeatureConfig
from asrkit.recipe import prepare_main

_PHONES = [first + second for first in "ABCDEFGHIJKLM" for second in "XYZ"]
_SMALL_SET_HOURS = 0.1
_SENTENCES_FOR_LANG = 500
_CUT = (
    '{{"id": "{id}", "start": 0, "duration": {seconds}, "channel": 0, "supervisions": [{{"id": "{id}", '
    '"recording_id": "{id}", "start": 0, "duration": {seconds}, "channel": 0, "text": "{text}", '
    '"speaker": "{speaker}"}}], "features": {{"type": "kaldi-fbank", "num_frames": {frames}, '
    '"num_features": 80, "frame_shift": 0.01, "sampling_rate": 16000, "start": 0, "duration": {seconds}, '
    '"storage_type": "numpy_files", "storage_path": {zeros}, "storage_key": "{frames}.npy", '
    '"recording_id": "{id}", "channels": 0}}, "recording": {{"id": "{id}", "sources": [{{"type": "file", '
    '"channels": [0], "source": "/corpora/LibriSpeech/train/{speaker}/{id}.flac"}}], "sampling_rate": 16000, '
    '"num_samples": {samples}, "duration": {seconds}, "channel_ids": [0]}}, {custom}"type": "MonoCut"}}\n'
)


def _lexicon(size, draw):
    """Return made-up words with their phones. The commonest words come first, and are the shortest."""
    lexicon = {}
    while len(lexicon) < size:
        letters = draw.randint(2, 4) if len(lexicon) < 100 else draw.randint(4, 9)
        word = "".join(draw.choices(string.ascii_uppercase, k=letters))
        lexicon[word] = draw.choices(_PHONES, k=max(2, letters - 1))
    return lexicon


def _lengths(hours, rng):
    """Return frames an utterance: 12.3 s on average, and three in four between 12 and 16.5 s."""
    count = max(1, round(hours * 3600 / 12.3))
    seconds = np.where(rng.random(count) < 0.74, rng.uniform(12, 16.5, count), rng.uniform(1.5, 12, count))
    return (10 * np.round(10 * seconds)).astype(int).tolist()


def _texts(lengths, words, all_different, rng):
    """Return a transcript for each length, of 2.7 words a second that follow Zipf's law."""
    weights = 1 / np.arange(1, len(words) + 1)
    running_text = rng.choice(words, 200_000 if all_different else 20_000, p=weights / weights.sum()).tolist()
    if all_different:
        starts = rng.integers(len(running_text) - 50, size=len(lengths)).tolist()
    else:
        starts = [10 * frames for frames in lengths]
    return [" ".join(running_text[at : at + round(0.027 * frames)]) for at, frames in zip(starts, lengths)]


def _write_set(data, name, lengths, texts, speed_copies):
    speeds = (1.0, 0.9, 1.1) if speed_copies == "stored" else (1.0,)
    custom = '"custom": {"speed_copies": [0.9, 1.1]}, ' if speed_copies == "derived" else ""
    zeros = data.features_folder(name) / "zeros"
    zeros.mkdir(parents=True)
    quoted_zeros = json.dumps(str(zeros))
    stored_lengths = set()
    with gzip.open(data.cuts_path(name), "wt", compresslevel=1, encoding="utf-8") as stream:
        for speed in speeds:
            suffix = "" if speed == 1 else f"_sp{speed}"
            for number, (length, text) in enumerate(zip(lengths, texts)):
                samples = round(160 * length / speed)
                frames = (samples + 80) // 160
                stored_lengths.add(frames)
                line = _CUT.format(
                    id=f"{name}-{number:07}{suffix}",
                    speaker=number // 120,
                    text=text,
                    seconds=samples / 16000,
                    samples=samples,
                    frames=frames,
                    zeros=quoted_zeros,
                    custom=custom,
                )
                stream.write(line)
    for frames in stored_lengths:
        np.lib.format.open_memmap(zeros / f"{frames}.npy", "w+", np.float32, (frames, 80))
    write_json_lines(data.supervisions_path(name), ({"text": text} for text in texts[:_SENTENCES_FOR_LANG]))


def make_large_data(
    folder, hours, speed_perturb=True, tokens="phone", vocabulary=2000, all_different=False, layout=2
):
    """Write `folder` as prepare.sh would, with `hours` of training data before speed copies, and return it.

    `tokens` is as for prepare.sh. Unless `all_different`, utterances of one length have one transcript.
    `layout` 1 is the first release's, in which speed copies are stored.
    """
    data = DataDir(folder)
    rng = np.random.default_rng(0)
    lexicon = _lexicon(vocabulary, random.Random(0))
    write_lines(folder / "lexicon.txt", (f"{word} {' '.join(phones)}" for word, phones in lexicon.items()))
    for name in ("train", "dev", "test"):
        lengths = _lengths(hours if name == "train" else _SMALL_SET_HOURS, rng)
        texts = _texts(lengths, list(lexicon), all_different, rng)
        speed_copies = "stored" if layout == 1 else "derived"
        _write_set(data, name, lengths, texts, speed_copies if speed_perturb and name == "train" else None)
    write_json(data.feature_settings_path, flatten(FeatureConfig()))
    sets = {"train": ["train"], "tuning": ["dev"], "test": ["test"]}
    write_json(
        data.sets_path, {"format_version": layout, **sets, "lexicon": None, "phones": None, "lm_arpa": None}
    )
    flags = ["--stage", 3, "--data-dir", folder, "--lexicon", folder / "lexicon.txt", "--tokens", tokens]
    prepare_main(folder, argv=[str(word) for word in (*flags, "--lm-order", 2)])
    return folder
