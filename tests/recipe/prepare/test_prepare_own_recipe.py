"""Stages 1 and 2 on a corpus of a few files: open manifests, speed copies, and failures of the machine."""

import builtins
import dataclasses
import errno
import gzip
import io
import json
import os
import re
import shutil
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile

from asrkit.core.outputs import RECORD
from asrkit.data.batching import FeatureLoader
from asrkit.data.data_dir import DataDir
from asrkit.lang.directory import Lang
from asrkit.recipe import Corpus, PrepareConfig, Transcript, prepare_main
from asrkit.recipe.train.examples import Examples
from tests.programs import speak

SPEED = ("--stop-stage", 2, "--speed-perturb")


class Source:
    """A recipe with five utterances."""

    def __init__(self, folder):
        self.folder, self.data = folder, DataDir(folder / "data")
        self.transcripts = []
        for number, text in enumerate(["HI LO", "NO", "LO ION", "HI", "NO LO"]):
            soundfile.write(folder / f"{number}.wav", speak(text), 16000)
            self.transcripts.append(
                Transcript(f"u{number}", folder / f"{number}.wav", "s", text, f"list:{number}")
            )
        self.names = ["train", "dev", "test"]

    def download(self, config):
        pass

    def read(self, folder, config):
        train, tuning, test = self.names
        return Corpus(
            {train: self.transcripts[:3]}, {tuning: self.transcripts[3:4]}, {test: self.transcripts[4:]}
        )

    def change(self, number, custom=None, **fields):
        self.transcripts[number] = dataclasses.replace(
            self.transcripts[number].with_custom(**custom or {}), **fields
        )

    def prepare(self, *flags):
        argv = ["--corpus-dir", self.folder, "--tokens", "char", "--num-jobs", 1, *flags]
        prepare_main(self.folder, self, PrepareConfig, [str(word) for word in argv])

    def train_set(self, with_audio=False):
        return list(self.data.utterances(["train"], with_audio))

    def files(self):
        files = filter(Path.is_file, self.data.folder.rglob("*"))
        bookkeeping = (RECORD, self.data.settings_path.name)
        return {path: path.read_bytes() for path in files if path.name not in bookkeeping}


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path)


@pytest.mark.parametrize("flags", [(), ("--speed-copies", "stored"), ("--feature-storage", "none")])
def test_own_fields_reach_every_utterance_and_copy(source, flags):
    fields = {"accent": "é", "room": {"width": 3, "sizes": [1, 2]}}
    source.change(1, custom=fields)
    source.prepare(*SPEED, *flags)
    utterances = source.train_set(with_audio=True)
    assert [each.custom for each in utterances] == [{}, fields, {}] * 3
    loader = FeatureLoader(source.data.feature_config(), on_the_fly=True)
    assert len(loader(utterances[4])) == utterances[4].frames


def test_a_changed_field_is_noticed_and_lhotse_has_it(source):
    for accent in ("north", "south"):
        source.change(0, custom={"accent": accent})
        source.prepare(*SPEED)
    assert lhotse.load_manifest(source.data.cuts_path("train"))[0].accent == "south"


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"copy": 1}, 'asrkit uses the field "copy"'), ({"x": {1}}, 'cannot hold the field "x"')],
)
def test_a_field_that_cannot_be_kept_is_refused(source, fields, message):
    source.change(2, custom=fields)
    with pytest.raises(SystemExit, match=f"list:2: .*{message}"):
        source.prepare(*SPEED)


def test_absent_text_is_not_trained_on_as_silence(source, capsys):
    source.change(0, text=None)
    source.change(1, text="")
    source.prepare("--stop-stage", 3)
    assert [each.transcribed for each in source.train_set()] == [False, True, True]
    examples = Examples("train", source.train_set(), Lang.load(source.data.lang_folder("char")), 2)
    assert [each.id for each in examples.utterances] == ["u1", "u2"]
    assert "1 utterance(s) of train, which have no text: u0" in capsys.readouterr().err


def test_an_id_may_be_too_long_for_a_files_name(source):
    source.change(0, id="Интервью о жизни / " * 20)
    source.prepare(*SPEED)
    assert source.train_set()[3].id == source.transcripts[0].id + "_sp0.9"
    assert len(source.train_set()[3].load_features()) == source.train_set()[3].frames


@pytest.mark.parametrize(
    ("name", "message"),
    [("я" * 120, "cannot name a file"), ("a/b", "cannot name a file"), ("dev", "two different")],
)
def test_a_name_that_a_set_cannot_have_is_refused(source, name, message):
    source.names[2] = name
    with pytest.raises(SystemExit, match=message):
        source.prepare(*SPEED)


