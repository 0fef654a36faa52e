"""Google's Speech Commands: a folder for each word, and two lists of the files that are held out."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from asrkit.corpus.importers.clips import Audio, Clip
from asrkit.corpus.importers.files import has_audio_ending, stem_of, walk
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import readable_lines

HELD_OUT_LISTS = {"validation_list.txt": "tuning", "testing_list.txt": "test"}
_DETAILS = {
    "text": "the name of each file's folder",
    "speaker": "the file's name, up to _nohash_",
    "split": " and ".join(HELD_OUT_LISTS),
}


def read_speech_commands(root: Path, _split: str, job: ImportJob) -> Iterator[Clip]:
    reading = job.readings.add(root, "Speech Commands", _DETAILS)
    splits = {}
    for list_name, split in HELD_OUT_LISTS.items():
        for line in readable_lines(root / list_name, job.report):
            splits[line.text.strip().replace("\\", "/")] = split

    for folder, _, names in walk(root):
        word = folder.name
        if folder.parent != root or word.startswith("_"):  # such as _background_noise_
            continue
        for name in filter(has_audio_ending, names):
            speaker, marker, _ = name.partition("_nohash_")
            yield Clip(
                audio=Audio(str((folder / name).absolute())),
                text=word,
                place=str(folder / name),
                id=f"{word}-{stem_of(name)}",
                speaker=speaker if marker else "",
                split=splits.get(f"{word}/{name}", "train"),
                reading=reading.number,
            )
