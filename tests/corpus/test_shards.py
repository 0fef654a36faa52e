"""Audio within tar shards and Parquet is read where it lies."""

import gzip
import json
import multiprocessing
import os

import numpy as np
import pyarrow.parquet
import pytest

from asrkit.core import AsrkitError
from asrkit.corpus.checking.inventory import LEFT_OUT, recording_entry, supervision_entry
from asrkit.data.audio.cuts import Segment, make_cut, read_cut
from asrkit.data.audio.shards import Block
from tests import corpus_forms as forms
from tests.corpus_forms import Said, encoded, write_tar


def said(count=12, seconds=1.0):
    """Return noise and tones of 16 bits. Snappy stores the first as it is, and the second as copies."""
    rng = np.random.default_rng(0)
    corpus = []
    for number in range(count):
        samples = rng.integers(-9000, 9000, round(16000 * seconds) + 160 * number)
        if number % 2:
            samples = np.resize(samples[: 50 + 37 * number], len(samples))
        corpus.append(
            Said(f"p{number % 4}_{number}", f"p{number % 4}", f"word {'a' * (number + 1)}", samples / 2**15)
        )
    return corpus


def entries(inventory):
    for utterance in inventory.utterances():
        recording = inventory.recording(utterance.recording)
        yield recording_entry(recording, inventory.conversions), supervision_entry(utterance, recording)


def assert_holds(inventory, corpus):
    found = {
        entry["id"]: (entry["speaker"], entry["text"], _samples((recording, entry)))
        for recording, entry in entries(inventory)
    }
    np.testing.assert_equal(found, {each.id: (each.speaker, each.text, each.samples) for each in corpus})


def copies(inventory):
    return [
        path for path in inventory.conversions.rglob("*") if path.is_file() and path.name != "probes.jsonl"
    ]


@pytest.mark.parametrize("form", [forms.webdataset, forms.nemo_tarred, forms.parquet])
def test_shards_give_their_audio_and_nothing_is_copied(tmp_path, checked, form):
    inventory = checked(form(tmp_path, said()))
    assert_holds(inventory, said())
    assert not copies(inventory) and not inventory.problems.total(LEFT_OUT)
    assert not [line for line in inventory.import_summary if line.startswith("not used")]
    recording, entry = next(entries(inventory))
    aligned = Segment(entry, recording, 0, "").audio()
    np.testing.assert_equal(np.concatenate(list(aligned.blocks())), said()[0].samples)


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4"])
@pytest.mark.parametrize(
    "layout",
    [
        {"row_group_size": 5},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
        {"write_batch_size": 2, "data_page_size": 1000, "dictionary_pagesize_limit": 1000},
    ],
    ids=["dictionary", "version 2", "small pages"],
)
def test_any_layout_of_parquet_is_read_in_place(tmp_path, checked, compression, layout):
    inventory = checked(forms.parquet(tmp_path, said(), "WAV", compression=compression, **layout))
    assert_holds(inventory, said())
    assert not copies(inventory)


def test_an_utterance_of_a_large_snappy_page_needs_only_its_own_blocks(tmp_path, checked):
    corpus = said(16, seconds=12)
    inventory = checked(forms.parquet(tmp_path, corpus, "WAV"))
    assert_holds(inventory, corpus)
    for recording in inventory.recordings():
        assert Block.parse(recording.audio.block).decompressed_size < recording.audio.size + 3 * 2**16


def test_large_pages_of_another_codec_go_into_one_copy(tmp_path, checked):
    corpus = said(16, seconds=12)
    inventory = checked(forms.parquet(tmp_path, corpus, "WAV", compression="zstd"))
    assert_holds(inventory, corpus)
    assert len(copies(inventory)) == 1 and any("copied (" in line for line in inventory.import_summary)


def test_rows_with_equal_audio_or_none_do_not_lose_the_later_ones(tmp_path, checked):
    corpus = said(6)
    corpus[2] = corpus[2]._replace(samples=corpus[0].samples, speaker=corpus[0].speaker)
    path = forms.parquet(tmp_path, corpus) / "0000.parquet"
    rows = pyarrow.parquet.read_table(path).to_pylist()
    rows.insert(4, {"audio": None, "text": "nothing", "speaker": "p0"})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    inventory = checked(path)
    assert_holds(inventory, corpus)
    assert sum(bool(recording.copy) for recording in inventory.recordings()) == 1


def _samples(pair):
    return read_cut(make_cut(*pair))[0]


def test_forked_workers_read_at_the_same_time(tmp_path, checked):
    pairs = list(entries(checked(forms.parquet(tmp_path, said()))))
    _samples(pairs[0])

    def work():
        pairs_with_truth = list(zip(pairs, said())) * 5
        os._exit(not all(np.array_equal(_samples(pair), each.samples) for pair, each in pairs_with_truth))

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_nemos_segments_of_one_recording(tmp_path, checked):
    (whole,) = said(1, seconds=4)
    write_tar(tmp_path / "audio_0.tar", [("talk.flac", encoded(whole))])
    names = ["talk.flac", "talk-sub1.flac", "absent.flac"]
    rows = [
        {
            "audio_filepath": name,
            "offset": 2 * number,
            "duration": 1.5,
            "text": f"part {name[0]} {'a' * number}",
            "shard_id": 0.0 if number else 0,
        }
        for number, name in enumerate(names)
    ]
    (tmp_path / "tarred_audio_manifest.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    inventory = checked(tmp_path)
    np.testing.assert_equal(
        list(map(_samples, entries(inventory))), [whole.samples[:24000], whole.samples[32000:56000]]
    )
    assert "audio_0.tar/absent.flac does not exist" in "\n".join(inventory.problems.lines())


@pytest.mark.parametrize("into", [100, 600], ids=["a header", "the audio"])
def test_a_shard_that_is_cut_short_is_named_and_keeps_its_whole_samples(tmp_path, checked, into):
    corpus = said(6)
    members = [
        pair
        for e in corpus
        for pair in ((f"{e.id}.wav", encoded(e, "WAV")), (f"{e.id}.txt", e.text.encode()))
    ]
    path = write_tar(tmp_path / "0.tar", members)
    os.truncate(path, path.read_bytes().index(f"{corpus[-1].id}.wav".encode()) + into)
    inventory = checked(tmp_path)
    assert [each.id for each in inventory.utterances()] == [each.id for each in corpus[:-1]]
    assert f"{path}: the tar file is cut short" in "\n".join(inventory.problems.lines())


@pytest.mark.parametrize("name", ["shard-000001.tar.gz", "shard-000001.tar"])
def test_a_compressed_tar_is_refused_with_the_reason(tmp_path, checked, name):
    plain = forms.webdataset(tmp_path, said()) / "shard-000001.tar"
    content = gzip.compress(plain.read_bytes())
    plain.unlink()
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(
            AsrkitError, match=f"{name}: a compressed tar file is not read, since one utterance"
        ):
            checked(path)


def test_an_archive_beside_its_unpacked_content_is_passed_over(tmp_path, checked):
    forms.webdataset(forms.sidecars(tmp_path, said()), said())
    assert all(each.path.endswith(".wav") for each in checked(tmp_path).utterances())