@pytest.mark.parametrize("feature_type", ["fbank", "waveform"])
def test_derived_copies_stand_in_for_stored_ones(source, feature_type):
    flags = (*SPEED, "--feature-type", feature_type)
    source.prepare(*flags, "--speed-copies", "stored")
    stored = source.train_set()
    expected = [each.load_features() for each in stored]
    source.prepare(*flags, "--speed-copies", "derived")
    derived = source.train_set(with_audio=feature_type == "fbank")
    assert [each[:4] for each in derived] == [each[:4] for each in stored]
    loader = FeatureLoader(source.data.feature_config(), on_the_fly=feature_type == "fbank")
    np.testing.assert_equal([loader(each) for each in derived], expected)
    if feature_type == "fbank":
        for each, values in zip(derived[3:], expected[3:]):
            assert np.corrcoef(each.load_features().ravel(), values.ravel())[0, 1] > 0.9


def test_turning_speed_copies_on_extracts_nothing_and_stored_ones_stay_stored(source):
    source.prepare("--stop-stage", 2)
    times = {path: path.stat().st_mtime_ns for path in source.data.folder.rglob("*.ark")}
    source.prepare(*SPEED)
    assert len(source.train_set()) == 9 and {path: path.stat().st_mtime_ns for path in times} == times
    source.prepare(*SPEED, "--speed-copies", "stored")
    source.change(0, text="HI HI")
    source.prepare(*SPEED)
    assert len(source.train_set()) == 9 and not any(each.speed_change for each in source.train_set())


def test_a_rerun_keeps_the_first_layout_until_it_has_to_write(source):
    """The folder is turned into what the first release wrote, which had these fingerprints and names."""
    source.prepare(*SPEED, "--speed-copies", "stored")
    expected = [each.load_features() for each in source.train_set()]
    (shard,) = source.data.features_folder("train").iterdir()
    cuts = [json.loads(line) for line in (shard / "cuts.jsonl").read_text().splitlines()]
    for number, (cut, values) in enumerate(zip(cuts, expected)):
        np.save(shard / f"{number}.npy", values)
        cut["features"] |= {
            "storage_type": "numpy_files",
            "storage_path": ".",
            "storage_key": f"{number}.npy",
        }
    (shard / "features.ark").unlink()
    lines = "".join(json.dumps(cut) + "\n" for cut in cuts)
    (shard / "cuts.jsonl").write_text(lines)
    source.data.cuts_path("train").write_bytes(gzip.compress(lines.replace('"."', f'"{shard}"').encode()))
    source.data.write_sets(source.data.sets(), 1)
    (source.data.folder / RECORD).unlink()
    source.data.settings_path.unlink()
    before = source.files()
    source.prepare(*SPEED)
    assert source.files() == before
    (shard / "4.npy").unlink()
    source.prepare(*SPEED)
    assert source.data.format_version() == 2
    np.testing.assert_equal([each.load_features() for each in source.train_set()], expected)


def test_a_newer_layout_is_left_alone(source):
    source.prepare(*SPEED)
    source.data.write_sets(source.data.sets(), 3)
    with pytest.raises(SystemExit, match="prepared by a newer asrkit"):
        source.prepare(*SPEED)


@pytest.mark.parametrize(
    ("storage", "damage"),
    [
        ("numpy", shutil.rmtree),
        ("numpy", lambda shard: (shard / "features.ark").unlink()),
        (
            "numpy",
            lambda shard: os.truncate(shard / "features.ark", (shard / "features.ark").stat().st_size - 1),
        ),
        ("numpy", lambda shard: os.truncate(shard / "cuts.jsonl", 0)),
        ("lilcom", lambda shard: os.truncate(shard / "features.lca", 100)),
    ],
)
def test_features_that_are_not_whole_are_not_up_to_date(source, storage, damage):
    source.prepare(*SPEED, "--feature-storage", storage)
    expected = source.files()
    damage(*source.data.features_folder("train").iterdir())
    source.prepare(*SPEED, "--feature-storage", storage)
    assert source.files() == expected


@pytest.mark.parametrize(("most_hours", "expected"), [(300, "kaldiio"), (1e-6, "lilcom_chunky")])
def test_the_hours_choose_the_storage(source, monkeypatch, most_hours, expected):
    monkeypatch.setattr("asrkit.recipe.prepare.features._MOST_NUMPY_HOURS", most_hours)
    source.prepare("--stop-stage", 2)
    assert {each.storage_type for each in source.data.utterances(source.names)} == {expected}


@pytest.mark.parametrize(("storage", "most_hours"), [("numpy", 1e-6), ("lilcom", 300), ("none", 300)])
def test_a_folder_keeps_its_storage(source, monkeypatch, storage, most_hours):
    monkeypatch.setattr("asrkit.recipe.prepare.features._MOST_NUMPY_HOURS", most_hours)
    source.prepare("--stop-stage", 2, "--feature-storage", storage)
    expected = source.files()
    source.prepare("--stop-stage", 2)
    assert source.files() == expected


