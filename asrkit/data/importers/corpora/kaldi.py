"""A Kaldi data directory: wav.scp and text, and perhaps segments, utt2spk and reco2file_and_channel.

lhotse's reader would run the commands in wav.scp, hold everything in memory and stop at the first fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.scratch import DiskMap
from asrkit.data.importers.clips import Audio, Clip, Report, channel_named, readable_lines, seconds
from asrkit.data.importers.paths import PathFinder


def _keyed(path: Path, report: Report) -> Iterator[tuple[str, str, str]]:
    """Yield each line's key, the rest of it, and its place."""
    for number, line in readable_lines(path, report) if path.is_file() else ():
        key, *rest = line.split(maxsplit=1)
        yield key, "".join(rest).strip(), f"{path}:{number}"


def _table(path: Path, report: Report) -> DiskMap:
    table = DiskMap()
    for key, rest, place in _keyed(path, report):
        if not table.add(key, [rest, place]):
            report(
                "duplicate", place, f"the id {key} is also at {table.get(key, use=False)[1]}, which is used."
            )
    return table


def _span(fields: list[str]) -> tuple[str, float, float, int]:
    if len(fields) not in (3, 4):
        raise ValueError("write each line as: UTTERANCE RECORDING START END")
    return fields[0], seconds(fields[1]), seconds(fields[2]), channel_named(fields[3]) if fields[3:] else -1


def read_kaldi(folder: Path, split: str, report: Report) -> Iterator[Clip]:
    if not (folder / "text").is_file():
        raise AsrkitError(
            f"{folder} has a wav.scp but no file called text. Add it, with lines of: ID WORD WORD ..."
        )
    names = ("wav.scp", "segments", "utt2spk", "reco2file_and_channel")
    recordings, segments, speakers, sides = (_table(folder / name, report) for name in names)
    find, segmented = PathFinder(folder / "wav.scp"), (folder / "segments").is_file()
    # Commands are written to run in the recipe's folder, which holds data/.
    root = next((parent.parent for parent in folder.absolute().parents[:2] if parent.name == "data"), folder)
    for key, text, place in _keyed(folder / "text", report):
        recording, start, end, channel = key, 0.0, -1.0, -1
        if segmented:
            if not (segment := segments.get(key)):
                report("missing audio", place, f"{key} is not in {folder / 'segments'}.")
                continue
            place = f"{place} and {segment[1]}"
            try:
                recording, start, end, channel = _span(segment[0].split())
            except ValueError as error:
                report("unreadable line", segment[1], str(error))
                continue
        if not (source := (recordings.get(recording) or [""])[0]):
            report("missing audio", place, f"{recording} has no file in {folder / 'wav.scp'}.")
            continue
        if source.endswith("|"):
            audio = Audio(str(root.absolute()), command=source[:-1].strip())
        else:
            audio = Audio(find(source.strip('"')))
            if channel < 0 and (side := sides.get(recording)):
                channel = {"A": 0, "1": 0, "B": 1, "2": 1}.get(side[0][-1:].upper(), -1)
        yield Clip(audio, text, place, key, (speakers.get(key) or [""])[0], start, end, channel, split)
    for key, (_, place) in (segments if segmented else recordings).unused():
        report("no transcript", place, f"{key} is not in {folder / 'text'}.")
