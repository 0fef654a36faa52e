"""A `data/` folder of any number of hours, with LibriSpeech's lengths and no real speech.

Either all features are zero, and lie in a few hundred sparse files; or none are stored, and the audio lies in tar
shards that are all links to one file. Neither takes any room.
"""

import gzip
import io
import json
import random
import string
import tarfile

import numpy as np
import soundfile

from asrkit.core.atomic import write_json, write_json_lines, write_lines
from asrkit.core.settings import flatten
from asrkit.data.data_dir import FORMAT_VERSION, DataDir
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
_CUT_IN_SHARD = (
    '{{"id": "{id}", "start": 0.0, "duration": {seconds}, "channel": 0, "supervisions": [{{"id": "{id}", '
    '"recording_id": "{id}", "start": 0, "duration": {seconds}, "channel": 0, "text": "{text}", '
    '"speaker": "{speaker}"}}], "recording": {{"id": "{id}", "sources": [{{"type": "file", "channels": [0], '
    '"source": "{shard}/{id}.flac"}}], "sampling_rate": 16000, "num_samples": {samples}, "duration": {seconds}, '
    '"channel_ids": [0]}}, "custom": {{"bytes": {place}{copies}}}, "type": "MonoCut"}}\n'
)
_UTTERANCES_A_SHARD = 2000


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


def _common_fields(name, number, length, text):
    key = f"{name}-{number:07}"
    return {
        "id": key,
        "speaker": number // 120,
        "text": text,
        "seconds": length / 100,
        "samples": 160 * length,
    }


def _write_set(data, name, lengths, texts, speed_copies):
    zeros = data.features_folder(name) / "zeros"
    zeros.mkdir(parents=True)
    with gzip.open(data.cuts_path(name), "wt", compresslevel=1, encoding="utf-8") as stream:
        for number, (length, text) in enumerate(zip(lengths, texts)):
            line = _CUT.format(
                **_common_fields(name, number, length, text),
                frames=length,
                zeros=json.dumps(str(zeros)),
                custom='"custom": {"speed_copies": [0.9, 1.1]}, ' if speed_copies else "",
            )
            stream.write(line)
    for frames in set(lengths):
        np.lib.format.open_memmap(zeros / f"{frames}.npy", "w+", np.float32, (frames, 80))


def _write_shard(path, lengths, rng):
    """Write a tar file with noise of each length, and return each one's offset and size."""
    with tarfile.open(path, "w") as shard:
        for length in lengths:
            flac = io.BytesIO()
            soundfile.write(flac, rng.normal(0, 0.01, 160 * length), 16000, format="FLAC")
            member = tarfile.TarInfo(f"{length}.flac")
            member.size = len(flac.getvalue())
            shard.addfile(member, io.BytesIO(flac.getvalue()))
    with tarfile.open(path) as shard:
        return {length: [member.offset_data, member.size] for length, member in zip(lengths, shard)}


def _write_set_in_shards(data, name, lengths, texts, speed_copies):
    folder = data.folder / "shards" / name
    folder.mkdir(parents=True)
    places = _write_shard(folder / "all.tar", sorted(set(lengths)), np.random.default_rng(0))
    data.features_folder(name).mkdir(parents=True)
    with gzip.open(data.cuts_path(name), "wt", compresslevel=1, encoding="utf-8") as stream:
        for number, (length, text) in enumerate(zip(lengths, texts)):
            if number % _UTTERANCES_A_SHARD == 0:
                shard = folder / f"{number // _UTTERANCES_A_SHARD:06}.tar"
                shard.symlink_to("all.tar")
            line = _CUT_IN_SHARD.format(
                **_common_fields(name, number, length, text),
                shard=shard,
                place=places[length],
                copies=', "speed_copies": [0.9, 1.1]' if speed_copies else "",
            )
            stream.write(line)


def make_large_data(
    folder, hours, speed_perturb=True, tokens="phone", vocabulary=2000, all_different=False, in_shards=False
):
    """Write `folder` as prepare.sh would, with `hours` of training data before speed copies, and return it.

    It has no indexes yet, so the first rank builds them.
    `tokens` is as for prepare.sh. Unless `all_different`, utterances of one length have one transcript.
    """
    data = DataDir(folder)
    rng = np.random.default_rng(0)
    lexicon = _lexicon(vocabulary, random.Random(0))
    write_lines(folder / "lexicon.txt", (f"{word} {' '.join(phones)}" for word, phones in lexicon.items()))
    for name in ("train", "dev", "test"):
        lengths = _lengths(hours if name == "train" else _SMALL_SET_HOURS, rng)
        texts = _texts(lengths, list(lexicon), all_different, rng)
        write_set = _write_set_in_shards if in_shards else _write_set
        write_set(data, name, lengths, texts, speed_perturb and name == "train")
        write_json_lines(
            data.supervisions_path(name), ({"text": text} for text in texts[:_SENTENCES_FOR_LANG])
        )
    sets = {"train": ["train"], "tuning": ["dev"], "test": ["test"]}
    write_json(
        data.sets_path,
        {"format_version": FORMAT_VERSION, **sets, "lexicon": None, "phones": None, "lm_arpa": None},
    )
    flags = ["--stage", 3, "--data-dir", folder, "--lexicon", folder / "lexicon.txt", "--tokens", tokens]
    prepare_main(folder, argv=[str(word) for word in (*flags, "--lm-order", 2)])
    write_json(data.feature_settings_path, flatten(FeatureConfig()))
    return folder