def test_the_disk_is_checked_for_what_is_still_to_extract(source, monkeypatch):
    def free_space(size):
        usage = shutil.disk_usage(source.folder)._replace(free=round(size))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    source.prepare(*SPEED)
    features = source.data.folder / "features"
    size = sum(path.stat().st_size for path in features.rglob("*") if path.is_file())
    shutil.rmtree(features)
    free_space(0.98 * size)
    with pytest.raises(SystemExit, match=r"features: no space left on its disk.* for features\. Make room"):
        source.prepare(*SPEED)
    assert not features.exists()
    free_space(1.1 * size)
    source.prepare(*SPEED)
    shutil.rmtree(features / "dev")
    free_space(0.2 * size)
    source.prepare(*SPEED)
    free_space(0)
    source.prepare(*SPEED, "--num-mel-bins", 40)  # the old features make room
    source.prepare(*SPEED, "--check-disk", "false")


@pytest.mark.parametrize("stage", [1, 2])
def test_audio_that_may_not_be_read_is_not_called_bad(source, monkeypatch, stage):
    """A permission would not stop root, so the decoders get a file that fails and `open` is refused."""
    source.prepare("--stop-stage", stage - 1)
    path, real_open = source.transcripts[1].audio, builtins.open
    path.write_bytes(b"")

    def refusing_open(file, *arguments, **options):
        if str(file) == str(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_open(file, *arguments, **options)

    monkeypatch.setattr(builtins, "open", refusing_open)
    with pytest.raises(SystemExit, match=r"^error: \S*1\.wav: Permission denied"):
        source.prepare("--stage", stage)


def test_a_lack_of_memory_is_not_blamed_on_the_audio(source, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr("asrkit.data.audio.cuts.read_span", fail)
    with pytest.raises(SystemExit, match="memory ran out"):
        source.prepare(*SPEED)


def test_a_second_prepare_is_refused_but_jobs_of_an_array_run_together(source, monkeypatch):
    source.prepare("--stop-stage", 1)
    whole = ("--stage", 2, "--stop-stage", 2)
    job = (*whole, "--feature-job", "1/2")

    def run_during(first, second):
        def start_second(*_):
            monkeypatch.undo()
            source.prepare(*second)

        monkeypatch.setattr("asrkit.recipe.prepare.features.build_features", start_second)
        source.prepare(*first)

    for first, second in ((whole, whole), (whole, job), (job, whole)):
        with pytest.raises(SystemExit, match=r"another command is writing .*another --data-dir"):
            run_during(first, second)
    assert not list(source.data.folder.rglob("*.ark"))
    run_during(job, job)
    assert len(list(source.data.folder.rglob("*.ark"))) == 3


class _FillsUp(io.FileIO):
    """A file on a disk that has room for half of the first write."""

    def write(self, content):
        content = bytes(content)
        super().write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_each_write_fails_in_one_line_and_a_rerun_gives_the_same_files(source, monkeypatch):
    monkeypatch.setattr("asrkit.data.data_dir._SMALLEST_CACHED_MANIFESTS", 0)
    source.prepare("--speed-perturb")
    expected = source.files()
    shutil.rmtree(source.data.folder)
    failed = []
    real_open, real_rename, real_replace = io.open, os.rename, os.replace

    def is_new(action, path):
        """Return True the first time that `action` is done to a file of the data folder."""
        name = re.sub(r"/[0-9a-f]{12}/", "/", str(path))
        if not name.startswith(str(source.data.folder)) or ".lock" in name or (action, name) in failed:
            return False
        failed.append((action, name))
        return True

    def failing_open(file, mode="r", *arguments, **options):
        if "w" not in mode or not is_new("write", file):
            return real_open(file, mode, *arguments, **options)
        stream = io.BufferedWriter(_FillsUp(file, "w"))
        return stream if "b" in mode else io.TextIOWrapper(stream, "utf-8")

    def failing(move):
        def fail_once(old, new):
            if is_new("rename", new):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(old))
            move(old, new)

        return fail_once

    monkeypatch.setattr(io, "open", failing_open)
    monkeypatch.setattr(builtins, "open", failing_open)
    monkeypatch.setattr(os, "rename", failing(real_rename))
    monkeypatch.setattr(os, "replace", failing(real_replace))
    stops = 0
    while True:
        try:
            source.prepare("--speed-perturb")
            break
        except SystemExit as stop:
            assert re.fullmatch(
                rf"error: {re.escape(str(source.data.folder))}\S+: No space left.*", str(stop)
            )
            stops += 1
            assert stops <= len(failed)
    assert stops > len(expected)
    assert source.files() == expected
