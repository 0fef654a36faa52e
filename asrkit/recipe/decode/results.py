"""The folder in exp/decode/ that holds a decode's results, and the lattices and audio clips that go into it.

The folder that is named after the checkpoint and the method holds the latest results. Earlier results with other
settings are moved to a folder beside it, whose name ends in their fingerprint. Even after a kill, each folder's
settings.json describes the results in it. Files that the user added are not moved.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asrkit.core.atomic import atomic_path, write_json
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.locking import locked_folder
from asrkit.core.outputs import OutputFolder, file_name_for
from asrkit.core.textfile import read_json
from asrkit.core.upgrade import upgrade_decoding_folder, upgrade_decoding_settings
from asrkit.data.audio.seekable import write_seekable_copies
from asrkit.data.audio.shards import read_member, shard_of
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import read_manifest, with_copy_in
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult
from asrkit.lang.symbols import write_symbols
from asrkit.scoring.pages import AudioExcerpt
from asrkit.scoring.report import Report

_SETTINGS = "settings.json"
_MOST_COPIES = 50
_WAIT_SECONDS = 600
_log = logging.getLogger(__name__)


def _stored_settings(folder: Path) -> Mapping[str, Any] | None:
    if not (folder / _SETTINGS).is_file():
        return None
    settings = read_json(folder / _SETTINGS)
    if not isinstance(settings, dict):
        raise AsrkitError(f"{folder / _SETTINGS} was not written by decode.py. Move the folder away.")
    return upgrade_decoding_settings(settings)


def _side_folder(folder: Path, settings: Mapping[str, Any]) -> Path:
    return folder.with_name(f"{folder.name}-{fingerprint(settings['version'])[:8]}")


def _output(folder: Path) -> OutputFolder:
    upgrade_decoding_folder(folder)
    return OutputFolder(folder, "--exp-dir")


def check_results(folder: Path, names: Sequence[str]) -> None:
    """Raise if writing the files or folders of these names would overwrite something that the user made."""
    _output(folder).check(*(folder / name for name in (_SETTINGS, *names)))


def _move_results(source: Path, target: Path, settings: Mapping[str, Any]) -> None:
    own = _output(source)
    paths = [path for path in source.iterdir() if path.name != _SETTINGS and not path.name.startswith(".")]
    moves = {path: target / path.name for path in paths if own.owns(path)}
    with _output(target).writing(target / _SETTINGS, *moves.values()):
        write_json(target / _SETTINGS, settings)
        for path, new_path in moves.items():
            if new_path.is_dir():
                shutil.rmtree(new_path)
            os.replace(path, new_path)
    if own.owns(source / _SETTINGS):
        (source / _SETTINGS).unlink(missing_ok=True)


@contextmanager
def results_folder(folder: Path, settings: Mapping[str, Any], names: Sequence[str]) -> Iterator[None]:
    """Lock `folder` for writing `names`. Results whose settings have another "version" are first moved aside."""
    with locked_folder(folder.parent, "--exp-dir", wait_seconds=_WAIT_SECONDS):
        check_results(folder, names)
        earlier = _stored_settings(folder)
        if earlier is not None and earlier["version"] != settings["version"]:
            side_folder = _side_folder(folder, earlier)
            _move_results(folder, side_folder, earlier)
            _log.info(f"the earlier results, of other settings, are now in {side_folder}")
        own_side_folder = _side_folder(folder, settings)
        if own_side_folder.is_dir():
            _move_results(own_side_folder, folder, settings)
            if _output(own_side_folder).owns(own_side_folder):
                shutil.rmtree(own_side_folder)
        with _output(folder).writing(*(folder / name for name in (_SETTINGS, *names))):
            write_json(folder / _SETTINGS, settings)
            yield


def write_lattices(folder: Path, results: Mapping[str, DecodeResult], pipeline: Pipeline) -> None:
    with atomic_path(folder) as partial:
        partial.mkdir()
        graph = pipeline.graph
        write_symbols(
            partial / "words.txt", [*graph.words, *(graph.context_graph.words if graph.context_graph else ())]
        )
        for key, result in results.items():
            assert result.lattice is not None
            lines = result.lattice.text_lines(pipeline.lattice_weights)
            (partial / file_name_for(key, ".fst.txt")).write_text("".join(f"{line}\n" for line in lines))


def _entries(data: DataDir, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each supervision with the source of its recording."""
    if not (data.recordings_path(name).is_file() and data.supervisions_path(name).is_file()):
        return
    recordings = {entry["id"]: entry for entry in read_manifest(data.recordings_path(name))}
    for entry in read_manifest(data.supervisions_path(name)):
        recording = with_copy_in(data.conversions, recordings[entry["recording_id"]], entry)
        yield entry, recording["sources"][0]["source"]


def write_clips(data: DataDir, report: Report, folder: Path) -> dict[str, AudioExcerpt]:
    """Return where the HTML report can play each utterance from.

    A browser cannot play audio inside a shard, so the utterances with the most errors are copied into `folder`.
    So are the MP3 files in which it would seek to the wrong place.
    """
    wrong = [key for key, counts in report.counts.items() if counts.errors]
    worst = set(sorted(wrong, key=lambda key: -report.counts[key].errors)[:_MOST_COPIES])
    shutil.rmtree(folder, ignore_errors=True)
    clips = {}
    for entry, source in _entries(data, report.name):
        path = Path(source)
        place = (entry.get("custom") or {}).get("bytes")
        if place and entry["id"] in worst and (shard := shard_of(source)) != source:
            path = folder / file_name_for(entry["recording_id"], path.suffix)
            folder.mkdir(exist_ok=True)
            path.write_bytes(read_member(shard, *place))
        if path.is_file():
            clips[entry["id"]] = AudioExcerpt(path, entry["start"], entry["start"] + entry["duration"])
    copies = write_seekable_copies((clip.path for clip in clips.values() if clip.start), folder)
    return {key: clip._replace(copy=copies.get(clip.path)) for key, clip in clips.items()}
